"""The orders that sum on the simulated GPU, such as `random`, `atomic` and `two-pass`.

Each launches kernels from gpu_kernels.py, and starts from +0. Every sum of a batch runs under the same schedule, so a
column's bits do not depend on its neighbours.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from typing import ClassVar

import numpy as np

from fpsim.array.adders.base import Adder, Terms
from fpsim.array.containers import Array
from fpsim.gpu.devices import MAX_BLOCK, WARP, Device
from fpsim.gpu.machine.finished_run import DeferredRun
from fpsim.gpu.machine.memory import Buffer
from fpsim.ieee.arithmetic import Arithmetic
from fpsim.orders import gpu_kernels, warp_sums
from fpsim.orders.addition_patterns import halving_tree
from fpsim.orders.base import Context, Order, TreeOrder, empty_job, option
from fpsim.orders.scatters import ScatterOrder

Kernel = Callable[..., None]


def buffer_of(name: str, items: Array, adder: Adder) -> Buffer:
    """Items with terms on the first axis, as a float buffer."""
    return Buffer(name, np.moveaxis(items, 0, -1), adder.arithmetic.format)


@dataclass(frozen=True)
class GpuOrder(TreeOrder, ScatterOrder):
    family, from_zero, on_gpu = "gpu", True, True
    threads: int = option(256, range(WARP, MAX_BLOCK + 1, WARP))

    def grid(self, n: int) -> int:
        """Blocks for one thread an element."""
        return -(-n // self.threads)

    def in_whole_warps(self, n: int, device: Device) -> int:
        """n, and the idle lanes of its last warp. Those read zero anyway, and only whole warps move the clock."""
        blocks, rest = divmod(n, self.threads)
        return blocks * self.threads + min(-(-rest // device.warp_size) * device.warp_size, self.threads)

    def in_two_launches(self, first: Kernel, second: Kernel, terms: Terms, adder: Adder, context: Context) -> Array:
        """The first kernel stores a sum for each block, and one block of the second adds those up."""
        batch = terms.shape[1:]
        items = buffer_of("x", adder.round_products(terms), adder)
        for kernel, grid in ((first, self.grid(len(terms))), (second, 1)):
            out = buffer_of("out", adder.zeros((grid, *batch)), adder)
            cells = context.launch(kernel, items, out, adder=adder, grid=grid, block=self.threads, batch=batch)[-1]
            items = Buffer("partials", cells, out.format)
        return items.data[..., 0]


@dataclass(frozen=True)
class AtomicOrder(GpuOrder):
    """An order that ends in atomic additions to one cell."""

    chained = True
    kernel: ClassVar[Kernel]
    in_launch_order: ClassVar[bool] = False

    @property
    def seeded(self) -> bool:
        return not self.in_launch_order

    def for_scatter(self) -> Order:
        return AtomicScatter(self.threads, not self.seeded, text=str(self))

    def add_up(self, terms: Terms, adder: Adder, context: Context, start: Array | None) -> Array:
        batch = terms.shape[1:]
        total = adder.zeros((1, *batch))
        if start is not None:
            total[0] = start
        outputs = context.launch(
            type(self).kernel,
            buffer_of("x", adder.round_products(terms), adder),
            buffer_of("out", total, adder),
            adder=adder,
            grid=self.grid(len(terms)),
            block=self.threads,
            batch=batch,
            in_launch_order=self.in_launch_order,
        )
        return outputs[-1][..., 0]


@dataclass(frozen=True)
class WarpSumOrder(AtomicOrder):
    """An order of the kernel `warp_sum`, whose additions warp_sums.py can make without running it."""

    kernel = gpu_kernels.warp_sum

    def add_up(self, terms: Terms, adder: Adder, context: Context, start: Array | None) -> Array:
        warp_size = context.task.device.warp_size
        # An ensemble runs the kernel once for all its seeds.
        if context.stepped or context.cache is not None or self.threads % warp_size:
            return super().add_up(terms, adder, context, start)
        items = adder.round_products(terms)
        total = adder.zeros((1, *items.shape[1:]))
        if start is not None:
            total[0] = start
        x, out = buffer_of("x", items, adder), buffer_of("out", total, adder)
        launch = {"grid": self.grid(len(items)), "block": self.threads, "in_launch_order": self.in_launch_order}
        job = empty_job(gpu_kernels.warp_sum, (x, out), adder, context.task.device, **launch)
        context.runs.append(DeferredRun(partial(warp_sums.timed_run, job, context.seed)))
        totals = warp_sums.warp_totals(adder, items, warp_size)
        if not self.in_launch_order:
            totals = totals.take(warp_sums.atomic_order(job, context.seed), axis=0)
        return adder.within(out.atomic_arithmetic(adder.arithmetic)).fold(totals, total[0, ...])


@dataclass(frozen=True)
class Random(WarpSumOrder):
    """A shuffle tree in each warp, then one atomic add a warp, as warps finish."""

    name = "random"


@dataclass(frozen=True)
class WarpOrder(WarpSumOrder):
    """The same as random, but warps take turns in launch order."""

    name, in_launch_order = "warp", True


@dataclass(frozen=True)
class Atomic(AtomicOrder):
    """One atomic add an element, as warps finish."""

    name, kernel = "atomic", gpu_kernels.atomic_sum
    holds_all_terms = True


@dataclass(frozen=True)
class Block(AtomicOrder):
    """A shared-memory tree in each block, then one atomic add a block."""

    name, kernel = "block", gpu_kernels.block_sum

    def for_scatter(self) -> Order:
        return BlockScatter(self.threads, text=str(self))


@dataclass(frozen=True)
class BlockScatter(Block):
    """A block's tree needs all its terms to be of one bin, so each bin is a sum of its own."""

    def add_up(self, terms: Terms, adder: Adder, context: Context, start: Array | None) -> Array:
        if len(terms) > self.threads:
            return super().add_up(terms, adder, context, start)
        # Most bins fit in one block. Then no schedule matters, and the kernel's tree needs no launch.
        items = adder.round_products(terms)
        idle = adder.zeros((self.threads - len(items), *items.shape[1:]))
        total = halving_tree(adder, np.concatenate([items, idle]))
        atomic = adder.within(buffer_of("out", total, adder).atomic_arithmetic(adder.arithmetic))
        return atomic.fold(total, adder.zeros(items.shape[1:]) if start is None else start)

    def padded_length(self, n: int, device: Device) -> int:
        return self.threads if n <= self.threads else self.in_whole_warps(n, device)


@dataclass(frozen=True)
class AtomicScatter(Atomic):
    """One atomic add an element. Lanes of a warp go to different bins, so no shuffle tree can help."""

    name, flushes = "scatter", True
    ordered: bool = False

    @property
    def seeded(self) -> bool:
        return not self.ordered

    def depth(self, n: int) -> int | None:
        return n

    def scatter(self, rows: Array, index: Array, out: Array, adder: Adder, context: Context) -> Array | None:
        fmt = adder.arithmetic.format
        width = math.prod(out.shape[1:])
        cells = index[:, None] * width + np.arange(width)
        outputs = context.launch(
            gpu_kernels.scatter,
            Buffer("x", rows.ravel(), fmt),
            Buffer("index", cells.ravel(), None),
            Buffer("out", out.ravel(), fmt),
            adder=adder,
            grid=self.grid(rows.size),
            block=self.threads,
            in_launch_order=self.ordered,
        )
        return outputs[-1].reshape(out.shape)


@dataclass(frozen=True)
class TwoPass(GpuOrder):
    """A tree in each block, then a second launch that adds the blocks' sums."""

    name = "two-pass"

    def padded_length(self, n: int, device: Device) -> int:
        return self.grid(n) * self.threads

    def add_up(self, terms: Terms, adder: Adder, context: Context, start: Array | None) -> Array:
        return self.in_two_launches(gpu_kernels.block_partials, gpu_kernels.final_sum, terms, adder, context)


@dataclass(frozen=True)
class GridStride(AtomicOrder):
    """A fixed grid strides over the data, then shuffles, then one atomic add a block."""

    name, kernel = "grid-stride", gpu_kernels.grid_stride_sum
    blocks: int = option(128, range(1, 2**16 + 1))
    deterministic: bool = option(False)

    @property
    def seeded(self) -> bool:
        return not self.deterministic and self.blocks > 1

    def grid(self, n: int) -> int:
        return self.blocks

    def for_scatter(self) -> Order:
        return self  # A thread's running sum needs all its terms to be of one bin.

    def padded_length(self, n: int, device: Device) -> int:
        return self.in_whole_warps(n, device)

    def for_bins(self, n: int, arithmetic: Arithmetic) -> Order:
        """If one block has every term, the others add only zeros. Those change nothing but a value's tag."""
        return replace(self, blocks=1) if n <= self.threads and not arithmetic.stochastic else self

    def add_up(self, terms: Terms, adder: Adder, context: Context, start: Array | None) -> Array:
        if not self.deterministic:
            return super().add_up(terms, adder, context, start)
        kernel = gpu_kernels.grid_stride_partials
        total = self.in_two_launches(kernel, kernel, terms, adder, context)
        return total if start is None else adder.add(total, start)
