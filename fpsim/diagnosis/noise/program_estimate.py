"""A quick estimate of a program's noise: one run in float64, on arrays that carry each value's errors with it.

An element has a *deviation*, the standard deviation of its random errors, and a *bias*, the most that its one-sided
errors add up to. A step passes on its operands' errors, scaled by its slope, and adds its own rounding. Errors are
taken to be independent, which is close to the truth for a few steps. program_runs.py measures a longer program.
"""

from __future__ import annotations

import math
from collections import deque
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Self

import numpy as np

from fpsim import rng
from fpsim.array.adders.calculator import Calculator, values_of
from fpsim.array.containers import Array, chunk_indices, pieces
from fpsim.array.rounding.operations import operate
from fpsim.array.rounding.random_bits import uniform
from fpsim.compute.programs.axes import Shape, count_along, merged
from fpsim.compute.programs.base import ProgramArray
from fpsim.compute.programs.double import on_host
from fpsim.diagnosis.fits import typical_size
from fpsim.diagnosis.noise.addition_errors import (
    EVEN,
    addition_errors,
    largest_size,
    merge_deviation,
    product_terms,
    root_sum_square,
    summed_terms,
    unit_of,
)
from fpsim.diagnosis.noise.step_errors import is_exact, rounding_error, slope_of, underflow_error
from fpsim.ieee.arithmetic import Arithmetic
from fpsim.ieee.formats import Format

BASIC = frozenset(("add", "sub", "mul", "div", "sqrt", "fma"))
# A library's exp or tanh is not correctly rounded. It errs as much as this many roundings of random sign.
LIBRARY_ROUNDINGS = 8
# lgamma and digamma are differences of terms that are this large, however small the result.
GAMMA_TERMS = 8
# A value is taken to lie within this many deviations of the reference, for slopes and for choices near a tie.
REACH_DEVIATIONS = 5
# A difference cancels deeply if its operands are this many times larger than it, and than a typical one.
DEEP_CANCELLATION = 256
KEPT_DIFFERENCES = 4
# Only this many choices of a run lean, so that a loop which waits for convergence still ends.
LEANING_CHOICES = 1000
# A parallel scan carries one running total from each block of at least this many terms to the next.
SCAN_BLOCK = 32
# A product is taken a few columns at a time, so that the second factor's temporaries have this many elements.
TILE_ELEMENTS = 2**21
# A larger step or sum is taken in segments of about this many elements, since each has a dozen temporaries.
SEGMENT_ELEMENTS = 2**18
# A sum's segments are at least this long, however many sums there are.
SHORTEST_SEGMENT = 1024


@dataclass
class Counts:
    """What one run came across. `elements` adds up the sizes of its steps, and `terms` those of its sums."""

    steps: int = 0
    elements: int = 0
    largest_step: int = 0
    terms: int = 0
    products: int = 0
    longest_product: int = 0
    scans: int = 0
    choices: int = 0
    near_ties: int = 0
    deep_cancellations: int = 0


@dataclass
class Conditions:
    """How a program is taken to be computed, for one run.

    Every step rounds in `arithmetic`. With `intermediates`, its result is then kept in that narrower format, though
    a sum still accumulates in `arithmetic`. With `factors`, a matrix product first rounds its factors so, and
    with `merges` it is cut into slices, whose sums are merged in that format. A choice that rounding could decide
    either way is a *near tie*: a `lean` of 1 or -1 pushes all those up or down, and any other but 0 is a seed that
    pushes each its own way.
    """

    arithmetic: Arithmetic
    intermediates: Format | None = None
    factors: Arithmetic | None = None
    merges: Format | None = None
    on_cores: bool = False
    lean: int = 0

    counts: Counts = field(default_factory=Counts)
    # The latest differences that cancelled deeply, each with the size of its operands.
    cancelled: deque[tuple[Array, Array]] = field(default_factory=lambda: deque(maxlen=KEPT_DIFFERENCES))

    def again(self, lean: int = 0) -> Conditions:
        """The same conditions, for a new run."""
        return Conditions(self.arithmetic, self.intermediates, self.factors, self.merges, self.on_cores, lean)

    def narrowed(self, fmt: Format | None) -> Conditions:
        """The conditions of some steps of this run, which round in a narrower format."""
        if fmt is None or fmt.holds(self.arithmetic.format):
            return self
        return replace(self, arithmetic=Arithmetic(fmt))

    def array(self, values: Array, deviation: Array | float = 0.0) -> NoisyArray:
        """An input, copied, and how far it may be off."""
        shape = np.shape(values)
        errors = np.full(shape, deviation) if np.any(deviation) else np.zeros(shape), np.zeros(shape)
        return NoisyArray(self, np.array(values, dtype=np.float64), *errors, np.zeros(shape, dtype=bool))

    @property
    def kept(self) -> Arithmetic:
        """What a step's result is last rounded in."""
        return Arithmetic(self.intermediates) if self.intermediates else self.arithmetic

    @property
    def largest(self) -> float:
        """Past this, a step overflows."""
        return float(self.kept.format.max_finite)


def _looped_cumsum(values: Array, arithmetic: Arithmetic) -> Array:
    """The running sums along the last axis, as a plain loop rounds them."""
    calculator = Calculator(arithmetic)
    terms = calculator.leaves(operate("convert", (np.moveaxis(values, -1, 0),), Arithmetic(arithmetic.format)))
    totals = calculator.scan(terms, calculator.zeros(terms.shape[1:]), len(terms))
    return np.moveaxis(values_of(totals), 0, -1)


def _no_nan(values: Array | float) -> Array:
    """An error that is zero times infinity is none."""
    return np.asarray(np.fmax(values, 0.0))


class NoisyArray(ProgramArray):
    """`overflows` marks the elements on whose way some step passed the range of its format."""

    def __init__(self, conditions: Conditions, *parts: Array) -> None:
        self.conditions = conditions
        self.parts = tuple(np.asarray(part) for part in parts)
        self.values, self.deviation, self.bias, self.overflows = self.parts

    def with_parts(self, *parts: Array) -> Self:
        return type(self)(self.conditions, *parts)

    def constant(self, values: Array) -> Self:
        return self.with_parts(*self.conditions.array(values).parts)

    @property
    def reach(self) -> Array:
        """How far off each value can plausibly be."""
        return np.asarray(REACH_DEVIATIONS * self.deviation + self.bias)

    def _result(self, values: Array, deviation: Array, bias: Array, overflows: Array) -> Self:
        """A step's result, as it is kept for the next."""
        finite = np.isfinite(values)
        overflows = overflows | (finite & (np.abs(values) > self.conditions.largest))
        if self.conditions.intermediates is not None:
            deviation = np.hypot(deviation, EVEN * rounding_error(values, Arithmetic(self.conditions.intermediates)))
        return self.with_parts(values, *(np.where(finite, _no_nan(e), 0.0) for e in (deviation, bias)), overflows)

    # Elementwise steps

    def _count(self, size: int) -> None:
        counts = self.conditions.counts
        counts.steps += 1
        counts.elements += size
        counts.largest_step = max(counts.largest_step, size)

    def apply(self, name: str, *operands: Self) -> Self:
        if name in ("mul", "div", "fma") and operands[0].values is not operands[1].values:
            operands = tuple(x._multiplied_out() for x in operands)
        before = self.conditions.counts.deep_cancellations
        result = self._in_segments(name, operands)
        self._count(result.size)
        if self.conditions.counts.deep_cancellations > before and operands[0].shape != operands[1].shape:
            self.conditions.cancelled.append((result.values, operands[0].values))
        return result

    def _multiplied_out(self) -> Self:
        """A factor that is a difference. Where many x share an m, a kernel may compute (x - m) * s as x * s - m * s."""
        for difference, size in self.conditions.cancelled:
            if difference.size == self.size and np.may_share_memory(difference, self.values):
                error = np.broadcast_to(rounding_error(size, self.conditions.arithmetic), difference.shape)
                deviation = np.maximum(self.deviation, error.reshape(self.shape))
                return self.with_parts(self.values, deviation, self.bias, self.overflows)
        return self

    def _in_segments(self, name: str, operands: Sequence[Self]) -> Self:
        shape = np.broadcast_shapes(*(x.shape for x in operands))
        if math.prod(shape) <= SEGMENT_ELEMENTS:
            return self._step(name, operands)
        whole: list[Any] = [np.broadcast_to(x, shape) for x in operands]
        result = self.with_parts(*(np.zeros(shape, part.dtype) for part in self.parts))
        for at in chunk_indices(shape, SEGMENT_ELEMENTS):
            for part, new in zip(result.parts, self._step(name, [x[at] for x in whole]).parts, strict=True):
                if part is result.values or new.any():  # Zeros that are never written take no memory.
                    part[at] = new
        return result

    def _step(self, name: str, operands: Sequence[Any]) -> Self:
        arithmetic = self.conditions.arithmetic
        values = [operand.values for operand in operands]
        result = on_host(name, *values)
        exact = is_exact(name, values, result, arithmetic)
        deviation, bias = self._own_errors(name, result if exact is None else np.where(exact, 0.0, result))
        if name in ("mul", "fma"):
            # Where both factors are near zero, the product of their errors is all there is.
            deviation = np.hypot(deviation, _no_nan(operands[0].reach * operands[1].deviation))
            if operands[1].bias.any():
                bias = bias + _no_nan(operands[0].reach * operands[1].bias)
        overflows = np.isinf(result) & all(np.isfinite(x).all() for x in values)
        deep = self._cancels_deeply(values[0], result) if name in ("add", "sub") else None
        as_written = exact if deep is None else deep if exact is None else deep | exact
        for which, operand in enumerate(operands):
            # An operand is rounded once more, since a kernel may rearrange the algebra. No sound one does so where that
            # would lose most digits, as x - (max + log(sum)) does in log_softmax when x is large.
            again = EVEN * rounding_error(operand.values, arithmetic)
            again = again if as_written is None else np.where(as_written, 0.0, again)
            uncertain = np.hypot(operand.deviation, again)
            slope = slope_of(name, values, which, REACH_DEVIATIONS * uncertain + operand.bias, result)
            deviation = np.hypot(deviation, _no_nan(slope * uncertain))
            if operand.bias.any():
                bias = bias + _no_nan(slope * operand.bias)
            if operand.overflows.any():
                overflows = overflows | operand.overflows
                bias = bias + self._absorbed_overflow(name, values, which, result)
        return self._result(result, deviation, bias, overflows)

    def _cancels_deeply(self, operand: Array, result: Array) -> Array | None:
        """Where a sum or a difference is far smaller than its operands, or None if it is nowhere."""
        allowed = np.abs(operand) / DEEP_CANCELLATION
        deep = allowed > np.abs(result)
        if not deep.any() or not (deep := deep & (allowed > typical_size(result))).any():
            return None
        self.conditions.counts.deep_cancellations += 1
        return np.asarray(deep)

    def _own_errors(self, name: str, result: Array) -> tuple[Array, Array]:
        """The deviation and the bias of a step's own rounding."""
        arithmetic = self.conditions.arithmetic
        # Libraries find erf as one minus something, so its error is absolute.
        size = np.sign(result) * (np.abs(result) < 1) if name == "erf" else result
        error = rounding_error(np.abs(result) + GAMMA_TERMS if name in ("lgamma", "digamma") else size, arithmetic)
        directed = not arithmetic.mode.nearest and not arithmetic.stochastic
        bias = error if directed else np.zeros(result.shape)
        if name in BASIC:
            return EVEN * error, bias
        if name in ("exp", "exp2"):
            # A fast exp gives zero where its result would be subnormal, or nearly so.
            bias = bias + np.where(result < 2 * float(arithmetic.format.min_normal), result, 0.0)
        return EVEN * math.sqrt(LIBRARY_ROUNDINGS) * error, bias

    def _absorbed_overflow(self, name: str, values: list[Array], which: int, result: Array) -> Array:
        """How far a result moves if an operand too large for its format is infinite, where it is then finite."""
        operand = values[which]
        infinite = np.where(np.abs(operand) > self.conditions.largest, operand * np.inf, operand)
        moved = np.abs(on_host(name, *values[:which], infinite, *values[which + 1 :]) - result)
        return np.asarray(np.where(np.isfinite(moved), moved, 0.0))

    def _rounded_in(self, arithmetic: Arithmetic) -> Self:
        """Each value is really rounded. One that could round to either neighbour is uncertain by their distance."""

        def rounded(values: Array) -> Array:
            return operate("convert", (values,), arithmetic).astype(np.float64)

        values = rounded(self.values)
        if not self.deviation.any():
            return self.with_parts(values, *(np.zeros(self.shape, part.dtype) for part in self.parts[1:]))
        apart = np.fmax(rounded(self.values + self.reach) - values, values - rounded(self.values - self.reach))
        # Where the errors are larger than the spacing, they pass through.
        deviation = np.minimum(_no_nan(apart), np.hypot(self.deviation, rounding_error(values, arithmetic)))
        return self.with_parts(values, deviation, self.bias.copy(), self.overflows | np.isinf(apart))

    def rounded(self, fmt: Format) -> Self:
        return self.copy() if fmt.holds(self.conditions.arithmetic.format) else self._rounded_in(Arithmetic(fmt))

    def kept(self, fmt: Format) -> Self:
        """The rounding may not happen, so it is noise. An exact value that the format holds has none."""
        if fmt.holds(self.conditions.arithmetic.format):
            return self.copy()
        into = Arithmetic(fmt)
        exact = (self.reach == 0) & (operate("convert", (self.values,), into) == self.values)
        deviation = np.hypot(self.deviation, np.where(exact, 0.0, EVEN * rounding_error(self.values, into)))
        overflows = self.overflows | (np.isfinite(self.values) & (np.abs(self.values) > float(fmt.max_finite)))
        return self.with_parts(self.values.copy(), deviation, self.bias.copy(), overflows)

    def _narrowed(self, fmt: Format | None, in_turn: bool) -> Self:
        conditions = self.conditions.narrowed(fmt)
        return self if conditions is self.conditions else type(self)(conditions, *self.parts)

    def mixed(self) -> Self:
        """Weights of both signs make one-sided errors random.

        Their worst case would multiply at every layer or time step, until it excused any result.
        """
        return self.with_parts(self.values, np.hypot(self.deviation, self.bias), np.zeros(self.shape), self.overflows)

    # Choices

    def _leaning(self, near_tie: Array) -> Array | int:
        """Which way to push each element of a choice, of which some may be near a tie."""
        counts, lean = self.conditions.counts, self.conditions.lean
        counts.choices += 1
        if not near_tie.any():
            return 0
        counts.near_ties += 1
        if abs(lean) <= 1 or counts.near_ties > LEANING_CHOICES:
            return lean if counts.near_ties <= LEANING_CHOICES else 0
        draws = uniform(rng.stream(lean, rng.Purpose.SAMPLE, counts.near_ties), near_tie.size)
        return np.where(draws < 1 / 2, 1, -1).reshape(near_tie.shape)

    def compared(self, name: str, other: Self) -> Array:
        if name in ("equal", "not_equal"):
            return super().compared(name, other)
        reach = self.reach + other.reach
        lean = self._leaning(np.abs(self.values - other.values) < reach)
        return np.asarray(getattr(np, name)(self.values + lean * reach if np.any(lean) else self.values, other.values))

    def stepped(self, name: str) -> Self:
        step = getattr(np, name)
        lean = self._leaning(step(self.values - self.reach) < step(self.values + self.reach))
        return self.constant(step(self.values + lean * self.reach if np.any(lean) else self.values))

    def _contenders(self, axis: int | None) -> Array:
        """The elements that could be the largest."""
        return np.asarray(self.values + self.reach >= (self.values - self.reach).max(axis, keepdims=True))

    def argmax(self, axis: int | None = None, *, keepdims: bool = False) -> Any:
        """Near a tie, a run that leans takes the runner-up."""
        best = np.argmax(self.values, axis, keepdims=True)
        places = np.arange(self.size).reshape(self.shape) if axis is None else np.indices(self.shape, sparse=True)[axis]
        rivals = self._contenders(axis) & (places != best) & self.reach.any()
        if np.any(lean := self._leaning(rivals)):
            rivals = rivals & (np.ndim(lean) == 0 or lean > 0)
            runner_up = np.argmax(np.where(rivals, self.values, -np.inf), axis, keepdims=True)
            best = np.where(rivals.any(axis, keepdims=True), runner_up, best)
        return best if keepdims else best.squeeze(axis)[()]

    def argmin(self, axis: int | None = None, *, keepdims: bool = False) -> Any:
        return self.negated().argmax(axis, keepdims=keepdims)

    def largest(self) -> Self:
        contenders = self._contenders(-1)
        errors = (np.where(contenders, part, 0.0).max(-1) for part in (self.deviation, self.bias))
        return self.with_parts(self.values.max(-1), *errors, np.asarray(self.overflows.any(-1)))

    # Sums. The terms' errors may be independent, or share a factor, or share an offset; the largest total counts.

    def _shared_error(self) -> Array:
        """The errors, if they all come from one factor.

        Narrow intermediates round each term on its own. If they all round alike, the sum is off by one more such
        rounding, which it is given anyway.
        """
        if self.conditions.intermediates is not None:
            return np.zeros(self.shape)
        return np.asarray(self.deviation * np.sign(self.values))

    def sum_over(self, axes: Shape) -> Self:
        return self._sum(axes, squared=False)

    def sum_of_squares(self, axis: Any, keepdims: bool) -> Self:
        return self._reduced(lambda axes: self._sum(axes, squared=True), axis, keepdims)

    def _sum(self, axes: Shape, squared: bool) -> Self:
        arithmetic = self.conditions.arithmetic
        x = merged(self, axes)
        self.conditions.counts.terms += x.size
        self._count(x.size)
        length = max(x.shape[-1], 1)
        step = max(SEGMENT_ELEMENTS * length // max(x.size, 1), SHORTEST_SEGMENT)
        segments = [x[..., at] for at in pieces(length, step)]

        def values() -> Iterator[Array]:
            return (np.square(each.values) if squared else each.values for each in segments)

        unit = unit_of(np.concatenate([largest_size(each, -1) for each in values()], -1), -1)
        terms = summed_terms(lambda: (each / unit for each in values()), arithmetic)
        deviation, bias = (error * unit[..., 0] for error in addition_errors(terms, arithmetic))
        totals = [(self._in_segments("mul", (each, each)) if squared else each)._totals() for each in segments]
        stacked = (np.stack(each, -1) for each in zip(*totals, strict=True))
        total, sizes, apart, shared, least, biases, overflows = stacked
        inherited = [root_sum_square(apart), np.abs(shared.sum(-1)), least.min(-1) * terms.length]
        deviation = np.hypot(deviation, np.max(inherited, 0))
        if arithmetic.flush_subnormals:
            bias = bias + terms.length * underflow_error(arithmetic)
        overflows = overflows.any(-1) | (sizes.sum(-1) > float(arithmetic.format.max_finite))
        return self._result(total.sum(-1), deviation, bias + biases.sum(-1), overflows)

    def _totals(self) -> tuple[Any, ...]:
        """Along the last axis: the values, their sizes, their three kinds of error, their bias, and any overflow."""
        errors = [np.zeros(self.shape[:-1])] * 3
        if self.deviation.any():
            errors = [root_sum_square(self.deviation), self._shared_error().sum(-1), self.deviation.min(-1)]
        return self.values.sum(-1), np.abs(self.values).sum(-1), *errors, self.bias.sum(-1), self.overflows.any(-1)

    def mean_over(self, axes: Shape) -> Self:
        """A running mean, as in Welford's method, divides every term, and each quotient may underflow."""
        mean = super().mean_over(axes)
        lost = count_along(axes, self.shape) * underflow_error(self.conditions.arithmetic) / 2
        return self.with_parts(mean.values, mean.deviation, mean.bias + lost, mean.overflows)

    def cumsum_along(self, axis: int) -> Self:
        arithmetic = self.conditions.arithmetic
        x = self.swapaxes(axis, -1)
        self.conditions.counts.terms += x.size
        self.conditions.counts.scans += 1
        self._count(x.size)
        unit = unit_of(x.values, -1)
        totals = x.values.cumsum(-1)
        squares = np.square(x.values / unit).cumsum(-1) + np.square(totals / unit)
        running = np.square(totals / unit).cumsum(-1)
        levels = np.log2(np.arange(1, x.shape[-1] + 1))
        deviation = EVEN * arithmetic.unit_roundoff * np.sqrt(running + levels * squares) * unit
        if self.conditions.intermediates is not None:
            # A parallel scan keeps its partial sums, at each level of a tree and from each block to the next.
            roundoff = Arithmetic(self.conditions.intermediates).unit_roundoff
            deviation = np.hypot(deviation, EVEN * roundoff * np.sqrt(running / SCAN_BLOCK + levels * squares) * unit)
        # The loop itself shows the bias, since its order is the only chain that a scan can use.
        looped = _looped_cumsum(x.values, arithmetic)
        strayed = np.fmax.accumulate(np.where(np.isfinite(looped), np.abs(looped - totals), 0.0), -1)
        overflows = np.logical_or.accumulate(x.overflows | (np.abs(totals) > self.conditions.largest), -1)
        deviation = np.hypot(deviation, x.deviation.cumsum(-1))
        return self._result(totals, deviation, strayed + x.bias.cumsum(-1), overflows).swapaxes(axis, -1)

    def product(self, b: Self, c: Self | None) -> Self:
        self.conditions.counts.products += 1
        self.conditions.counts.longest_product = max(self.conditions.counts.longest_product, self.shape[-1])
        a, b = self._multiplied_out()._as_factor(), b._multiplied_out()
        columns = max(TILE_ELEMENTS * b.shape[-1] // max(b.size, 1), 1)
        tiles = [
            a._tile_product(b[..., tile]._as_factor(), None if c is None else c[..., tile])
            for tile in pieces(max(b.shape[-1], 1), columns)
        ]
        result = self.joined(lambda *parts: np.concatenate(parts, axis=-1), *tiles)
        self._count(result.size)
        return result

    def _as_factor(self) -> Self:
        """A factor is really rounded. A computed one also gains noise, since a kernel may scale it first."""
        into = self.conditions.factors
        if into is None:
            return self
        if not self.deviation.any():
            return self._rounded_in(into)
        values = operate("convert", (self.values,), into).astype(np.float64)
        deviation = np.hypot(self.deviation, EVEN * rounding_error(self.values, Arithmetic(into.format)))
        return self.with_parts(values, deviation, self.bias, self.overflows)

    def _tile_product(self, b: Self, c: Self | None) -> Self:
        arithmetic = self.conditions.arithmetic
        row_unit = unit_of(self.values, -1)
        column_unit = unit_of(b.values, -2)
        unit = row_unit * column_unit
        start = 0.0 if c is None else c.values / row_unit / column_unit
        terms = product_terms(self.values / row_unit, b.values / column_unit, start, arithmetic)
        values = self.values @ b.values
        self.conditions.counts.terms += values.size * terms.length
        deviation, bias = (error * unit for error in addition_errors(terms, arithmetic, self.conditions.on_cores))
        if self.conditions.merges is not None:
            deviation = np.hypot(deviation, merge_deviation(terms, self.conditions.merges) * unit)
        # Products that underflow may all round the same way.
        bias = bias + terms.length * underflow_error(arithmetic) / 2
        from_a = self._passed_on(b.values)
        from_b = [error.swapaxes(-1, -2) for error in b.mT._passed_on(self.mT.values)]
        deviation = np.hypot(deviation, np.hypot(from_a[0], from_b[0]))
        bias = bias + from_a[1] + from_b[1]
        overflows = self.overflows.any(-1, keepdims=True) | b.overflows.any(-2, keepdims=True)
        overflows = overflows | (np.sqrt(terms.length * terms.squares) * unit > float(arithmetic.format.max_finite))
        product = self._result(values, deviation, bias, overflows)
        return product if c is None else self._in_segments("add", (product, c))

    def _passed_on(self, other: Array) -> tuple[Array, Array]:
        """The deviation and the bias that self @ other takes from self."""
        deviation = bias = np.zeros((1, 1))
        if self.deviation.any():
            row_unit = unit_of(self.deviation, -1)
            column_unit = unit_of(other, -2)
            variance = np.square(self.deviation / row_unit) @ np.square(other / column_unit)
            shared_factor = np.abs(self._shared_error() @ other)
            shared_offset = self.deviation.min(-1, keepdims=True) * np.abs(other.sum(-2, keepdims=True))
            deviation = np.maximum(np.sqrt(variance) * row_unit * column_unit, np.maximum(shared_factor, shared_offset))
        if self.bias.any():
            bias = self.bias @ np.abs(other)
        return deviation, bias
