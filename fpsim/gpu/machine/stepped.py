"""The stepped driver, which is the reference: each warp runs alone, and always the one whose clock is least.

A warp is a greenlet. It advances its clock at a memory operation and gives way until that time comes, so
memory sees every operation in order of (time, warp, lane).
"""

from __future__ import annotations

import heapq
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from greenlet import getcurrent, greenlet

from fpsim import rng
from fpsim.array.containers import Array
from fpsim.gpu.devices import WARP
from fpsim.gpu.machine import clock
from fpsim.gpu.machine.atomics import AtomicLog, Batch, add_in_order
from fpsim.gpu.machine.groups import Group, Job, fault, kernel_frame, source_line
from fpsim.gpu.machine.happens_before import Address, Event, History
from fpsim.gpu.machine.memory import Access, Buffer
from fpsim.gpu.machine.races import ATOMIC, READ, WRITE, Tracker
from fpsim.gpu.machine.runs import Run
from fpsim.gpu.machine.schedule import Schedule
from fpsim.gpu.machine.spinning import SpinWatch
from fpsim.gpu.machine.stats import Counters
from fpsim.gpu.python.warp import Warp

# At one time, warps act before a free slot takes its next block.
_WARP, _SLOT = 0, 1


@dataclass
class _Block:
    slot: int
    shared: dict[str, Buffer] = field(default_factory=dict)
    waiting: list[_OneWarp] = field(default_factory=list)
    finished: list[_OneWarp] = field(default_factory=list)
    # Reads of unwritten shared memory. Each is an error unless a late write shows it to be a race.
    early_reads: dict[Address, Event] = field(default_factory=dict)


class _OneWarp(Group):
    def __init__(self, driver: _Driver, block: _Block, block_id: int, warp: int, start: int) -> None:
        super().__init__(driver.job, driver.counters, block_id, 1, warp, 1)
        self.driver = driver
        self.block = block
        self.shared = block.shared
        self.id = block_id * driver.job.warps + warp
        self.now = start
        self.operations = 0
        self.history = History()
        self.line = ""
        self.task = greenlet(lambda: driver.job.kernel(Warp(self), *driver.job.args), driver.main)

    def _wait(self, access: Access, kind: str, reads: bool = False) -> Array:
        """Let time pass until this operation happens, and note it. Returns its cells, lane by lane."""
        driver, buffer, tracker = self.driver, access.buffer, self.driver.tracker
        word = rng.word(driver.key, clock.operation_index(self.id, self.operations))
        self.now += clock.latency(self.job.device.scheduler, clock.SHARED if buffer.shared else clock.GLOBAL, word)
        self.operations += 1
        heapq.heappush(driver.queue, (self.now, _WARP, self.id))
        driver.main.switch()
        cells = access.lanes.flat(access.cells)
        if kind == ATOMIC and not buffer.shared:
            driver.atomics.append((self.now, self.id))
            driver.contention.update((buffer, cell) for cell in cells.tolist())
        if self.job.checked:
            tracker.moment += 1
            self._track(buffer, list(dict.fromkeys(cells.tolist())), self._event(kind), reads)
        return cells

    def _event(self, kind: str) -> Event:
        return Event(kind, self.first_block, self.first_warp, self.driver.tracker.moment, source_line(kernel_frame()))

    def _track(self, buffer: Buffer, cells: list[int], event: Event, reads: bool) -> None:
        """Look for races, and for reads of unwritten shared memory."""
        tracker, early_reads = self.driver.tracker, self.block.early_reads
        if event.kind == ATOMIC:
            tracker.order.atomic([(buffer, cell) for cell in cells], event, self.history, reads)
        raced = tracker.access(buffer, cells, event, self.history)
        if event.kind == WRITE:
            for cell in raced:
                early_reads.pop((buffer, cell), None)
        elif buffer.shared:
            for cell in cells:
                if not tracker.written(buffer, cell):
                    early_reads.setdefault((buffer, cell), event)

    def load(self, access: Access) -> Array:
        self._wait(access, READ)
        return access.read()

    def _changing(self, access: Access, change: Callable[[], None]) -> None:
        before = access.read().tobytes()
        change()
        if access.read().tobytes() != before:
            self.driver.spins.memory_changed()

    def store(self, access: Access, items: Array) -> None:
        cells = self._wait(access, WRITE)
        self._changing(access, lambda: access.write(items))
        if self.job.checked and (lost := access.overwritten(items)).any():
            loser = int(lost.argmax())
            winner = int(np.flatnonzero(cells == cells[loser])[-1])
            lanes = np.arange(WARP)[access.lanes.columns].tolist()
            cell = int(cells[loser])
            self.driver.tracker.lanes_race(access.buffer, cell, self._event(WRITE), (lanes[loser], lanes[winner]))

    def atomic_add(self, access: Access, items: Array) -> None:
        buffer, cells = access.buffer, self._wait(access, ATOMIC)
        if self.job.in_launch_order and not buffer.shared:
            self.driver.logs.setdefault(buffer, AtomicLog(buffer)).batches.append(Batch.of(access, items, self.id))
            return
        ordered = np.moveaxis(access.lanes.flat(items), -1, 0)
        self._changing(access, lambda: add_in_order(buffer, buffer.writable(), cells, ordered, self.job.adder))

    def atomic_update(self, name: str, access: Access, update: Callable[[int, Array], Array]) -> Array:
        cells = self._wait(access, ATOMIC, reads=True)
        data = access.buffer.writable()
        old = np.empty(len(cells), dtype=data.dtype)

        def lane_by_lane() -> None:
            for i, cell in enumerate(cells.tolist()):
                old[i] = data[cell]
                data[cell] = update(i, old[i, ...])

        self._changing(access, lane_by_lane)
        return old

    def barrier(self) -> None:
        self.line = source_line(kernel_frame())
        self.block.waiting.append(self)
        self.driver.settle(self.block)
        self.driver.main.switch()

    def vote(self, votes: Array) -> bool:
        driver = self.driver
        driver.votes += 1
        # Many warps in one endless loop would take far too long to reach their own limits.
        if driver.votes > self.job.max_steps * (25 + len(driver.live)) / 100:
            raise self.runaway()
        driver.spins.observe(self.id)
        if driver.spins.spinning(self.id) and driver.stuck():
            what = "deadlock: every resident warp waits for memory that no running warp will change"
            raise fault(what, self.first_block, self.first_warp)
        return bool(votes.any())


class _Driver:
    def __init__(self, job: Job, seed: int) -> None:
        self.job = job
        self.key = clock.latency_stream(seed)
        self.main: Any = getcurrent()
        self.counters = Counters()
        self.tracker = Tracker()
        self.spins = SpinWatch()
        slots = min(job.device.resident_blocks(job.block), job.grid)
        self.dispatcher = clock.Dispatcher(job.device.scheduler)
        self.queue = [(self.dispatcher.opening_time(slot), _SLOT, slot) for slot in range(slots)]
        self.free_slots = slots
        self.live: dict[int, _OneWarp] = {}
        self.votes = 0
        self.started: list[tuple[int, int]] = []
        self.ends = np.zeros(job.grid * job.warps, dtype=np.int64)
        self.atomics: list[tuple[int, int]] = []
        self.contention: Counter[Address] = Counter()
        self.logs: dict[Buffer, AtomicLog] = {}

    def run(self) -> None:
        while self.queue:
            time, what, number = heapq.heappop(self.queue)
            if what == _SLOT:
                self._start_block(time, number)
                continue
            warp = self.live[number]
            warp.task.switch()
            if warp.task.dead:
                del self.live[number]
                self.ends[number], self.votes = warp.now, 0
                warp.block.finished.append(warp)
                self.settle(warp.block)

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
        return not self.free_slots and self.spins.count == len(self.queue) + 1

    def settle(self, block: _Block) -> None:
        """Once no warp of a block is running, release its barrier or free its slot."""
        if len(block.waiting) + len(block.finished) < self.job.warps:
            return
        time = max(warp.now for warp in block.waiting + block.finished)
        for (buffer, cell), touch in block.early_reads.items():
            what = f"read of unwritten shared memory: {buffer.name}[{cell}]"
            raise fault(what, touch.block, touch.warp, touch.line)
        if not block.waiting:
            for buffer in block.shared.values():
                self.tracker.forget(buffer)
            block.finished.clear()
            self.free_slots += 1
            heapq.heappush(self.queue, (time, _SLOT, block.slot))
            return
        first = block.waiting[0]
        for absent in block.finished + [warp for warp in block.waiting if warp.line != first.line]:
            where = "has finished" if absent.task.dead else f"waits at {absent.line}"
            what = f"a barrier is never reached by warp {absent.first_warp}, which {where}"
            raise fault(what, first.first_block, first.first_warp, first.line)
        self.tracker.order.barrier([warp.history for warp in block.waiting], self.tracker.moment)
        for warp in block.waiting:
            warp.now = time
            heapq.heappush(self.queue, (time, _WARP, warp.id))
        block.waiting.clear()


def step(job: Job, seed: int) -> Run:
    """Run a kernel one warp at a time."""
    for buffer in job.buffers:
        buffer.data = buffer.initial
    driver = _Driver(job, seed)
    try:
        driver.run()
    finally:
        # A suspended greenlet is never collected, so after an error the rest are unwound here.
        for warp in driver.live.values():
            if warp.task:
                warp.task.throw()
    for buffer, log in driver.logs.items():
        log.commit(buffer.writable(), None, job.adder)
    starts, slots = np.array(driver.started, dtype=np.int64).reshape(-1, 2).T
    times, warps = np.array(driver.atomics, dtype=np.int64).reshape(-1, 2).T
    schedule = Schedule(seed, job.warps, starts, slots % job.device.sms, driver.ends, times, warps)
    return Run(
        [buffer.data for buffer in job.buffers],
        "stepped",
        job.device,
        driver.counters,
        job.in_launch_order,
        max(driver.contention.values(), default=0),
        schedule,
        tuple(driver.tracker.races.values()),
    )
