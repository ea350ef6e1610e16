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


def _pivot_bits(place: int) -> int:
    """The *pivot* for units of 2**(place + _LOWEST_EXPONENT), which is 1.5 x 2**52 of them.

    Adding it rounds a value to whole units, and leaves their number in the sum's low bits. What that rounding leaves of
    the value is exact.
    """
    return ((place + 1) << 52) | (1 << 51)


def _deposit(totals: Any, place: int, units: int) -> None:
    """In two halves, so that the totals of many blocks cannot overflow."""
    totals[place] += units & ((1 << _HALF_WORD) - 1)
    totals[place + _HALF_WORD] += units >> _HALF_WORD


def _add_two_digits(block: Any, kept: Any, signs: int, place: int, totals: Any) -> bool:
    """Copy a block to `kept`, and add it up in that pass if the digit at `place` and the one below hold it."""
    prefer_wide_vectors()
    lower = max(place - _WIDTH, 0)
    high_bits, low_bits = _pivot_bits(place), _pivot_bits(lower)
    high_pivot, low_pivot = float_of(high_bits), float_of(low_bits)
    high = low = changed = left = 0
    for i in range(len(block)):
        given = kept[i] = block[i]
        value = float_of(bits_of(np.float64(given)) & signs)
        moved = value + high_pivot
        high += bits_of(moved) - high_bits
        changed |= bits_of(moved) ^ high_bits
        value -= moved - high_pivot
        moved = value + low_pivot
        low += bits_of(moved) - low_bits
        left |= bits_of(value - (moved - low_pivot))
    # A value that is too large for the digit changes the pivot's sign or exponent.
    if changed >> 52 or left & _MAGNITUDE:
        return False
    _deposit(totals, place, high)
    _deposit(totals, lower, low)
    return True


def _place_for(top: int) -> int:
    """The place that is _WIDTH bits below the bound of the value with these bits, or else the lowest there is."""
    return (top >> 52) + 52 - _WIDTH if top >> _WIDTH else 0


def _add_digits(values: Any, absolute: bool, copy: Any, rest: Any, totals: Any) -> bool:
    """Add to totals[k] the values' whole multiples of 2**(k + _LOWEST_EXPONENT). False if a value is too large.

    Two digits usually do, at the places that served the block before. Otherwise digits are cut until nothing is left.
    `copy` gets the values, which takes no longer than reading them. One that is not wanted has room for just a block.
    """
    prefer_wide_vectors()
    signs = _MAGNITUDE if absolute else -1
    likely = -1
    for first in range(0, len(values), _BLOCK):
        block = values[first : first + _BLOCK]
        kept = copy[first:] if len(copy) == len(values) else copy
        if likely >= 0 and _add_two_digits(block, kept, signs, likely, totals):
            continue
        top = 0
        for i in range(len(block)):
            given = kept[i] = block[i]
            bits = bits_of(np.float64(given)) & signs
            rest[i] = float_of(bits)
            top = max(top, bits & _MAGNITUDE)
        if top >> 52 >= _TOO_LARGE:
            return False
        likely, digits = _place_for(top), 0
        while top:
            place = _place_for(top)
            pivot_bits = _pivot_bits(place)
            pivot = float_of(pivot_bits)
            total = top = 0
            for i in range(len(block)):
                moved = rest[i] + pivot
                total += bits_of(moved) - pivot_bits
                rest[i] -= moved - pivot
                top = max(top, bits_of(rest[i]) & _MAGNITUDE)
            _deposit(totals, place, total)
            digits += 1
        if digits > 2:
            likely = -1
    return True


def scaled_sum(values: Array, absolute: bool, copy: Array | None = None) -> tuple[int, int] | None:
    """(n, e) such that n x 2**e is the sum of 1-D values or of their sizes, or None if NumPy should do it.

    If there is an answer, the values are all finite, and `copy` now holds them.
    """
    if len(values) < _BLOCK or not is_plain(values):
        return None
    if (loop := compiled(_add_digits, len(values) * _SECONDS_EACH)) is None:
        return None
    totals = np.zeros(2048 + _HALF_WORD, dtype=np.int64)
    copy = np.empty(_BLOCK, values.dtype) if copy is None else copy
    if not loop(read_only(values), absolute, copy, np.empty(_BLOCK), totals):
        return None
    places = np.flatnonzero(totals).tolist() or [-_LOWEST_EXPONENT]
    return sum(int(totals[place]) << (place - places[0]) for place in places), places[0] + _LOWEST_EXPONENT
