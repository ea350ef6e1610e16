"""Verdicts on JAX's real results. `benchmarks/jax_verdicts.py` plants every bug, under more seeds."""

import json

import numpy as np
import pytest

import fpsim
from fpsim.testing import assert_rounding_only

jax, _, _ = map(pytest.importorskip, ("jax", "flax", "optax"))
jnp = jax.numpy
pytestmark = pytest.mark.slow

from tests.jax_functions import models  # noqa: E402

W, X = np.random.default_rng(0).normal(size=(2, 24, 24)).astype(np.float32)
PARAMS = {"w": W / 5, "b": X[0]}


def layer(params, x):
    y = jnp.tanh(x @ params["w"] + params["b"])
    return {"y": y, "loss": jnp.mean(y**2), "best": y.argmax(1)}


@pytest.mark.parametrize(
    ("model", "bug", "dtype"),
    [
        (models.actor_critic, "Adam's b1", "float32"),
        (models.graph_network, "last edge lost", "bfloat16"),
        (models.attention, "scale by the width", "bfloat16"),
        (models.cnn, "leaky relu", "float32"),
    ],
)
def test_a_model_is_only_rounding_and_its_bug_is_not(model, bug, dtype):
    function, args = model(jnp.dtype(dtype))
    results = [models.real_result(model, jnp.dtype(dtype), bug=each) for each in (None, bug)]
    assert [each.verdict for each in fpsim.diagnose(function, *args, got=results).findings] == [
        "rounding",
        "not-rounding",
    ]


def test_a_finding_names_the_leaf_and_the_element():
    got = jax.device_get(layer(PARAMS, X))
    assert_rounding_only(layer, PARAMS, X, got=got)
    got["y"] = got["y"] + np.float32(1e-3) * (np.arange(576).reshape(24, 24) == 50)
    diagnosis = fpsim.diagnose(layer, PARAMS, X, got=got)
    (finding,) = diagnosis.findings
    assert (finding.verdict, finding.leaf, finding.at, finding.outliers) == ("not-rounding", "['y']", (2, 2), 1)
    assert [each.verdict for each in finding.leaves] == ["rounding", "rounding", "not-rounding"]
    assert json.loads(json.dumps(diagnosis.to_dict(), allow_nan=False))["findings"][0]["leaf"] == "['y']"
    assert diagnosis.tolerances["['y']"].elementwise.shape == (24, 24)
    with pytest.raises(AssertionError, match=r"at \[2, 2\], the worst element of \['y'\]"):
        assert_rounding_only(layer, PARAMS, X, got=got)


def test_a_small_leaf_shares_the_lower_precision_of_larger_ones_but_not_a_bug():
    def outputs(w, x):
        y = jnp.dot(x, w)
        return {"all": y, "few": y[0, :3]}

    got = outputs(jnp.asarray(W, jnp.bfloat16), jnp.asarray(X, jnp.bfloat16))
    assert fpsim.diagnose(outputs, W, X, got=got).verdict == "lower-precision"
    assert fpsim.diagnose(outputs, W, X, got=got | {"few": got["few"] + 1}).verdict == "not-rounding"


def test_a_product_in_tf32_is_a_lower_precision():
    narrow = {"w": fpsim.quantize(PARAMS["w"], arithmetic="tf32"), "b": PARAMS["b"]}
    diagnosis = fpsim.diagnose(layer, PARAMS, X, got=layer(narrow, fpsim.quantize(X, arithmetic="tf32")))
    assert diagnosis.verdict == "lower-precision" and "tf32" in diagnosis.findings[0].mechanism


def test_integers_may_differ_only_by_a_choice_near_a_tie():
    def best(x):
        sums = jnp.sum(x * 0.1, axis=1)
        return sums, sums.argmax(), sums.argmin()

    x = np.stack([abs(X[0]), abs(X[0])[::-1], X[1] - 9, X[2]])
    sums = best(x)[0]
    verdicts = [fpsim.diagnose(best, x, got=(sums, *found)).verdict for found in ((0, 2), (1, 2), (3, 2), (0, 3))]
    assert verdicts == ["rounding", "rounding", "undecided", "not-rounding"]


def test_one_sum_is_judged_as_the_named_operation():
    got = np.float32(jnp.sum(X))
    own, named = (fpsim.diagnose(op, X, got=got) for op in (lambda x: jnp.sum(x), "sum"))
    assert own.tolerance == named.tolerance and np.isfinite(own.tolerance.guaranteed)


def test_float32_beside_float64_has_its_own_noise():
    def mixed(x, w):
        return jnp.exp(x @ w / 8).astype(jnp.float64) / 3

    with jax.enable_x64(True):
        got = mixed(X, W)
        assert [fpsim.diagnose(mixed, X, W, got=got * factor).verdict for factor in (1, 1.0001)] == [
            "rounding",
            "not-rounding",
        ]


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda got: got["y"], r"got has no leaf \['best'\]"),
        (lambda got: got | {"extra": 1.0}, r"got has a leaf \['extra'\], which the result of layer lacks"),
        (lambda got: got | {"y": got["y"][:3]}, r"got\['y'\] has shape \(3, 24\), and in the result of layer it has"),
        (lambda got: got | {"best": got["y"][0]}, r"got\['best'\] must hold integers"),
    ],
)
def test_a_pytree_that_does_not_match_gets_one_line(change, message):
    with pytest.raises(fpsim.InputError, match=message) as caught:
        fpsim.diagnose(layer, PARAMS, X, got=change(layer(PARAMS, X)))
    assert str(caught.value).isprintable()
