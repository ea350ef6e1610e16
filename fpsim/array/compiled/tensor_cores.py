"""A tensor core's five steps as a loop. `matrix_units/tensor_core.py` explains them, and has the form for NumPy."""

from __future__ import annotations

import math
from typing import Any, NamedTuple

import numpy as np

from fpsim.array.compiled.intrinsics import bits_of, float_of, prefer_wide_vectors
from fpsim.array.compiled.loader import Loop, compiled
from fpsim.array.compiled.panels import add_products, aligned
from fpsim.array.compiled.rounding import Rule, round_row
from fpsim.array.containers import Array

# An exponent for a value that takes no part in lining up, so low that a product with it is never the largest.
ABSENT = -1000
# A sum this large gives infinity, even though cutting toward zero would give the largest finite number.
OVERFLOW = 2.0**128
# What NumPy takes over one product, and at least over one row of them.
_SECONDS_EACH = 6e-9
_SECONDS_A_ROW = 3e-6
_BIAS = 1023
# Products taken for each load and store of an accumulator.
_GROUP = 4


class Unit(NamedTuple):
    """A tensor core and its output, in plain numbers. The two lowest exponents are those of the formats."""

    k: int
    fraction_bits: int
    floor: int
    lowest_input: int
    lowest_output: int
    rounding: Rule
    rounds_factors: bool
    reading: Rule


class _Scratch(NamedTuple):
    """A block's factors, padded to whole groups, and where each output lines up. Exponents have 16 bits, for speed."""

    x: Array
    x_exponents: Array
    y: Array
    y_exponents: Array
    largest: Array
    scale: Array


def _scratch(k: int, width: int) -> _Scratch:
    depth = -(-k // _GROUP) * _GROUP
    return _Scratch(
        x=np.empty(depth),
        x_exponents=np.empty(depth, np.int16),
        y=aligned((depth, width), np.float64),
        y_exponents=aligned((depth, width), np.int16),
        largest=aligned((width,), np.int16),
        scale=aligned((width,), np.float64),
    )


def _exponent(value: float, lowest: int) -> int:
    exponent = ((bits_of(value) >> 52) & 0x7FF) - _BIAS
    return ABSENT if value == 0 or exponent > _BIAS else max(exponent, lowest)


def _power_of_two(exponent: int) -> float:
    return float_of((exponent + _BIAS) << 52)


def _read(given: Array, values: Array, exponents: Array, unit: Unit) -> None:
    """Factors and their exponents. Zeros follow them, which change no block."""
    prefer_wide_vectors()
    for j in range(len(given)):
        values[j] = given[j]
    for j in range(len(given), len(values)):
        values[j] = 0.0
    if unit.rounds_factors:
        round_row(values, unit.reading)
    for j in range(len(values)):
        exponents[j] = _exponent(values[j], unit.lowest_input)


def _add_block(row: Array, scratch: _Scratch, unit: Unit) -> None:
    """One block of products x[k] * y[k, j], onto each accumulator row[j]."""
    prefer_wide_vectors()
    x, x_exponents, y, y_exponents, largest, scale = scratch
    width = len(row)
    # Line up, by scaling the last bit kept to 1.
    for j in range(width):
        largest[j] = max(_exponent(row[j], unit.lowest_output), unit.floor)
    for first in range(0, len(x), _GROUP):
        for j in range(width):
            most = largest[j]
            for k in range(_GROUP):
                most = max(most, np.int16(x_exponents[first + k] + y_exponents[first + k, j]))
            largest[j] = most
    for j in range(width):
        scale[j] = _power_of_two(unit.fraction_bits - largest[j])
        row[j] = np.trunc(row[j] * scale[j])
    # Multiply, cut and add.
    for first in range(0, len(x), _GROUP):
        for j in range(width):
            units = row[j]
            for k in range(_GROUP):
                units += np.trunc(x[first + k] * y[first + k, j] * scale[j])
            row[j] = units
    # Round.
    for j in range(width):
        exact = row[j] * _power_of_two(largest[j] - unit.fraction_bits)
        row[j] = exact * math.inf if abs(exact) >= OVERFLOW else exact
    round_row(row, unit.rounding)


def _multiply(a: Array, b: Array, totals: Array, scratch: _Scratch, unit: Unit) -> None:
    matrices, rows, depth = a.shape
    for m in range(matrices):
        for first in range(0, depth, unit.k):
            block = b[m, first : first + unit.k]
            for k in range(len(scratch.y)):
                given = block[k] if k < len(block) else block[0, :0]
                _read(given, scratch.y[k], scratch.y_exponents[k], unit)
            for i in range(rows):
                _read(a[m, i, first : first + unit.k], scratch.x, scratch.x_exponents, unit)
                _add_block(totals[m, i], scratch, unit)


def block_loop(shape: tuple[int, ...]) -> Loop | None:
    """The compiled loop, if it is worth loading for products of this shape, with K first."""
    count = math.prod(shape)
    return compiled(_multiply, count * _SECONDS_EACH + shape[0] * _SECONDS_A_ROW) if count else None


def chain_blocks(loop: Loop, a: Array, b: Array, c: Array, unit: Unit, dtype: Any) -> Array:
    """`TensorCore.chain`, with its `block_loop`. `dtype` holds the factors."""

    def add_panel(left: Array, right: Array, totals: Array) -> None:
        loop(left, right, totals, _scratch(unit.k, totals.shape[-1]), unit)

    with np.errstate(all="ignore"):
        totals = add_products(add_panel, a, b, np.asarray(c, np.float64), dtype, unit.k)
        totals += 0.0  # A zero result is +0. The sign of a zero accumulator has changed no other.
    return totals
