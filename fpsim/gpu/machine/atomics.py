"""Atomic additions: logged as a kernel runs, then committed in the order that the clock gives them."""

from __future__ import annotations

from functools import cached_property
from typing import NamedTuple

import numpy as np

from fpsim.array.adders import Adder, fold_segments
from fpsim.array.containers import Array
from fpsim.gpu.machine.memory import Access, Buffer


class Batch(NamedTuple):
    """One atomic instruction of a group. Each of `warps` has `counts` consecutive entries of the rest.

    `cells` has one entry if every lane adds to the same cell.
    """

    warps: Array
    counts: Array
    cells: Array
    items: Array

    @classmethod
    def of(cls, access: Access, items: Array, first_warp: int) -> Batch:
        lanes = access.lanes
        warps, counts = lanes.per_warp()
        cells = access.cells.ravel() if access.cells.size == 1 else lanes.flat(access.cells)
        return cls(warps + first_warp, counts, cells, lanes.flat(items))


def add_in_order(buffer: Buffer, data: Array, cells: Array, items: Array, adder: Adder) -> None:
    """Add `items`, whose first axis is in commit order, into `data` at `cells`."""
    target = np.moveaxis(data, -1, 0)
    if buffer.format is None:
        np.add.at(target, np.broadcast_to(cells, items.shape[:1]), items.astype(data.dtype))
        return
    adder = buffer.atomic_adder(adder)
    if cells.min() == cells.max():
        target[cells[0]] = adder.fold(items, target[cells[0], ...])
        return
    order = np.argsort(cells, kind="stable")
    ordered = cells[order]
    first = np.flatnonzero(np.concatenate([[True], ordered[1:] != ordered[:-1]]))
    touched = ordered[first]
    target[touched] = fold_segments(adder, target[touched], items[order], np.diff(first, append=len(cells)))


class AtomicLog:
    """Every pending atomic addition to one buffer."""

    def __init__(self, buffer: Buffer) -> None:
        self.buffer = buffer
        self.batches: list[Batch] = []

    @cached_property
    def _whole(self) -> Batch:
        cells = [batch.cells for batch in self.batches]
        if any(len(part) > 1 or part[0] != cells[0][0] for part in cells):
            cells = [np.broadcast_to(batch.cells, batch.items.shape[-1:]) for batch in self.batches]
        else:
            cells = cells[:1]
        return Batch(
            np.concatenate([batch.warps for batch in self.batches]),
            np.concatenate([batch.counts for batch in self.batches]),
            np.concatenate(cells),
            np.concatenate([np.moveaxis(batch.items, -1, 0) for batch in self.batches]),
        )

    @property
    def warps(self) -> Array:
        """The warp of each logged instruction."""
        return self._whole.warps

    @property
    def contention(self) -> int:
        """The most additions that one cell receives."""
        whole = self._whole
        return len(whole.items) if len(whole.cells) == 1 else int(np.bincount(whole.cells).max())

    def commit(self, data: Array, times: Array | None, adder: Adder) -> None:
        """Apply the log to `data` by (time, warp, lane), or with no times in launch order."""
        warps, counts, cells, items = self._whole
        if times is None:
            order = np.argsort(warps, kind="stable")
        else:
            # No warp has two instructions at one time, so the keys differ and any sort gives this order.
            order = np.argsort(times * (int(warps.max()) + 1) + warps)
        if len(items) > len(warps):
            first, taken = (np.cumsum(counts, dtype=np.int64) - counts)[order], counts[order]
            order = np.repeat(first - (np.cumsum(taken, dtype=np.int64) - taken), taken)
            order += np.arange(len(items))
        add_in_order(self.buffer, data, cells if len(cells) == 1 else cells[order], items[order], adder)
