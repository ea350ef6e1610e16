"""The hardware that multiplies matrices, bit for bit. Open tensor_core.py first.

That file has NVIDIA's tensor cores, block_scaled.py the units for block formats, and amd/ AMD's matrix cores.
split_k.py runs a product in slices, as cuBLAS does. `gpu/devices.py` says which GPU has which unit.
"""
