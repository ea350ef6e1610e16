"""Exact values as decimal text."""

from __future__ import annotations

import math
from decimal import MAX_EMAX, MIN_EMIN, ROUND_CEILING, ROUND_FLOOR, ROUND_HALF_EVEN, Context, Decimal
from fractions import Fraction

from fpsim.ieee.arithmetic import Arithmetic
from fpsim.ieee.formats import Format
from fpsim.ieee.rounding import round_fraction

# No report is the clearer for more digits than this.
_MOST_DIGITS = 100


def _divide(value: Fraction, digits: int, rounding: str = ROUND_HALF_EVEN) -> Decimal:
    context = Context(prec=digits, rounding=rounding, Emax=MAX_EMAX, Emin=MIN_EMIN)
    return context.normalize(context.divide(Decimal(value.numerator), Decimal(value.denominator)))


def _text(number: Decimal) -> str:
    return format(number, "f" if -5 <= number.adjusted() < 16 else "e")


def approximate(value: Fraction | float, digits: int) -> str:
    """`value` to at most `digits` significant digits, however far it is outside a float's range."""
    if isinstance(value, float) and not math.isfinite(value):
        return repr(float(value))
    return _text(_divide(Fraction(value), digits))


def exact_text(value: Fraction | float) -> str:
    """Every decimal digit of `value`, or "p/q" if they never end."""
    if isinstance(value, float) and not math.isfinite(value):
        return repr(float(value))
    value = Fraction(value)
    number = _divide(value, value.numerator.bit_length() + value.denominator.bit_length())
    if Fraction(number) == value:
        return _text(number)
    return f"{Decimal(value.numerator):f}/{Decimal(value.denominator):f}"


def shortest(bits: int, fmt: Format) -> str:
    """The shortest decimal that reads back as this pattern. Whole numbers below 1e16 are written in full."""
    value = fmt.decode(bits)
    if isinstance(value, float):
        return repr(value)
    if bits == fmt.negative_zero_bits:
        return "-0"
    if fmt.width <= 8 or (value.denominator == 1 and abs(value) < 10**16):
        return exact_text(value)
    nearest = Arithmetic(fmt)
    digits = 0
    while True:
        digits += 1
        for rounding in (ROUND_HALF_EVEN, ROUND_CEILING, ROUND_FLOOR):
            candidate = _divide(value, digits, rounding)
            if round_fraction(Fraction(candidate), nearest).bits == bits:
                return _text(candidate)


def distinguishing(bits: int, fmt: Format, exact: Fraction | None = None) -> str:
    """A pattern's value with enough digits to tell it from any other, and from the `exact` value that it is near."""
    value = fmt.decode(bits)
    if isinstance(value, float) or (value.denominator == 1 and abs(value) < 10**16) or fmt.width <= 8:
        return shortest(bits, fmt)
    return apart(value, exact, decimal_digits(fmt))


def decimal_digits(fmt: Format) -> int:
    """How many significant digits tell any two of a format's values apart."""
    return math.ceil(fmt.precision * math.log10(2)) + 1


def apart(value: Fraction, other: Fraction | float | None, digits: int) -> str:
    """`value` to `digits` significant digits, or to more if it would otherwise read the same as a different `other`."""
    if isinstance(other, Fraction) and other != value:
        while digits < _MOST_DIGITS and _divide(value, digits) == _divide(other, digits):
            digits += 1
    return approximate(value, digits)
