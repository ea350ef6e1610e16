"""`evaluate`, `ensemble` and `sweep` on a JAX function."""

import json
import subprocess
import sys

import numpy as np
import pytest

import fpsim
from fpsim.cli.main import run

X = np.random.default_rng(0).normal(size=2000).astype(np.float32)
INDEX = np.arange(2000) % 3


@pytest.fixture
def jax():
    return pytest.importorskip("jax")


def test_only_a_jax_function_loads_jax():
    code = "import fpsim, sys; fpsim.diagnose(lambda x: x * x, [0.5], got=[0.25]); sys.exit('jax' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code], check=False).returncode == 0


def test_without_jax_the_extra_is_named(monkeypatch):
    for name in [name for name in sys.modules if name.startswith("fpsim.jax")]:
        monkeypatch.delitem(sys.modules, name)
    monkeypatch.delitem(vars(fpsim), "jax", raising=False)
    monkeypatch.setitem(sys.modules, "jax", None)
    with pytest.raises(fpsim.InputError, match=r"this needs JAX: run pip install '.\[jax\]'"):
        _ = fpsim.jax


@pytest.mark.parametrize(
    "options", [{}, {"order": "random", "seed": 3}, {"arithmetic": "bfloat16", "order": "pairwise"}]
)
def test_it_has_the_bits_of_the_same_function_in_numpys_style(jax, options):
    own, plain = (fpsim.evaluate(lambda x, xp=xp: xp.sum(xp.exp(x) * x), X, **options) for xp in (jax.numpy, np))
    assert (own.bits, own.exact) == (plain.bits, plain.exact)


def test_a_pytree_comes_back_as_one(jax):
    def step(state, rate, *, scale):
        half = (state["w"] * scale).astype("bfloat16")
        return {"w": state["w"] - rate * state["w"], "half": half, "count": state["count"] + 1, "none": None}

    state = {"w": X[:5], "count": np.uint32(2**32 - 2)}
    result = fpsim.evaluate(step, state, 0.1, scale=3)
    assert jax.tree.structure(result.value) == jax.tree.structure(step(state, 0.1, scale=3))
    assert result.value["w"].tolist() == (X[:5] - np.float32(0.1) * X[:5]).tolist()
    assert result.value["count"] == 2**32 - 1 and result.error["count"] is None
    half = result.leaves["['half']"]
    assert half.format.name == "bfloat16" and 0.01 < abs(half.ulps).max() <= 0.5
    assert np.array_equal(result.ulps["half"], half.ulps) and "['half']" in str(result)
    assert list(json.loads(json.dumps(result.to_dict(), allow_nan=False))["leaves"]) == ["['half']", "['w']"]


def test_scatters_follow_the_seed_unless_they_are_deterministic(jax):
    def scatters(x, index):
        zeros = jax.numpy.zeros(3)
        return {"add": zeros.at[index].add(x), "set": zeros.at[index].set(x), "max": zeros.at[index].max(x)}

    runs = fpsim.ensemble(fpsim.evaluate, scatters, X, INDEX, seeds=8)
    add, chosen, largest = (runs.leaves[f"['{name}']"] for name in ("add", "set", "max"))
    assert add.distinct > 4 and 0 < add.spread < 1e-3 and chosen.distinct > 1 and largest.distinct == 1
    assert np.array_equal(runs.values[3]["add"], fpsim.evaluate(scatters, X, INDEX, seed=3).value["add"])
    assert "8 distinct results" in str(runs) and runs.to_dict()["distinct"] == 8
    assert fpsim.ensemble(fpsim.evaluate, fpsim.jax.deterministic(scatters), X, INDEX, seeds=3).distinct == 1


def test_a_sweep_runs_it_in_each_format(jax):
    formats = ["bfloat16", "binary32", "binary64"]
    rows = fpsim.sweep(op=jax.grad(jax.nn.logsumexp), n=[40], format=formats, order="pairwise").rows
    errors = [row["forward_error"] for row in rows]
    assert all(bound / 1000 < error < bound for error, bound in zip(errors, (1e-1, 1e-6, 1e-14), strict=True))


def test_a_function_in_numpys_style_keeps_its_own_errors(jax):
    with pytest.raises(fpsim.InputError, match="IndexError"):
        fpsim.evaluate(lambda x: x[5000], X)
    with pytest.raises(fpsim.UnsupportedError, match=r"numpy\.fft\.fft is not simulated"):
        fpsim.evaluate(lambda x: np.fft.fft(x), jax.numpy.asarray(X))


def test_what_cannot_be_read_gets_one_line(jax):
    jnp, x = jax.numpy, X[:4]
    line = r", at test_evaluating\.py:\d+$"
    refused = {
        f"uses the primitive cholesky, which fpsim has no model of{line}": lambda x: jnp.linalg.cholesky(jnp.diag(x)),
        f"calls Python through pure_callback.*{line}": lambda x: jax.pure_callback(np.sin, x, x),
        f"complex numbers.*{line}": lambda x: jnp.fft.fft(x).real,
        "JAX cannot trace <lambda>: TracerBoolConversionError": lambda x: x if jnp.sum(x) > 0 else -x,
        "JAX cannot trace <lambda>: TypeError.*shapes": lambda x: jnp.sin(x) + x[:3],
        "returns no floats": lambda x: jnp.argmax(x),
    }
    for message, function in refused.items():
        with pytest.raises(fpsim.InputError, match=message) as caught:
            fpsim.evaluate(function, x)
        assert str(caught.value).isprintable()


def test_a_command_takes_a_function_of_one_array(jax, capsys):
    assert run(["evaluate", "jax.nn:softplus", "--shape", "5", "--runs", "2"]) == 0
    assert run(["evaluate", "jax.numpy:modf", "--shape", "5", "--runs", "2"]) == 2
    assert "for a pytree, call fpsim.evaluate" in capsys.readouterr().err
