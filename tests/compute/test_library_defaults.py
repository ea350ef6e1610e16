"""With no format named, a tensor core adds as libraries make it, and a library's order gives its bits or refuses."""

import json
from functools import partial

import numpy as np
import pytest

import fpsim
from fpsim import UnsupportedError
from fpsim.cli.main import run
from fpsim.compute.operations.registry import OPERATIONS
from tests.oracles import normal

HALVES = np.random.default_rng(0).random(16384).astype(np.float16)
LAYOUTS = {
    "C": lambda x: x,
    "Fortran": np.asfortranarray,
    "strided": lambda x: x[::2],
    "reversed": lambda x: x[::-1],
    "broadcast": lambda x: np.broadcast_to(x[0], x.shape),
    "cropped": lambda x: x[..., 1:],
}


@pytest.mark.filterwarnings("error")
def test_a_tensor_core_adds_half_inputs_in_binary32():
    result = fpsim.dot(HALVES, HALVES, order="tensor-core")
    assert round(float(result.value)) == 5485 == round(np.dot(*[HALVES.astype(np.float64)] * 2))
    assert (result.settings["storage"], result.settings["format"]) == ("binary16", "binary32")
    assert fpsim.dot(HALVES, HALVES, order="tensor-core", arithmetic="binary16").value == 5416


@pytest.mark.parametrize("dtype", ["float16", "bfloat16", "float8_e4m3fn", "float8_e5m2"])
@pytest.mark.parametrize("op", ["dot", "matmul", "linear", "attention", lambda a, b: a @ b])
def test_a_tensor_core_reads_the_inputs_own_type(op, dtype):
    pytest.importorskip("ml_dtypes")
    inputs = [normal((40, 40), seed).astype(dtype) for seed in range(3 if op == "attention" else 2)]
    inferred, named = (fpsim.evaluate(op, *inputs, order="tensor-core", storage=s) for s in (None, inputs[0].dtype))
    assert inferred.settings == named.settings and np.array_equal(inferred.bits, named.bits)


def test_a_binary32_addend_does_not_widen_the_factors():
    a, c = normal((8, 8)).astype(np.float16), normal((8, 8), 1).astype(np.float32)
    assert fpsim.matmul(a, a, c, order="tensor-core").settings["storage"] == "binary16"


def test_the_command_has_the_same_default(tmp_path, capsys):
    np.save(path := tmp_path / "x.npy", HALVES)
    orders = ["--order", "tensor-core", "--order", "sequential"]
    assert run(["evaluate", "dot", str(path), str(path), *orders, "--json"]) == 0
    results = json.loads(capsys.readouterr().out)["results"]
    assert [(round(each["value"]), each["settings"]["format"]) for each in results] == [(5485, "binary32")] * 2


def test_a_wider_bias_does_not_quietly_choose_another_core():
    a = normal((8, 8)).astype(np.float16)
    with pytest.raises(fpsim.InputError, match="binary16 and binary32: name the storage"):
        fpsim.evaluate("linear", a, a, np.zeros(8, np.float32), order="tensor-core")


@pytest.mark.parametrize("order", ["torch-cpu", "cupy", "gloo", "nccl"])
@pytest.mark.parametrize("op", sorted(OPERATIONS.keys() - {"sum", "mean", "scatter_add"}))
def test_a_library_refuses_what_it_computes_in_its_own_way(op, order):
    with pytest.raises(UnsupportedError, match="has no model for"):
        fpsim.evaluate(op, *map(normal, OPERATIONS[op].input_shapes(8)), order=order)


@pytest.mark.parametrize(
    "function", [np.linalg.norm, np.var, np.std, np.cumsum, lambda x: x @ x, partial(np.einsum, "i->")]
)
def test_a_function_of_your_own_cannot_get_round_that(function):
    with pytest.raises(UnsupportedError, match="order torch-cpu has no model"):
        fpsim.evaluate(lambda x: function(x), normal(8), order="torch-cpu")


@pytest.mark.parametrize("layout", LAYOUTS.values(), ids=LAYOUTS)
@pytest.mark.parametrize("dtype", [np.float16, np.float32, np.float64])
def test_the_numpy_order_gives_numpy_s_bits_or_refuses(dtype, layout):
    x = layout((normal((66, 270)) + 1).astype(dtype))
    order, refused = f"numpy:version={'.'.join(np.__version__.split('.')[:2])}", set()
    for op, real in {"var": np.var, "std": np.std, "norm": np.linalg.norm, "cumsum": np.cumsum}.items():
        for axis in (None, 0, 1):
            try:
                value = fpsim.evaluate(op, x, axis=axis, order=order).value
            except UnsupportedError:
                refused.add((op, axis))
            else:
                assert np.array_equal(value, real(x, axis=axis)), (op, axis)
    in_halves = {(op, axis) for op in ("var", "std") for axis in (None, 0, 1) if dtype is np.float16}
    assert refused == {("norm", None), *in_halves}


@pytest.mark.parametrize(
    "step", [lambda x: np.zeros_like(x) + x, lambda x: x.astype(np.float32), np.sort, lambda x: np.pad(x, 1), abs]
)
@pytest.mark.parametrize("order", "CF")
def test_your_own_function_keeps_numpy_s_layouts(step, order):
    x = np.asarray(normal((40, 300)) + 1, np.float32, order)
    assert np.array_equal(fpsim.evaluate(lambda x: step(x).sum(0), x, order="numpy").value, step(x).sum(0))


def test_numpy_s_products_are_refused_unless_they_are_rounded_first():
    a, b = normal((2, 1000)).astype(np.float32)
    with pytest.raises(UnsupportedError, match="BLAS"):
        fpsim.dot(a, b, order="numpy")
    assert fpsim.dot(a, b, order="numpy", fma=False).value == (a * b).sum()


def test_numpy_scatters_as_add_at_does():
    values, index, real = normal(3000).astype(np.float32), np.arange(3000) ** 2 % 7, np.zeros(7, np.float32)
    np.add.at(real, index, values)
    assert np.array_equal(fpsim.scatter_add(values, index, size=7, order="numpy").value, real)


def test_a_reference_that_cancels_in_float64_is_made_more_precise():
    x = fpsim.generate("uniform:low=1e-9,high=2e-9", 1000)
    result = fpsim.evaluate(lambda x: np.exp(x) - 1 - x, x)
    assert result.reference_bits == 256 and result.confirmation.agrees
    assert np.allclose(result.exact.astype(float), x.astype(float) ** 2 / 2, rtol=1e-6, atol=0)
    assert fpsim.evaluate(np.exp, x).reference_bits == 53
