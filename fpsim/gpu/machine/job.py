"""`Job`: all that the machine is told of a launch, apart from its seed."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from functools import reduce
from typing import TYPE_CHECKING, Any

import numpy as np

from fpsim import rng
from fpsim.array.adders.base import Adder
from fpsim.array.containers import Array
from fpsim.array.rounding.random_bits import permutation
from fpsim.gpu.devices import Device
from fpsim.gpu.machine.clock import dispatch
from fpsim.gpu.machine.geometry import Dim3
from fpsim.gpu.machine.memory import Buffer, Window

if TYPE_CHECKING:
    from fpsim.gpu.machine.interface import FrontEnd

MAX_STEPS = 200_000
ONE_BLOCK = Dim3(1)


@dataclass(frozen=True)
class Job:
    """A launch, apart from its seed. `kernel` and `args` are the front end's; any Buffer in `args` is an output.

    `in_launch_order` commits atomic additions warp by warp instead of by the clock. `checked` looks for
    races and for reads of unwritten shared memory, and must be set for any kernel that a user wrote.
    `batch` is the shape of the buffers' batch axes. `grid` and `block` are counts. For a launch in several
    dimensions, `extents` has the shapes of the two, from `geometry.launch_extents`. `default_arithmetic` says that
    the adder's was inferred from the arrays, and not asked for. The blocks of a `cluster` start together.
    """

    front_end: type[FrontEnd]
    kernel: Any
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
    extents: tuple[Dim3, Dim3] | None = None
    default_arithmetic: bool = False
    cluster: Dim3 = ONE_BLOCK

    @property
    def grid_dim(self) -> Dim3:
        """CUDA's gridDim. `grid_dim.coordinates(group.block_id)` is blockIdx."""
        return self.extents[0] if self.extents else Dim3(self.grid)

    @property
    def block_dim(self) -> Dim3:
        """CUDA's blockDim. `block_dim.coordinates(group.thread_id)` is threadIdx."""
        return self.extents[1] if self.extents else Dim3(self.block)

    @property
    def warps(self) -> int:
        """Warps in a block, counting a ragged last one."""
        return -(-self.block // self.device.warp_size)

    def cluster_of(self, block: Any) -> Any:
        """The number of a block's cluster."""
        grid, (x, y, z) = self.grid_dim, self.cluster
        at = grid.coordinates(block)
        return (at.z // z * (grid.y // y) + at.y // y) * (grid.x // x) + at.x // x

    def start_order(self, seed: int) -> Array:
        """The blocks in the order in which they start. Those of a cluster come together, by rank."""
        blocks = np.arange(self.grid)
        if self.cluster.size > 1:
            blocks = np.argsort(self.cluster_of(blocks), kind="stable")
        if not self.device.scheduler.shuffled or self.in_launch_order:
            return blocks
        clusters = blocks.reshape(-1, self.cluster.size)
        return clusters[permutation(rng.stream(seed, rng.Purpose.BLOCK_ORDER), len(clusters))].ravel()

    def dispatch(self, seed: int, ends: Array) -> tuple[Array, Array]:
        """When each block starts, and in which slot. `ends` has a row of warps' times from each block's own start."""
        order, (starts, slots) = self.start_order(seed), np.empty((2, self.grid), np.int64)
        durations, resident = reduce(np.maximum, ends.T)[order], self.device.resident_blocks(self.block)
        starts[order], slots[order] = dispatch(self.device.scheduler, durations, resident)
        return starts, slots

    @property
    def buffers(self) -> list[Buffer]:
        return [arg.whole if isinstance(arg, Window) else arg for arg in self.args if isinstance(arg, Buffer)]
