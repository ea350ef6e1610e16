"""The PTX front end: CUDA and Triton kernels on the simulated GPU."""
