"""Where NumPy would keep a simulated array's elements, which decides the order of `numpy.sum`.

A *template* is a NumPy array with the shape and strides that the real array would have. Its values mean nothing.
Indexing or reshaping it beside the simulated array lets NumPy itself work out each new layout.
"""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from fpsim.array.containers import Array
from fpsim.array.intake.sources import Layout


def of_copy(template: Array) -> Array:
    """The template of `astype`, which closes gaps and keeps the order of the axes."""
    return np.empty_like(template, dtype=np.uint8)


def of_elementwise(templates: Sequence[Array], shape: tuple[int, ...]) -> Array:
    """The template of a result with this shape, which follows its operands' layouts where they agree."""
    if all(template.flags.c_contiguous for template in templates):
        return np.empty(shape, dtype=np.uint8)
    dtypes = [*(template.dtype for template in templates), np.dtype(np.uint8)]
    loop = np.nditer([*templates, None], ["zerosize_ok", "refs_ok"], op_dtypes=dtypes)
    return loop.operands[-1]


def of_reduction(template: Array, axes: tuple[int, ...]) -> Array:
    """The template of a sum along these axes, in which the other axes keep their order in memory."""
    kept = [a for a in Layout.of(template).memory_axes if a not in axes]
    return np.empty([template.shape[a] for a in kept], dtype=np.uint8).transpose(np.argsort(kept))


def laid_out(values: Array, template: Array) -> Array:
    """A copy of the values, with its axes in the template's order in memory."""
    copy = np.empty_like(template, dtype=values.dtype)
    copy[...] = values
    return copy
