"""The worst-case, running and probabilistic bounds on the error of a sum or a product.

For a `TreeOrder` they come from running the order again with an adder that counts roundings, or one that bounds each.
A `ValueOrder` states its own. Roundings before and after the additions, such as a mean's division, are then added.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import replace
from functools import cached_property
from itertools import pairwise
from typing import NamedTuple

import numpy as np

from fpsim.array.adders.base import Terms
from fpsim.array.adders.calculator import Calculator
from fpsim.array.adders.depth_and_bound import DepthAdder, RunningBoundAdder
from fpsim.array.containers import Array
from fpsim.compute.bounds import Bound, Bounds, unwrapped
from fpsim.compute.operations.base import Operation
from fpsim.compute.operations.summation import Summation
from fpsim.ieee.arithmetic import Arithmetic
from fpsim.ieee.formats import Format
from fpsim.orders.base import Context, TreeOrder, ValueOrder
from fpsim.orders.bound_formulas import growth, underflow_allowance

# The running bound reruns the sum with a second number beside every value, which this keeps affordable.
RUNNING_TERMS = 2**24
# The bounds are themselves computed in float64, so they are nudged up past its errors.
_MARGIN = 1 + 2.0**-44
# A mean that multiplies rounds up to three times to make its factor, and once to apply it.
_FACTOR_ROUNDINGS = 4


class _Operands(NamedTuple):
    """What the order read, the sum of its magnitudes, and how far reading moved the exact sum."""

    terms: Terms
    start: Array | None
    magnitude: Array
    moved: Array | float


def bounds_for(operation: Operation, seed: int, value: Array, error: Callable[[], Array]) -> Bounds:
    """The bounds on the `value` that `seed` gave. Each is worked out on first use."""
    if not isinstance(operation, Summation):
        return Bounds(operation.shape)
    order = operation.settings.order
    if isinstance(order, TreeOrder):
        return _TreeBounds(operation, order, seed, value, error)
    return _StatedBounds(operation, seed, value)


class _SumBounds(Bounds):
    """Carries a bound on the additions through the roundings before and after them."""

    def __init__(self, operation: Summation, seed: int, value: Array) -> None:
        super().__init__(operation.shape)
        self._operation = operation
        self._seed = seed
        self._size = np.abs(value, dtype=np.float64).reshape(operation.batch)

    @cached_property
    def _operands(self) -> _Operands:
        operation = self._operation
        if not operation.converts:
            return _Operands(operation.terms, operation.start, operation.magnitude, 0.0)
        terms, start = operation.operands(self._seed)
        magnitude = operation.exact_total(terms, start, absolute=True).floats()
        stored = operation.exact_total(operation.terms, operation.start)
        return _Operands(terms, start, magnitude, np.abs(operation.exact_total(terms, start).gaps(stored)))

    def _hidden_overflow(self, on_sum: Array) -> Array:
        """Where a partial sum may have left the format's range without making the result infinite."""
        arithmetic = self._operation.working
        may_reach_top = ~(self._operands.magnitude + on_sum < float(arithmetic.format.max_finite))
        hides = not arithmetic.mode.shows_overflow or arithmetic.saturate or arithmetic.format.specials == "none"
        return np.asarray(may_reach_top & hides)

    def _overflowed(self, on_sum: Array) -> Array:
        settings = self._operation.settings
        suspect = self._hidden_overflow(on_sum)
        for fmt in (settings.arithmetic.format, settings.result_format):
            suspect = suspect | ~(self._size < float(fmt.max_finite))
        return np.asarray(suspect | ~np.isfinite(self._operands.magnitude))

    def _later_roundings(self) -> list[Format]:
        """The formats that the sum is rounded into on its way to the result."""
        operation, settings = self._operation, self._operation.settings
        formats = [operation.working.format, settings.arithmetic.format, settings.result_format]
        narrowings = [fmt for before, fmt in pairwise(formats) if not fmt.holds(before)]
        if not operation.task.averages:
            return narrowings
        divides = operation.mean_factor is None
        return [formats[0]] * (1 if divides else _FACTOR_ROUNDINGS) + narrowings

    def _on_result(self, on_sum: Array, assumes: str) -> Bound:
        operation = self._operation
        with np.errstate(all="ignore"):
            bound = (on_sum + self._operands.moved) / operation.task.divisor
            size = self._size
            for fmt in reversed(self._later_roundings()):
                step = operation.settings.arithmetic.replace(format=fmt)
                lost = step.unit_roundoff * size + underflow_allowance([step], True)
                bound = bound + lost
                size = size + lost
            invalid = self._overflowed(on_sum) | np.isnan(bound)
            bound = np.where(invalid, np.inf, bound * _MARGIN)
        fails = None
        if invalid.any():
            fails = "a value is infinite or NaN, or reached the top of its format's range"
        elif np.isinf(bound).any():
            fails = "there are too many roundings for this precision"
        return Bound(unwrapped(bound.reshape(self._shape)), assumes, fails)


class _StatedBounds(_SumBounds):
    @cached_property
    def worst_case(self) -> Bound:
        """The order's own bound."""
        order = self._operation.settings.order
        assert isinstance(order, ValueOrder)
        terms, start, magnitude, _ = self._operands
        with np.errstate(all="ignore"):
            on_sum = order.own_bound(self._operation.task, terms, start, magnitude)
        return self._on_result(on_sum, "no overflow")

    @cached_property
    def running(self) -> Bound:
        return replace(self.worst_case, assumes="no overflow; this order has only its worst-case bound")


class _TreeBounds(_SumBounds):
    def __init__(
        self, operation: Summation, order: TreeOrder, seed: int, value: Array, error: Callable[[], Array]
    ) -> None:
        super().__init__(operation, seed, value)
        self._order = order
        self._error = error

    def _longest_path(self, weight: Callable[[Arithmetic], float]) -> tuple[float, set[Arithmetic]]:
        """The largest total `weight` of the roundings that a term goes through, and every arithmetic met."""
        operation = self._operation
        adder = DepthAdder(operation.working, weight)
        if self._order.flushes:
            adder.seen.add(operation.working.replace(flush_subnormals=True))
        start = None if operation.start is None else np.zeros(())
        longest = 0.0
        for n in operation.lengths:
            additions = self._order.depth(n)
            if additions is None:
                terms = operation.terms_like(np.broadcast_to(0.0, (n,)))
                context = Context(replace(operation.task, n=n), self._seed)
                path = float(self._order.run(terms, adder, context, start))
            else:
                roundings = additions + operation.task.multiplies + (start is not None)
                path = roundings * weight(operation.working)
            longest = max(longest, path)
        return longest, adder.seen

    @cached_property
    def _depth_and_arithmetics(self) -> tuple[float, set[Arithmetic]]:
        return self._longest_path(lambda arithmetic: 1.0)

    @property
    def depth(self) -> int | None:
        return int(self._depth_and_arithmetics[0])

    def _roundoff(self, power: int) -> float:
        """The largest sum of u**power along a term's path."""
        depth, arithmetics = self._depth_and_arithmetics
        if len({arithmetic.unit_roundoff for arithmetic in arithmetics}) == 1:
            return depth * self._operation.working.unit_roundoff**power
        return self._longest_path(lambda arithmetic: arithmetic.unit_roundoff**power)[0]

    def _scaled(self, factor: float) -> Array:
        """factor x the sum of magnitudes, and what underflow can add."""
        task = self._operation.task
        arithmetics = self._depth_and_arithmetics[1]
        rounds_small = task.multiplies or self._order.reads_wider_terms or len(arithmetics) > 1
        lost = 3 * (task.n + 1) * underflow_allowance(arithmetics, rounds_small)
        magnitude = self._operands.magnitude
        with np.errstate(all="ignore"):
            underflow = lost * (1 + factor) if lost else 0.0
            # Products too small for float64 have no magnitude there, but may round away from zero.
            return np.where((magnitude == 0) & (self._size == 0), 0.0, factor * magnitude + underflow)

    @cached_property
    def _running_totals(self) -> Array:
        """For each sum, the most that the roundings of this very run can have lost."""
        calculator = Calculator(self._operation.working, self._seed)
        adder = RunningBoundAdder(calculator)

        def items(values: Array, which: int) -> Array:
            return adder.with_bound(calculator.leaves(values, which))

        return self._operation.add_up(adder, items, self._seed)[0]["total"]

    def _hidden_overflow(self, on_sum: Array) -> Array:
        suspect = super()._hidden_overflow(on_sum)
        return np.isinf(self._running_totals) if suspect.any() else suspect

    @cached_property
    def worst_case(self) -> Bound:
        """Guaranteed for any data: ((1 + u)**depth - 1) x the sum of |terms|."""
        return self._on_result(self._scaled(growth(self._roundoff(1))), "no overflow")

    @cached_property
    def running(self) -> Bound:
        """Guaranteed for this run: u x the sum of the |partial sums| that it really formed."""
        n = self._operation.task.n
        if n * math.prod(self._operation.batch) > RUNNING_TERMS:
            return replace(self.worst_case, assumes=f"no overflow; past {RUNNING_TERMS:,} terms this is the worst case")
        return self._on_result(self._running_totals * (1 + n * 2.0**-52), "no overflow")

    def _likely(self, confidence: float) -> Bound:
        """Higham and Mary's bound, which grows with the square root of the depth."""
        working, n = self._operation.working, self._operation.task.n
        u = working.unit_roundoff
        squares = self._roundoff(2)
        spread = math.sqrt(2 * math.log(2 * (n + 1) / (1 - confidence))) / (1 - u)
        likely = spread * math.sqrt(squares) + squares / (1 - u)
        factor = growth(min(likely, self._roundoff(1)))
        assumes = f"rounding errors are independent with mean zero; it then holds with probability {confidence}"
        bound = replace(self._on_result(self._scaled(factor), assumes), confidence=confidence)
        if bound.fails is None and working.mode.directed:
            return replace(bound, fails=f"rounding {working.rounding} errs to one side")
        if bound.fails is None and np.any(np.abs(self._error()) > bound.value):
            return replace(bound, fails="the error exceeds it, so these rounding errors lean one way")
        return bound
