"""Matplotlib figures. Start with `plotting.py`, which picks the picture for each kind of result."""
