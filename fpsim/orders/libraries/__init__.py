"""The orders that copy a real library, bit for bit. base.py says what they add to `Order`.

There is a file for each library, and aten/ holds PyTorch's CUDA kernels. numpy_sum.py is the simplest.
"""
