"""`tiled` and `split-k` fold their values. The kernels that define them must agree, in bits and in timing."""

import pickle
from unittest import mock

import numpy as np
import pytest

import fpsim
from fpsim import Arithmetic
from fpsim.array.containers import same_bits
from fpsim.orders import base
from fpsim.orders.products import tiled

ORDERS = ["tiled:tile=5", "split-k:splits=7,tile=6", "split-k:splits=40", "split-k:splits=3,deterministic=true"]


def inputs(scale):
    random = np.random.default_rng(0)
    shapes = (13, 23), (23, 19), (13, 19)
    a, b, c = (random.normal(size=shape) * scale for shape in shapes)
    a[0, 0], a[1], c[1], b[3, 3] = np.inf, -0.0, -0.0, np.nan
    return a, b, c * scale


def by_kernel(*inputs, **options):
    with mock.patch.object(tiled, "_folds", return_value=False):
        return fpsim.matmul(*inputs, **options)


@pytest.mark.parametrize("order", ORDERS)
@pytest.mark.parametrize(
    ("scale", "options"),
    [
        (1, {"seed": 3}),
        (1, {"fma": False, "device": "mi300x", "arithmetic": Arithmetic("bfloat16", "down")}),
        (1e-19, {"device": "v100:sms=2"}),
        (1e-24, {}),
    ],
)
def test_folding_gives_the_kernel_s_bits_and_timing(order, scale, options):
    options = {"arithmetic": "binary32", "order": order, **options}
    folded, launched = fpsim.matmul(*inputs(scale), **options), by_kernel(*inputs(scale), **options)
    assert same_bits(folded.value, launched.value).all()
    assert [run.stats for run in folded._runs] == [run.stats for run in launched._runs]
    assert np.array_equal(folded.schedule.warp_end, launched.schedule.warp_end)


@pytest.mark.parametrize(
    ("order", "shape", "device"),
    [
        ("split-k", (1, 403, 1), "h100"),
        ("split-k:splits=7,tile=6", (7, 211, 8), "v100:sms=1"),
        ("split-k:splits=9,tile=2", (3, 104, 5), "mi300x"),
        ("split-k:splits=5,tile=9", (10, 180, 3), "rtx3090"),
    ],
)
def test_a_long_split_is_timed_from_a_short_launch_as_the_whole_one_would_be(order, shape, device):
    a, b = fpsim.generate("normal", shape[:2]), fpsim.generate("normal", shape[1:], seed=1)
    options = {"order": order, "device": device, "seed": 5}
    with mock.patch.object(tiled.SplitK, "_turns", autospec=True, side_effect=tiled.SplitK._turns) as turns:
        folded = fpsim.matmul(a, b, **options)
    launched = by_kernel(a, b, **options)
    assert "engine" not in vars(folded._runs[0])  # The whole launch was never made.
    assert np.array_equal(turns.call_args.args[3].atomic_time, launched.schedule.atomic_time)
    assert same_bits(folded.value, launched.value).all()


@pytest.mark.parametrize("order", ORDERS)
def test_a_batch(order):
    a, b = (fpsim.generate("normal", shape) for shape in ((2, 1, 3, 30), (3, 30, 4)))
    assert np.array_equal(fpsim.matmul(a, b, order=order).value, by_kernel(a, b, order=order).value)


def test_the_launch_waits_until_it_is_asked_about_even_after_pickling():
    with mock.patch.object(base, "Job", side_effect=AssertionError):
        result = fpsim.matmul(*inputs(1), order="tiled")
        copy = pickle.loads(pickle.dumps(result))
    assert copy.simulated_seconds == by_kernel(*inputs(1), order="tiled").simulated_seconds
