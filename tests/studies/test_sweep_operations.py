"""Sweeps of operations other than the sum, and of the user's own data."""

from concurrent.futures import ProcessPoolExecutor
from fractions import Fraction

import numpy as np
import pytest

import fpsim
from fpsim import InputError
from fpsim.cli.main import run
from fpsim.compute.operations.registry import OPERATIONS

SIGNED = "uniform:low=-1,high=1"


def textbook_variance(x):
    return (x * x).mean() - x.mean() * x.mean()


def offset(n, seed):
    return 300 + fpsim.generate("normal", n, format="binary64", seed=seed)


def test_a_dot_products_row_is_what_numpy_and_fractions_give():
    (row,) = fpsim.sweep(200, op="dot", data=SIGNED, data_seed=5, fma=False).rows
    a, b = (fpsim.generate(SIGNED, 200, seed=seed) for seed in (5, 6))
    value = float(np.cumsum(a * b)[-1])
    products = [Fraction(float(x)) * Fraction(float(y)) for x, y in zip(a, b, strict=True)]
    error = Fraction(value) - sum(products)
    assert (row["value"], row["error"]) == (value, float(error))
    assert row["backward_error"] == pytest.approx(float(abs(error) / sum(map(abs, products))), rel=1e-12, abs=0)


@pytest.mark.slow
def test_higham_and_marys_inner_products():
    study = fpsim.sweep("10:1e4", op="dot", data=["uniform", SIGNED], runs=20, fma=False)
    assert [fit.backward for fit in study.growth] == pytest.approx([0.5, 0], abs=0.12)
    assert all(abs(row["error"]) <= row["probabilistic_bound"] <= row["bound"] for row in study.rows)


def test_tensor_cores_give_the_worst_output_on_each_device():
    study = fpsim.sweep(64, op="matmul", order="tensor-core", storage="binary16", device=["v100", "h100"])
    assert list(study.series) == ["v100", "h100"]
    a = fpsim.generate("normal", (8, 64), format="binary16")
    b = fpsim.generate("normal", (64, 8), format="binary16", seed=1)
    for row in study.rows:
        result = fpsim.matmul(a, b, order="tensor-core", storage="binary16", device=row["device"])
        assert row["backward_error"] == result.backward_error.max()
        assert int(row["bits"], 16) == result.bits.flat[result.backward_error.argmax()]


@pytest.mark.parametrize("op", sorted(set(OPERATIONS) - {"scatter_add"}))
def test_every_operation_sweeps_resumes_and_prints(op, tmp_path):
    first, again = (fpsim.sweep([3, 9], op=op, format="bfloat16", csv=tmp_path / "rows.csv") for _ in range(2))
    assert again.resumed == 2 and again.rows == first.rows
    assert 0 < max(row["forward_error"] for row in first.rows) < 0.1
    assert op in str(first) and "nan" not in str(first).lower()


def test_own_function_on_own_data():
    stable, textbook = (fpsim.sweep(300, op=op, data=offset).rows[0] for op in ("var", textbook_variance))
    x = offset(300, 0).astype(np.float32)
    mean = np.cumsum(x)[-1] / np.float32(300)
    assert textbook["value"] == np.cumsum(x * x)[-1] / np.float32(300) - mean * mean
    assert textbook["error"] == pytest.approx(textbook["value"] - x.astype(float).var())
    assert textbook["forward_error"] > 1000 * stable["forward_error"]
    assert (textbook["op"], textbook["data"], textbook["bound"]) == ("textbook_variance", "offset", None)


def test_a_function_gets_a_vector_for_each_argument_without_a_value():
    (row,) = fpsim.sweep(5, op=lambda a, b, gain, shift=0: (a * b).sum() * gain + shift, data="const:1", gain=3).rows
    assert row["value"] == 15


def test_own_data_is_stored_before_an_order_of_ones_own_sees_it():
    rows = fpsim.sweep(50, data=offset, storage="bfloat16", order=["sequential", lambda x: x.sum()]).rows
    assert rows[0]["bits"] == rows[1]["bits"]


def test_no_row_is_reused_for_another_function_option_or_data(tmp_path):
    variants = [
        {"op": lambda x: x.sum()},
        {"op": lambda x: x.mean()},
        {"data": lambda n, seed: np.ones(n)},
        {"data": lambda n, seed: np.zeros(n)},
        {"op": "dot"},
        {"op": "dot", "fma": False},
        {"op": "attention", "mask": np.arange(10) < 5},
        {"op": "attention", "mask": np.arange(10) < 6},
    ]
    for resumed in (0, 1):
        assert {fpsim.sweep(10, csv=tmp_path / "rows.csv", **each).resumed for each in variants} == {resumed}


@pytest.mark.slow
def test_processes_give_the_same_rows():
    options = {"op": textbook_variance, "data": [offset, SIGNED], "runs": 2}
    with ProcessPoolExecutor(1) as executor:
        assert fpsim.sweep(20, executor=executor, **options).rows == fpsim.sweep(20, **options).rows


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"op": "sofmax"}, "did you mean softmax"),
        ({"op": "scatter_add"}, "no index"),
        ({"op": "dot", "order": lambda x: x.sum()}, "op="),
        ({"op": "dot", "data": offset}, "tuple of 2"),
        ({"data": lambda n: np.ones(n)}, r"function\(n, seed\)"),
        ({"data": lambda n, seed: (np.ones(n), np.ones(n))}, "input"),
        ({"op": "var", "dof": 1}, "ddof"),
        ({"orders": "kahan"}, "orders"),
        ({"arithmetic": "fp16"}, "format and rounding"),
        ({"order": "tensor-core"}, "tensor-core"),
    ],
)
def test_a_mistake_is_named(options, message):
    with pytest.raises(InputError, match=message):
        fpsim.sweep(10, **options)


def test_the_command_takes_functions_and_options(capsys):
    run(["sweep", "-n", "10", "--op", f"{__name__}:textbook_variance", "--data", f"{__name__}:offset"])
    assert capsys.readouterr().out == f"{fpsim.sweep(10, op=textbook_variance, data=offset)}\n"
    run(["sweep", "-n", "10", "--op", "dot", "--no-fma", "--data", SIGNED])
    assert capsys.readouterr().out == f"{fpsim.sweep(10, op='dot', fma=False, data=SIGNED)}\n"
    assert run(["sweep", "--option", "runs=3"]) == 2
