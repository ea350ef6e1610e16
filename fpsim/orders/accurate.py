"""The orders that are more accurate than a plain sum: `kahan`, `neumaier`, `fabsum` and `exact`."""

from __future__ import annotations

import math
from dataclasses import dataclass

import numpy as np

from fpsim import rng
from fpsim.array.adders.base import Adder, Products, Terms, factors_of, in_rows, is_fused, rearranged
from fpsim.array.adders.calculator import Calculator, values_of, with_values
from fpsim.array.compiled.chains import by_columns, chain_pieces, kahan_rows, run_chains
from fpsim.array.containers import CHUNK, Array, pieces
from fpsim.array.rounding.random_bits import mix
from fpsim.array.rounding.to_format import rounder_for
from fpsim.errors import InputError
from fpsim.ieee.arithmetic import Arithmetic
from fpsim.ieee.formats import BINARY32, BINARY64, as_format
from fpsim.orders.base import Context, Order, Task, TreeOrder, ValueOrder, option
from fpsim.orders.bound_formulas import growth, underflow_allowance


def with_start(adder: Adder, terms: Terms, start: Array | None) -> Array:
    """The terms as items, after `start` if there is one."""
    items = adder.round_products(terms)
    return items if start is None else np.concatenate([np.broadcast_to(start, (1, *items.shape[1:])), items])


@dataclass(frozen=True)
class Compensated(ValueOrder):
    """An order that is no tree of additions. It rounds products first, and states its own bound."""

    family, chained = "accurate", True

    def factor(self, n: int, u: float) -> float:
        """The worst-case error over the sum of |terms|."""
        raise NotImplementedError

    def own_bound(self, task: Task, terms: Terms, start: Array | None, magnitude: Array) -> Array:
        u = task.arithmetic.unit_roundoff
        factor = self.factor(task.n + 1, u)
        # What is lost before the sum is then scaled by it. The cap keeps 0 x infinity out.
        carried = 1 + min(factor, 1e300)
        from_products = task.multiplies * u * carried
        from_underflow = 8 * (task.n + 1) * underflow_allowance([task.arithmetic], task.multiplies) * carried
        return np.asarray((factor + from_products) * magnitude + from_underflow)


@dataclass(frozen=True)
class Kahan(Compensated):
    """Kahan's compensated sum, which feeds each rounding error into the next term."""

    name, from_zero = "kahan", True

    def factor(self, n: int, u: float) -> float:
        # Each step loses at most u times its term y, its gain d and its excess c. With S the sum of |terms|,
        # M the largest total and v = u(1 + u): sum|y| <= (1 + u)(S + sum|c|), sum|d| <= (1 + u)(sum|y| + unM),
        # sum|c| <= v(nM + sum|d|), and the last excess is left out. Iterating finds the fixed point, if any.
        error = excesses = 0.0
        for _ in range(200):
            largest = 1 + error
            terms = (1 + u) * (1 + excesses)
            gains = (1 + u) * (terms + u * n * largest)
            excesses = u * (1 + u) * (n * largest + gains)
            error, before = u * (terms + gains + excesses) + u * (1 + u) * (largest + gains), error
            if error <= before * (1 + 1e-12):
                return error * (1 + 1e-9)
        return math.inf

    def add_up(self, terms: Terms, adder: Adder, context: Context, start: Array | None) -> Array:
        items = with_start(adder, terms, start)
        arithmetic = adder.arithmetic
        rows = items.reshape(len(items), -1)
        state = np.zeros((rows.shape[1], 2))
        in_columns = by_columns("kahan", arithmetic, *rows.shape)
        for piece in chain_pieces(*rows.shape) if in_columns else pieces(len(rows), 4 * CHUNK):
            values = rounder_for(arithmetic).flush(values_of(rows[piece]))
            random_bits = None
            if arithmetic.stochastic:
                random_bits = mix(
                    rows[piece]["tag"][..., None] + np.arange(1, 5, dtype=np.uint64) * np.uint64(rng.GOLDEN)
                )
            if in_columns:
                columns = np.array(values.T, dtype=np.float64, order="C")
                random_bits = None if random_bits is None else random_bits.swapaxes(0, 1)
                run_chains(
                    "kahan", columns, random_bits, state, arithmetic, 0 if piece.start else rows.size - values.size
                )
            else:
                kahan_rows(values, random_bits, state, arithmetic)
        return with_values(items[-1, ...], state[:, 0].reshape(items.shape[1:]))


@dataclass(frozen=True)
class Neumaier(Compensated):
    """Neumaier's compensated sum, which adds up the rounding errors apart."""

    name, from_zero = "neumaier", True

    def factor(self, n: int, u: float) -> float:
        # Ogita, Rump and Oishi's bound for Sum2, with one more rounding for errors that are not exact.
        second_order = growth((n + 1) * u) * growth((n + 1) * u)
        return u + second_order * (1 + u)

    def add_up(self, terms: Terms, adder: Adder, context: Context, start: Array | None) -> Array:
        assert isinstance(adder, Calculator)
        items = with_start(adder, terms, start)
        total = lost = adder.zeros(items.shape[1:])
        for piece in pieces(len(items), 4 * CHUNK):
            rows = items[piece]
            totals = adder.scan(rows, total, 0 if piece.start else len(items) - piece.stop)
            before = np.concatenate([total[None], totals[:-1]])
            total_larger = np.abs(values_of(before)) >= np.abs(values_of(rows))
            larger, smaller = np.where(total_larger, before, rows), np.where(total_larger, rows, before)
            lost = adder.fold(adder.add(adder.apply("sub", larger, totals), smaller), lost)
            total = totals[-1, ...]
        # Once the total is infinite its errors are NaN, which must not replace it.
        return np.where(np.isfinite(values_of(total)), adder.add(total, lost), total)


_COMPENSATED = {"kahan": Kahan(), "neumaier": Neumaier()}


def _block_sums(adder: Adder, terms: Terms, block: int) -> Array:
    """A loop over each run of `block` terms, and over what is left."""
    blocks = len(terms) // block
    whole = blocks * block
    sums = []
    if blocks:
        sums.append(adder.fold(rearranged(in_rows(terms[:whole], blocks, block), lambda x: x.swapaxes(0, 1))))
    if whole < len(terms):
        sums.append(adder.fold(terms[whole:])[None])
    return np.concatenate(sums)


@dataclass(frozen=True)
class CompensatedFabSum(Compensated):
    """FABsum with no wider format: a loop in each block, and a compensated sum of the blocks."""

    name, chained, from_zero = "fabsum", False, True
    block: int
    outer: str

    def factor(self, n: int, u: float) -> float:
        # A term meets at most block - 1 roundings in its loop, and one more if a dot product's c is added last.
        loop = growth(min(self.block, n) * u)
        outer = _COMPENSATED[self.outer].factor(-(-n // self.block) + 1, u)
        return loop + outer * (1 + loop)

    def add_up(self, terms: Terms, adder: Adder, context: Context, start: Array | None) -> Array:
        return _COMPENSATED[self.outer].add_up(_block_sums(adder, terms, self.block), adder, context, None)


@dataclass(frozen=True)
class FabSum(TreeOrder):
    """FABsum (Blanchard, Higham and Mary): a loop in each block, and a wider or compensated sum of the blocks.

    `outer` is a format or "exact". By default it is binary32, else binary64, else exact: the first that is wider.
    With "kahan" or "neumaier" the order is a `CompensatedFabSum`.
    """

    name, family = "fabsum", "accurate"
    block: int = option(128, range(1, 2**31))
    outer: str = option("auto")

    def __post_init__(self) -> None:
        if self.outer not in ("auto", "exact", *_COMPENSATED):
            try:
                as_format(self.outer)
            except InputError as error:
                raise InputError(f"order fabsum: outer is kahan, neumaier, exact or a format; {error}") from None

    def chosen(self) -> Order:
        """The order that these options name. A compensated outer sum is no tree, so it has a class of its own."""
        return CompensatedFabSum(self.block, self.outer, text=self.text) if self.outer in _COMPENSATED else self

    def _outer(self, inner: Arithmetic) -> Arithmetic | None:
        choices = {"auto": [BINARY32, BINARY64], "exact": []}.get(self.outer)
        if choices is None:
            return inner.replace(format=self.outer)
        wider = [fmt for fmt in choices if fmt.holds(inner.format) and fmt.precision >= 2 * inner.format.precision]
        return inner.replace(format=wider[0]) if wider else None

    def check(self, task: Task) -> None:
        outer = self._outer(task.arithmetic)
        if outer is not None and not outer.format.holds(task.arithmetic.format):
            raise InputError(f"order fabsum: outer={self.outer} is narrower than {task.arithmetic.format}")

    def add_up(self, terms: Terms, adder: Adder, context: Context, start: Array | None) -> Array:
        sums = _block_sums(adder, terms, self.block)
        outer = self._outer(adder.arithmetic)
        return adder.fuse(sums) if outer is None else adder.convert(adder.within(outer).fold(sums), outer)


@dataclass(frozen=True)
class ExactSum(TreeOrder):
    """The exact sum, rounded once."""

    name, family, chained = "exact", "accurate", True
    reads_wider_terms = True

    def operand_arithmetic(self, task: Task) -> Arithmetic | None:
        return task.arithmetic if task.arithmetic.flush_subnormals else None

    def add_up(self, terms: Terms, adder: Adder, context: Context, start: Array | None) -> Array:
        if start is None:
            return adder.fuse(terms)
        if not is_fused(terms):
            return adder.fuse(with_start(adder, terms, start))
        # c joins the exact sum as one more product, c x 1.
        a, b = factors_of(terms)
        shape = (1, *terms.shape[1:])
        first = np.concatenate([np.broadcast_to(start, shape), np.broadcast_to(a, terms.shape)])
        second = np.concatenate([adder.ones(shape), np.broadcast_to(b, terms.shape)])
        return adder.fuse(Products(first, second, fused=True))
