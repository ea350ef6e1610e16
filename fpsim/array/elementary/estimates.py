"""Fast estimates of the elementary functions, with a known error, from +, -, x, / and sqrt alone.

A function often lies very near a round number: exp(x) near 1 for a small x, sin(x) near x, tanh(x) near 1 for a
large one. A directed rounding must know on which side. So an estimate is an exact *anchor* and a *correction*, and
only the correction has an error. Arguments are finite, nonzero and inside the function's domain.
"""

from __future__ import annotations

from collections.abc import Callable
from fractions import Fraction
from functools import cache
from math import factorial
from typing import Any, NamedTuple

import numpy as np

from fpsim.array.containers import Array
from fpsim.array.elementary.multiword import Real, Series, horner
from fpsim.array.rounding.error_free import two_sum
from fpsim.ieee.reals import real_value

# The most that a correction errs by, as a share of its size, in one word and in two. Each function makes a few
# roundings of 2**-53, or of 2**-75, with little cancellation, so this leaves a factor of about 16 to spare.
ERROR = {False: 2.0**-46, True: 2.0**-68}
# Below this, only the sign of a correction matters, since no rounding looks more than 53 + 28 bits down.
_TINY_BINADE = -120
# 2**±_FAR is beyond what any rounding into a format that float64 holds can tell apart.
_FAR = 1200.0
# e**-_SATURATED is below 2**-100, so there expm1 and tanh round as they do all the way to their limits.
_SATURATED = 72.0
# A multiple of a constant is taken off in pieces of 27 bits, which is exact for up to 2**26 of them.
_PIECE_BITS = 27
_MOST_MULTIPLES = 2.0**26
_CONSTANT_BITS = 200


class Estimate(NamedTuple):
    """(anchor + correction) x 2**scale. The correction errs by at most ERROR x (its size + `slack`)."""

    anchor: Any
    correction: Real
    scale: Any = 0
    slack: Any = 0.0


def _constant(name: str, *operands: Fraction | int) -> Fraction:
    return real_value(name, [Fraction(x) for x in operands], _CONSTANT_BITS)


def _pieces(value: Fraction, count: int) -> list[float]:
    """A constant near 1 as a sum of floats, all but the last of them short."""
    pieces = []
    for i in range(1, count):
        unit = Fraction(2) ** (1 - i * _PIECE_BITS)
        pieces.append(float(value // unit * unit))
        value %= unit
    return [*pieces, float(value)]


def _tanh_coefficients(count: int) -> list[Fraction]:
    """Those of x, x**3, x**5..., from tanh' = 1 - tanh**2."""
    found = [Fraction(1)]
    for n in range(1, count):
        found.append(-sum(found[i] * found[n - 1 - i] for i in range(n)) / Fraction(2 * n + 1))
    return found


_LN2 = Real.constant(_constant("log", 2))
_LOG2_E = Real.constant(1 / _constant("log", 2))
_LN2_PIECES = _pieces(_constant("log", 2), 4)
_HALF_PI_PIECES = _pieces(_constant("pi") / 2, 6)
# Below this size, expm1, log1p and tanh are x and a series.
_NEAR_ZERO = 0.25
# Each series is what follows the function's leading terms: exp(r) = 1 + r + r**2 _EXP(r), and for the odd
# functions, sin(r) = r + r**3 _SIN(r**2).
_EXP = Series([Fraction(1, factorial(n)) for n in range(2, 24)], 0.35)
_SIN = Series([Fraction((-1) ** n, factorial(2 * n + 1)) for n in range(1, 14)], 0.62)
_COS = Series([Fraction((-1) ** n, factorial(2 * n)) for n in range(1, 15)], 0.62)
_ATANH = Series([Fraction(1, 2 * n + 1) for n in range(1, 19)], 0.031)
_TANH = Series(_tanh_coefficients(19)[1:], _NEAR_ZERO**2)


def _lifted(x: Array, binade: int = _TINY_BINADE) -> tuple[Array, Array]:
    """x as y x 2**scale, where y is not so small that its powers underflow."""
    scale = np.minimum(np.frexp(x)[1] - binade, 0)
    return np.ldexp(x, -scale), scale


def _reduced(x: Array, pieces: list[float], wide: bool) -> tuple[Array, Real]:
    """k and r, where x = k c + r and |r| is at most about half of the constant c. This is Cody and Waite's method."""
    k = np.rint(x / (pieces[0] + pieces[1]))
    r = Real.of(x - k * pieces[0], wide)
    for piece in pieces[1:]:
        r = r + k * -piece
    return k.astype(np.int32), r


def _expm1_near_zero(r: Real) -> Real:
    return r + r * r * _EXP(r)


def _exp(x: Array, wide: bool) -> Estimate:
    reach = _FAR * _LN2.high
    k, r = _reduced(np.clip(_lifted(x)[0], -reach, reach), _LN2_PIECES, wide)
    return Estimate(1.0, _expm1_near_zero(r), k)


def _two_to_the(t: Real) -> Estimate:
    t = t.where(np.abs(t.high) < _FAR, np.copysign(_FAR, t.high))
    k = np.rint(t.high)
    return Estimate(1.0, _expm1_near_zero((t + -k) * _LN2), k.astype(np.int32))


def _exp2(x: Array, wide: bool) -> Estimate:
    return _two_to_the(Real.of(_lifted(x)[0], wide))


def _expm1(x: Array, wide: bool) -> Estimate:
    x, scale = _lifted(np.clip(x, -_SATURATED, _FAR * _LN2.high))
    k, r = _reduced(x, _LN2_PIECES, wide)
    beyond_linear = r * r * _EXP(r)
    mantissa = r + beyond_linear + 1.0
    negative = mantissa.scaled(np.ldexp(1.0, np.minimum(k, 0)))
    positive = mantissa + -np.ldexp(1.0, -k)
    anchor = np.where(k == 0, x, np.where(k < 0, -1.0, 0.0))
    return Estimate(anchor, beyond_linear.where(k == 0, negative.where(k < 0, positive)), scale + np.maximum(k, 0))


def _tanh(x: Array, wide: bool) -> Estimate:
    """Away from zero it is 1 - 2 / (e**(2x) + 1)."""
    x, scale = _lifted(x)
    near = np.abs(x) < _NEAR_ZERO
    square = Real.of(x, wide) * x
    _, fraction, k, _ = _exp(np.minimum(2 * np.abs(x), _SATURATED), wide)
    gap = Real.of(-2 * np.sign(x), wide) / ((fraction + 1.0).scaled(np.ldexp(1.0, k)) + 1.0)
    return Estimate(np.where(near, x, np.sign(x)), (square * x * _TANH(square)).where(near, gap), scale)


def _atanh_beyond_linear(z: Real) -> Real:
    square = z * z
    return square * z * _ATANH(square)


def _split_logarithm(x: Array, wide: bool) -> tuple[Array, Real]:
    """k and ln m, where x = 2**k m and m is between sqrt(1/2) and sqrt(2). ln m = 2 atanh((m - 1) / (m + 1))."""
    m, k = np.frexp(x)
    low = m * m < 0.5
    m = m * (1.0 + low)
    z = Real.of(m - 1, wide) / (Real.of(m, wide) + 1.0)
    return (k - low).astype(np.float64), (z + _atanh_beyond_linear(z)).scaled(2.0)


def _log(x: Array, wide: bool) -> Estimate:
    k, rest = _split_logarithm(x, wide)
    return Estimate(0.0, Real.of(k, wide) * _LN2 + rest)


def _log2(x: Array, wide: bool) -> Estimate:
    k, rest = _split_logarithm(x, wide)
    return Estimate(k, rest * _LOG2_E)


def _log1p(x: Array, wide: bool) -> Estimate:
    """Near zero it is 2 atanh(z), where z = x / (x + 2), and so 2z = x - xz."""
    x, scale = _lifted(x)
    near = np.abs(x) < _NEAR_ZERO
    z = Real.of(x, wide) / (Real.of(x, wide) + 2.0)
    total, lost = two_sum(x, np.ones_like(x))
    far = _log(total, wide).correction + lost / total
    return Estimate(x * near, (z * -x + _atanh_beyond_linear(z).scaled(2.0)).where(near, far), scale)


def _sine(x: Array, quarter_turns: int, wide: bool) -> Estimate:
    """sin(x + quarter_turns pi/2). A huge x gets a slack of NaN, which leaves it to the scalar model."""
    x, scale = _lifted(x)
    in_reach = np.abs(x) < _MOST_MULTIPLES
    k, r = _reduced(x * in_reach, _HALF_PI_PIECES, wide)
    cosine = (k + quarter_turns) & 1 == 1
    sign = 1.0 - ((k + quarter_turns) & 2)
    square = r * r
    correction = (square * _COS(square)).where(cosine, square * r * _SIN(square) + (r.low if wide else 0.0))
    # Once multiples have been taken off, r has an error of its own.
    slack = np.where(in_reach, np.abs(r.high) * ((k != 0) & ~cosine), np.nan)
    return Estimate(sign * np.where(cosine, 1.0, r.high), correction.scaled(sign), scale * ~cosine, slack)


def _rsqrt(x: Array, wide: bool) -> Estimate:
    """One step of Newton's method from the host's square root, with x = 4**k m and m from 1 up to 4."""
    k = (np.frexp(x)[1] - 1) >> 1
    m = np.ldexp(x, -2 * k)
    guess = 1 / np.sqrt(m)
    residual = Real.of(guess, wide) * guess * m + -1.0
    return Estimate(guess, residual * (guess / -2), -k, guess * (m != 1))


def _pow(x: Array, y: Array, wide: bool) -> Estimate:
    """2**t, where t = y log2 |x|. The error of t grows with its size, unless x is a power of two."""
    # No logarithm but zero is below 2**-53, so a larger y than this is as far out of range.
    reach = _FAR * 2.0**54
    k, rest, _, _ = _log2(np.abs(x), wide)
    t = (rest + k) * np.clip(_lifted(y)[0], -reach, reach)
    _, correction, scale, _ = _two_to_the(t)
    slack = np.minimum(np.abs(t.high), _FAR) * (rest.high != 0)
    sign = np.where((x < 0) & (np.floor(y / 2) != y / 2), -1.0, 1.0)
    exact, mantissa, exponent = _short_powers(np.abs(x), y)
    correction = correction.where(~exact, 0.0).scaled(sign)
    return Estimate(sign * np.where(exact, mantissa, 1.0), correction, np.where(exact, exponent, scale), slack * ~exact)


# Exact powers are on a boundary, where no estimate decides. Those up to this one are common enough to look for.
_SHORT_POWER = 8


def _short_powers(x: Array, y: Array) -> tuple[Array, Array, Array]:
    """Where y is a small whole number and x has so few bits that float64 holds x**y. Then its mantissa and exponent."""
    whole = (y >= 1) & (y <= _SHORT_POWER) & (y == np.floor(y))
    count = np.where(whole, y, 1).astype(np.int32)
    mantissa, exponent = np.frexp(x)
    shifted = np.ldexp(mantissa, 53 // count)
    power = mantissa
    for factors in range(1, int(count.max(initial=1))):
        power = np.where(factors < count, power * mantissa, power)
    return whole & (shifted == np.floor(shifted)), power, exponent * count


# erf is a Taylor series about the nearest multiple of 1/16. At the last of them it is within 2**-85 of 1.
_ERF_STEPS = 16
_ERF_REACH = 7.5
# From here on erf is anchored at 1.
_ERF_ANCHORED = 0.5
# Terms shrink about as 2**-n / n!, which sets how many there are in one word and in two, and how many need two.
_ERF_TERMS = {False: 16, True: 21}
_ERF_WIDE_TERMS = 8


@cache
def _erf_table() -> tuple[Array, Array]:
    """The high and low words of each coefficient, by degree and then by centre. They follow from y'' = -2xy'."""
    two_over_root_pi = 2 * _constant("rsqrt", _constant("pi"))
    columns = []
    for step in range(int(_ERF_REACH * _ERF_STEPS) + 1):
        centre = Fraction(step, _ERF_STEPS)
        slope = two_over_root_pi * _constant("exp", -centre * centre)
        series = [_constant("erf", centre) - (centre >= _ERF_ANCHORED), slope]
        for n in range(_ERF_TERMS[True] - 2):
            series.append(-2 * (centre * (n + 1) * series[n + 1] + n * series[n]) / ((n + 1) * (n + 2)))
        columns.append([(each.high, each.low) for each in map(Real.constant, series)])
    high, low = np.ascontiguousarray(np.array(columns).T)
    return high, low


def _erf(x: Array, wide: bool) -> Estimate:
    size, scale = _lifted(np.fmin(np.abs(x), _ERF_REACH))
    step = np.rint(size * _ERF_STEPS).astype(np.intp)
    centre = step / _ERF_STEPS
    high, low = _erf_table()
    coefficients = [
        Real(high[n].take(step), low[n].take(step) if wide and n < _ERF_WIDE_TERMS else None)
        for n in range(_ERF_TERMS[wide])
    ]
    correction = horner(Real.of(size - centre, wide), coefficients, _ERF_WIDE_TERMS)
    sign = np.copysign(1.0, x)
    return Estimate(sign * (centre >= _ERF_ANCHORED), correction.scaled(sign), scale)


ESTIMATES: dict[str, Callable[..., Estimate]] = {
    "exp": _exp,
    "exp2": _exp2,
    "expm1": _expm1,
    "log": _log,
    "log2": _log2,
    "log1p": _log1p,
    "tanh": _tanh,
    "erf": _erf,
    "sin": lambda x, wide: _sine(x, 0, wide),
    "cos": lambda x, wide: _sine(x, 1, wide),
    "rsqrt": _rsqrt,
    "pow": _pow,
}
