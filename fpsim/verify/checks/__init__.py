"""The checks of `fpsim verify`, one kind a file.

Each has two halves: `observe` runs a case on a real library or GPU, and `judge` compares those outputs with the
simulator's, perhaps later and on another machine. `arithmetic.py` is a short example. A new kind is named in
`registry.py`, and its cases are listed in `../suite.py`.
"""
