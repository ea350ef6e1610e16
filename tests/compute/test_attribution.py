from fractions import Fraction

import numpy as np
import pytest

import fpsim
from fpsim import Arithmetic
from tests.oracles import normal
from tests.trees.test_trees import TRACEABLE

# Library orders that refuse some of these formats, or a mean.
REFUSING = ("cupy", "torch", "torch-cpu", "gloo", "nccl")


@pytest.mark.slow
@pytest.mark.parametrize("order", [name for name in TRACEABLE if name not in REFUSING])
@pytest.mark.parametrize(
    "options",
    [
        {},
        {"arithmetic": "binary16", "op": "mean"},
        {"arithmetic": Arithmetic("bf16", "stochastic"), "storage": "binary32", "result_format": "e5m2"},
        {"arithmetic": Arithmetic("binary64", "up")},
    ],
    ids=str,
)
def test_the_attributed_errors_add_up_exactly(order, options):
    result = fpsim.reduce(
        normal(700) * np.exp2(np.arange(700) % 9 - 4, dtype=np.float32) / 3, order=order, seed=1, **options
    )
    why = result.why
    assert why.total == Fraction(float(result.value)) - result.exact
    assert why.errors.sum() / (700 if "op" in options else 1) == pytest.approx(float(why.adding), rel=1e-9, abs=1e-18)
    assert [abs(item.error) for item in why.worst] == sorted(np.abs(why.errors[why.errors != 0]))[:-6:-1]


def test_absorption_cancellation_and_overflow():
    why = fpsim.reduce([1e8, 1, 2, -1e8, 0.5]).why
    assert (why.absorbed.tolist(), why.absorbed_sum, why.worst[0].error) == ([1, 2], 3, -2)
    assert why.cancellations[0].terms == "(x0, x1, x2) + x3"
    assert fpsim.reduce([1, 3e38, 3e38, 1]).why.overflow.terms == "(x0, x1) + x2"


def test_one_sidedness():
    assert not fpsim.reduce(normal(5000)).why.one_sided
    assert fpsim.reduce(normal(5000), arithmetic=Arithmetic(rounding="up")).why.one_sided
