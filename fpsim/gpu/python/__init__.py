"""The Python front end: the `w` interface, registers, and all inspection of Python code."""
