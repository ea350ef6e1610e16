"""Some orders find their values with no launch. The kernels that define them must agree, in bits and in timing."""

import pickle
from unittest import mock

import numpy as np
import pytest

import fpsim
from fpsim import Arithmetic
from fpsim.array.containers import same_bits
from fpsim.gpu.machine import clock
from fpsim.gpu.machine.interface import Group
from fpsim.orders import gpu, warp_sums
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
        ("split-k:splits=5,tile=9", (10, 180, 3), "rtx3090:scheduler=shuffled"),
        ("split-k:splits=11,tile=2", (3, 35, 4), "h100"),
        ("split-k:splits=3,tile=12", (25, 7, 13), "h100"),
    ],
)
def test_a_split_s_stated_times_are_its_kernel_s(order, shape, device, monkeypatch):
    monkeypatch.setattr(tiled, "CHUNK", 20)
    monkeypatch.setattr(clock, "CHUNK", 50)
    a, b = fpsim.generate("normal", shape[:2]), fpsim.generate("normal", shape[1:], seed=1)
    options = {"order": order, "device": device, "seed": 5}
    with mock.patch.object(tiled, "atomic_times", side_effect=tiled.atomic_times) as stated:
        folded = fpsim.matmul(a, b, **options)
    launched = by_kernel(a, b, **options)
    assert "engine" not in vars(folded._runs[0])  # The launch was never made.
    assert np.array_equal(tiled.atomic_times(*stated.call_args.args).ravel(), launched.schedule.warp_end)
    assert same_bits(folded.value, launched.value).all()


@pytest.mark.parametrize("order", ORDERS)
def test_a_batch(order):
    a, b = (fpsim.generate("normal", shape) for shape in ((2, 1, 3, 30), (3, 30, 4)))
    assert np.array_equal(fpsim.matmul(a, b, order=order).value, by_kernel(a, b, order=order).value)


def test_the_launch_waits_until_it_is_asked_about_even_after_pickling():
    with mock.patch.object(Group, "execute", side_effect=AssertionError):
        result = fpsim.matmul(*inputs(1), order="tiled")
        copy = pickle.loads(pickle.dumps(result))
    assert copy.simulated_seconds == by_kernel(*inputs(1), order="tiled").simulated_seconds


def all_about(result):
    """A sum's report, with its launch's statistics and its whole schedule."""
    schedule = {name: np.asarray(value).tolist() for name, value in vars(result.schedule).items()}
    return result.to_dict(), result._runs[0].stats, schedule


@pytest.mark.parametrize("order", ["random", "random:threads=64", "warp:threads=96"])
@pytest.mark.parametrize(
    ("data", "shape", "options"),
    [
        ("normal", 1, {}),
        ("normal", 1024, {"device": "v100:sms=1", "seed": 3}),
        ("normal", 2001, {"device": "mi300x", "arithmetic": Arithmetic("bfloat16", "stochastic")}),
        ("normal", (700, 3), {"axis": 0, "device": "h100:scheduler=shuffled", "arithmetic": "binary64"}),
        ("const:-0.0", 40, {"arithmetic": Arithmetic("binary16", "down")}),
        ("const:1e-40", 300, {}),
    ],
)
def test_warp_sums_are_their_kernel_s(order, data, shape, options, monkeypatch):
    monkeypatch.setattr(warp_sums, "BYTES_AT_ONCE", 2000)
    monkeypatch.setattr(warp_sums, "CHUNK", 20)
    x = fpsim.generate(data, shape)
    direct = pickle.loads(pickle.dumps(fpsim.reduce(x, order=order, **options)))
    found = all_about(direct)
    monkeypatch.setattr(gpu.WarpSumOrder, "add_up", gpu.AtomicOrder.add_up)
    assert found == all_about(fpsim.reduce(x, order=order, **options))


def test_warp_sums_give_their_kernel_s_tree_and_dot_product(monkeypatch):
    x = fpsim.generate("normal", 333)

    def results():
        return fpsim.trace(x, order="random"), all_about(fpsim.dot(x, x, 0.1, order="random"))

    direct = results()
    monkeypatch.setattr(gpu.WarpSumOrder, "add_up", gpu.AtomicOrder.add_up)
    assert direct == results()
