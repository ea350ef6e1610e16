"""The simulated GPU. Start with `launching.py`, which runs a user's kernel on it.

- `devices.py` and `scheduler_presets.py` describe GPUs, as data.
- `machine/` keeps time and memory, runs the warps and finds races, whatever the kernel's language.
- `python/` and `ptx/` are its front ends: for Python kernels, and for CUDA and Triton kernels.
"""
