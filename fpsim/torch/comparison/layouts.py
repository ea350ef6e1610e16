"""The orders in which two runs may hold the same numbers: reshaped, transposed, or as some rows of a larger batch."""

from __future__ import annotations

import math
from collections.abc import Iterator
from itertools import combinations
from typing import NamedTuple

import numpy as np

from fpsim.array.containers import Array
from fpsim.torch.captures.records import StoredTensor


class Rows(NamedTuple):
    """The `indices` that the other run has, of this run's batch of `size`.

    If it has them without their padding, it has only the positions `kept` of their `length`.
    """

    size: int
    indices: tuple[int, ...]
    length: int = 0
    kept: range = range(0)


class Layout(NamedTuple):
    """A way to list a tensor's elements: with its `axes` permuted, or only some `rows`, each `inner` elements long.

    Those rows have this `shape`, and lose their padding along the axes `unpadded`.
    """

    axes: tuple[int, ...] | None = None
    rows: Rows | None = None
    inner: int = 1
    shape: tuple[int, ...] = ()
    unpadded: tuple[int, ...] = ()

    def of(self, values: Array) -> Array:
        if self.rows is None:
            return values if self.axes is None else values.transpose(self.axes)
        picked = values.reshape(-1, self.rows.size, self.inner)[:, self.rows.indices].reshape(self.shape)
        for axis in self.unpadded:
            picked = picked.take(self.rows.kept, axis)
        return picked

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
    for axis, length in enumerate(stored.shape):
        if length % rows.size:
            continue
        shape = (*stored.shape[:axis], length // rows.size * len(rows.indices), *stored.shape[axis + 1 :])
        padded = [at for at, each in enumerate(shape) if each == rows.length]
        # Attention's scores are padded along two axes.
        choices = [*combinations(padded, 1), *combinations(padded, 2)] or [()]
        inner = math.prod(stored.shape[axis + 1 :])
        for each in dict.fromkeys((inner * length // rows.size, inner)):
            yield from (Layout(None, rows, each, shape, unpadded) for unpadded in choices)


def layouts_between(a: StoredTensor, b: StoredTensor) -> list[tuple[Layout, Layout]]:
    """The ways in which two tensors of one size may correspond."""
    ours, theirs = in_memory(a), in_memory(b)
    if (a.shape, ours) == (b.shape, theirs):
        return [(AS_IS, AS_IS)]
    return list(dict.fromkeys([(AS_IS, AS_IS), (ours, theirs), (AS_IS, transposed(b))]))
