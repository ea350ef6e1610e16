import numpy as np
import pytest

import fpsim
from fpsim.data.generators import synthetic_temperatures
from fpsim.data.read_file import read
from fpsim.data.read_options import ReadOptions


@pytest.fixture
def weather(reference_data):
    return read(
        str(reference_data("weather") / "nyc_daily_weather_2012_2015.csv"), ReadOptions(column="temp_max")
    ).source


@pytest.mark.slow
def test_the_default_diverges():
    study = fpsim.train()
    assert study.first_difference == 1 and study.weight_gap[0] < 1e-6 and study.max_weight_gap > 1e-2


@pytest.mark.slow
@pytest.mark.parametrize(
    ("options", "low", "high"),
    [
        ({"lr": 0.5}, 1e-2, np.inf),
        ({"lr": 0.02}, 1e-9, 1e-4),
        ({"order": "atomic", "seed": (1, 2), "steps": 500}, 1e-2, np.inf),
        ({"order": "binned", "seed": (1, 2), "steps": 100}, 0, 0),
        ({"order": "warp", "steps": 100}, 0, 0),
    ],
)
def test_real_weather(weather, options, low, high):
    assert low <= fpsim.train(weather, **options).max_weight_gap <= high


def test_one_step_is_gradient_descent_on_the_stated_loss():
    """Central differences in plain NumPy give the same first update."""
    z = (synthetic_temperatures(1461) - 17) / 10
    inputs, targets = np.array([z[i : i + 4] for i in range(0, 1024, 16)]), z[4:1028:16]

    def loss(w):
        hidden = inputs @ w[:64].reshape(4, 16) + w[64:80]
        return np.mean((hidden / (1 + abs(hidden)) @ w[80:96] + w[96] - targets) ** 2) / 2

    small, large = (fpsim.train(arithmetic="binary64", steps=1, lr=lr) for lr in (1, 2))
    start, gradient = 2 * small.weights[0] - large.weights[0], small.weights[0] - large.weights[0]
    assert small.loss[0, 0] == pytest.approx(loss(start))
    assert gradient == pytest.approx([(loss(start + h) - loss(start - h)) / 2e-6 for h in 1e-6 * np.eye(97)], abs=1e-6)
