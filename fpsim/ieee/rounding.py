"""The rounding funnel: the one place where an exact result becomes a bit pattern.

This file is the specification. The array path calls the same `increment` and is tested against
`round_exact` bit for bit. The choices that IEEE 754 leaves open are all made here:

- every NaN result is the positive quiet NaN with no payload;
- tininess is detected after rounding unless the arithmetic says "before";
- flush-to-zero acts on the rounded result, so a value that rounds up to a normal number survives;
- a format with no infinity overflows to NaN if it has one, and saturates if it has not.
"""

from __future__ import annotations

from enum import IntFlag
from fractions import Fraction
from typing import Any, NamedTuple

from fpsim.errors import InputError
from fpsim.ieee.arithmetic import Arithmetic
from fpsim.ieee.formats import Format

# Stochastic rounding compares this many discarded bits with random ones. It is the most that a float64
# holds below a binary32 significand with a bit left over for sticky.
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


def increment(rounding: str, significand: Any, dropped: int, negative: Any, word: Any) -> Any:
    """What to add to `significand` so that cutting off its `dropped` low bits rounds it.

    Every rounding mode is one line here. The arguments are ints, or arrays of unsigned ints; `negative`
    is 0 or 1 and `word` is 64 random bits.
    """
    almost_one = (1 << dropped) - 1
    match rounding:
        case "nearest-even":
            return ((significand >> dropped) & 1) + (almost_one >> 1)
        case "nearest-away":
            return 1 << (dropped - 1)
        case "toward-zero":
            return 0
        case "up":
            return (negative ^ 1) * almost_one
        case "down":
            return negative * almost_one
        case "odd":
            return ((significand >> dropped) & 1 ^ 1) * almost_one
        case _:
            used = min(dropped, RANDOM_BITS)
            return word >> (64 - used) << (dropped - used)


def shift_and_round(significand: int, dropped: int, rounding: str, negative: int, word: int) -> int:
    """significand / 2**dropped, rounded to an integer."""
    if dropped <= 0:
        return significand << -dropped
    return int(significand + increment(rounding, significand, dropped, negative, word)) >> dropped


def round_exact(negative: int, significand: int, exponent: int, arithmetic: Arithmetic, word: int = 0) -> Outcome:
    """Round ±significand x 2**exponent.

    A significand that is not exact must have EXTRA_BITS below the precision, the lowest of them set.
    """
    fmt = arithmetic.format
    sign = fmt.sign_bit if negative else 0
    if not significand:
        return Outcome(sign, NO_FLAGS)
    binade = exponent + significand.bit_length() - 1
    scale = max(binade, fmt.min_exponent)
    dropped = scale - fmt.fraction_bits - exponent
    kept = shift_and_round(significand, dropped, arithmetic.rounding, negative, word)
    # The hidden bit lands in the exponent field, so a carry out of the significand needs no special case.
    magnitude = ((scale - fmt.min_exponent) << fmt.fraction_bits) + kept
    if magnitude > fmt.max_finite_bits:
        return Outcome(sign_unless_nan(overflow_bits(negative, arithmetic), sign, fmt), _OVERFLOWED)
    if arithmetic.flush_subnormals and not magnitude >> fmt.fraction_bits:
        return Outcome(sign, _UNDERFLOWED)
    if dropped <= 0 or not significand & ((1 << dropped) - 1):
        return Outcome(sign | magnitude, NO_FLAGS)
    tiny = binade < fmt.min_exponent
    if binade == fmt.min_exponent - 1 and arithmetic.tininess == "after":
        unbounded = shift_and_round(significand, dropped - 1, arithmetic.rounding, negative, word)
        tiny = not unbounded >> fmt.precision
    return Outcome(sign | magnitude, _UNDERFLOWED if tiny else Flags.INEXACT)


def round_ratio(
    negative: int, numerator: int, denominator: int, exponent: int, arithmetic: Arithmetic, word: int = 0
) -> Outcome:
    """Round ±numerator / denominator x 2**exponent."""
    wanted = arithmetic.format.precision + EXTRA_BITS + 1
    shift = max(wanted + denominator.bit_length() - numerator.bit_length(), 0)
    quotient, rest = divmod(numerator << shift, denominator)
    return round_exact(negative, quotient | (rest != 0), exponent - shift, arithmetic, word)


def round_fraction(value: Fraction, arithmetic: Arithmetic, word: int = 0) -> Outcome:
    """Round a rational number. Zero gives +0."""
    return round_ratio(value < 0, abs(value.numerator), value.denominator, 0, arithmetic, word)


def infinite_bits(arithmetic: Arithmetic) -> int:
    """The magnitude that stands for an infinite result."""
    fmt = arithmetic.format
    return fmt.max_finite_bits if arithmetic.saturate else fmt.infinity_bits or fmt.nan_bits or fmt.max_finite_bits


def overflow_bits(negative: int, arithmetic: Arithmetic) -> int:
    """The magnitude that a finite result too large for the format gives."""
    stays_finite = arithmetic.rounding in ("toward-zero", "odd", "up" if negative else "down")
    return arithmetic.format.max_finite_bits if stays_finite else infinite_bits(arithmetic)


def sign_unless_nan(magnitude: int, sign: int, fmt: Format) -> int:
    """A pattern from its parts. NaN results are always positive."""
    return magnitude if magnitude == fmt.nan_bits else sign | magnitude


def infinity(negative: int, arithmetic: Arithmetic, flags: Flags = NO_FLAGS) -> Outcome:
    """An exactly infinite result, or what the arithmetic has in its place."""
    fmt = arithmetic.format
    magnitude = infinite_bits(arithmetic)
    if magnitude != fmt.infinity_bits:
        flags |= _OVERFLOWED
    return Outcome(sign_unless_nan(magnitude, fmt.sign_bit if negative else 0, fmt), flags)


def nan(fmt: Format, invalid: bool) -> Outcome:
    """A NaN result."""
    if fmt.nan_bits is None:
        raise no_nan(fmt)
    return Outcome(fmt.nan_bits, Flags.INVALID if invalid else NO_FLAGS)


def no_nan(fmt: Format) -> InputError:
    """The error for a NaN in a format that cannot hold one: any number in its place would mislead."""
    return InputError(f"a value is NaN, and {fmt} has no NaN to hold it")
