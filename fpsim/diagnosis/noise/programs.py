"""Three ways to run a program under some conditions.

`estimated` gives its noise from one run, and `measured` from several. `really_narrowed` gives one real result.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator
from contextlib import suppress
from typing import Any, NamedTuple, Self

import numpy as np

from fpsim.array.containers import Array
from fpsim.array.rounding.operations import operate
from fpsim.compute.operations.program import Program
from fpsim.compute.programs.axes import Shape
from fpsim.compute.programs.double import DoubleArray
from fpsim.diagnosis.fits import Hypothesis, finite, typical_size
from fpsim.diagnosis.noise.addition_errors import root_sum_square
from fpsim.diagnosis.noise.program_estimate import REACH_DEVIATIONS, Conditions, NoisyArray
from fpsim.diagnosis.noise.program_runs import Draws
from fpsim.errors import FpsimError
from fpsim.ieee.arithmetic import Arithmetic

# A bias comes on top of the random errors, of which this many deviations are allowed for.
DEVIATIONS_WITH_BIAS = 3
# The spread of so few runs can fall short of the true deviation, so the deviation may be this many times as large.
SPREAD_ALLOWANCE = 1.3
# A bias may be this many times the deviation.
BIAS_ALLOWANCE = 4
# The further runs of a measurement, as `Conditions.lean`: for a program that came near a tie, and for any other.
LEANS = (1, -1, 2, 3, 4, 5)
NO_LEAN = (0,)
# What turning ties did to an output also counts as a deviation of this share of it.
TIE_DEVIATION = 0.25

# Makes input number i into an array, under some conditions.
Lift = Callable[[Conditions, int, Array], NoisyArray]


class ProgramNoise(NamedTuple):
    """Each output's float64 answer and errors. `ties` is how far choices that rounding could turn would move it."""

    answer: Array
    deviation: Array
    bias: Array
    ties: Array
    may_overflow: Array


def as_stored(conditions: Conditions, _: int, values: Array) -> NoisyArray:
    return conditions.array(values)


def as_rounded(into: Arithmetic, conditions: Conditions, _: int, values: Array) -> NoisyArray:
    return conditions.array(operate("convert", (values,), into))


def _call(program: Program, array: Callable[[int, Array], Any]) -> Any:
    return program.call(*(None if x is None else array(i, x) for i, x in enumerate(program.inputs)))


def _other_runs(run: Callable[[int], Any], leans: tuple[int, ...], shape: tuple[int, ...]) -> Iterator[Any]:
    """A run that makes other choices may fail, or give another shape. It then says nothing."""
    for lean in leans:
        with suppress(FpsimError):
            if (result := run(lean)).shape == shape:
                yield result


def estimated(program: Program, conditions: Conditions, lift: Lift) -> ProgramNoise:
    """One run, and two more if it came near a tie: they show what the other choices would give."""

    def run(conditions: Conditions) -> Any:
        return _call(program, lambda i, x: lift(conditions, i, x))

    result, ties = run(conditions), np.zeros(())
    leans = LEANS[:2] if conditions.counts.near_ties else ()
    for other in _other_runs(lambda lean: run(conditions.again(lean)), leans, result.shape):
        apart = np.abs(other.values - result.values)
        ties = np.fmax(ties, np.where(apart > 0, apart + np.fmax(other.reach - result.reach, 0), 0.0))
    # An error that no float64 holds says nothing, and must not excuse everything.
    deviation, bias = finite(result.deviation), finite(result.bias)
    bias = bias + np.minimum(bias, DEVIATIONS_WITH_BIAS * deviation)
    return ProgramNoise(result.values, deviation, bias, finite(ties), result.overflows)


def measured(program: Program, conditions: Conditions, lift: Lift, estimate: Hypothesis) -> ProgramNoise:
    """The estimate, held to the spread of sixteen runs or more."""

    def run(conditions: Conditions) -> Any:
        draws = Draws(conditions, seed=len(spreads))
        return _call(program, lambda i, x: draws.array(lift(conditions, i, x)))

    spreads: list[Array] = []
    first = conditions.again()
    result, ties = run(first), np.zeros(())
    spreads.append(result.deviation)
    leans = LEANS if first.counts.near_ties else NO_LEAN
    for other in _other_runs(lambda lean: run(conditions.again(lean)), leans, result.shape):
        apart = finite(np.abs(other.values - result.values))
        spreads.append(other.deviation)
        noisier = REACH_DEVIATIONS * np.fmax(spreads[-1] - spreads[0], 0)
        ties = np.fmax(ties, np.where(apart > 0, apart + noisier, 0.0))
    spread = finite(root_sum_square(np.stack(spreads, -1)) / math.sqrt(len(spreads)))

    most = SPREAD_ALLOWANCE * spread
    too_small = spread > 2 * np.maximum(estimate.deviation, estimate.bias)
    deviation = np.where(too_small, most, np.minimum(estimate.deviation, most))
    bias = np.minimum(estimate.bias, BIAS_ALLOWANCE * most)
    # Some other set of ties may turn, and move an output further than any of these few did.
    deviation = np.hypot(deviation, TIE_DEVIATION * finite(ties))
    # A copy that is infinite or NaN has no error to measure. Where most are, the result could be anything.
    escaped = np.mean([~np.isfinite(error) for error in result.errors], axis=0)
    size = np.abs(finite(result.values))
    deviation = np.where(escaped > 1 / 2, np.maximum(deviation, size + typical_size(size)), deviation)
    return ProgramNoise(result.values, deviation, bias, finite(ties), estimate.may_overflow | (escaped > 0))


class _NarrowedArray(DoubleArray):
    """Float64, but for the factors and the intermediate values that the conditions round."""

    shared: Conditions

    def _kept(self, result: Self) -> Self:
        fmt = self.shared.intermediates
        return result if fmt is None else self.with_parts(operate("convert", result.parts, Arithmetic(fmt)))

    def apply(self, name: str, *operands: Self) -> Self:
        return self._kept(super().apply(name, *operands))

    def sum_over(self, axes: Shape) -> Self:
        return self._kept(super().sum_over(axes))

    def cumsum_along(self, axis: int) -> Self:
        return self._kept(super().cumsum_along(axis))

    def product(self, b: Self, c: Self | None) -> Self:
        into = self.shared.factors
        a, b = (x if into is None else self.with_parts(operate("convert", x.parts, into)) for x in (self, b))
        return self._kept(DoubleArray.product(a, b, c))


def really_narrowed(program: Program, conditions: Conditions, lift: Lift) -> Array | None:
    """The result when the conditions' narrow formats are really used, and nothing else is rounded."""
    with suppress(FpsimError):
        values = _call(program, lambda i, x: _NarrowedArray(lift(conditions, i, x).values, conditions)).parts[0]
        return values if values.shape == program.shape else None
    return None
