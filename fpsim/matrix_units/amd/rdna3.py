"""RDNA3's dot instruction, of which its matrix instruction is a chain. It negates by inverting bits.

1. Multiply exactly. A subnormal accumulator becomes a zero of its sign, and so does a subnormal bfloat16 factor.
2. Choose a unit: 24 bits below the largest product's exponent, which is the sum of its factors', or 26 bits below
   the leading bit of the largest term, whichever is coarser.
3. Cut each term's magnitude to m whole units. It counts m if its sign is the accumulator's. Otherwise it counts
   -m - 1, which is m with its bits inverted, even where m is 0.
4. Give the total the accumulator's sign, and round it to 24 bits, to nearest-even. A zero or an underflow is +0.

For example, to add 1 and -1 to an accumulator of 1, the unit is 2**-24 and the terms count 2**24, 2**24 and
-2**24 - 1. The result is 1 - 2**-24.
"""

from __future__ import annotations

import math
from dataclasses import dataclass
from fractions import Fraction

import numpy as np

from fpsim.array.containers import Array
from fpsim.array.rounding.to_format import flush_below
from fpsim.ieee.formats import BINARY32, BINARY64, Format, binade
from fpsim.matrix_units.amd.base import (
    MIN_NORMAL,
    NO_EXPONENT,
    MatrixCore,
    flushed,
    largest_product_exponent,
    nearest,
    single,
)
from fpsim.matrix_units.tensor_core import exponents

# binary32's precision, with no underflow or overflow in reach.
_UNBOUNDED = Format(BINARY64.exponent_bits, BINARY32.fraction_bits)


@dataclass(frozen=True)
class Rdna3(MatrixCore):
    """The unit lies `product_bits` below the largest product's exponent, or `term_bits` below the largest term."""

    product_bits: int = 24
    term_bits: int = 26

    @property
    def roundings(self) -> int:
        return self.k + 2  # A unit for each term, and the result.

    def plain_block(self, a: list[float], b: list[float], c: float) -> float:
        # 1. Multiply.
        c = flushed(c)
        if self.flushes_inputs:
            a, b = ([flushed(x, self.storage) for x in factors] for factors in (a, b))
        terms = [c] + [x * y for x, y in zip(a, b, strict=True)]
        if not all(map(math.isfinite, terms)):
            return sum(terms)  # Infinities and NaN follow IEEE 754.
        if not any(terms):
            return 0.0

        # 2. Choose the unit.
        leading = binade(Fraction(max(map(abs, terms))))
        last_bit = max(largest_product_exponent(a, b, self.storage) - self.product_bits, leading - self.term_bits)
        unit = Fraction(2) ** last_bit

        # 3. Count.
        sign = int(math.copysign(1, c))
        count = 0
        for term in terms:
            units = math.trunc(Fraction(abs(term)) / unit)
            count += units if math.copysign(1, term) == sign else -units - 1

        # 4. Round.
        rounded = nearest(sign * count * unit, _UNBOUNDED)
        return 0.0 if abs(rounded) < MIN_NORMAL else nearest(Fraction(rounded))

    def block(self, a: Array, b: Array, c: Array) -> Array:
        # 1. Multiply.
        c = flush_below(c, MIN_NORMAL)
        if self.flushes_inputs:
            a, b = (flush_below(factors, 2.0**self.storage.min_exponent) for factors in (a, b))
        products = a * b
        sizes = np.abs(products)

        # 2. Choose the unit. Where every term is zero, it is so small that the total underflows.
        largest_product = (exponents(a, self.storage) + exponents(b, self.storage)).max(axis=0)
        largest_term = np.maximum(sizes.max(axis=0, initial=2.0**NO_EXPONENT), np.abs(c))
        leading = np.frexp(largest_term)[1] - 1
        unit = np.ldexp(1.0, np.maximum(largest_product - self.product_bits, leading - self.term_bits))

        # 3. Count. Infinities and NaN pass through, and combine as IEEE 754 has them.
        sign = np.copysign(1.0, c)
        units = np.trunc(sizes / unit)
        counts = np.where(np.signbit(products) == np.signbit(c), units, -units - 1)
        count = counts.sum(axis=0) + np.trunc(np.abs(c) / unit)

        # 4. Round. The count is rounded before it is scaled, so that no result is rounded as a subnormal.
        rounded = single(sign * count) * unit
        return single(np.where(np.abs(rounded) < MIN_NORMAL, 0.0, rounded))
