"""A floor under the estimates of noise, at a small part of their cost.

An array carries each float64 value with a variance. That is never more than program_estimate.py gives the value in
binary32 arithmetic, and for a lone sum or product never more than sum_estimate.py gives it. It has only the main terms
of those estimates, and whatever it leaves out only lowers it. screen.py passes a result that fits even so little noise.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from functools import reduce
from typing import Any, NoReturn, Self

import numpy as np

from fpsim.array.containers import Array, pieces
from fpsim.compute.programs.axes import Shape
from fpsim.compute.programs.base import ProgramArray
from fpsim.compute.programs.double import on_host
from fpsim.diagnosis.noise.addition_errors import EVEN
from fpsim.diagnosis.noise.program_estimate import BASIC, LIBRARY_ROUNDINGS
from fpsim.diagnosis.noise.sum_estimate import ROUNDING_VARIANCE
from fpsim.errors import UnsupportedError
from fpsim.ieee.formats import BINARY32

_ROUNDOFF = 2.0**-BINARY32.precision
# The variance of one rounding of x, over x squared: in an elementwise step, and in a sum.
_STEP = (EVEN * _ROUNDOFF) ** 2
_ADDITION = ROUNDING_VARIANCE * _ROUNDOFF**2
# An operand passes on no more variance than this, so that a function is as good as straight across its error.
_STRAIGHT = 2.0**-24
# How far a result moves, given that result, for a small change in the operand: as a number, or as a share of it.
_SLOPES: dict[str, Callable[[Array], Any]] = {"exp": lambda y: y, "tanh": lambda y: 1 - y * y}
_RELATIVE_SLOPES: dict[str, Callable[[Array], Any]] = {
    "log": lambda y: 1.0,
    "sqrt": lambda y: y / 2,
    "rsqrt": lambda y: y / 2,
}
# A long product is taken about so many elements of its factors at a time, which then stay in the CPU's cache.
_PIECE = 2**16
# A piece has at least this many terms for each row or column of the result, so that adding the pieces costs little.
_PIECE_DEPTH = 16
_ZERO = bytes(8)


def _zeros(shape: Shape) -> Array:
    """Zeros that take no memory, and cannot be written to."""
    return np.ndarray(shape, np.float64, _ZERO, 0, (0,) * len(shape))


def _scaled_square(values: Array, factor: Any) -> Array:
    squares = values * values
    squares *= factor
    return squares


def _nonzero_along(values: Array, axes: Shape) -> Any:
    """How many are not zero along some axes, which are kept. It is one number if none is zero."""
    nonzero = values != 0
    return math.prod(values.shape[axis] for axis in axes) if nonzero.all() else nonzero.sum(axes, keepdims=True)


def _chain_variance(total: Array, squares: Array, count: Any, start: Array | None = None) -> Array:
    """The square of `sum_estimate.chain_deviation`. It overwrites `squares`."""
    squares *= _ADDITION * (count / 6 + 1)
    line = total * total
    if start is not None:
        line += start * (start + total)
    line *= _ADDITION * count / 3
    line += squares
    return line


def _no_floor(*_: Any) -> NoReturn:
    raise UnsupportedError("this step has no floor under its noise")


class QuietArray(ProgramArray):
    """`steps` has the name and the size of each step of the run so far. The caller silences NumPy."""

    def __init__(self, steps: list[tuple[str, int]], values: Array, variance: Array | None = None) -> None:
        self.steps = steps
        self.parts = values, _zeros(values.shape) if variance is None else variance

    def with_parts(self, *parts: Array) -> Self:
        return type(self)(self.steps, *parts)

    def constant(self, values: Array) -> Self:
        return self.with_parts(np.array(values, dtype=np.float64))

    def _outside(self, operand: Any) -> Self:
        return self.constant(operand) if type(operand) in (float, int) else super()._outside(operand)

    def __setitem__(self, index: Any, value: Any) -> None:
        if not self.parts[1].flags.writeable:
            self.parts = self.parts[0], np.zeros(self.shape)
        super().__setitem__(index, value)

    @property
    def is_noisy(self) -> bool:
        """False if its variances are known to be zero without a look at each."""
        variance = self.parts[1]
        return any(variance.strides) if variance.ndim else bool(variance)

    def _result(self, name: str, values: Array, variance: Array | None) -> Self:
        self.steps.append((name, values.size))
        return type(self)(self.steps, np.asarray(values), None if variance is None else np.asarray(variance))

    # Elementwise steps

    def apply(self, name: str, *operands: Self) -> Self:
        result = on_host(name, *[each.parts[0] for each in operands])
        variance: Array | None
        if name in ("add", "sub"):
            variance = self._of_sum(*operands, result)
        elif name in ("mul", "div"):
            variance = self._of_product(name, *operands, result)
        else:
            variance = self._of_function(name, operands[0], result)
        return self._result(name, result, variance)

    @staticmethod
    def _of_sum(*given: Any) -> Array:
        a, b, result = given
        variance = _scaled_square(result, _STEP)
        # Adding zero is exact.
        if not (rounds := (a.parts[0] != 0) & (b.parts[0] != 0)).all():
            variance *= rounds
        for operand in (a, b):
            if operand.is_noisy:
                variance += operand.parts[1]
        return variance

    @staticmethod
    def _of_product(name: str, *given: Any) -> Array | None:
        a, b, result = given
        (left, left_variance), (right, right_variance) = a.parts, b.parts
        if not right.ndim and abs(math.frexp(right)[0]) == 1 / 2:
            return on_host(name, left_variance, right * right) if a.is_noisy else None
        # The result is rounded, and so is each operand once more.
        variance = _scaled_square(result, 3 * _STEP)
        if a.is_noisy:
            variance += on_host(name, left_variance, right * right)
        if b.is_noisy and name == "mul":
            variance += left * left * right_variance
        elif b.is_noisy:
            variance += _scaled_square(result, np.fmin(right_variance / (right * right), _STRAIGHT))
        return variance

    @staticmethod
    def _of_function(name: str, operand: QuietArray, result: Array) -> Array:
        x, inherited = operand.parts
        size = np.sign(result) * (np.abs(result) < 1) if name == "erf" else result
        variance = _scaled_square(size, _STEP if name in BASIC else LIBRARY_ROUNDINGS * _STEP)
        if name in _SLOPES:
            variance += _scaled_square(_SLOPES[name](result), np.fmin(inherited + _STEP * x * x, _STRAIGHT))
        elif name in _RELATIVE_SLOPES:
            variance += _scaled_square(_RELATIVE_SLOPES[name](result), np.fmin(inherited / (x * x) + _STEP, _STRAIGHT))
        return variance

    # Sums

    def over(self, count: float) -> Self:
        """It adds no noise, as a lone mean's estimate has none for it."""
        values, variance = self.parts
        return self.with_parts(np.asarray(values / count), np.asarray(variance / count / count))

    def sum_over(self, axes: Shape) -> Self:
        values, inherited = self.parts
        total, count = values.sum(axes), _nonzero_along(values, axes)
        count = count if isinstance(count, int) else count.reshape(total.shape)
        variance = _chain_variance(total, (values * values).sum(axes), count)
        return self._result("sum", total, variance + inherited.sum(axes) if self.is_noisy else variance)

    def product(self, b: Self, c: Self | None) -> Self:
        """The factors may be float32."""
        depth = self.shape[-1]
        length = max(_PIECE * depth // max(self.size + b.size, 1), min(self.shape[-2], b.shape[-1]) * _PIECE_DEPTH, 1)
        partials = (self._partial_product(b, at) for at in pieces(max(depth, 1), length))
        total, squares, inherited, rows, columns = reduce(lambda x, y: [*map(np.add, x, y)], partials)
        start = None if c is None else c.parts[0]
        if start is not None:
            total += start
        variance = _chain_variance(total, squares, np.minimum(rows, columns), start)
        if self.is_noisy or b.is_noisy:
            variance += inherited
        return self._result("product", total, variance)

    def _partial_product(self, b: Self, at: slice) -> list[Any]:
        """Over some terms: their total, their squares' total, their variance, and how many of each factor count."""
        left = self.parts[0][..., at].astype(np.float64)
        right = b.parts[0][..., at, :].astype(np.float64)
        counts = [_nonzero_along(left, (-1,)), _nonzero_along(right, (-2,))]
        total = left @ right
        left *= left
        right *= right
        if not math.isfinite(left.max(initial=0) + right.max(initial=0)):
            _no_floor()  # BLAS may skip zero times infinity.
        inherited = self.parts[1][..., at] @ right if self.is_noisy else 0.0
        return [total, left @ right, inherited + left @ b.parts[1][..., at, :] if b.is_noisy else inherited, *counts]

    def scattered(self, index: Array, terms: Self) -> Self:
        before = len(self.steps)
        result = super().scattered(index, terms)
        self.steps[before:] = [("scatter", result.size)]
        return result

    cumsum_along = rounded = _no_floor  # type: ignore[assignment]
