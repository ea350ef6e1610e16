"""The two engines that run the warps of a launch. `selection.py` picks one, and `stepped.py` is the reference."""
