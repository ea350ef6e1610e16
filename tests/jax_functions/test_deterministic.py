"""`deterministic`. A CPU adds a scatter's terms in their order, so permuting them stands in for a GPU's schedules."""

import math
from fractions import Fraction

import numpy as np
import pytest

import fpsim

jax = pytest.importorskip("jax")
jnp, lax = jax.numpy, jax.lax
pytestmark = pytest.mark.slow

from fpsim.jax import deterministic, nondeterministic  # noqa: E402
from tests.jax_functions import test_primitives as families  # noqa: E402

RNG = np.random.default_rng(0)
INDEX = RNG.integers(0, 5, 600)
TERMS = RNG.normal(size=(600, 3)) * 2.0 ** RNG.integers(-6, 3, (600, 3))
ORDERS = [RNG.permutation(600) for _ in range(4)]


def add(table, index, terms):
    return table.at[index].add(terms)


def distinct(function):
    """How many results a function of the indices and the terms has, as they are permuted."""
    results = (jax.tree.leaves(function(INDEX[order], np.float32(TERMS[order]))) for order in ORDERS)
    return len({b"".join(np.asarray(leaf).tobytes() for leaf in leaves) for leaves in results})


@pytest.mark.parametrize("height", [6, 1000])
@pytest.mark.parametrize("dtype", ["float16", "bfloat16", "float32", "float64"])
def test_a_sum_is_correctly_rounded_in_every_order(dtype, height):
    with jax.enable_x64(dtype == "float64"):
        terms, run = TERMS.astype(jnp.dtype(dtype)), deterministic(add)
        exact = np.zeros((height, 3), object)
        np.add.at(exact, INDEX, np.vectorize(Fraction)(np.float64(terms)))
        expected = fpsim.quantize(exact, arithmetic=dtype)
        for order in ORDERS:
            assert np.array_equal(np.float64(run(jnp.zeros((height, 3), dtype), INDEX[order], terms[order])), expected)


def test_a_half_type_is_rounded_once():
    table, terms = jnp.ones(1, "bfloat16"), jnp.array([2.0**-8, 2.0**-30], "bfloat16")
    assert deterministic(add)(table, np.zeros(2, int), terms).tolist() == [1 + 2.0**-7]


def test_special_values_are_as_in_any_sum():
    inf, nan, big = math.inf, math.nan, 3e38
    terms = np.float32([[inf, 1], [-inf, -inf], [inf, -inf], [nan, 1], [big, big], [big, -big], [0, 0], [1e-30, 1e-31]])
    got = deterministic(add)(np.float32([0] * 8 + [-0.0, inf]), np.arange(16) // 2, terms.ravel())
    expected = np.float32([inf, -inf, nan, nan, inf, 0, 0, 1.1e-30, -0.0, inf])
    np.testing.assert_allclose(got, expected, rtol=1e-7)
    assert np.signbit(got[8])


@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_it_has_the_bits_of_pytorchs_reproducible_scatter(dtype):
    torch = pytest.importorskip("torch")
    table, terms = RNG.normal(size=(6, 3)).astype(dtype), (TERMS**5).astype(dtype)
    with fpsim.torch.reproducible():
        expected = torch.from_numpy(table).index_add(0, torch.from_numpy(INDEX), torch.from_numpy(terms)).numpy()
    with jax.enable_x64(dtype == "float64"):
        assert np.asarray(deterministic(add)(table, INDEX, terms)).tobytes() == expected.tobytes()


def repeated(x, y, index):
    terms, complex_x = y[index % 6], x + 1j * y
    return {
        "set": (x.at[index].set(terms), jnp.zeros(40, int).at[index].set(jnp.arange(7)), x.at[:, index].set(terms.T)),
        "its gradient": jax.grad(lambda terms: (x.at[index].set(terms) * y).sum())(terms),
        "looked up": x.at[jnp.searchsorted(jnp.sort(y[0]), x[0])].add(y),
        "complex": abs(complex_x.at[index].add(complex_x[index % 6])),
    }


@pytest.mark.parametrize("family", [families.scatters, families.windows, repeated])
def test_every_form_gives_jaxs_own_result(family):
    args = families.inputs(np.float32)
    assert nondeterministic(family, *args) and not nondeterministic(deterministic(family), *args)
    got, expected = (families.numbers(transform(family)(*args)) for transform in (deterministic, jax.jit))
    for name, values in expected.items():
        np.testing.assert_allclose(got[name], values, rtol=1e-5, atol=1e-5, err_msg=name)


TABLE = np.float32(RNG.normal(size=(5, 3)))


def loss(table, index, terms):
    """Its value is a scatter's, and its gradient has a scatter that the function itself lacks."""
    return jnp.sum(jnp.sin(jax.ops.segment_sum(jnp.tanh(table[index]) * terms, index, 5)))


def looped(table, index, terms):
    inner = jax.checkpoint(lambda table: lax.cond(index.sum() > 0, loss, lambda *_: 0.0, table, index, terms))
    return lax.scan(lambda table, _: (table * inner(table), None), table, None, length=2)[0].sum() / 16


def batched(function):
    return lambda table, *rest: jax.vmap(function, (0, None, None))(jnp.stack([table, -table]), *rest)


def averaged(table, *rest):
    return lax.pmean(loss(table, *rest), "batch")


COMPOSITIONS = {
    "grad inside": lambda fix: fix(jax.grad(loss)),
    "grad outside": lambda fix: jax.grad(fix(loss)),
    "jit of vmap of grad": lambda fix: jax.jit(batched(jax.value_and_grad(fix(loss)))),
    "grad of vmap": lambda fix: jax.grad(lambda *args: batched(fix(loss))(*args) @ np.float32([1, 0.3])),
    "vmap inside, twice over": lambda fix: fix(fix(batched(jax.grad(loss)))),
    "hessian": lambda fix: jax.hessian(fix(loss)),
    "control flow": lambda fix: jax.grad(fix(looped)),
    "a named axis": lambda fix: (
        lambda t, *rest: jax.vmap(jax.grad(fix(averaged)), (0, None, None), axis_name="batch")(
            jnp.stack([t, -t]), *rest
        )
    ),
}


@pytest.mark.parametrize("name", COMPOSITIONS)
def test_it_composes_in_either_order(name):
    fixed, plain = (jax.jit(COMPOSITIONS[name](fix)) for fix in (deterministic, lambda function: function))
    assert [distinct(lambda *given, each=each: each(TABLE, *given)) > 1 for each in (fixed, plain)] == [False, True]
    args = TABLE, INDEX, np.float32(TERMS)
    assert not nondeterministic(fixed, *args)
    assert fpsim.diagnose(plain, *args, got=fixed(*args)).verdict == "rounding"


def test_300_updates_give_one_result_where_plain_jax_gives_several():
    def train(transform):
        update = transform(lambda table, *batch: table - 0.002 * jax.grad(loss)(table, *batch))

        def trained(index, terms):
            table = TABLE
            for _ in range(300):
                table = update(table, index, terms)
            return table

        return trained

    assert (distinct(train(deterministic)), distinct(train(jax.jit))) == (1, len(ORDERS))


def test_it_takes_what_jit_takes(capfd):
    def function(state, index, *, size, key):
        jax.debug.print("ran {}", index[0])
        return {"sums": jax.ops.segment_sum(state["terms"], index, size), "key": jax.random.split(key)[0]}

    fixed = deterministic(function, static_argnames="size")
    result = fixed({"terms": np.float32([1, 2, 4])}, np.array([1, 0, 1]), size=2, key=jax.random.key(0))
    assert result["sums"].tolist() == [2, 5] and fixed.__name__ == "function"
    jax.effects_barrier()
    assert capfd.readouterr().out == "ran 1\n"
    with jax.disable_jit():
        assert deterministic(add)(jnp.zeros(2), np.array([1, 1]), np.float32([1, 2])).tolist() == [0, 3]
    # A result that the batch does not reach stays unbatched.
    assert jax.vmap(deterministic(lambda x, y: (x + y, 2 * y)), (0, None), (0, None))(jnp.ones(3), 1.0)[1] == 2
    with pytest.raises(fpsim.InputError, match="deterministic takes a function"):
        deterministic(3)
