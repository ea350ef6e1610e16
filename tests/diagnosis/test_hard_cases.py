"""Results on which a plain noise model gives the wrong verdict, or a tolerance of no use."""

import warnings

import ml_dtypes
import numpy as np
import pytest
from click.testing import CliRunner

import fpsim
from fpsim import InputError
from fpsim.cli.diagnose_command import command
from fpsim.diagnosis.diagnosing import examine, judge
from fpsim.diagnosis.known_orders.sums import Candidates
from fpsim.diagnosis.subjects import sums
from tests.memory import peak_of
from tests.oracles import normal

BF16 = ml_dtypes.bfloat16
A, B = normal((8, 768)), normal((768, 8), 1)


def verdict(op, *inputs, **options):
    return judge(op, *inputs, **options)[1].verdict


def wide(x):
    return x.astype(np.float64)


def narrow_loop(a, b, order):
    """A product whose every step real NumPy rounds to the inputs' dtype."""
    total = np.zeros((len(a), b.shape[1]), a.dtype)
    for k in order:
        total = total + a[:, k, None] * b[k]
    return total


BUGS = {
    "1.1 times": lambda a, b: 1.1 * (a @ b),
    "0.95 times": lambda a, b: 0.95 * (a @ b),
    "the last 8 terms": lambda a, b: a[:, :-8] @ b[:-8],
    "the first 16 terms": lambda a, b: a[:, 16:] @ b[16:],
    "each column": lambda a, b: a @ b + np.abs(a @ b).mean() * np.linspace(-0.08, 0.08, 8),
}


@pytest.mark.slow
@pytest.mark.parametrize("dtype", [BF16, np.float16])
@pytest.mark.parametrize("sign", [np.positive, np.abs])
def test_a_narrow_accumulator_excuses_only_its_own_errors(dtype, sign):
    a, b = sign(A).astype(dtype), sign(B).astype(dtype)
    for name, bug in BUGS.items():
        if sign is np.positive or "terms" not in name:
            assert verdict("matmul", a, b, got=bug(wide(a), wide(b)).astype(dtype)) == "not-rounding", name
    for order in (range(768), np.random.RandomState(0).permutation(768)):
        assert verdict("matmul", a, b, got=narrow_loop(a, b, order)) == "rounding"
    too_large = (1.1 * wide(a) @ wide(b)).astype(dtype)
    assert verdict("matmul", a, b, got=too_large, arithmetic=np.dtype(dtype).name) == "not-rounding"


@pytest.mark.slow
def test_a_stall_excuses_only_what_some_order_gives():
    x = np.random.RandomState(0).uniform(size=3000).astype(BF16)
    mean = wide(x).mean()
    assert all(verdict("mean", x, got=BF16(share * mean)) != "rounding" for share in (0.25, 0.5, 0.8, 1.2))
    assert verdict("mean", x, got=BF16(256 / 3000)) == "rounding"
    ones = np.ones(6400, np.float16)
    assert verdict("mean", ones, got=np.float16(0.5), arithmetic="fp16") == "undecided"
    assert verdict("mean", ones, got=np.float16(4096 / 6400), arithmetic="fp16") == "rounding"


@pytest.mark.parametrize(("scale", "dtype"), [(1e-41, np.float32), (1e-315, np.float64), (1e300, np.float64)])
def test_the_ends_of_the_range(scale, dtype):
    x = (wide(normal(256)) * scale).astype(dtype)
    assert verdict("sum", x, got=x.sum()) == "rounding"
    assert verdict("sum", x, got=2 * x.sum()) == "not-rounding"


def test_products_that_underflow():
    a, b = A * np.float32(1e-21), B * np.float32(1e-21)
    assert [verdict("matmul", a, b, got=k * (a @ b)) for k in (1, 2)] == ["rounding", "not-rounding"]


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(4))
def test_a_loop_over_sorted_values(seed):
    x = normal(10_000, seed)
    for values in (np.sort(x), np.sort(x)[::-1]):
        assert verdict("sum", x, got=np.cumsum(values)[-1]) == "rounding"
        assert verdict("sum", values, got=np.cumsum(values)[-1]) == "rounding"


def test_a_lower_precision_that_moves_few_outputs():
    a, b = np.eye(46, dtype=np.float32), np.arange(2116, dtype=np.float32).reshape(46, 46)
    truncated = (b.view(np.uint32) & np.uint32(0xFFFFE000)).view(np.float32)
    found, fit = judge("matmul", a, b, got=truncated)[1]
    assert (found, str(fit.hypothesis.mechanism)) == ("lower-precision", "inputs truncated to tf32")
    truncated[3, 3] += 1
    assert verdict("matmul", a, b, got=truncated) == "not-rounding"


@pytest.mark.slow
@pytest.mark.parametrize("spelling", ["%.4f", "%.4e"])
@pytest.mark.parametrize("form", [np.ndarray.tolist, lambda x: x.astype(float).tolist(), lambda x: x.astype("f4")])
def test_printed_inputs_are_intervals(spelling, form):
    a, b = A[:4, :16], B[:16, :4]
    left, right, product, wrong = (form(np.char.mod(spelling, x)) for x in (a, b, a @ b, a[:, 1:] @ b[1:]))
    findings = fpsim.diagnose("matmul", left, right, got=[product, wrong]).findings
    assert [each.verdict for each in findings] == ["undecided", "not-rounding"]
    assert ".npy" in findings[0].fix


def test_kahan_is_named_for_its_nan():
    (found,) = fpsim.diagnose("sum", [np.inf, 10], got=np.nan).findings
    assert found.verdict == "rounding" and "kahan" in [match.order for match in found.matches]
    assert verdict("sum", [1.0, 10], got=np.nan) == "not-rounding"


def test_a_narrow_run_of_wide_inputs_is_lower_precision_in_its_own_type_too():
    x, w = normal((8, 16)), normal((16, 4), 1) * 0.3

    def narrow(values):
        return values.astype(ml_dtypes.bfloat16).astype(np.float32)

    got = np.tanh(narrow(narrow(x) @ narrow(w))).astype(ml_dtypes.bfloat16)
    assert fpsim.diagnose(lambda x, w: np.tanh(x @ w), x, w, got=got).verdict == "lower-precision"
    got[3, 1] += ml_dtypes.bfloat16(0.25)
    assert fpsim.diagnose(lambda x, w: np.tanh(x @ w), x, w, got=got).verdict == "not-rounding"


def test_exact_zeros_do_not_widen_the_tolerance_of_the_other_outputs():
    a, b = normal((40, 64)).copy(), normal((64, 40), 1)
    a[:20] = 0
    tolerance, exact = fpsim.diagnose("matmul", a, b, got=a @ b).tolerance, a.astype(np.float64) @ b
    assert np.allclose(a @ b, exact, tolerance.rtol, tolerance.atol)
    assert not np.allclose(exact * 1.0001, exact, tolerance.rtol, tolerance.atol)


def test_one_chain_and_then_the_bias_is_a_known_order():
    a, b, bias = normal((8, 32)), normal((32, 8), 1), normal(8, 2)
    (finding,) = fpsim.diagnose("matmul", a, b, bias, got=fpsim.matmul(a, b).value + bias).findings
    assert "sliced:slices=1" in [match.order for match in finding.matches]


@pytest.mark.slow
@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_biases_and_batches(dtype):
    x, weight, bias = normal((3, 5, 64), dtype=dtype), normal((12, 64), 1, dtype), 100 * normal(12, 2, dtype)
    y = x @ weight.T + bias
    assert fpsim.diagnose("linear", x, weight, bias, got=y).verdict == "rounding"
    assert fpsim.diagnose("matmul", x, weight.T, c=bias, got=y).verdict == "rounding"
    assert fpsim.diagnose("dot", x, weight[0], c=bias[0], got=y[..., 0]).verdict == "rounding"
    assert fpsim.diagnose("matmul", x, x.swapaxes(1, 2), got=x @ x.swapaxes(1, 2)).verdict == "rounding"
    assert "each column" in fpsim.diagnose("linear", x, weight, got=y).findings[0].suspects[0]
    assert "bias, was left out" in fpsim.diagnose("linear", x, weight, bias, got=x @ weight.T).findings[0].suspects[0]


@pytest.mark.slow
@pytest.mark.parametrize(
    "options",
    [
        {},
        {"order": "tensor-core", "device": "a100"},
        {"storage": "bf16", "result_format": "bf16"},
        {"arithmetic": "fp16"},
    ],
)
def test_the_tolerance_passes_the_mechanism_found(options):
    got, exact = fpsim.matmul(A, B, **options).value, wide(A) @ wide(B)
    diagnosis = fpsim.diagnose("matmul", A, B, got=got)
    tolerance, error = diagnosis.tolerance, np.abs(got - exact)
    assert np.all(error <= tolerance.elementwise) and tolerance.simulated < 30 * error.max()
    (line,) = (line for line in str(diagnosis).splitlines() if "assert_allclose" in line)
    exec(line.strip(), {"np": np, "got": got, "exact": exact})
    assert not np.allclose(1.1 * got, exact, rtol=tolerance.rtol, atol=tolerance.atol)


def test_one_outlier_does_not_blind_the_tolerance():
    a, b = (A / 100).astype(BF16), B.astype(BF16)
    a[0, 0] = 1776
    exact = wide(a) @ wide(b)
    tolerance = fpsim.diagnose("matmul", a, b, got=exact.astype(BF16)).tolerance
    assert np.allclose(wide(exact.astype(BF16)), exact, rtol=tolerance.rtol, atol=tolerance.atol)
    assert np.isclose(0, exact, rtol=tolerance.rtol, atol=tolerance.atol).mean() < 0.05
    assert np.median(tolerance.elementwise) < 0.002 and tolerance.elementwise.max() >= 4


def test_an_overflow_leads_the_report_and_warns():
    x = A[:, :100].astype(np.float16)
    x[2] *= 100
    with np.errstate(over="ignore"):
        got = np.square(wide(x)).sum(axis=1).astype(np.float16)
    diagnosis = fpsim.diagnose("dot", x, x, got=got)
    tolerance = diagnosis.tolerance
    assert str(diagnosis).startswith("overflow: 1 of 8") and diagnosis.findings[0].at == (2,)
    assert max(tolerance.simulated, tolerance.guaranteed, tolerance.atol) < 0.1
    with pytest.warns(RuntimeWarning, match="overflow"):
        fpsim.testing.assert_rounding_only("dot", x, x, got=got)
    with warnings.catch_warnings(action="error"):
        fpsim.testing.assert_rounding_only("dot", x[:2], x[:2], got=got[:2])


@pytest.mark.slow
def test_the_odds_count_every_output():
    a, b = A[:6, :64].astype(np.float16), B[:64, :6].astype(np.float16)
    got = fpsim.matmul(a, b, order="tensor-core", storage="fp16", device="h100").value
    (found,) = fpsim.diagnose("matmul", a, b, got=got).findings
    assert "h100" in [match.device for match in found.matches] and found.chance < 1e-4
    assert "single out none" in str(fpsim.diagnose("matmul", a, b, got=got.astype(np.float16)))


@pytest.mark.slow
def test_a_large_product_is_judged_whole_in_little_memory():
    a, b = normal((128, 768)), normal((768, 1024), 1)
    got, shares = a @ b, []
    got[77, 901] += 0.002
    (found,), peak = peak_of(lambda: examine("matmul", (a, b), got, {}, shares.append).findings)
    assert (found.verdict, found.at, found.outliers) == ("not-rounding", (77, 901), 1)
    assert peak < 100e6 and len(shares) > 3 and shares == sorted(shares) and shares[-1] == 1


@pytest.mark.slow
def test_more_outputs_in_doubt_than_can_be_run():
    a, b = np.full((64, 2000), 0.1, np.float32), np.ones((2000, 64), np.float32)
    got = np.full((64, 64), np.cumsum(a[0])[-1])
    assert verdict("matmul", a, b, got=got) == "rounding"
    got[5, 6] += 0.1
    found, fit = judge("matmul", a, b, got=got)[1]
    assert found == "not-rounding" and np.argwhere(fit.outliers).tolist() == [[5, 6]]


def test_a_plainly_right_result_runs_no_real_order(monkeypatch):
    monkeypatch.delattr(sums, "measure_noise")
    monkeypatch.delattr(Candidates, "matching")
    assert verdict("matmul", A, B, got=A @ B) == "rounding"


@pytest.mark.parametrize(
    ("options", "message"), [({"order": "warp"}, "takes no order"), ({"axes": 1}, "option"), ({"c": B}, "shape")]
)
def test_bad_options(options, message):
    with pytest.raises(InputError, match=message):
        fpsim.diagnose("matmul", A, B, got=A @ B, **options)


def test_the_command_takes_any_operation_and_its_options(tmp_path):
    x, y = str(tmp_path / "x.npy"), str(tmp_path / "y.npy")
    np.save(x, B[:16])
    np.save(y, np.exp(B[:16]) / np.exp(B[:16]).sum(axis=0))
    for axis, found in (("0", "rounding"), ("1", "not-rounding")):
        output = CliRunner().invoke(command, ["softmax", x, "--axis", axis, "--got", y]).output
        assert output.startswith(f"verdict: {found}\nsoftmax with 128 outputs")


@pytest.mark.slow
def test_an_order_that_needs_the_whole_batch_is_matched():
    x = normal((16, 200))
    (found,) = fpsim.diagnose("sum", x, axis=-1, got=fpsim.reduce(x, axis=-1, order="torch").value).findings
    assert any(match.order.startswith("torch") for match in found.matches)


def test_the_command_names_the_shape_of_a_result_that_does_not_fit(tmp_path):
    paths = [str(tmp_path / name) for name in ("x.npy", "good.npy", "short.npy")]
    for path, values in zip(paths, (A, A.sum(1), A.sum(1)[1:]), strict=True):
        np.save(path, values)
    result = CliRunner().invoke(command, ["sum", paths[0], "--axis", "1", "--got", paths[1], "--got", paths[2]])
    assert "has shape (7,)" in str(result.exception) + result.output


@pytest.mark.slow
@pytest.mark.parametrize("threads", [2, 3, 6, 12, 16])
def test_runs_of_equal_terms_may_be_shared_among_threads(threads):
    terms = np.repeat(normal((24, 64), threads) / 1000, 100, axis=0)
    got = sum(np.cumsum(share, axis=0)[-1] for share in np.split(terms, threads))
    assert [verdict("sum", terms, axis=0, got=x) for x in (got, got * np.float32(1.001))] == [
        "rounding",
        "not-rounding",
    ]
