"""The integer clock that both engines keep. It is all that decides a schedule.

- A warp's clock advances only at its memory operations, by a hash of (seed, warp, operations so far).
- A barrier sets the clock of each warp at it to the latest in the block, counting warps that have finished.
- Blocks start in id order, or in a shuffled one, each when a resident slot is free and the dispatcher is ready.

The constants come from the device's Scheduler.
"""

from __future__ import annotations

import copy
import heapq
from itertools import groupby
from typing import Any, NamedTuple

import numpy as np

from fpsim import rng
from fpsim.array.containers import CHUNK, Array, pieces
from fpsim.array.rounding.random_bits import bits_at
from fpsim.gpu.scheduler_presets import TICKS_PER_CYCLE, Scheduler

GLOBAL, SHARED, BARRIER, WARPGROUP_BARRIER = range(4)
# Warps in a warpgroup.
WARPGROUP = 4
# Fewer blocks than this are quicker to dispatch one at a time than as an array.
_FEWEST_TOGETHER = 48


def latency_stream(seed: int) -> int:
    return rng.stream(seed, rng.Purpose.LATENCY)


def latency(scheduler: Scheduler, kind: int, bits: Any) -> Any:
    """Cycles for one memory operation. The product of two uniform fields skews it to the right."""
    least, span = scheduler.shared_latency if kind == SHARED else scheduler.global_latency
    cycles = bits >> 48
    cycles *= bits & 0xFFFF
    cycles *= span
    cycles >>= 32
    cycles += least
    return cycles


def operation_index(warp: Any, count: Any) -> Any:
    """Where in the latency stream a warp's next memory operation draws its random bits."""
    return (warp << 32) + count


class Event(NamedTuple):
    """A memory operation or barrier of a group of blocks. `active` marks the warps in it, or is None for all."""

    kind: int
    active: Array | None


class Clocks:
    """The clocks of some consecutive blocks, shaped (blocks, warps), each from its own block's start."""

    def __init__(self, scheduler: Scheduler, key: int, first_block: int, blocks: int, warps: int) -> None:
        ids = np.arange(first_block * warps, (first_block + blocks) * warps, dtype=np.uint64)
        self.scheduler = scheduler
        self.key = key
        self.index = operation_index(ids.reshape(blocks, warps), 0)
        self.now: Array = np.zeros((blocks, warps), dtype=np.int64)
        self.done = 0

    def advance(self, events: list[Event], until: int) -> Array:
        """The clocks after the first `until` events."""
        self.run(events[self.done : until])
        self.done = max(self.done, until)
        return self.now

    def run(self, events: list[Event]) -> None:
        """Move the clocks past some events."""
        for (kind, in_all), alike in groupby(events, key=lambda event: (event.kind, event.active is None)):
            if in_all and kind in (GLOBAL, SHARED):
                self._pass_in_all_warps(kind, len(list(alike)))
            else:
                for event in alike:
                    self._pass(event)

    def repeat(self, trip: list[Event], count: int) -> None:
        """`run` a loop's trip `count` times. A block's warps must start it together, and end it at a barrier.

        Then no trip's duration depends on another's, so many are timed side by side.
        """
        operations = np.zeros_like(self.index)
        for kind, active in trip:
            if kind in (GLOBAL, SHARED):
                operations += True if active is None else active
        trips = copy.copy(self)
        for some in pieces(count, max(CHUNK // self.now.size, 1)):
            trips.index = self.index + np.multiply.outer(np.arange(some.start, some.stop, dtype=np.uint64), operations)
            trips.now = np.zeros(trips.index.shape, dtype=np.int64)
            trips.run(trip)
            self.now = self.now + trips.now.sum(axis=0)
        self.index += operations * np.uint64(count)

    def _pass(self, event: Event) -> None:
        kind, active = event
        if kind in (BARRIER, WARPGROUP_BARRIER):
            warps = self.now.shape[-1]
            size = warps if kind == BARRIER else WARPGROUP
            latest = np.maximum.reduceat(self.now, range(0, warps, size), axis=-1).repeat(size, axis=-1)[..., :warps]
            self.now = latest if active is None else np.where(active, latest, self.now)
            return
        cycles = latency(self.scheduler, kind, bits_at(self.key, self.index)).view(np.int64)
        self.now = self.now + (cycles if active is None else cycles * active)
        self.index += np.uint64(1) if active is None else active

    def _pass_in_all_warps(self, kind: int, count: int) -> None:
        """`count` memory operations in a row. Few warps draw many operations' latencies at once."""
        together = CHUNK // self.now.size
        if min(together, count) <= 1:
            for _ in range(count):
                self._pass(Event(kind, None))
            return
        for done in range(0, count, together):
            ahead = np.arange(min(together, count - done), dtype=np.uint64)
            drawn = bits_at(self.key, np.add.outer(ahead, self.index))
            self.now = self.now + latency(self.scheduler, kind, drawn).view(np.int64).sum(axis=0)
            self.index += np.uint64(len(ahead))


class Dispatcher:
    """Starts blocks one after another, no faster than the scheduler allows."""

    def __init__(self, scheduler: Scheduler) -> None:
        self.scheduler = scheduler
        self.ready_tick = 0

    def start(self, slot_free: int) -> int:
        """When the next block starts, given when its slot became free."""
        tick = max(self.ready_tick, slot_free * TICKS_PER_CYCLE)
        self.ready_tick = tick + self.scheduler.block_interval
        return tick // TICKS_PER_CYCLE

    def ticks(self, slots_free: Array) -> Array:
        """The ticks at which `start` would start the next blocks, one for each slot. None is started."""
        paced = np.arange(len(slots_free)) * self.scheduler.block_interval
        earliest = np.maximum(slots_free * TICKS_PER_CYCLE - paced, self.ready_tick)
        return np.maximum.accumulate(earliest) + paced


def _divided(values: Array, divisor: int) -> tuple[Array, Array]:
    """`numpy.divmod`, which takes several times as long."""
    quotients = values // divisor
    return quotients, values - quotients * divisor


def dispatch(scheduler: Scheduler, durations: Array, slots: int) -> tuple[Array, Array]:
    """When each block starts, and in which slot. It takes the slot that has been free the longest."""
    dispatcher = Dispatcher(scheduler)
    # A (time, slot) pair is held as time x slots + slot, which compares faster than a tuple.
    free = np.arange(min(slots, len(durations)))
    taken = np.empty(len(durations), dtype=np.int64)
    done = 0
    # Slots are taken in the order in which they are free now, until one of those taken is free again before the next.
    while len(durations) - done >= _FEWEST_TOGETHER:
        free.sort()
        times, places = _divided(free[: len(durations) - done], slots)
        ticks = dispatcher.ticks(times)
        starts = ticks // TICKS_PER_CYCLE * slots + places
        ends = starts + durations[done : done + len(starts)] * slots
        count = 1 + int(np.count_nonzero(free[1 : len(ends)] < np.minimum.accumulate(ends[:-1])))
        if count < _FEWEST_TOGETHER:
            break
        dispatcher.ready_tick = int(ticks[count - 1]) + scheduler.block_interval
        taken[done : done + count] = starts[:count]
        free[:count] = ends[:count]
        done += count
    heap = sorted(free.tolist())
    for block, duration in enumerate(durations[done:].tolist(), done):
        time, slot = divmod(heap[0], slots)
        start = taken[block] = dispatcher.start(time) * slots + slot
        heapq.heapreplace(heap, start + duration * slots)
    return _divided(taken, slots)
