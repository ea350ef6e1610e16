"""Lockstep's screen for possible races. Beside each cell it keeps which warp last wrote it, and which have read it.

Lockstep runs every warp's instruction at once, which hides a missing barrier. These checks are quick and err
on the safe side: they only hand the launch to the stepped engine, whose detector says what is really a race.
"""

from __future__ import annotations

import numpy as np

from fpsim.array.containers import Array
from fpsim.gpu.machine.interface import NeedsStepping
from fpsim.gpu.machine.memory import Access, Buffer

# A stamp says who made an access, and when. From the top, its fields are the block, the barriers passed and the warp.
_BLOCK_SHIFT, _BARRIER_SHIFT = 32, 6
# A full warp field, which is no real warp's number.
_SEVERAL_WARPS = (1 << _BARRIER_SHIFT) - 1
_NOBODY, _SEVERAL_BLOCKS = -1, -2


def stamps(block: Array | int, barriers: Array | int, warp: Array) -> Array:
    return np.asarray((block << _BLOCK_SHIFT) + (barriers << _BARRIER_SHIFT) + warp)


def _other_block(a: Array, b: Array) -> Array:
    return np.asarray((a ^ b) >> _BLOCK_SHIFT != 0)


def _ordered(earlier: Array, now: Array) -> Array:
    """Where an earlier access is by nobody, by the same warp, or by the same block before a barrier."""
    difference = earlier ^ now
    barrier_between = (difference >> _BLOCK_SHIFT == 0) & (difference > _SEVERAL_WARPS)
    return np.asarray((earlier == _NOBODY) | (difference == 0) | barrier_between)


class ShadowMemory:
    """Who last wrote each cell of a buffer, and who has read it.

    While every block of a group uses its shared memory alike, one block's worth of cells stands for all.
    Likewise one entry stands for `grain` cells, the narrowest access so far: four bytes, say, in an array of floats.
    """

    def __init__(self, buffer: Buffer) -> None:
        self.buffer = buffer
        self.grain = buffer.widest_span
        self.writer = np.full(buffer.stride // self.grain, _NOBODY)
        self.reader = np.full(buffer.stride // self.grain, _NOBODY)

    def _entries(self, access: Access, who: Array) -> tuple[Array, Array]:
        """The entries that an access covers, and the stamp that it brings to each."""
        if access.span < self.grain:
            self.writer = np.repeat(self.writer, self.grain // access.span)
            self.reader = np.repeat(self.reader, self.grain // access.span)
            self.grain = access.span
        entries, lanes = access.cells, access.lanes
        blocks = lanes.shape[0]
        if self.buffer.shared and len(self.writer) * self.grain < blocks * self.buffer.stride:
            blocks_alike = lanes.uniform and access.index.shape[:1] in ((), (1,)) and len(who) == 1
            if blocks_alike:
                entries = access.index
            else:
                self.writer = np.tile(self.writer, blocks)
                self.reader = np.tile(self.reader, blocks)
        who = lanes.pick(who)
        if self.grain > 1:
            entries = np.asarray(entries // self.grain)
        if access.span > self.grain:
            entries = entries[..., None] + np.arange(access.span // self.grain)
            who = who[..., None]
        entries, who = np.broadcast_arrays(entries, who)
        return entries.ravel(), who.ravel()

    def read(self, access: Access, who: Array) -> None:
        entries, now = self._entries(access, who)
        writer, earlier = self.writer[entries], self.reader[entries]
        if not _ordered(writer, now).all() or (self.buffer.shared and writer.min() == _NOBODY):
            raise NeedsStepping
        self.reader[entries] = now
        # Lanes of this instruction may share a cell, in which case only one of their stamps stayed.
        kept = self.reader[entries]
        crowded = np.flatnonzero((kept != now) | ~_ordered(earlier, now))
        entries, now, kept, earlier = entries[crowded], now[crowded], kept[crowded], earlier[crowded]
        self.reader[entries] = now | _SEVERAL_WARPS
        apart = _other_block(kept, now) | ((earlier != _NOBODY) & _other_block(earlier, now))
        self.reader[entries[apart]] = _SEVERAL_BLOCKS

    def write(self, access: Access, who: Array) -> None:
        entries, now = self._entries(access, who)
        ordered = _ordered(self.writer[entries], now) & _ordered(self.reader[entries], now)
        self.writer[entries] = now
        alone = self.writer[entries] == now
        if not (ordered if access.redundant else ordered & alone).all():
            raise NeedsStepping
        if access.redundant:
            self.writer[entries[~alone]] |= _SEVERAL_WARPS

    def require_ordered(self, access: Access, who: Array) -> None:
        """Before an atomic on shared memory: its cells are written, and no other warp is still using them."""
        entries, now = self._entries(access, who)
        writer = self.writer[entries]
        if writer.min() == _NOBODY or not (_ordered(writer, now) & _ordered(self.reader[entries], now)).all():
            raise NeedsStepping
