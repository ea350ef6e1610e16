"""The checks of `fpsim verify`, one kind a file. `registry.py` lists them."""
