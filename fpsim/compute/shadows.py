"""Where NumPy would keep a simulated array's elements, which decides the order of `numpy.sum`.

A *shadow* is a NumPy array with the shape and strides that the real array would have. Its values mean nothing.
Indexing or reshaping it beside the simulated array lets NumPy itself work out each new layout.
"""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from fpsim.array.containers import Array
from fpsim.array.sources import Layout


def of_copy(shadow: Array) -> Array:
    """The shadow of `astype`, which closes gaps and keeps the order of the axes."""
    return np.empty_like(shadow, dtype=np.uint8)


def of_elementwise(shadows: Sequence[Array], shape: tuple[int, ...]) -> Array:
    """The shadow of a result with this shape, which follows its operands' layouts where they agree."""
    if all(shadow.flags.c_contiguous for shadow in shadows):
        return np.empty(shape, dtype=np.uint8)
    dtypes = [*(shadow.dtype for shadow in shadows), np.dtype(np.uint8)]
    loop = np.nditer([*shadows, None], ["zerosize_ok", "refs_ok"], op_dtypes=dtypes)
    return loop.operands[-1]


def of_reduction(shadow: Array, axis: int) -> Array:
    """The shadow of a sum along an axis, in which the other axes keep their order in memory."""
    kept = [a for a in Layout.of(shadow).memory_axes if a != axis % shadow.ndim]
    return np.empty([shadow.shape[a] for a in kept], dtype=np.uint8).transpose(np.argsort(kept))


def laid_out(values: Array, shadow: Array) -> Array:
    """A copy of the values, with its axes in the shadow's order in memory."""
    copy = np.empty_like(shadow, dtype=values.dtype)
    copy[...] = values
    return copy
