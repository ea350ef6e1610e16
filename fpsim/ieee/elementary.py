"""Correctly rounded elementary functions, with the special values of IEEE 754's section 9.2."""

from __future__ import annotations

from fractions import Fraction

from fpsim.ieee.arithmetic import Arithmetic
from fpsim.ieee.numbers import FINITE, INFINITE, QUIET_NAN, SIGNALLING_NAN, Number, pack
from fpsim.ieee.reals import real_value
from fpsim.ieee.rounding import EXTRA_BITS, Flags, Outcome, infinity, round_fraction

_ZERO = Number(FINITE, 0)
_ONE = Number(FINITE, 0, 1)
_INFINITY = Number(INFINITE, 0)
# Packing a signalling NaN gives a quiet one and raises INVALID.
_INVALID = Number(SIGNALLING_NAN, 0)
# Each function's values at -infinity, -0, +0 and +infinity.
_AT_THE_ENDS = {
    "exp": (_ZERO, _ONE, _ONE, _INFINITY),
    "exp2": (_ZERO, _ONE, _ONE, _INFINITY),
    "expm1": (-_ONE, -_ZERO, _ZERO, _INFINITY),
    "log": (_INVALID, -_INFINITY, -_INFINITY, _INFINITY),
    "log2": (_INVALID, -_INFINITY, -_INFINITY, _INFINITY),
    "log1p": (_INVALID, -_ZERO, _ZERO, _INFINITY),
    "tanh": (-_ONE, -_ZERO, _ZERO, _ONE),
    "erf": (-_ONE, -_ZERO, _ZERO, _ONE),
    "sin": (_INVALID, -_ZERO, _ZERO, _INVALID),
    "cos": (_INVALID, _ONE, _ONE, _INVALID),
    "rsqrt": (_INVALID, -_INFINITY, _INFINITY, _ZERO),
}
# Every function, and how many operands it takes.
FUNCTIONS = dict.fromkeys(_AT_THE_ENDS, 1) | {"pow": 2}
# These functions have a pole here, and no real value to the left of it.
POLES = {"log": 0, "log2": 0, "rsqrt": 0, "log1p": -1}


def evaluate(name: str, operands: list[Number], arithmetic: Arithmetic, random_bits: int) -> Outcome:
    """The function called `name`, rounded once."""
    special = special_value(name, operands)
    if special is None:
        bits = arithmetic.format.precision + EXTRA_BITS
        value = finite_value(name, [_fraction(x) for x in operands], bits)
        assert value is not None
        return round_fraction(value, arithmetic, random_bits)
    if special.kind == INFINITE and all(x.kind == FINITE for x in operands):
        return infinity(special.negative, arithmetic, Flags.DIVIDE_BY_ZERO)
    return pack(special, arithmetic, random_bits)


def finite_value(name: str, operands: list[Fraction], bits: int) -> Fraction | None:
    """`real_value` for any rational operands, or None where the function has no finite real value."""
    if name in POLES and operands[0] <= POLES[name]:
        return None
    if name != "pow" or operands[0] > 0:
        return real_value(name, operands, bits)
    x, y = operands
    if not x:
        return None if y < 0 else Fraction(y == 0)
    if y.denominator != 1:
        return None
    size = real_value(name, [-x, y], bits)
    return -size if y % 2 else size


def special_value(name: str, operands: list[Number]) -> Number | None:
    """The result where an operand is zero, infinite or NaN, or is at a pole or outside the domain. Otherwise None."""
    if name == "pow":
        return _special_power(*operands)
    (x,) = operands
    if x.kind >= QUIET_NAN:
        return x
    minus_infinity, minus_zero, plus_zero, plus_infinity = _AT_THE_ENDS[name]
    if x.kind == INFINITE:
        return minus_infinity if x.negative else plus_infinity
    if x.zero:
        return minus_zero if x.negative else plus_zero
    if name in POLES and _fraction(x) <= POLES[name]:
        return -_INFINITY if _fraction(x) == POLES[name] else _INVALID
    return None


def _special_power(x: Number, y: Number) -> Number | None:
    if SIGNALLING_NAN in (x.kind, y.kind):
        return _INVALID
    if y.zero or (x.kind == FINITE and _fraction(x) == 1):
        return _ONE
    if QUIET_NAN in (x.kind, y.kind):
        return Number(QUIET_NAN, 0)
    if x.kind == y.kind == FINITE and not x.zero:
        return _INVALID if x.negative and _fraction(y).denominator != 1 else None
    if x.kind == FINITE and _fraction(x) == -1:
        return _ONE
    # What is left is a limit: zero or infinity, which is negative only for an odd power of a negative base.
    large_base = x.kind == INFINITE or abs(_fraction(x)) > 1
    size = _INFINITY if large_base != bool(y.negative) else _ZERO
    odd = y.kind == FINITE and _fraction(y) % 2 == 1
    return -size if x.negative and odd else size


def _fraction(x: Number) -> Fraction:
    size = x.significand * Fraction(2) ** x.exponent
    return -size if x.negative else size
