"""`nondeterministic` lists each scatter whose terms can meet, and no look-alike."""

import inspect

import numpy as np
import pytest

import fpsim

jax = pytest.importorskip("jax")
jnp, lax = jax.numpy, jax.lax

X, INDEX = np.ones((8, 8), np.float32), np.arange(8)


def pooled(stride):
    return jax.grad(lambda x, i: lax.reduce_window(x, -np.inf, lax.max, (2, 2), (stride, stride), "VALID").sum())


def windows(x, i):
    return jax.vmap(lambda start: lax.dynamic_slice(x, (start, 0), (2, 8)))(jnp.arange(4))


CASES = {
    "add": (lambda x, i: x.at[i].add(x), "scatter-add"),
    "segment_sum": (lambda x, i: jax.ops.segment_sum(x, i, 4), "scatter-add"),
    "set": (lambda x, i: x.at[i].set(x), "scatter"),
    "set of integers": (lambda x, i: i.at[i].set(i), "scatter"),
    "product": (lambda x, i: x.at[i].multiply(x), "scatter-mul"),
    "overlapping pooling": (pooled(1), "select_and_scatter_add"),
    "constant indices that repeat": (lambda x, i: x.at[np.array([1, 2, -7])].add(x[:3]), "scatter-add"),
    "constant indices that clip to one": (lambda x, i: x.at[np.array([7, 9])].add(x[:2], mode="clip"), "scatter-add"),
    "windows that overlap": (jax.grad(lambda x, i: (windows(x, i) ** 2).sum()), "scatter-add"),
    "two indices a row": (
        jax.grad(lambda x, i: (jnp.take_along_axis(x, jnp.tile(i, (8, 1)), 1) ** 2).sum()),
        "scatter-add",
    ),
    "in a loop": (lambda x, i: lax.fori_loop(0, 3, lambda _, x: x.at[i].add(x), x), "scatter-add"),
    "a callback": (lambda x, i: jax.pure_callback(np.sin, x, x), "pure_callback"),
    "unique": (lambda x, i: x.at[i].add(x, unique_indices=True), None),
    "maximum": (lambda x, i: x.at[i].max(x), None),
    "integers": (lambda x, i: i.at[i].add(i), None),
    "equal terms": (lambda x, i: (x.at[i].add(0.1), x.at[i].set(x[0, 0])), None),
    "one index": (lambda x, i: x.at[i[0]].add(x[0]), None),
    "one index a row": (jax.grad(lambda x, i: (jnp.take_along_axis(x, i[:, None], 1) ** 2).sum()), None),
    "arange and actions": (jax.grad(lambda x, i: (x[jnp.arange(8), i] ** 2).sum()), None),
    "constant indices that differ": (lambda x, i: x.at[np.array([1, 2, -1])].add(x[:3]), None),
    "pooling with no overlap": (pooled(2), None),
    "never used": (lambda x, i: [x.at[i].add(x), x][1], None),
    "a product and a sum": (lambda x, i: (x @ x).sum(), None),
}


@pytest.mark.parametrize("name", CASES)
def test_what_is_listed(name):
    function, op = CASES[name]
    assert [each.op for each in fpsim.jax.nondeterministic(function, X, INDEX)] == [op] * bool(op)


def test_it_names_the_users_line_behind_a_librarys_gradient():
    nn = pytest.importorskip("flax.linen")

    def loss(params, tokens):
        embedded = nn.Embed(8, 8).apply(params, tokens)
        return jnp.sum(embedded**2)

    found = fpsim.jax.nondeterministic(jax.jit(jax.grad(loss)), {"params": {"embedding": X}}, INDEX)
    line = f"test_nondeterministic.py:{inspect.getsourcelines(loss)[1] + 1}"
    assert [(each.line, each.in_gradient) for each in found] == [(line, True)]
    assert "fpsim.jax.deterministic" in found[0].fix and str(found).startswith(f"{line}: scatter-add, in the gradient")


def test_an_empty_list_says_what_it_does_not_cover():
    text = str(fpsim.jax.nondeterministic(jnp.matmul, jax.ShapeDtypeStruct((8, 8), np.float32), X))
    assert text.startswith("No scatter") and "1 matrix product" in text
