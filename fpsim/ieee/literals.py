"""Read decimal, hex-float and fraction text exactly."""

from __future__ import annotations

import math
import re
from decimal import Decimal
from fractions import Fraction
from typing import NamedTuple

from fpsim import limits
from fpsim.errors import InputError, quoted
from fpsim.ieee.arithmetic import Arithmetic
from fpsim.ieee.rounding import Outcome, infinity, nan, round_ratio

DECIMAL = r"(?:[0-9]+(?:\.[0-9]*)?|\.[0-9]+)(?:e[+-]?[0-9]+)?"
HEXADECIMAL = r"0x(?:[0-9a-f]+(?:\.[0-9a-f]*)?|\.[0-9a-f]+)(?:p[+-]?[0-9]+)?"
_LITERAL = re.compile(
    rf"(?P<sign>[+-]?)(?:(?P<hex>{HEXADECIMAL})|(?P<decimal>{DECIMAL})|(?P<inf>inf(?:inity)?)|(?P<nan>nan)"
    r"|(?P<numerator>[0-9]+) */ *(?P<denominator>0*[1-9][0-9]*))"
)
# No format reaches 2**±70,000, so anything farther out rounds like a number at this distance.
_FAR_BINADE = 90_000


class Literal(NamedTuple):
    """A number as it was written. `clamped` means that `magnitude` only stands in for a farther one."""

    negative: bool
    magnitude: Fraction | float
    clamped: bool = False

    @property
    def value(self) -> Fraction | float:
        return -self.magnitude if self.negative else self.magnitude


def _integer(digits: str) -> int:
    # By way of Decimal, because int() refuses more than 4,300 digits.
    return int(Decimal(digits or "0"))


def _scaled(negative: bool, significand: int, base: int, exponent: int) -> Literal:
    if not significand:
        return Literal(negative, Fraction(0))
    reach = significand.bit_length() + max(min(exponent, 10**9), -(10**9)) * math.log2(base)
    if abs(reach) > _FAR_BINADE:
        return Literal(negative, Fraction(2) ** (_FAR_BINADE if reach > 0 else -_FAR_BINADE), clamped=True)
    return Literal(negative, significand * Fraction(base) ** exponent)


def match_literal(text: str) -> Literal | None:
    """The number that `text` spells, or None if it is not a single number."""
    limits.check("characters in a number", len(text), limits.LITERAL_LENGTH)
    found = _LITERAL.fullmatch(text.strip().lower().replace("\N{MINUS SIGN}", "-"))
    if found is None:
        return None
    negative = found["sign"] == "-"
    if found["inf"] or found["nan"]:
        return Literal(negative, math.inf if found["inf"] else math.nan)
    if found["numerator"]:
        return Literal(negative, Fraction(_integer(found["numerator"]), _integer(found["denominator"])))
    digits, _, exponent = found["hex"][2:].partition("p") if found["hex"] else found["decimal"].partition("e")
    whole, _, fraction = digits.partition(".")
    if found["hex"]:
        return _scaled(negative, int(whole + fraction, 16), 2, _integer(exponent) - 4 * len(fraction))
    return _scaled(negative, _integer(whole + fraction), 10, _integer(exponent) - len(fraction))


def as_literal(value: object) -> Literal:
    """Text or any real number, exactly."""
    if isinstance(value, str | Decimal):
        literal = match_literal(str(value))
        if literal is None:
            raise InputError(f"{quoted(str(value))} is not a number; write it like 0.1, -2e-5, 0x1.8p3, 1/3 or inf")
        return literal
    if hasattr(value, "item") and getattr(value, "shape", None) == ():
        value = value.item()
    if isinstance(value, int | Fraction):
        return Literal(value < 0, abs(Fraction(value)))
    if not hasattr(value, "as_integer_ratio") or not hasattr(value, "__float__"):
        raise InputError(f"{quoted(value)} is not a real number")
    negative = math.copysign(1.0, float(value)) < 0
    try:
        return Literal(negative, abs(Fraction(*value.as_integer_ratio())))
    except (ValueError, OverflowError):
        return Literal(negative, abs(float(value)))


def round_literal(literal: Literal, arithmetic: Arithmetic, random_bits: int = 0) -> Outcome:
    """Round a literal once, straight into the arithmetic's format."""
    magnitude = literal.magnitude
    if isinstance(magnitude, float):
        return nan(arithmetic.format, False) if math.isnan(magnitude) else infinity(literal.negative, arithmetic)
    return round_ratio(int(literal.negative), magnitude.numerator, magnitude.denominator, 0, arithmetic, random_bits)
