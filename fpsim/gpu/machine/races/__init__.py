"""Finding data races. Start with `detector.py`."""
