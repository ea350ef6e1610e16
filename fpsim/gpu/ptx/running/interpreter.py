"""Run a PTX kernel on a group of threads.

Threads at one place form a *strand*, and the earliest strand always runs next, so strands that have parted meet again
(see `ordering.py`). A place inside a call is the call's place followed by the callee's block, which keeps that order.

A strand is set aside when it reaches a barrier, when a warp's instruction names lanes that are elsewhere, and when it
has polled memory for long. It goes on once nothing else can run. Each of these rules looks only within a warp, so a
warp takes the same steps in a group of many as it does alone.
"""

from __future__ import annotations

from collections import Counter, deque
from collections.abc import Hashable, Mapping
from dataclasses import dataclass

import numpy as np

from fpsim import limits
from fpsim.array.containers import Array
from fpsim.gpu.machine.interface import FrontEnd, Group, Job, NeedsStepping
from fpsim.gpu.machine.memory import Buffer
from fpsim.gpu.ptx.instructions import control
from fpsim.gpu.ptx.instructions.base import Reader, source_line
from fpsim.gpu.ptx.running import barriers
from fpsim.gpu.ptx.running.active_threads import Active
from fpsim.gpu.ptx.running.decoding import Block, Program
from fpsim.gpu.ptx.running.divergent_paths import Frame, Place, Strand, joined
from fpsim.gpu.ptx.running.state_spaces import Memory
from fpsim.gpu.ptx.running.threads import Threads
from fpsim.gpu.ptx.running.variables import STACK_BYTES

# After so many trips of a loop that polls memory, the rest of the warp gets a turn.
_TRIPS_A_TURN = 32
# A thread with this much local memory takes about the room of two without.
_STACK_BYTES_A_THREAD = 512
# How many calls of a recursive function to leave room for.
_USUAL_RECURSION = 16
PRINTF_NOTE = "the kernel calls printf, whose output is not shown"


@dataclass(frozen=True)
class Setup:
    """What a `Job` holds as its kernel. `buffers` and `shared` are as `Memory` takes them."""

    program: Program
    buffers: Mapping[int, Buffer]
    shared: Mapping[int, tuple[str, int]]
    dynamic_bytes: int


class Interpreter(FrontEnd):
    exit_releases_barriers = True

    def __init__(self, group: Group) -> None:
        super().__init__(group)
        setup: Setup = group.job.kernel
        self.program = setup.program
        self.memory = Memory(group, setup.buffers, setup.shared)
        self.active = Active(group, group.live)
        routine = self.program.routines[self.program.entry.name]
        self.root = Frame(routine, Threads(group, self.memory, self.active))
        self.instruction = routine.blocks[0].first
        self.ready: dict[Place, Strand] = {}
        self.gathering: dict[Place, Strand] = {}
        self.polling: deque[Strand] = deque()
        self.at_barriers: list[barriers.Arrival] = []
        self.trips: Counter[Place] = Counter()
        self.barriers_passed = 0

    @classmethod
    def thread_weight(cls, job: Job) -> int:
        program: Program = job.kernel.program
        stack = sum(routine.frame_bytes for routine in program.routines.values())
        return (1 + stack // _STACK_BYTES_A_THREAD) * (_USUAL_RECURSION if program.recursive else 1)

    def location(self) -> str:
        return source_line(self.instruction, self.program.module)

    def running_warps(self) -> Array | None:
        return self.active.lanes.active

    def fingerprint(self) -> Hashable:
        places = tuple((strand.place, _bytes(strand.active.mask)) for strand in self._strands())
        registers = tuple(
            frozenset((name, _bytes(bits)) for name, bits in frame.threads.registers.items())
            for frame in self.root.tree()
        )
        return places, registers, self.memory.stack.data.tobytes(), self.barriers_passed

    def run(self) -> None:
        self.memory.grow_stack(self.root.routine.frame_bytes)
        self._schedule(Strand(self.root, 0, self.active))
        with np.errstate(all="ignore"):
            while self.ready or self._resume():
                self._run_block(self.ready.pop(min(self.ready)))

    # Choosing what runs

    def _strands(self) -> list[Strand]:
        """All but the one that is running."""
        arrived = (arrival.strand for arrival in self.at_barriers)
        return [*self.ready.values(), *self.gathering.values(), *self.polling, *arrived]

    def _schedule(self, strand: Strand, into: dict[Place, Strand] | None = None) -> None:
        strands = self.ready if into is None else into
        if strand.active.any:
            strands[strand.place] = joined(strands.get(strand.place), strand)

    def _resume(self) -> bool:
        """Let some strands that were set aside go on, if there are any."""
        at_barriers = [arrival.strand for arrival in self.at_barriers]
        if self._release_gathered([*self.polling, *at_barriers]):
            return True
        if self.polling:
            self._stand_at(self.polling[0])
            self.group.poll()
            self._schedule(self.polling.popleft())
            return True
        # Lanes at a block's barrier will never come to a warp's instruction, which runs without them.
        if self._release_gathered([]):
            return True
        if self.gathering:
            first, *others = self.gathering.values()
            self._stand_at(first)
            raise barriers.warp_deadlock(first, others, self.program.module)
        if self.at_barriers:
            self._pass_barrier()
        return bool(self.ready)

    def _stand_at(self, strand: Strand) -> None:
        self.instruction, self.active = strand.block.first, strand.active

    def _release_gathered(self, elsewhere: list[Strand]) -> bool:
        waiting = list(self.gathering.values())
        self.gathering = {}
        for strand in waiting:
            self._gather(strand, elsewhere + [other for other in waiting if not barriers.meet(strand, other)])
        return bool(self.ready)

    def _gather(self, strand: Strand, elsewhere: list[Strand]) -> None:
        """Hold the lanes whose instruction names some that are `elsewhere`, and let the others go on."""
        held = barriers.lacking_members(strand, elsewhere)
        self._schedule(Strand(strand.frame, strand.number, strand.active.where(held)), self.gathering)
        self._schedule(Strand(strand.frame, strand.number, strand.active.where(~held), gathered=True))

    def _join_gathering(self, strand: Strand) -> None:
        """Add a strand to the lanes of its own warps that are waiting at the same place."""
        if earlier := self.gathering.pop(strand.place, None):
            own_warps = strand.frame.threads.ballot(strand.active.as_array) != 0
            self._schedule(Strand(strand.frame, strand.number, earlier.active.where(~own_warps)), self.gathering)
            strand = joined(Strand(strand.frame, strand.number, earlier.active.where(own_warps)), strand)
        self._gather(strand, self._strands())

    def _pass_barrier(self) -> None:
        arrivals, self.at_barriers = self.at_barriers, []
        self.instruction, self.active = arrivals[0].strand.block.last, arrivals[0].strand.active
        barriers.pass_barrier(self.group, arrivals, self.program)
        self.barriers_passed += 1
        for arrival in arrivals:
            self._schedule(arrival.strand.at(arrival.strand.block.following))

    # Running a block

    def _run_block(self, strand: Strand) -> None:
        block, active, threads = strand.block, strand.active, strand.frame.threads
        self._stand_at(strand)
        active.alone = not (self.ready or self.gathering or self.polling or self.at_barriers)
        if block.members is not None and not (active.alone or strand.gathered):
            self._join_gathering(strand)
            return
        self.group.step()
        self._run_statements(block, threads, active)
        self.instruction, threads.active = block.last, active
        onward = strand.at(block.following)
        if block.polls:
            self._end_trip(onward)
        elif block.transfer is None:
            self._schedule(onward)
        elif block.guard is None:
            self._transfer(strand, block.transfer)
        else:
            taken = block.guard(threads)
            self._schedule(Strand(strand.frame, block.following, active.where(~taken)))
            if (taking := active.where(taken)).any:
                threads.active = self.active = taking
                self._transfer(Strand(strand.frame, strand.number, taking), block.transfer)

    def _run_statements(self, block: Block, threads: Threads, active: Active) -> None:
        registers, noted = threads.registers, self.group.counters.noted
        # Compilers guard runs of instructions with one predicate, whose lanes are worked out once.
        guarded: tuple[Array | None, Active] = (None, active)
        for self.instruction, step, guard, dead, approximation in block.statements:
            threads.active = active
            if guard is not None:
                holds = guard(threads)
                if holds is not guarded[0]:
                    guarded = holds, active.where(holds)
                threads.active = guarded[1]
            if threads.active.any:
                step(threads)
                if approximation is not None:
                    noted.add(approximation)
            for name in dead:
                registers.pop(name, None)

    def _end_trip(self, strand: Strand) -> None:
        self.group.watch_memory()
        self.trips[strand.place] += 1
        if self.trips[strand.place] % _TRIPS_A_TURN:
            alone = not (self.ready or self.gathering or self.polling)
            self._schedule(strand)
            if alone and strand.active.any:
                self._stand_at(strand)
                self.group.glance()
        elif not self.group.interleaved:
            # The loop may be waiting for a warp that lockstep holds back.
            raise NeedsStepping
        else:
            self.polling.append(strand)

    # Leaving a block

    def _transfer(self, strand: Strand, transfer: control.Transfer) -> None:
        if isinstance(transfer, control.Branch):
            self._branch(strand, transfer.index)
        elif isinstance(transfer, control.Barrier):
            self.at_barriers.append(barriers.arrive(strand, transfer, self.location()))
        elif isinstance(transfer, control.Call):
            self._call(strand, transfer)
        elif isinstance(transfer, control.Trap):
            raise self.memory.fault("the kernel ran a trap instruction", strand.active)
        elif not transfer.exits:
            self._return(strand)

    def _branch(self, strand: Strand, index: Reader | None) -> None:
        targets = strand.block.targets
        if index is None:
            self._schedule(strand.at(targets[0]))
            return
        chosen = index(strand.frame.threads)
        if (stray := strand.active.where(chosen >= len(targets))).any:
            raise self.memory.fault(f"an indexed branch goes past its {len(targets)} target(s)", stray)
        for number, target in enumerate(targets):
            self._schedule(Strand(strand.frame, target, strand.active.where(chosen == number)))

    def _call(self, strand: Strand, call: control.Call) -> None:
        if not call.callee.defined:
            self._call_driver(strand, call)
            return
        caller = strand.frame
        if len(caller.path) >= limits.PTX_CALL_DEPTH:
            raise self.memory.fault(
                f"stack overflow: calls are nested over {limits.PTX_CALL_DEPTH} deep", strand.active
            )
        frame = caller.callee(strand.number, call, self.program.routines[call.callee.name])
        stack_end = frame.threads.stack_offset + frame.routine.frame_bytes
        if stack_end > STACK_BYTES:
            raise self.memory.fault(f"stack overflow: a thread has {STACK_BYTES:,} bytes", strand.active)
        self.memory.grow_stack(stack_end)
        frame.threads.active = strand.active
        for name, read in call.arguments.items():
            frame.threads.assign(name, control.as_bits(read(caller.threads)))
        self._schedule(Strand(frame, 0, strand.active))

    def _return(self, strand: Strand) -> None:
        frame = strand.frame
        if frame.caller is None or frame.call is None:
            return
        caller, site = frame.caller, frame.path[-1]
        caller.threads.active = strand.active
        for read, write in frame.call.results:
            write(caller.threads, read(frame.threads))
        if not any(other.place[: len(frame.path)] == frame.path for other in self._strands()):
            del caller.callees[site]
        self._schedule(Strand(caller, caller.routine.blocks[site].following, strand.active))

    def _call_driver(self, strand: Strand, call: control.Call) -> None:
        if call.callee.name == control.ASSERT_FAIL:
            raise self.memory.fault(f"assertion failed: {self._first_text(strand, call)}", strand.active)
        self.group.counters.noted.add(PRINTF_NOTE)
        self._schedule(strand.at(strand.block.following))

    def _first_text(self, strand: Strand, call: control.Call) -> str:
        """The string that a call's first parameter points at."""
        for read in call.addresses.values():
            pointer = self.memory.load(None, strand.active, read(strand.frame.threads), np.dtype("u8"))[0]
            return self.memory.text_at(int(np.broadcast_to(pointer, self.group.shape)[strand.active.first]))
        return ""


def _bytes(values: Array | None) -> bytes:
    return b"" if values is None else values.tobytes()
