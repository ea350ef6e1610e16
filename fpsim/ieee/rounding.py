"""Rounding: the one place where an exact result becomes a bit pattern.

An exact result is a sign and significand x 2**exponent, where the significand is an integer of any length.
A format keeps only its leading bits. Three bits decide whether the part that is kept goes up by one:

- the *last* bit kept, which says whether that part is even or odd;
- the *guard* bit, the first one dropped, which is worth half of the last;
- the *sticky* bit, which is 1 if any bit after the guard is.

To round, add an *increment* to the significand and cut the dropped bits off. The increment is chosen so
that it carries into the kept bits exactly when the mode wants the larger magnitude.

For example, the 8-bit format e4m3 keeps four bits: a leading 1 and three of fraction. 3.25 x 3.25 is
exactly 10.5625, or 0b10101001 x 2**-4:

      1010 1001     the last bit is 0, the guard bit is 1, and the 001 after it makes the sticky bit 1
    + 0000 0111     nearest-even's increment: just short of a half, plus the last bit
    = 1011 0000     it carries, so the result is 0b1011, or 11, and it is inexact

10.5 is 1010 1000, a tie: guard 1 and sticky 0. The same increment does not carry, which leaves the even 10.

This file is the specification. The array path calls the same `increment` and is tested against
`round_exact` bit for bit. The choices that IEEE 754 leaves open are all made here:

- every NaN result is the positive quiet NaN with no payload;
- tininess, which is being smaller than every normal number, is judged after rounding unless the
  `Arithmetic` (a format, a rounding mode and their options) says "before";
- flush-to-zero acts on the rounded result, so a value that rounds up to a normal number survives;
- a format with no infinity overflows to NaN if it has one, and saturates if it has not;
- a format with no negative zero gives +0 in its place.
"""

from __future__ import annotations

from enum import IntFlag
from fractions import Fraction
from typing import Any, NamedTuple

from fpsim.errors import InputError
from fpsim.ieee.arithmetic import Arithmetic
from fpsim.ieee.formats import Format

# Stochastic rounding compares this many discarded bits with random ones. It is the most that a float64
# holds below a binary32 significand with a bit left over for sticky: 53 - 24 - 1.
RANDOM_BITS = 28
# An inexact quotient or root carries this many bits below the format's last, then a sticky bit.
EXTRA_BITS = 32


class Flags(IntFlag):
    """IEEE 754's five exception flags."""

    INEXACT = 1
    UNDERFLOW = 2
    OVERFLOW = 4
    DIVIDE_BY_ZERO = 8
    INVALID = 16


NO_FLAGS = Flags(0)
_UNDERFLOWED = Flags.UNDERFLOW | Flags.INEXACT
_OVERFLOWED = Flags.OVERFLOW | Flags.INEXACT


class Outcome(NamedTuple):
    """The bit pattern that an operation gives, and the exceptions that it raised."""

    bits: int
    flags: Flags


def increment(rounding: str, significand: Any, dropped: int, negative: Any, random_bits: Any) -> Any:
    """What to add to `significand` so that cutting off its `dropped` low bits rounds it.

    This is the definition of each mode. `dropped` is at least 1, `negative` is 0 or 1, and `random_bits` is 64
    random bits. The arguments may be arrays of unsigned ints, so it multiplies by 0 or 1 and never branches.
    """
    guard_bit = 1 << (dropped - 1)
    sticky_bits = guard_bit - 1
    match rounding:
        case "nearest-even":  # Carries if the guard bit is set, and so is the sticky bit or the last bit.
            last_bit = (significand >> dropped) & 1
            return sticky_bits + last_bit
        case "nearest-away":  # Carries if the guard bit is set.
            return guard_bit
        case "toward-zero":  # Never carries.
            return 0
        case "up":  # Carries if the number is positive and any dropped bit is set.
            positive = negative ^ 1
            return positive * (guard_bit | sticky_bits)
        case "down":  # Carries if the number is negative and any dropped bit is set.
            return negative * (guard_bit | sticky_bits)
        case "odd":  # Carries if the last bit is 0 and any dropped bit is set.
            even = ((significand >> dropped) & 1) ^ 1
            return even * (guard_bit | sticky_bits)
        case _:  # Stochastic. Dropped bits worth a fraction p of the last bit carry with probability p.
            used = min(dropped, RANDOM_BITS)
            fraction = random_bits >> (64 - used)
            fraction <<= dropped - used
            return fraction


def shift_and_round(significand: int, dropped: int, rounding: str, negative: int, random_bits: int) -> int:
    """significand / 2**dropped, rounded to an integer."""
    if dropped <= 0:
        return significand << -dropped
    incremented = significand + increment(rounding, significand, dropped, negative, random_bits)
    return int(incremented) >> dropped


def round_exact(
    negative: int, significand: int, exponent: int, arithmetic: Arithmetic, random_bits: int = 0
) -> Outcome:
    """Round ±significand x 2**exponent. Only stochastic rounding uses `random_bits`.

    A result whose bits never end, such as 1/3, comes with EXTRA_BITS beyond the precision and the lowest
    of them set, so that the sticky bit is right.
    """
    fmt = arithmetic.format
    sign = fmt.sign_bit if negative else 0
    zero = sign if fmt.negative_zero_bits else 0
    if not significand:
        return Outcome(zero, NO_FLAGS)

    # Find the last bit to keep. It lies `fraction_bits` below the leading bit. A subnormal result, one below
    # 2**min_exponent, has the spacing of the smallest normal numbers instead, and so keeps fewer bits.
    leading_exponent = exponent + significand.bit_length() - 1
    subnormal = leading_exponent < fmt.min_exponent
    result_exponent = fmt.min_exponent if subnormal else leading_exponent
    dropped = result_exponent - fmt.fraction_bits - exponent

    kept = shift_and_round(significand, dropped, arithmetic.rounding, negative, random_bits)

    # A pattern is a sign, an exponent field and the fraction, which is `kept` without its leading 1. The smallest
    # normal number's field is 1, but this subtraction gives 0: the leading 1 of `kept` is added in to make it up.
    # So a subnormal, which has no leading 1, gets a field of 0, and a carry such as 1111 to 10000 steps the
    # exponent up with no special case.
    exponent_field = result_exponent - fmt.min_exponent
    magnitude = (exponent_field << fmt.fraction_bits) + kept

    if magnitude > fmt.max_finite_bits:
        magnitude = overflow_bits(negative, arithmetic)
        return Outcome(sign_unless_nan(magnitude, sign, fmt), _OVERFLOWED)
    if arithmetic.flush_subnormals and magnitude < (1 << fmt.fraction_bits):  # Subnormal even after rounding.
        return Outcome(zero, _UNDERFLOWED)

    # The bits are final. What remains is to choose the flags.
    bits = sign | magnitude if magnitude else zero
    guard_or_sticky = dropped > 0 and significand & ((1 << dropped) - 1)
    if not guard_or_sticky:
        return Outcome(bits, NO_FLAGS)
    if subnormal and _is_tiny(negative, significand, leading_exponent, arithmetic, random_bits):
        return Outcome(bits, _UNDERFLOWED)
    return Outcome(bits, Flags.INEXACT)


def _is_tiny(negative: int, significand: int, leading_exponent: int, arithmetic: Arithmetic, random_bits: int) -> bool:
    """Whether an exact result below the normal range counts as tiny. One that is tiny and inexact underflows.

    Judged after rounding, it is not tiny if rounding with no limit on the exponent gives the smallest normal number.
    """
    fmt = arithmetic.format
    if arithmetic.tininess == "before" or leading_exponent < fmt.min_exponent - 1:
        return True
    dropped = significand.bit_length() - fmt.precision
    kept = shift_and_round(significand, dropped, arithmetic.rounding, negative, random_bits)
    carried = kept >> fmt.precision
    return not carried


def round_ratio(
    negative: int, numerator: int, denominator: int, exponent: int, arithmetic: Arithmetic, random_bits: int = 0
) -> Outcome:
    """Round ±numerator / denominator x 2**exponent."""
    quotient_bits = arithmetic.format.precision + EXTRA_BITS + 1
    shift = max(quotient_bits + denominator.bit_length() - numerator.bit_length(), 0)
    quotient, remainder = divmod(numerator << shift, denominator)
    sticky = remainder != 0
    return round_exact(negative, quotient | sticky, exponent - shift, arithmetic, random_bits)


def round_fraction(value: Fraction, arithmetic: Arithmetic, random_bits: int = 0) -> Outcome:
    """Round a rational number. Zero gives +0."""
    return round_ratio(value < 0, abs(value.numerator), value.denominator, 0, arithmetic, random_bits)


def infinite_bits(arithmetic: Arithmetic) -> int:
    """The magnitude that stands for an infinite result."""
    fmt = arithmetic.format
    if arithmetic.saturate:
        return fmt.max_finite_bits
    return fmt.infinity_bits or fmt.nan_bits or fmt.max_finite_bits


def overflow_bits(negative: int, arithmetic: Arithmetic) -> int:
    """The magnitude that a finite result too large for the format gives."""
    if arithmetic.mode.overflows_to_infinity(negative):
        return infinite_bits(arithmetic)
    return arithmetic.format.max_finite_bits


def sign_unless_nan(magnitude: int, sign: int, fmt: Format) -> int:
    """A pattern from its parts. NaN results are always positive."""
    return magnitude if magnitude == fmt.nan_bits else sign | magnitude


def infinity(negative: int, arithmetic: Arithmetic, flags: Flags = NO_FLAGS) -> Outcome:
    """An exactly infinite result, or what the arithmetic has in its place."""
    fmt = arithmetic.format
    magnitude = infinite_bits(arithmetic)
    if magnitude != fmt.infinity_bits:
        flags |= _OVERFLOWED
    sign = fmt.sign_bit if negative else 0
    return Outcome(sign_unless_nan(magnitude, sign, fmt), flags)


def nan(fmt: Format, invalid: bool) -> Outcome:
    """A NaN result."""
    if fmt.nan_bits is None:
        raise no_nan(fmt)
    return Outcome(fmt.nan_bits, Flags.INVALID if invalid else NO_FLAGS)


def no_nan(fmt: Format) -> InputError:
    """The error for a NaN in a format that cannot hold one: any number in its place would mislead."""
    return InputError(f"a value is NaN, and {fmt} has no NaN to hold it")
