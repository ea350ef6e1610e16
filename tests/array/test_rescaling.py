"""Wide operations at the ends of the range, against the scalar model."""

from unittest import mock

import numpy as np
import pytest

import fpsim
from fpsim import Arithmetic, Format
from fpsim.array.containers import same_bits
from fpsim.array.rounding import operations
from fpsim.ieee.modes import MODES

COUNT = 300


def extreme_operands(fmt, seed):
    """Products near the smallest numbers or the largest, and addends that cancel them, tie with them or dwarf them."""
    random = np.random.default_rng(seed)

    def values(exponents):
        fractions = random.uniform(-2, 2, COUNT)
        short = np.rint(fractions * 4) / 4
        with np.errstate(over="ignore"):
            return np.ldexp(np.where(random.random(COUNT) < 0.5, short, fractions), exponents)

    ends = [fmt.min_exponent, fmt.min_exponent - fmt.precision, 2 * fmt.min_exponent, fmt.max_exponent, 0]
    product = random.choice(ends, COUNT) + random.integers(-3, 4, COUNT)
    first = product // 2 + random.integers(-fmt.max_exponent, fmt.max_exponent, COUNT) * (random.random(COUNT) < 0.3)
    a, b = (fpsim.quantize(values(exponents), arithmetic=fmt) for exponents in (first, product - first))
    with np.errstate(all="ignore"):
        kinds = [-a * b, values(product), values(product + fmt.precision), values(random.choice(ends, COUNT)), 0 * a]
    return a, b, fpsim.quantize(np.choose(random.integers(0, len(kinds), COUNT), kinds), arithmetic=fmt)


@pytest.mark.parametrize("mode", list(MODES))
@pytest.mark.parametrize(
    ("fmt", "options"),
    [
        (Format(11, 52), {}),
        (Format(11, 52), {"flush_subnormals": True, "saturate": True}),
        (Format(5, 30), {}),
        (Format(11, 3), {}),
    ],
    ids=str,
)
def test_rescaling_gives_the_scalar_model_s_bits(fmt, options, mode, seed=0):
    a, b, c = extreme_operands(fmt, seed)
    arithmetic = Arithmetic(fmt, mode, **options)
    for operation, operands in (
        (fpsim.array.fma, (a, b, c)),
        (fpsim.array.mul, (a, b)),
        (fpsim.array.add, (c, c[::-1])),
    ):
        with mock.patch.object(operations, "_RESCALE_FROM", 0):
            rescaled = operation(*operands, arithmetic=arithmetic, seed=seed)
        with mock.patch.object(operations, "_RESCALE_FROM", COUNT + 1):
            assert same_bits(rescaled, operation(*operands, arithmetic=arithmetic, seed=seed)).all()


def test_a_product_of_tiny_matrices_needs_no_scalar_operations():
    a = np.random.default_rng(0).normal(size=(10, 10)) * 1e-160
    with mock.patch.object(operations, "scalar", side_effect=AssertionError):
        value = fpsim.matmul(a, a).value
    assert np.abs(value - a @ a).max() <= 10 * 5e-324
