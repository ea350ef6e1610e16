"""The front end for kernels written in Python. Start with `warp.py`, the `w` that a kernel is given.

`registers.py` has the values that it computes with, and `argument_buffers.py` turns the caller's arrays into memory.
`snapshots.py` and `divergent_loops.py` inspect a kernel's Python state, to tell whether lockstep may run it.
"""
