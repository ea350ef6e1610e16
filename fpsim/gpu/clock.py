"""The integer clock that both drivers keep. It is all that decides a schedule.

- A warp's clock advances only at its memory operations, by a hash of (seed, warp, operations so far).
- A barrier sets every clock in the block to the latest of them.
- Blocks start in id order as resident slots free, and the slots first open one after another.

The constants are fitted to the block completion order recorded on a V100, and are frozen: changing one
changes the bits that every seed gives.
"""

from __future__ import annotations

import heapq
from typing import Any, NamedTuple

import numpy as np

from fpsim import rng
from fpsim.array.containers import Array
from fpsim.array.words import words

GLOBAL, SHARED, BARRIER = range(3)
# The least latency of each memory, and how far above that it can go, in cycles. Shared memory
# varies widely, as waiting to issue does on a busy SM, so that a missing barrier shows in the result.
LATENCY = {GLOBAL: (300, 1400), SHARED: (2, 104)}
# Slot s opens at s x STAGGER / 16 cycles.
STAGGER = 4


def latency_stream(seed: int) -> int:
    return rng.stream(seed, rng.Purpose.LATENCY)


def latency(kind: int, word: Any) -> Any:
    """Cycles for one memory operation. The product of two uniform fields skews it to the right."""
    least, span = LATENCY[kind]
    return least + ((word >> 48) * (word & 0xFFFF) * span >> 32)


def operation_index(warp: Any, count: Any) -> Any:
    """Which word of the latency stream a warp's next memory operation draws."""
    return (warp << 32) + count


def opening_time(slot: Any) -> Any:
    return slot * STAGGER >> 4


class Event(NamedTuple):
    """A memory operation or barrier of a group of blocks. `active` marks the warps in it, or is None for all."""

    kind: int
    active: Array | None


class Clocks:
    """The clocks of some consecutive blocks, shaped (blocks, warps), each from its own block's start."""

    def __init__(self, key: int, first_block: int, blocks: int, warps: int) -> None:
        ids = np.arange(first_block * warps, (first_block + blocks) * warps, dtype=np.uint64)
        self.key = key
        self.index = operation_index(ids.reshape(blocks, warps), 0)
        self.now: Array = np.zeros((blocks, warps), dtype=np.int64)
        self.done = 0

    def advance(self, events: list[Event], until: int) -> Array:
        """The clocks after the first `until` events."""
        for kind, active in events[self.done : until]:
            if kind == BARRIER:
                self.now = np.broadcast_to(self.now.max(axis=1, keepdims=True), self.now.shape)
                continue
            cycles = latency(kind, words(self.key, self.index)).view(np.int64)
            self.now = self.now + (cycles if active is None else cycles * active)
            self.index += np.uint64(1) if active is None else active
        self.done = max(self.done, until)
        return self.now


def dispatch(durations: Array, slots: int) -> tuple[Array, Array]:
    """When each block starts, and in which slot."""
    used = min(slots, len(durations))
    free = [opening_time(slot) * slots + slot for slot in range(used)]
    taken = [heapq.heapreplace(free, free[0] + duration) for duration in (durations * slots).tolist()]
    return np.divmod(np.array(taken, dtype=np.int64), slots)
