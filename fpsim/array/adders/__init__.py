"""What a summation order adds with: values, depths or error bounds. Start with `base.py`."""
