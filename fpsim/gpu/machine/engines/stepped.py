"""The stepped engine, which is the reference: each warp runs alone, and always the one whose clock is least.

A warp is a greenlet. It advances its clock at a memory operation and gives way until that time comes, so
memory sees every operation in order of (time, warp, lane).
"""

from __future__ import annotations

import heapq
from collections import Counter
from collections.abc import Callable, Hashable
from dataclasses import dataclass, field
from typing import Any, TypeVar

import numpy as np
from greenlet import getcurrent, greenlet

from fpsim import rng
from fpsim.array.containers import Array
from fpsim.gpu.machine import clock
from fpsim.gpu.machine.atomic_log import AtomicLog, AtomicTarget, LoggedAtomic, update_lane_by_lane
from fpsim.gpu.machine.atomic_ops import Reduction
from fpsim.gpu.machine.engines.runaway_loops import Watchdog
from fpsim.gpu.machine.engines.spin_waits import SpinWatch
from fpsim.gpu.machine.finished_run import Run
from fpsim.gpu.machine.interface import Group, Job, fault
from fpsim.gpu.machine.memory import Access, Buffer, Lanes
from fpsim.gpu.machine.races.detector import ATOMIC, READ, WRITE, RaceDetector
from fpsim.gpu.machine.races.happens_before import AccessEvent, Address, History
from fpsim.gpu.machine.schedule import Schedule
from fpsim.gpu.machine.stats import Counters

# At one time, warps act before a free slot takes its next block.
_WARP, _SLOT = 0, 1
# A trial run is made once the warps have run this share of `max_steps` between them, with none finishing.
_FIRST_TRIAL = 1 / 8
# Where a trial run cannot tell, many warps in one endless loop would take far too long to reach their own limits. So
# while none finishes, they share an allowance of loop tests: this percentage of `max_steps`, and one more a warp.
_SHARED_POLLS_PERCENT = 25
# About what the race detector keeps for each cell of an access.
_CELL_BYTES = 400

T = TypeVar("T")


def _changes_nothing(access: Access, items: Array) -> bool:
    """Before a store: whether its cells already hold what it will leave in them."""
    return not access.overwritten(items)[access.last_in_warp()].any()


@dataclass
class _PartialBarrier:
    """One use of a barrier for some of a block's warps. To the race detector it is an atomic on `cell`."""

    cell: Buffer = field(default_factory=lambda: Buffer("barrier", np.zeros(1), None))
    arrived: int = 0
    time: int = 0
    total: int = 0
    waiting: list[_OneWarp] = field(default_factory=list)


@dataclass
class _Block:
    slot: int
    shared: dict[str, Buffer] = field(default_factory=dict)
    waiting: list[_OneWarp] = field(default_factory=list)
    finished: list[_OneWarp] = field(default_factory=list)
    # Reads of unwritten shared memory. Each is an error unless a late write shows it to be a race.
    early_reads: dict[Address, AccessEvent] = field(default_factory=dict)
    # The barriers for some of the warps that are not yet open.
    partial_barriers: dict[Hashable, _PartialBarrier] = field(default_factory=dict)


class _OneWarp(Group):
    interleaved = True

    def __init__(self, engine: _SteppedEngine, block: _Block, block_id: int, warp: int, start: int) -> None:
        super().__init__(engine.job, engine.counters, block_id, 1, warp, 1)
        self.engine = engine
        self.block = block
        self.shared = block.shared
        self.id = block_id * engine.job.warps + warp
        self.now = start
        self.operations = 0
        self.barriers = 0
        self.history = History()
        # The barrier that the warp last waited at, and its source line.
        self.barrier_identity: Hashable = None
        self.line = ""
        # What the warp brings to a barrier that adds up, and then the sum.
        self.count = 0
        self.task = greenlet(self.execute, engine.main)

    def _wait(self, access: Access, kind: str, reads: bool = False, items: Array | None = None) -> None:
        """Let time pass until this operation happens, and note it. An atomic that `reads` acquires.

        A store gives its `items`.
        """
        engine, buffer, detector = self.engine, access.buffer, self.engine.detector
        bits = rng.word(engine.key, clock.operation_index(self.id, self.operations))
        self.now += clock.latency(self.job.device.scheduler, clock.SHARED if buffer.shared else clock.GLOBAL, bits)
        self.operations += 1
        heapq.heappush(engine.queue, (self.now, _WARP, self.id))
        engine.main.switch()
        if (reads or kind == READ) and not buffer.shared:
            engine.read.add(buffer)
        if not engine.watchdog.recording:
            return
        if kind == ATOMIC and not buffer.shared:
            engine.atomics.append((self.now, self.id))
            elements = access.in_lane_order(access.elements).tolist()
            width = access.span // access.count
            engine.contention.update((buffer, element * width) for element in elements)
        if self.job.checked:
            detector.moment += 1
            repeats = items is not None and access.redundant and _changes_nothing(access, items)
            self._track(access, self._event(kind), reads, repeats)

    def _event(self, kind: str) -> AccessEvent:
        return AccessEvent(
            kind, self.first_block, self.first_warp, self.engine.detector.moment, self.front_end.location()
        )

    def _track(self, access: Access, event: AccessEvent, reads: bool, repeats: bool) -> None:
        """Look for races, and for reads of unwritten shared memory."""
        buffer, detector, early_reads = access.buffer, self.engine.detector, self.block.early_reads
        starts = list(dict.fromkeys(access.lanes.flat(access.cells).tolist()))
        if event.kind == ATOMIC:
            detector.order.atomic([(buffer, start) for start in starts], event, self.history, reads)
        cells = detector.covered(buffer, starts, access.span)
        self.engine.review_due |= self.engine.watchdog.record(_CELL_BYTES * len(cells))
        raced = detector.access(buffer, cells, event, self.history, repeats)
        if event.kind == WRITE:
            for cell in raced:
                early_reads.pop((buffer, cell), None)
        elif buffer.shared and not buffer.zeroed:
            for cell in cells:
                if not detector.written(buffer, cell):
                    early_reads.setdefault((buffer, cell), event)

    def _load(self, access: Access) -> Array:
        self._wait(access, READ)
        return access.read()

    def _changing(self, access: Access, change: Callable[[], T]) -> T:
        if not (access.buffer.shared or access.buffer in self.engine.read):
            return change()
        before = access.read().tobytes()
        result = change()
        if access.read().tobytes() != before:
            self.engine.spins.memory_changed()
        return result

    def _store(self, access: Access, items: Array) -> None:
        self._wait(access, WRITE, items=items)
        self._changing(access, lambda: access.write(items))
        if self.job.checked and not access.redundant and (lost := access.overwritten(items)).any():
            self._report_lanes_race(access, int(lost.argmax()))

    def _report_lanes_race(self, access: Access, loser: int) -> None:
        """The active lane at position `loser` stored a value that a higher lane overwrote."""
        cells = access.lanes.flat(access.cells)
        winner = int(np.flatnonzero(cells == cells[loser])[-1])
        lanes = np.arange(self.warp_size)[access.lanes.columns].tolist()
        pair = lanes[loser], lanes[winner]
        self.engine.detector.lanes_race(access.buffer, int(cells[loser]), self._event(WRITE), pair)

    def _reduce(self, access: Access, reduction: Reduction, items: Array) -> None:
        self._wait(access, ATOMIC)
        buffer = access.buffer
        target = AtomicTarget(buffer, reduction, access.dtype)
        if self.job.in_launch_order and not buffer.shared:
            self.engine.logs.setdefault(target, AtomicLog(target)).instructions.append(
                LoggedAtomic.of(access, items, self.id)
            )
            return
        self._changing(access, lambda: target.apply_now(access, items, self.job.adder))

    def _atomic_update(self, name: str, access: Access, update: Callable[[int, Array], Array]) -> Array:
        self._wait(access, ATOMIC, reads=True)
        return self._changing(access, lambda: update_lane_by_lane(access, update))

    def barrier(self, lanes: Lanes | None = None, identity: Hashable | None = None) -> None:
        if lanes is not None and not lanes.count:
            return
        self.line = self.front_end.location()
        self.barrier_identity = self.line if identity is None else identity
        self.barriers += 1
        self.block.waiting.append(self)
        self.engine.warp_stopped(self.block)
        self.engine.main.switch()

    def summing_barrier(self, lanes: Lanes, identity: Hashable, counts: Array) -> Array:
        self.count = counts.item()
        self.barrier(lanes, identity)
        return np.full((1, 1), self.count)

    def partial_barrier(self, identity: Hashable, warps: int, waits: bool, counts: Array) -> Array:
        engine, block = self.engine, self.block
        self.line = self.front_end.location()
        self.barriers += 1
        barrier = block.partial_barriers.setdefault(identity, _PartialBarrier())
        barrier.arrived += 1
        barrier.time = max(barrier.time, self.now)
        barrier.total += counts.item()
        self._signal(barrier, acquires=False)
        if waits:
            barrier.waiting.append(self)
        if barrier.arrived >= warps:
            del block.partial_barriers[identity]
            engine.wake(barrier.waiting, barrier.time)
        elif waits:
            engine.warp_stopped(block)
        if waits:
            engine.main.switch()
            self._signal(barrier, acquires=True)
        return np.full((1, 1), barrier.total)

    def _signal(self, barrier: _PartialBarrier, acquires: bool) -> None:
        engine = self.engine
        if engine.watchdog.recording:
            engine.detector.moment += 1
            engine.detector.order.atomic([(barrier.cell, 0)], self._event(ATOMIC), self.history, acquires)
            engine.review_due |= engine.watchdog.record(2 * _CELL_BYTES)

    def poll(self) -> None:
        engine = self.engine
        engine.polls += 1
        if engine.polls > self.job.max_steps * (_SHARED_POLLS_PERCENT + len(engine.live)) / 100:
            if not engine.watchdog.ends(self.first_block):
                raise self._runaway()
            engine.polls = 0
        self._watch("polls")

    def check_deadlock(self) -> None:
        self._watch("deadlock checks")

    def _watch(self, series: str) -> None:
        engine = self.engine
        engine.spins.observe(self.id, series, self.barriers, self.front_end.fingerprint)
        if self.id in engine.spins.spinning and engine.stuck():
            raise self.fault("deadlock: every resident warp waits for memory that no running warp will change")


class _SteppedEngine:
    def __init__(self, job: Job, seed: int, drop_records: bool) -> None:
        self.job = job
        self.watchdog = Watchdog(job, drop_records)
        self.review_due = False
        # The steps of all warps since one finished, and how many of those call for a review.
        self.steps = 0
        self.review_at = job.max_steps * _FIRST_TRIAL
        # The global buffers that some warp has read.
        self.read: set[Buffer] = set()
        self.key = clock.latency_stream(seed)
        self.main: Any = getcurrent()
        self.counters = Counters()
        self.detector = RaceDetector()
        self.spins = SpinWatch()
        slots = min(job.device.resident_blocks(job.block), job.grid)
        self.dispatcher = clock.Dispatcher(job.device.scheduler)
        self.queue = [(0, _SLOT, slot) for slot in range(slots)]
        self.free_slots = slots
        self.live: dict[int, _OneWarp] = {}
        self.polls = 0
        self.started: list[tuple[int, int]] = []
        self.ends = np.zeros(job.grid * job.warps, dtype=np.int64)
        self.atomics: list[tuple[int, int]] = []
        self.contention: Counter[Address] = Counter()
        self.logs: dict[AtomicTarget, AtomicLog] = {}

    def run(self) -> None:
        for buffer in self.job.buffers:
            buffer.reset()
        try:
            self._run_queue()
        finally:
            # A suspended greenlet is never collected, so after an error the rest are unwound here.
            for warp in self.live.values():
                if warp.task:
                    warp.task.throw()

    def _run_queue(self) -> None:
        while self.queue:
            time, what, number = heapq.heappop(self.queue)
            if what == _SLOT:
                self._start_block(time, number)
                continue
            warp = self.live[number]
            self.steps -= warp.steps
            warp.task.switch()
            self.steps += warp.steps
            if warp.task.dead:
                del self.live[number]
                self.ends[number] = warp.now
                self.polls = self.steps = 0
                self.watchdog.progress()
                warp.block.finished.append(warp)
                self.warp_stopped(warp.block)
            elif self.review_due or self.steps > self.review_at:
                self.review_due, self.review_at = False, max(self.review_at, 2 * self.steps)
                self.watchdog.review(each.first_block for each in self.live.values())

    def _start_block(self, slot_free: int, slot: int) -> None:
        self.free_slots -= 1
        block_id, block = len(self.started), _Block(slot)
        if block_id < self.job.grid:
            time = self.dispatcher.start(slot_free)
            self.started.append((time, slot))
            for index in range(self.job.warps):
                warp = _OneWarp(self, block, block_id, index, time)
                self.live[warp.id] = warp
                heapq.heappush(self.queue, (time, _WARP, warp.id))

    def stuck(self) -> bool:
        """Whether nothing is left to run but warps that spin."""
        spins = self.spins
        if self.free_slots:
            return False
        return len(spins.spinning) == (len(self.live) if spins.through_barriers else len(self.queue) + 1)

    def warp_stopped(self, block: _Block) -> None:
        """Once no warp of a block is running, release its barrier or free its slot."""
        blocked = [warp for barrier in block.partial_barriers.values() for warp in barrier.waiting]
        if len(block.waiting) + len(block.finished) + len(blocked) < self.job.warps:
            return
        for warp in blocked:
            what = "deadlock: a barrier waits for more warps than will reach it"
            raise fault(what, warp.first_block, warp.first_warp, warp.line)
        time = max(warp.now for warp in block.waiting + block.finished)
        for (buffer, cell), read in block.early_reads.items() if self.watchdog.recording else ():
            what = f"read of unwritten shared memory: {buffer.name}[{cell}]"
            raise fault(what, read.block, read.warp, read.line)
        if block.waiting:
            self._release_barrier(block, time)
        else:
            self._free_slot(block, time)

    def _free_slot(self, block: _Block, time: int) -> None:
        for buffer in block.shared.values():
            self.detector.forget(buffer)
        block.finished.clear()
        self.free_slots += 1
        heapq.heappush(self.queue, (time, _SLOT, block.slot))

    def _release_barrier(self, block: _Block, time: int) -> None:
        first = block.waiting[0]
        absent = [warp for warp in block.waiting if warp.barrier_identity != first.barrier_identity]
        if not self.job.front_end.exit_releases_barriers:
            absent = block.finished + absent
        if absent:
            where = "has finished" if absent[0].task.dead else f"waits at {absent[0].line}"
            what = f"a barrier is never reached by warp {absent[0].first_warp}, which {where}"
            raise fault(what, first.first_block, first.first_warp, first.line)
        histories = [warp.history for warp in block.waiting + block.finished]
        self.detector.order.barrier(histories, self.detector.moment)
        total = sum(warp.count for warp in block.waiting)
        for warp in block.waiting:
            warp.count = total
        self.wake(block.waiting, time)
        block.waiting.clear()

    def wake(self, warps: list[_OneWarp], time: int) -> None:
        for warp in warps:
            warp.now = time
            heapq.heappush(self.queue, (time, _WARP, warp.id))


def run_stepped(job: Job, seed: int) -> Run:
    """Run a kernel one warp at a time."""
    undo = job.front_end.checkpoint(job)
    engine = _SteppedEngine(job, seed, drop_records=undo is not None)
    engine.run()
    if undo is not None and not engine.watchdog.recording:
        undo()
        engine = _SteppedEngine(job, seed, drop_records=False)
        engine.run()
    for target, log in engine.logs.items():
        log.commit(target.buffer.writable(), None, job.adder)
    starts, slots = np.array(engine.started, dtype=np.int64).reshape(-1, 2).T
    times, warps = np.array(engine.atomics, dtype=np.int64).reshape(-1, 2).T
    schedule = Schedule(seed, job.warps, starts, slots % job.device.sms, engine.ends, times, warps)
    outputs = [buffer.data for buffer in job.buffers]
    contention = max(engine.contention.values(), default=0)
    races = tuple(engine.detector.races.values())
    return Run(job, outputs, "stepped", engine.counters, contention, schedule, races)
