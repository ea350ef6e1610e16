"""Real NumPy, CuPy and PyTorch, the checks that compare them with the simulator, and recordings."""
