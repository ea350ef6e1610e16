"""Where threads are in a kernel: in which call, and at which block."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import NamedTuple

from fpsim.gpu.ptx.instructions.control import Call
from fpsim.gpu.ptx.running.active_threads import Active
from fpsim.gpu.ptx.running.decoding import Block, Routine
from fpsim.gpu.ptx.running.threads import Threads

# The blocks of the calls that are under way, and then the block that runs next.
Place = tuple[int, ...]


@dataclass(eq=False)
class Frame:
    """A function as called from one place, its `path`. All threads that come that way share the frame."""

    routine: Routine
    threads: Threads
    path: Place = ()
    caller: Frame | None = None
    call: Call | None = None
    callees: dict[int, Frame] = field(default_factory=dict)

    def callee(self, site: int, call: Call, routine: Routine) -> Frame:
        """The frame of the call that ends block `site`."""
        if site not in self.callees:
            own = self.threads
            threads = Threads(own.group, own.memory, own.active, own.stack_offset + self.routine.frame_bytes)
            threads.parameters = {name: read(own) for name, read in call.addresses.items()}
            self.callees[site] = Frame(routine, threads, (*self.path, site), self, call)
        return self.callees[site]

    def tree(self) -> Iterator[Frame]:
        yield self
        for callee in self.callees.values():
            yield from callee.tree()


class Strand(NamedTuple):
    """Threads at block `number` of a frame. If `gathered`, they need wait for no other lanes to start it."""

    frame: Frame
    number: int
    active: Active
    gathered: bool = False

    @property
    def block(self) -> Block:
        return self.frame.routine.blocks[self.number]

    @property
    def place(self) -> Place:
        # Gathered threads come after those that are yet to be, and before any call that the block makes.
        return (*self.frame.path, self.number, -1) if self.gathered else (*self.frame.path, self.number)

    def at(self, number: int) -> Strand:
        return Strand(self.frame, number, self.active)


def joined(earlier: Strand | None, strand: Strand) -> Strand:
    """Two strands at one place as one."""
    return strand if earlier is None else strand._replace(active=strand.active.union(earlier.active))
