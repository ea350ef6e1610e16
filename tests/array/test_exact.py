from fractions import Fraction

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra.numpy import arrays

from fpsim.array.exact import Exact, exact_dots, exact_sums
from fpsim.ieee.formats import BINARY16, BINARY32, BINARY64
from tests.oracles import exact_sum, normal, same

finite = st.floats(allow_nan=False, allow_infinity=False)


@pytest.mark.slow
@given(arrays(np.float64, st.tuples(st.integers(0, 30), st.integers(1, 3)), elements=finite))
def test_sums_equal_fractions(x):
    assert exact_sums(x).fractions().tolist() == [exact_sum(column) for column in x.T]
    assert exact_sums(x[:, 0], absolute=True).fractions() == exact_sum(np.abs(x[:, 0]))


@pytest.mark.slow
@given(arrays(np.float64, (5, 2, 1), elements=finite), arrays(np.float64, (5, 1, 3), elements=finite))
def test_products_equal_fractions(a, b):
    want = np.vectorize(Fraction, otypes=[object])(a) * np.vectorize(Fraction, otypes=[object])(b)
    assert exact_dots(a, b).fractions().tolist() == want.sum(axis=0).tolist()


def test_long_sums_of_full_significands():
    x = np.full(70_000, 1 - 2.0**-53)
    assert exact_sums(x).fractions() == 70_000 * Fraction(x[0])
    assert exact_dots(x, x).fractions() == 70_000 * Fraction(x[0]) ** 2
    assert exact_sums(normal(40_000)).fractions() == exact_sum(normal(40_000))


@pytest.mark.parametrize("scale", [2.0**-125, 1, -(2.0**127)])
@pytest.mark.parametrize("gap", range(12, 19))
def test_long_binary32_sums_keep_the_last_bit_of_a_small_term(scale, gap):
    x = np.full(70_000, (2 - 2.0**-23) * scale, np.float32)
    x[5] = (1 + 2.0**-23) * 2.0**-gap * scale
    want = 69_999 * Fraction(float(x[0])) + Fraction(float(x[5]))
    assert exact_sums(x).fractions() == want
    assert exact_sums(x, absolute=True).fractions() == abs(want)


@pytest.mark.slow
def test_long_binary32_sums_with_stretches_of_any_pattern_zeros_and_infinities():
    patterns = np.random.default_rng(0).integers(0, 2**32, 40_000, dtype=np.uint32).view(np.float32)
    x = np.concatenate([normal(40_000), np.zeros(70_000), patterns[np.isfinite(patterns)]], dtype=np.float32)
    assert exact_sums(x).fractions() == exact_sum(x)
    x[7] = np.inf
    assert exact_sums(x).floats() == np.inf
    x[-1] = -np.inf
    assert np.isnan(exact_sums(x).floats())


def test_infinities_and_nan_follow_ieee():
    inf, nan = np.inf, np.nan
    assert same(exact_sums(np.array([[inf, inf, nan, 1], [1, -inf, 1, 2]])).floats(), [inf, nan, nan, 3])
    a, b = np.array([[0.0, -1], [1, 1]]), np.array([[inf], [1]])
    assert same(exact_dots(a[:, :, None], b[:, None, :]).floats(), [[nan], [-inf]])


def nearest(fraction):
    try:
        return float(fraction)
    except OverflowError:
        return np.inf if fraction > 0 else -np.inf


@pytest.mark.slow
@pytest.mark.parametrize("count", [1, 3])
@pytest.mark.parametrize("fmt", [BINARY16, BINARY32, BINARY64])
@pytest.mark.parametrize("binades", [(-3, 3), (-1074, -1000), (-560, -500), (500, 1023), (-1074, 1023)])
def test_floats_errors_and_ulps_of_many_outputs_are_correctly_rounded(binades, fmt, count):
    draw = np.random.default_rng(0)
    a, b = np.ldexp(draw.uniform(-1, 1, (2, 2, 60)), draw.integers(*binades, (2, 2, 60)))
    a[:, :3] = 0
    b[:, 20:] = 1
    exact = exact_dots(a, b).over(count)
    want = exact.fractions().tolist()
    assert exact.floats().tolist() == list(map(nearest, want))
    values = np.nan_to_num(exact.floats() * draw.choice([2.0**-40, 1, 1, 1 - 2.0**-30], 60))
    assert Exact.of(values).fractions().tolist() == list(map(Fraction, values))
    for number, value, error, ulps in zip(want, values, *exact.errors(values, fmt), strict=True):
        binade = abs(number.numerator).bit_length() - number.denominator.bit_length()
        binade -= Fraction(2) ** binade > abs(number)
        binade = max(binade, fmt.min_exponent) if number else fmt.min_exponent
        assert error == nearest(Fraction(value) - number)
        assert ulps == nearest((Fraction(value) - number) / Fraction(2) ** (binade - fmt.fraction_bits))


def test_many_sums_go_in_slabs_with_their_own_exponents(monkeypatch):
    a = normal((3, 7, 1)) * 2.0 ** np.arange(-30, 40, 10)[:, None]
    b = normal((3, 1, 5))
    a[0, 2] = np.inf
    whole = exact_dots(a, b), exact_sums(a * b, absolute=True)
    monkeypatch.setattr("fpsim.array.exact._SLAB_OUTPUTS", 4)
    for want, got in zip(whole, (exact_dots(a, b), exact_sums(a * b, absolute=True)), strict=True):
        assert got.fractions().tolist() == want.fractions().tolist()
