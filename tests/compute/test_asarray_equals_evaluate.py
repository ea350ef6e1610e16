"""A function gives the same bits on `asarray` as under `evaluate`, or the same refusal."""

import numpy as np
import pytest

import fpsim
from fpsim import Arithmetic, UnsupportedError
from fpsim.compute.operations.registry import prepare
from fpsim.ieee.modes import MODES
from tests.compute.random_programs import STEPS, random_program
from tests.layouts import random_layout
from tests.oracles import normal, same

FORMATS = ("binary64", "binary32", "binary16", "bfloat16", "e5m2", "e4m3fnuz")
ORDERS = ("sequential", "pairwise", "kahan", "random", "exact", "warp", "tiled", "numpy", "torch", "torch-cpu")


def outcome(run):
    try:
        return np.asarray(run())
    except UnsupportedError as refusal:
        return str(refusal)


def agree(program, x, seed, **options):
    """Whether the program ran. `solve` is `evaluate` without its slow reference."""
    ours = outcome(lambda: program(fpsim.asarray(x, seed=seed, **options)))
    theirs = outcome(lambda: prepare(program, x, **options).solve(seed)[0])
    assert ours == theirs if isinstance(theirs, str) else same(ours, theirs)
    return not isinstance(theirs, str)


@pytest.mark.parametrize("order", ORDERS)
def test_random_programs(order):
    random, ran = np.random.default_rng(ORDERS.index(order)), 0
    for seed, mode in enumerate([*MODES, "stochastic", "stochastic", "nearest-even", "nearest-even"]):
        formats = FORMATS[:2] if order.startswith("torch") else FORMATS
        arithmetic = Arithmetic(str(random.choice(formats)), mode)
        x = random_layout(random, (np.float32, np.float64)[random.integers(2)], most=200)
        ran += agree(random_program(random)[0], x, seed, arithmetic=arithmetic, order=order)
    assert ran >= 3


@pytest.mark.parametrize("name", STEPS)
def test_each_step_under_stochastic_rounding(name):
    options = {"arithmetic": Arithmetic("bfloat16", "stochastic"), "seed": 5}

    def program(both):
        return STEPS[name](*both)

    x = normal((2, 6, 7))
    assert same(np.asarray(program(fpsim.asarray(x, **options))), fpsim.evaluate(program, x, **options).value)


def test_two_inputs_draw_as_one_run_once_they_meet():
    options = {"arithmetic": Arithmetic("bfloat16", "stochastic"), "seed": 5}

    def program(x, y):
        return np.sqrt(x * x) * y + y * y + (x @ y)

    x, y = normal((2, 50))
    simulated = program(fpsim.asarray(x, **options), fpsim.asarray(y, **options))
    assert same(np.asarray(simulated), fpsim.evaluate(program, x, y, **options).value)
