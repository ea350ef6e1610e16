"""Double-word (double-double) arithmetic on arrays, for estimates.py.

A `Real` is one float64, or two where a wide format needs more bits. So each approximation is written once for both.
"""

from __future__ import annotations

from collections.abc import Sequence
from fractions import Fraction
from typing import Any

import numpy as np

from fpsim.array.containers import Array
from fpsim.array.rounding.error_free import two_product, two_sum

# A series is cut where its terms fall below this share of the first, in one word and in two.
_NEGLIGIBLE = {False: 2.0**-58, True: 2.0**-78}
# Terms below this share of the first are added in one word, whose error of 2**-53 then leaves 2**-75.
_SMALL = 2.0**-22


class Real:
    """high + low. With no `low` an operation errs by 2**-53, and with one by about 2**-104 of its operands.

    The left operand decides which. The right may also be a plain array or a float.
    """

    __slots__ = ("high", "low")

    def __init__(self, high: Any, low: Any = None) -> None:
        self.high = high
        self.low = low

    @classmethod
    def of(cls, values: Any, wide: bool) -> Real:
        """Exact values, in two words if `wide`."""
        return cls(values, 0.0 if wide else None)

    @classmethod
    def constant(cls, value: Fraction) -> Real:
        high = float(value)
        return cls(high, float(value - Fraction(high)))

    @property
    def wide(self) -> bool:
        return self.low is not None

    def __add__(self, other: Any) -> Real:
        high, low = _words(other)
        if not self.wide:
            return Real(self.high + high)
        total, error = two_sum(self.high, high)
        return _normalised(total, error + (self.low + low))

    def __mul__(self, other: Any) -> Real:
        high, low = _words(other)
        if not self.wide:
            return Real(self.high * high)
        product, error = two_product(self.high, high)
        return _normalised(product, error + (self.high * low + self.low * high))

    def __truediv__(self, other: Real) -> Real:
        quotient = self.high / other.high
        if not self.wide:
            return Real(quotient)
        rest = self + other * -quotient
        return _normalised(quotient, rest.high / other.high)

    def scaled(self, factor: Any) -> Real:
        """The product with a power of two, its negation or zero, which is exact."""
        return Real(self.high * factor, self.low * factor if self.wide else None)

    def where(self, mask: Array, other: Any) -> Real:
        """These values where the mask holds, and `other` elsewhere."""
        high, low = _words(other)
        return Real(np.where(mask, self.high, high), np.where(mask, self.low, low) if self.wide else None)


def _words(value: Any) -> tuple[Any, Any]:
    if isinstance(value, Real):
        return value.high, value.low if value.wide else 0.0
    return value, 0.0


def _normalised(large: Array, small: Array) -> Real:
    high = large + small
    return Real(high, small - (high - large))


def horner(x: Real, coefficients: Sequence[Real], wide_terms: int) -> Real:
    """A polynomial, with the constant term first. Only the first `wide_terms` terms use both of x's words."""
    if not x.wide:
        wide_terms = 0
    tail = np.zeros_like(x.high)
    for coefficient in reversed(coefficients[wide_terms:]):
        tail *= x.high
        tail += coefficient.high
    total = Real.of(tail, x.wide)
    for coefficient in reversed(coefficients[:wide_terms]):
        total = total * x + coefficient
    return total


class Series:
    """A power series for arguments no larger than `reach`, summed as far as the argument's words can show."""

    def __init__(self, coefficients: Sequence[Fraction], reach: float) -> None:
        shares = [abs(c / coefficients[0]) * Fraction(reach) ** n for n, c in enumerate(coefficients)]
        assert shares[-1] < _NEGLIGIBLE[True], "the series needs more terms"
        self._coefficients = [Real.constant(c) for c in coefficients]
        self._terms = {wide: sum(share >= least for share in shares) for wide, least in _NEGLIGIBLE.items()}
        self._wide_terms = sum(share >= _SMALL for share in shares)

    def __call__(self, x: Real) -> Real:
        return horner(x, self._coefficients[: self._terms[x.wide]], self._wide_terms)
