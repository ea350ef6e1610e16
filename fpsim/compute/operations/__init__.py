"""The operations, one a file. `base.py` is their interface, and `registry.py` lists them."""
