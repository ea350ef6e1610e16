"""Where the threads of a kernel are, once branches have sent them different ways.

After `if (threadIdx.x < 8)`, eight threads are at one basic block and the rest at another. Each set is a
`DivergentPath`: a mask of threads, a call frame and a basic block. Paths that reach the same program counter are
joined.
"""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import NamedTuple

from fpsim.gpu.ptx.instructions.control import FunctionCall
from fpsim.gpu.ptx.running.active_threads import Active
from fpsim.gpu.ptx.running.decoding import BasicBlock, DecodedFunction
from fpsim.gpu.ptx.running.threads import Threads

# The basic block of each call that is under way, outermost first, and then the one that runs next.
ProgramCounter = tuple[int, ...]


@dataclass(eq=False)
class Frame:
    """A function as reached through one chain of `call_sites`. All threads that come that way share the frame."""

    routine: DecodedFunction
    threads: Threads
    call_sites: ProgramCounter = ()
    caller: Frame | None = None
    call: FunctionCall | None = None
    callees: dict[int, Frame] = field(default_factory=dict)

    def callee(self, site: int, call: FunctionCall, routine: DecodedFunction) -> Frame:
        """The frame of the call that ends block `site`."""
        if site not in self.callees:
            own = self.threads
            threads = Threads(own.group, own.memory, own.active, own.stack_offset + self.routine.frame_bytes)
            threads.parameters = {name: read(own) for name, read in call.addresses.items()}
            self.callees[site] = Frame(routine, threads, (*self.call_sites, site), self, call)
        return self.callees[site]

    def tree(self) -> Iterator[Frame]:
        yield self
        for callee in self.callees.values():
            yield from callee.tree()


class DivergentPath(NamedTuple):
    """The `active` threads at basic block `number` of a frame.

    A block that starts with a shuffle or the like waits for the lanes that it names. `converged` says that the wait is
    over.
    """

    frame: Frame
    number: int
    active: Active
    converged: bool = False

    @property
    def block(self) -> BasicBlock:
        return self.frame.routine.blocks[self.number]

    @property
    def pc(self) -> ProgramCounter:
        # Converged threads come after those that are yet to be, and before any call that the block makes.
        return (*self.frame.call_sites, self.number, -1) if self.converged else (*self.frame.call_sites, self.number)

    def at(self, number: int) -> DivergentPath:
        return DivergentPath(self.frame, number, self.active)


def joined(earlier: DivergentPath | None, path: DivergentPath) -> DivergentPath:
    """Two paths at one program counter as one."""
    return path if earlier is None else path._replace(active=path.active.union(earlier.active))
