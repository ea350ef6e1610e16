"""An operation whose every output is one sum, as the subject of a verdict: a sum, a mean or a product.

The quick estimate is a formula for the noise of a loop, which costs two float64 matrix products. To measure the noise,
real orders are run on the outputs that the estimate leaves in doubt, or on a sample.
"""

from __future__ import annotations

import math
from collections.abc import Iterable
from dataclasses import dataclass, field, replace
from functools import cached_property

import numpy as np

from fpsim.array.adders.base import factors_of
from fpsim.array.containers import Array, spacing
from fpsim.array.exact import Exact
from fpsim.array.rounding.error_free import two_sum
from fpsim.array.rounding.operations import operate
from fpsim.compute.operations.summation import Summation
from fpsim.compute.sum_bounds import bounds_for
from fpsim.diagnosis.bugs.wrong_terms import term_suspects
from fpsim.diagnosis.findings import Matches, Stall
from fpsim.diagnosis.fits import MANY_OUTPUTS, Fit, Hypothesis, Runs, finite, limits
from fpsim.diagnosis.known_orders.block_formats import likely_block_formats, with_inputs_in_blocks
from fpsim.diagnosis.known_orders.sums import Candidates
from fpsim.diagnosis.mechanisms import Cause, Mechanism
from fpsim.diagnosis.noise import sum_estimate
from fpsim.diagnosis.noise.sum_runs import FEWEST, MOST, SumNoise, core_noise, find_stall, joined, measure_noise
from fpsim.diagnosis.observations import printed_width
from fpsim.diagnosis.subjects.base import Subject
from fpsim.diagnosis.subjects.samples import selected, spread, varied, with_inputs_in
from fpsim.ieee.arithmetic import Arithmetic
from fpsim.ieee.blocks import BlockFormat
from fpsim.ieee.formats import BINARY32, TF32

# Real orders are run on outputs with about this many terms in all: for a sample, and for those in doubt.
SAMPLE_TERMS = 50_000
DOUBT_TERMS = 1_000_000
# The outputs in doubt that are tried first. If real orders clear under half of them, the rest are not worth trying.
TRIAL_OUTPUTS = 16
# On inputs of 16 bits or more, a tensor core's truncation stays under this many times the limit for IEEE additions.
TENSOR_CORE_NOISE = 50
# Multiplying by a rounded 1/n, as many libraries do for a mean, moves it by up to this many ULPs.
DIVISION_ULPS = 1.5

# What a mechanism rounds the inputs into.
Narrowing = Arithmetic | BlockFormat


def _narrowing(mechanism: Mechanism) -> Narrowing | None:
    return mechanism.blocks or mechanism.inputs


def _sums(problem: Summation) -> tuple[Array, Array | None]:
    """Each answer as a float64, and the rest of it if the working format is wide enough for that to matter."""
    wide = problem.working.format.precision > sum_estimate.PLAIN_PRECISION
    total, remainder = sum_estimate.totals(factors_of(problem.terms), wide=wide)
    if problem.start is not None and wide:
        total, lost = two_sum(total, problem.start.astype(np.float64))
        remainder = remainder + finite(lost)
    elif problem.start is not None:
        total = total + problem.start
    count = problem.task.divisor if problem.n or not problem.task.averages else np.nan
    return total / count, finite(remainder / count) if wide else None


@dataclass(eq=False)
class SumSubject(Subject):
    """An operation whose every output is one sum."""

    operation: Summation
    _candidates: dict[tuple[Narrowing | None, Arithmetic], Candidates] = field(default_factory=dict, init=False)
    _measured: dict[tuple[Narrowing | None, Arithmetic, bytes], SumNoise] = field(default_factory=dict, init=False)
    # Only the latest is kept, since each is as large as the inputs.
    _narrowed: tuple[Narrowing, Summation, tuple[Array, Array | float]] | None = field(default=None, init=False)

    # The estimate

    def _shaped(self, values: Array | float) -> Array:
        """A value for each sum, in the result's shape."""
        return np.broadcast_to(values, self.operation.batch).reshape(self.shape)

    def _answer(self, problem: Summation) -> tuple[Array, Array | float]:
        answer, remainder = _sums(problem)
        return self._shaped(answer), 0.0 if remainder is None else self._shaped(remainder)

    @cached_property
    def _stated_answer(self) -> tuple[Array, Array | float]:
        return self._answer(self.operation)

    @cached_property
    def _norm(self) -> Array:
        return self._shaped(sum_estimate.norms(factors_of(self.operation.terms)))

    @cached_property
    def _count(self) -> Array:
        return self._shaped(sum_estimate.nonzero_terms(factors_of(self.operation.terms)))

    @cached_property
    def _start(self) -> Array | float:
        start = self.operation.start
        return 0.0 if start is None else self._shaped(finite(start).astype(np.float64))

    @cached_property
    def _magnitudes(self) -> Array:
        """The sum of the terms' magnitudes."""
        return self._shaped(sum_estimate.totals([np.abs(x) for x in factors_of(self.operation.terms)], wide=False)[0])

    @property
    def _magnitude_bound(self) -> Array:
        """At least the sum of the terms' magnitudes, by the Cauchy-Schwarz inequality."""
        return np.asarray(np.sqrt(self._count) * self._norm + np.abs(self._start))

    def _chain_model(self, mechanism: Mechanism, problem: Summation) -> Hypothesis:
        """The stated inputs, added in `problem`'s arithmetic."""
        answer, remainder = self._stated_answer
        fmt, result = problem.working.format, problem.settings.result_format
        count = max(problem.task.divisor, 1)
        total = finite(answer) * count
        deviation = sum_estimate.chain_deviation(total, self._norm, self._count, self._start, fmt) / count
        slack: Array | float = 0.0
        if self.stores_inexactly:
            slack = self._shaped(np.abs(finite(problem.storage_error())))
        if problem.task.multiplies:
            # A product that underflows is rounded to a multiple of the least subnormal.
            deviation = deviation + np.sqrt(self._count / 12) * float(fmt.min_subnormal) * (self._norm > 0)
        if problem.task.averages:
            slack = slack + DIVISION_ULPS * spacing(finite(answer), fmt)
        if problem.start is not None:
            # The product may be rounded into the result's format before c is added.
            slack = slack + spacing(total - self._start, result) / 2
        may_overflow = (self._magnitude_bound > float(fmt.max_finite)) & np.isfinite(answer)
        return Hypothesis(mechanism, result, answer, deviation, 0.0, slack, remainder, may_overflow)

    @cached_property
    def _stated_hypothesis(self) -> Hypothesis:
        hypothesis = self._chain_model(self.stated, self.operation)
        # The formula assumes that no term is lost whole, which narrow additions soon break.
        return self.refined(hypothesis) if self.adds_narrowly(self.stated) else hypothesis

    def _printing_deviation(self) -> Array:
        """The deviation that comes of each input's being anywhere in the interval that prints as it."""
        factors = factors_of(self.operation.terms)
        deviation = np.zeros(())
        for i, factor in enumerate(factors):
            widths = np.broadcast_to(printed_width(factor), factor.shape)
            deviation = np.hypot(deviation, sum_estimate.norms([*factors[:i], widths, *factors[i + 1 :]]))
        if self.operation.start is not None:
            deviation = np.hypot(deviation, printed_width(self.operation.start))
        return self._shaped(deviation / math.sqrt(3) / self.operation.task.divisor)

    def _with_inputs_in(self, rounding: Narrowing) -> tuple[Summation, tuple[Array, Array | float]]:
        if self._narrowed is None or self._narrowed[0] != rounding:
            if isinstance(rounding, BlockFormat):
                problem = with_inputs_in_blocks(self.operation, rounding)
            else:
                problem = with_inputs_in(self.operation, rounding)
            self._narrowed = rounding, problem, self._answer(problem)
        return self._narrowed[1:]

    def _problem(self, mechanism: Mechanism) -> Summation:
        """The computation that a mechanism stands for."""
        if (narrowing := _narrowing(mechanism)) is not None:
            return self._with_inputs_in(narrowing)[0]
        if mechanism.narrows_additions:
            return varied(self.operation, arithmetic=self.operation.working.replace(format=mechanism.format))
        return self.operation

    def _applies(self, mechanism: Mechanism) -> bool:
        multiplies = self.operation.task.multiplies
        if mechanism.every_input:
            return False  # `hypothesis` allows for c both ways at once.
        if mechanism.cause in (Cause.TENSOR_CORES, Cause.SPLIT):
            settings = self.operation.settings
            return multiplies and (settings.blocks is not None or settings.storage.precision < BINARY32.precision)
        if mechanism.cause is Cause.SIGNS_APART:
            shows_low_bits = self.operation.settings.result_format.holds(self.operation.working.format)
            return shows_low_bits and self.operation.start is None and not self.operation.task.averages
        if mechanism.cause is Cause.FLUSHED_INPUTS:
            sizes = map(np.abs, factors_of(self.operation.terms))
            return multiplies and any(np.any((x > 0) & (x < float(mechanism.format.min_normal))) for x in sizes)
        if mechanism.cause is Cause.NARROW_INPUTS_ON_CORES:
            return multiplies and mechanism.format != BINARY32
        if mechanism.inputs is not None and not multiplies:
            # Only matrix units use tf32 or truncate their inputs.
            return mechanism.format != TF32 and mechanism.inputs.mode.ties_to_even
        return mechanism.cause not in (Cause.OWN_INTERMEDIATES, Cause.NARROW_INTERMEDIATES, Cause.POSSIBLE_SPLIT)

    def hypothesis(self, mechanism: Mechanism) -> Hypothesis | None:
        if not self._applies(mechanism):
            return None
        if mechanism.narrows_additions:
            return self.refined(self._chain_model(mechanism, self._problem(mechanism)))
        hypothesis = replace(self._stated_hypothesis, mechanism=mechanism)
        if mechanism.cause is Cause.PRINTED_INPUTS:
            return replace(hypothesis, deviation=np.hypot(hypothesis.deviation, self._printing_deviation()))
        if (narrowing := _narrowing(mechanism)) is not None:
            answer, remainder = self._with_inputs_in(narrowing)[1]
            slack = hypothesis.slack
            if mechanism.inputs is not None and not mechanism.is_tf32 and self.operation.start is not None:
                slack = slack + np.abs(
                    finite(operate("convert", (np.asarray(self._start),), mechanism.inputs) - self._start)
                )
            return replace(hypothesis, answer=answer, remainder=remainder, slack=slack, runs=None)
        return hypothesis

    def answers_under(self, mechanism: Mechanism, at: Array) -> Array | None:
        if mechanism.inputs is None or not self._applies(mechanism):
            return None
        return _sums(with_inputs_in(selected(self.operation, at), mechanism.inputs))[0]

    # The measurement

    def _outputs_within(self, terms: int) -> int:
        return max(terms // max(self.operation.n, 1), MANY_OUTPUTS)

    def _noise(self, mechanism: Mechanism, at: Array) -> SumNoise:
        """What real chains show at some outputs. Several results of one sum all ask the same."""
        problem, narrowing = self._problem(mechanism), _narrowing(mechanism)
        key = narrowing, problem.working, at.tobytes()
        if key not in self._measured:
            # Narrower inputs leave the additions as wide as they were, and the formula stands for the shuffles.
            self._measured[key] = measure_noise(selected(problem, at), MOST if narrowing is None else FEWEST)
        return self._measured[key]

    def refined(self, hypothesis: Hypothesis, doubted: Fit | None = None) -> Hypothesis:
        problem = self._problem(hypothesis.mechanism)
        if doubted is not None and hypothesis.mechanism.cause is Cause.SPLIT:
            return self._candidates_for(hypothesis.mechanism).splits.hypothesis(doubted)
        if doubted is not None and hypothesis.mechanism.cause is Cause.SIGNS_APART:
            return self._with_signs_apart(doubted)
        if doubted is not None:
            return self._refined_in_doubt(problem, doubted)
        if hypothesis.runs is not None or not problem.n:
            return hypothesis
        at = spread(math.prod(self.shape), self._outputs_within(SAMPLE_TERMS))
        noise = self._noise(hypothesis.mechanism, at)
        # What most of the sample shows is taken to hold for the other outputs, as on constant data.
        typical = np.median(finite(noise.bias / np.asarray(hypothesis.deviation).flat[at]))
        return _with_noise(replace(hypothesis, bias=typical * hypothesis.deviation), at, noise)

    def _with_signs_apart(self, fit: Fit) -> Hypothesis:
        """The noise of two large sums that cancel, if the result's low bits are zero, as such a difference's are."""
        hypothesis, fmt = fit.hypothesis, self.operation.working.format
        if fit.explains_most:
            return hypothesis  # It would have moved them all.
        half = finite(self._magnitudes - np.abs(hypothesis.answer)) / 2
        # The smaller of the two sums may itself have been rounded down, past a power of two.
        if np.any(finite(np.fmod(fit.observation.values, spacing(0.99 * half, fmt)))):
            return hypothesis
        deviation = sum_estimate.chain_deviation(half, self._norm, self._count, 0.0, fmt)
        return replace(hypothesis, deviation=np.hypot(hypothesis.deviation, finite(deviation)))

    def _worst_case(self, problem: Summation) -> Array:
        """An error that no order reaches, even if it truncates or flushes."""
        fmt = problem.working.format
        flushed = problem.n * float(fmt.min_normal)
        each = 2.0**-fmt.fraction_bits * self._magnitude_bound
        return np.asarray(((self._count + 1) * each + flushed) / max(problem.task.divisor, 1))

    def _worth_running(self, problem: Summation, fit: Fit) -> Array:
        """The outputs in doubt that some order could yet account for, the worst first."""
        hypothesis = fit.hypothesis
        if hypothesis.mechanism.on_cores and problem.settings.storage.width <= 8:
            return fit.in_doubt  # Cores for 8-bit inputs keep only about 14 bits of their sums.
        reach = TENSOR_CORE_NOISE * fit.limits[0] if hypothesis.mechanism.on_cores else self._worst_case(problem)
        reachable = np.asarray((fit.distance <= reach) | hypothesis.may_overflow)
        if hypothesis.mechanism.lower and np.mean(reachable) < 1 / 2:
            return np.zeros(0, np.intp)
        at = fit.in_doubt
        at = at[reachable.flat[at]]
        return at if hypothesis.runs is None or hypothesis.mechanism.on_cores else at[~np.isin(at, hypothesis.runs.at)]

    def _refined_in_doubt(self, problem: Summation, fit: Fit) -> Hypothesis:
        hypothesis = fit.hypothesis
        doubtful = self._worth_running(problem, fit)
        if not doubtful.size or not problem.n:
            return hypothesis
        on_cores = hypothesis.mechanism.on_cores and problem.task.multiplies

        def measure(at: Array) -> SumNoise:
            if not on_cores:
                return self._noise(hypothesis.mechanism, at)
            # Truncation is so wide that a few outputs could fall inside by chance, so they must match a device.
            required = fit.observation.at(at) if fit.outputs < MANY_OUTPUTS else None
            return core_noise(selected(problem, at), hypothesis.result, required)

        def cleared(at: Array, noise: SumNoise) -> Array:
            distance = finite(fit.distance.flat[at])
            return np.asarray(distance <= limits(noise.deviation, noise.bias, fit.outputs)[0] + fit.limits[0].flat[at])

        at = doubtful[np.union1d(np.arange(min(TRIAL_OUTPUTS, len(doubtful))), spread(len(doubtful), TRIAL_OUTPUTS))]
        noise = measure(at)
        if np.mean(cleared(at, noise)) < 1 / 2:
            return _with_noise(hypothesis, at, noise)
        rest = doubtful[~np.isin(doubtful, at)]
        more, untried = np.split(rest, [self._outputs_within(DOUBT_TERMS)])
        if more.size:
            at, noise = np.concatenate([at, more]), joined(noise, measure(more))

        # The untried outputs are less far off than the tried ones, and are allowed what those were.
        deviation = np.asarray(hypothesis.deviation)
        allowed = finite(limits(noise.deviation, noise.bias, fit.outputs)[0] / deviation.flat[at])
        bias = np.array(np.broadcast_to(hypothesis.bias, self.shape))
        if on_cores:
            bias = np.asarray(np.maximum(bias, np.median(allowed) * deviation))
        largest = allowed[cleared(at, noise)].max(initial=0)
        bias.flat[untried] = np.maximum(bias.flat[untried], largest * deviation.flat[untried])
        return _with_noise(replace(hypothesis, bias=bias), at, noise)

    # What a report adds

    def matches(self, fit: Fit) -> Matches:
        mechanism = fit.hypothesis.mechanism
        problem = self._problem(mechanism)
        if not fit.explains and np.any(finite(fit.distance) > self._worst_case(problem)):
            return Matches()
        candidates = self._candidates_for(mechanism)
        return candidates.splits.added_to(candidates.matching(fit), fit)

    def _candidates_for(self, mechanism: Mechanism) -> Candidates:
        problem = self._problem(mechanism)
        key = _narrowing(mechanism), problem.working
        if key not in self._candidates:
            self._candidates[key] = Candidates(problem)
        return self._candidates[key]

    def block_formats(self, stated: Fit) -> Iterable[BlockFormat]:
        return likely_block_formats(self.operation, stated, TENSOR_CORE_NOISE)

    def suspects(self, fit: Fit) -> list[str]:
        found = term_suspects(self._problem(fit.hypothesis.mechanism), fit)
        if not found and self.operation.settings.blocks is not None and not fit.explains_most:
            return ["the inputs were quantized another way: leave out the storage, and every block format is tried"]
        return found

    def _one(self, problem: Summation, at: tuple[int, ...]) -> Summation:
        return selected(problem, np.array([np.ravel_multi_index(at, self.shape) if at else 0]))

    def stall(self, fit: Fit, at: tuple[int, ...]) -> Stall | None:
        return find_stall(self._one(self._problem(fit.hypothesis.mechanism), at), (0,), float(fit.error[at]))

    def exact_at(self, at: tuple[int, ...]) -> Exact:
        return self._one(self.operation, at).exact

    def bounds(self) -> tuple[float, float]:
        """Bounds grow with the terms' magnitudes and with the answer, so only the largest of each are worked out."""
        result = Arithmetic(self.operation.settings.result_format)
        right = np.ravel(operate("convert", (self._stated_answer[0],), result))
        in_range = np.isfinite(right)
        if not in_range.any():
            return np.inf, np.inf
        sizes = (np.ravel(self._magnitudes + np.abs(self._start)), np.abs(right))
        at = np.unique([np.argmax(np.where(in_range, size, -1)) for size in sizes])
        problem = selected(self.operation, at)
        if self.stores_inexactly:
            problem = replace(problem, storage_error=self._shaped(self.operation.storage_error()).flat[at].copy)
        bounds = bounds_for(problem, 0, right[at], lambda: np.zeros(()))
        return float(np.max(bounds.worst_case.value)), float(np.max(bounds.probabilistic.value))


def _with_noise(hypothesis: Hypothesis, at: Array, noise: SumNoise) -> Hypothesis:
    """A hypothesis with what real orders showed at some outputs."""
    shape = hypothesis.answer.shape
    deviation = np.array(np.broadcast_to(hypothesis.deviation, shape))
    bias = np.array(np.broadcast_to(hypothesis.bias, shape))
    # Where a sum stalls, its running sum is far smaller than the formula took it to be.
    deviation.flat[at] = np.where(noise.stalled, noise.deviation, np.maximum(noise.deviation, deviation.flat[at]))
    bias.flat[at] = np.maximum(noise.bias, bias.flat[at])
    runs = Runs(at, noise.totals, noise.stalled)
    if hypothesis.runs is not None and not hypothesis.mechanism.on_cores:
        runs = hypothesis.runs.joined(runs)
    return replace(hypothesis, deviation=deviation, bias=bias, runs=runs)
