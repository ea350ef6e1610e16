"""Correctly rounded arithmetic on arrays. Start with `operations.py`."""
