"""log, exp2 and cos for the generators, with the same bits on every machine.

NumPy's differ in the last bit between releases and CPUs. These use only +, -, x and /, whose results IEEE 754 fixes.
They are accurate to about 1e-15, and may never change.
"""

from __future__ import annotations

import math

import numpy as np

from fpsim.array.containers import Array

LN2 = 0.6931471805599453
LOG2_10 = 3.321928094887362


def _polynomial(x: Array, coefficients: list[float]) -> Array:
    total = np.full(x.shape, coefficients[-1])
    for coefficient in reversed(coefficients[:-1]):
        total *= x
        total += coefficient
    return total


def log(x: Array) -> Array:
    """The natural logarithm of positive numbers, by the series for atanh."""
    mantissa, exponent = np.frexp(x)
    low = mantissa < 0.7
    mantissa = mantissa * (1 + low)
    z = (mantissa - 1) / (mantissa + 1)
    return np.asarray(z * _polynomial(z * z, [2 / (2 * k + 1) for k in range(10)]) + (exponent - low) * LN2)


def exp2(x: Array) -> Array:
    """2**x."""
    whole = np.rint(x)
    series = _polynomial((x - whole) * LN2, [1 / math.factorial(k) for k in range(13)])
    return np.asarray(np.ldexp(series, whole.astype(np.int32)))


def cos_turns(turns: Array) -> Array:
    """cos(2 pi x turns), as the sine of an angle within a quarter turn of zero."""
    angle = (0.25 - np.abs(turns - np.rint(turns))) * (2 * math.pi)
    return np.asarray(angle * _polynomial(angle * angle, [(-1) ** k / math.factorial(2 * k + 1) for k in range(10)]))
