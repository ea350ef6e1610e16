"""Each of JAX's primitives, against JAX itself. A family is one function, since compiling takes most of the time."""

import numpy as np
import pytest

import fpsim

jax = pytest.importorskip("jax")
jnp, lax = jax.numpy, jax.lax
pytestmark = pytest.mark.slow


def arithmetic(x, y, index):
    unit, size = jnp.tanh(x) * 0.9, abs(x) + 0.25
    on_any = "exp exp2 expm1 sin cos atan sinh cosh asinh tanh erf erfc logistic cbrt square sign floor ceil round"
    return {
        **{name: getattr(lax, name)(x) for name in on_any.split()},
        **{name: getattr(lax, name)(unit) for name in ("tan", "asin", "acos", "atanh", "erf_inv", "log1p")},
        **{name: getattr(lax, name)(size) for name in ("log", "sqrt", "rsqrt", "lgamma", "digamma")},
        **{name: getattr(lax, name)(x, y) for name in ("add", "sub", "mul", "div", "max", "min", "atan2", "rem")},
        "powers": (size**y, x**3, size**-2, x**0, size ** index[0], lax.acosh(1 + size)),
        "halves": (lax.round(index.astype(x.dtype) / 2), jnp.round(index.astype(x.dtype) / 2)),
        "signs": (jnp.copysign(x, y), lax.clamp(-size / 2, y, size), jnp.isfinite(x / (x > 0)), jnp.mod(x, y)),
        "newer": (jnp.polyval(y[0], x), jnp.interp(x, jnp.sort(y[0]), y[1]), jax.grad(lambda x: jnp.tanh(x).sum())(x)),
        "casts": ((4 * x).astype(jnp.int32), (1e30 * x).astype(jnp.int8), jnp.maximum(x, 0).astype(bool)),
    }


def sums_and_choices(x, y, index):
    running = lax.cumsum, lax.cumprod, lax.cummax, lax.cummin, lax.cumlogsumexp
    return {
        "reductions": [f(x, axis) for f in (jnp.sum, jnp.prod, jnp.max, jnp.min) for axis in (0, (0, 1))],
        "long sums": (lax.reduce_sum(jnp.tile(x * y, (9, 7)), (0, 1)), jnp.cumsum((x * y).ravel())),
        "running": [f(x, 1, reverse=f is not lax.cumprod) for f in running],
        "ranks": (x.argmax(0), x.argmin(), jnp.sort(x, 0), jnp.argsort(y), lax.top_k(x, 2)),
        "products": (x @ y.T, jnp.einsum("abi,abj->bji", x.reshape(3, 2, 6), y.reshape(3, 2, 6)), x[0] @ y[0]),
        "gradient": jax.grad(lambda x: (jnp.sort(x) * y).max(1).sum() + jax.nn.logsumexp(x[index]))(x),
    }


def moves(x, y, index):
    return {
        "slices": (x[1::2, ::-1], x.T.reshape(4, 9), lax.dynamic_slice(x, (index[0], index[1]), (2, 3))),
        "joins": (jnp.concatenate([x, y], 1), jnp.stack([x, y]), jnp.split(x, 2), jnp.tile(x, 2), list(x[:2])),
        "pads": (lax.pad(x, y[0, 0], [(1, -1, 0), (0, 2, 1)]), lax.dynamic_update_slice(x, y[:2, :2], index[:2])),
        "gathers": (x[index], x[index, index[::-1]], x.at[index].get(mode="fill"), jnp.take(x, index, 1, fill_value=7)),
        "choices": (jnp.where(x > y, x, 2), lax.select_n(index[:6] % 3, x[0], x[1], y[0]), jnp.triu(x)),
    }


def scatters(x, y, index):
    terms, at = y[index % 6], x.at[index]
    windows = jax.vmap(lambda x, start: lax.dynamic_slice(x, (start, np.int32(1)), (2, 3)), (None, 0))
    return {
        "rows": (at.add(terms), at.subtract(terms), at.multiply(terms), at.max(terms), at.min(terms)),
        "modes": (at.add(terms, mode="clip"), x.at[:, index].add(terms.T), x.at[index, index].add(terms[:, 0])),
        "set": (x.at[jnp.array([4, 1])].set(y[:2]), x.at[1:3, 2].set(y[0, :2])),
        "batched": jax.vmap(lambda row, own: row.at[own].add(row[:4]))(x, jnp.tile(index[:4], (6, 1))),
        "windows": jax.grad(lambda x: (windows(x, index) ** 2).sum())(x),
    }


def windows(x, y, index):
    image, kernel = jnp.stack([x, y, x * y, x - y]).reshape(2, 2, 6, 6), y.reshape(2, 2, 3, 3)

    def all_of(image, kernel):
        grouped = lax.conv_general_dilated(image, kernel[:, :1], (2, 1), "SAME", feature_group_count=2)
        spread = lax.conv_general_dilated(image, kernel, (1, 2), [(2, -1), (1, 1)], (2, 1), (1, 2))
        pool = (1, 1, 3, 2), (1, 1, 2, 1), "SAME"
        pooled = [
            lax.reduce_window(image, *how, *pool) for how in ((-np.inf, lax.max), (np.inf, lax.min), (0.0, lax.add))
        ]
        return grouped, spread, *pooled

    results, back = jax.vjp(all_of, image, kernel)
    return results, back(results), jax.jvp(all_of, (image, kernel), (image[::-1], kernel))[1]


@jax.custom_vjp
def doubled_gradient(x):
    return jnp.sin(x)


doubled_gradient.defvjp(lambda x: (jnp.sin(x), x), lambda x, g: (2 * g * jnp.cos(x),))


def control(x, y, index):
    def halved(row):
        return lax.while_loop(lambda s: abs(s[0]).max() > 0.3, lambda s: (s[0] / 2, s[1] + 1), (row, 0))

    def recurrent(x):
        step = jax.checkpoint(lambda h, row: (doubled_gradient(h @ y / 4 + row), jax.nn.relu(h)))
        last, all_of = lax.scan(step, x[0], x, reverse=True)
        return last.sum() + all_of.mean()

    jax.debug.print("a print is left out: {}", index[0])
    first, second = jax.random.split(jax.random.fold_in(jax.random.key(3), index[0]))
    return {
        "loops": (jax.vmap(halved)(x), jax.grad(recurrent)(x), lax.scan(lambda c, r: (c, r), x[0], x[:0])),
        "branches": (lax.cond(x.sum() > 0, jnp.sin, jnp.cos, x), lax.switch(index[2], [jnp.sin, jnp.exp], y)),
        "draws": (x + jax.random.normal(first, x.shape, x.dtype), jax.random.categorical(second, x), second),
    }


FAMILIES = [arithmetic, sums_and_choices, moves, scatters, windows, control]


def inputs(dtype):
    x, y = np.random.default_rng(5).normal(size=(2, 6, 6)).astype(dtype)
    return x, y, np.array([3, 0, 9, 3, -2, 5, 3], np.int32)


def numbers(tree):
    def plain(x):
        is_key = jax.dtypes.issubdtype(x.dtype, jax.dtypes.prng_key)
        return np.asarray(jax.random.key_data(x) if is_key else x).astype(np.float64)

    return {jax.tree_util.keystr(path): plain(leaf) for path, leaf in jax.tree.leaves_with_path(tree)}


@pytest.mark.parametrize("family", FAMILIES)
def test_in_float64_it_is_jaxs_own_result(family):
    with jax.enable_x64(True):
        args = inputs(np.float64)
        real, result = numbers(jax.jit(family)(*args)), fpsim.evaluate(family, *args)
        simulated = numbers(result.value)
    assert simulated.keys() == real.keys()
    for name, values in real.items():
        np.testing.assert_allclose(simulated[name], values, rtol=1e-11, atol=1e-13, err_msg=name, strict=True)
    for name, leaf in result.leaves.items():
        np.testing.assert_allclose(np.float64(leaf.exact), real[name], rtol=1e-11, atol=1e-13, err_msg=name)


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
@pytest.mark.parametrize("family", FAMILIES)
def test_jaxs_result_is_only_rounding(family, dtype):
    args = inputs(jnp.dtype(dtype))
    (finding,) = fpsim.diagnose(family, *args, got=jax.jit(family)(*args)).findings
    assert {each.leaf: each.verdict for each in finding.leaves if each.verdict != "rounding"} == {}


def test_half_types_add_as_xla_does_on_a_cpu():
    def sums(x, index):
        return lax.reduce_sum(x, (0,)), jnp.zeros_like(x[:1]).at[index].add(x), x.T @ x

    args = jnp.ones((1000, 2), jnp.bfloat16), np.zeros(1000, np.int32)
    assert [x.tolist() for x in fpsim.evaluate(sums, *args).value] == [x.tolist() for x in jax.jit(sums)(*args)]


def test_special_functions_are_correctly_rounded():
    gmpy2 = pytest.importorskip("gmpy2")
    x = np.random.default_rng(0).uniform(0.01, 0.99, 300).astype(np.float32)
    names = ("tan", "asin", "atanh", "cbrt", "erfc", "digamma", "sinh")
    simulated = fpsim.evaluate(lambda x: {name: getattr(lax, name)(x) for name in names}, x).value
    with gmpy2.context(gmpy2.ieee(32)):
        for name in names:
            assert simulated[name].tolist() == [float(getattr(gmpy2, name)(gmpy2.mpfr(each))) for each in x.tolist()]
