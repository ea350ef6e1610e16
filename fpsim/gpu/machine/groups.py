"""What a driver provides to the kernel interface: a group of warps that runs each instruction together."""

from __future__ import annotations

import os
import sys
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from types import FrameType
from typing import Any

import numpy as np

from fpsim.array import operands
from fpsim.array.adders import Adder
from fpsim.array.containers import Array
from fpsim.errors import KernelError
from fpsim.gpu.devices import WARP, Device
from fpsim.gpu.machine.memory import Access, Buffer
from fpsim.gpu.machine.stats import Counters

MAX_STEPS = 200_000
_OWN_FILES = (os.path.dirname(os.path.dirname(__file__)) + os.sep, operands.__file__)


@dataclass(frozen=True)
class Job:
    """A launch, apart from its seed.

    `in_launch_order` commits atomic additions warp by warp instead of by the clock. `checked` looks for
    races and for reads of unwritten shared memory. `batch` is the shape of the buffers' batch axes.
    """

    kernel: Callable[..., object]
    args: tuple[Any, ...]
    grid: int
    block: int
    adder: Adder
    device: Device
    in_launch_order: bool = False
    checked: bool = False
    max_steps: float = MAX_STEPS
    batch: tuple[int, ...] = ()
    progress: Callable[[float], None] | None = None

    @property
    def warps(self) -> int:
        """Warps in a block, counting a ragged last one."""
        return -(-self.block // WARP)

    @property
    def buffers(self) -> list[Buffer]:
        return [arg for arg in self.args if isinstance(arg, Buffer)]


class NeedsStepping(BaseException):
    """Lockstep cannot show that it would give the stepped driver's result. A kernel cannot catch this."""


def kernel_frame() -> FrameType:
    """The innermost frame of the user's kernel."""
    frame = sys._getframe(1)
    while frame.f_back is not None and frame.f_code.co_filename.startswith(_OWN_FILES):
        frame = frame.f_back
    return frame


def kernel_frames(innermost: FrameType) -> Iterator[FrameType]:
    """The kernel's frames, from one of them out to the driver."""
    frame: FrameType | None = innermost
    while frame is not None and not frame.f_code.co_filename.startswith(_OWN_FILES):
        yield frame
        frame = frame.f_back


def source_line(frame: FrameType) -> str:
    """A frame's place, as file:line."""
    return f"{os.path.basename(frame.f_code.co_filename)}:{frame.f_lineno}"


def fault(what: str, block: int, warp: int, line: str | None = None) -> KernelError:
    """An error that says where it happened."""
    return KernelError(f"{what} (block {block}, warp {warp}, {line or source_line(kernel_frame())})")


class Group(ABC):
    """`blocks` blocks from `first_block`, each with `warps` warps from `first_warp`."""

    def __init__(
        self, job: Job, counters: Counters, first_block: int, blocks: int, first_warp: int, warps: int
    ) -> None:
        self.job = job
        self.counters = counters
        self.first_block = first_block
        self.first_warp = first_warp
        self.shape = (blocks, warps * WARP)
        self.thread_id = np.arange(first_warp * WARP, (first_warp + warps) * WARP)[None, :]
        self.block_id = np.arange(first_block, first_block + blocks)[:, None]
        # The lanes of a ragged last warp that have no thread are never active.
        self.live = self.thread_id < job.block if (first_warp + warps) * WARP > job.block else None
        self.shared: dict[str, Buffer] = {}
        self.steps = 0

    def step(self) -> None:
        """Count one instruction, and stop a loop that shows no sign of ending."""
        self.steps += 1
        if self.steps > self.job.max_steps:
            raise self.runaway()

    def runaway(self, row: int = 0, warp: int = 0) -> BaseException:
        what = f"runaway loop: still running at max_steps={self.job.max_steps:,}; raise that if the loop does end"
        return fault(what, self.first_block + row, self.first_warp + warp)

    def admit(self, active: Array | None) -> None:  # noqa: B027
        """Called before the marked warps, or all of them, touch memory."""

    @abstractmethod
    def load(self, access: Access) -> Array: ...

    @abstractmethod
    def store(self, access: Access, items: Array) -> None: ...

    @abstractmethod
    def atomic_add(self, access: Access, items: Array) -> None: ...

    @abstractmethod
    def atomic_update(self, name: str, access: Access, update: Callable[[int, Array], Array]) -> Array:
        """Replace each lane's cell by `update(lane's position, old)`, a lane at a time, and return the old."""

    @abstractmethod
    def barrier(self) -> None: ...

    @abstractmethod
    def vote(self, votes: Array) -> bool:
        """The answer to `w.any`, given each warp's own."""
