"""The orders in which two runs may hold the same numbers: reshaped, transposed, or as some rows of a larger batch."""

from __future__ import annotations

import math
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from fpsim.array.containers import Array
from fpsim.torch.captures.records import StoredTensor


class Rows(NamedTuple):
    """The `indices` that the other run has, of this run's batch of `size`."""

    size: int
    indices: tuple[int, ...]


class Layout(NamedTuple):
    """A way to list a tensor's elements: with its `axes` permuted, or only some `rows`, each `inner` elements long."""

    axes: tuple[int, ...] | None = None
    rows: Rows | None = None
    inner: int = 1

    def of(self, values: Array) -> Array:
        if self.rows is not None:
            return values.reshape(-1, self.rows.size, self.inner)[:, self.rows.indices]
        return values if self.axes is None else values.transpose(self.axes)

    def undone(self, listed: Array, shape: tuple[int, ...]) -> Array:
        """The tensor of this shape whose elements, in this layout, are `listed`."""
        if self.axes is None:
            return listed.reshape(shape)
        return listed.reshape([shape[axis] for axis in self.axes]).transpose(np.argsort(self.axes))


AS_IS = Layout()


def _permuted(stored: StoredTensor, axes: list[int]) -> Layout:
    long = [axis for axis in axes if stored.shape[axis] > 1]
    return AS_IS if long == sorted(long) else Layout(tuple(axes))


def in_memory(stored: StoredTensor) -> Layout:
    strides = stored.strides if stored.view is None else stored.view.strides
    return _permuted(stored, sorted(range(len(strides)), key=lambda axis: -strides[axis]))


def transposed(stored: StoredTensor) -> Layout:
    axes = list(range(len(stored.shape)))
    return _permuted(stored, axes[:-2] + axes[-2:][::-1])


def sliced(stored: StoredTensor, rows: Rows) -> Iterator[Layout]:
    """Each place where the batch may lie. An axis may hold it folded with another, such as heads, on either side."""
    inners: dict[int, None] = {}
    for axis, length in enumerate(stored.shape):
        if length % rows.size == 0:
            inner = math.prod(stored.shape[axis + 1 :])
            inners |= dict.fromkeys((inner * length // rows.size, inner))
    return (Layout(rows=rows, inner=inner) for inner in inners)


def layouts_between(a: StoredTensor, b: StoredTensor) -> list[tuple[Layout, Layout]]:
    """The ways in which two tensors of one size may correspond."""
    ours, theirs = in_memory(a), in_memory(b)
    if (a.shape, ours) == (b.shape, theirs):
        return [(AS_IS, AS_IS)]
    return list(dict.fromkeys([(AS_IS, AS_IS), (ours, theirs), (AS_IS, transposed(b))]))
