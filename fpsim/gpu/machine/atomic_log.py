"""The log of the atomics whose result is not read, such as an `atomicAdd` onto a total.

Lockstep meets all warps' atomics at once, before it knows their order. So it logs them, and later *commits* the log: it
applies the entries to memory in the order that a seed's clock gives. Another seed commits the same log in another
order.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from fpsim.array.adders.base import Adder
from fpsim.array.containers import CHUNK, Array, pieces
from fpsim.gpu.machine.atomic_ops import Reduction
from fpsim.gpu.machine.memory import Access, Buffer
from fpsim.gpu.machine.raw_memory import typed_view

# Putting a lane's entry in order takes several times the entry's own memory, so a long log goes in pieces.
_INSTRUCTIONS_AT_ONCE = 2**16


class AtomicTarget(NamedTuple):
    """What the atomics of one log have in common: the buffer, the operation, and in a raw buffer the values' type."""

    buffer: Buffer
    reduction: Reduction
    dtype: np.dtype[Any] | None

    def apply(self, data: Array, elements: Array, items: Array, adder: Adder) -> None:
        """Combine `items`, whose first axis is in commit order, into the buffer's cells `data`."""
        memory = np.moveaxis(typed_view(data, self.dtype), -1, 0)
        self.reduction.apply(memory, elements, items, adder)

    def apply_now(self, access: Access, items: Array, adder: Adder) -> None:
        """Combine one instruction's picked values into the buffer, lane after lane."""
        ordered = np.moveaxis(access.in_lane_order(items), -1, 0)
        self.apply(self.buffer.writable(), access.in_lane_order(access.elements), ordered, adder)


def update_lane_by_lane(access: Access, update: Callable[[int, Array], Array] | None) -> Array:
    """Carry out `Group.atomic_update`, or with None only read, and give the old values."""
    if update is None:
        return np.array(access.in_lane_order(access.read()))
    elements = access.in_lane_order(access.elements).tolist()
    memory = access.writable()
    old = np.empty(len(elements), dtype=memory.dtype)
    for i, element in enumerate(elements):
        old[i] = memory[element]
        memory[element] = update(i, old[i, ...])
    return old


class LoggedAtomic(NamedTuple):
    """One atomic instruction of a group, with an entry in `elements` and `items` for each active lane.

    Warp `warps[i]` has the next `counts[i]` entries. `elements` has just one if every lane has the same address.
    """

    warps: Array
    counts: Array
    elements: Array
    items: Array

    @classmethod
    def of(cls, access: Access, items: Array, first_warp: int) -> LoggedAtomic:
        warps, counts = access.lanes.per_warp()
        if access.count > 1:
            counts = counts.astype(np.int64) * access.count
        elements = access.elements
        elements = elements.ravel() if elements.size == 1 else access.in_lane_order(elements)
        return cls(warps + first_warp, counts, elements, access.in_lane_order(items))

    @property
    def nbytes(self) -> int:
        return sum(part.nbytes for part in self)


class AtomicLog:
    """Every pending atomic of one target."""

    def __init__(self, target: AtomicTarget) -> None:
        self.target = target
        self.instructions: list[LoggedAtomic] = []

    @cached_property
    def _whole(self) -> LoggedAtomic:
        elements = [logged.elements for logged in self.instructions]
        if any(len(part) > 1 or part[0] != elements[0][0] for part in elements):
            elements = [np.broadcast_to(logged.elements, logged.items.shape[-1:]) for logged in self.instructions]
        else:
            elements = elements[:1]
        return LoggedAtomic(
            np.concatenate([logged.warps for logged in self.instructions]),
            np.concatenate([logged.counts for logged in self.instructions]),
            np.concatenate(elements),
            np.concatenate([np.moveaxis(logged.items, -1, 0) for logged in self.instructions]),
        )

    @property
    def warps(self) -> Array:
        """The warp of each logged instruction."""
        return self._whole.warps

    @property
    def cells(self) -> Array:
        """The buffer's cells that the log changes, each once."""
        width = 1 if self.target.dtype is None else self.target.dtype.itemsize
        starts = np.unique(self._whole.elements) * width
        return np.asarray(starts[:, None] + np.arange(width)).ravel()

    @property
    def contention(self) -> int:
        """The most atomics that one address receives."""
        whole = self._whole
        return len(whole.items) if len(whole.elements) == 1 else int(np.bincount(whole.elements).max())

    def is_shared_by_blocks(self, warps_per_block: int) -> bool:
        """Whether two blocks have atomics on one address."""
        whole = self._whole
        blocks = np.repeat(whole.warps // warps_per_block, whole.counts)
        pairs = np.unique(np.stack(np.broadcast_arrays(whole.elements, blocks)), axis=1)
        return len(np.unique(pairs[0])) < len(pairs[0])

    def commit(self, data: Array, times: Array | None, adder: Adder) -> None:
        """Apply the log to `data` by (time, warp, lane), or with no times in launch order. It overwrites `times`."""
        warps, counts, elements, items = self._whole
        order = np.argsort(warps, kind="stable") if times is None else commit_order(times, warps)
        for entries in _entries_in_order(order, counts) if len(items) > len(warps) else [order]:
            self.target.apply(data, elements if len(elements) == 1 else elements[entries], items[entries], adder)


def commit_order(times: Array, warps: Array | None = None) -> Array:
    """The indices of atomic instructions by time, and at one time by warp. It overwrites `times`.

    With no `warps`, instruction i is that of warp i.
    """
    if warps is not None and (warps[1:] < warps[:-1]).any():
        # No warp has two instructions at one time, so the keys differ and any sort gives this order.
        return np.argsort(times * (int(warps.max()) + 1) + warps)
    # Sorting times that carry their index in the low bits is several times quicker than an argsort.
    index_bits = len(times).bit_length()
    for piece in pieces(len(times), CHUNK):
        times[piece] = times[piece] << index_bits | np.arange(piece.start, piece.stop)
    times.sort()
    times &= (1 << index_bits) - 1
    return times


def _entries_in_order(order: Array, counts: Array) -> Iterator[Array]:
    """From an order of instructions, each with `counts` consecutive entries, to the entries' order, in pieces."""
    old_starts = np.cumsum(counts, dtype=np.int64) - counts
    for piece in pieces(len(order), _INSTRUCTIONS_AT_ONCE):
        ordered_counts = counts[order[piece]]
        new_starts = np.cumsum(ordered_counts, dtype=np.int64) - ordered_counts
        entries = np.repeat(old_starts[order[piece]] - new_starts, ordered_counts)
        entries += np.arange(len(entries))
        yield entries


def overlap(logs: Iterable[AtomicLog]) -> bool:
    """Whether two logs change one cell, so that they cannot be committed one after the other."""
    by_buffer: dict[Buffer, list[AtomicLog]] = {}
    for log in logs:
        by_buffer.setdefault(log.target.buffer, []).append(log)
    for several in by_buffer.values():
        if len(several) > 1:
            cells = np.concatenate([log.cells for log in several])
            if len(np.unique(cells)) < len(cells):
                return True
    return False
