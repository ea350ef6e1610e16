"""Multiply-adds near the ends of float64's range, where its error-free transformations underflow or overflow.

The terms are scaled to lie near 1, rounded there, and scaled back. `compiled/wide.py` does the same for one number.
"""

from __future__ import annotations

import numpy as np

from fpsim.array.containers import Array
from fpsim.array.rounding.error_free import Pair, three_sum, two_fma
from fpsim.array.rounding.to_format import Rounder, rounder_for, to_odd
from fpsim.ieee.arithmetic import Arithmetic
from fpsim.ieee.formats import BINARY64, Format

# A term this many binades below the other is only a sticky bit, so any smaller one rounds like it.
STICKY_REACH = 300


def rescaled_fma(a: Array, b: Array, c: Array, rounder: Rounder, random_bits: Array | None) -> Array:
    """a x b + c, rounded once. All three are finite, and an exact zero has the sign that x + -x has."""
    arithmetic = rounder.arithmetic
    lowest = arithmetic.format.min_exponent
    (a, a_exponent), (b, b_exponent), (c, c_exponent) = map(np.frexp, (a, b, c))
    product_exponent = np.where(a * b == 0, lowest, a_exponent + b_exponent)
    c_exponent = np.where(c == 0, lowest, c_exponent)
    scale = np.maximum(np.maximum(product_exponent, c_exponent), lowest)

    def scaled(fraction: Array | float, exponent: Array | int) -> Array:
        return np.asarray(np.ldexp(fraction, np.maximum(exponent - scale, -STICKY_REACH)))

    high, low = two_fma(scaled(a, product_exponent), b, scaled(c, c_exponent))
    sign = np.where(high == 0, -1.0 if arithmetic.mode.downward else 1.0, np.sign(high))

    # Adding the smallest normal number to a subnormal result's size gives it the spacing that it should have.
    min_normal = scaled(1.0, lowest)
    offset = sign * min_normal * (np.abs(to_odd(high, low)) < min_normal)
    return round_rescaled(three_sum(offset, high, low), offset, scale, sign, rounder, random_bits)


def round_rescaled(
    pair: Pair, offset: Array, scale: Array, sign: Array, rounder: Rounder, random_bits: Array | None
) -> Array:
    """Round a pair that lies near 1, take `offset` off and multiply by 2**scale. Only then can it overflow or flush."""
    fraction_bits, rounding = rounder.arithmetic.format.fraction_bits, rounder.arithmetic.rounding
    unbounded = rounder_for(Arithmetic(Format(BINARY64.exponent_bits, fraction_bits), rounding))
    size = np.ldexp(np.abs(unbounded.round_pair(*pair, random_bits)[0] - offset), scale)
    overflowed = np.where(sign < 0, rounder.overflowed[1], rounder.overflowed[0])
    return rounder.flush(np.copysign(np.where(size > rounder.max_finite, overflowed, size), sign))
