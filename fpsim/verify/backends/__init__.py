"""The real libraries: NumPy, CuPy and PyTorch. Nothing here is simulated."""
