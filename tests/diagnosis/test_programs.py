"""Diagnosis of programs: the operations with several steps, and a user's own functions."""

import ml_dtypes
import numpy as np
import pytest

import fpsim
from benchmarks.corpus.functions import gelu
from benchmarks.corpus.judging import BUG, CASES, CORRECT, build
from fpsim import Arithmetic
from fpsim.diagnosis.noise.program_estimate import Conditions
from tests.oracles import normal

X, WEIGHT, BIAS = normal((8, 96)), normal((96,), 1), normal((96,), 2)
W = normal((24, 96), 3)
BFLOAT16 = ml_dtypes.bfloat16


def finding(*args, **options):
    return fpsim.diagnose(*args, **options).findings[0]


def layer_norm(x, weight, bias, eps=1e-5, ddof=0):
    return (x - x.mean(-1, keepdims=True)) / np.sqrt(x.var(-1, keepdims=True, ddof=ddof) + eps) * weight + bias


@pytest.mark.slow
@pytest.mark.parametrize("op", [op for op in CASES if op not in ("sum", "mean", "dot", "matmul", "linear")])
def test_the_corpus(op):
    """Correct results always pass. A planted bug may hide in noise that the few correct results did not show."""
    passed_bugs = []
    for fmt, data in (("binary32", "sorted"), ("bfloat16", "normal"), ("binary16", "constant")):
        case, results = build(op, fmt, data, repeat=0, seed=0)
        got = [value for *_, value in results]
        diagnosis = fpsim.diagnose(case.op, *case.inputs, got=got, storage=fmt, result_format=fmt, **case.options)
        for (truth, name, _), found in zip(results, diagnosis.findings, strict=True):
            assert truth != CORRECT or found.verdict == "rounding", (fmt, name)
            if truth == BUG:
                passed_bugs.append(found.verdict == "rounding")
    assert len(passed_bugs) >= 5 and sum(passed_bugs) <= 2


def test_the_deviation_is_that_of_real_chains():
    terms = normal((400, 1000)) + np.float32(0.5)
    noisy = Conditions(Arithmetic("binary32")).array(terms).sum(-1)
    scores = (np.cumsum(terms, -1)[:, -1] - noisy.values) / noisy.deviation
    assert 0.4 < scores.std() < 1


@pytest.mark.parametrize("as_product", [False, True])
def test_constant_terms_bias_and_random_ones_do_not(as_product):
    def total(terms):
        x = Conditions(Arithmetic("binary32")).array(terms)
        return x @ np.ones(len(terms)) if as_product else x.sum()

    terms = np.full(50_000, 0.1, np.float32)
    error = abs(np.cumsum(terms)[-1] - total(terms).values)
    assert 10 * total(terms).deviation < error < total(terms).bias
    assert total(normal((50_000,))).bias < 1e-30


@pytest.mark.parametrize(
    ("got", "suspect"),
    [
        (layer_norm(X, WEIGHT, BIAS, eps=1e-3), "it was computed with eps=0.001"),
        (layer_norm(X, WEIGHT, BIAS, ddof=1), "the variance was divided by n - 1"),
        (layer_norm(X, WEIGHT, 0), "the bias was left out"),
    ],
)
def test_mistakes_are_named(got, suspect):
    found = finding("layer_norm", X, WEIGHT, BIAS, got=got)
    assert found.verdict == "not-rounding" and suspect in found.suspects


def test_the_fast_gelu_is_not_the_exact_one():
    got = X * (1 + np.tanh(np.float32(np.sqrt(2 / np.pi)) * (X + np.float32(0.044715) * X**3))) / 2
    found = finding(gelu, X, got=got)
    assert found.verdict == "not-rounding" and "approximated by tanh" in found.suspects[0]


@pytest.mark.parametrize("fmt", ["tf32", "bfloat16"])
def test_narrow_factors_are_named_and_do_not_hide_a_wrong_element(fmt):
    got = fpsim.quantize(X, arithmetic=fmt) @ fpsim.quantize(W, arithmetic=fmt).T + BIAS[:24]
    diagnosis = fpsim.diagnose("linear", X, W, BIAS[:24], got=got)
    assert diagnosis.verdict == "lower-precision" and fmt in diagnosis.findings[0].mechanism
    assert np.all(np.abs(got - (X.astype(float) @ W.T + BIAS[:24])) <= diagnosis.tolerance.elementwise)
    got[3, 5] += 0.05
    found = finding("linear", X, W, BIAS[:24], got=got)
    assert (found.verdict, found.at) == ("not-rounding", (3, 5))


def test_rounding_every_step_is_rounding_unless_the_caller_names_a_wider_format():
    def program(x, w):
        return (x * w + x) * x - w

    x, w = X.astype(BFLOAT16), WEIGHT.astype(BFLOAT16)
    found = finding(program, x, w, got=program(x, w))
    assert (found.verdict, found.mechanism) == ("rounding", "intermediate values rounded to bfloat16")
    found = finding(program, x, w, got=program(x, w), arithmetic="binary32")
    assert (found.verdict, found.mechanism) == ("lower-precision", "every step rounded to bfloat16")


def test_a_narrow_running_sum_is_rounding_for_a_scan():
    x = np.abs(normal((2000,))).astype(BFLOAT16)
    stalled = np.cumsum(x)
    assert stalled[-1] < 0.7 * x.astype(float).sum()
    assert finding("cumsum", x, got=stalled).verdict == "rounding"
    assert finding("cumsum", x, got=stalled * BFLOAT16(1.25)).verdict == "not-rounding"


@pytest.mark.parametrize(
    "choice",
    [lambda s: np.where(s > 1, s, 5 * s), lambda s: np.floor(s) + s, lambda s: (s > 1) * s],
    ids=["where", "floor", "mask"],
)
def test_a_choice_near_a_tie_may_go_either_way(choice):
    def program(x):
        return choice(x.sum(-1))

    x = np.array([[1, 2.0**-30, 0], [1, -(2.0**-30), 0], [1.5, 0, 0]], np.float32)
    got = program(x)
    assert np.abs(got - program(x.astype(float))).max() > 0.5
    assert finding(program, x, got=got * np.float32(1 + 2**-23)).verdict == "rounding"
    got[2] += 1
    assert finding(program, x, got=got).verdict == "not-rounding"


def test_argmax_near_a_tie_may_take_either():
    def program(x, table):
        return table[np.argmax(x.sum(-1))]

    x, table = np.array([[1, 0], [1, 2.0**-30], [0, 0]], np.float32), np.array([10, 20, 50], np.float32)
    verdicts = [finding(program, x, table, got=value).verdict for value in table]
    assert verdicts == ["rounding", "rounding", "not-rounding"]


def test_overflow_and_underflow_on_the_way():
    large = np.full(4, 1e20, np.float32)
    found = finding("norm", large, got=np.float32(np.inf))
    assert (found.verdict, found.mechanism) == ("rounding", "overflow")
    assert finding("norm", large, got=np.float32(2e20)).verdict == "rounding"
    assert finding("norm", X, got=np.float32(np.inf)).verdict == "not-rounding"
    assert finding("norm", np.full(4, 1e-30, np.float32), got=np.float32(0)).verdict == "rounding"


def test_nan_must_be_where_the_inputs_put_it():
    x = X.copy()
    x[2, 3] = np.nan
    got = layer_norm(x, WEIGHT, BIAS)
    assert finding("layer_norm", x, WEIGHT, BIAS, got=got).verdict == "rounding"
    assert finding("layer_norm", x, WEIGHT, BIAS, got=np.nan_to_num(got)).verdict == "not-rounding"
    assert finding("layer_norm", X, WEIGHT, BIAS, got=got).verdict == "not-rounding"


@pytest.mark.parametrize("scale", [1e-200, 1, 1e200])
def test_binary64_at_any_scale(scale):
    x, w = X.astype(float) * np.pi * scale, W.astype(float) / 3
    got = np.cumsum(x[:, None] * w, -1)[..., -1]
    assert finding(lambda x, w: x @ w.T, x, w, got=got).verdict == "rounding"
    assert finding(lambda x, w: x @ w.T, x, w, got=got * (1 + 1e-11)).verdict == "not-rounding"


def test_tf32_is_found_where_another_way_to_break_ties_fits_most_outputs():
    x, weight, bias = normal((1, 4, 8, 8)), normal((6, 4, 1, 1), 1), 20 * normal(6, 2)
    x[0, 0, 0, :3] = 1 + 2.0**-11
    factors = (fpsim.quantize(each, arithmetic="tf32") for each in (x, weight))
    got = fpsim.evaluate("conv2d", *factors, bias).value
    assert fpsim.diagnose("conv2d", x, weight, bias, got=got).verdict == "lower-precision"
