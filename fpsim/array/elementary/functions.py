"""Correctly rounded elementary functions on arrays.

An estimate and its error give an interval that holds the true value. Rounding never reverses order, so if both
ends round to one number, the true value does too. The few elements where they differ go to the scalar model.
"""

from __future__ import annotations

import math
from functools import cache

import numpy as np

from fpsim.array.containers import Array
from fpsim.array.elementary.estimates import ERROR, ESTIMATES, Estimate
from fpsim.array.elementary.multiword import Real
from fpsim.array.rounding.error_free import three_sum, two_sum
from fpsim.array.rounding.rescaling import round_rescaled
from fpsim.array.rounding.to_format import Rounder, to_odd
from fpsim.ieee import elementary
from fpsim.ieee.arithmetic import Arithmetic
from fpsim.ieee.formats import BINARY64
from fpsim.ieee.operations import on_floats

# 2**±this is outside every narrow format, and well inside float64.
_NARROW_REACH = 700
# A value this many binades below the normal range rounds like any smaller one.
_WIDE_REACH = 200
# A special value depends only on which of these an operand is like. See `_kinds`.
_SIZES = (0.0, 0.5, 1.0, 2.0, math.inf, math.nan)
_KINDS = (*_SIZES, *(-size for size in _SIZES))


def evaluate(name: str, operands: list[Array], rounder: Rounder, random_bits: Array | None) -> Array:
    """The function on 1-D float64 operands of one length, which are already flushed."""
    ordinary = _is_ordinary(name, operands)
    if ordinary.all():
        return _ordinary(name, operands, rounder, random_bits)
    out = np.empty(len(ordinary), dtype=rounder.dtype)
    for chosen, method in ((ordinary, _ordinary), (~ordinary, _special)):
        where = np.flatnonzero(chosen)
        if where.size:
            out[where] = method(
                name, [x[where] for x in operands], rounder, None if random_bits is None else random_bits[where]
            )
    return out


def _is_ordinary(name: str, operands: list[Array]) -> Array:
    """Where the operands are finite, nonzero and inside the domain."""
    x = operands[0]
    ordinary: Array = np.isfinite(x) & (x != 0)
    if name in elementary.POLES:
        ordinary &= x > elementary.POLES[name]
    if name == "pow":
        y = operands[1]
        ordinary &= np.isfinite(y) & (y != 0) & ((x > 0) | (y == np.floor(y)))
    return ordinary


def _ordinary(name: str, operands: list[Array], rounder: Rounder, random_bits: Array | None) -> Array:
    wide = not rounder.narrow
    estimate = ESTIMATES[name](*operands, wide)
    error = ERROR[wide] * (np.abs(estimate.correction.high) + estimate.slack)
    round_end = _round_wide if wide else _round_narrow
    lower = round_end(estimate, -error, rounder, random_bits)
    upper = round_end(estimate, error, rounder, random_bits)
    # In a format such as e4m3, both ends may overflow to NaN.
    agree = (lower == upper) | (np.isnan(lower) & np.isnan(upper))
    where = np.flatnonzero(~agree | np.isnan(error))
    if where.size:
        scalar = cache(lambda bits, *row: on_floats(name, row, rounder.arithmetic, bits))  # One case may fill an array.
        chosen_bits = [0] * len(where) if random_bits is None else random_bits[where].tolist()
        lower[where] = list(map(scalar, chosen_bits, *(x[where].tolist() for x in operands)))
    return lower


def _round_narrow(estimate: Estimate, shift: Array, rounder: Rounder, random_bits: Array | None) -> Array:
    """The estimate plus `shift`, rounded by way of one float64."""
    carrier = to_odd(*two_sum(estimate.anchor, estimate.correction.high + shift))
    carrier = np.ldexp(carrier, np.clip(estimate.scale, -_NARROW_REACH, _NARROW_REACH))
    out = np.empty(len(carrier), dtype=rounder.dtype)
    rounder.round(carrier, random_bits, out)
    return out


def _round_wide(estimate: Estimate, shift: Array, rounder: Rounder, random_bits: Array | None) -> Array:
    """The estimate plus `shift`, rounded as a pair. It is scaled to lie near 1 for that, and scaled back after."""
    fmt = rounder.arithmetic.format
    high, low = three_sum(estimate.anchor, estimate.correction.high, estimate.correction.low + shift)
    leading = np.frexp(to_odd(high, low))[1] - 1
    binade = leading + estimate.scale
    exponent = np.maximum(binade, fmt.min_exponent)
    move = np.maximum(binade - exponent, -_WIDE_REACH) - leading
    scaled = np.ldexp(high, move), np.ldexp(low, move)
    # A subnormal value is now below 1. Adding 1 to its size gives it the spacing of the smallest normal numbers.
    offset = np.copysign(binade < fmt.min_exponent, high)
    if offset.any():
        scaled = three_sum(offset, *scaled)
    return np.where(high == 0, 0.0, round_rescaled(scaled, offset, exponent, high, rounder, random_bits))


def _kinds(x: Array, exponent: bool) -> Array:
    """Each operand's index in _KINDS. A base is below, at or above 1. An exponent is fractional, odd or even."""
    size = np.abs(x)
    if exponent:
        kind = np.where(size != np.floor(size), 1, np.where(np.floor(size / 2) != size / 2, 2, 3))
    else:
        kind = 1 + (size >= 1) + (size > 1)
    kind = np.select([size == 0, np.isinf(size), np.isnan(size)], [0, 4, 5], kind)
    return np.asarray(kind + len(_SIZES) * np.signbit(x))


@cache
def _special_table(name: str) -> Array:
    """The scalar model's special values, with an axis of _KINDS for each operand."""
    table = np.full((len(_KINDS),) * elementary.FUNCTIONS[name], np.nan)
    for index in np.ndindex(table.shape):
        table[index] = on_floats(name, [_KINDS[i] for i in index], Arithmetic(BINARY64))
    return table


def _special(name: str, operands: list[Array], rounder: Rounder, random_bits: Array | None) -> Array:
    values = _special_table(name)[tuple(_kinds(x, exponent=i == 1) for i, x in enumerate(operands))]
    # Even 1 must be rounded, since a format with an unusual bias may not hold it.
    sign = np.copysign(1.0, values)
    zeros = np.zeros_like(values)
    round_end = _round_narrow if rounder.narrow else _round_wide
    ones = round_end(Estimate(sign, Real.of(zeros, not rounder.narrow)), zeros, rounder, random_bits)
    return np.select([np.abs(values) == 1, np.isinf(values)], [ones, sign * rounder.infinite], values)
