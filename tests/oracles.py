"""Independent statements of the right answer, and helpers that compare bits."""

import bisect
import math
from fractions import Fraction
from functools import cache

import gmpy2
import numpy as np

MODES = ("nearest-even", "nearest-away", "toward-zero", "up", "down", "odd", "stochastic")
MPFR_MODES = {
    "nearest-even": gmpy2.RoundToNearest,
    "toward-zero": gmpy2.RoundToZero,
    "up": gmpy2.RoundUp,
    "down": gmpy2.RoundDown,
}


def mpfr_context(fmt, rounding):
    """An MPFR context with the range, precision and subnormals of an IEEE-style format."""
    return gmpy2.context(
        precision=fmt.precision,
        emax=fmt.max_exponent + 1,
        emin=fmt.min_exponent - fmt.fraction_bits + 1,
        subnormalize=True,
        round=MPFR_MODES[rounding],
    )


def mpfr(name, operands, fmt, rounding="nearest-even"):
    """One MPFR operation on floats."""
    exact = [gmpy2.mpfr(float(x), 53) for x in operands]
    return float(getattr(mpfr_context(fmt, rounding), name)(*exact))


@cache
def ladder(fmt):
    """Every non-negative finite value of a small format in order, then the first one past its range."""
    steps = 2**fmt.fraction_bits
    return [
        (Fraction(code % steps, steps) + (code >= steps)) * Fraction(2) ** (max(code // steps, 1) - fmt.bias)
        for code in range(fmt.max_finite_bits + 2)
    ]


def search_round(value, fmt, rounding):
    """The magnitude code that a nonzero rational rounds to, found by searching the format's values."""
    values = ladder(fmt)
    size = abs(value)
    if size >= values[-1]:
        return len(values) - 1
    low = bisect.bisect_right(values, size) - 1
    if values[low] == size:
        return low
    excess = 2 * size - values[low] - values[low + 1]
    return (
        low
        + {
            "nearest-even": excess > 0 or (excess == 0 and low % 2 == 1),
            "nearest-away": excess >= 0,
            "toward-zero": False,
            "up": value > 0,
            "down": value < 0,
            "odd": low % 2 == 0,
        }[rounding]
    )


def same(a, b):
    """Whether two arrays hold the same values, with signed zeros apart and NaNs as one class."""
    a, b = np.asarray(a, dtype=np.float64), np.asarray(b, dtype=np.float64)
    return a.shape == b.shape and bool(
        np.all(((a == b) & (np.signbit(a) == np.signbit(b))) | (np.isnan(a) & np.isnan(b)))
    )


def as_float(bits, fmt):
    """A pattern as a float, keeping the sign of zero."""
    return math.copysign(float(fmt.decode(int(bits))), -1 if int(bits) & fmt.sign_bit else 1)


def exact_sum(values):
    return sum(map(Fraction, np.asarray(values, dtype=np.float64).ravel().tolist()), Fraction(0))


def normal(shape, seed=0, dtype=np.float32):
    """Test data from NumPy's frozen legacy generator."""
    return np.random.RandomState(seed).standard_normal(shape).astype(dtype)


def normal_tensor(*shape, dtype=None, seed=0):
    """Test data from PyTorch's generator, in float32 unless `dtype` is given."""
    import torch

    return torch.randn(shape, generator=torch.Generator().manual_seed(seed)).to(dtype or torch.float32)


def f32(*patterns):
    return np.array(patterns, dtype=np.uint32).view(np.float32)
