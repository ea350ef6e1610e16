"""The exact sum of a long array, in digits that `array/exact.py` joins as Python integers."""

from __future__ import annotations

from typing import Any

import numpy as np

from fpsim.array.compiled.intrinsics import bits_of, float_of, prefer_wide_vectors
from fpsim.array.compiled.loader import compiled
from fpsim.array.containers import Array, is_plain, read_only

# What the loop saves on each value, beside NumPy's several passes.
_SECONDS_EACH = 4e-9
# A block's digits, of _WIDTH bits each, add up in an int64, and the block stays in the nearest cache.
_BLOCK = 1024
_WIDTH = 50
_MAGNITUDE = (1 << 63) - 1
_HALF_WORD = 32
# Every float64 is a multiple of 2**_LOWEST_EXPONENT.
_LOWEST_EXPONENT = -1074
# The exponent field from which a digit's pivot would overflow. Infinities and NaN lie above it too.
_TOO_LARGE = 2047 - (53 - _WIDTH)


def _add_digits(values: Any, absolute: bool, rest: Any, totals: Any) -> bool:
    """Add to totals[k] the values' whole multiples of 2**(k + _LOWEST_EXPONENT). False if a value is too large.

    Adding a *pivot* of 1.5 x 2**52 units rounds a value to whole units, and leaves their number in the sum's low bits.
    What that rounding leaves is exact, and is cut in turn until it is zero. Two digits usually do.
    """
    prefer_wide_vectors()
    signs = _MAGNITUDE if absolute else -1
    for first in range(0, len(values), _BLOCK):
        block = values[first : first + _BLOCK]
        top = 0
        for i in range(len(block)):
            bits = bits_of(np.float64(block[i])) & signs
            rest[i] = float_of(bits)
            top = max(top, bits & _MAGNITUDE)
        if top >> 52 >= _TOO_LARGE:
            return False
        while top:
            # The unit is _WIDTH bits below the largest value's bound, or else the smallest there is.
            place = (top >> 52) + 52 - _WIDTH if top >> _WIDTH else 0
            pivot_bits = ((place + 1) << 52) | (1 << 51)
            pivot = float_of(pivot_bits)
            total = top = 0
            for i in range(len(block)):
                moved = rest[i] + pivot
                total += bits_of(moved) - pivot_bits
                rest[i] -= moved - pivot
                top = max(top, bits_of(rest[i]) & _MAGNITUDE)
            # In two halves, so that the totals of many blocks cannot overflow.
            totals[place] += total & ((1 << _HALF_WORD) - 1)
            totals[place + _HALF_WORD] += total >> _HALF_WORD
    return True


def scaled_sum(values: Array, absolute: bool) -> tuple[int, int] | None:
    """(n, e) such that n x 2**e is the sum of 1-D values or of their sizes, or None if NumPy should do it."""
    if len(values) < _BLOCK or not is_plain(values):
        return None
    if (loop := compiled(_add_digits, len(values) * _SECONDS_EACH)) is None:
        return None
    totals = np.zeros(2048 + _HALF_WORD, dtype=np.int64)
    if not loop(read_only(values), absolute, np.empty(_BLOCK), totals):
        return None
    places = np.flatnonzero(totals).tolist() or [-_LOWEST_EXPONENT]
    return sum(int(totals[place]) << (place - places[0]) for place in places), places[0] + _LOWEST_EXPONENT
