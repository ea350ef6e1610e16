"""PyTorch's CUDA kernels, one a file. They are read from ATen's source, and `order.py` offers them as `torch`."""
