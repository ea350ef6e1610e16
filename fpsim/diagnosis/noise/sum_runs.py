"""The noise of sums and products, measured by running real orders on the user's own data.

A worst-case bound is thousands of times too wide to judge a result, so this runs real chains of additions: the
given order, its reverse and shuffles. A chain has the largest partial sums of any usual order, so it stands for
them all. The root sum of squares of its single errors is the deviation that its total would have if their signs
were random, and how far the totals of its segments stray shows whether they are not.
"""

from __future__ import annotations

import math
from contextlib import suppress
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from fpsim import rng
from fpsim.array.adders.base import Adder, Terms, factors_of, rearranged
from fpsim.array.adders.calculator import Calculator, values_of
from fpsim.array.compiled.chains import WIDE_BATCH
from fpsim.array.containers import CHUNK, Array, pieces
from fpsim.array.rounding.error_free import two_product, two_sum
from fpsim.array.rounding.operations import operate
from fpsim.array.rounding.random_bits import permutation
from fpsim.array.rounding.to_format import rounder_for
from fpsim.compute.operations.summation import Summation
from fpsim.diagnosis.findings import Stall
from fpsim.diagnosis.fits import finite, side_by_side
from fpsim.diagnosis.observations import Observation
from fpsim.diagnosis.subjects.samples import varied
from fpsim.errors import UnsupportedError
from fpsim.gpu.devices import DEVICES
from fpsim.ieee.arithmetic import Arithmetic
from fpsim.ieee.formats import Format
from fpsim.orders.base import Context, TreeOrder
from fpsim.orders.products.block_scaled import devices_with

SEGMENTS = 8
# Chains are run until about this many additions are spent, within these counts. One sum alone gets more of them,
# since no other output shows how it behaves.
BUDGET = 2e6
SINGLE_BUDGET = 6e7
# A step along a row of sums costs as much as this many additions, however short the row.
STEP_COST = 400
FEWEST = 3
MOST = 48
# Sorting random keys, as a full shuffle does, takes longer than the chain itself beyond this many terms.
LONGEST_SHUFFLE = 2**17
# Where errors lean one way, how far depends on the order, so these are run too.
OTHER_ORDERS = ("pairwise", *(f"simd:lanes={lanes}" for lanes in (2, 4, 8, 16, 32)))
# More threads than these make loops too short to err as much.
THREAD_COUNTS = range(2, 9)
# A chain has stalled if it loses this share of the terms' total size.
STALLED_SHARE = 0.1
# One device for each generation of tensor core.
CORE_DEVICES = ("v100", "a100", "l40s", "h100")
# With random signs, the segments' totals add up to 2.3 deviations, give or take 0.6. Past this, errors are one-sided.
ONE_SIDED_DEVIATIONS = 4.5


@dataclass(frozen=True)
class _Threads(TreeOrder):
    """Each thread adds a run of the terms in a loop, and another loop adds their sums."""

    name, family = "threads", "cpu"

    count: int

    def add_up(self, terms: Terms, adder: Adder, context: Context, start: Array | None) -> Array:
        return adder.fold(
            np.stack([adder.fold(terms[run]) for run in pieces(len(terms), -(-len(terms) // self.count))])
        )


class _Chain(NamedTuple):
    total: Array
    deviation: Array
    bias: Array


@dataclass(frozen=True)
class SumNoise:
    """For each output: the deviation of random errors, and the most that one-sided ones added up to.

    `totals` has a row of results for each order, the given order first. `stalled` marks where a chain stalls.
    """

    deviation: Array
    bias: Array
    totals: Array
    stalled: Array


def joined(first: SumNoise, second: SumNoise) -> SumNoise:
    """The noise of two sets of outputs, one after the other."""
    deviation = np.concatenate([first.deviation, second.deviation])
    bias = np.concatenate([first.bias, second.bias])
    stalled = np.concatenate([first.stalled, second.stalled])
    return SumNoise(deviation, bias, side_by_side(first.totals, second.totals), stalled)


def _chain(problem: Summation, terms: Terms, seed: int, unit: Array) -> _Chain:
    """One chain's totals, and its errors in units of `unit`, which keeps their squares in range."""
    calculator, batch, n = Calculator(problem.working, seed), terms.shape[1:], len(terms)
    narrow = rounder_for(problem.working).narrow
    terms = rearranged(terms, calculator.leaves)
    total, squares, nets = calculator.zeros(batch), np.zeros(batch), np.zeros((SEGMENTS, *batch))

    if problem.start is not None:
        total = calculator.leaves(
            operate("convert", (problem.start,), problem.working.replace(rounding="nearest-even"))
        )

    def values(items: Array) -> Array:
        return np.asarray(values_of(items), dtype=np.float64)

    segment = max(-(-n // SEGMENTS), 1)
    for piece in pieces(n, max(2 * CHUNK // max(total.size, 1), 1)):
        part = terms[piece]
        addends = calculator.round_products(part)
        totals = calculator.scan(addends, total, n)
        after, added = values(totals), values(addends)
        high, low = two_sum(np.concatenate([values(total)[None], after[:-1]]), added)
        errors = [(after - high) - low]
        if problem.task.multiplies:
            a, b = map(values, factors_of(part))
            high, low = (a * b, np.zeros(())) if narrow else two_product(a, b)
            errors.append(np.nan_to_num((added - high) - low) if not narrow else added - high)
        segments = np.arange(piece.start // segment, (piece.stop - 1) // segment + 1)
        for error in errors:
            error /= unit
            squares += np.einsum("k...,k...->...", error, error)
            nets[segments] += np.add.reduceat(error, np.maximum(segments * segment - piece.start, 0))
        total = totals[-1, ...]
    return _Chain(values(total), np.sqrt(squares), np.abs(nets).sum(axis=0))


def _shuffle(count: int, seed: int) -> Array:
    """An order of the terms. A long sum is cut into equal segments, and visits one random place in each in turn."""
    key = rng.stream(seed, rng.Purpose.SHUFFLE)
    if count <= LONGEST_SHUFFLE:
        return permutation(key, count)
    side = math.isqrt(count - 1) + 1
    places = permutation(key, side)
    order = (places[:, None] + side * places).ravel()
    return np.asarray(order[order < count])


def _chain_count(problem: Summation) -> int:
    outputs = math.prod(problem.batch)
    slowdown = 1 if rounder_for(problem.working).native else 2 if outputs >= WIDE_BATCH else 30
    cost = (problem.n * outputs + 2000) * slowdown + (STEP_COST if outputs > 1 else 8) * problem.n
    return int(min(max((BUDGET if outputs > 1 else SINGLE_BUDGET) / cost, FEWEST), MOST))


def _unrounded(problem: Summation, **changes: Any) -> Array:
    """What an order gives, before any rounding into the result's format."""
    return varied(problem, result_format=problem.working.format, **changes).solve(0)[0].astype(np.float64)


def _largest_error(problem: Summation, totals: list[Array]) -> Array:
    errors = [np.abs(problem.exact.errors(total, problem.working.format)[0]) for total in totals]
    return np.asarray(finite(np.array(errors)).max(axis=0))


def _rounded(totals: list[Array], fmt: Format) -> Array:
    return operate("convert", (np.array(totals),), Arithmetic(fmt)).astype(np.float64)


def measure_noise(problem: Summation, most_chains: int = MOST) -> SumNoise:
    """The rounding noise of a row of sums, in the units of their result."""
    problem = varied(problem, fma=False)
    terms = problem.operands(0)[0]
    unit = np.where(np.isfinite(problem.magnitude) & (problem.magnitude > 0), problem.magnitude, 1.0)
    chains = [_chain(problem, terms, 0, unit), _chain(problem, terms[::-1], 1, unit)]
    for seed in range(2, min(_chain_count(problem), most_chains)):
        chains.append(_chain(problem, terms[_shuffle(problem.n, seed)], seed, unit))
    deviations = finite(np.array([chain.deviation for chain in chains]))
    biases = finite(np.array([chain.bias for chain in chains]))
    size = unit / problem.task.divisor
    shuffled = np.sqrt(np.square(deviations[2:]).mean(axis=0))
    deviation = np.maximum(shuffled, deviations[:2].max(axis=0)) * size
    bias = np.where(biases > ONE_SIDED_DEVIATIONS * deviations, biases, 0).max(axis=0) * size
    totals = [problem.round_result(chain.total, 0).astype(np.float64) for chain in chains]
    if bias.any():
        others = [_unrounded(problem, order=order) for order in (*OTHER_ORDERS, *map(_Threads, THREAD_COUNTS))]
        bias = np.where(bias > 0, np.maximum(bias, _largest_error(problem, others)), 0)
        totals += [*others, _unrounded(problem, fma=True)]
    stalled = (bias > STALLED_SHARE * size) & (np.abs(problem.exact.floats()) > size / 2)
    return SumNoise(deviation, bias, _rounded(totals, problem.settings.result_format), stalled)


def core_noise(problem: Summation, result: Format, required: Observation | None) -> SumNoise:
    """The truncation of the tensor cores that take these inputs, and that give the `required` bits if any are."""
    totals = []
    blocks = problem.settings.blocks
    for device in CORE_DEVICES if blocks is None else devices_with(blocks):
        with suppress(UnsupportedError):
            total = _unrounded(problem, order="tensor-core", fma=True, device=DEVICES[device])
            if required is None or required.agrees(_rounded([total], result)).all():
                totals.append(total)
    totals = totals or [problem.exact.floats()]
    none = np.zeros(problem.batch)
    return SumNoise(none, _largest_error(problem, totals), _rounded(totals, result), none.astype(bool))


def find_stall(problem: Summation, at: tuple[int, ...], error: float) -> Stall | None:
    """Where one output's left-to-right sum stagnates, if what it absorbs accounts for much of `error`."""
    calculator = Calculator(problem.working.replace(rounding="nearest-even"))
    factors = [calculator.apply("convert", x) for x in problem.factors_at(at)]
    terms = factors[0] if len(factors) == 1 else calculator.apply("mul", *factors)
    total, count, lost, first = calculator.zeros(()), 0, 0.0, (0, 0.0)
    for piece in pieces(len(terms)):
        totals = calculator.scan(terms[piece], total, len(terms))
        absorbed = (totals == np.concatenate([total[None], totals[:-1]])) & (terms[piece] != 0) & np.isfinite(totals)
        # The stall begins where the sum first lost a term in the binade where it last did.
        if absorbed.any():
            binades = np.frexp(totals)[1]
            last = binades[absorbed][-1]
            if not count or np.frexp(first[1])[1] != last:
                begins = int(np.argmax(absorbed & (binades == last)))
                first = (piece.start + begins, float(totals[begins]))
        count += int(absorbed.sum())
        lost += terms[piece][absorbed].sum(dtype=np.float64)
        total = totals[-1, ...]
    lost /= problem.task.divisor
    stalled = count >= max(len(terms) // 50, 1) and error * lost < 0 and 0.25 < abs(lost / error) < 4
    return Stall(*first, count) if stalled else None
