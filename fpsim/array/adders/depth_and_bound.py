"""The adders behind a sum's error bounds, which compute/sum_bounds.py runs an order with.

`DepthAdder` counts the roundings that a term goes through. `RunningBoundAdder` adds up the most that each could lose.
"""

from __future__ import annotations

from collections.abc import Callable
from functools import reduce

import numpy as np

from fpsim.array.adders.base import Adder, Terms, factors_of, is_fused, rearranged
from fpsim.array.adders.calculator import Calculator, values_of
from fpsim.array.containers import CHUNK, Array, pieces
from fpsim.ieee.arithmetic import Arithmetic

_SMALLEST_FLOAT = 5e-324


def _depths(terms: Terms) -> Array:
    """The roundings behind each term: for a product, those behind both its factors."""
    return reduce(np.add, factors_of(terms))


class DepthAdder(Adder):
    """An item is the most roundings that any one term has been through, each counted as `weight`.

    `seen` collects the arithmetics that took part.
    """

    def __init__(self, arithmetic: Arithmetic, weight: Callable[[Arithmetic], float]) -> None:
        super().__init__(arithmetic)
        self.weight = weight
        self.seen = {arithmetic}

    def zeros(self, shape: tuple[int, ...]) -> Array:
        return np.full(shape, -np.inf)

    def ones(self, shape: tuple[int, ...]) -> Array:
        return np.zeros(shape)

    def _step(self) -> float:
        self.seen.add(self.arithmetic)
        return self.weight(self.arithmetic)

    def apply(self, name: str, *operands: Array) -> Array:
        if name == "convert":
            return np.asarray(operands[0] + self._step())
        if name == "mul":
            return np.asarray(operands[0] + operands[1] + self._step())
        a = operands[0] if name == "add" else operands[0] + operands[1]
        b = operands[-1]
        # Adding a zero that stands for no term is exact.
        rounds = np.minimum(a, b) > -np.inf if name == "add" else a > -np.inf
        return np.asarray(np.maximum(a, b) + rounds * self._step())

    def fold(self, rows: Terms, start: Array | None = None) -> Array:
        total, rows = self._begin(rows, start)
        for piece in pieces(len(rows), max(16 * CHUNK // max(total.size, 1), 1)):
            part = self.unless_fused(rows[piece])
            chain = np.concatenate([total[None], _depths(part)])
            present = chain > -np.inf
            later = np.cumsum(present[::-1], axis=0)[::-1]
            # A term goes through its own addition and every later one, but the first has none of its own.
            first = present & (later == later[0])
            first[1:] &= not is_fused(part)
            total = np.asarray((chain + (later - first) * self._step()).max(axis=0))
        return total

    def fuse(self, rows: Terms) -> Array:
        rows = self.unless_fused(rows)
        depths = _depths(rows)
        return np.asarray(depths.max(axis=0) + self._step())


class RunningBoundAdder(Adder):
    """An item is a value with its running error bound: the sum of the most that each rounding could lose.

    The bound is infinite once a value reaches the top of its format's range.
    """

    def __init__(self, calculator: Calculator) -> None:
        super().__init__(calculator.arithmetic)
        self._calculator = calculator

    @property
    def calculator(self) -> Calculator:
        return self._calculator.within(self.arithmetic)

    def with_bound(self, items: Array, total: Array | None = None) -> Array:
        """A calculator's items as this adder's. With no `total` they are exact."""
        out = (np.zeros if total is None else np.empty)(items.shape, dtype=[("item", items.dtype), ("total", "f8")])
        out["item"] = items
        if total is not None:
            out["total"] = total
        return out

    def zeros(self, shape: tuple[int, ...]) -> Array:
        return self.with_bound(self.calculator.zeros(shape))

    def ones(self, shape: tuple[int, ...]) -> Array:
        return self.with_bound(self.calculator.ones(shape))

    def _losses(self, result: Array, operands: list[Array], addition: bool) -> Array:
        """The most that rounding to `result` can have lost. The operands matter only to an addition."""
        arithmetic = self.arithmetic
        fmt = arithmetic.format
        min_normal = float(fmt.min_normal)
        size = np.abs(values_of(result), dtype=np.float64)
        loss = np.asarray(size * arithmetic.unit_roundoff)
        if addition:
            a, b = map(values_of, operands)
            # The bound of a normal sum must not itself underflow to zero. Adding a zero is exact.
            if min_normal * arithmetic.unit_roundoff == 0:
                loss = np.asarray(np.maximum(loss, _SMALLEST_FLOAT * (size >= min_normal)))
            np.copyto(loss, 0.0, where=(a == 0) | (b == 0))
            if arithmetic.flush_subnormals:
                flushed = (size < min_normal) & (a != -b)
                loss = loss + flushed * min_normal
                for operand in (a, b):
                    loss = loss + np.where(np.abs(operand) < min_normal, np.abs(operand), 0)
        else:
            loss = loss + (size <= min_normal) * float(fmt.min_subnormal)
            if arithmetic.flush_subnormals:
                loss = loss + (size < min_normal) * min_normal
        top = float(fmt.max_finite)
        return np.asarray(loss if size.max(initial=0) < top else np.where(size < top, loss, np.inf))

    def apply(self, name: str, *operands: Array) -> Array:
        items = [x["item"] for x in operands]
        result = self.calculator.apply(name, *items)
        with np.errstate(all="ignore"):
            loss = self._losses(result, items, addition=name == "add")
            return self.with_bound(result, sum((x["total"] for x in operands), loss))

    def fold(self, rows: Terms, start: Array | None = None) -> Array:
        running, rows = self._begin(rows, start)
        for piece in pieces(len(rows), max(4 * CHUNK // max(running.size, 1), 1)):
            part = self.unless_fused(rows[piece])
            totals = self.calculator.scan(rearranged(part, lambda x: x["item"]), running["item"], len(rows))
            with np.errstate(all="ignore"):
                if is_fused(part):
                    losses = self._losses(totals, [], addition=False)
                else:
                    before = np.concatenate([running["item"][None].astype(totals.dtype), totals[:-1]])
                    addends = np.asarray(part)
                    losses = self._losses(totals, [before, addends["item"]], addition=True) + addends["total"]
                running = self.with_bound(totals[-1, ...], running["total"] + losses.sum(axis=0))
        return running

    def fuse(self, rows: Terms) -> Array:
        rows = self.unless_fused(rows)
        result = self.calculator.fuse(rearranged(rows, lambda x: x["item"]))
        with np.errstate(all="ignore"):
            earlier = 0.0 if is_fused(rows) else np.asarray(rows)["total"].sum(axis=0)
            return self.with_bound(result, self._losses(result, [], addition=False) + earlier)
