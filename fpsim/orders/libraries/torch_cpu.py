"""`torch.sum` and `torch.mean` on an x86 CPU, bit for bit.

Three loops are built on each other: a *cascade* of short chains, a *row* of four cascades side by side, and a row of
vectors. One long sum is cut into a chunk for each thread, so its bits depend on the thread count. In a batch of sums
each goes to one thread, and its loop depends on the strides and on its place among its neighbours.
"""

from __future__ import annotations

from dataclasses import dataclass
from functools import partial
from itertools import pairwise

import numpy as np

from fpsim.array.adders.base import Adder, Terms
from fpsim.array.containers import Array
from fpsim.errors import no_model
from fpsim.ieee.arithmetic import Arithmetic
from fpsim.ieee.formats import BINARY32, Format
from fpsim.orders.base import Context, Task, option
from fpsim.orders.libraries.aten.context import accumulating, check_dtypes, widened
from fpsim.orders.libraries.aten.iteration import Iteration, check_strides, reduced_axes
from fpsim.orders.libraries.base import LibraryOrder

# The sum has no AVX-512 build, and the plain build imitates AVX2's vectors. So this holds on every x86 CPU.
VECTOR_BYTES = 32
LEVELS = 4
SHORTEST_CHAIN = 16
# How many cascades run side by side, to keep the CPU's adders busy.
CASCADES = 4
# A thread is started for each this many elements.
GRAIN = 32_768
# Threads share adjacent columns out in whole multiples of this.
COLUMN_BYTES = 128

_refusal = partial(no_model, "torch-cpu")


def _lanes(fmt: Format) -> int:
    return VECTOR_BYTES * 8 // fmt.width


def _grouped(items: Array, size: int) -> tuple[Array, Array]:
    """The whole groups of `size` consecutive items, as (groups, size, ...), and the items left over."""
    groups = len(items) // size
    return items[: groups * size].reshape(groups, size, *items.shape[1:]), items[groups * size :]


def _chain(adder: Adder, items: Array) -> Array:
    return adder.fold(items, adder.zeros(items.shape[1:]))


def cascade_sum(adder: Adder, items: Array) -> Array:
    """Each level adds a short chain, and hands its total to the next level. What the levels hold is joined last."""
    length = max(SHORTEST_CHAIN, 1 << (len(items) - 1).bit_length() // LEVELS)
    held: list[Array] = []
    while len(held) < LEVELS - 1 and len(items) >= length:
        chains, unfinished = _grouped(items, length)
        held.append(_chain(adder, unfinished))
        items = _chain(adder, chains.swapaxes(0, 1))
    held.append(_chain(adder, items))
    return adder.fold(np.stack(held))


def row_sum(adder: Adder, items: Array) -> Array:
    """Item i goes to cascade i mod 4. The first cascade then takes the leftover items, and the other cascades."""
    groups, leftover = _grouped(items, CASCADES)
    totals = cascade_sum(adder, groups)
    return adder.fold(np.concatenate([totals[:1], leftover, totals[1:]]))


def contiguous_sum(adder: Adder, items: Array, dtype: Format) -> Array:
    """A row of vectors. One chain then adds the leftover items, and the lanes."""
    vectors, leftover = _grouped(items, _lanes(dtype))
    if not len(vectors):
        return row_sum(adder, items)
    if dtype != widened(dtype):
        # A vector of a half type widens into two, which are added as they are loaded.
        vectors = adder.add(*np.split(vectors, 2, axis=1))
    return _chain(adder, np.concatenate([leftover, row_sum(adder, vectors)]))


@dataclass(frozen=True)
class TorchCpu(LibraryOrder):
    """PyTorch on an x86 CPU: cascades of vectors, in a chunk for each thread."""

    name = "torch-cpu"
    from_zero, follows_memory = True, True
    divisible = False

    threads: int = option(1, range(1, 1025))

    def _iteration(self, task: Task) -> Iteration:
        if task.layout is None:
            raise _refusal(task.op, "it covers sum and mean")
        return Iteration(task.layout, reduced_axes(task.axis, len(task.layout.shape)), offset=None)

    def check(self, task: Task) -> None:
        iteration = self._iteration(task)
        layout = iteration.layout
        check_dtypes(self.name, task.storage, task.arithmetic.format)
        if not task.arithmetic.format.holds(task.storage):
            raise _refusal(f"{task.arithmetic.format} arithmetic on {task.storage} inputs", "store them in it too")
        if 0 in layout.shape:
            return
        check_strides(self.name, layout)
        if len(iteration.reduced) > 1:
            raise _refusal("a sum over several axes that do not adjoin in memory", "move them together and copy")
        dtype = self.working_arithmetic(task).format
        if dtype != task.storage and not layout.contiguous:
            raise _refusal(f"a strided view that PyTorch would first convert to {dtype}", "copy it first")
        if task.averages and dtype == BINARY32 and int(np.float32(task.n)) != task.n:
            raise _refusal(f"the mean of {task.n:,} terms", "PyTorch rounds that count, so take the sum")

    def evidence(self, task: Task) -> str:
        native = task.arithmetic == Arithmetic(task.arithmetic.format)
        # A converted copy of a view would have another layout.
        same_layout = not task.converted or self._iteration(task).layout.contiguous
        return "hardware" if native and same_layout else "model"

    def working_arithmetic(self, task: Task) -> Arithmetic:
        # For a mean, a half type is first copied into binary32.
        return accumulating(task.arithmetic) if task.averages else task.arithmetic

    def add_up(self, terms: Terms, adder: Adder, context: Context, start: Array | None) -> Array:
        task = context.task
        iteration = self._iteration(task)
        if not iteration.outputs:
            return adder.zeros(terms.shape[1:])
        wide = adder.within(accumulating(adder.arithmetic))
        items = adder.round_products(terms).reshape(len(terms), -1)
        if task.axis is not None:
            items = iteration.as_read(items)
        if iteration.outputs == 1:
            sums = self._one_sum(adder, wide, items, task)
        elif len(terms.shape) == 1:
            # One sum stands for the batch when its depth is measured, so it takes the deepest loop.
            columns = np.unique(self.cascaded_columns(task), return_index=True)[1]
            sums = self._many_sums(wide, items.repeat(len(columns), axis=1), task, columns).max(keepdims=True)
        else:
            sums = self._many_sums(wide, items, task, task.positions(items.shape[1]))
        return adder.convert(sums.reshape(terms.shape[1:]), wide.arithmetic)

    def _along_a_row(self, wide: Adder, items: Array, task: Task) -> Array:
        if any(loop.stride != 1 for loop in self._iteration(task).reduced):
            return row_sum(wide, items)
        return contiguous_sum(wide, items, self.working_arithmetic(task).format)

    def _one_sum(self, adder: Adder, wide: Adder, items: Array, task: Task) -> Array:
        """Each thread leaves its chunk's sum in a tensor of the input's type, and that tensor is summed."""
        if self.threads == 1 or len(items) < GRAIN:
            return self._along_a_row(wide, items, task)
        busy = min(self.threads, -(-len(items) // GRAIN))
        chunks, short = _grouped(items, -(-len(items) // busy))
        sums = [self._along_a_row(wide, chunks.swapaxes(0, 1), task)]
        if len(short):
            sums.append(self._along_a_row(wide, short[:, None], task))
        stored = adder.convert(np.concatenate(sums), wide.arithmetic)
        idle = adder.zeros((self.threads - len(stored), *stored.shape[1:]))
        return contiguous_sum(wide, np.concatenate([stored, idle]), adder.arithmetic.format)

    def _many_sums(self, wide: Adder, items: Array, task: Task, positions: Array) -> Array:
        columns = self.cascaded_columns(task)
        cascaded = columns[positions % len(columns)]
        sums = wide.zeros(items.shape[1:])
        if cascaded.any():
            sums[cascaded] = cascade_sum(wide, items if cascaded.all() else items[:, cascaded])
        if not cascaded.all():
            sums[~cascaded] = self._along_a_row(wide, items[:, ~cascaded] if cascaded.any() else items, task)
        return sums

    def cascaded_columns(self, task: Task) -> Array:
        """Which sums of the innermost loop over a batch are one cascade each. The others are rows.

        Where sums are closer in memory than their terms, four sums, or four vectors of them, run side by side.
        """
        iteration = self._iteration(task)
        dtype = self.working_arithmetic(task).format
        columns, column_stride = iteration.kept[0]
        stride = iteration.reduced[0].stride if iteration.reduced else 1
        cascaded = np.zeros(columns, dtype=bool)
        if stride == 1 and iteration.terms >= _lanes(dtype):
            return cascaded
        for first, last in pairwise(self._column_cuts(iteration, dtype)):
            if column_stride == 1 and last - first >= _lanes(dtype):
                together = CASCADES * _lanes(widened(dtype))
            elif stride >= column_stride:
                together = CASCADES
            else:
                continue
            cascaded[first : last - (last - first) % together] = True
        return cascaded

    def _column_cuts(self, iteration: Iteration, dtype: Format) -> list[int]:
        """Where each thread's share of the innermost loop over a batch starts, and where the last one ends."""
        (columns, column_stride), *outer = iteration.kept
        # Threads divide the outermost loop that has work for them all, or else the longest.
        divides_outer = any(loop.size >= min(self.threads, columns) for loop in outer)
        if iteration.terms * iteration.outputs < GRAIN or divides_outer:
            return [0, columns]
        share = -(-columns // self.threads)
        multiple = COLUMN_BYTES * 8 // dtype.width if column_stride == 1 else 1
        return [*(first - first % multiple for first in range(0, columns, share)), columns]
