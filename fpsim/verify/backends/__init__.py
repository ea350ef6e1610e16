"""The real libraries: NumPy, CuPy and PyTorch, wrapped in `libraries.py`. Nothing here is simulated.

The checks run on them, and `real_results.py` gets the real answers that a report shows beside a simulated one.
"""
