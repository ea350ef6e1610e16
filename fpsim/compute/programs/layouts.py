"""How NumPy would lay out each result in memory, which decides the order in which `numpy.sum` adds it.

Most simulated arrays simply are laid out that way. A copy of an input cannot be, if the input had gaps, or was
reversed, broadcast, unaligned or byte-swapped. It then carries a *template*: an array with the input's shape and
strides, whose values mean nothing. Slicing or reshaping the template lets NumPy itself work out the new strides.
"""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from fpsim.array.containers import Array
from fpsim.array.intake.sources import Layout


def template_for(layout: Layout) -> Array:
    """An array that has this layout. Its memory is never written, so it costs only addresses."""
    # Eight bytes are enough to make the strides of a packed record's field whole.
    dtype = np.dtype(np.uint8 if layout.native else np.uint64).newbyteorder("S" if layout.swapped else "|")
    strides = [round(stride * dtype.itemsize) for stride in layout.strides]
    spans = [max(size - 1, 0) * stride for size, stride in zip(layout.shape, strides, strict=True)]
    start = sum(-span for span in spans if span < 0) + (not layout.native and not layout.swapped)
    memory = np.empty(start + sum(span for span in spans if span > 0) + dtype.itemsize, np.uint8)
    return np.ndarray(layout.shape, dtype, memory.data, start, strides)


def of_elementwise(templates: Sequence[Array]) -> Array:
    """The template of an elementwise result, which follows its operands' layouts where they agree."""
    dtypes = [*(template.dtype for template in templates), np.dtype(np.uint8)]
    return np.nditer([*templates, None], ["zerosize_ok", "refs_ok"], op_dtypes=dtypes).operands[-1]


def of_reduction(template: Array, axes: tuple[int, ...]) -> Array:
    """The template of a sum along these axes, in which the other axes keep their order in memory."""
    kept = [a for a in Layout.of(template).memory_axes if a not in axes]
    return np.empty([template.shape[a] for a in kept], dtype=np.uint8).transpose(np.argsort(kept))


def laid_out(values: Array, template: Array) -> Array:
    """A copy of the values with no gaps, and its axes in the template's order in memory."""
    copy = np.empty_like(template, dtype=values.dtype)
    copy[...] = values
    return copy
