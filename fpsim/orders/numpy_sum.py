"""`numpy.sum`, bit for bit.

The total starts at +0 and takes the pairwise sum of each chunk in turn. What a chunk is depends on the
version and on the array's layout in memory, and along an outer axis there are no chunks, only a loop.
"""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from fpsim.array.adders import Adder, Terms, in_rows
from fpsim.array.containers import CHUNK, Array, pieces
from fpsim.array.sources import Layout
from fpsim.ieee.arithmetic import Arithmetic
from fpsim.ieee.formats import BINARY16, BINARY32, BINARY64
from fpsim.orders.base import Context, Order, Task, option, parse_version
from fpsim.orders.shapes import adjacent_tree

BUFFER = 8192
LEAF = 128
UNROLL = 8


def _leaf_sum(adder: Adder, terms: Terms) -> Array:
    whole = len(terms) // UNROLL * UNROLL
    if not whole:
        return adder.fold(terms)
    accumulators = adder.fold(in_rows(terms[:whole], whole // UNROLL, UNROLL))
    return adder.fold(terms[whole:], adjacent_tree(adder, accumulators))


def pairwise_sums(adder: Adder, terms: Terms, starts: Array, sizes: Array) -> Array:
    """NumPy's pairwise sum of each run of terms. All the runs go down one level of the recursion together."""
    split = sizes > LEAF
    batch = terms.shape[1:]
    out = adder.zeros((len(sizes), *batch))
    if split.any():
        half = sizes[split] // 2 // UNROLL * UNROLL
        both = (np.concatenate([starts[split], starts[split] + half]), np.concatenate([half, sizes[split] - half]))
        halves = pairwise_sums(adder, terms, *both)
        out[split] = adder.add(halves[: len(half)], halves[len(half) :])
    for size in np.unique(sizes[~split]).tolist():
        runs = np.flatnonzero(sizes == size)
        for piece in pieces(len(runs), max(16 * CHUNK // (size * int(np.prod(batch))), 1)):
            out[runs[piece]] = _leaf_sum(adder, terms[np.arange(size)[:, None] + starts[runs[piece]]])
    return out


def _loops(layout: Layout) -> list[int]:
    """The lengths of NumPy's nested loops over a whole array, innermost first, once it has merged axes."""
    loops: list[int] = []
    next_stride = 0
    for axis in reversed(layout.memory_axes):
        size, stride = layout.shape[axis], layout.strides[axis]
        if size > 1:
            if loops and stride == next_stride:
                loops[-1] *= size
            else:
                loops.append(size)
            next_stride = stride * size
    return loops


def _is_innermost(layout: Layout, axis: int) -> bool:
    moving = [a for a in range(len(layout.shape)) if layout.shape[a] > 1]
    if any(layout.strides[a] == 0 for a in moving):
        # A stride of zero says nothing about order, and NumPy then keeps C order.
        return axis == moving[-1]
    return [a for a in layout.memory_axes if a in moving][-1:] == [axis]


@dataclass(frozen=True)
class NumPySum(Order):
    """numpy.sum: pairwise over blocks of 128, but a plain loop along an outer axis."""

    name, family, from_zero, follows_memory = "numpy", "library", True, True
    version: str = option("2.3")

    def __post_init__(self) -> None:
        parse_version(self.name, self.version)

    def evidence(self, task: Task) -> str:
        fmt, version = task.arithmetic.format, parse_version(self.name, self.version)
        real = fmt in (BINARY16, BINARY32, BINARY64) and task.arithmetic == Arithmetic(fmt)
        if not real or task.layout is None or task.storage not in (BINARY16, BINARY32, BINARY64):
            return "model"
        irregular = task.axis is None and version >= (2, 3) and len(_loops(task.layout)) > 2
        return "hardware" if (1, 26) <= version <= (2, 4) and not irregular else "model"

    def working_arithmetic(self, task: Task) -> Arithmetic:
        widened = task.op == "mean" and task.arithmetic.format == BINARY16
        return task.arithmetic.replace(format=BINARY32) if widened else task.arithmetic

    def _chunk_starts(self, task: Task, n: int) -> Array:
        layout = task.layout
        if parse_version(self.name, self.version) < (2, 3):
            return np.arange(0, n, BUFFER)
        run = (_loops(layout) or [n])[0] if layout is not None and task.axis is None else n
        if run <= BUFFER:
            return np.arange(0, n, BUFFER // run * run)
        copied = layout is not None and (not layout.native or task.storage != self.working_arithmetic(task).format)
        return (np.arange(0, n, run)[:, None] + np.arange(0, run, BUFFER if copied else run)).ravel()

    def add_up(self, terms: Terms, adder: Adder, context: Context, start: Array | None) -> Array:
        task, total = context.task, adder.zeros(terms.shape[1:])
        if task.layout is not None and task.axis is not None and not _is_innermost(task.layout, task.axis):
            return adder.fold(terms, total)
        starts = self._chunk_starts(task, len(terms))
        sizes = np.diff(starts, append=len(terms))
        if adder.arithmetic.format != BINARY16:
            return adder.fold(pairwise_sums(adder, terms, starts, sizes), total)
        # Half precision runs in binary32, and is rounded back once a chunk.
        wide = adder.within(adder.arithmetic.replace(format=BINARY32))
        chunks = pairwise_sums(wide, terms, starts, sizes)
        for i in range(len(chunks)):
            total = adder.convert(wide.add(total, chunks[i, ...]), wide.arithmetic)
        return total
