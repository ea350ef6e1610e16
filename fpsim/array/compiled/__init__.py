"""Hot loops, written in plain Python, which Numba compiles if the `fast` extra is installed.

`loader.py` decides when, `rounding.py` is how every loop rounds, and the other files are the loops.
Each has a counterpart that needs no compiler and gives the same bits.
"""
