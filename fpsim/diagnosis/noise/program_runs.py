"""A program's noise, measured by running it many times with rounding errors drawn at random.

The estimate (program_estimate.py) adds variances as if no two errors ever met again. In a long program they do: they
cancel in x - mean(x) and in Adam's m / sqrt(v), and build on each other in an unstable recurrence. So the estimate can
be out by many powers of ten. Here each step is run in float64 on several copies of its operands, and each copy's result
is moved by a random error, as large as the estimate says that this step alone can make. The spread of the copies at the
end is the noise. This is Monte Carlo arithmetic, with one draw for a whole sum, so a matrix product still runs on BLAS.
"""

from __future__ import annotations

import copy
import math
from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace
from typing import Any, Self

import numpy as np

from fpsim import rng
from fpsim.array.containers import Array
from fpsim.array.rounding.operations import operate
from fpsim.array.rounding.random_bits import consecutive_bits
from fpsim.compute.programs.axes import Shape, count_along
from fpsim.compute.programs.base import ProgramArray
from fpsim.compute.programs.double import DoubleArray, on_host
from fpsim.diagnosis.fits import finite
from fpsim.diagnosis.noise.addition_errors import EVEN, root_sum_square
from fpsim.diagnosis.noise.program_estimate import Conditions, NoisyArray
from fpsim.diagnosis.noise.step_errors import rounding_error
from fpsim.diagnosis.noise.sum_estimate import PLAIN_PRECISION
from fpsim.ieee.arithmetic import Arithmetic
from fpsim.ieee.formats import Format

# The copies that run together. Each takes one byte of an element's 64 random bits.
COPIES = 8
# The value of each byte as a draw, with mean 0 and variance 1.
_DRAWS = (np.arange(256) - 127.5) / (128 * EVEN)
# Where float64's own rounding would swallow the draws, they are made this many times larger.
MAGNIFICATION = 16
# Additions in a loop can round the same way each time, as u += tiny does. So each also errs by this share of a unit
# roundoff, with a sign that is the same throughout a copy.
REPEATED = 0.16


class Draws:
    """The conditions and the random bits of one run."""

    def __init__(self, conditions: Conditions, seed: int) -> None:
        self.conditions = conditions
        self.scale = MAGNIFICATION if conditions.arithmetic.format.precision > PLAIN_PRECISION else 1
        self._key = rng.stream(seed, rng.Purpose.ROUNDING)
        # In a list, since narrowed copies go on counting with this one.
        self._used = [0]

    def _next(self, shape: Shape) -> Array:
        bits = consecutive_bits(self._key, math.prod(shape), self._used[0])
        self._used[0] += len(bits)
        return np.moveaxis(bits.astype("<u8", copy=False).view(np.uint8).reshape(*shape, COPIES), -1, 0)

    def errors(self, estimate: NoisyArray) -> Iterator[Array]:
        """An error for each copy. Half of a bias is drawn for each element, and half for all of them at once."""
        own, shared = self.scale * (estimate.deviation + estimate.bias / 2), None
        if estimate.bias.any():
            shared = self.scale * estimate.bias / 2 * np.sign(estimate.values)
        for each, together in zip(self._next(estimate.shape), self._next(()), strict=True):
            yield own * _DRAWS[each] if shared is None else own * _DRAWS[each] + shared * _DRAWS[together]

    def array(self, estimate: NoisyArray) -> PerturbedArray:
        """An array whose copies are as far apart as the estimate says."""
        exact = not estimate.deviation.any()
        errors = (np.zeros(estimate.shape) for _ in range(COPIES)) if exact else self.errors(estimate)
        return PerturbedArray(self, estimate.values, np.zeros(estimate.shape), *errors)


class PerturbedArray(ProgramArray):
    """The float64 `values`, and how far each copy is from them, in `errors`.

    `unsettled` is a deviation that is drawn afresh for each element that the value goes into. A mean has one, since
    Welford's method subtracts a different running mean from each element. All copies make the same choices.
    """

    def __init__(self, draws: Draws, *parts: Array) -> None:
        self.draws = draws
        self.parts = tuple(np.asarray(part) for part in parts)
        self.values, self.unsettled, *self.errors = self.parts

    def with_parts(self, *parts: Array) -> Self:
        return type(self)(self.draws, *parts)

    @property
    def deviation(self) -> Array:
        """The spread of the copies that are finite."""
        errors = np.stack(self.errors, -1)
        count = np.maximum(np.isfinite(errors).sum(-1), 1)
        return np.asarray(root_sum_square(finite(errors)) / np.sqrt(count) / self.draws.scale)

    def _noisy(self, deviation: Array | None = None) -> NoisyArray:
        none = np.broadcast_to(0.0, self.shape)
        parts = self.values, none if deviation is None else deviation, none, np.broadcast_to(False, self.shape)
        return NoisyArray(self.draws.conditions, *parts)

    def _copy(self, number: int) -> DoubleArray:
        error = self.errors[number]
        return DoubleArray(self.values + error if error.any() else self.values)

    def _step(
        self, step: Callable[..., Any], *operands: Self, own: NoisyArray | None = None, adds: bool = False
    ) -> Self:
        """One step on each copy, plus a draw of its `own` error. That is estimated as if its operands were exact."""
        conditions = self.draws.conditions
        own = step(*(x._noisy() for x in operands)) if own is None else own
        known, errors = np.isfinite(own.values), []
        underflows = (own.values != 0) & (np.abs(own.values) < float(conditions.kept.format.min_normal))
        repeated = adds * REPEATED * self.draws.scale * conditions.kept.unit_roundoff
        for number, drawn in enumerate(self.draws.errors(own)):
            values = step(*(x._copy(number) for x in operands)).parts[0]
            if number % 2 and own.overflows.any():  # A kernel may overflow here, or work in a wider format.
                values = np.where(np.abs(values) > conditions.largest, values * np.inf, values)
            if repeated:
                drawn = drawn + (repeated if number < COPIES / 2 else -repeated) * finite(values) * (own.deviation > 0)
            if underflows.any():  # There a draw can be larger than the value, but no rounding changes a sign.
                drawn = np.where(underflows & (np.sign(values + drawn) != np.sign(values)), -values, drawn)
            errors.append(np.where(known, (values + drawn) - own.values, 0.0))
        return self.with_parts(own.values, np.zeros(own.shape), *errors)

    def constant(self, values: Array) -> Self:
        """Half of the copies round it. A constant errs the same way every time that it is used."""
        values = np.array(values, dtype=np.float64)
        into = Arithmetic(self.draws.conditions.kept.format)
        error = finite(operate("convert", (values,), into) - values)
        errors = (error.copy() if number % 2 else np.zeros(values.shape) for number in range(COPIES))
        return self.with_parts(values, np.zeros(values.shape), *errors)

    def negated(self) -> Self:
        return self.with_parts(-self.values, self.unsettled.copy(), *(-error for error in self.errors))

    def apply(self, name: str, *operands: Self) -> Self:
        def step(*given: Any) -> Any:
            return given[0].apply(name, *given)

        if name not in ("mul", "div") or operands[1].ndim:
            own = step(*(x._noisy(x.unsettled) for x in operands))
            return self._step(step, *operands, own=own, adds=name in ("add", "sub"))
        # A sum that is divided by its count is a mean.
        result = self._step(step, *operands)
        result.unsettled[...] = finite(np.abs(on_host(name, operands[0].unsettled, operands[1].values)))
        return result

    def _total(self, step: Callable[..., Any]) -> Self:
        own = step(self._noisy())
        result = self._step(step, self, own=own)
        result.unsettled[...] = np.hypot(own.deviation, own.bias / 2)
        return result

    def sum_over(self, axes: Shape) -> Self:
        return self._total(lambda x: x.sum_over(axes))

    def mean_over(self, axes: Shape) -> Self:
        return self._total(lambda x: x.mean_over(axes)) if count_along(axes, self.shape) else super().mean_over(axes)

    def cumsum_along(self, axis: int) -> Self:
        return self._step(lambda x: x.cumsum_along(axis), self)

    def product(self, b: Self, c: Self | None) -> Self:
        a, b = self._as_factor(), b._as_factor()
        operands = (a, b) if c is None else (a, b, c)

        def step(a: Any, b: Any, c: Any = None) -> Any:
            return a.product(b, c)

        estimates = [x._noisy() for x in operands]
        estimates[0].conditions = estimates[1].conditions = replace(self.draws.conditions, factors=None)
        return self._step(step, *operands, own=step(*estimates))

    def _as_factor(self) -> Self:
        """As the estimate takes it: really rounded, and with noise besides if it was computed."""
        into = self.draws.conditions.factors
        if into is None:
            return self
        errors: Iterable[Array] = self.errors
        if any(error.any() for error in errors):
            own = self._noisy(EVEN * rounding_error(self.values, Arithmetic(into.format)))
            errors = map(np.add, errors, self.draws.errors(own))
        return self.with_parts(operate("convert", (self.values,), into).astype(np.float64), self.unsettled, *errors)

    # Where a small error can make a jump, few copies would show it, so the estimate's rules take the copies' spread.

    def _spread(self) -> NoisyArray:
        return self._noisy(self.deviation)

    def rounded(self, fmt: Format) -> Self:
        if fmt.holds(self.draws.conditions.arithmetic.format):
            return self.copy()
        result: Any = self.draws.array(self._spread().rounded(fmt))
        return self.with_parts(*result.parts)

    def kept(self, fmt: Format) -> Self:
        """Half of the copies really round, so that equal values err alike. The others draw an error."""
        if fmt.holds(self.draws.conditions.arithmetic.format):
            return self.copy()
        drawn, errors = self.draws.errors(self._spread_if_any().kept(fmt)), []
        for number, (error, draw) in enumerate(zip(self.errors, drawn, strict=True)):
            if number % 2:
                values = self.values + error / self.draws.scale
                draw = self.draws.scale * (operate("convert", (values,), Arithmetic(fmt)) - values)
            errors.append(np.where(np.isfinite(self.values), error + np.where(np.isnan(draw), 0.0, draw), 0.0))
        return self.with_parts(self.values.copy(), self.unsettled.copy(), *errors)

    def _spread_if_any(self) -> NoisyArray:
        """With a deviation too small to count, wherever the value is not exact."""
        return self._noisy(np.where(self.errors[0] != 0, np.finfo(np.float64).tiny, 0.0))

    def _narrowed(self, fmt: Format | None, in_turn: bool) -> Self:
        draws = copy.copy(self.draws)
        draws.conditions = draws.conditions.narrowed(fmt)
        return self if draws.conditions is self.draws.conditions else type(self)(draws, *self.parts)

    def compared(self, name: str, other: Self) -> Array:
        return self._spread().compared(name, other._spread())

    def stepped(self, name: str) -> Self:
        return self.constant(self._spread().stepped(name).values)

    def argmax(self, axis: int | None = None, *, keepdims: bool = False) -> Any:
        return self._spread().argmax(axis, keepdims=keepdims)

    def argmin(self, axis: int | None = None, *, keepdims: bool = False) -> Any:
        return self.negated().argmax(axis, keepdims=keepdims)

    def largest(self) -> Self:
        top = self.values.max(-1)
        errors = (np.where(np.isfinite(top), self._copy(i).parts[0].max(-1) - top, 0.0) for i in range(COPIES))
        return self.with_parts(top, np.zeros(np.shape(top)), *errors)
