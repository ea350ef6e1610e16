"""The MI100's matrix core: add the accumulator and a block's products exactly, and round once to nearest-even."""

from __future__ import annotations

import math
from fractions import Fraction

import numpy as np

from fpsim.array.containers import Array
from fpsim.array.exact import exact_sums
from fpsim.array.rounding.error_free import two_sum
from fpsim.ieee.arithmetic import Arithmetic
from fpsim.ieee.formats import BINARY32
from fpsim.matrix_units.amd.base import MatrixCore, nearest, single


class Cdna1(MatrixCore):
    @property
    def roundings(self) -> int:
        return 1

    def plain_block(self, a: list[float], b: list[float], c: float) -> float:
        terms = [c] + [x * y for x, y in zip(a, b, strict=True)]
        if not all(map(math.isfinite, terms)):
            return sum(terms)  # Infinities and NaN follow IEEE 754.
        return nearest(sum(map(Fraction, terms), Fraction(0)))

    def block(self, a: Array, b: Array, c: Array) -> Array:
        products = a * b
        total = c + 0.0  # An exact zero is +0.
        lost = np.zeros(())
        for product in products:
            total, error = two_sum(total, product)
            lost = lost + np.abs(error)
        result = single(total)
        # float64 nearly always holds the sum. Where the terms are too far apart for that, integers do.
        inexact = lost > 0
        if inexact.any():
            terms = np.array([np.broadcast_to(term, result.shape)[inexact] for term in (c, *products)])
            result[inexact] = exact_sums(terms).rounded(Arithmetic(BINARY32))
        return result
