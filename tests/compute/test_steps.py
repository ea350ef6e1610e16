"""`Result.steps` are the additions that really ran."""

from fractions import Fraction

import numpy as np
import pytest

import fpsim
from fpsim.orders.base import TreeOrder
from fpsim.orders.registry import ORDERS

X = fpsim.generate("normal", 700)
ATOMIC = ["random", "warp", "atomic", "block:threads=64", "grid-stride:threads=64,blocks=5"]
ALL_REDUCE = ("gloo", "nccl")
TREES = [name for name, cls in ORDERS.items() if issubclass(cls, TreeOrder) and "products" not in cls.__module__]


@pytest.mark.parametrize("order", [name for name in TREES if name not in ALL_REDUCE])
def test_each_step_is_a_rounded_addition_and_the_last_gives_the_result(order):
    result = fpsim.reduce(X, order=order, seed=3)
    document = result.steps.to_dict()
    values = [*document["terms"], *document["sums"]]
    assert document["terms"] == X.tolist() and np.float32(values[-1]) == result.value
    for operands, total, error in zip(document["operands"], document["sums"], document["errors"], strict=True):
        exact = sum(Fraction(values[each]) for each in operands)
        assert total in (np.float32(float(exact)), float(exact)) and error == float(Fraction(total) - exact)


@pytest.mark.parametrize("order", ATOMIC)
@pytest.mark.parametrize("device", ["h100", "mi300x"])
def test_atomics_land_as_the_schedule_says_and_give_the_results_bits(order, device):
    result = fpsim.reduce(X, order=order, device=device, seed=3)
    steps, schedule = result.steps, result.schedule
    total = np.float32(0)
    exact = Fraction(0)
    for each, so_far in zip(steps.landings, steps.errors_so_far, strict=True):
        assert (each.before, each.after) == (total, total := total + np.float32(each.added))
        exact += sum(map(Fraction, X[steps.tree.leaves(each.node)].tolist()))
        assert so_far == pytest.approx(float(Fraction(each.after) - exact), abs=1e-15)
    assert total == result.value and exact == result.exact
    times = dict(zip(schedule.atomic_warp.tolist(), schedule.atomic_time.tolist(), strict=True))
    size = 64 if device == "mi300x" else 32
    warp = {"thread": lambda k: k // size, "warp": int, "block": lambda k: k * schedule.warps_per_block}
    landed = [times[warp[steps.atomics.unit](each.owner)] for each in steps.landings]
    assert landed == sorted(landed)


def test_a_warps_sum_is_its_halving_tree():
    for each in fpsim.reduce(X, order="random", seed=1).steps.landings:
        lanes = np.zeros(32, np.float32)
        own = X[32 * each.owner :][:32]
        lanes[: len(own)] = own
        for half in (16, 8, 4, 2, 1):
            lanes = lanes[:half] + lanes[half:]
        assert each.added == lanes[0]


@pytest.mark.parametrize("order", ["random", "random:threads=96", "atomic", "block:threads=32"])
@pytest.mark.parametrize(
    ("values", "options"),
    [
        (X[:1], {}),
        (X[:33], {}),
        (X[:200], {"device": "mi300x"}),
        (X[:200], {"arithmetic": fpsim.Arithmetic("bfloat16", "stochastic")}),
        (X[:200] * np.float32(1e-39), {}),
        (X[:3] * np.float32(1e-39), {}),
        (np.full(100, 6e4, np.float16), {}),
    ],
)
def test_the_last_landing_is_the_result_at_the_edges(order, values, options):
    result = fpsim.reduce(values, order=order, seed=2, **options)
    steps = result.steps
    assert steps.landings[-1].after == result.value
    assert sorted(each.owner for each in steps.landings) == list(range(len(steps.landings)))
    if np.isfinite(result.value):
        assert steps.errors_so_far[-1] == pytest.approx(result.error, rel=1e-9, abs=0)
    assert "The result is" in str(steps)


def test_the_rival_is_what_its_seed_gives():
    steps = fpsim.reduce(X, order="random", seed=3).steps
    assert steps.rival.value == fpsim.reduce(X, order="random", seed=steps.rival.seed).value != steps.value
    assert fpsim.reduce(X, order="two-pass").steps.rival is None
    assert fpsim.reduce(X, order="random", seed=2**64 - 1).steps.rival.seed < 20


def test_what_has_no_steps_is_refused():
    for result in (fpsim.reduce(X, order="kahan"), fpsim.reduce(X.reshape(7, -1), axis=0), fpsim.dot(X, X)):
        with pytest.raises(fpsim.UnsupportedError, match="steps"):
            _ = result.steps
