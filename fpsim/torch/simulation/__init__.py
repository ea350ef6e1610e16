"""`simulate`, which runs a model on the CPU with a GPU's arithmetic, and `tolerance`, which builds on it.

Start with `mode.py`, which intercepts each op, and then `gpu.py`, which computes it.
"""
