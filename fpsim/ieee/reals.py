"""The real value of an elementary function, to as many bits as a rounding needs.

A value that is rational is found exactly. Any other is never on a boundary between two roundings, so computing it
with more and more bits must in the end show which side it is on. This is Ziv's method.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from fractions import Fraction

from fpsim.ieee import series
from fpsim.ieee.formats import binade

_SERIES: dict[str, Callable[..., series.Approximation]] = {
    "exp": series.exp,
    "expm1": series.expm1,
    "log": series.log,
    "log2": series.log2,
    "log1p": series.log1p,
    "tanh": series.tanh,
    "erf": series.erf,
    "sin": series.sin,
    "cos": series.cos,
    "pow": series.power,
    "pi": lambda scale: series.Approximation(series.pi(scale), -scale),
}
# The functions that are rational at zero and nowhere else, and their values there.
_AT_ZERO = {"exp": 1, "expm1": 0, "log1p": 0, "tanh": 0, "erf": 0, "sin": 0, "cos": 1}
# A power with more significant bits than this is on no boundary of any format, so it need not be exact.
_EXACT_POWER_BITS = 4096
# Bits beyond the error with which a first attempt fails about once in a million.
_SPARE_BITS = 24


def real_value(name: str, operands: list[Fraction], bits: int) -> Fraction:
    """A function's value inside its domain: exact, or else its leading `bits` bits and then a sticky bit.

    A value far beyond the range of every format is replaced by one that rounds the same way.
    """
    if name == "exp2":
        return real_value("pow", [Fraction(2), *operands], bits)
    if name == "rsqrt":
        return real_value("pow", [*operands, Fraction(-1, 2)], bits)
    exact = rational_value(name, operands)
    if exact is not None:
        return exact
    operands = [_short_of_the_limit(name, x, bits) for x in operands]
    scale = bits + series.ERROR_UNITS.bit_length() + _SPARE_BITS
    while True:
        units, exponent = _SERIES[name](*operands, scale)
        dropped = max(abs(units).bit_length() - bits, 0)
        leading = (abs(units) - series.ERROR_UNITS) >> dropped
        if leading == (abs(units) + series.ERROR_UNITS) >> dropped:
            size = (2 * leading + 1) * Fraction(2) ** (exponent + dropped - 1)
            return size if units > 0 else -size
        scale *= 2


def _short_of_the_limit(name: str, x: Fraction, bits: int) -> Fraction:
    """Where a function is within 2**-bits of its limit of 1 or -1, a nearer argument gives the same leading bits."""
    if name == "expm1":
        return max(x, Fraction(-bits))
    if name in ("tanh", "erf"):
        reach = Fraction(bits if name == "tanh" else math.isqrt(bits) + 1)
        return max(min(x, reach), -reach)
    return x


def rational_value(name: str, operands: list[Fraction]) -> Fraction | None:
    """A function's value where that is a rational number of a manageable size."""
    if name in _AT_ZERO:
        return None if operands[0] else Fraction(_AT_ZERO[name])
    if name == "log":
        return Fraction(0) if operands[0] == 1 else None
    if name == "log2":
        k = binade(operands[0])
        return Fraction(k) if operands[0] == Fraction(2) ** k else None
    return _rational_power(*operands) if name == "pow" else None


def _rational_power(x: Fraction, y: Fraction) -> Fraction | None:
    """x**y for positive x. With y = n/d in lowest terms, it is rational only if x has a rational d-th root."""
    if x == 1 or not y:
        return Fraction(1)
    numerator = _whole_root(x.numerator, y.denominator)
    denominator = _whole_root(x.denominator, y.denominator)
    if numerator is None or denominator is None:
        return None
    product = numerator * denominator
    twos = (product & -product).bit_length() - 1
    odd_bits = (product >> twos).bit_length() - 1
    count = abs(y.numerator)
    if count * odd_bits > _EXACT_POWER_BITS or count * twos > 2 * series.FAR:
        return None
    return Fraction(numerator, denominator) ** y.numerator


def _whole_root(number: int, degree: int) -> int | None:
    """The positive integer whose `degree`-th power is `number`, if there is one. This is Newton's method from above."""
    if number == 1 or degree == 1:
        return number
    if degree >= number.bit_length():
        return None
    root = 1 << -(-number.bit_length() // degree)
    while (better := ((degree - 1) * root + number // root ** (degree - 1)) // degree) < root:
        root = better
    return root if root**degree == number else None
