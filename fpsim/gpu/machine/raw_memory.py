"""Byte-addressed memory, for PTX, in which each access brings its own type and width."""

from __future__ import annotations

from typing import Any

import numpy as np

from fpsim.array.containers import Array
from fpsim.gpu.machine.memory import Access, Buffer, Lanes
from fpsim.gpu.machine.undefined import UNWRITTEN

# The widest vector that an instruction moves, in bytes. Every width is a power of two, and so divides it.
WIDEST_ACCESS = 32


def unsigned(values: Array) -> Array:
    """The same bits as unsigned integers."""
    return values.view(f"u{values.itemsize}")


class RawBuffer(Buffer):
    """A buffer whose cells are bytes."""

    widest_span = WIDEST_ACCESS
    # Where the array's type is known: the bytes of one element, and the cell at which its first starts.
    element_bytes: int | None = None
    origin = 0

    def index_of(self, cell: int, width: int) -> int:
        return (super().index_of(cell, width) - self.origin) // (self.element_bytes or width)

    def held(self, entries: Array, grain: int) -> Array:
        return self.data[: len(self.data) // grain * grain].reshape(-1, grain).take(entries, axis=0)

    @classmethod
    def for_blocks(cls, name: str, size: int, blocks: int, zeroed: bool) -> RawBuffer:
        """Shared memory of `size` bytes for each of some blocks. What is `zeroed` is CUDA's own, and is trusted."""
        buffer = cls(name, np.zeros(blocks * _padded(size), np.uint8), None, (size,), shared=True)
        buffer.checked = not zeroed
        buffer.marks = None if zeroed else np.full(len(buffer.data), UNWRITTEN, np.uint8)
        return buffer

    @property
    def stride(self) -> int:
        return _padded(self.size)


def _padded(size: int) -> int:
    """A size rounded up, so that the next block's bytes are aligned for any access."""
    return -(-size // WIDEST_ACCESS) * WIDEST_ACCESS


class RawAccess(Access):
    """`count` consecutive values of `dtype` in each lane, at aligned byte offsets. See `Group.raw_access`."""

    dtype: np.dtype[Any]

    def __init__(self, buffer: Buffer, lanes: Lanes, index: Array, dtype: np.dtype[Any], count: int) -> None:
        super().__init__(buffer, lanes, index)
        self.dtype = dtype
        self.count = count
        self.span = dtype.itemsize * count
        assert WIDEST_ACCESS % self.span == 0, "the width of an access is a power of two"
        self.elements = self.cells // dtype.itemsize
        if count > 1:
            self.elements = np.add.outer(np.arange(count), self.elements)

    def as_stored(self, items: Array) -> Array:
        assert items.itemsize == self.dtype.itemsize, "values have the width of their access"
        return items.view(self.dtype)

    def read(self) -> Array:
        return typed_view(self.buffer.data, self.dtype).take(self.elements)

    def writable(self) -> Array:
        return typed_view(self.buffer.writable(), self.dtype)

    def _put(self, memory: Array, items: Array) -> None:
        if self.count == 1:
            super()._put(memory, items)
            return
        # Each lane's vector is moved whole.
        vectors, whole = np.empty((*self.lanes.picked_shape, self.count), memory.dtype), np.dtype(f"V{self.span}")
        vectors.transpose(-1, *range(vectors.ndim - 1))[...] = items
        typed_view(memory.view(np.uint8), whole).put(self.lanes.flat(self.cells // self.span), vectors.view(whole))

    def marks_in(self, marks: Array) -> Array:
        return typed_view(marks, np.dtype(f"u{self.dtype.itemsize}"))

    def marks_from_cells(self, marks: Array) -> Array:
        values = self.marks_in(marks).reshape(-1, self.count).T.reshape(self.count, *self.lanes.picked_shape)
        return values if self.count > 1 else np.asarray(values[0])

    def in_lane_order(self, picked: Array) -> Array:
        flat = self.lanes.flat(picked)
        return flat if self.count == 1 else np.broadcast_to(flat, (self.count, self.lanes.count)).T.ravel()

    def overwritten(self, items: Array) -> Array:
        differs = self.lanes.flat(unsigned(self.read()) != unsigned(items))
        return differs if self.count == 1 else np.asarray(differs.any(axis=0))


def typed_view(data: Array, dtype: np.dtype[Any] | None) -> Array:
    """Bytes as the whole values of `dtype` that fit in them. With None, a typed buffer's cells as they are."""
    if dtype is None:
        return data
    return data[: len(data) - len(data) % dtype.itemsize].view(dtype)
