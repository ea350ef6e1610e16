"""Additions at indices, which a GPU does with atomics: scatters, and the gradients of lookups and of padding."""

from __future__ import annotations

import math
from functools import partial
from typing import Any

import numpy as np

from fpsim import limits
from fpsim.errors import UnsupportedError
from fpsim.torch.lowering.cuts import Cut, planes
from fpsim.torch.lowering.table import lowers, lowers_like

# Each addition lands in memory, so with 16-bit data each is rounded to that.
IN_MEMORY: dict[str, Any] = {"rounds_intermediates": True, "accumulates_narrowly": True}
# Max pooling's gradient follows the saved indices, whatever the window was.
_WINDOW = "kernel_size stride padding dilation ceil_mode"


def zeros(like: Any, shape: Any) -> Any:
    limits.check("elements in the result", math.prod(shape), limits.ELEMENTS)
    return np.zeros_like(like, shape=tuple(shape))


def added_at(start: Any, index: Any, terms: Any) -> Any:
    total = start.copy()
    np.add.at(total, index, terms)
    return total


def along(dim: int, ndim: int, index: Any) -> tuple[Any, ...]:
    """An index into one axis."""
    return (slice(None),) * (dim % ndim) + (index,)


@lowers("index_add", atomics=True, **IN_MEMORY)
def _index_add(x: Any, dim: int, index: Any, source: Any, alpha: Any = 1) -> Any:
    start = np.atleast_1d(x)
    terms = source if alpha == 1 else source * alpha
    return added_at(start, along(dim, start.ndim, index.reshape(-1)), terms).reshape(x.shape)


@lowers("scatter_add scatter scatter_reduce", atomics=True, **IN_MEMORY)
def _scatter_add(x: Any, dim: int, index: Any, src: Any, reduce: str = "add") -> Any:
    if reduce not in ("add", "sum"):
        raise UnsupportedError("fpsim has no model of a scatter that does not add")
    if not index.size:
        return x
    index = np.atleast_1d(index)
    at = list(np.indices(index.shape, sparse=True))
    terms = np.atleast_1d(src)[tuple(at)]
    at[dim] = index
    return added_at(np.atleast_1d(x), tuple(at), terms).reshape(x.shape)


@lowers("index_put _index_put_impl", ignores="accumulate unsafe", **IN_MEMORY)
def _index_put(x: Any, indices: Any, values: Any) -> Any:
    """Without `accumulate` the op is exact, and does not come here."""
    return added_at(x, tuple(slice(None) if index is None else index for index in indices), values)


@lowers("embedding_dense_backward", cuts=lambda arguments, result, ndim: [Cut(-1, {"grad_output": -1})], **IN_MEMORY)
def _embedding_backward(
    indices: Any, num_weights: int, padding_idx: int, scale_grad_by_freq: bool, grad_output: Any
) -> Any:
    """Only the rows that were looked up are computed."""
    counted = indices.ravel() != padding_idx
    terms = grad_output.reshape(-1, grad_output.shape[-1])[counted]
    rows, at, counts = np.unique(indices.ravel()[counted], return_inverse=True, return_counts=True)
    if scale_grad_by_freq:
        terms = terms / counts[at, None]
    table = zeros(terms, (num_weights, terms.shape[-1]))
    if len(rows):
        table[rows] = added_at(table[rows], at, terms)
    return table


def max_pool_backward(grad_output: Any, x: Any, indices: Any, axes: int = 2) -> Any:
    count = math.prod(x.shape[:-axes])
    at = np.arange(count)[:, None], indices.reshape(count, -1)
    return added_at(np.zeros_like(x).reshape(count, -1), at, grad_output.reshape(count, -1)).reshape(x.shape)


@lowers("unfold_backward", **IN_MEMORY)
def _unfold_backward(grad_in: Any, input_sizes: Any, dim: int, size: int, step: int) -> Any:
    if not input_sizes:
        return grad_in.sum()
    dim %= len(input_sizes)
    at = np.arange(grad_in.shape[dim])[:, None] * step + np.arange(size)
    terms = np.moveaxis(grad_in, -1, dim + 1)
    return added_at(zeros(grad_in, input_sizes), along(dim, len(input_sizes), at), terms)


def _padding_backward(reflects: bool, grad_output: Any, x: Any, padding: Any) -> Any:
    ends = list(zip(padding[::2], padding[1::2], strict=True))[::-1]
    ends = [(0, 0)] * (x.ndim - len(ends)) + ends
    limits.check("elements of padding", math.prod(np.add(x.shape, np.sum(ends, 1)).tolist()), grad_output.size)
    at = np.arange(x.size).reshape(x.shape)
    for axis, (size, (before, after)) in enumerate(zip(x.shape, ends, strict=True)):
        # Negative padding crops.
        reach = np.arange(-before, size + after)
        sources = size - 1 - abs(size - 1 - abs(reach)) if reflects else np.clip(reach, 0, size - 1)
        at = at.take(sources, axis)
    return added_at(np.zeros_like(x).ravel(), at, grad_output).reshape(x.shape)


lowers("max_pool2d_with_indices_backward", ignores=_WINDOW, cuts=planes(2), **IN_MEMORY)(max_pool_backward)
lowers_like("max_pool2d_with_indices_backward", "adaptive_max_pool2d_backward", atomics=True)
_pool3d = lowers("max_pool3d_with_indices_backward", ignores=_WINDOW, cuts=planes(3), atomics=True, **IN_MEMORY)
_pool3d(partial(max_pool_backward, axes=3))
for _axes in (1, 2, 3):
    for _kind in ("reflection", "replication"):
        _pads = lowers(f"{_kind}_pad{_axes}d_backward", cuts=planes(_axes), atomics=True, **IN_MEMORY)
        _pads(partial(_padding_backward, _kind == "reflection"))
