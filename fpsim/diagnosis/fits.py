"""A hypothesis says what an operation should give, and a fit compares a user's result with it.

The hypothesis has an answer for each output, and the noise around it: a standard deviation for errors of random sign,
and a bias for errors that fall one way. `limits` turns those into an inner and an outer limit. The fit *explains* the
result if every output is inside its inner limit, and an output past its outer limit is an *outlier*.
"""

from __future__ import annotations

import math
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np

from fpsim.array.containers import Array, same_bits, spacing
from fpsim.array.rounding.operations import operate
from fpsim.diagnosis.mechanisms import Mechanism
from fpsim.diagnosis.observations import Observation
from fpsim.ieee.arithmetic import Arithmetic
from fpsim.ieee.formats import Format

# From this many outputs on, the pattern of their errors is evidence in itself.
MANY_OUTPUTS = 16
# The limits in deviations for one output, and what each factor of e in the number of outputs adds.
INNER_DEVIATIONS, INNER_GROWTH = 4.5, 0.35
OUTER_DEVIATIONS, OUTER_GROWTH = 7, 0.4
# The limits as multiples of the largest bias that a real order showed.
INNER_BIAS = 1.25
OUTER_BIAS = 2
# Outputs look as they should if this share of them lie within this many deviations.
MOST_OUTPUTS = 0.9
USUAL_DEVIATIONS = 2
# A stalled sum is as some order gives it if the two differ by under this share, besides the last rounding.
SAME_STALL = 0.005
# No result lies farther out than the worst stalled order by more than this share of that order's sum.
STALL_MARGIN = 0.25
# An unrelated order lands on a given value about as often as if results were spread evenly over this many deviations.
SPREAD_DEVIATIONS = 2.5
# A typical size is taken from about this many elements.
TYPICAL_SAMPLE = 61


class Runs(NamedTuple):
    """What real orders gave at some outputs: `totals` has a row for each order and a column for each of `at`.

    `at` holds flat indices. `stalled` marks the outputs of which a running sum loses a large share.
    """

    at: Array
    totals: Array
    stalled: Array

    def joined(self, other: Runs) -> Runs:
        """These outputs and then another's."""
        at, stalled = np.concatenate([self.at, other.at]), np.concatenate([self.stalled, other.stalled])
        return Runs(at, side_by_side(self.totals, other.totals), stalled)


def side_by_side(first: Array, second: Array) -> Array:
    """Two tables of totals as one. The one with fewer orders repeats some."""
    orders = np.arange(max(len(first), len(second)))
    return np.concatenate([first[orders % len(first)], second[orders % len(second)]], axis=1)


@dataclass(frozen=True)
class Hypothesis:
    """What an operation gives under one mechanism. Arrays are float64, and broadcast to the result's shape.

    The result is `answer`, moved by random errors of standard deviation `deviation` or by one-sided ones of up to
    `bias`, and by at most `slack` besides. It is then rounded into `result`, which the verdict allows for.
    `remainder` is what float64 cannot hold of the answer. `may_overflow` marks where a step can pass its range.
    `measured` says that a program's noise comes from runs, and not from the estimate alone.
    """

    mechanism: Mechanism
    result: Format
    answer: Array
    deviation: Array
    bias: Array | float = 0.0
    slack: Array | float = 0.0
    remainder: Array | float = 0.0
    may_overflow: Array | bool = False
    runs: Runs | None = None
    measured: bool = False


def limits(deviation: Array, bias: Array | float, outputs: int) -> tuple[Array, Array]:
    """The error up to which an output is usual, and past which it is an outlier.

    A chain's error has an exponential tail, so the largest of many outputs grows with the log of their count.
    """
    more = math.log(max(outputs, 1))
    inner = np.maximum((INNER_DEVIATIONS + INNER_GROWTH * more) * deviation, INNER_BIAS * bias)
    outer = np.maximum((OUTER_DEVIATIONS + OUTER_GROWTH * more) * deviation, OUTER_BIAS * bias)
    return inner, outer


def finite(values: Array | float) -> Array:
    """`values`, with zero for each infinity and NaN."""
    return np.where(np.isfinite(values), values, 0.0)


def typical_size(values: Array) -> float:
    """The median size of a sample of the elements."""
    sample = np.sort(np.abs(values.flat[:: values.size // TYPICAL_SAMPLE | 1]))
    return float(sample[len(sample) // 2]) if len(sample) else 0.0


@dataclass(frozen=True)
class Fit:
    """An observation under a hypothesis. Arithmetic on infinities is routine here, so callers silence NumPy."""

    hypothesis: Hypothesis
    observation: Observation

    @property
    def outputs(self) -> int:
        return self.observation.among or self.observation.values.size

    @cached_property
    def error(self) -> Array:
        """Each output minus the hypothesis's answer. An infinity or NaN that the inputs call for is no error."""
        values, answer = self.observation.values, self.hypothesis.answer
        error = np.asarray((values - answer) - self.hypothesis.remainder)
        return error if np.isfinite(error).all() else np.where(same_bits(values, answer), 0.0, error)

    @cached_property
    def slack(self) -> Array:
        """The error that is accounted for without any noise: by typing, storing and the last rounding."""
        last_rounding = spacing(finite(self.observation.values), self.hypothesis.result) / 2
        return np.asarray(last_rounding + self.observation.width + self.hypothesis.slack)

    @cached_property
    def distance(self) -> Array:
        """The part of each error that is left for the noise to explain."""
        distance = np.asarray(np.maximum(np.abs(self.error) - self.slack, 0))
        if np.isfinite(distance).all():
            return distance
        return np.where(np.isfinite(distance), distance, np.where(self._reached_special(), 0.0, np.inf))

    def _reached_special(self) -> Array:
        """Where an output is what the answer gives at the edge of the format's range, or what a real order gave."""
        hypothesis, values = self.hypothesis, self.observation.values
        margin = limits(hypothesis.deviation, hypothesis.bias, self.outputs)[0] + hypothesis.slack
        farthest = np.asarray(hypothesis.answer + np.sign(hypothesis.answer) * finite(margin))
        reached = np.array(same_bits(values, operate("convert", (farthest,), Arithmetic(hypothesis.result))))
        if (runs := hypothesis.runs) is not None:
            reached.flat[runs.at] |= same_bits(values.flat[runs.at], runs.totals).any(axis=0)
        return reached

    @cached_property
    def limits(self) -> tuple[Array, Array]:
        """The inner and the outer limit on each output's distance."""
        hypothesis, values = self.hypothesis, self.observation.values
        deviation = np.broadcast_to(hypothesis.deviation, values.shape)
        inner, outer = map(np.asarray, limits(deviation, hypothesis.bias, self.outputs))
        if hypothesis.runs is not None and hypothesis.runs.stalled.any():
            self._narrow_where_stalled(hypothesis.runs, deviation, inner, outer)
        if np.any(hypothesis.may_overflow):
            # Some order that was not tried may overflow where the tried ones did not.
            outer = np.where(hypothesis.may_overflow & ~np.isfinite(values), np.inf, outer)
        return inner, outer

    def _narrow_where_stalled(self, runs: Runs, deviation: Array, inner: Array, outer: Array) -> None:
        """A sum that stalls stops at a particular value. That excuses neither a larger sum nor any smaller one."""
        at, totals = runs.at[runs.stalled], runs.totals[:, runs.stalled]
        values, answer = self.observation.values.flat[at], np.asarray(self.hypothesis.answer).flat[at]
        random_limit = limits(deviation.flat[at], 0.0, self.outputs)[0]
        # With many outputs, only a few orders are run on each, so a result may lie between them.
        near = 2 * self.slack.flat[at] + (random_limit if self.outputs >= MANY_OUTPUTS else 0)
        as_some_order = (np.abs(values - totals) <= SAME_STALL * np.abs(totals) + near).any(axis=0)
        inner.flat[at] = np.where(as_some_order, inner.flat[at], random_limit)
        side = np.sign(self.error.flat[at])
        farthest = np.maximum(finite(side * (totals - answer)).max(axis=0), 0)
        reach = farthest + STALL_MARGIN * np.abs(answer + side * farthest)
        outer.flat[at] = np.maximum(np.minimum(outer.flat[at], reach), random_limit)

    @property
    def room(self) -> Array:
        """The whole error that is usual for each output."""
        return np.asarray(self.limits[0] + self.slack)

    @cached_property
    def explains(self) -> bool:
        return bool(np.all(self.distance <= self.limits[0]))

    @cached_property
    def outliers(self) -> Array:
        """Where the hypothesis is ruled out."""
        return np.asarray(self.distance > self.limits[1])

    def _excess(self) -> Array:
        """Each distance over its inner limit, flat."""
        return np.asarray(np.nan_to_num(self.distance / self.limits[0], nan=0.0, posinf=np.inf)).ravel()

    @property
    def in_doubt(self) -> Array:
        """The flat indices of the outputs that are past their inner limit, the worst first."""
        at = np.flatnonzero(self.distance > self.limits[0])
        return at[np.argsort(-self._excess()[at])]

    @cached_property
    def worst(self) -> tuple[int, ...]:
        """The output that is farthest past its inner limit."""
        return tuple(map(int, np.unravel_index(np.argmax(self._excess()), self.observation.values.shape)))

    @cached_property
    def explains_most(self) -> bool:
        """Whether nine outputs in ten look as they should, so that the rest cannot be put down to more noise."""
        busy = np.broadcast_to(self.hypothesis.deviation > 0, self.distance.shape)
        usual = self.distance <= np.maximum(USUAL_DEVIATIONS * self.hypothesis.deviation, self.hypothesis.bias)
        count = np.count_nonzero(busy)
        return bool(count >= MANY_OUTPUTS and np.count_nonzero(usual & busy) >= MOST_OUTPUTS * count)


def chance_of_match(fit: Fit, at: Array, tried: int) -> float:
    """Roughly how likely an unrelated result is to have the bits of one of `tried` models, on the outputs `at`."""
    # Equal outputs have equal errors, and count once.
    at = at[np.unique(np.asarray(fit.hypothesis.answer).flat[at], return_index=True)[1]]
    observation, distance = fit.observation.at(at), finite(fit.distance.flat[at])
    fmt = min(fit.hypothesis.result, observation.format, key=lambda fmt: fmt.precision)
    step = np.maximum(spacing(finite(observation.values), fmt), 2 * observation.width)
    # Tensor cores err by more than the deviation of IEEE additions, and the errors themselves show how much.
    noise = np.maximum(np.asarray(fit.hypothesis.deviation).flat[at], distance)
    each = step / (step + SPREAD_DEVIATIONS * noise)
    # An output is no more likely to be rounded the wrong way than the right way.
    each = np.where(distance > 0, np.minimum(each, 1 / 2), each)
    return float(min(tried * np.prod(each), 1.0))


def accounts_for(change: Array, error: Array, room: Array) -> bool:
    """Whether a bug that makes this `change` explains these errors: it leaves only rounding, and removes most of each.

    Without the second test, a bug that changes nothing would fit any error that is barely too large.
    """
    left = np.where(same_bits(change, error), 0.0, np.abs(error - change))
    if not np.all(left <= room):
        return False
    size = (
        np.nan_to_num(np.abs(error) / room, nan=0.0) if np.isfinite(error).all() else np.full(np.shape(error), np.inf)
    )
    notable = size > 1 / 2
    return bool(np.sum(finite(left / room), where=notable) < np.sum(size, where=notable) / 2)
