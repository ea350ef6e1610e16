from fractions import Fraction

import numpy as np
import pytest

import fpsim
from fpsim import Arithmetic
from fpsim.cli.main import run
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


def sum_with_errors(errors):
    """A sum whose additions err by exactly these fractions of an ULP, each of which is under a half."""
    why = fpsim.reduce([1.5 * 2**23, *(-error for error in errors)]).why
    assert why.errors.tolist() == list(errors)
    return why


@pytest.mark.parametrize("rounding", ["down", "up", "toward-zero"])
@pytest.mark.parametrize("n", [4, 8, 20, 60])
@pytest.mark.parametrize("growth", [1, 3])
def test_a_directed_rounding_is_one_sided_however_few_or_uneven_its_errors(rounding, n, growth):
    values = np.float32(float(growth) ** np.arange(n) * (1 + np.abs(normal(n))))
    values[1::2] *= np.float32(2**-12)
    why = fpsim.reduce(values, arithmetic=Arithmetic(rounding=rounding)).why
    assert why.rounded_up * why.rounded_down == 0 and why.rounded_up + why.rounded_down > 1
    assert why.one_sided and "; one-sided" in str(why)


@pytest.mark.parametrize(
    ("errors", "sentence"),
    [
        ([-1 / 4] * 14 + [1 / 8], "; one-sided"),
        ([1 / 4] + [2**-20] * 30 + [-(2**-20)] * 3, "; one-sided"),
        ([1 / 4, 1 / 4, -1 / 4] * 200, "; one-sided"),
        ([1 / 4, -1 / 4] * 10, "mostly cancel"),
        ([-(2**-6)] * 16 + [1 / 4], "mostly cancel"),
        ([-(2**-20)] * 16 + [1 / 4], "largest errors do not cancel"),
        ([1 / 4] + [2**-20, -(2**-20)] * 50, "largest errors do not cancel"),
        ([1 / 4], "1 rounded up and 0 down absorbed"),
        ([0.0], "no addition rounded"),
    ],
)
def test_errors_are_said_to_cancel_only_where_they_do(errors, sentence):
    why = sum_with_errors(errors)
    assert sentence in " ".join(str(why).split())
    assert why.one_sided == (sentence == "; one-sided")


def test_rounding_to_nearest_is_seldom_one_sided():
    assert sum(fpsim.reduce(row).why.one_sided for row in normal(200 * 40).reshape(200, 40)) <= 2


def test_a_short_sum_rounded_down_prints_as_one_sided(capsys):
    assert run(["reduce", "--rounding", "down", "-n", "20", "--data", "uniform", "--why"]) == 0
    assert "0 rounded up and 19 down; one-sided" in capsys.readouterr().out
