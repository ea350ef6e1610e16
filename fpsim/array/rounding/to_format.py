"""Rounding on arrays. `ieee/rounding.py` is the specification, and explains the terms.

Each exact result is held in a float64, its *carrier*. A carrier's bit pattern is a magnitude with spare low
bits, so rounding it to a narrower format is `ieee.rounding.increment` and a mask, and a carry out of the
fraction steps the exponent up by itself. A result that float64 cannot hold arrives rounded to odd, which
makes the carrier's lowest bit a sticky bit, or as a pair: the nearest float64 and what is left.

Subnormals and overflow are handled here apart from `round_exact`, which takes a microsecond an element,
because in formats of 8 and 16 bits they can be most of an array. The decisions are still made only there:
each mode's increment, and the values that an overflow and an infinity become.
"""

from __future__ import annotations

from functools import cache
from typing import Any

import numpy as np

from fpsim.array.containers import Array, container, with_own_zeros
from fpsim.ieee.arithmetic import Arithmetic
from fpsim.ieee.formats import BINARY32, BINARY64
from fpsim.ieee.numbers import to_float
from fpsim.ieee.rounding import EXTRA_BITS, increment, infinite_bits, overflow_bits

_ONE = np.uint64(1)
_SIGN_SHIFT = np.uint64(63)
# Inside this range, splitting a float64 into halves and multiplying them neither overflows nor underflows.
SAFE_LOW, SAFE_HIGH = 2.0**-900, 2.0**900
# With more dropped bits than this, they, EXTRA_BITS, the last bit kept and a carry would not fit in 64.
_MOST_DROPPED = 62 - EXTRA_BITS


class Rounder:
    """The constants of one arithmetic, and rounding into it."""

    def __init__(self, arithmetic: Arithmetic) -> None:
        fmt = arithmetic.format
        self.arithmetic = arithmetic
        self.dtype = container(fmt)
        # How many of a carrier's bits the format drops, and the mask of those that it keeps.
        self.dropped = 52 - fmt.fraction_bits
        self.keep = np.uint64(2**64 - (1 << self.dropped))
        self.min_normal = float(fmt.min_normal)
        self.max_finite = float(fmt.max_finite)
        # The magnitudes that an infinity becomes, and that a positive and a negative overflow become.
        self.infinite = to_float(infinite_bits(arithmetic), fmt)
        self.overflowed = [to_float(overflow_bits(negative, arithmetic), fmt) for negative in (0, 1)]
        plain = arithmetic.mode.ties_to_even and not (arithmetic.flush_subnormals or arithmetic.saturate)
        # The host's own arithmetic is this arithmetic.
        self.native = plain and fmt in (BINARY32, BINARY64)
        # Products of two values are exact in float64, with room below for the random bits and a sticky bit.
        self.narrow = fmt.precision <= 24 and fmt.min_exponent > -400 and fmt.max_exponent < 400

    def flush(self, values: Array) -> Array:
        """Operands as the arithmetic reads them."""
        if not self.arithmetic.flush_subnormals:
            return values
        return with_own_zeros(flush_below(values, self.min_normal), self.arithmetic.format)

    def _increment(self, significand: Array, dropped: int, signed: Array, random_bits: Array | None) -> Any:
        mode = self.arithmetic.mode
        negative = signed.view(np.uint64) >> _SIGN_SHIFT if mode.depends_on_sign else 0
        return increment(mode.name, significand, dropped, negative, random_bits)

    def round(self, carrier: Array, random_bits: Array | None, out: Array) -> None:
        """Round a 1-D float64 array into a narrow format, in `out`. Each element is exact or rounded to odd."""
        if self.native:
            out[...] = carrier
            return
        bits = carrier.view(np.uint64)
        if self.arithmetic.mode.truncates:
            kept = bits & self.keep
        else:
            kept = bits + self._increment(bits, self.dropped, carrier, random_bits)
            kept &= self.keep
        out[...] = kept.view(np.float64)
        # The ends of the range are rare, and are quickest looked for in the narrower result.
        size = np.abs(out, out=kept.view(out.dtype)[: len(out)])
        smallest = np.minimum.reduce(size)
        largest = np.maximum.reduce(size)
        # The tests are negated so that a NaN passes them.
        if not smallest > self.min_normal:
            tiny = np.flatnonzero((np.abs(carrier) < self.min_normal) & (carrier != 0))
            if tiny.size:
                out[tiny] = self._subnormal(carrier[tiny], None if random_bits is None else random_bits[tiny])
        # A NaN with a full payload can carry all the way round to a zero.
        if not largest < self.max_finite or (smallest == 0 and np.isnan(carrier.max())):
            huge = np.flatnonzero(~(np.abs(carrier) <= self.max_finite))
            out[huge] = self._overflow(carrier[huge], out[huge])

    def _subnormal(self, carrier: Array, random_bits: Array | None) -> Array:
        # Below the normal range the spacing is fixed, so this is rounding of a fixed-point number.
        unit = self.min_normal * 2.0**-52
        scaled = np.abs(carrier) / unit
        whole = np.floor(scaled)
        sticky = (whole != scaled) | (whole == 0)  # No carrier here is zero, so a zero has lost bits.
        significand = whole.astype(np.uint64) | sticky
        significand += self._increment(significand, self.dropped, carrier, random_bits)
        significand &= self.keep
        size = significand.astype(np.float64) * unit
        return self.flush(np.copysign(size, carrier))

    def _overflow(self, carrier: Array, rounded: Array) -> Array:
        """Results for carriers past the largest finite number. Some round back to it, and do not overflow."""
        size = np.where(carrier < 0, self.overflowed[1], self.overflowed[0])
        size = np.where(np.abs(rounded) <= self.max_finite, np.abs(rounded), size)
        size = np.where(np.isinf(carrier), self.infinite, size)
        return np.where(np.isnan(carrier) | np.isnan(size), np.nan, np.copysign(size, carrier))

    def round_pair(self, high: Array, low: Array, random_bits: Array | None) -> tuple[Array, Array]:
        """Round high + low into any format, and say where the result is not proven.

        `high` is the nearest float64 to the exact result. Only the normal range is proven.
        """
        size = np.abs(high)
        inside = (size >= max(2 * self.min_normal, SAFE_LOW)) & (size < min(self.max_finite, SAFE_HIGH))
        unproven = ~(inside & np.isfinite(low))
        if self.native and self.dropped == 0:
            return high.copy(), unproven
        truncated, extra = _truncate_pair(high, low, unproven)
        # Build the end of the exact significand in one word: the last bit kept, the dropped ones, the extra ones.
        # Extra bits that do not fit go into its sticky bit.
        excess = max(self.dropped - _MOST_DROPPED, 0)
        tail = truncated & np.uint64((2 << self.dropped) - 1)
        tail <<= np.uint64(EXTRA_BITS - excess)
        tail |= extra >> np.uint64(excess)
        tail |= (extra & np.uint64((1 << excess) - 1)) != 0
        dropped = self.dropped + EXTRA_BITS - excess
        # The increment has carried if it has changed the last bit kept.
        changed = tail + self._increment(tail, dropped, high, random_bits)
        changed ^= tail
        carry = (changed >> np.uint64(dropped)) & _ONE
        rounded = truncated & self.keep
        rounded += carry << np.uint64(self.dropped)
        return rounded.view(np.float64), unproven


def _truncate_pair(high: Array, low: Array, unproven: Array) -> tuple[Array, Array]:
    """high + low cut toward zero to a float64's pattern, and the EXTRA_BITS after it, the lowest being sticky."""
    # Where `low` points toward zero, `high` was rounded away from it, and the pattern before is the one wanted.
    inward = (low != 0) & (np.signbit(low) != np.signbit(high))
    truncated = high.view(np.uint64) - inward
    ulp = np.abs((truncated + _ONE).view(np.float64) - truncated.view(np.float64))
    # The size of `low`, in units of the last extra bit. One that underflows must still set the sticky bit.
    units = np.where(unproven, 0.0, np.abs(low) / ulp * 2.0**EXTRA_BITS)
    units = np.where(low != 0, np.maximum(units, 2.0**-60), 0.0)
    whole_units = np.floor(units)
    extra = np.where(inward, 2.0**EXTRA_BITS - np.ceil(units), whole_units).astype(np.uint64)
    extra |= units != whole_units
    return truncated, extra


@cache
def rounder_for(arithmetic: Arithmetic) -> Rounder:
    """The rounder of an arithmetic, built once."""
    return Rounder(arithmetic)


def in_safe_range(values: Array) -> Array:
    """Where a size lies between SAFE_LOW and SAFE_HIGH. A NaN does not."""
    size = np.abs(values)
    return np.asarray((size > SAFE_LOW) & (size < SAFE_HIGH))


def flush_below(values: Array, min_normal: float) -> Array:
    """`values` with those smaller than `min_normal` replaced by a zero of the same sign."""
    return np.where(np.abs(values) < min_normal, np.copysign(values.dtype.type(0), values), values)


def to_odd(high: Array, low: Array) -> Array:
    """high + low rounded to odd in float64, from which one more rounding is still correct."""
    if not low.any():
        return high
    inexact = np.abs(low) > 0
    inward = inexact & (np.signbit(low) != np.signbit(high))
    return np.asarray((high.view(np.uint64) - inward) | inexact).view(np.float64)
