"""The NumPy-style arrays that an operation runs on: one surface, and a few primitives for each way to run it."""
