"""Hand a batch of dot products to a compiled loop as matrix products, a cache-sized *panel* at a time.

A loop takes contiguous copies: `a` is (matrices, rows, K), `b` is (matrices, K, columns), and it adds their product
onto `totals`. It runs along a row of outputs in vectors, while each output takes its own terms in turn. Panels share
no output, so threads may take them in any order and the bits stay the same.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable
from typing import Any

import numpy as np

from fpsim.array.compiled.threads import run_each
from fpsim.array.containers import Array, pieces

# A few rows of this many columns fit in the first level of cache, and a whole panel of a factor in the second.
COLUMNS = 256
ROWS = 128
PANEL_ELEMENTS = 2**18
# Starting a thread takes as long as a loop does over a few hundred thousand products.
PRODUCTS_PER_THREAD = 2**23
_CACHE_LINE = 64
# A transposed factor is copied this many columns at a time, so that the lines being read stay in cache.
_STRIP = 32


def aligned(shape: tuple[int, ...], dtype: Any) -> Array:
    """An empty array that starts on a cache line. A vector that lies across two lines takes twice as long to move."""
    size = math.prod(shape) * np.dtype(dtype).itemsize
    memory = np.empty(size + _CACHE_LINE, np.uint8)
    return np.ndarray(shape, dtype, memory, offset=-memory.ctypes.data % _CACHE_LINE)


def _packed(values: Array, dtype: Any) -> Array:
    copy = aligned(values.shape, dtype)
    is_transposed = values.strides[-1] > values.strides[-2] > 0 and values.shape[-2] >= _STRIP
    with np.errstate(invalid="ignore"):  # Widening a signalling NaN would warn.
        for strip in pieces(values.shape[-1], _STRIP if is_transposed else max(values.shape[-1], 1)):
            copy[..., strip] = values[..., strip]
    return copy


def add_products(
    loop: Callable[[Array, Array, Array], None], a: Array, b: Array, start: Array, dtype: Any, block: int = 1
) -> Array:
    """`start` plus the dot products along the first axis of a and b, whose other axes broadcast.

    `loop` gets its factors in `dtype`, and its totals in that of `start`. K is cut only at multiples of `block`.
    """
    batch = np.broadcast_shapes(a.shape[1:], b.shape[1:], start.shape)
    a, b = (x.reshape(len(x), *(1,) * (len(batch) + 1 - x.ndim), *x.shape[1:]) for x in (a, b))
    if b.size < a.size:
        a, b = b, a  # Vectors run along b, so it should be the wider.
    columns = [axis for axis, size in enumerate(batch) if a.shape[1 + axis] < size]
    rows = [axis for axis, size in enumerate(batch) if b.shape[1 + axis] < size and axis not in columns]
    shared = [axis for axis in range(len(batch)) if axis not in rows + columns]
    b = np.broadcast_to(b, (len(b), *(1 if axis in rows else size for axis, size in enumerate(batch))))
    axes = shared + rows + columns
    matrices, height, width = (math.prod(batch[axis] for axis in group) for group in (shared, rows, columns))

    def grouped(factor: Array, side: int) -> Array:
        return factor.transpose(0, *(1 + axis for axis in axes)).reshape(len(factor), matrices, side)

    totals = np.array(np.broadcast_to(start, batch).transpose(axes), order="C")
    left = grouped(a, height).transpose(1, 2, 0)
    right = grouped(b, width).transpose(1, 0, 2)
    _add_panels(loop, left, right, totals.reshape(matrices, height, width), dtype, block)
    return totals.transpose(np.argsort(axes).tolist())


def _add_panels(loop: Callable[..., None], a: Array, b: Array, totals: Array, dtype: Any, block: int) -> None:
    matrices, height, width = totals.shape
    depth = a.shape[-1]
    side = max(min(height, ROWS), min(width, COLUMNS))
    depth_step = max(PANEL_ELEMENTS // side // block, 1) * block
    matrix_step = max(PANEL_ELEMENTS // side // max(depth, min(height, ROWS)), 1)

    def add_panel(panel: tuple[slice, ...]) -> None:
        some, rows, columns = panel
        sums = _packed(totals[panel], totals.dtype)
        for span in pieces(depth, depth_step):
            loop(_packed(a[some, rows, span], dtype), _packed(b[some, span, columns], dtype), sums)
        totals[panel] = sums

    panels = itertools.product(pieces(matrices, matrix_step), pieces(height, ROWS), pieces(width, COLUMNS))
    run_each(add_panel, list(panels), most_threads=totals.size * depth // PRODUCTS_PER_THREAD)
