"""The lockstep driver: many blocks run each instruction together, as one NumPy operation.

What lanes compute rarely depends on the schedule. So the kernel runs once, noting its memory operations and
logging its atomics, and each seed then replays only the clock and the commit.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, field
from functools import cached_property
from typing import NamedTuple

import numpy as np

from fpsim.array.containers import Array
from fpsim.gpu.devices import WARP
from fpsim.gpu.machine import clock
from fpsim.gpu.machine.atomics import AtomicLog, Batch
from fpsim.gpu.machine.conflicts import Shadow, stamps
from fpsim.gpu.machine.groups import Group, Job, NeedsStepping
from fpsim.gpu.machine.memory import Access, Buffer
from fpsim.gpu.machine.runs import Run
from fpsim.gpu.machine.schedule import Schedule
from fpsim.gpu.machine.stats import Counters
from fpsim.gpu.python.divergence import Idlers
from fpsim.gpu.python.warp import Warp

# Lanes in a group: enough to hide Python's overhead, and few enough to stay in cache.
GROUP_LANES = 65_536


class ReturningAtomic(NeedsStepping):
    """The kernel reads an atomic's result, which exists only once warps have an order."""


class _Restart(BaseException):
    """A buffer whose reads went unwatched turns out to be written too."""


class _Trace(NamedTuple):
    """A group's memory operations, and for each logged atomic: how many events lead to it, and its warps."""

    first_block: int
    blocks: int
    events: list[clock.Event]
    atomics: list[tuple[int, Buffer, Array]]


@dataclass
class Recording:
    """One lockstep pass over a kernel. If `reusable`, it serves for every seed."""

    job: Job
    shadows: dict[Buffer, Shadow]
    counters: Counters = field(default_factory=Counters)
    traces: list[_Trace] = field(default_factory=list)
    logs: dict[Buffer, AtomicLog] = field(default_factory=dict)
    accessed: set[Buffer] = field(default_factory=set)
    outputs: list[Array] = field(default_factory=list)
    reusable: bool = True

    @cached_property
    def _contention(self) -> int:
        return max((log.contention for log in self.logs.values()), default=0)

    def _replay(self, seed: int) -> tuple[Schedule, dict[Buffer, Array]]:
        job, key = self.job, clock.latency_stream(seed)
        ends = np.empty((job.grid, job.warps), dtype=np.int64)
        offsets: dict[Buffer, list[Array]] = {buffer: [] for buffer in self.logs}
        for first_block, blocks, events, atomics in self.traces:
            clocks = clock.Clocks(job.device.scheduler, key, first_block, blocks, job.warps)
            for until, buffer, warps in atomics:
                offsets[buffer].append(clocks.advance(events, until).ravel()[warps - first_block * job.warps])
            ends[first_block : first_block + blocks] = clocks.advance(events, len(events))
        starts, slots = clock.dispatch(job.device.scheduler, ends.max(axis=1), job.device.resident_blocks(job.block))
        times = {b: np.concatenate(offsets[b]) + starts[log.warps // job.warps] for b, log in self.logs.items()}
        none = np.empty(0, dtype=np.int64)
        atomic_time = np.concatenate([none, *times.values()])
        atomic_warp = np.concatenate([none, *(log.warps for log in self.logs.values())])
        ends += starts[:, None]
        return Schedule(seed, job.warps, starts, slots % job.device.sms, ends.ravel(), atomic_time, atomic_warp), times

    def run(self, seed: int) -> Run:
        """The launch under one schedule."""
        job = self.job
        timed = not job.in_launch_order and any(buffer.format is not None for buffer in self.logs)
        schedule, times = self._replay(seed) if timed else (None, {})
        final = dict(zip(job.buffers, self.outputs, strict=True))
        for buffer, log in self.logs.items():
            final[buffer] = np.array(final[buffer], order="C")
            log.commit(final[buffer], times.get(buffer), job.adder)
        outputs = [final[buffer] for buffer in job.buffers]

        known = schedule or (lambda: self._replay(seed)[0])
        return Run(outputs, "lockstep", job.device, self.counters, job.in_launch_order, self._contention, known)


class _Blocks(Group):
    """Whole blocks, all at the same instruction."""

    def __init__(self, recording: Recording, seed: int, first_block: int, blocks: int) -> None:
        job = recording.job
        super().__init__(job, recording.counters, first_block, blocks, 0, job.warps)
        self.recording = recording
        self.seed = seed
        self.trace = _Trace(first_block, blocks, [], [])
        self.idlers = Idlers()
        self.barriers = self.last_load = 0
        self.shadows: dict[Buffer, Shadow] = {}
        self.pending: dict[Buffer, tuple[AtomicLog, list[Array]]] = {}

    @cached_property
    def clocks(self) -> clock.Clocks:
        key = clock.latency_stream(self.seed)
        return clock.Clocks(self.job.device.scheduler, key, self.first_block, self.shape[0], self.job.warps)

    def runaway(self, row: int = 0, warp: int = 0) -> BaseException:
        idle = np.logical_or.reduce([np.zeros((self.shape[0], self.job.warps), bool), *self.idlers.masks])
        # A loop that reads memory may be waiting for a warp that lockstep is holding back.
        if self.last_load > self.steps // 2 and (idle.any() or self.shape[0] < self.job.grid):
            return NeedsStepping()
        return super().runaway(*np.argwhere(~idle)[0].tolist())

    def admit(self, active: Array | None) -> None:
        self.idlers.require_awake(active)

    def _note(self, access: Access) -> None:
        self.trace.events.append(
            clock.Event(clock.SHARED if access.buffer.shared else clock.GLOBAL, access.lanes.active)
        )

    def _who(self, buffer: Buffer) -> Array:
        return stamps(0 if buffer.shared else self.block_id, self.barriers, self.thread_id // WARP)

    def _shadow(self, buffer: Buffer) -> Shadow | None:
        if not buffer.shared:
            return self.recording.shadows.get(buffer)
        if self.job.checked and buffer not in self.shadows:
            self.shadows[buffer] = Shadow(buffer)
        return self.shadows.get(buffer)

    def _plain(self, access: Access) -> None:
        if access.buffer in self.pending or access.buffer in self.recording.logs:
            raise NeedsStepping
        self._note(access)
        if not access.buffer.shared:
            self.recording.accessed.add(access.buffer)

    def load(self, access: Access) -> Array:
        self.last_load = self.steps
        self._plain(access)
        if shadow := self._shadow(access.buffer):
            shadow.read(access, self._who(access.buffer))
        return access.read()

    def store(self, access: Access, items: Array) -> None:
        buffer, recording = access.buffer, self.recording
        if self.job.checked and not buffer.shared and buffer not in recording.shadows:
            recording.shadows[buffer] = Shadow(buffer)
            if buffer in recording.accessed:
                raise _Restart
        self._plain(access)
        if shadow := self._shadow(buffer):
            shadow.write(access, self._who(buffer))
        access.write(items)
        if self.job.checked and access.overwritten(items).any():
            raise NeedsStepping

    def atomic_add(self, access: Access, items: Array) -> None:
        buffer, recording, events = access.buffer, self.recording, self.trace.events
        if buffer in recording.accessed:
            raise NeedsStepping
        self._note(access)
        if not buffer.shared:
            batch = Batch.of(access, items, self.first_block * self.job.warps)
            recording.logs.setdefault(buffer, AtomicLog(buffer)).batches.append(batch)
            self.trace.atomics.append((len(events), buffer, batch.warps))
            return
        if shadow := self._shadow(buffer):
            shadow.require_settled(access, self._who(buffer))
        # A block's shared atomics are ordered by its own clocks alone, so they can commit at its next barrier.
        recording.reusable &= buffer.format is None
        log, times = self.pending.setdefault(buffer, (AtomicLog(buffer), []))
        log.batches.append(Batch.of(access, items, 0))
        times.append(self.clocks.advance(events, len(events)).ravel()[log.batches[-1].warps])

    def atomic_update(self, name: str, access: Access, update: Callable[[int, Array], Array]) -> Array:
        raise ReturningAtomic(name)

    def barrier(self) -> None:
        self.admit(None)
        for buffer, (log, times) in self.pending.items():
            log.commit(buffer.data, np.concatenate(times), self.job.adder)
        self.pending.clear()
        self.trace.events.append(clock.Event(clock.BARRIER, None))
        self.barriers += 1

    def vote(self, votes: Array) -> bool:
        return self.idlers.vote(votes)


def record(job: Job, seed: int) -> Recording:
    """Run a kernel in lockstep. Raises NeedsStepping if the result might not be the stepped driver's."""
    per_group = max(GROUP_LANES // (job.warps * WARP * int(np.prod(job.batch))), 1)
    watched: list[Buffer] = []
    while True:
        recording = Recording(job, {buffer: Shadow(buffer) for buffer in watched})
        recording.reusable = not job.adder.arithmetic.stochastic
        for buffer in job.buffers:
            buffer.data = buffer.initial
        try:
            for first in range(0, job.grid, per_group):
                group = _Blocks(recording, seed, first, min(per_group, job.grid - first))
                job.kernel(Warp(group), *job.args)
                group.admit(None)
                recording.traces.append(group.trace)
                if job.progress is not None:
                    job.progress(min(first + per_group, job.grid) / job.grid)
        except _Restart:
            watched = list(recording.shadows)
            continue
        recording.shadows.clear()
        recording.outputs = [buffer.data for buffer in job.buffers]
        return recording
