"""A reduction as ATen's TensorIterator sees it: axes sorted from the fastest, and merged where they adjoin."""

from __future__ import annotations

import math
from dataclasses import dataclass

import numpy as np

from fpsim.array.containers import Array
from fpsim.array.intake.sources import Layout
from fpsim.errors import no_model
from fpsim.ieee.formats import Format
from fpsim.orders.libraries.aten.context import refusal
from fpsim.orders.libraries.base import Loop, merged_loops

# A tensor that spans more bytes than a signed 32-bit index reaches is reduced in pieces.
INDEXABLE_BYTES = 2**31 - 1

Axes = int | tuple[int, ...] | None


def reduced_axes(axis: Axes, ndim: int) -> tuple[int, ...]:
    if axis is None:
        return tuple(range(ndim))
    return tuple(sorted(a % ndim for a in (axis if isinstance(axis, tuple) else (axis,))))


def check_strides(order: str, layout: Layout) -> None:
    steps = [stride for size, stride in zip(layout.shape, layout.strides, strict=True) if size > 1]
    if any(step < 0 or step % 1 for step in steps):
        raise no_model(order, "a reversed or unevenly strided view", "PyTorch has no such tensor, so copy it first")


@dataclass(frozen=True)
class Iteration:
    """The sums of a tensor over `axes`. `offset` is in elements, and None if nobody has stated it."""

    layout: Layout
    axes: tuple[int, ...]
    offset: int | None

    def check(self, storage: Format) -> None:
        """Refuse a layout that PyTorch cannot hold, or whose reduction is not modelled."""
        shape, strides = self.layout.shape, self.layout.strides
        if 0 in shape:
            return
        check_strides("torch", self.layout)
        if self.offset is None and not self.layout.contiguous:
            raise refusal("a strided view whose start is unknown", "give torch:offset=N, or copy it first")
        steps = [strides[axis] for axis in self.axes if shape[axis] > 1]
        if len(steps) > 1 and (0 in steps or len(set(steps)) < len(steps)):
            raise refusal("a sum over several axes that overlap in memory", "copy the view first")
        span = sum((size - 1) * stride for size, stride in zip(shape, strides, strict=True))
        if span * storage.width // 8 >= INDEXABLE_BYTES:
            raise refusal("a tensor of over 2 GiB", "PyTorch reduces it in pieces")

    @property
    def kept_axes(self) -> tuple[int, ...]:
        return tuple(axis for axis in range(len(self.layout.shape)) if axis not in self.axes)

    @property
    def reading_order(self) -> tuple[int, ...]:
        """The reduced axes, from the slowest in memory to the fastest."""
        return tuple(sorted(self.axes, key=lambda axis: -self.layout.strides[axis]))

    @property
    def reduced(self) -> list[Loop]:
        return merged_loops(self.layout, reversed(self.reading_order))

    @property
    def kept(self) -> list[Loop]:
        """The output is contiguous, and its strides order these loops whatever the input's are."""
        return merged_loops(self.layout, reversed(self.kept_axes))

    @property
    def terms(self) -> int:
        return math.prod(self.layout.shape[axis] for axis in self.axes)

    @property
    def outputs(self) -> int:
        return math.prod(self.layout.shape[axis] for axis in self.kept_axes)

    def starts(self) -> Array:
        """Where in the allocation each sum's first term is, in the C order of the outputs."""
        starts = np.array([self.offset or 0])
        for size, stride in self.kept:
            starts = np.add.outer(np.arange(size) * int(stride), starts).ravel()
        return starts

    def as_read(self, items: Array) -> Array:
        """Terms whose first axis runs over `axes` in C order, in the order that the kernel numbers them."""
        unfolded = items.reshape(*(self.layout.shape[axis] for axis in self.axes), -1)
        order = [self.axes.index(axis) for axis in self.reading_order]
        return unfolded.transpose(*order, len(order)).reshape(items.shape)
