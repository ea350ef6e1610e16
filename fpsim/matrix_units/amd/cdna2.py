"""The MI250X's matrix core: ordinary binary32 operations in a fixed tree, with no subnormals.

1. A subnormal factor or accumulator becomes +0.
2. Round each product.
3. Add neighbours in pairs until one sum is left, and add that to the accumulator.

Every rounding is to nearest-even, and flushes a subnormal result to a zero of its sign. So a binary16 input below
2**-14 is lost altogether, which is why small gradients can vanish on this device.
"""

from __future__ import annotations

import math
from fractions import Fraction

import numpy as np

from fpsim.array.containers import Array
from fpsim.array.rounding.to_format import flush_below
from fpsim.matrix_units.amd.base import MIN_NORMAL, MatrixCore, flushed, nearest, single


class Cdna2(MatrixCore):
    @property
    def roundings(self) -> int:
        return self.k.bit_length() + 1  # The product's, one for each level of the tree, and the accumulator's.

    @property
    def _smallest_factor(self) -> float:
        return float(self.storage.min_normal) if self.flushes_inputs else 0.0

    def plain_block(self, a: list[float], b: list[float], c: float) -> float:
        # 1. Flush.
        a, b = ([0.0 if abs(x) < self._smallest_factor else x for x in factors] for factors in (a, b))
        c = 0.0 if abs(c) < MIN_NORMAL else c
        # 2. Multiply.
        sums = [_plain_round(x * y) for x, y in zip(a, b, strict=True)]
        # 3. Add. A float has over twice binary32's bits, so its own rounding of a sum does not show.
        while len(sums) > 1:
            sums = [_plain_round(x + y) for x, y in zip(sums[::2], sums[1::2], strict=True)]
        return _plain_round(c + sums[0])

    def block(self, a: Array, b: Array, c: Array) -> Array:
        # 1. Flush.
        a, b = (np.where(np.abs(factors) < self._smallest_factor, 0.0, factors) for factors in (a, b))
        c = np.where(np.abs(c) < MIN_NORMAL, 0.0, c)
        # 2. Multiply.
        sums = _round(a * b)
        # 3. Add.
        while len(sums) > 1:
            sums = _round(sums[::2] + sums[1::2])
        return _round(c + sums[0])


def _plain_round(value: float) -> float:
    return flushed(nearest(Fraction(value))) if value and math.isfinite(value) else value


def _round(values: Array) -> Array:
    return flush_below(single(values), MIN_NORMAL)
