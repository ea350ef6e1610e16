"""PyTorch's CUDA kernels, one a file, as read from ATen's source. Open order.py first: it is the order `torch`."""
