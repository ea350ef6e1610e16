"""cuBLAS's splits, stated with plain loops. It shares no code with fpsim's, and is given the instruction to use."""

import math

import numpy as np


def rounded(x, fmt):
    """binary32 values, rounded to nearest-even by NumPy or by their bits."""
    x = np.asarray(x, np.float32)
    if fmt == "bfloat16":
        bits = x.view(np.uint32)
        return ((bits + 0x7FFF + (bits >> 16 & 1)) >> 16 << 16).astype(np.uint32).view(np.float32)
    return x.astype(np.float16).astype(np.float32) if fmt == "binary16" else x


def split_dots(chain, a, b, c=None, *, splits, merge, output, tile_depth=0, byte=False, hopper=False):
    """Dot products over the last axis. chain(a, b, start) is a chain of instructions, whose last may be short."""
    depth = a.shape[-1]
    grain = 128 if byte else 64
    if tile_depth and depth % grain:
        grain = 8
    length = math.ceil(math.ceil(depth / grain) / splits) * grain
    zero = np.zeros(np.broadcast_shapes(a.shape, b.shape)[:-1], np.float32)

    def from_zero(first, last):
        middle = first + (last - first) % tile_depth if tile_depth else first
        total = zero
        for part in (slice(first, middle), slice(middle, last)):
            if part.stop > part.start:
                total = np.float32(chain(a[..., part], b[..., part], total))
        return total

    total = None
    for first in range(0, depth, length):
        last = min(first + length, depth)
        step = 128 if byte and hopper else length
        partial = from_zero(first, min(first + step, last))
        for start in range(first + step, last, step):
            partial = partial + from_zero(start, min(start + step, last))
        if merge == "partials":
            partial = rounded(partial, output)
        if merge == "running" and c is not None and not first:
            partial = partial + np.float32(c)
        total = partial if total is None else total + partial
        if merge == "running":
            total = rounded(total, output)
    return rounded(total if c is None or merge == "running" else total + np.float32(c), output)
