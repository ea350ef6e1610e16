"""Elementary functions of rational numbers to any precision, by power series on integers.

The work is in *fixed point*: the integer n stands for n / 2**scale. Each term of a series is cut to a whole
number, so a sum is off by a few units for each term. Every public function returns an `Approximation` that is
within ERROR_UNITS of the truth, however large the scale. Arguments must lie inside the function's domain.
"""

from __future__ import annotations

import math
from fractions import Fraction
from functools import lru_cache
from typing import NamedTuple

from fpsim.ieee.formats import binade

# A few units for each of up to a million terms, times the 2**18 multiples of ln 2 that a logarithm can hold.
ERROR_UNITS = 1 << 44
# e**FAR is beyond every format, and e**-FAR is too far below for any rounding to tell it from something smaller.
FAR = 1 << 16
# Extra bits in a constant, so that a multiple of it is still good to a unit.
_GUARD_BITS = 24


class Approximation(NamedTuple):
    """units x 2**exponent."""

    units: int
    exponent: int


def _fixed(x: Fraction, scale: int) -> int:
    return (x.numerator << scale) // x.denominator


def _atanh(z: int, scale: int) -> int:
    """z + z**3/3 + z**5/5 + ..., for |z| <= 1/3."""
    square = z * z >> scale
    total = 0
    power = z
    divisor = 1
    while abs(power) > 1:
        total += power // divisor
        power = power * square >> scale
        divisor += 2
    return total


def _of_reciprocal(n: int, scale: int, sign: int) -> int:
    """atanh(1/n) if `sign` is 1, and atan(1/n) if it is -1. Dividing by a small number is quick at any scale."""
    total = 0
    power = (1 << scale) // n
    divisor = 1
    while abs(power) > 1:
        total += power // divisor
        power //= sign * n * n
        divisor += 2
    return total


def _taylor(term: int, ratio: int, scale: int, degree: int, stride: int) -> int:
    """The sum of a series like exp's: `term` has this degree, and each one after has `stride` more."""
    total = 0
    while abs(term) > 1:
        total += term
        degree += stride
        term = (term * ratio >> scale) // math.perm(degree, stride)
    return total


@lru_cache(maxsize=256)
def ln2(scale: int) -> int:
    """ln 2 in fixed point. It is 2 atanh(1/3)."""
    wide = scale + _GUARD_BITS
    return 2 * _of_reciprocal(3, wide, 1) >> _GUARD_BITS


@lru_cache(maxsize=256)
def pi(scale: int) -> int:
    """Pi in fixed point, by Machin's formula."""
    wide = scale + _GUARD_BITS
    fifth = _of_reciprocal(5, wide, -1)
    rest = _of_reciprocal(239, wide, -1)
    return 16 * fifth - 4 * rest >> _GUARD_BITS


def _exp_of_fixed(x: int, scale: int) -> Approximation:
    """e**x as 2**k e**r, where x = k ln 2 + r."""
    x = max(min(x, FAR << scale), -FAR << scale)
    k = 0
    if abs(x) >> (scale - 1):
        k = x // ln2(scale)
        x -= k * ln2(scale)
    return Approximation(_taylor(1 << scale, x, scale, 0, 1), k - scale)


def exp(x: Fraction, scale: int) -> Approximation:
    return _exp_of_fixed(_fixed(x, scale), scale)


def expm1(x: Fraction, scale: int) -> Approximation:
    units, exponent = exp(x, scale)
    if exponent > 0:  # The 1 is less than a unit.
        return Approximation(units, exponent)
    if exponent < -scale:
        return Approximation((units >> (-scale - exponent)) - (1 << scale), -scale)
    return Approximation(units - (1 << -exponent), exponent)


def log(x: Fraction, scale: int) -> Approximation:
    """k ln 2 + 2 atanh((m - 1) / (m + 1)), where x = 2**k m and m is between 2/3 and 4/3."""
    k = binade(x * Fraction(3, 2))
    m = x / Fraction(2) ** k
    units = 2 * _atanh(_fixed((m - 1) / (m + 1), scale), scale)
    if k:
        units += k * ln2(scale)
    return Approximation(units, -scale)


def log2(x: Fraction, scale: int) -> Approximation:
    return Approximation((log(x, scale).units << scale) // ln2(scale), -scale)


def log1p(x: Fraction, scale: int) -> Approximation:
    return log(1 + x, scale)


def power(x: Fraction, y: Fraction, scale: int) -> Approximation:
    """e**(y ln x), for positive x. The larger y is, the more bits of the logarithm count."""
    log_scale = max(scale + binade(y) + 1, _GUARD_BITS)
    logarithm = Fraction(log(x, log_scale).units, 1 << log_scale)
    return exp(y * logarithm, scale)


def tanh(x: Fraction, scale: int) -> Approximation:
    """(1 - t) / (1 + t), where t = e**(-2|x|)."""
    units, exponent = exp(-2 * abs(x), scale)
    t = units >> (-scale - exponent)
    one = 1 << scale
    size = ((one - t) << scale) // (one + t)
    return Approximation(size if x > 0 else -size, -scale)


def erf(x: Fraction, scale: int) -> Approximation:
    """2/sqrt(pi) (x - x**3/3 + x**5/(2! 5) - ...). Terms grow to e**(x x) before they shrink, which takes more bits."""
    extra = 2 * math.ceil(x * x)
    wide = scale + extra
    square = _fixed(x * x, wide)
    term = _fixed(x, wide)
    total = 0
    n = 0
    while abs(term) > 1:
        total += term // (2 * n + 1)
        n += 1
        term = -(term * square >> wide) // n
    # A small x needs a large scale, but has few bits in it, and pi needs no more than those.
    root_scale = max((total >> extra).bit_length(), _GUARD_BITS)
    root_pi = math.isqrt(pi(2 * root_scale))
    return Approximation((2 * total << root_scale) // root_pi >> extra, -scale)


def _sine(x: Fraction, quarter_turns: int, scale: int) -> Approximation:
    """sin(x + quarter_turns pi/2). Whole quarter turns are taken out of x first, with as many more bits as x has."""
    r = _fixed(x, scale)
    if abs(x) > 1:
        extra = binade(x) + 1
        turns, rest = divmod(_fixed(x, scale + extra), pi(scale + extra - 1))
        quarter_turns += turns
        r = rest >> extra
    ratio = -(r * r >> scale)
    units = _taylor(1 << scale, ratio, scale, 0, 2) if quarter_turns % 2 else _taylor(r, ratio, scale, 1, 2)
    return Approximation(-units if quarter_turns % 4 >= 2 else units, -scale)


def sin(x: Fraction, scale: int) -> Approximation:
    return _sine(x, 0, scale)


def cos(x: Fraction, scale: int) -> Approximation:
    return _sine(x, 1, scale)
