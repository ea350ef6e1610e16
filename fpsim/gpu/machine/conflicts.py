"""Notice, in lockstep, that the order of warps might matter.

Lockstep runs every warp's instruction at once, which hides a missing barrier. These checks are quick and err
on the safe side: they only hand the launch to the stepped driver, whose tracker says what is really a race.
"""

from __future__ import annotations

import numpy as np

from fpsim.array.containers import Array
from fpsim.gpu.machine.groups import NeedsStepping
from fpsim.gpu.machine.memory import Access, Buffer

# A stamp is block << 32 | barriers passed << 6 | warp. These two stand for no one, and for several blocks.
_NOBODY, _SEVERAL_BLOCKS = -1, -2
_SEVERAL_WARPS = 63


def stamps(block: Array | int, barriers: int, warp: Array) -> Array:
    return np.asarray((block << 32) + (barriers << 6) + warp)


def _ordered(earlier: Array, now: Array) -> Array:
    """Where an earlier access is by nobody, by the same warp, or by the same block before a barrier."""
    difference = earlier ^ now
    return np.asarray((earlier == _NOBODY) | (difference == 0) | ((difference >> 32 == 0) & (difference > 63)))


class Shadow:
    """Who last wrote each cell of a buffer, and who has read it.

    While every block of a group uses its shared memory alike, one block's worth of cells stands for all.
    """

    def __init__(self, buffer: Buffer) -> None:
        self.buffer = buffer
        self.writer = np.full(buffer.size, _NOBODY)
        self.reader = np.full(buffer.size, _NOBODY)

    def _cells(self, access: Access, who: Array) -> tuple[Array, Array]:
        cells, blocks = access.cells, access.lanes.shape[0]
        if self.buffer.shared and len(self.writer) < blocks * self.buffer.size:
            if access.lanes.uniform and access.index.shape[:1] in ((), (1,)):
                cells = access.index
            else:
                self.writer, self.reader = np.tile(self.writer, blocks), np.tile(self.reader, blocks)
        cells, who = np.broadcast_arrays(cells, access.lanes.pick(who))
        return cells.ravel(), who.ravel()

    def read(self, access: Access, who: Array) -> None:
        cells, now = self._cells(access, who)
        writer, earlier = self.writer[cells], self.reader[cells]
        if not _ordered(writer, now).all() or (self.buffer.shared and writer.min() == _NOBODY):
            raise NeedsStepping
        self.reader[cells] = now
        # Lanes of this instruction may share a cell, in which case only one of their stamps stayed.
        kept = self.reader[cells]
        crowded = np.flatnonzero((kept != now) | ~_ordered(earlier, now))
        cells, now, kept, earlier = cells[crowded], now[crowded], kept[crowded], earlier[crowded]
        self.reader[cells] = now | _SEVERAL_WARPS
        apart = ((kept ^ now) >> 32 != 0) | ((earlier != _NOBODY) & ((earlier ^ now) >> 32 != 0))
        self.reader[cells[apart]] = _SEVERAL_BLOCKS

    def write(self, access: Access, who: Array) -> None:
        cells, now = self._cells(access, who)
        ordered = _ordered(self.writer[cells], now) & _ordered(self.reader[cells], now)
        self.writer[cells] = now
        if not (ordered & (self.writer[cells] == now)).all():
            raise NeedsStepping

    def require_settled(self, access: Access, who: Array) -> None:
        """Before an atomic on shared memory: its cells are written, and no other warp is still using them."""
        cells, now = self._cells(access, who)
        writer = self.writer[cells]
        if writer.min() == _NOBODY or not (_ordered(writer, now) & _ordered(self.reader[cells], now)).all():
            raise NeedsStepping
