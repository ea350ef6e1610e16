"""The reproducible mode against its targets. `__main__.py` says how to run it."""
