import ml_dtypes
import numpy as np
import pytest

import fpsim
from fpsim import InputError
from tests.diagnosis.sum_corpus import verdicts
from tests.oracles import normal

X = np.random.default_rng(0).normal(size=10000).astype("float32")
A, B = normal((16, 400)), normal((400, 16), 1)


def finding(*args, **options):
    return fpsim.diagnose(*args, **options).findings[0]


@pytest.mark.slow
def test_the_corpus():
    counts = verdicts(inputs=60)
    correct, bugs = counts["correct"], counts["planted bug"]
    assert correct.total() + bugs.total() >= 500
    assert not correct["not-rounding"] and correct["rounding"] >= 0.95 * correct.total()
    assert not bugs["rounding"] and not bugs["undecided"]
    assert set(counts["secretly tf32"]) == set(counts["secretly bfloat16"]) == {"lower-precision"}
    assert set(counts["correct bfloat16"]) == {"rounding"}


def test_matches_chance_and_tolerances():
    diagnosis = fpsim.diagnose("sum", X, got=[np.cumsum(X)[-1], np.sum(X)])
    first, second = ([match.order for match in each.matches] for each in diagnosis.findings)
    assert "sequential" in first and "numpy:version=2.3" in second and diagnosis.findings[0].chance > 0.01
    tolerance = diagnosis.tolerance
    assert 7.2e-4 < tolerance.simulated < 2e-3 < tolerance.probabilistic < tolerance.guaranteed
    assert tolerance.guaranteed == pytest.approx(4.77, abs=0.01)
    assert (
        fpsim.diagnose("sum", X, got=np.sum(X) + np.float32(diagnosis.findings[0].hidden_bug * 1.1)).verdict
        != "rounding"
    )


@pytest.mark.slow
def test_a_typed_value_is_an_interval():
    assert [fpsim.diagnose("sum", X, got=got).verdict for got in ("63.1", 63.12, "63.100", "63.2")] == [
        *["rounding"] * 2,
        *["not-rounding"] * 2,
    ]
    assert finding("sum", X, got="63.1").hidden_bug > 0.05


@pytest.mark.slow
@pytest.mark.parametrize(
    ("op", "values", "got", "term"),
    [
        ("sum", np.ones(4096, np.float16), 2048, 2048),
        ("sum", np.ones(4096, np.float16), np.float16(2048), 2048),
        ("mean", np.ones(1000, ml_dtypes.bfloat16), "0.2559", 256),
        ("sum", np.float32([2**24, *[1] * 5000]), "16777216", 1),
        ("sum", np.float32([2**24, 1, 1, 1, 1, 4 - 2**24]), np.float32(4), 1),
    ],
)
def test_stagnation_is_rounding_and_is_located(op, values, got, term):
    found = finding(op, values, got=got)
    assert (found.verdict, found.stall.term) == ("rounding", term) and "stagnation" in found.mechanism


@pytest.mark.slow
@pytest.mark.parametrize("dtype", [ml_dtypes.bfloat16, np.float32])
def test_stagnation_does_not_excuse_the_impossible(dtype):
    x = np.random.RandomState(0).uniform(size=3000).astype(dtype)
    verdicts = [finding("sum", x, got=dtype(got)).verdict for got in (-64, 0, 1, 2976, 256)]
    assert verdicts == ["not-rounding"] * 4 + ["lower-precision" if dtype == np.float32 else "rounding"]


@pytest.mark.slow
def test_one_sided_errors_are_rounding():
    x = np.full(200_000, 0.1, np.float32)
    results = [np.cumsum(x)[-1], np.sum(x), x.reshape(-1, 10).sum(axis=0).sum(), x.reshape(-1, 2).sum(axis=0).sum()]
    assert fpsim.diagnose("sum", x, got=results).verdict == "rounding"


@pytest.mark.slow
@pytest.mark.parametrize(
    ("options", "mechanism"),
    [
        ({"order": "tensor-core", "device": "a100"}, "tf32"),
        ({"order": "tensor-core:tf32=truncate"}, "truncated to tf32"),
        ({"order": "tensor-core", "storage": "bf16"}, "bfloat16"),
        ({"storage": "bf16", "result_format": "bf16"}, "inputs and result rounded to bfloat16"),
        ({"result_format": "fp16"}, "result rounded to binary16"),
        ({"arithmetic": "fp16"}, "binary16 accumulator"),
    ],
)
def test_lower_precision_is_named(options, mechanism):
    found = finding("matmul", A, B, got=fpsim.matmul(A, B, **options).value)
    assert found.verdict == "lower-precision" and mechanism in found.mechanism


@pytest.mark.slow
def test_a_dropped_term_does_not_hide_behind_a_narrow_accumulator():
    a, b = A.astype(ml_dtypes.bfloat16), B.astype(ml_dtypes.bfloat16)
    dropped = fpsim.matmul(a[:, 1:], b[1:], storage="bf16").value.astype(ml_dtypes.bfloat16)
    narrow = fpsim.matmul(a, b, order="shuffle").value.astype(ml_dtypes.bfloat16)
    assert [f.verdict for f in fpsim.diagnose("matmul", a, b, got=[dropped, narrow]).findings] == [
        "not-rounding",
        "rounding",
    ]


def test_lower_precision_sums():
    assert "bfloat16" in finding("sum", X, got=X.astype(ml_dtypes.bfloat16).astype(np.float32).sum()).mechanism
    assert "binary32" in finding("sum", X.astype(np.float64) / 3, got=float((X / 3).sum())).mechanism
    assert "stagnation of a binary16" in finding("sum", np.ones(4096, np.float32), got=np.float32(2048)).mechanism


@pytest.mark.slow
def test_narrow_matmuls_are_rounding_until_one_element_is_wrong():
    a, b = np.abs(normal((16, 2000), dtype=np.float16)), np.abs(normal((2000, 16), 1, np.float16))
    on_cores = finding("matmul", a, b, got=fpsim.matmul(a, b, order="tensor-core", storage="fp16", device="v100").value)
    assert on_cores.verdict == "rounding" and [match.device for match in on_cores.matches] == ["v100"]
    assert (
        fpsim.diagnose("matmul", a, b, got=[a @ b, fpsim.matmul(a, b).value.astype(np.float16)]).verdict == "rounding"
    )
    wrong = a @ b
    wrong[2, 3] += 20
    found = finding("matmul", a, b, got=wrong)
    assert (found.verdict, found.at, found.outliers) == ("not-rounding", (2, 3), 1)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("op", "inputs", "got", "suspect"),
    [
        ("sum", (X,), X[1:].sum(), "left out"),
        ("sum", (X,), X[:-16].sum(), "the last 16 terms were left out"),
        ("mean", (X + 5,), (X + 5).sum() / 9999, "n - 1"),
        ("sum", (X,), np.nan, "uninitialised"),
        ("matmul", (A, B), A @ B + np.outer(A[:, 7], B[7]), "term 7 was counted twice"),
        ("matmul", (A, B), (A @ B).T, "transposed"),
        ("matmul", (A, B), (A @ B) * np.float32(np.arange(16) < 15), "column 15"),
    ],
)
def test_simple_bugs_are_suggested(op, inputs, got, suspect):
    found = finding(op, *inputs, got=got)
    assert found.verdict == "not-rounding" and suspect in " ".join(found.suspects)


def test_special_values():
    assert finding("sum", [1, np.nan], got=np.nan).verdict == finding("sum", [], got=0).verdict == "rounding"
    assert finding("sum", np.float32([3e38, 3e38, -3e38]), got=np.inf).mechanism == "overflow"
    assert finding("sum", [1, np.inf], got=1).verdict == finding("sum", [1, 2, 3], got=5.0).verdict == "not-rounding"
    assert fpsim.diagnose("sum", A, axis=0, got=A.sum(axis=0)).verdict == "rounding"


def test_the_mean_of_nothing_is_nan():
    assert [finding("mean", [], got=got).verdict for got in (np.nan, 0, 1)] == ["rounding", *["not-rounding"] * 2]


@pytest.mark.slow
def test_what_the_form_of_the_inputs_implies():
    prices = [f"{x:.2f}" for x in np.abs(X) * 50]
    total = sum(map(float, prices))
    assert [fpsim.diagnose("sum", prices, got=got).verdict for got in (total, total + 0.0500001)] == [
        "rounding",
        "not-rounding",
    ]
    printed = finding("sum", [f"{x:.4f}" for x in X[:50]], got=X[:50].sum())
    assert printed.verdict == "undecided" and "fewer digits" in printed.fix
    assert "binary16" in finding("matmul", A, B, got=A.astype(np.float16) @ B.astype(np.float16)).mechanism
    assert "wider format" in finding("sum", np.full(1000, 100, np.float16), got=np.float16("inf")).fix
    with pytest.raises(InputError, match="--axis 1"):
        fpsim.diagnose("sum", A, got=A.sum(axis=1))


@pytest.mark.slow
def test_the_pytest_form():
    fpsim.testing.assert_rounding_only("matmul", A, B, got=A @ B)
    with pytest.raises(AssertionError, match=r"verdict: not-rounding(.|\n)*the last term was left out"):
        fpsim.testing.assert_rounding_only("matmul", A, B, got=A[:, :-1] @ B[:-1])


@pytest.mark.parametrize(("args", "got"), [(("max", X), 1), (("dot", X), 1), (("matmul", A, B), A), (("sum", X), [])])
def test_refusals(args, got):
    with pytest.raises(InputError):
        fpsim.diagnose(*args, got=got)
