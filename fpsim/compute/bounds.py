"""Three bounds on a computation's error, each with what it assumes."""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import pairwise
from typing import Any

import numpy as np

from fpsim.array.adders import Products, Terms
from fpsim.array.bounding_adders import DepthAdder, RunningBoundAdder
from fpsim.array.calculator import Calculator
from fpsim.array.containers import Array, read_only
from fpsim.compute.problem import Problem
from fpsim.ieee.arithmetic import Arithmetic
from fpsim.orders.base import Context
from fpsim.orders.growth import growth, underflow_allowance
from fpsim.strict_json import nested

CONFIDENCE = 0.99
# The running bound reruns the sum with a second number beside every value, which this keeps affordable.
RUNNING_TERMS = 2**24
# The bounds are themselves computed in float64, so they are nudged up past its errors.
_MARGIN = 1 + 2.0**-44


@dataclass(frozen=True)
class Bound:
    """A bound on |error|. `fails` is None while its assumptions hold, and otherwise says which does not."""

    value: Any
    assumes: str
    fails: str | None = None

    def to_dict(self) -> dict[str, Any]:
        return {"value": nested(self.value), "assumes": self.assumes, "fails": self.fails}


def unwrapped(values: Array) -> Any:
    """A Python scalar for a single result, and the array, read-only, otherwise."""
    return values.item() if values.ndim == 0 else read_only(values)


class Bounds:
    """The bounds on one result. Each is worked out on first use."""

    def __init__(self, problem: Problem, seed: int, value: Array, error: Callable[[], Array]) -> None:
        self._problem, self._seed, self._error = problem, seed, error
        self._value = np.abs(value, dtype=np.float64).reshape(problem.batch)

    @cached_property
    def _operands(self) -> tuple[Terms, Array | None, Array, Array | float]:
        """What the order read, the sum of its magnitudes, and how far reading moved the exact sum."""
        problem = self._problem
        if not problem.converts:
            return problem.terms, problem.start, problem.magnitude, 0.0
        terms, start = problem.operands(self._seed)
        read, stored = problem.exact_total(terms, start), problem.exact_total(problem.terms, problem.start)
        moved = np.abs(read.plus(-stored.numerators, stored.exponent, -stored.special).floats())
        return terms, start, problem.exact_total(terms, start, absolute=True).floats(), moved

    def _gauge(self, weight: Callable[[Arithmetic], float]) -> tuple[float, set[Arithmetic]]:
        problem, gauge = self._problem, DepthAdder(self._problem.working, weight)
        order, products = problem.settings.order, isinstance(problem.terms, Products)
        if order.flushes:
            gauge.seen.add(problem.working.replace(flush_subnormals=True))
        deepest = 0.0
        for n in problem.lengths:
            if (depth := order.depth(n)) is not None:
                deepest = max(deepest, (depth + products + (problem.start is not None)) * weight(problem.working))
                continue
            leaves = np.broadcast_to(0.0, (n,))
            terms = Products(leaves, leaves, problem.options["fma"]) if products else leaves
            start = None if problem.start is None else np.zeros(())
            deepest = max(
                deepest, float(order.run(terms, gauge, Context(replace(problem.task, n=n), self._seed), start))
            )
        return deepest, gauge.seen

    @cached_property
    def _measured(self) -> tuple[float, set[Arithmetic]]:
        return self._gauge(lambda arithmetic: 1.0)

    @property
    def depth(self) -> int | None:
        """The most roundings that any term goes through, or None for an order that is no tree."""
        return int(self._measured[0]) if self._problem.settings.order.traceable else None

    def _roundoff(self, power: int) -> float:
        """The largest sum of u**power along a term's path."""
        depth, seen = self._measured
        if len({arithmetic.unit_roundoff for arithmetic in seen}) == 1:
            return depth * self._problem.working.unit_roundoff**power
        return self._gauge(lambda arithmetic: arithmetic.unit_roundoff**power)[0]

    def _scaled(self, factor: float) -> Array:
        """factor x the sum of magnitudes, and what underflow can add."""
        problem, (_, seen) = self._problem, self._measured
        rounds_small = isinstance(problem.terms, Products) or problem.settings.order.name == "exact" or len(seen) > 1
        lost = 3 * (problem.task.n + 1) * underflow_allowance(seen, rounds_small)
        with np.errstate(all="ignore"):
            magnitude = self._operands[2]
            return np.where(magnitude == 0, 0.0, factor * magnitude + (lost * (1 + factor) if lost else 0.0))

    @cached_property
    def _gauged(self) -> Array:
        calculator = Calculator(self._problem.working, self._seed)
        gauge = RunningBoundAdder(calculator)
        return self._problem.add_up(gauge, lambda x, part: gauge.with_bound(calculator.leaves(x, part)), self._seed)[0]

    def _overflowed(self, bound: Array) -> Array:
        """Where a partial sum may have left the format's range."""
        problem, arithmetic = self._problem, self._problem.working
        top = float(arithmetic.format.max_finite)
        shows = arithmetic.mode.shows_overflow and not arithmetic.saturate
        suspect = ~(self._operands[2] + bound < top) & (not shows or arithmetic.format.specials == "none")
        if suspect.any() and problem.settings.order.traceable:
            suspect = np.isinf(self._gauged["total"])
        for fmt in {problem.settings.arithmetic.format, problem.settings.result_format}:
            suspect = suspect | ~(self._value < float(fmt.max_finite))
        return np.asarray(suspect | ~np.isfinite(self._operands[2]))

    def _finished(self, on_sum: Array, assumes: str) -> Bound:
        """A bound on the sums, carried through reading the inputs and the roundings that follow the sum."""
        problem, settings = self._problem, self._problem.settings
        with np.errstate(all="ignore"):
            bound = on_sum + self._operands[3]
            formats = [problem.working.format, settings.arithmetic.format, settings.result_format]
            later = [fmt for before, fmt in pairwise(formats) if not fmt.holds(before)]
            if problem.task.op == "mean":
                bound, later = bound / problem.task.divisor, [formats[0], *later]
            size = self._value
            for fmt in reversed(later):
                step = settings.arithmetic.replace(format=fmt)
                lost = step.unit_roundoff * size + underflow_allowance([step], True)
                bound, size = bound + lost, size + lost
            invalid = self._overflowed(on_sum) | np.isnan(bound)
            bound = np.where(invalid, np.inf, bound * _MARGIN)
        fails = "a value is infinite or NaN, or reached the top of its format's range" if invalid.any() else None
        if fails is None and np.isinf(bound).any():
            fails = "there are too many roundings for this precision"
        return Bound(unwrapped(bound.reshape(problem.shape)), assumes, fails)

    @cached_property
    def worst_case(self) -> Bound:
        """Guaranteed for any data: ((1 + u)**depth - 1) x the sum of |terms|, or the order's own bound."""
        problem = self._problem
        with np.errstate(all="ignore"):
            own = problem.settings.order.own_bound(problem.task, *self._operands[:3])
        return self._finished(self._scaled(growth(self._roundoff(1))) if own is None else own, "no overflow")

    @cached_property
    def running(self) -> Bound:
        """Guaranteed for this run: u x the sum of the |partial sums| that it really formed."""
        if not self._problem.settings.order.traceable:
            return replace(self.worst_case, assumes="no overflow; this order has only its worst-case bound")
        if self._problem.task.n * math.prod(self._problem.batch) > RUNNING_TERMS:
            return replace(self.worst_case, assumes=f"no overflow; past {RUNNING_TERMS:,} terms this is the worst case")
        return self._finished(self._gauged["total"] * (1 + self._problem.task.n * 2.0**-52), "no overflow")

    @cached_property
    def probabilistic(self) -> Bound:
        """Higham and Mary's bound, which grows with the square root of the depth. It holds 99% of the time."""
        problem = self._problem
        if not problem.settings.order.traceable:
            return self.running
        u, squares = problem.working.unit_roundoff, self._roundoff(2)
        spread = math.sqrt(2 * math.log(2 * (problem.task.n + 1) / (1 - CONFIDENCE))) / (1 - u)
        factor = growth(min(spread * math.sqrt(squares) + squares / (1 - u), self._roundoff(1)))
        assumes = f"rounding errors are independent with mean zero; it then holds with probability {CONFIDENCE}"
        bound = self._finished(self._scaled(factor), assumes)
        if bound.fails is None and problem.working.mode.directed:
            return replace(bound, fails=f"rounding {problem.working.rounding} errs to one side")
        if bound.fails is None and np.any(np.abs(self._error()) > bound.value):
            return replace(bound, fails="the error exceeds it, so these rounding errors lean one way")
        return bound

    def to_dict(self) -> dict[str, Any]:
        """All three, as strict JSON."""
        return {name: getattr(self, name).to_dict() for name in ("worst_case", "running", "probabilistic")}
