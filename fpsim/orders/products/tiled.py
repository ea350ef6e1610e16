"""The orders `tiled` and `split-k`: a matmul kernel with tiles in shared memory, with K whole or in slices.

The kernels here define the result. But each thread only adds its products in a loop, which `Calculator.fold` does far
faster than the simulated GPU. So plain values are folded directly, and the kernel runs only if a report asks for
its schedule.
"""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import Any

import numpy as np

from fpsim.array.adders.base import Adder, Products, Terms, factors_of, is_fused
from fpsim.array.adders.calculator import Calculator
from fpsim.array.containers import CHUNK, Array, pieces
from fpsim.gpu.machine import clock
from fpsim.gpu.machine.job import Job
from fpsim.gpu.machine.memory import Buffer
from fpsim.gpu.python.warp import Warp
from fpsim.orders.base import Context, TreeOrder, empty_job, option
from fpsim.orders.gpu_kernels import own_element
from fpsim.orders.products.base import ProductOrder

# A batch of matrices is launched this many at a time, which limits the memory that a lockstep pass holds.
MATRICES_PER_PASS = 256
ADD_PLANES_THREADS = 256
# A fold reports its progress after this many products, but takes at least a few for each output.
PRODUCTS_PER_STEP = 2**27
LEAST_STEP = 32


def tile_product(w: Warp, a: Buffer, b: Buffer, out: Buffer, tile: int, splits: int, fused: bool, mode: str) -> None:
    """One thread an output. A block owns a tile of the result and one of `splits` slices of K.

    `mode` says what becomes of a thread's sum: it "continues" from the output and replaces it, is added
    to it by an "atomic", or goes to that slice's plane of a "workspace".
    """
    rows, depth = a.shape
    columns = b.shape[1]
    tiles = w.grid // splits
    tiles_across = -(-columns // tile)
    span = -(-depth // splits)  # The length of a slice of K.
    y, x = w.thread_id // tile, w.thread_id % tile
    part = w.block_id // tiles
    row = w.block_id % tiles // tiles_across * tile + y
    column = w.block_id % tiles_across * tile + x
    inside = (row < rows) & (column < columns)
    end = np.minimum((part + 1) * span, depth)
    a_tile, b_tile = w.shared("a", tile * tile), w.shared("b", tile * tile)
    total: Any = w.load(out, row * columns + column, mask=inside & (mode == "continues"))
    cells = [(y * tile + i, i * tile + x) for i in range(min(tile, span))]  # A row, and a column.
    for offset in range(0, span, tile):
        k = part * span + offset
        w.store(a_tile, w.thread_id, w.load(a, row * depth + k + x, mask=(row < rows) & (k + x < end)))
        w.store(b_tile, w.thread_id, w.load(b, (k + y) * columns + column, mask=(column < columns) & (k + y < end)))
        w.barrier()
        for in_a, in_b in cells[: span - offset]:
            left, right = w.load(a_tile, in_a), w.load(b_tile, in_b)
            total = w.fma(left, right, total) if fused else total + left * right
        w.barrier()
    if mode == "atomic":
        w.atomic_add(out, row * columns + column, total, mask=inside)
    else:
        w.store(out, (part * rows + row) * columns + column, total, mask=inside)


def atomic_times(job: Job, seed: int) -> Array:
    """When each warp of `tile_product` makes its atomic, shaped (blocks, warps).

    It states the kernel's memory operations, which is far quicker than running it to note them. Tests compare the two.
    """
    a, b, _, tile, splits, *_ = job.args
    (rows, depth), columns = a.shape, b.shape[1]
    tiles, tiles_across, span = job.grid // splits, -(-columns // tile), -(-depth // splits)
    y, x = np.divmod(np.arange(job.block), tile)
    # For each height and width of a corner of the tile, whether each warp has a thread in it.
    threads = np.zeros((tile + 1, tile + 1, job.warps), dtype=bool)
    threads[y + 1, x + 1, np.arange(job.block) // job.device.warp_size] = True
    corner = np.logical_or.accumulate(np.logical_or.accumulate(threads, axis=0), axis=1)
    shared, barrier = clock.Event(clock.SHARED, None), clock.Event(clock.BARRIER, None)
    # The trips in which every slice has a whole tile are alike.
    alike = max(depth - (splits - 1) * span, 0) // tile

    ends = np.empty((job.grid, job.warps), dtype=np.int64)
    for some in pieces(job.grid, max(CHUNK // job.warps, 1)):
        part, place = np.divmod(np.arange(some.start, some.stop), tiles)
        height = np.minimum(rows - place // tiles_across * tile, tile)
        width = np.minimum(columns - place % tiles_across * tile, tile)
        clocks = clock.Clocks(job.device.scheduler, clock.latency_stream(seed), some.start, len(part), job.warps)
        for offset in [0] * bool(alike) + list(range(alike * tile, span, tile)):
            filled = np.minimum(np.maximum(np.minimum(depth - part * span, span) - offset, 0), tile)
            from_a, from_b = (clock.Event(clock.GLOBAL, corner[at]) for at in ((height, filled), (filled, width)))
            trip = [from_a, shared, from_b, shared, barrier, *[shared] * (2 * min(tile, span - offset)), barrier]
            clocks.repeat(trip, 1 if offset else max(alike, 1))
        clocks.run([clock.Event(clock.GLOBAL, corner[height, width])])
        ends[some] = clocks.now
    return ends + job.dispatch(seed, ends)[0][:, None]


def add_planes(w: Warp, workspace: Buffer, out: Buffer) -> None:
    """Deterministic split-K's second launch: each output takes its partial sums in order."""
    total = own_element(w, out)
    inside = w.global_id < len(out)
    for first in range(0, len(workspace), len(out)):
        total = total + w.load(workspace, w.global_id + first, mask=inside)
    w.store(out, w.global_id, total, mask=inside)


def _folds(adder: Adder, context: Context) -> bool:
    """Whether the values can be found without running the kernel."""
    return isinstance(adder, Calculator) and not adder.arithmetic.stochastic and not context.stepped


def _thread_sums(a: Buffer, b: Buffer, splits: int, fused: bool, start: Array, adder: Adder, context: Context) -> Array:
    """What the threads of `tile_product` add onto `start`: (splits, matrices, outputs)."""
    depth = a.shape[1]
    span = -(-depth // splits)

    def sliced(factor: Array) -> Array:
        if span * splits > depth:  # Masked loads fill the last slices with zeros.
            factor = np.concatenate([factor, adder.zeros((span * splits - depth, *factor.shape[1:]))])
        return factor.reshape(splits, span, *factor.shape[1:]).swapaxes(0, 1)

    # Every output's products, with K first: (K, matrices, M, N).
    rows = np.moveaxis(a.data.reshape(-1, *a.shape), -1, 0)[..., :, None]
    columns = np.moveaxis(b.data.reshape(-1, *b.shape), -2, 0)[..., None, :]
    terms = Products(sliced(rows), sliced(columns), fused)
    total = start
    for piece in pieces(span, max(PRODUCTS_PER_STEP // math.prod(terms.shape[1:]), LEAST_STEP)):
        total = adder.fold(terms[piece], total)
        if context.progress is not None:
            context.progress(piece.stop / span)
    return total.reshape(splits, len(a.data), -1)


@dataclass(frozen=True)
class Tiled(ProductOrder, TreeOrder):
    """A shared-memory kernel: one thread an output, adding along K."""

    name, divisible = "tiled", False
    tile: int = option(16, range(1, 33))

    def depth(self, n: int) -> int | None:
        return n

    def _product(self, a: Buffer, b: Buffer, out: Buffer, fused: bool, adder: Adder, context: Context) -> Array:
        if not isinstance(cells := self._launch(a, b, out, 1, fused, "continues", adder, context), Job):
            return cells
        start = out.data.reshape(-1, a.shape[0], b.shape[1])
        return _thread_sums(a, b, 1, fused, start, adder, context)[0, ...]

    def _geometry(self, a: Buffer, b: Buffer, splits: int) -> dict[str, int]:
        tiles = -(-a.shape[0] // self.tile) * -(-b.shape[1] // self.tile)
        return {"grid": tiles * splits, "block": self.tile**2}

    def _launch(
        self, a: Buffer, b: Buffer, out: Buffer, splits: int, fused: bool, mode: str, adder: Adder, context: Context
    ) -> Array | Job:
        """The cells of `out` after `tile_product`, or else its job: the launch is deferred, and the caller folds."""
        arguments, geometry = (a, b, out, self.tile, splits, fused, mode), self._geometry(a, b, splits)
        if _folds(adder, context):
            job = empty_job(tile_product, arguments, adder, context.task.device, **geometry)
            context.defer_launch(job)
            return job
        options = {**geometry, "batch": out.data.shape[:-1], "progress": context.progress}
        return context.launch(tile_product, *arguments, adder=adder, **options)[-1]

    def add_up(self, terms: Terms, adder: Adder, context: Context, start: Array | None) -> Array:
        """Dot products, each as a matrix of one row times a matrix of one column."""
        a, b = (np.moveaxis(x, 0, -1) for x in factors_of(terms))
        c = None if start is None else start[..., None, None]
        return self.multiply(a[..., None, :], b[..., :, None], is_fused(terms), adder, context, c)[..., 0, 0]

    def multiply(self, a: Array, b: Array, fused: bool, adder: Adder, context: Context, start: Array | None) -> Array:
        """a @ b + start, where `a` is (..., M, K) and `b` is (..., K, N). Their leading axes broadcast."""
        rows, depth = a.shape[-2:]
        columns = b.shape[-1]
        batch = np.broadcast_shapes(a.shape[:-2], b.shape[:-2])
        shape = (*batch, rows, columns)
        out = adder.zeros(shape)
        if start is not None:
            out[...] = start
        if not depth:
            return out
        fmt = adder.arithmetic.format
        a, b, out = (_flat_matrices(x, batch) for x in (a, b, out))
        totals = np.array(out)
        for piece in pieces(len(totals), MATRICES_PER_PASS):
            left = Buffer("a", a[piece], fmt, (rows, depth))
            right = Buffer("b", b[piece], fmt, (depth, columns))
            result = Buffer("out", out[piece].copy(), fmt)
            totals[piece] = self._product(left, right, result, fused, adder, context)
        return totals.reshape(shape)


def _flat_matrices(matrices: Array, batch: tuple[int, ...]) -> Array:
    """One row for each matrix of the batch, holding its elements in row-major order."""
    return np.broadcast_to(matrices, batch + matrices.shape[-2:]).reshape(math.prod(batch), -1)


@dataclass(frozen=True)
class SplitK(Tiled):
    """K is cut into slices, whose sums meet by atomics, or in order if deterministic."""

    name, flushes = "split-k", True
    splits: int = option(4, range(1, 4097))
    deterministic: bool = option(False)

    @property
    def seeded(self) -> bool:
        return not self.deterministic

    def depth(self, n: int) -> int | None:
        return -(-n // self.splits) + self.splits

    def _product(self, a: Buffer, b: Buffer, out: Buffer, fused: bool, adder: Adder, context: Context) -> Array:
        product = self._in_order if self.deterministic else self._by_atomics
        return product(a, b, out, fused, adder, context)

    def _in_order(self, a: Buffer, b: Buffer, out: Buffer, fused: bool, adder: Adder, context: Context) -> Array:
        batch = out.data.shape[:-1]
        empty = Buffer("workspace", adder.zeros((*batch, self.splits * out.size)), out.format)
        geometry = {"grid": -(-out.size // ADD_PLANES_THREADS), "block": ADD_PLANES_THREADS}
        partial_sums = self._launch(a, b, empty, self.splits, fused, "workspace", adder, context)
        if isinstance(partial_sums, Job):
            context.defer_launch(empty_job(add_planes, (empty, out), adder, context.task.device, **geometry))
            return adder.fold(_thread_sums(a, b, self.splits, fused, adder.zeros(()), adder, context), out.data)
        planes = Buffer("workspace", partial_sums, out.format)
        return context.launch(add_planes, planes, out, adder=adder, batch=batch, **geometry)[-1]

    def _by_atomics(self, a: Buffer, b: Buffer, out: Buffer, fused: bool, adder: Adder, context: Context) -> Array:
        launched = self._launch(a, b, out, self.splits, fused, "atomic", adder, context)
        if not isinstance(launched, Job):
            return launched
        sums = _thread_sums(a, b, self.splits, fused, adder.zeros(()), adder, context)
        turns = self._turns(a.shape[0], b.shape[1], launched, context.seed)
        atomics = adder.within(out.atomic_arithmetic(adder.arithmetic))
        return atomics.fold(np.take_along_axis(sums, turns[:, None], axis=0), out.data)

    def _turns(self, rows: int, columns: int, job: Job, seed: int) -> Array:
        """For each output, its slices in the order that their atomics reach it: (splits, outputs)."""
        tile = self.tile
        row, column = np.arange(rows)[:, None], np.arange(columns)
        block = row // tile * -(-columns // tile) + column // tile
        thread = row % tile * tile + column % tile
        warp = block * job.warps + thread // job.device.warp_size
        # At one time the lower warp goes first, and that is the earlier slice's.
        by_warp = np.argsort(atomic_times(job, seed).reshape(self.splits, -1), axis=0, kind="stable")
        return by_warp.take(warp.ravel(), axis=1)
