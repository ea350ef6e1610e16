import numpy as np
import pytest

import fpsim
from fpsim.data.portable_math import cos_turns, exp2, log


def test_elementary_functions_agree_with_numpy():
    x = np.random.RandomState(0).uniform(size=10_000)
    assert np.allclose(log(x**20), np.log(x**20), rtol=4e-15, atol=0)
    assert np.allclose(exp2(200 * x - 100), np.exp2(200 * x - 100), rtol=4e-15, atol=0)
    assert np.allclose(cos_turns(x), np.cos(2 * np.pi * x), rtol=0, atol=2e-15)


def test_distributions():
    x = fpsim.generate("normal", 10**6, format="binary64")
    assert abs(x.mean()) < 0.004 and abs(x.std() - 1) < 0.003 and abs((x**4).mean() - 3) < 0.04
    assert abs(np.corrcoef(x[1:], x[:-1])[0, 1]) < 0.004
    assert np.allclose(np.sort(fpsim.generate("uniform", 10**5)), np.linspace(0, 1, 10**5), atol=0.006)
    assert np.allclose(np.sort(np.log10(fpsim.generate("log-uniform:8", 10**5))), np.linspace(-4, 4, 10**5), atol=0.05)
    assert fpsim.generate("harmonic", 3, format="binary64").tolist() == [1, 1 / 2, 1 / 3]
    assert fpsim.generate("const:-1/3", (1, 2)).tolist() == [[float(np.float32(-1 / 3))] * 2]
    assert fpsim.reduce(fpsim.generate("cancelling", 1001)).condition > 5000


@pytest.mark.parametrize(
    ("name", "condition"), [("binary32", 1e3), ("binary32", 1e20), ("binary64", 1e40), ("binary16", 1e5)]
)
@pytest.mark.parametrize("n", [50, 2001])
def test_the_prescribed_condition_is_reached(name, condition, n):
    x = fpsim.generate(f"conditioned:{condition}", n, format=name, seed=2)
    assert fpsim.reduce(x, arithmetic=name).condition == pytest.approx(condition, rel=0.1)


@pytest.mark.parametrize("n", [0, 1, 2])
def test_tiny_sizes(n):
    assert all(len(fpsim.generate(data, n)) == n for data in ("normal", "cancelling", "conditioned", "const"))


def test_a_prefix_does_not_depend_on_the_length():
    assert np.array_equal(fpsim.generate("normal", 50_000, seed=4)[:20_000], fpsim.generate("normal", 20_000, seed=4))


def test_a_range_or_a_mean_moves_the_same_draws_and_rounds_once():
    uniform, normal = (fpsim.generate(kind, 1000, format="binary64", seed=3) for kind in ("uniform", "normal"))
    expected = {
        "uniform:low=-1,high=1": 2 * uniform - 1,
        "uniform:high=8": 8 * uniform,
        "Uniform: high=1, low=0": uniform,
        "normal:mean=1e4,std=0.5": 1e4 + 0.5 * normal,
        "normal:std=1": normal,
    }
    for spec, values in expected.items():
        assert np.array_equal(fpsim.generate(spec, 1000, seed=3), values.astype(np.float32))


@pytest.mark.parametrize(
    ("spec", "message"),
    [
        ("uniform:low=2", "low below high"),
        ("uniform:3", "its options are low, high"),
        ("normal:low=1", "its options are mean, std"),
        ("normal:std=-1", "0 or more"),
        ("normal:mean=nan", "within"),
        ("normal:mean=1e999", "within"),
        ("normal:mean=1,mean=2", "twice"),
        ("normal:mean=abc", "abc"),
    ],
)
def test_bad_options_are_named(spec, message):
    with pytest.raises(fpsim.InputError, match=message):
        fpsim.generate(spec, 3)
