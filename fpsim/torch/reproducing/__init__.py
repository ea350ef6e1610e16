"""`reproducible`: PyTorch's ops, restated so that every device gives the same bits.

Open `mode.py` first. `primitives/` has the few operations that all others are made of, `rules/` says how each op is
computed from them, and `composites/` replaces the choices that PyTorch makes by device before an op is dispatched.
"""
