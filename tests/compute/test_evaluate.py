"""`evaluate`: the references against PyTorch, and the simulated bits against plain loops."""

import json
import math
from fractions import Fraction

import mpmath
import numpy as np
import pytest

import fpsim
from fpsim.array.exact import Exact
from fpsim.cli.main import run
from fpsim.compute.operations.registry import prepare
from fpsim.ieee.formats import BINARY32


def data(*shapes, dtype=np.float32):
    generator = np.random.default_rng(0)
    return [generator.normal(size=shape).astype(dtype) for shape in shapes]


KEEP = np.array([[True, False, True, True], [False] * 4, [True] * 4])
ADD = np.where(KEEP, 0.5 * np.arange(4), -np.inf)
QKV = [(2, 3, 5), (2, 4, 5), (2, 4, 2)]
CONV = {"stride": (2, 1), "padding": (1, 2), "dilation": (1, 2), "groups": 2}
SAME = {"padding": "same"}


def sdpa(t, *inputs, mask=None, **options):
    mask = None if mask is None else t.from_numpy(mask)
    return t.nn.functional.scaled_dot_product_attention(*inputs, attn_mask=mask, **options)


CASES = [
    ("sum", [(3, 4, 5)], {"axis": (0, -1)}, lambda t, x: x.sum((0, 2))),
    ("mean", [(3, 4, 5)], {"axis": (1, 2)}, lambda t, x: x.mean((1, 2))),
    ("norm", [(3, 4, 5)], {}, lambda t, x: x.norm()),
    ("norm", [(3, 4, 5)], {"axis": (0, 2)}, lambda t, x: t.linalg.vector_norm(x, dim=(0, 2))),
    ("var", [(3, 4, 5)], {"axis": (0, 1), "ddof": 1}, lambda t, x: x.var((0, 1))),
    ("std", [(3, 4)], {}, lambda t, x: x.std(correction=0)),
    ("cumsum", [(3, 4, 5)], {"axis": 1}, lambda t, x: x.cumsum(1)),
    ("softmax", [(3, 4, 5)], {"axis": 0}, lambda t, x: x.softmax(0)),
    ("log_softmax", [(3, 7)], {}, lambda t, x: x.log_softmax(-1)),
    ("layer_norm", [(3, 7), 7, 7], {}, lambda t, x, w, b: t.nn.functional.layer_norm(x, [7], w, b)),
    ("rms_norm", [(3, 7), 7], {"eps": 0.1}, lambda t, x, w: t.nn.functional.rms_norm(x, [7], w, 0.1)),
    ("dot", [9, 9], {}, lambda t, a, b: a @ b),
    ("matmul", [(2, 1, 3, 4), (3, 4, 2), 2], {}, lambda t, a, b, c: a @ b + c),
    ("linear", [(2, 3, 4), (5, 4), 5], {}, lambda t, *x: t.nn.functional.linear(*x)),
    ("conv2d", [(2, 4, 4, 3), (6, 2, 2, 3), 6], CONV, lambda t, *x: t.nn.functional.conv2d(*x, **CONV)),
    ("conv2d", [(2, 4, 5), (3, 2, 2, 3)], SAME, lambda t, *x: t.nn.functional.conv2d(*x, **SAME)),
    ("attention", QKV, {}, sdpa),
    ("attention", QKV, {"causal": True, "scale": 0.3}, lambda t, *x: sdpa(t, *x, is_causal=True, scale=0.3)),
    ("attention", QKV, {"mask": KEEP}, lambda t, *x: sdpa(t, *x, mask=KEEP)),
    ("attention", QKV, {"mask": ADD}, lambda t, *x: sdpa(t, *x, mask=ADD)),
]


@pytest.mark.filterwarnings("ignore:Using padding='same'")
@pytest.mark.parametrize(("op", "shapes", "options", "theirs"), CASES, ids=[case[0] for case in CASES])
def test_each_operation_agrees_with_pytorch_in_float64(op, shapes, options, theirs):
    torch = pytest.importorskip("torch")
    inputs = data(*shapes, dtype=np.float64)
    expected = theirs(torch, *map(torch.from_numpy, inputs)).numpy()
    result = fpsim.evaluate(op, *inputs, **options)
    assert np.shape(result.value) == expected.shape
    np.testing.assert_allclose(np.array(result.exact, dtype=float), expected, rtol=1e-13, atol=1e-14)
    np.testing.assert_allclose(result.value, expected, rtol=1e-13, atol=1e-14)
    assert result.confirmation.checked and result.confirmation.agrees
    json.dumps(result.to_dict(), allow_nan=False)
    noisy = fpsim.evaluate(op, *inputs, arithmetic=fpsim.Arithmetic("binary32", "stochastic"), **options)
    np.testing.assert_allclose(noisy.value, expected, atol=1e-5)


def chain(terms):
    total = terms[0]
    for term in terms[1:]:
        total = total + term
    return total


def rounded(function, x):
    with mpmath.workprec(200):
        return type(x)(float(function(mpmath.mpf(float(x)))))


def fused(a, b, total):
    """In binary16, whose products and sums float64 holds exactly."""
    for left, right in zip(a, b, strict=True):
        total = np.float16(float(left) * float(right) + float(total))
    return total


def loop_softmax(x):
    powers = [rounded(mpmath.exp, value - max(x)) for value in x]
    return [power / chain(powers) for power in powers]


def loop_variance(x):
    mean = chain(x) / len(x)
    return chain([(value - mean) * (value - mean) for value in x]) / len(x)


@pytest.mark.parametrize("dtype", [np.float16, np.float32, np.float64])
def test_rows_match_scalar_loops(dtype):
    x, w, b = data(11, 11, 11, dtype=dtype)
    shifted = x - x.max()

    def scale(square):
        return rounded(lambda v: 1 / mpmath.sqrt(v), square + dtype(1e-5))

    loops = {
        ("norm", 1): np.sqrt(chain(x * x)),
        ("var", 1): loop_variance(x),
        ("std", 1): np.sqrt(loop_variance(x)),
        ("cumsum", 1): [chain(x[: i + 1]) for i in range(11)],
        ("softmax", 1): loop_softmax(x),
        ("log_softmax", 1): shifted - rounded(mpmath.log, chain([rounded(mpmath.exp, v) for v in shifted])),
        ("layer_norm", 3): (x - chain(x) / 11) * scale(loop_variance(x)) * w + b,
        ("rms_norm", 2): x * scale(chain(x * x) / 11) * w,
    }
    for (op, count), expected in loops.items():
        assert np.array_equal(fpsim.evaluate(op, *(x, w, b)[:count]).value, expected), op


def test_products_match_scalar_loops():
    x, w, b, image, filters, v = data((2, 6), (3, 6), 3, (2, 3, 3), (3, 2, 2, 2), (3, 2), dtype=np.float16)
    linear = [[fused(row, w[j], b[j]) for j in range(3)] for row in x]
    assert np.array_equal(fpsim.evaluate("linear", x, w, b).value, linear)
    conv = [fused(filters[o].ravel(), image[:, i : i + 2, j : j + 2].ravel(), b[o]) for o, i, j in np.ndindex(3, 2, 2)]
    assert np.array_equal(fpsim.evaluate("conv2d", image, filters, b).value.ravel(), conv)
    weights = [loop_softmax([fused(row, key, 0) * np.float16(6**-0.5) for key in w]) for row in x]
    attention = [[fused(row, column, 0) for column in v.T] for row in weights]
    assert np.array_equal(fpsim.evaluate("attention", x, w, v).value, attention)


def test_half_inputs_are_computed_in_binary32_and_rounded_once():
    (x,) = data(50)
    result = fpsim.evaluate("softmax", x, storage="binary16", result_format="binary16")
    assert np.array_equal(result.value, np.float16(loop_softmax(x.astype(np.float16).astype(np.float32))))
    assert np.abs(result.ulps).max() < 0.51 and np.any(result.storage_error)


@pytest.mark.parametrize("order", ["pairwise", "kahan", "numpy", "random", "torch"])
def test_a_sum_inside_a_function_follows_the_order(order):
    (x,) = data(3000)
    inside = fpsim.evaluate(lambda x: np.sum(x * x), x, order=order, seed=3)
    assert inside.bits == fpsim.reduce(x * x, order=order, seed=3).bits


def test_tensor_cores_take_the_products_and_the_other_sums_are_pairwise():
    q, k, v = data((4, 32), (40, 32), (40, 8))
    cores = {"order": "tensor-core", "storage": "binary16"}
    scores = fpsim.matmul(q, k.T, **cores).value * np.float32(0.25)
    weights = fpsim.evaluate("softmax", scores, order="pairwise").value
    result = fpsim.evaluate("attention", q, k, v, scale=0.25, **cores)
    assert np.array_equal(result.value, fpsim.matmul(weights, v, **cores).value)
    assert result.settings["sum_order"] == "pairwise"


def test_each_prefix_of_a_cumsum_follows_the_order():
    (x,) = data(20)
    prefixes = [fpsim.reduce(x[: i + 1], order="pairwise").value for i in range(20)]
    assert np.array_equal(fpsim.evaluate("cumsum", x, order="pairwise").value, prefixes)
    assert np.array_equal(fpsim.evaluate("cumsum", x, order="numpy").value, np.cumsum(x))


def test_a_long_pairwise_cumsum_along_an_axis_equals_sums_of_its_prefixes():
    (x,) = data((2, 5000))
    options = {"order": "pairwise", "arithmetic": fpsim.Arithmetic("bfloat16", "down")}
    totals = fpsim.evaluate("cumsum", x, axis=1, **options).value
    for length in (1, 2, 7, 64, 65, 1023, 4097, 5000):
        assert np.array_equal(totals[:, length - 1], fpsim.reduce(x[:, :length], axis=1, **options).value)


@pytest.mark.parametrize("axis", [(0, 1), (1, 2), (0, 2), (0, 1, 2), (1,), (2, 0)])
@pytest.mark.parametrize("shape", [(3, 20, 150), (40, 30, 1), (2, 3, 9000)])
def test_several_axes_in_numpys_order_match_numpy(shape, axis):
    (x,) = data(shape)
    order = f"numpy:version={'.'.join(np.__version__.split('.')[:2])}"
    assert np.array_equal(fpsim.reduce(x, axis=axis, order=order).value, x.sum(axis))


def test_an_ensemble_has_each_seeds_bits():
    (x,) = data(5000)
    runs = fpsim.ensemble(fpsim.evaluate, "var", x, order="random", seeds=6)
    assert runs.distinct > 1
    assert runs.values[4] == fpsim.evaluate("var", x, order="random", seed=4).value


def test_the_reference_says_that_it_is_not_exact():
    small, large = fpsim.evaluate("norm", [1.0, 1.0]), fpsim.evaluate("softmax", *data((40, 40)))
    assert abs(small.exact**2 - 2) < Fraction(1, 2**250)
    assert (small.reference_bits, large.reference_bits, fpsim.evaluate("sum", [1.0]).reference_bits) == (256, 53, None)
    assert "not exact" in str(small) and "not exact" in str(large)
    assert large.confirmation.checked == 64 and large.confirmation.agrees


def test_the_reference_keeps_what_float64_loses():
    assert fpsim.evaluate(lambda x: (1 + x) - 1, np.float32(2.0**-80)).exact == Fraction(1, 2**80)
    assert float(fpsim.evaluate("norm", np.array([3e200, 4e200])).exact) == pytest.approx(5e200)
    logits = np.float32([0] + [-60] * 300)
    assert float(fpsim.evaluate("log_softmax", logits).exact[0]) == pytest.approx(-300 * math.exp(-60), abs=0, rel=1e-9)


def test_mpmath_notices_a_poor_reference():
    assert not fpsim.evaluate(lambda x: (1 + x) - 1, np.full(10, 1e-100)).confirmation.agrees
    operation = prepare("softmax", *data((40, 40)))
    assert not operation.sample.confirm(Exact.of(operation.approximate * (1 + 1e-8)), BINARY32).agrees


@pytest.mark.parametrize("function", [np.tanh, lambda x: (1e-20 * x + 1) - 1])
def test_mpmath_computes_its_sample_once(function):
    kinds = []
    result = fpsim.evaluate(lambda x: kinds.append(type(x).__name__) or function(x), *data(300))
    assert result.reference_bits == (53 if function is np.tanh else 256)
    assert result.confirmation.agrees and kinds.count("TracedArray") == 1


@pytest.mark.parametrize("function", [np.exp, np.log, np.log1p, np.sqrt, np.tanh, lambda x: 1 / x, lambda x: x**x])
def test_special_values_are_no_error(function):
    x = np.array([0.0, -0.0, np.inf, -np.inf, np.nan, -1.0, 1e300, -1e300, 2.0])
    result = fpsim.evaluate(function, x)
    with np.errstate(all="ignore"):
        np.testing.assert_allclose(np.array(result.exact, dtype=float), function(x), rtol=1e-14)
    assert result.confirmation.agrees


def written_in_place(x, y):
    out = np.zeros_like(x, shape=(3, 4))
    np.add.at(out, np.array([0, 2, 0, 0]), x)
    out[1] += y[0]
    out[1, 0] = x.max()
    x *= 2
    return out + x[:3]


SURFACE = [
    written_in_place,
    lambda x, y: np.where(x > 0, x, 0.1 * y)[np.array([3, 0, 0]), 1:],
    lambda x, y: np.pad(np.concatenate([x, y.T], axis=1), ((1, 0), (0, 2)), constant_values=3),
    lambda x, y: np.pad(x, 2, mode="reflect").min(axis=(0, 1), keepdims=True) + np.maximum(x, y) - abs(y),
    lambda x, y: np.einsum("ij,kj,k", x, y, x[0]) + np.einsum("ii->i", x) + np.einsum("...j,...j->...", x, y),
    lambda x, y: np.triu(x, 1) + np.tril(y) + np.diag(np.diag(x)) + np.outer(x[0], y[1]) + np.trace(x),
    lambda x, y: np.take_along_axis(np.clip(x, -0.5, 0.5), np.argsort(y, 1), 1) + np.sort(y, 0),
    lambda x, y: np.stack([x, y]) @ y + np.dot(x, np.stack([x, y])).sum(1) + x.dot(y[0]),
    lambda x, y: np.var(x, axis=0, ddof=1) + y.std(1, keepdims=True) + np.mean(np.stack([x, y]), axis=(0, 2)),
    lambda x, y: np.linalg.norm(x) + np.linalg.norm(y, 1) + np.linalg.norm(y, np.inf, axis=0) + np.cumsum(x, 0),
    lambda x, y: np.tensordot(x, y) + np.diff(np.split(x, 2)[1]) ** 3 + 2 ** y[0, 0] + np.tanh(x[1, 1]),
    lambda x, y: x.mT.clip(max=0.5) + np.multiply(x, y, out=x.copy()) + np.dot(x, y, out=np.full_like(y, x[0, 0])),
    lambda x, y: np.inner(x, y) + np.vdot(x, y) + np.append(x[0, 1:], y[0, 0]) + np.append(x[1:], y[:1], axis=0),
    lambda x, y: np.where(np.isclose(x, y, atol=0.7), x, y) * np.allclose(x, x + 1e-12) * np.any(x),
]


@pytest.mark.parametrize("function", SURFACE)
def test_a_function_means_what_it_means_in_numpy(function):
    x, y = data((4, 4), (4, 4), dtype=np.float64)
    expected = function(x.copy(), y.copy())
    result = fpsim.evaluate(function, x, y)
    for values in (result.value, np.array(result.exact, dtype=float), prepare(function, x, y).approximate):
        np.testing.assert_allclose(values, expected, rtol=1e-13, atol=1e-14)
    assert result.confirmation.agrees


@pytest.mark.parametrize("function", SURFACE)
def test_a_simulated_array_gives_the_same_bits(function):
    inputs = data((4, 4), (4, 4))
    simulated = function(*(fpsim.asarray(x, arithmetic="bfloat16") for x in inputs))
    assert np.array_equal(np.asarray(simulated), fpsim.evaluate(function, *inputs, arithmetic="bfloat16").value)


def test_a_function_gets_its_integers_and_keywords_as_they_are():
    result = fpsim.evaluate(lambda x, rows, n, *, by: x[rows][:n] * by, [1.0, 2.0, 3.0], np.array([2, 0, 1]), 2, by=2)
    assert result.value.tolist() == [6, 2]


def stores_into_a_plain_array(x):
    out = np.zeros(2)
    out[0] = x.sum()
    return out


@pytest.mark.parametrize(
    ("op", "shapes", "options", "message"),
    [
        (lambda x: np.asarray(x), [3], {}, "asarray.*leaves the simulated array"),
        (lambda x: x * float(x[0]), [3], {}, r"float\(\).*leaves the simulated array"),
        (lambda x: x * math.exp(x[0]), [3], {}, "math function.*leaves the simulated array"),
        (stores_into_a_plain_array, [3], {}, "plain array leaves the simulated array"),
        (lambda x: np.ones(3), [3], {}, "returned a plain ndarray"),
        (np.arctan, [3], {}, "numpy.arctan is not simulated"),
        (lambda x: x, [3], {"eps": 1}, "unexpected keyword argument 'eps'"),
        (lambda x, y: x + y, [3, 4], {}, "do not broadcast"),
        ("sofmax", [3], {}, "did you mean softmax"),
        ("softmax", [3], {"dim": 0}, "unknown softmax option 'dim'; choose from axis"),
        ("sum", [3], {"ddof": 0}, "unknown sum option 'ddof'"),
        ("softmax", [3], {"axis": 1}, "from -1 to 0"),
        ("sum", [(3, 3)], {"axis": (0, -2)}, "twice"),
        ("linear", [3], {}, "takes the inputs x, weight, optionally bias, and got 1"),
        ("linear", [(2, 3), (3, 2)], {}, r"\(out, in\)"),
        ("layer_norm", [(2, 3), 2], {}, r"weight must have shape \(3,\)"),
        ("layer_norm", [3], {"eps": "small"}, "eps must be a finite number"),
        ("conv2d", [(1, 2, 2), (1, 1, 3, 3)], {}, "kernel covers 3 x 3"),
        ("attention", QKV, {"mask": np.ones((3, 4), int)}, "mask of integers"),
        ("attention", [(3, 5), (4, 4), (4, 2)], {}, "attention takes q of shape"),
        ("cumsum", [3], {"order": "cupy"}, "no model"),
    ],
)
def test_bad_input_gets_one_line(op, shapes, options, message):
    with pytest.raises(fpsim.InputError, match=message) as caught:
        fpsim.evaluate(op, *data(*shapes), **options)
    assert "\n" not in str(caught.value)


def test_the_command(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    q, k, v = data((3, 5), (4, 5), (4, 2))
    for name, array in {"q": q, "k": k, "v": v, "keep": KEEP}.items():
        np.save(name, array)
    assert (
        run(
            [
                "evaluate",
                "attention",
                "q.npy",
                "k.npy",
                "v.npy",
                "--mask",
                "keep.npy",
                "--scale",
                "0.5",
                "--output",
                "out.npy",
            ]
        )
        == 0
    )
    assert np.array_equal(np.load("out.npy"), fpsim.evaluate("attention", q, k, v, mask=KEEP, scale=0.5).value)
    assert "confirmed by mpmath" in capsys.readouterr().out
    assert (
        run(["evaluate", "numpy:var", "q.npy", "--option", "ddof=1", "--order", "shuffle", "--runs", "3", "--json"])
        == 0
    )
    document = json.loads(capsys.readouterr().out)
    assert document["value"] == pytest.approx(q.var(ddof=1)) and document["ensemble"]["runs"] == 3
    assert run(["evaluate", "softmax", "q.npy", "--eps", "1"]) == 2
    assert capsys.readouterr().err.count("\n") == 1
