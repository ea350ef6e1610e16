"""Correctly rounded exp, log, sin and their kin on arrays. Start with `functions.py`."""
