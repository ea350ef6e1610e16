"""Rounding one number, in plain Python that Numba can compile. `array/rounding/to_format.py` explains the carrier.

Subnormals and overflow are handled here, from the constants of a `Rounder`. Numba can compile neither
`round_exact`'s unbounded integers nor the rounder's array calls, and leaving a loop for them would cost a
hundred additions each time, in formats where a sum can stay subnormal or saturated throughout.

Only `rule_for` and `randoms_for` run outside the loops. They take each mode from `ieee.rounding.increment`.
"""

from __future__ import annotations

import math
from functools import cache
from typing import NamedTuple

import numpy as np

from fpsim.array.compiled.intrinsics import bits_of, float_of, prefer_wide_vectors
from fpsim.array.containers import Array
from fpsim.array.rounding.to_format import rounder_for
from fpsim.ieee.arithmetic import Arithmetic
from fpsim.ieee.rounding import EXTRA_BITS, increment


class Rule(NamedTuple):
    """An arithmetic, in the plain numbers that a compiled loop can take."""

    # The bits that `round_bits` drops, and the mask of the others. A wide format drops the extra bits of a pair.
    dropped: int
    keep: int
    # The increment of a positive number whose last bit is 0, and what a last bit of 1 and a minus sign add to it.
    usual: int
    if_odd: int
    if_negative: int
    min_normal: float
    max_finite: float
    overflowed_up: float
    overflowed_down: float
    infinite: float
    flush: bool
    # -1.0 if x + -x is -0, and 1.0 if it is +0.
    zero_sign: float
    # How many more bits a float64 has than the format.
    spare: int
    min_exponent: int


@cache
def rule_for(arithmetic: Arithmetic) -> Rule:
    """The rule of an arithmetic, built once."""
    rounder = rounder_for(arithmetic)
    dropped = rounder.dropped if rounder.narrow else EXTRA_BITS
    usual = increment(arithmetic.rounding, 0, dropped, 0, 0)
    return Rule(
        dropped=dropped,
        keep=-(1 << dropped),
        usual=usual,
        if_odd=increment(arithmetic.rounding, 1 << dropped, dropped, 0, 0) - usual,
        if_negative=increment(arithmetic.rounding, 0, dropped, 1, 0) - usual,
        min_normal=rounder.min_normal,
        max_finite=rounder.max_finite,
        overflowed_up=rounder.overflowed[0],
        overflowed_down=rounder.overflowed[1],
        infinite=rounder.infinite,
        flush=arithmetic.flush_subnormals,
        zero_sign=-1.0 if arithmetic.mode.downward else 1.0,
        spare=rounder.dropped,
        min_exponent=arithmetic.format.min_exponent,
    )


def randoms_for(arithmetic: Arithmetic, random_bits: Array) -> Array:
    """Stochastic rounding's increment for each uint64 of random bits. Other modes round with a `random` of 0."""
    randoms: Array = increment(arithmetic.rounding, 0, rule_for(arithmetic).dropped, 0, random_bits)
    return randoms.view(np.int64)


def round_bits(bits: int, random: int, rule: Rule) -> int:
    """A signed pattern with its dropped bits rounded off. It does not branch on the value, so loops of it vectorise."""
    if rule.if_odd:
        bits += -((bits >> rule.dropped) & 1) & rule.if_odd
    elif rule.if_negative:
        bits += (bits >> 63) & rule.if_negative
    return (bits + (rule.usual + random)) & rule.keep


def round_carrier(carrier: float, random: int, rule: Rule) -> float:
    """A float64 that is exact or rounded to odd, in a narrow arithmetic, as `Rounder.round` gives it.

    A zero keeps its sign, even in a format that has no negative zero.
    """
    size = abs(carrier)
    if rule.min_normal <= size <= rule.max_finite:
        return float_of(round_bits(bits_of(carrier), random, rule))
    if size < rule.min_normal:
        # The spacing is fixed here, so round a fixed-point number. Its sign goes where a float64 has it.
        scaled = size / rule.min_normal * 2.0**52
        fixed = int(scaled)
        # The sticky bit. In a format whose least normal is above 1, the division itself can underflow.
        fixed |= (fixed != scaled) | ((scaled == 0.0) & (size != 0.0))
        sign = bits_of(math.copysign(0.0, carrier))
        size = (round_bits(fixed | sign, random, rule) ^ sign) * 2.0**-52 * rule.min_normal
        if rule.flush and size < rule.min_normal:
            size = 0.0
    elif size < math.inf:
        size = abs(float_of(round_bits(bits_of(carrier), random, rule)))
        if size > rule.max_finite:
            size = rule.overflowed_down if carrier < 0 else rule.overflowed_up
    elif size == math.inf:
        size = rule.infinite
    return math.copysign(size, carrier) if size == size else math.nan


def round_row(carriers: Array, rule: Rule) -> None:
    """`round_carrier` in place, with no random bits. A vector pays for every branch, so the usual case goes apart."""
    prefer_wide_vectors()
    unusual = 0
    for j in range(len(carriers)):
        size = abs(carriers[j])
        unusual |= (size != 0.0) & ((size < rule.min_normal) | (not size <= rule.max_finite))
    if unusual:
        for j in range(len(carriers)):
            carriers[j] = round_carrier(carriers[j], 0, rule)
    else:
        for j in range(len(carriers)):
            carriers[j] = float_of(round_bits(bits_of(carriers[j]), 0, rule))


def round_to_odd(high: float, low: float) -> float:
    """high + low, where `low` is not zero, as a float64 whose lowest bit is a sticky bit."""
    inward = (low < 0.0) != (high < 0.0)
    return float_of((bits_of(high) - inward) | 1)


def zero_sum(a: float, b: float, rule: Rule) -> float:
    """a + b where that is zero, with the sign that the mode gives it."""
    return rule.zero_sign * (rule.zero_sign * a + rule.zero_sign * b)


def odd_sum(a: float, b: float, rule: Rule) -> float:
    """The carrier of a + b."""
    total = a + b
    # TwoSum: `low` is what the float64 addition lost. It is NaN if the total is not finite.
    b_part = total - a
    low = (a - (total - b_part)) + (b - b_part)
    if abs(low) > 0.0:
        total = round_to_odd(total, low)
    elif total == 0.0:
        total = zero_sum(a, b, rule)
    return total


def narrow_add(a: float, b: float, random: int, rule: Rule) -> float:
    """a + b, rounded once. With an exact product for `b`, it is a fused multiply-add."""
    total = a + b
    if total - a == b and total - b == a and rule.min_normal <= abs(total) <= rule.max_finite:
        return float_of(round_bits(bits_of(total), random, rule))  # Nearly always the sum is exact and normal.
    return round_carrier(odd_sum(a, b, rule), random, rule)
