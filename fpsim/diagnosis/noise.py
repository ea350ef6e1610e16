"""How far rounding can plausibly move a result, measured on the user's own data.

A worst-case bound is thousands of times too wide to judge a result, so this runs real chains of additions: the
given order, its reverse and shuffles. A chain has the largest partial sums of any usual order, so it stands for
them all. The root sum of squares of its single errors is the deviation that its total would have if their signs
were random, and how far the totals of its stretches stray shows whether they are not.
"""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from fpsim import rng
from fpsim.array.adders import Terms, factors_of, rearranged
from fpsim.array.calculator import WIDE_BATCH, Calculator, values_of
from fpsim.array.containers import CHUNK, Array, pieces
from fpsim.array.rounding import rounder_for
from fpsim.array.transforms import two_product, two_sum
from fpsim.array.words import permutation
from fpsim.compute.operations.summation import Summation

STRETCHES = 8
# Chains are run until about this many additions are spent, within these counts.
BUDGET = 1.2e8
FEWEST = 3
MOST = 48
# The limits in deviations for one output, and what each factor of e in the number of outputs adds.
INNER_DEVIATIONS, INNER_GROWTH = 4.5, 0.35
OUTER_DEVIATIONS, OUTER_GROWTH = 7, 0.4
# The limits as multiples of the largest drift that a chain showed.
INNER_DRIFT = 1.25
OUTER_DRIFT = 2
# With random signs, the stretches' totals add up to 2.3 deviations, give or take 0.6. Past this, errors are one-sided.
ONE_SIDED_DEVIATIONS = 4.5


class Stall(NamedTuple):
    """A chain that absorbed terms whole: the first such term, the running sum there, and how many in all."""

    term: int
    value: float
    absorbed: int


class _Chain(NamedTuple):
    total: Array
    deviation: Array
    drift: Array


@dataclass(frozen=True)
class Noise:
    """For each output: the deviation of random errors, and the most that one-sided ones added up to.

    `totals` holds each chain's result, the first of them in the given order.
    """

    deviation: Array
    drift: Array
    totals: list[Array]

    def limits(self, outputs: int) -> tuple[Array, Array]:
        """The error up to which a result is rounding, and past which it is not.

        A chain's error has an exponential tail, so the largest of many outputs grows with the log of their count.
        """
        more = math.log(max(outputs, 1))
        inner = np.maximum((INNER_DEVIATIONS + INNER_GROWTH * more) * self.deviation, INNER_DRIFT * self.drift)
        outer = np.maximum((OUTER_DEVIATIONS + OUTER_GROWTH * more) * self.deviation, OUTER_DRIFT * self.drift)
        return inner, outer


def _chain(problem: Summation, terms: Terms, seed: int, unit: Array) -> _Chain:
    """One chain's totals, and its errors in units of `unit`, which keeps their squares in range."""
    calculator, batch, n = Calculator(problem.working, seed), terms.shape[1:], len(terms)
    narrow = rounder_for(problem.working).narrow
    terms = rearranged(terms, calculator.leaves)
    total, squares, drift = calculator.zeros(batch), np.zeros(batch), np.zeros(batch)

    def values(items: Array) -> Array:
        return np.asarray(values_of(items), dtype=np.float64)

    for stretch in pieces(n, max(-(-n // STRETCHES), 1)):
        net, rows = np.zeros(batch), terms[stretch]
        for piece in pieces(len(rows), max(2 * CHUNK // max(total.size, 1), 1)):
            part = rows[piece]
            addends = calculator.round_products(part)
            totals = calculator.scan(addends, total, n)
            after, added = values(totals), values(addends)
            high, low = two_sum(np.concatenate([values(total)[None], after[:-1]]), added)
            errors = [(after - high) - low]
            if problem.task.multiplies:
                a, b = map(values, factors_of(part))
                high, low = (a * b, np.zeros(())) if narrow else two_product(a, b)
                errors.append(np.nan_to_num((added - high) - low) if not narrow else added - high)
            for error in errors:
                error /= unit
                squares += np.einsum("k...,k...->...", error, error)
                net += error.sum(axis=0)
            total = totals[-1, ...]
        drift += np.abs(net)
    return _Chain(values(total), np.sqrt(squares), drift)


def _expected_shape(problem: Summation, terms: Terms, unit: Array) -> Array:
    """What a shuffled chain's deviation is proportional to, from the first two moments of its terms."""
    n, mean_part = len(terms), problem.exact.floats() * problem.task.divisor / unit
    if problem.task.multiplies:
        scales = [float(np.abs(x[np.isfinite(x)]).max(initial=1e-300)) for x in factors_of(terms)]
        a, b = (np.square(x.astype(np.float64) / s) for x, s in zip(factors_of(terms), scales, strict=True))
        squares = np.einsum("k...,k...->...", a, b) * np.square(scales[0] / unit * scales[1])
    else:
        squares = np.square(np.asarray(terms) / unit).sum(axis=0)
    return np.asarray(np.sqrt(n * np.square(mean_part) / 3 + (n / 6 + 1) * squares))


def measure_noise(problem: Summation) -> Noise:
    """The rounding noise of a problem's sums, in the units of its result."""
    terms, n, outputs = problem.operands(0)[0], problem.task.n, math.prod(problem.batch)
    fast = rounder_for(problem.working).native
    cost = (n * outputs + 2000) * (1 if fast else 2 if outputs >= WIDE_BATCH else 30) + 8 * n
    count = int(min(max(BUDGET / cost, FEWEST), MOST))
    with np.errstate(all="ignore"):
        unit = np.where(np.isfinite(problem.magnitude) & (problem.magnitude > 0), problem.magnitude, 1.0)
        chains = [_chain(problem, terms, 0, unit), _chain(problem, terms[::-1], 1, unit)]
        for seed in range(2, count):
            chains.append(_chain(problem, terms[permutation(rng.stream(seed, rng.Purpose.SHUFFLE), n)], seed, unit))
        deviations, drifts = (np.nan_to_num([c[part] for c in chains], posinf=0) for part in (1, 2))
        drifts = np.where(drifts > ONE_SIDED_DEVIATIONS * deviations, drifts, 0)
        shuffled = np.sqrt(np.square(deviations[2:]).mean(axis=0))
        if outputs > 1:
            # A few shuffles say little about one output, but together the outputs say how large the noise is.
            shape = _expected_shape(problem, terms, unit)
            ratios = (shuffled / shape)[np.isfinite(shape) & (shape > 0)]
            shuffled = np.fmax(
                shuffled, np.nan_to_num(shape, posinf=0) * (np.sqrt(np.square(ratios).mean()) if ratios.size else 0)
            )
        unit = unit / problem.task.divisor
        deviation = np.maximum(shuffled, deviations[:2].max(axis=0)) * unit
        totals = [problem.round_result(c.total, 0).reshape(problem.batch).astype(np.float64) for c in chains]
        return Noise(deviation, drifts.max(axis=0) * unit, totals)


def find_stall(problem: Summation, at: tuple[int, ...], error: float) -> Stall | None:
    """Where one output's left-to-right sum stagnates, if what it absorbs accounts for much of `error`."""
    calculator = Calculator(problem.working.replace(rounding="nearest-even"))
    factors = [calculator.apply("convert", x) for x in problem.factors_at(at)]
    terms = factors[0] if len(factors) == 1 else calculator.apply("mul", *factors)
    total, count, lost, first = calculator.zeros(()), 0, 0.0, (0, 0.0)
    for piece in pieces(len(terms)):
        totals = calculator.scan(terms[piece], total, len(terms))
        absorbed = (totals == np.concatenate([total[None], totals[:-1]])) & (terms[piece] != 0) & np.isfinite(totals)
        # The stall is the last stretch in which the sum stays in one binade and loses terms.
        final = np.flatnonzero(absorbed & (np.frexp(totals)[1] == np.frexp(totals[-1])[1]))
        if final.size and (not count or np.frexp(first[1])[1] != np.frexp(totals[-1])[1]):
            first = (piece.start + int(final[0]), float(totals[final[0]]))
        count, lost, total = (
            count + int(absorbed.sum()),
            lost + terms[piece][absorbed].sum(dtype=np.float64),
            totals[-1, ...],
        )
    lost /= problem.task.divisor
    stalled = count >= max(len(terms) // 50, 1) and error * lost < 0 and 0.25 < abs(lost / error) < 4
    return Stall(*first, count) if stalled else None
