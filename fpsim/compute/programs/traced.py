"""The array that records a program's steps, so that mpmath can compute a few outputs without computing the rest.

The program runs once in float64, and every element that it makes gets a number. To replay an output, walk back through
the steps to the elements that it depends on, and compute only those in mpmath. reference.py confirms answers this way.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Self

import numpy as np

from fpsim.array.containers import Array
from fpsim.compute.programs.axes import Shape, merged
from fpsim.compute.programs.base import ProgramArray
from fpsim.compute.programs.double import on_host
from fpsim.compute.programs.precise import PreciseArray

Index = tuple[Array, ...]
# In place of the number of an element that was not computed.
UNTRACED = -1


@dataclass(frozen=True)
class Step:
    """One primitive. Its outputs, of `shape`, are numbered from `first`.

    Indexed as the outputs are, each of `operands` gives the numbers of the elements that one output needs.
    `compute` takes the index of some outputs, the precision, and those elements.
    """

    first: int
    shape: Shape
    operands: list[Array]
    compute: Callable[..., PreciseArray]

    def index(self, numbers: Array) -> Index:
        return np.unravel_index(numbers - self.first, self.shape)


@dataclass
class Trace:
    """The steps of one run of a program."""

    steps: list[Step] = field(default_factory=list)
    count: int = 0

    def record(self, values: Array, operands: list[Array], compute: Callable[..., PreciseArray]) -> TracedArray:
        """The array that a step made. Operands get a leading axis, so that a single number can be indexed too."""
        values = np.asarray(values, dtype=np.float64)
        numbers = np.arange(self.count, self.count + values.size).reshape(values.shape)
        self.steps.append(Step(self.count, (1, *values.shape), [x[None] for x in operands], compute))
        self.count += values.size
        return TracedArray(values, numbers, self)

    def array(self, values: Array) -> TracedArray:
        """An input or a constant."""
        kept = np.array(values, dtype=np.float64)
        return self.record(kept.copy(), [], lambda at, bits: PreciseArray.of(kept[None][at], bits))

    def _plan(self, wanted: Array, budget: int) -> list[tuple[Step, Array]] | None:
        """The outputs of each step that the wanted elements need, or None if they take more terms than the budget."""
        plan = []
        pending = np.unique(wanted)
        for step in reversed(self.steps):
            pending, own = np.split(pending, [np.searchsorted(pending, step.first)])
            if not len(own):
                continue
            terms = max((math.prod(x.shape[len(step.shape) :]) for x in step.operands), default=0)
            budget -= len(own) * terms
            if budget < 0:
                return None
            pending = np.unique(np.concatenate([pending, *(x[step.index(own)].ravel() for x in step.operands)]))
            plan.append((step, own))
        return plan[::-1]

    def replay(self, wanted: Array, bits: int, budget: int) -> PreciseArray | None:
        """The elements with these numbers, computed in mpmath, unless that takes more terms than the budget."""
        plan = self._plan(wanted, budget)
        if plan is None:
            return None
        numbers = np.concatenate([own for _, own in plan])
        known = PreciseArray(np.empty(len(numbers)), np.empty(len(numbers), dtype=object), bits)
        for step, own in plan:
            at = step.index(own)
            operands = (known[np.searchsorted(numbers, x[at])] for x in step.operands)
            known[np.searchsorted(numbers, own)] = step.compute(at, bits, *operands)
        return known[np.searchsorted(numbers, wanted)]


class TracedArray(ProgramArray):
    """The parts are float64 values, which decide the program's comparisons, and each element's number."""

    def __init__(self, values: Array, numbers: Array, trace: Trace) -> None:
        self.parts = (values, numbers)
        self.trace = trace

    def _step(self, values: Array, operands: list[Array], compute: Callable[..., PreciseArray]) -> Self:
        return self.with_parts(*self.trace.record(values, operands, compute).parts)

    def _numbers(self) -> Array:
        """The elements' numbers as they are now, since the program may yet write to this array."""
        return self.parts[1].copy()

    def with_parts(self, *parts: Array) -> Self:
        return type(self)(parts[0], parts[1], self.trace)

    def constant(self, values: Array) -> Self:
        return self.with_parts(*self.trace.array(values).parts)

    def apply(self, name: str, *operands: Self) -> Self:
        values = on_host(name, *(operand.parts[0] for operand in operands))
        needs = [np.broadcast_to(operand._numbers(), values.shape) for operand in operands]
        return self._step(values, needs, lambda at, bits, *given: given[0].apply(name, *given))

    def negated(self) -> Self:
        return self._step(-self.parts[0], [self._numbers()], lambda at, bits, x: x.negated())

    def in_blocks(self, block: Callable[[slice], Self], blocks: Sequence[slice], axis: int) -> Self:
        """A trace keeps every step, so only the last block is traced. The others' elements are UNTRACED."""
        last = block(blocks[-1])
        before = [(0, 0)] * last.ndim
        before[axis] = (blocks[-1].start, 0)
        return self.with_parts(np.pad(last.parts[0], before), np.pad(last.parts[1], before, constant_values=UNTRACED))

    def sum_over(self, axes: Shape) -> Self:
        return self._step(self.parts[0].sum(axes), [merged(self._numbers(), axes)], lambda at, bits, rows: rows.sum(-1))

    def cumsum_along(self, axis: int) -> Self:
        length = self.shape[axis]
        whole_rows = np.expand_dims(np.moveaxis(self._numbers(), axis, -1), axis)

        def prefix_sums(at: Index, bits: int, rows: PreciseArray) -> PreciseArray:
            return rows.chosen(np.arange(length) <= at[1 + axis][:, None], rows, 0).sum(-1)

        return self._step(self.parts[0].cumsum(axis), [np.broadcast_to(whole_rows, (*self.shape, length))], prefix_sums)

    def product(self, b: Self, c: Self | None) -> Self:
        needs = np.broadcast_arrays(self._numbers()[..., :, None, :], b.mT._numbers()[..., None, :, :])
        total = self._step(self.parts[0] @ b.parts[0], list(needs), lambda at, bits, rows, columns: rows.dots(columns))
        return total if c is None else self.apply("add", total, c)
