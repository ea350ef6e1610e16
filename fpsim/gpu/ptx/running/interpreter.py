"""Run a PTX kernel on a group of threads, one basic block at a time.

The threads at one program counter form a *divergent path*. The earliest path always runs next, so paths that have
parted join again (see `passes/block_order.py`). Inside a call, the program counter is the call's own followed by the
callee's block, which keeps that order.

A path is set aside when it reaches a barrier, when a shuffle or the like names lanes that are on another path (see
`convergence.py`), and when it has polled memory for long. It goes on once nothing else can run. Each of these rules
looks only within a warp, so a warp takes the same steps in a group of many as it does alone.
"""

from __future__ import annotations

from collections import Counter, deque
from collections.abc import Hashable, Mapping
from dataclasses import dataclass, field

import numpy as np

from fpsim.array.containers import Array
from fpsim.gpu.machine.interface import FrontEnd, Group, NeedsStepping
from fpsim.gpu.machine.job import Job
from fpsim.gpu.machine.memory import Buffer
from fpsim.gpu.ptx.instructions import async_proxy, control
from fpsim.gpu.ptx.instructions.base import Reader, source_line
from fpsim.gpu.ptx.running import barriers, calls, convergence
from fpsim.gpu.ptx.running.active_threads import Active
from fpsim.gpu.ptx.running.decoding import DecodedKernel
from fpsim.gpu.ptx.running.divergent_paths import DivergentPath, Frame, ProgramCounter, joined
from fpsim.gpu.ptx.running.printing import LatestRun
from fpsim.gpu.ptx.running.state_spaces import Memory
from fpsim.gpu.ptx.running.statements import run_statements
from fpsim.gpu.ptx.running.system_calls import system_call
from fpsim.gpu.ptx.running.threads import Threads

# After so many trips of a loop that polls memory, the rest of the warp gets a turn.
_TRIPS_A_TURN = 32
# A thread with this much local memory takes about the room of two without.
_STACK_BYTES_A_THREAD = 512
# How many calls of a recursive function to leave room for.
_USUAL_RECURSION = 16


@dataclass(frozen=True)
class KernelSetup:
    """What a `Job` holds as its kernel. `buffers` and `shared` are as `Memory` takes them."""

    program: DecodedKernel
    buffers: Mapping[int, Buffer]
    shared: Mapping[int, tuple[str, int]]
    dynamic_bytes: int
    latest: LatestRun = field(default_factory=LatestRun)


class Interpreter(FrontEnd):
    exit_releases_barriers = True
    follows_memory_model = True

    def __init__(self, group: Group) -> None:
        super().__init__(group)
        setup: KernelSetup = group.job.kernel
        self.program = setup.program
        self.memory = Memory(group, setup.buffers, setup.shared)
        if self.program.reads_through_proxy:
            async_proxy.watch_stores(self.memory)
        self.active = Active(group, group.live)
        routine = self.program.routines[self.program.entry.name]
        self.root = Frame(routine, Threads(group, self.memory, self.active))
        self.instruction = routine.blocks[0].first
        self.ready: dict[ProgramCounter, DivergentPath] = {}
        self.converging: dict[ProgramCounter, DivergentPath] = {}
        self.polling: deque[DivergentPath] = deque()
        self.at_barriers: list[barriers.Arrival] = []
        self.trips: Counter[ProgramCounter] = Counter()
        self.barriers_passed = 0

    @classmethod
    def thread_weight(cls, job: Job) -> int:
        program: DecodedKernel = job.kernel.program
        stack = sum(routine.frame_bytes for routine in program.routines.values())
        return (1 + stack // _STACK_BYTES_A_THREAD) * (_USUAL_RECURSION if program.recursive else 1)

    def location(self) -> str:
        return source_line(self.instruction, self.program.module)

    def awaited(self) -> str | None:
        return None if self.memory.awaited is None else self.memory.awaited()

    def running_warps(self) -> Array | None:
        return self.active.lanes.active

    def fingerprint(self) -> Hashable:
        counters = tuple((path.pc, _bytes(path.active.mask)) for path in self._paths())
        registers = tuple(
            frozenset((name, _bytes(bits)) for name, bits in threads.registers.items())
            for frame in self.root.tree()
            for threads in (frame.threads, frame.parked)
            if threads is not None
        )
        return counters, registers, self.memory.stack.data.tobytes(), self.barriers_passed

    def run(self) -> None:
        self.memory.grow_stack(self.root.routine.frame_bytes)
        self._schedule(DivergentPath(self.root, 0, self.active))
        try:
            with np.errstate(all="ignore"):
                while self.ready or self._resume():
                    self._run_block(self.ready.pop(min(self.ready)))
                for finish in self.memory.at_exit:
                    finish()
        finally:
            self.group.job.kernel.latest.noted = self.group.counters.noted

    # Choosing what runs

    def _paths(self) -> list[DivergentPath]:
        """All but the one that is running."""
        arrived = (arrival.path for arrival in self.at_barriers)
        return [*self.ready.values(), *self.converging.values(), *self.polling, *arrived]

    def _schedule(self, path: DivergentPath, into: dict[ProgramCounter, DivergentPath] | None = None) -> None:
        paths = self.ready if into is None else into
        if path.active.any:
            paths[path.pc] = joined(paths.get(path.pc), path)

    def _resume(self) -> bool:
        """Let some paths that were set aside go on, if there are any."""
        if self.converging and (self._release_converged() or self._meet()):
            return True
        if self.polling:
            self._stand_at(self.polling[0])
            self.group.poll()
            self._schedule(self.polling.popleft())
        elif self.converging:
            stuck = min(self.converging.values(), key=lambda path: path.pc)
            self._stand_at(stuck)
            raise convergence.deadlock(stuck, self._paths_but(stuck), self.program.module)
        elif self.at_barriers:
            self._pass_barrier()
        return bool(self.ready)

    def _stand_at(self, path: DivergentPath) -> None:
        self.instruction, self.active = path.instruction, path.active

    def _pass_barrier(self) -> None:
        arrivals, self.at_barriers = self.at_barriers, []
        self._stand_at(arrivals[0].path)
        barriers.pass_barrier(self.group, arrivals)
        self.barriers_passed += 1
        for arrival in arrivals:
            self._schedule(arrival.path.at(arrival.path.block.following))

    # Waiting for the other lanes of a warp

    def _paths_but(self, path: DivergentPath) -> list[DivergentPath]:
        return [other for other in self._paths() if other is not path]

    def _join_converging(self, path: DivergentPath) -> None:
        """Add a path to the lanes of its own warps that are waiting at the same program counter."""
        if path.instruction.predicate is not None:
            holds = convergence.guard_of(path)
            if (skipping := path.where(~holds)).active.any:
                self._schedule(skipping.stopped_at(path.next_offset))
            path = path.where(holds)
        if earlier := self.converging.pop(path.pc, None):
            own_warps = path.frame.threads.ballot(path.active.as_array) != 0
            self._schedule(earlier.where(~own_warps), self.converging)
            path = joined(earlier.where(own_warps), path)
        self._converge(path, self._paths())

    def _converge(self, path: DivergentPath, elsewhere: list[DivergentPath]) -> None:
        """Hold the lanes whose instruction names some that are `elsewhere`, and let the others go on."""
        held = convergence.lacking_members(path, elsewhere)
        self._schedule(path.where(held), self.converging)
        self._schedule(path.where(~held, converged=True))

    def _release_converged(self) -> bool:
        """Let go of the lanes whose absent members have finished."""
        waiting = [(path, self._paths_but(path)) for path in self.converging.values()]
        self.converging = {}
        for path, elsewhere in waiting:
            self._converge(path, elsewhere)
        return bool(self.ready)

    def _meet(self) -> bool:
        """Let go of the lanes whose absent members wait at an instruction like their own."""
        alive = self._paths()
        for paths in convergence.by_kind(list(self.converging.values())):
            meeting = convergence.meeting_lanes(paths, alive)
            if not meeting.any():
                continue
            met = [part for path in paths if (part := path.where(meeting)).active.any]
            for path in paths:
                self._schedule(self.converging.pop(path.pc).where(~meeting), self.converging)
            self._stand_at(met[0])
            convergence.meet(met, self.program)
            for path in met:
                self._schedule(path.stopped_at(path.next_offset))
        return bool(self.ready)

    # Running a block

    def _run_block(self, path: DivergentPath) -> None:
        block, active, threads = path.block, path.active, path.frame.threads
        self._stand_at(path)
        active.alone = not (self.ready or self.converging or self.polling or self.at_barriers)
        if block.members is None:
            self.group.step()
            run_statements(self, block.statements, threads, active)
        elif not self._run_with_warp(path):
            return
        self.instruction, threads.active = block.last, active
        onward = path.at(block.following)
        if block.polls:
            self._end_trip(onward)
        elif block.transfer is None:
            self._schedule(onward)
        elif block.guard is None:
            self._transfer(path, block.transfer)
        else:
            taken = block.guard(threads)
            self._schedule(DivergentPath(path.frame, block.following, active.where(~taken)))
            if (taking := active.where(taken)).any:
                threads.active = self.active = taking
                self._transfer(DivergentPath(path.frame, path.number, taking), block.transfer)

    def _run_with_warp(self, path: DivergentPath) -> bool:
        """Run statements up to the next at which the path must wait for other lanes, and say if none are left."""
        block, guarded, end = path.block, path.instruction.predicate is not None, path.next_wait()
        path.restore()
        if end == path.offset:
            if not path.converged and (guarded or not path.active.alone):
                self._join_converging(path)
                return False
            end = path.next_offset if guarded else None
        self.group.step()
        run_statements(self, block.statements[path.offset : end], path.frame.threads, path.active)
        if end is not None:
            self._schedule(path.stopped_at(end))
        return end is None

    def _end_trip(self, path: DivergentPath) -> None:
        self.group.watch_memory()
        self.trips[path.pc] += 1
        if self.trips[path.pc] % _TRIPS_A_TURN:
            alone = not (self.ready or self.converging or self.polling)
            self._schedule(path)
            if alone and path.active.any:
                self._stand_at(path)
                self.group.check_deadlock()
        elif self.group.interleaved or (self.group.stepped and not self._paths()):
            self.polling.append(path)
        else:
            # The loop may be waiting for a warp that this group holds back.
            raise NeedsStepping

    # Leaving a block

    def _transfer(self, path: DivergentPath, transfer: control.Transfer) -> None:
        if isinstance(transfer, control.Branch):
            self._branch(path, transfer.index)
        elif isinstance(transfer, control.Barrier):
            self.at_barriers.append(barriers.arrive(path, transfer, self.location(), self.program))
        elif isinstance(transfer, control.FunctionCall):
            self._call(path, transfer)
        elif isinstance(transfer, control.Trap):
            raise path.active.fault(f"the kernel ran {transfer.what}")
        elif not transfer.exits and (caller := calls.returned(path, self._paths())):
            self._schedule(caller)

    def _branch(self, path: DivergentPath, index: Reader | None) -> None:
        targets = path.block.targets
        if index is None:
            self._schedule(path.at(targets[0]))
            return
        chosen = index(path.frame.threads)
        if (stray := path.active.where(chosen >= len(targets))).any:
            raise stray.fault(f"an indexed branch goes past its {len(targets)} target(s)")
        for number, target in enumerate(targets):
            self._schedule(DivergentPath(path.frame, target, path.active.where(chosen == number)))

    def _call(self, path: DivergentPath, call: control.FunctionCall) -> None:
        if call.callee.defined:
            self._schedule(calls.entered(path, call, self.program.routines[call.callee.name]))
        else:
            system_call(path.frame.threads, call)
            self._schedule(path.at(path.block.following))


def _bytes(values: Array | None) -> bytes:
    return b"" if values is None else values.tobytes()
