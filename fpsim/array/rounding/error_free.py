"""Error-free transformations: a float64 operation as its rounded result and what rounding left out."""

from __future__ import annotations

import numpy as np

from fpsim.array.containers import Array
from fpsim.array.rounding.to_format import to_odd

Pair = tuple[Array, Array]


def two_sum(a: Array, b: Array) -> Pair:
    """Knuth's TwoSum. It is exact unless the sum overflows."""
    high = a + b
    b_part = high - a
    low = a - (high - b_part)
    low += b - b_part
    return high, low


def _halves(a: Array) -> Pair:
    spread = a * (2.0**27 + 1)
    high = spread - (spread - a)
    return high, a - high


def two_product(a: Array, b: Array) -> Pair:
    """Dekker's product. It is exact away from overflow and underflow."""
    high = a * b
    (a1, a2), (b1, b2) = _halves(a), _halves(b)
    return high, a2 * b2 - (((high - a1 * b1) - a2 * b1) - a1 * b2)


def two_quotient(a: Array, b: Array) -> Pair:
    """a / b. The low part has the right sign, is zero only for an exact quotient, and is itself rounded."""
    high = a / b
    product, rest = two_product(high, b)
    return high, ((a - product) - rest) / b


def two_root(a: Array) -> Pair:
    """The square root, with a low part as in `two_quotient`."""
    high = np.sqrt(a)
    square, rest = two_product(high, high)
    return high, ((a - square) - rest) / (2 * high)


def three_sum(a: Array, high: Array, low: Array) -> Pair:
    """a + high + low, where `high` and `low` are a pair. The result's low part carries a sticky bit."""
    total, rest = two_sum(a, high)
    return two_sum(total, to_odd(*two_sum(rest, low)))


def two_fma(a: Array, b: Array, c: Array) -> Pair:
    """a x b + c by Boldo and Melquiond's method."""
    return three_sum(c, *two_product(a, b))
