"""Memory in the machine: a `Buffer` of cells, the `Lanes` that a mask leaves active, and an `Access` by those."""

from __future__ import annotations

import math
from functools import cached_property
from typing import Any

import numpy as np

from fpsim.array.adders.calculator import values_of
from fpsim.array.containers import Array, item_bytes, same_bits
from fpsim.errors import UnsupportedError
from fpsim.gpu.machine.ordering import FENCED, Phase
from fpsim.ieee.arithmetic import Arithmetic
from fpsim.ieee.formats import BINARY32, Format


class Buffer:
    """An array as a kernel sees it: it has a length and a shape, and is reached by `w.load` and `w.store`.

    Cells run along the last axis of `data`; any axes before it are a batch of independent problems.
    `format` is None for integers. A shared buffer holds the cells of each block of its group in turn.
    If `written` is set to a mask, it marks the cells that the kernel writes. If `unwritable` is set, a write is
    refused with that message. `marks` says which cells are undefined (see `undefined.py`), and is None while none is.
    """

    __slots__ = (
        *("data", "format", "initial", "initial_marks", "itemsize", "marks"),
        *("name", "shape", "shared", "size", "unwritable", "written"),
    )
    # The most cells that one lane's access covers.
    widest_span = 1
    # What an error adds about reading the buffer unwritten, such as how to fill it.
    advice = ""
    # Whether its elements may have padding, which a kernel copies without ever having written it.
    holds_structs = False
    # Whether races in it are looked for.
    checked = True

    def __init__(
        self, name: str, data: Array, fmt: Format | None, shape: tuple[int, ...] | None = None, shared: bool = False
    ) -> None:
        self.name = name
        self.initial = self.data = data
        self.format = fmt
        self.shape = data.shape[-1:] if shape is None else shape
        self.size = math.prod(self.shape)
        self.shared = shared
        self.itemsize: float = data.itemsize if fmt is None else item_bytes(fmt)
        self.written: Array | None = None
        self.unwritable: str | None = None
        self.initial_marks: Array | None = None
        self.marks: Array | None = None

    def __len__(self) -> int:
        return self.shape[0]

    def __getitem__(self, index: Any) -> Any:
        raise UnsupportedError(f"a kernel reads memory with w.load({self.name}, index), not {self.name}[index]")

    def __setitem__(self, index: Any, value: Any) -> None:
        raise UnsupportedError(f"a kernel writes memory with w.store({self.name}, index, value)")

    @property
    def described(self) -> str:
        """Its name in a sentence. One with a space, such as "local memory", is no variable's."""
        return self.name if " " in self.name else f"{'shared memory ' if self.shared else ''}{self.name!r}"

    @property
    def stride(self) -> int:
        """Cells from one block's shared memory to the next's."""
        return self.size

    def reset(self) -> None:
        """Go back to the start of the launch."""
        self.data = self.initial
        self.marks = None if self.initial_marks is None else self.initial_marks.copy()
        if self.written is not None:
            self.written = np.zeros(self.size, bool)

    def writable(self) -> Array:
        """The cells, copied on the first write so that a launch can start again."""
        if self.data is self.initial and not self.shared:
            self.data = np.array(self.initial, order="C")
        return self.data

    def index_of(self, cell: int, width: int) -> int:
        """The index that messages give for a cell, which was reached as a value of `width` cells."""
        return cell % self.stride if self.shared else cell

    def held(self, entries: Array, grain: int) -> Array:
        """The bytes in some runs of `grain` cells, with a row for each. Every NaN of a typed buffer has the same."""
        values = values_of(self.data)[entries]
        if self.format is not None:
            values = np.where(np.isnan(values), np.nan, values)
        return values[:, None].view(np.uint8)

    def cell_arithmetic(self, launch: Arithmetic) -> Arithmetic:
        """The launch's arithmetic, narrowed if these cells cannot hold its values."""
        if self.format is None or self.format.holds(launch.format):
            return launch
        return launch.replace(format=self.format)

    def atomic_arithmetic(self, launch: Arithmetic) -> Arithmetic:
        """What atomic additions to these cells round in. On binary32 in global memory, hardware flushes."""
        arithmetic = self.cell_arithmetic(launch)
        if arithmetic.format == BINARY32 and not self.shared:
            return arithmetic.replace(flush_subnormals=True)
        return arithmetic


class Window(Buffer):
    """The cells of `whole` from `start` on, under a name and a shape of their own. Accesses go to `whole`."""

    __slots__ = ("start", "whole")

    def __init__(self, name: str, whole: Buffer, start: int, shape: tuple[int, ...]) -> None:
        super().__init__(name, whole.initial[:0], whole.format, shape)
        self.whole = whole
        self.start = start


class Lanes:
    """The threads that a mask leaves active, in a group shaped (blocks, threads).

    A mask that is the same in every block picks whole columns, which is much the faster case.
    `count` and `warps` are how many lanes and warps are active. `mask` marks those lanes and `active` those warps,
    and both are None if all lanes are.
    """

    def __init__(self, shape: tuple[int, int], mask: Array | None, warp_size: int) -> None:
        self.shape = shape
        self.warp_size = warp_size
        self.rows: Any = slice(None)
        self.columns: Any = slice(None)
        self.count = shape[0] * shape[1]
        self.warps = self.count // warp_size
        self.mask = self.active = None
        if mask is None or mask.all():
            return
        if mask.ndim and len(mask) > 1 and (mask == mask[0]).all():
            mask = mask[:1]
        height = mask.shape[0] if mask.ndim else 1
        self.mask = mask = np.broadcast_to(mask, (height, shape[1]))
        self.active = ballots(mask, warp_size) != 0
        if height == 1:
            self.columns = np.flatnonzero(mask)
        else:
            self.rows, self.columns = np.nonzero(mask)
        self.count = len(self.columns) * (shape[0] // height)
        self.warps = int(np.count_nonzero(self.active)) * (shape[0] // height)

    @classmethod
    def listed(cls, shape: tuple[int, int], rows: Array, columns: Array, warp_size: int) -> Lanes:
        """The threads at those rows and columns, in that order. One may be listed many times."""
        mask = np.zeros(shape, bool)
        mask[rows, columns] = True
        lanes = cls(shape, None, warp_size)
        lanes.rows, lanes.columns, lanes.count, lanes.mask = rows, columns, len(rows), mask
        lanes.active = ballots(mask, warp_size) != 0
        lanes.warps = int(np.count_nonzero(lanes.active))
        return lanes

    @property
    def uniform(self) -> bool:
        return isinstance(self.rows, slice)

    def pick(self, data: Array) -> Array:
        """A register's active lanes. Axes of length 1 may stay so, where the mask is uniform."""
        if data.ndim == 0:
            return data
        if self.uniform:
            return data if data.shape[-1] == 1 else data[..., self.columns]
        return np.broadcast_to(data, data.shape[:-2] + self.shape)[..., self.rows, self.columns]

    @cached_property
    def picked_shape(self) -> tuple[int, ...]:
        return (self.shape[0], self.count // self.shape[0]) if self.uniform else (self.count,)

    def flat(self, picked: Array) -> Array:
        """Picked lanes along one axis, in order of block and thread."""
        if picked.shape == self.picked_shape:
            return picked.reshape(-1)
        batch = picked.shape[: max(picked.ndim - len(self.picked_shape), 0)]
        return np.broadcast_to(picked, batch + self.picked_shape).reshape(*batch, self.count)

    def spread(self, picked: Array, zeros: Any) -> Array:
        """Picked lanes back in a register, with `zeros(shape)` in the others."""
        if self.mask is None:
            return picked
        out: Array = zeros(picked.shape[: max(picked.ndim - len(self.picked_shape), 0)] + self.shape)
        out[..., self.rows, self.columns] = picked
        return out

    def per_warp(self) -> tuple[Array, Array]:
        """The active warps' numbers within the group, and how many active lanes each has."""
        if self.mask is None:
            return np.arange(self.warps), np.full(self.warps, self.warp_size, dtype=np.int8)
        counts = self.mask.reshape(len(self.mask), -1, self.warp_size).sum(axis=2, dtype=np.int8)
        counts = np.broadcast_to(counts, (self.shape[0], counts.shape[1])).ravel()
        warps = np.flatnonzero(counts)
        return warps, counts[warps]


def ballots(mask: Array, warp_size: int) -> Array:
    """A (blocks, threads) mask as one word for each warp, with lane 0 in the lowest bit."""
    packed = np.packbits(mask, axis=-1, bitorder="little")
    return np.ascontiguousarray(packed).view(f"<u{warp_size // 8}")


class Access:
    """The cells of a buffer that one memory instruction touches. Each array has values for the active lanes only.

    `index` is each lane's first cell, and `cells` is the same counted from the group's first block, which differs in
    shared memory. `elements` index the memory as the access's type sees it, which differs only in a raw buffer.
    """

    # Each lane moves `count` values of `dtype`, which cover `span` cells. Here that is one cell, of the buffer's type.
    dtype: np.dtype[Any] | None = None
    count = 1
    span = 1
    # A compiler's store to shared memory of a value that several threads hold, with no mask to pick one of them.
    # It is no race that its lanes share a cell, nor that its warps do where they leave the same bits.
    redundant = False
    # The marks of the values, picked as they are. A load sets them, and a front end does before a store.
    marks: Array | None = None
    # For an atomic: what it orders, and whether it `replaces` the cell's value without looking at it.
    ordering = FENCED
    replaces = False
    # A volatile load or store, which goes past the cache. See `Cause.may_branch`, and `races/happens_before.py`.
    volatile = False
    # For an access by a copy engine: only a thread that has waited for this phase comes after it.
    completes: Phase | None = None

    def __init__(self, buffer: Buffer, lanes: Lanes, index: Array) -> None:
        self.buffer = buffer
        self.lanes = lanes
        self.index = index
        blocks = lanes.shape[0]
        if buffer.shared and blocks > 1:
            self.cells = index + lanes.pick(np.arange(blocks)[:, None] * buffer.stride)
        else:
            self.cells = index if index.ndim else index.reshape((1,) * len(lanes.picked_shape))
        self.elements = self.cells

    def as_stored(self, items: Array) -> Array:
        """Values in the type of the memory."""
        return items

    def in_lane_order(self, picked: Array) -> Array:
        """Values or elements along one last axis: by block, then thread, then place in a vector."""
        return self.lanes.flat(picked)

    def read(self) -> Array:
        # np.take is the faster, but it would copy a strided buffer on every call.
        data = self.buffer.data
        return np.asarray(data.take(self.elements, axis=-1) if data.flags.c_contiguous else data[..., self.elements])

    def writable(self) -> Array:
        """The memory that `elements` index."""
        return self.buffer.writable()

    def write(self, items: Array) -> None:
        """Where lanes share a cell, the highest one wins."""
        self._put(self.writable(), items)

    def _put(self, memory: Array, items: Array) -> None:
        memory[..., self.in_lane_order(self.elements)] = self.in_lane_order(items)

    def marks_in(self, marks: Array) -> Array:
        """A buffer's marks, as `elements` index them."""
        return marks

    def marks_from_cells(self, marks: Array) -> Array:
        """A mark for each cell of each active lane in turn, as picked marks."""
        return marks.reshape(self.lanes.picked_shape)

    def read_marks(self) -> Array | None:
        if self.buffer.marks is None:
            return None
        marks = self.marks_in(self.buffer.marks).take(self.elements)
        return marks if marks.any() else None

    def write_marks(self, marks: Array | None) -> None:
        """Where lanes share a cell, it is undefined if any of their values is."""
        buffer = self.buffer
        if buffer.marks is None:
            if marks is None:
                return
            buffer.marks = np.zeros(buffer.data.shape[-1], np.uint8)
        held = self.marks_in(buffer.marks)
        if marks is not None and marks.all():
            self._put(held, marks)
            return
        held[self.elements] = 0
        if marks is not None:
            elements, marks = self.in_lane_order(self.elements), self.in_lane_order(marks)
            held[elements[marks != 0]] = marks[marks != 0]
        elif buffer.shared and not buffer.marks.view(bool).any():
            buffer.marks = None

    def last_in_warp(self) -> Array:
        """The positions among the active lanes of those that are their warp's highest to use a cell."""
        warps, counts = self.lanes.per_warp()
        keys = self.lanes.flat(self.cells) * (warps[-1] + 1) + np.repeat(warps, counts)
        return np.asarray(len(keys) - 1 - np.unique(keys[::-1], return_index=True)[1])

    def overwritten(self, items: Array) -> Array:
        """After a write: the active lanes whose cell holds another lane's different value."""
        held, sent = self.lanes.flat(self.read()), self.lanes.flat(items)
        if self.buffer.format is None:
            return np.asarray(held != sent)
        return ~same_bits(values_of(held), values_of(sent))
