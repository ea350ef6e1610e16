"""A quick estimate of the noise of sums and products, from each one's total and its sum of squares.

Both come from float64 matrix products, so a million outputs cost little. The terms are taken to be added in a shuffled
loop, whose running sums are the largest of any usual order.
"""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence

import numpy as np

from fpsim.array.containers import Array, pieces
from fpsim.ieee.formats import BINARY64, Format

# Elements of a factor that are widened to float64 at a time.
PIECE = 1 << 21
# A rounding of x has variance ulp(x)^2 / 12. Over a binade that averages 0.18 (u x)^2, for unit roundoff u.
ROUNDING_VARIANCE = 0.2
# Up to this precision, the errors of float64 additions are too small to matter.
PLAIN_PRECISION = 40


def contract(factors: Sequence[Array]) -> Array:
    """The sums along the first axis of one factor, or of the product of two that broadcast."""
    if len(factors) == 1:
        return np.asarray(factors[0].sum(axis=0))
    a, b = factors
    if a.ndim > 2 and a.shape[-1] == 1 and b.shape[-2] == 1:
        return np.asarray(np.moveaxis(a[..., 0], 0, -1) @ np.moveaxis(b[..., 0, :], 0, -2))
    return np.asarray(np.einsum("k...,k...->...", a, b))


def _widened(factors: Sequence[Array]) -> Iterator[list[Array]]:
    """The factors as float64, some terms at a time."""
    per_term = max(math.prod(x.shape[1:]) for x in factors)
    for piece in pieces(max(len(factors[0]), 1), max(PIECE // per_term, 1)):
        yield [x[piece].astype(np.float64) for x in factors]


def _finite(x: Array) -> Array:
    return x if np.isfinite(x).all() else np.where(np.isfinite(x), x, 0)


def _normalised(factors: Sequence[Array]) -> tuple[list[Array], Array | int]:
    """Finite factors whose squares float64 can hold, and the power of two that this takes out of each sum."""
    scaled: list[Array] = []
    power: Array | int = 0
    for x in map(_finite, factors):
        if x.dtype == np.float64:
            exponent = np.frexp(np.abs(x).max(axis=0, initial=0))[1]
            scaled.append(np.ldexp(x, -exponent))
            power = power + exponent
        else:
            scaled.append(x)
    return scaled, power


def _specials(factors: Sequence[Array]) -> Array | float:
    """The infinity or NaN that IEEE 754 gives each sum, or zero. BLAS may skip zero times infinity."""
    if all(np.isfinite(x).all() for x in factors):
        return 0.0
    signs = [np.where(np.isfinite(x), np.sign(x), x) for x in factors]
    counts = signs[0].sum(axis=0) if len(signs) == 1 else np.einsum("k...,k...->...", *signs)
    return np.where(np.isfinite(counts), 0.0, counts)


def totals(factors: Sequence[Array], *, wide: bool) -> tuple[Array, Array | float]:
    """The sums, as a float64 and a remainder. Only if `wide` are they more accurate than float64 additions.

    Then each factor is cut into leading bits, which float64 multiplies and adds exactly, and the small rest.
    """
    specials = _specials(factors)
    if not wide:
        return np.asarray(sum(contract(part) for part in _widened(list(map(_finite, factors)))) + specials), 0.0
    scaled, power = _normalised([x.astype(np.float64, copy=False) for x in factors])
    grid = 2.0 ** ((BINARY64.precision - len(factors[0]).bit_length()) // len(factors))
    high, low = np.zeros(()), np.zeros(())
    for part in _widened(scaled):
        leading = [np.trunc(x * grid) / grid for x in part]
        high = high + contract(leading)
        low = low + contract([part[0] - leading[0], *part[1:]])
        if len(part) == 2:
            low = low + contract([leading[0], part[1] - leading[1]])
    total = high + low
    return np.asarray(np.ldexp(total, power) + specials), np.ldexp((high - total) + low, power)


def norms(factors: Sequence[Array]) -> Array:
    """The root sum of squares of each sum's finite terms."""
    scaled, power = _normalised(factors)
    squares = sum(contract([np.square(x, out=x) for x in part]) for part in _widened(scaled))
    return np.asarray(np.ldexp(np.sqrt(squares), power))


def nonzero_terms(factors: Sequence[Array]) -> Array:
    """At most how many of each sum's terms are not zero, and so can be rounded."""
    counts = [np.count_nonzero(x, axis=0) for x in factors]
    return np.asarray(np.minimum(counts[0], counts[-1]))


def chain_deviation(total: Array, norm: Array, count: Array, start: Array | float, fmt: Format) -> Array:
    """The deviation of the error of a shuffled chain that goes from `start` to `total` in `count` additions.

    Its running sum follows the straight line between the two, whose mean square is (start^2 + start x total +
    total^2) / 3, and strays from it by norm^2 / 6 on average. Rounding the terms themselves adds norm^2.
    """
    unit = np.maximum(np.maximum(np.abs(total), norm), np.abs(start)) + np.finfo(np.float64).tiny
    last, first = total / unit, start / unit
    squares = count / 3 * (first * (first + last) + last * last) + (count / 6 + 1) * np.square(norm / unit)
    return np.asarray(np.sqrt(ROUNDING_VARIANCE * squares) * 2.0**-fmt.precision * unit)
