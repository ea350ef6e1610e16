"""The part of the simulated GPU that does not depend on a kernel's language. Start with `interface.py`.

`clock.py` decides when each warp acts, `engines/` runs the warps, and `races/` checks their accesses to the buffers of
`memory.py`. What comes back is in `finished_run.py`.
"""
