"""The lockstep engine: many blocks run each instruction together, as one NumPy operation.

What lanes compute rarely depends on the schedule. So the kernel runs once, noting its memory operations and
logging its atomics, and each seed then replays only the clock and the commit.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Hashable
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from fpsim.array.containers import Array
from fpsim.errors import KernelError
from fpsim.gpu.machine import clock
from fpsim.gpu.machine.atomic_log import AtomicLog, AtomicTarget, LoggedAtomic, overlap
from fpsim.gpu.machine.atomic_ops import Reduction
from fpsim.gpu.machine.engines.runaway_loops import Watchdog
from fpsim.gpu.machine.finished_run import Run
from fpsim.gpu.machine.interface import Group, NeedsStepping
from fpsim.gpu.machine.job import Job
from fpsim.gpu.machine.memory import Access, Buffer, Lanes
from fpsim.gpu.machine.ordering import Scope
from fpsim.gpu.machine.races.reports import Race
from fpsim.gpu.machine.races.shadow_memory import ShadowMemory, Stamps
from fpsim.gpu.machine.schedule import Schedule
from fpsim.gpu.machine.stats import Counters
from fpsim.gpu.machine.undefined import Cause, Causes, filled

# Lanes in a group: enough to hide Python's overhead, and few enough to stay in cache.
GROUP_LANES = 131_072
# A whole group's registers are costly to compare, so that waits for this many loop tests, and then for each doubling.
_FIRST_SPIN_CHECK = 256
# A trial run is worth making for a group of this many blocks, after this share of `max_steps` and at each doubling.
_BLOCKS_FOR_TRIAL, _FIRST_TRIAL = 16, 1 / 256
# Past so many written buffers, a restart watches them all, since each might otherwise call for another.
_FEW_BUFFERS = 8
# About what Python takes to hold an event, or a logged atomic, apart from its arrays.
_EVENT_BYTES, _ATOMIC_BYTES = 200, 1000


class ReturningAtomic(NeedsStepping):
    """The kernel reads an atomic's result, which exists only once warps have an order."""


class _Restart(BaseException):
    """A buffer whose reads went unwatched turns out to be written too."""


class _Trace(NamedTuple):
    """A group's memory operations, and for each logged atomic: how many events lead to it, and its warps."""

    first_block: int
    blocks: int
    events: list[clock.Event]
    atomics: list[tuple[int, AtomicTarget, Array]]


@dataclass
class LockstepPass:
    """One lockstep pass over a kernel. If `reusable`, it serves for every seed.

    `accessed` holds the global buffers that were loaded or stored, and `logs` the atomics on the others. Some
    of those are `narrow`: atomic only within a block.
    """

    job: Job
    shadows: dict[Buffer, ShadowMemory]
    reusable: bool
    counters: Counters
    traces: list[_Trace] = field(default_factory=list)
    logs: dict[AtomicTarget, AtomicLog] = field(default_factory=dict)
    accessed: set[Buffer] = field(default_factory=set)
    narrow: set[AtomicTarget] = field(default_factory=set)
    causes: Causes = field(default_factory=Causes)
    states: dict[type, Any] = field(default_factory=dict)
    outputs: list[Array] = field(default_factory=list)

    @cached_property
    def _contention(self) -> int:
        return max((log.contention for log in self.logs.values()), default=0)

    def _times_within_blocks(self, seed: int) -> tuple[Array, dict[AtomicTarget, Array]]:
        """When each warp ends and each logged atomic happens, counted from the start of its own block."""
        job, key = self.job, clock.latency_stream(seed)
        ends = np.empty((job.grid, job.warps), dtype=np.int64)
        times: dict[AtomicTarget, list[Array]] = {target: [] for target in self.logs}
        for first_block, blocks, events, atomics in self.traces:
            clocks = clock.Clocks(job.device.scheduler, key, first_block, blocks, job.warps)
            for until, target, warps in atomics:
                now = clocks.advance(events, until).ravel()
                times[target].append(now[warps - first_block * job.warps])
            ends[first_block : first_block + blocks] = clocks.advance(events, len(events))
        return ends, {target: np.concatenate(parts) for target, parts in times.items()}

    def _replay(self, seed: int) -> tuple[Schedule, dict[AtomicTarget, Array]]:
        """A seed's schedule, and the time of each logged atomic."""
        job, device = self.job, self.job.device
        ends, times = self._times_within_blocks(seed)
        starts, slots = job.dispatch(seed, ends)
        ends += starts[:, None]
        for target, log in self.logs.items():
            times[target] += starts[log.warps // job.warps]
        none = np.empty(0, dtype=np.int64)
        atomic_time = np.concatenate([none, *times.values()])
        atomic_warp = np.concatenate([none, *(log.warps for log in self.logs.values())])
        return Schedule(seed, job.warps, starts, slots % device.sms, ends.ravel(), atomic_time, atomic_warp), times

    def run(self, seed: int) -> Run:
        """The launch under one schedule."""
        job = self.job
        timed = not job.in_launch_order and any(not target.reduction.associative for target in self.logs)
        schedule, times = self._replay(seed) if timed else (None, {})
        final = dict(zip(job.buffers, self.outputs, strict=True))
        for buffer in {target.buffer for target in self.logs}:
            final[buffer] = np.array(final[buffer], order="C")
        for target, log in self.logs.items():
            log.commit(final[target.buffer], times.get(target), job.adder)
        outputs = [final[buffer] for buffer in job.buffers]
        free = schedule or (lambda: self._replay(seed)[0])
        return Run(job, outputs, "lockstep", self.counters, self._contention, free)


class _Blocks(Group):
    """Whole blocks, all at the same instruction."""

    def __init__(self, whole: LockstepPass, watchdog: Watchdog, seed: int, first_block: int, blocks: int) -> None:
        job = whole.job
        super().__init__(job, whole.counters, first_block, blocks, 0, job.warps)
        self.whole = whole
        self.watchdog = watchdog
        if blocks >= _BLOCKS_FOR_TRIAL:
            self.review_at *= _FIRST_TRIAL
        self.seed = seed
        self.trace = _Trace(first_block, blocks, [], [])
        self.causes, self.run_states = whole.causes, whole.states
        self.stamps = Stamps(job.grid)
        # Each thread's stamp in global and in shared memory, as of the last barrier or `__syncwarp`.
        self.current_stamps: dict[bool, Array] = {}
        # How many `__syncwarp`s each thread's warp has passed.
        self.syncs: Array | int = 0
        # How many barriers have been passed: one number, or a column once the blocks differ.
        self.barriers: Array | int = 0
        # The warps that a barrier has not waited for, which had better have finished.
        self.finished: Array | None = None
        self.last_load = 0
        # Those that a load could see, which leaves out atomics on global memory.
        self.writes = 0
        self.polls = 0
        self.earlier_state: Hashable = None
        self.shadows: dict[Buffer, ShadowMemory] = {}
        # Atomics on shared memory since the last barrier, and their times.
        self.pending: dict[AtomicTarget, tuple[AtomicLog, list[Array]]] = {}

    @cached_property
    def clocks(self) -> clock.Clocks:
        key = clock.latency_stream(self.seed)
        return clock.Clocks(self.job.device.scheduler, key, self.first_block, self.shape[0], self.job.warps)

    def _running_blocks(self) -> list[int]:
        running = self.front_end.running_warps()
        rows = np.broadcast_to(True if running is None else running.any(axis=1), self.shape[0])
        return list((self.first_block + np.flatnonzero(rows)).tolist())

    def _review(self) -> None:
        if self.steps > self.job.max_steps:
            raise self._runaway()
        self.review_at = min(2 * self.steps, self.job.max_steps)
        self.watchdog.review(self._running_blocks())

    def _count_record(self, size: int) -> None:
        if self.watchdog.record(size):
            self.watchdog.review(self._running_blocks())

    def _runaway(self, row: int = 0, warp: int = 0) -> BaseException:
        running = self.front_end.running_warps()
        if running is None:
            running = np.ones((1, 1), dtype=bool)
        some_held_back = not running.all() or self.shape[0] < self.job.grid
        # A loop that reads memory may be waiting for a warp that lockstep is holding back.
        if some_held_back and self.last_load > self.steps // 2:
            return NeedsStepping()
        return super()._runaway(*np.argwhere(running)[0].tolist())

    def poll(self) -> None:
        """A loop that comes round to the same state, having written nothing, need not run on to `max_steps`."""
        self.polls += 1
        if self.polls < _FIRST_SPIN_CHECK or (self.polls & ~1).bit_count() > 1:
            return
        try:
            registers = self.front_end.fingerprint()
        except NeedsStepping:  # Some register is only right in the warps that are still running.
            return
        running = self.front_end.running_warps()
        state = registers, None if running is None else running.tobytes(), self.writes
        if self.polls % 2 and registers is not None and state == self.earlier_state:
            raise self._runaway()
        self.earlier_state = state

    def _add_event(self, kind: int, active: Array | None) -> None:
        if self.finished is not None and (active is None or (self.finished & active).any()):
            raise NeedsStepping
        if self.watchdog.recording:
            self.trace.events.append(clock.Event(kind, active))
            self._count_record(_EVENT_BYTES + (0 if active is None else active.nbytes))

    def _add_access(self, access: Access) -> None:
        self._add_event(clock.SHARED if access.buffer.shared else clock.GLOBAL, access.lanes.active)

    def _add_plain_access(self, access: Access) -> None:
        """Note a load or a store, which must not meet atomics that are yet to be committed."""
        buffer = access.buffer
        uncommitted = self.pending if buffer.shared else self.whole.logs
        if any(target.buffer is buffer for target in uncommitted):
            raise NeedsStepping
        self._add_access(access)
        if not buffer.shared:
            self.whole.accessed.add(buffer)

    def _stamps(self, buffer: Buffer) -> Array:
        if buffer.shared not in self.current_stamps:
            warp, lane = np.divmod(self.thread_id, self.warp_size)
            block, by_thread = 0 if buffer.shared else self.block_id, self.job.front_end.follows_memory_model
            self.current_stamps[buffer.shared] = self.stamps.of(
                block, self.barriers, warp, self.syncs, lane * by_thread
            )
        return self.current_stamps[buffer.shared]

    def found(self, finding: Race | KernelError) -> None:
        raise NeedsStepping

    def sync_warp(self, lanes: Lanes, members: Array) -> None:
        """Only one for a whole warp counts here."""
        whole = lanes.pick(members) == 2**self.warp_size - 1
        if whole.all():
            self._pass_warp_sync(lanes)

    def _pass_warp_sync(self, lanes: Lanes) -> None:
        self.syncs = self.syncs + (1 if lanes.active is None else np.repeat(lanes.active, self.warp_size, axis=1))
        self.current_stamps.clear()

    def warpgroup_barrier(self, lanes: Lanes) -> None:
        self._add_event(clock.WARPGROUP_BARRIER, lanes.active)
        self._pass_warp_sync(lanes)

    def _shadow(self, buffer: Buffer) -> ShadowMemory | None:
        if not buffer.shared:
            return self.whole.shadows.get(buffer)
        if self.job.checked and buffer.checked and buffer not in self.shadows:
            self.shadows[buffer] = ShadowMemory(buffer, self.stamps)
        return self.shadows.get(buffer)

    def _load(self, access: Access) -> Array:
        self.last_load = self.steps
        self._add_plain_access(access)
        shadow = self._shadow(access.buffer)
        if shadow and (racy := shadow.read(access, self._stamps(access.buffer))) is not None:
            if not self.job.front_end.follows_memory_model:
                raise NeedsStepping
            marks = filled(racy * self.causes.add("race", Cause("what may be a race")), access.span // access.count)
            access.marks = marks if access.count == 1 else np.broadcast_to(marks, (access.count, *marks.shape))
        return access.read()

    def _store(self, access: Access, items: Array) -> None:
        self.writes += 1
        buffer, whole = access.buffer, self.whole
        if self.job.checked and not buffer.shared and buffer not in whole.shadows:
            whole.shadows[buffer] = ShadowMemory(buffer, self.stamps)
            if buffer in whole.accessed:
                if len(whole.shadows) > _FEW_BUFFERS:
                    unwatched = (each for each in self.job.buffers if each not in whole.shadows)
                    whole.shadows.update({each: ShadowMemory(each, self.stamps) for each in unwatched})
                raise _Restart
        self._add_plain_access(access)
        shadow = self._shadow(buffer)
        crowded = shadow is not None and shadow.write(access, self._stamps(buffer), items)
        access.write(items)
        # Where a warp counts as one thread, its lanes may share a cell unseen.
        crowded |= self.job.checked and not self.job.front_end.follows_memory_model
        if not crowded or not (lost := access.overwritten(items)).any():
            return
        if not access.redundant or lost[access.last_in_warp()].any():
            raise NeedsStepping

    def _reduce(self, access: Access, reduction: Reduction, items: Array) -> None:
        if access.buffer in self.whole.accessed:
            raise NeedsStepping
        self._add_access(access)
        target = AtomicTarget(access.buffer, reduction, access.dtype)
        if access.buffer.shared:
            self._reduce_shared(access, target, items)
            return
        log = self.whole.logs.setdefault(target, AtomicLog(target))
        if access.ordering.scope < Scope.DEVICE:
            self.whole.narrow.add(target)
        if self.watchdog.recording:
            logged = LoggedAtomic.of(access, items, self.first_block * self.job.warps)
            log.instructions.append(logged)
            self.trace.atomics.append((len(self.trace.events), target, logged.warps))
            self._count_record(_ATOMIC_BYTES + logged.nbytes)

    def _reduce_shared(self, access: Access, target: AtomicTarget, items: Array) -> None:
        """A block's shared atomics are ordered by its own clocks alone, so they can commit at its next barrier."""
        if shadow := self._shadow(access.buffer):
            shadow.require_ordered(access, self._stamps(access.buffer))
        self.writes += 1
        log, times = self.pending.setdefault(target, (AtomicLog(target), []))
        if not self.watchdog.recording:
            target.apply_now(access, items, self.job.adder)
            return
        self.whole.reusable &= target.reduction.associative
        logged = LoggedAtomic.of(access, items, 0)
        now = self.clocks.advance(self.trace.events, len(self.trace.events)).ravel()
        log.instructions.append(logged)
        times.append(now[logged.warps])
        self._count_record(_ATOMIC_BYTES + logged.nbytes)

    def _atomic_update(self, name: str, access: Access, update: Callable[[int, Array], Array] | None) -> Array:
        raise ReturningAtomic(name)

    def barrier(self, lanes: Lanes | None = None, identity: Hashable | None = None) -> None:
        arrived = None if lanes is None else lanes.active
        if arrived is not None and arrived.all():
            arrived = None
        self._add_event(clock.BARRIER, arrived)
        self.current_stamps.clear()
        if arrived is None:
            self.barriers = self.barriers + 1
        else:
            self._pass_barrier_without_some(arrived)
        if overlap(log for log, _ in self._logged()):
            raise NeedsStepping
        for log, times in self._logged():
            log.commit(log.target.buffer.data, np.concatenate(times), self.job.adder)
        self.pending.clear()

    def _logged(self) -> list[tuple[AtomicLog, list[Array]]]:
        """The pending atomics that are yet to take effect. In a pass that has stopped recording, they do so at once."""
        return [(log, times) for log, times in self.pending.values() if times]

    def _pass_barrier_without_some(self, arrived: Array) -> None:
        """Some blocks are elsewhere, or some warps of the blocks that are here have finished."""
        here = arrived.any(axis=1, keepdims=True)
        absent = here & ~arrived
        if absent.any():
            if not self.job.front_end.exit_releases_barriers:
                raise NeedsStepping
            self.finished = absent if self.finished is None else self.finished | absent
        if here.all():
            self.barriers = self.barriers + 1
            return
        self.barriers = np.asarray(self.barriers + here)
        # A block that is elsewhere may yet make atomics that come before those it has pending.
        elsewhere = np.broadcast_to(~here, (self.shape[0], self.job.warps)).ravel()
        if any(elsewhere[log.warps].any() for log, _ in self._logged()):
            raise NeedsStepping


def run_in_lockstep(job: Job, seed: int) -> LockstepPass:
    """Run a kernel in lockstep. Raises NeedsStepping if the result might not be the stepped engine's."""
    shadows: dict[Buffer, ShadowMemory] = {}
    known_to_end = False
    while True:
        for shadow in shadows.values():
            shadow.again()
        whole = LockstepPass(job, shadows, not job.adder.arithmetic.stochastic, Counters())
        watchdog = Watchdog(job, drop_records=not known_to_end)
        try:
            _run_groups(whole, watchdog, seed)
        except _Restart:
            continue
        known_to_end = True
        if not watchdog.recording or any(shadow.needs_another_pass for shadow in shadows.values()):
            continue
        if overlap(whole.logs.values()) or any(
            whole.logs[each].is_shared_by_blocks(job.warps) for each in whole.narrow
        ):
            raise NeedsStepping
        shadows.clear()
        whole.outputs = [buffer.data for buffer in job.buffers]
        return whole


def _run_groups(whole: LockstepPass, watchdog: Watchdog, seed: int) -> None:
    job = whole.job
    for buffer in job.buffers:
        buffer.reset()
    block_lanes = job.warps * job.device.warp_size * max(math.prod(job.batch), 1) * job.front_end.thread_weight(job)
    per_group = max(GROUP_LANES // block_lanes, 1)
    for first in range(0, job.grid, per_group):
        blocks = min(per_group, job.grid - first)
        group = _Blocks(whole, watchdog, seed, first, blocks)
        group.execute()
        watchdog.progress()
        whole.traces.append(group.trace)
        if job.progress is not None:
            job.progress((first + blocks) / job.grid)
