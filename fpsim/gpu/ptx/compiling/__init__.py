"""From CUDA C++ to PTX, and what C++ says about a kernel's name and parameters. Start with `compilers.py`."""
