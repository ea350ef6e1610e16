"""The array that computes in mpmath: the reference for binary64, for small inputs, and where float64 cancels."""

from __future__ import annotations

import math
import sys
from collections.abc import Callable
from functools import cache, partial
from typing import Any, Self

import numpy as np

from fpsim.array.containers import Array
from fpsim.array.exact import Exact
from fpsim.compute.programs.axes import Shape, merged
from fpsim.compute.programs.base import ProgramArray
from fpsim.compute.programs.double import on_host
from fpsim.compute.programs.special_functions import SPECIAL_FUNCTIONS, in_mpmath

# mpmath's exponents never overflow, and its time grows with them. Past this one a number is infinite or zero.
LARGEST_EXPONENT = 2**16
# These have settled at 0, 1, -1 or infinity long before their argument is this large.
_SETTLING = frozenset(("exp", "exp2", "expm1", "tanh", "erf", "erfc", "sinh", "cosh"))
_SETTLED_AT = 2**15
# At a zero these have a pole or a sign to keep, and mpmath has no signed zero.
_SPECIAL_AT_ZERO = frozenset(("mul", "div", "sqrt", "rsqrt", "log", "log2", "pow", *SPECIAL_FUNCTIONS))
# No format's error can be seen below this power of two, and a longer tail would only slow the answer's digits.
_LOWEST_BIT = -1400
_TINIEST = math.ulp(0.0)


@cache
def _context(bits: int) -> Any:
    """A private context leaves the precision of the user's own mpmath alone."""
    import mpmath

    context = mpmath.mp.clone()
    context.prec = bits
    return context


def _function(context: Any, name: str) -> Callable[..., Any]:
    if name in SPECIAL_FUNCTIONS:
        return in_mpmath(context, name)
    spelled_otherwise: dict[str, Callable[..., Any]] = {
        "add": lambda a, b: a + b,
        "sub": lambda a, b: a - b,
        "mul": lambda a, b: a * b,
        "div": lambda a, b: a / b,
        "fma": lambda a, b, c: a * b + c,
        "pow": lambda a, b: a**b,
        "exp2": lambda x: 2**x,
        "log2": lambda x: context.log(x, 2),
        "rsqrt": lambda x: 1 / context.sqrt(x),
    }
    function: Callable[..., Any] = spelled_otherwise.get(name) or getattr(context, name)
    return function


def _each(function: Callable[..., Any], *arrays: Array) -> Array:
    """An object array of `function` at each element."""
    out = np.empty(np.broadcast(*arrays).shape, dtype=object)
    with np.errstate(all="ignore"):
        np.frompyfunc(function, len(arrays), 1)(*arrays, out=out)
    return out


def _pair(context: Any, number: Any) -> tuple[float, Any]:
    """A float that stands for a number in tests, being zero or infinite only if the number is; and the number."""
    if not isinstance(number, context.mpf):
        return math.nan, context.nan  # A complex answer.
    near = float(number)
    if 0 < abs(near) < math.inf or not context.isnormal(number):
        return near, number
    if abs(context.mag(number)) > LARGEST_EXPONENT:
        return near, context.mpf(near)
    return math.copysign(sys.float_info.max if near else _TINIEST, context.sign(number)), number


class PreciseArray(ProgramArray):
    """The parts are the nearest floats, and mpmath's numbers of `bits` bits."""

    def __init__(self, near: Array, numbers: Array, bits: int) -> None:
        self.parts = (near, numbers)
        self.bits = bits

    @classmethod
    def of(cls, values: Array, bits: int) -> Self:
        near = np.array(values, dtype=np.float64)
        return cls(near, _each(_context(bits).mpf, near), bits)

    def _holding(self, numbers: Array) -> Self:
        near, kept = np.empty(numbers.shape, dtype=object), np.empty(numbers.shape, dtype=object)
        with np.errstate(all="ignore"):
            np.frompyfunc(partial(_pair, _context(self.bits)), 1, 2)(numbers, out=(near, kept))
        return self.with_parts(near.astype(np.float64), kept)

    def with_parts(self, *parts: Array) -> Self:
        return type(self)(parts[0], parts[1], self.bits)

    def constant(self, values: Array) -> Self:
        return self.of(values, self.bits)

    def apply(self, name: str, *operands: Self) -> Self:
        """The host knows IEEE 754's special cases, and mpmath does the rest."""
        host = on_host(name, *(operand.parts[0] for operand in operands))
        special = ~np.isfinite(host) if name in SPECIAL_FUNCTIONS else np.isnan(host)
        for operand in operands:
            near = operand.parts[0]
            special = special | ~np.isfinite(near)
            if name in _SPECIAL_AT_ZERO:
                special = special | (near == 0)
            if name in _SETTLING:
                special = special | (np.abs(near) > _SETTLED_AT)
        result = self.with_parts(np.empty(host.shape), np.empty(host.shape, dtype=object))
        result[special] = self.constant(host[special])
        ordinary = (np.broadcast_to(operand.parts[1], host.shape)[~special] for operand in operands)
        result[~special] = self._holding(_each(_function(_context(self.bits), name), *ordinary))
        return result

    def negated(self) -> Self:
        return self.with_parts(np.asarray(-self.parts[0]), _each(lambda x: -x, self.parts[1]))

    def compared(self, name: str, other: Self) -> Array:
        return np.asarray(getattr(np, name)(self.parts[1], other.parts[1]), dtype=bool)

    def _by_rows(self, function: Callable[..., Any], *arrays: Array) -> Self:
        """`function` of each row along the last axis."""
        arrays = tuple(np.broadcast_arrays(*arrays))
        totals = np.empty(arrays[0].shape[:-1], dtype=object)
        for at in np.ndindex(totals.shape):
            totals[at] = function(*(x[at] for x in arrays))
        return self._holding(totals)

    def sum_over(self, axes: Shape) -> Self:
        return self._by_rows(_context(self.bits).fsum, merged(self.parts[1], axes))

    def cumsum_along(self, axis: int) -> Self:
        return self._holding(self.parts[1].cumsum(axis))

    def dots(self, other: Self) -> Self:
        """The dot products along the last axis."""
        return self._by_rows(_context(self.bits).fdot, self.parts[1], other.parts[1])

    def product(self, b: Self, c: Self | None) -> Self:
        total = self[..., :, None, :].dots(b.mT[..., None, :, :])
        return total if c is None else self.apply("add", total, c)

    def exact(self) -> Exact:
        """These numbers, in the form that errors are measured from."""
        context = _context(self.bits)
        near, numbers = self.parts
        finite = np.isfinite(near)
        sizes = [context.mag(number) for number in numbers[finite & (near != 0)]]
        exponent = max(int(min(sizes, default=0)) - self.bits, _LOWEST_BIT)
        numerators = _each(lambda x: int(context.ldexp(x, -exponent)) if context.isfinite(x) else 0, numbers)
        return Exact(numerators, exponent, np.where(finite, 0.0, near))
