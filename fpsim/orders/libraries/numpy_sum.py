"""`numpy.sum`, bit for bit.

The total starts at +0 and takes the pairwise sum of each chunk in turn. What a chunk is depends on the
version and on the array's layout in memory, and along an outer axis there are no chunks, only a loop.
"""

from __future__ import annotations

import math
from collections.abc import Mapping
from dataclasses import dataclass
from itertools import takewhile
from typing import Any

import numpy as np

from fpsim.array.adders.base import Adder, Terms, in_rows
from fpsim.array.containers import CHUNK, Array, pieces
from fpsim.array.intake.sources import Layout
from fpsim.errors import UnsupportedError, no_model
from fpsim.ieee.arithmetic import Arithmetic
from fpsim.ieee.formats import BINARY16, BINARY32, BINARY64, Format
from fpsim.orders.addition_patterns import adjacent_tree
from fpsim.orders.base import Context, Order, Task, option
from fpsim.orders.cpu import Sequential
from fpsim.orders.libraries.base import LibraryOrder, merged_loops, parse_version
from fpsim.orders.scatters import ScatterOrder

BUFFER = 8192
LEAF = 128
UNROLL = 8
DTYPES = (BINARY16, BINARY32, BINARY64)
PRODUCTS = ("dot", "matmul", "linear", "conv2d", "attention")
# The releases whose order is known, and the one that changed how a sum is cut into chunks.
OLDEST, NEWEST, NEW_CHUNKS = (1, 26), (2, 5), (2, 3)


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
        half_starts = np.concatenate([starts[split], starts[split] + half])
        half_sizes = np.concatenate([half, sizes[split] - half])
        halves = pairwise_sums(adder, terms, half_starts, half_sizes)
        out[split] = adder.add(halves[: len(half)], halves[len(half) :])
    for size in np.unique(sizes[~split]).tolist():
        runs = np.flatnonzero(sizes == size)
        for piece in pieces(len(runs), max(16 * CHUNK // (size * int(np.prod(batch))), 1)):
            out[runs[piece]] = _leaf_sum(adder, terms[np.arange(size)[:, None] + starts[runs[piece]]])
    return out


def _inner_run(layout: Layout, axis: int | tuple[int, ...]) -> int:
    """How many terms NumPy's innermost loop adds at a time: 1 if that loop runs over the outputs."""
    summed = axis if isinstance(axis, tuple) else (axis,)
    fastest_first = [each for each in reversed(layout.memory_axes) if layout.shape[each] > 1]
    return math.prod(layout.shape[each] for each in takewhile(lambda each: each in summed, fastest_first))


def _chunk_and_span(loops: list[int], copied: bool) -> tuple[int, int]:
    """From NumPy 2.3: the length of a chunk, and of the span of terms after which chunks start afresh.

    A chunk is as many whole passes of the inner loops as the buffer holds, and it ends with the loop around them.
    An innermost loop that is too long for the buffer is cut only if its items must be `copied` there.
    """
    if loops[0] > BUFFER and not copied:
        return loops[0], loops[0]
    inner = 1
    for size in loops:
        if inner * size > BUFFER:
            return BUFFER // inner * inner, inner * size
        inner *= size
    return inner, inner


def _is_native(task: Task) -> bool:
    """Whether the task's arithmetic is that of a NumPy dtype."""
    return task.arithmetic.format in DTYPES and task.arithmetic == Arithmetic(task.arithmetic.format)


def _gives_scalar(task: Task) -> bool:
    return task.axis is None or task.layout is None or len(task.layout.shape) == 1


@dataclass(frozen=True)
class NumPySum(LibraryOrder, ScatterOrder):
    """numpy.sum: pairwise over blocks of 128, but a plain loop along an outer axis."""

    name, from_zero, follows_memory = "numpy", True, True
    scans_in_turn = True
    version: str = option("2.3")

    def __post_init__(self) -> None:
        parse_version(self.name, self.version)

    def check(self, task: Task) -> None:
        layout = task.layout
        if layout is not None and isinstance(task.axis, tuple):
            in_c_order = layout.contiguous and list(layout.memory_axes) == sorted(layout.memory_axes)
            if not in_c_order:
                raise UnsupportedError("order numpy has a model of several axes only for a C-contiguous array")

    def check_operation(self, name: str, fmt: Format, options: Mapping[str, Any]) -> None:
        """An operation that NumPy lacks, such as softmax, is taken to be written with `numpy.sum`."""
        if name in PRODUCTS and options.get("fma", True):
            reason = "NumPy leaves products to BLAS, whose order fpsim reveal finds; (a * b).sum() is fma=False"
            raise no_model(self.name, name, reason)
        if name == "einsum":
            raise no_model(self.name, name, "NumPy has other loops for it than numpy.sum")
        if name == "norm" and options["axis"] is None:
            raise no_model(self.name, "the norm of a whole array", "NumPy leaves it to BLAS unless an axis is given")
        if name in ("var", "std") and fmt == BINARY16:
            raise no_model(self.name, f"{name} in binary16", "NumPy's mean there is x.sum() / n, so write it out")

    def for_scatter(self) -> Order:
        """`numpy.add.at` is a plain loop."""
        return Sequential(text=str(self))

    def evidence(self, task: Task) -> str:
        layout = task.layout
        known = OLDEST <= parse_version(self.name, self.version) <= NEWEST
        if layout is None or not known or not _is_native(task) or task.storage not in DTYPES:
            return "model"
        if isinstance(task.axis, tuple):
            return "model"
        if task.converted and not (layout.contiguous and layout.native):
            return "model"  # The converted copy would have another layout.
        if task.averages and task.arithmetic.format == BINARY16 != task.storage:
            return "model"  # Asked for a half-precision mean of wider values, NumPy does not widen the sum.
        if task.averages and task.n > 2**BINARY32.precision and not _gives_scalar(task):
            return "model"  # Releases differ in whether they round so large a count.
        return "hardware"

    def working_arithmetic(self, task: Task) -> Arithmetic:
        widened = task.averages and task.arithmetic.format == BINARY16
        return task.arithmetic.replace(format=BINARY32) if widened else task.arithmetic

    def dividing_arithmetic(self, task: Task) -> Arithmetic:
        # A scalar over NumPy's 64-bit count is a float64, so a half-precision mean skips binary32's rounding.
        widened = _is_native(task) and _gives_scalar(task)
        return Arithmetic(BINARY64) if widened else self.working_arithmetic(task)

    def _chunk_starts(self, task: Task, n: int) -> Array:
        layout = task.layout
        if parse_version(self.name, self.version) < NEW_CHUNKS:
            return np.arange(0, n, BUFFER)
        loops = [n]
        if layout is not None and task.axis is None:
            loops = [loop.size for loop in merged_loops(layout, reversed(layout.memory_axes))] or loops
        copied = layout is not None and (not layout.native or task.storage != self.working_arithmetic(task).format)
        chunk, span = _chunk_and_span(loops, copied)
        return (np.arange(0, n, span)[:, None] + np.arange(0, span, chunk)).ravel()

    def add_up(self, terms: Terms, adder: Adder, context: Context, start: Array | None) -> Array:
        task = context.task
        total = adder.zeros(terms.shape[1:])
        run = len(terms)
        if task.layout is not None and task.axis is not None:
            run = _inner_run(task.layout, task.axis)
            if run == 1:
                return adder.fold(terms, total)
        starts = (np.arange(0, len(terms), run)[:, None] + self._chunk_starts(task, run)).ravel()
        sizes = np.diff(starts, append=len(terms))
        if adder.arithmetic.format != BINARY16:
            return adder.fold(pairwise_sums(adder, terms, starts, sizes), total)
        # Half precision runs in binary32, and is rounded back once a chunk.
        wide = adder.within(adder.arithmetic.replace(format=BINARY32))
        chunks = pairwise_sums(wide, terms, starts, sizes)
        for i in range(len(chunks)):
            total = adder.convert(wide.add(total, chunks[i, ...]), wide.arithmetic)
        return total
