"""Seeded arrays in every kind of memory layout."""

import math

import numpy as np
from numpy.lib.stride_tricks import as_strided

SIZES = (1, 1, 2, 3, 5, 9, 17, 40, 64, 130, 300, 2500, 4096, 5000, 8192, 8200, 17_000)


def random_layout(random, dtype, most=60_000):
    """Normal values that may be swapped, unaligned, packed, transposed, sliced, broadcast or overlapping."""
    while math.prod(shape := random.choice(SIZES, random.integers(1, 5)).tolist()) > most:
        pass
    x = random.standard_normal(shape).astype(dtype)
    kind = random.integers(9)
    if kind == 0:
        x = x.astype(x.dtype.newbyteorder())
    elif kind == 1:
        x = np.frombuffer(b"\0" + x.tobytes(), x.dtype, offset=1).reshape(shape)
    elif kind == 2:
        records = np.zeros(shape, [("flag", "u1"), ("x", dtype)])
        records["x"] = x
        x = records["x"]
    elif kind == 3:
        strides = [int(random.integers(x.size // (size * x.ndim) + 1)) for size in shape]
        x = as_strided(x, shape, [min(stride, random.choice([1, 3, stride])) * x.itemsize for stride in strides])
    cuts = [slice(None)] * 4 + [slice(None, None, -1), slice(None, None, 2), slice(1, None), slice(None, None, -3)]
    x = x[tuple(cuts[random.integers(len(cuts))] if size > 1 else slice(None) for size in shape)]
    if random.integers(3) == 0:
        x = np.broadcast_to(x[tuple(slice(random.choice([1, None])) for _ in shape)], x.shape)
    return x.transpose(random.permutation(x.ndim))
