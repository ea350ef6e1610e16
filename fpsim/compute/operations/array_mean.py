"""The mean: a sum, divided by the exact count with one rounding, unless the order has a factor of its own."""

from __future__ import annotations

import math
from fractions import Fraction
from functools import cached_property
from typing import Any

import numpy as np

from fpsim.array.containers import Array
from fpsim.array.exact import Exact
from fpsim.array.rounding.operations import operate
from fpsim.array.rounding.random_bits import consecutive_bits
from fpsim.compute.operations.array_sum import Sum
from fpsim.compute.operations.summation import DIVISION_STREAM, rounding_key
from fpsim.orders.libraries.base import LibraryOrder

# The divisor is the count itself, which the format may be unable to hold. Array arithmetic takes any up to this.
LARGEST_ARRAY_DIVISOR = 2**24


class Mean(Sum):
    name = "mean"
    averages = True

    @cached_property
    def exact(self) -> Exact:
        return self.exact_total(self.terms, self.start).over(self.n)

    def mpmath_value(self, at: tuple[Any, ...]) -> Fraction | float:
        return super().mpmath_value(at) / self.n if self.n else math.nan

    def round_result(self, total: Array, seed: int) -> Array:
        order = self.settings.order
        arithmetic = order.dividing_arithmetic(self.task) if isinstance(order, LibraryOrder) else self.working
        key = rounding_key(self.working, seed, DIVISION_STREAM)
        if (factor := self.mean_factor) is not None:
            mean = operate("mul", (total, np.array(factor)), arithmetic, key)
        elif self.n <= LARGEST_ARRAY_DIVISOR:
            mean = operate("div", (total, np.array(self.n, dtype=np.float64)), arithmetic, key)
        else:
            random_bits = None if key is None else consecutive_bits(key, total.size)
            quotient = Exact.of(total).over(self.n).rounded(arithmetic, random_bits)
            mean = np.where(total == 0, total, quotient)  # A zero keeps its sign.
        return self.round_from(arithmetic, mean, seed)
