"""`simulate`: a PyTorch model on the CPU, with the arithmetic of a GPU."""
