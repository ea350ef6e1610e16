"""A tensor core's five steps as a loop. `array/tensor_core.py` explains them, and has the form for NumPy."""

from __future__ import annotations

import math
from typing import Any, NamedTuple

import numpy as np

from fpsim.array.compiled.intrinsics import bits_of, float_of, prefer_wide_vectors
from fpsim.array.compiled.loader import Loop, compiled
from fpsim.array.compiled.panels import add_products, aligned
from fpsim.array.compiled.rounding import Rule, round_row, rule_for
from fpsim.array.containers import Array
from fpsim.array.dispatch import operate
from fpsim.ieee.arithmetic import Arithmetic

# An exponent for a value that takes no part in lining up, so low that a product with it is never the largest.
ABSENT = -1000
# A sum this large gives infinity, even though cutting toward zero would give the largest finite number.
OVERFLOW = 2.0**128
# What NumPy takes over one product, and at least over one row of them.
_SECONDS_EACH = 6e-9
_SECONDS_A_ROW = 3e-6
_BIAS = 1023


class Unit(NamedTuple):
    """A tensor core and its output, in plain numbers. The two lowest exponents are those of the formats."""

    k: int
    fraction_bits: int
    floor: int
    lowest_input: int
    lowest_output: int


def _exponent(value: float, lowest: int) -> int:
    exponent = ((bits_of(value) >> 52) & 0x7FF) - _BIAS
    return ABSENT if value == 0 or exponent > _BIAS else max(exponent, lowest)


def _power_of_two(exponent: int) -> float:
    return float_of((exponent + _BIAS) << 52)


def _add_block(
    x: Array, y: Array, y_exponents: Array, row: Array, largest: Array, scale: Array, unit: Unit, rule: Rule
) -> None:
    """One block of products x[k] * y[k, j], onto each accumulator row[j]."""
    prefer_wide_vectors()
    width = len(row)
    # Line up, by scaling the last bit kept to 1. Exponents stay in 16 bits, so that a vector holds many.
    for j in range(width):
        largest[j] = max(_exponent(row[j], unit.lowest_output), unit.floor)
    for k in range(len(x)):
        exponent = _exponent(np.float64(x[k]), unit.lowest_input)
        for j in range(width):
            largest[j] = max(largest[j], np.int16(exponent + y_exponents[k, j]))
    for j in range(width):
        scale[j] = _power_of_two(unit.fraction_bits - largest[j])
        row[j] = np.trunc(row[j] * scale[j])
    # Multiply, cut and add.
    for k in range(len(x)):
        factor = np.float64(x[k])
        for j in range(width):
            row[j] += np.trunc(factor * y[k, j] * scale[j])
    # Round.
    for j in range(width):
        exact = row[j] * _power_of_two(largest[j] - unit.fraction_bits)
        row[j] = exact * math.inf if abs(exact) >= OVERFLOW else exact
    round_row(row, rule)


def _multiply(
    a: Array,
    b: Array,
    totals: Array,
    y: Array,
    y_exponents: Array,
    largest: Array,
    scale: Array,
    unit: Unit,
    rule: Rule,
) -> None:
    prefer_wide_vectors()
    matrices, rows, depth = a.shape
    for m in range(matrices):
        for first in range(0, depth, unit.k):
            block = b[m, first : first + unit.k]
            for k in range(len(block)):
                for j in range(block.shape[1]):
                    y[k, j] = block[k, j]
                    y_exponents[k, j] = _exponent(y[k, j], unit.lowest_input)
            for i in range(rows):
                _add_block(a[m, i, first : first + unit.k], y, y_exponents, totals[m, i], largest, scale, unit, rule)


def block_loop(shape: tuple[int, ...]) -> Loop | None:
    """The compiled loop, if it is worth loading for products of this shape, with K first."""
    count = math.prod(shape)
    return compiled(_multiply, count * _SECONDS_EACH + shape[0] * _SECONDS_A_ROW) if count else None


def chain_blocks(
    loop: Loop, a: Array, b: Array, c: Array, unit: Unit, rounding: Arithmetic, dtype: Any, reading: Arithmetic | None
) -> Array:
    """`tensor_core.chain`, with its `block_loop`. `dtype` holds the factors."""
    rule = rule_for(rounding)

    def add_panel(left: Array, right: Array, totals: Array) -> None:
        if reading is not None:
            left, right = (operate("convert", (x,), reading) for x in (left, right))
        width = totals.shape[-1]
        block = aligned((unit.k, width), np.float64), aligned((unit.k, width), np.int16)
        loop(left, right, totals, *block, aligned((width,), np.int16), aligned((width,), np.float64), unit, rule)

    with np.errstate(all="ignore"):
        totals = add_products(add_panel, a, b, np.asarray(c, np.float64), dtype, unit.k)
        totals += 0.0  # A zero result is +0. The sign of a zero accumulator has changed no other.
    return totals
