"""The MI300X's matrix core. It adds a block's products first, and only then the accumulator.

To *floor* is to round toward minus infinity, so negating the inputs need not negate the result.

1. Multiply exactly. A product of 2**128 or more is infinite.
2. Cut each product toward zero, 24 bits below the largest product's exponent, and add them. 8-bit inputs do this in
   two *groups*, the even places and the odd ones, whose sums are floored to the coarser of their two grids and added.
3. Line up under the larger of that exponent and the accumulator's. Floor the sum 32 bits below it, and the accumulator
   24 bits below it, and add. With 8-bit inputs, an accumulator more than 25 binades down is dropped instead.
4. Floor the total 31 bits below its own leading bit, and round that to nearest-even.
"""

from __future__ import annotations

import math
from dataclasses import dataclass
from fractions import Fraction

import numpy as np

from fpsim.array.containers import Array
from fpsim.ieee.formats import BINARY32
from fpsim.matrix_units.amd.base import NO_EXPONENT, MatrixCore, largest_product_exponent, nearest, single
from fpsim.matrix_units.tensor_core import exponent_of, exponents

_OVERFLOW = 2.0**128


@dataclass(frozen=True)
class Cdna3(MatrixCore):
    """The bits that a term, the products' sum and the total keep, and how far down an accumulator still counts."""

    term_bits: int = 24
    sum_bits: int = 32
    total_bits: int = 31
    groups: int = 1
    accumulator_reach: int = -NO_EXPONENT

    @property
    def roundings(self) -> int:
        return self.k + self.groups + 3  # The accumulator's floor, the two finer floors together, and the result.

    def plain_block(self, a: list[float], b: list[float], c: float) -> float:
        # 1. Multiply.
        products = [x * y for x, y in zip(a, b, strict=True)]
        products = [product * math.inf if abs(product) >= _OVERFLOW else product for product in products]
        if not all(map(math.isfinite, [c, *products])):
            return sum(products) + c  # Infinities and NaN follow IEEE 754.

        # 2. Add the products.
        largest = largest_product_exponent(a, b, self.storage)
        product_sum = Fraction(0)
        for first in range(self.groups):
            group = slice(first, None, self.groups)
            unit = Fraction(2) ** (largest_product_exponent(a[group], b[group], self.storage) - self.term_bits)
            group_sum = sum(math.trunc(Fraction(product) / unit) for product in products[group]) * unit
            product_sum += _plain_floor(group_sum, largest - self.term_bits)

        # 3. Add the accumulator.
        largest = max(largest, exponent_of(c, BINARY32))
        if exponent_of(c, BINARY32) < largest - self.accumulator_reach:
            c = 0.0
        total = _plain_floor(product_sum, largest - self.sum_bits) + _plain_floor(Fraction(c), largest - self.term_bits)

        # 4. Round.
        return nearest(_plain_floor(total, exponent_of(float(total), BINARY32) - self.total_bits))

    def block(self, a: Array, b: Array, c: Array) -> Array:
        # 1. Multiply. Infinities and NaN pass through every floor unchanged.
        products = a * b
        if self.storage.exponent_bits == BINARY32.exponent_bits:
            products = np.where(np.abs(products) >= _OVERFLOW, products * np.inf, products)

        # 2. Add the products. No sum from here on has more than 40 bits, so float64 is exact.
        product_exponents = exponents(a, self.storage) + exponents(b, self.storage)
        by_group = (self.k // self.groups, self.groups, *products.shape[1:])
        group_largest = product_exponents.reshape(by_group).max(axis=0, initial=NO_EXPONENT).astype(np.int32)
        scale = np.ldexp(1.0, self.term_bits - group_largest)
        group_sums = np.trunc(products.reshape(by_group) * scale).sum(axis=0) / scale
        largest = group_largest.max(axis=0)
        product_sum = _floor(group_sums, largest - self.term_bits).sum(axis=0)

        # 3. Add the accumulator.
        own = _exponents(c)
        largest = np.maximum(largest, own)
        c = np.where((own < largest - self.accumulator_reach) & np.isfinite(c), 0.0, c)
        total = _floor(product_sum, largest - self.sum_bits) + _floor(c, largest - self.term_bits)

        # 4. Round. An exact zero is +0.
        return single(_floor(total, _exponents(total) - self.total_bits) + 0.0)


def _plain_floor(value: Fraction, last_bit: int) -> Fraction:
    """The largest multiple of 2**last_bit that is not above `value`."""
    unit = Fraction(2) ** last_bit
    return math.floor(value / unit) * unit


def _floor(values: Array, last_bit: Array) -> Array:
    unit = np.ldexp(1.0, last_bit)
    return np.asarray(np.floor(values / unit) * unit)


def _exponents(values: Array) -> Array:
    """`exponent_of` of each value in binary32."""
    return np.asarray(np.frexp(np.maximum(np.abs(values), 2.0**BINARY32.min_exponent))[1] - 1)
