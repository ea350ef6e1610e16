"""Sums in formats too wide for one float64 to carry their results, such as binary64 toward zero.

A result arrives as a pair: the nearest float64, and what is left. `Rounder.round_pair` is the same on arrays.
"""

from __future__ import annotations

import math
from typing import Any

from fpsim.array.compiled.intrinsics import bits_of, float_of
from fpsim.array.compiled.rounding import Rule, round_bits, round_to_odd, zero_sum
from fpsim.array.rounding.error_free import two_product, two_sum
from fpsim.array.rounding.to_format import SAFE_HIGH, SAFE_LOW
from fpsim.ieee.rounding import EXTRA_BITS

_SIGN = -(1 << 63)
_EXPONENT_FIELD = 0x7FF << 52
_EXTRA_UNITS = 2.0**EXTRA_BITS
# A term this many binades below the other is only a sticky bit, so any smaller one rounds like it.
_STICKY_REACH = 300
# Factors between these have a product in the safe range.
_LOW, _HIGH = math.sqrt(SAFE_LOW), math.sqrt(SAFE_HIGH)


def round_pair(high: float, low: float, random: int, rule: Rule) -> float:
    """high + low at the format's precision, with no regard for its range."""
    # Where `low` points toward zero, `high` was rounded away from it, and the pattern before is the one wanted.
    inward = (low != 0.0) & ((low < 0.0) != (high < 0.0))
    truncated = bits_of(high) - inward
    extra = 0
    if low != 0.0:
        # The size of `low`, in units of the last extra bit. One that underflows must still set the sticky bit.
        units = max(abs(low) / float_of(truncated & _EXPONENT_FIELD) * (2.0**52 * _EXTRA_UNITS), 2.0**-60)
        extra = int(units)
        extra |= extra != units
        extra = (1 << EXTRA_BITS) - extra if inward else extra
    # Line up the last bit kept and the EXTRA_BITS after it. Any further ones go into the sticky bit.
    spare = rule.spare
    excess = max(spare - EXTRA_BITS, 0)
    tail = (truncated & ((2 << spare) - 1)) << max(EXTRA_BITS - spare, 0) >> excess
    tail |= extra >> spare
    tail |= (extra & ((1 << spare) - 1)) | (truncated & ((1 << excess) - 1)) != 0
    # The increment has carried if it has changed the last bit kept.
    carry = ((round_bits(tail | (truncated & _SIGN), random, rule) ^ tail) >> EXTRA_BITS) & 1
    return float_of(((truncated >> spare) + carry) << spare)


def _in_range(rounded: float, rule: Rule) -> float:
    """A rounded result of finite operands, overflowed or flushed."""
    if abs(rounded) > rule.max_finite:
        return math.copysign(rule.overflowed_down if rounded < 0 else rule.overflowed_up, rounded)
    return math.copysign(0.0, rounded) if rule.flush and abs(rounded) < rule.min_normal else rounded


def _not_finite(total: float, rule: Rule) -> float:
    return math.copysign(rule.infinite, total) if total == total else total


def wide_add(a: float, b: float, random: int, rule: Rule) -> float:
    """a + b, rounded once. A subnormal sum of two values of the format is exact, so it needs no case of its own."""
    if abs(a) < abs(b):
        a, b = b, a
    high = a + b
    if high == 0.0:
        return zero_sum(a, b, rule)
    if abs(high) < math.inf:
        return _in_range(round_pair(high, b - (high - a), random, rule), rule)
    if not (abs(a) < math.inf and abs(b) < math.inf):
        return _not_finite(high, rule)
    # Float64 overflowed, and the format may yet round down. Both operands are large, so halving them is exact.
    high = a / 2 + b / 2
    return _in_range(2 * round_pair(high, b / 2 - (high - a / 2), random, rule), rule)


def _sum_of_three(a: Any, high: Any, low: Any) -> tuple[Any, Any]:
    """a + high + low as a pair, whose low part carries a sticky bit."""
    total, rest = two_sum(a, high)
    nearest, lost = two_sum(rest, low)
    return two_sum(total, round_to_odd(nearest, lost) if lost != 0.0 else nearest)  # type: ignore[arg-type]


def wide_fma(a: float, b: float, c: float, random: int, rule: Rule) -> float:
    """a x b + c, rounded once."""
    if a == 0.0 or b == 0.0 or not (abs(a) < math.inf and abs(b) < math.inf):
        return wide_add(a * b, c, random, rule)
    if not abs(c) < math.inf:
        return _not_finite(c, rule)
    if _LOW < abs(a) < _HIGH and _LOW < abs(b) < _HIGH and abs(c) < SAFE_HIGH:
        product, rest = two_product(a, b)  # type: ignore[arg-type]
        high, low = _sum_of_three(c, product, rest)
        if abs(high) > max(rule.min_normal, SAFE_LOW):
            return _in_range(round_pair(high, low, random, rule), rule)
    return _rescaled_fma(a, b, c, random, rule)


def _rescaled_fma(a: float, b: float, c: float, random: int, rule: Rule) -> float:
    """The same for any finite operands. They are scaled to lie near 1, where float64 has room on both sides."""
    a, a_exponent = math.frexp(a)
    b, b_exponent = math.frexp(b)
    c, c_exponent = math.frexp(c)
    product_exponent = a_exponent + b_exponent
    scale = max(product_exponent, c_exponent if c != 0.0 else rule.min_exponent, rule.min_exponent)
    a = math.ldexp(a, max(product_exponent - scale, -_STICKY_REACH))
    c = math.ldexp(c, max(c_exponent - scale, -_STICKY_REACH))
    product, rest = two_product(a, b)  # type: ignore[arg-type]
    high, low = _sum_of_three(c, product, rest)
    if high == 0.0:
        return rule.zero_sign * 0.0
    # Adding the smallest normal number to a subnormal result's size gives it the spacing that it should have.
    min_normal = math.ldexp(1.0, max(rule.min_exponent - scale, -_STICKY_REACH))
    offset = 0.0
    if abs(round_to_odd(high, low) if low != 0.0 else high) < min_normal:
        offset = math.copysign(min_normal, high)
        high, low = _sum_of_three(offset, high, low)
    rounded = math.copysign(round_pair(high, low, random, rule) - offset, high)
    # The scale can pass float64's own range, so it is undone in two steps.
    half = min(scale // 2, 1000)
    return _in_range(math.ldexp(rounded, half) * math.ldexp(1.0, min(scale - half, 1000)), rule)
