import copy

import ml_dtypes
import numpy as np
import pytest

import fpsim
from fpsim import Arithmetic, InputError, UnsupportedError
from tests.oracles import normal, same

STOCHASTIC = Arithmetic("bfloat16", "stochastic")


@pytest.mark.parametrize("dtype", [np.float16, ml_dtypes.bfloat16, np.float32, np.float64])
def test_operators_equal_the_real_dtype(dtype):
    def program(a, b, half):
        c = (a * b - half) / (np.abs(b) + half) + np.sqrt(a * a)
        c += np.where(a > b, -a, np.maximum(b, half))
        c[::2] = np.concatenate([a[:25], np.floor(b[:25])]) ** 2
        return np.minimum(c, a.max()).reshape(10, 10).T

    a, b = normal((2, 100)).astype(dtype)
    simulated = program(fpsim.asarray(a, arithmetic=dtype), fpsim.asarray(b, arithmetic=dtype), 0.5)
    assert same(np.asarray(simulated), program(a, b, dtype(0.5)))


@pytest.mark.parametrize("arithmetic", [Arithmetic("binary16", "up"), STOCHASTIC], ids=str)
def test_sums_and_products_equal_the_library_calls(arithmetic):
    x = normal((30, 40))
    options = {"arithmetic": arithmetic, "seed": 3}

    def array():
        return fpsim.asarray(x, **options)

    assert np.sum(array()).bits == array().cumsum()[-1].bits == fpsim.reduce(x, **options).bits
    assert array().sum(order="random").bits == fpsim.reduce(x, order="random", **options).bits
    assert same(array().mean(axis=0), fpsim.reduce(x, op="mean", axis=0, **options).value)
    assert same(array() @ x.T, fpsim.matmul(x, x.T, **options).value)
    assert same(x.T @ array(), fpsim.matmul(x.T, x, **options).value)


def test_a_named_order_keeps_its_schedule_from_sum_to_sum():
    x = normal(500)
    array = fpsim.asarray(x, arithmetic="bf16", seed=3)
    for seed in (3, 3, 4, 3):
        total = array.sum(order="random", seed=None if seed == 3 else seed)
        assert total.bits == fpsim.reduce(x, arithmetic="bf16", order="random", seed=seed).bits


def test_your_own_kahan_sum():
    def kahan(x):
        total = excess = x[0] * 0
        for term in x:
            after = total + (term - excess)
            total, excess = after, (after - total) - (term - excess)
        return total

    x = normal(300)
    assert kahan(fpsim.asarray(x, arithmetic="bf16")).bits == fpsim.reduce(x, order="kahan", arithmetic="bf16").bits


@pytest.mark.slow
def test_a_loop_draws_fresh_random_bits():
    total = fpsim.asarray(np.zeros(200), arithmetic=STOCHASTIC)
    for _ in range(4096):
        total = total + 1
    sums = np.asarray(total)
    assert abs(sums.mean() - 4096) < 4 * sums.std() / 200**0.5
    assert sums.std() > 50


@pytest.mark.parametrize(
    "operation",
    [
        np.arctan,
        np.prod,
        np.multiply.reduce,
        lambda x: x.sum(order="tiled"),
        lambda x: x % 2,
        lambda x: np.add(x, 1, out=np.zeros(2)),
        lambda x: np.sum(x, dtype=float),
    ],
)
def test_nothing_falls_back_to_the_host(operation):
    with pytest.raises(UnsupportedError):
        operation(fpsim.asarray([1, 2], arithmetic="bf16"))


@pytest.mark.parametrize(("a", "b"), [(0.0, -0.0), (-0.0, 0.0)])
def test_fmax_and_fmin_put_plus_zero_above_minus_zero(a, b):
    def program(x, y):
        return np.stack([np.fmax(x, y), np.fmin(x, y), np.fmax(np.nan, -x), np.fmin(y, np.nan)])

    expected = np.float32([0.0, -0.0, -a, b])
    assert same(np.asarray(program(*fpsim.asarray([a, b], arithmetic="bf16"))), expected)
    assert same(fpsim.evaluate(program, a, b, arithmetic="bf16").value, expected)


def test_an_element_and_a_copy_are_values():
    a = fpsim.asarray([1, 2, 3], arithmetic=STOCHASTIC)
    before = copy.copy(a)
    a[0], a[1] = a[1], a[0]
    assert (a.tolist(), before.tolist(), int(a[2])) == ([2, 1, 3], [1, 2, 3], 3)


def test_arithmetics_do_not_mix_unasked():
    a, b = fpsim.asarray([1], arithmetic="bf16"), fpsim.asarray([0.1], arithmetic="fp32")
    with pytest.raises(InputError, match="astype"):
        a + b
    with pytest.raises(InputError, match="different orders"):
        a + fpsim.asarray([1], arithmetic="bf16", order="pairwise")
    assert float((a + b.astype("bf16"))[0]) == 1.1015625
