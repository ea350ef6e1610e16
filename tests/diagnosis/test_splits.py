import numpy as np
import pytest

import fpsim
from fpsim.diagnosis.bugs.common_factor import common_factor
from fpsim.diagnosis.diagnosing import judge
from tests.diagnosis.hidden_splits import hidden, names_it
from tests.oracles import normal

HALVES = {"storage": "bfloat16", "result_format": "bfloat16"}
A, B = (fpsim.quantize(x, arithmetic="bfloat16") for x in (normal((16, 640)), normal((640, 16), 1)))


def product(order, a=A, b=B, c=None):
    return np.array(fpsim.matmul(a, b, c, order=f"tensor-core:{order}", **HALVES).value)


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(16))
def test_a_hidden_split_is_named_unless_it_left_no_trace(seed):
    inputs, formats, result = hidden(seed, longest=1200)
    (finding,) = fpsim.diagnose("matmul", *inputs, got=result.value, **formats).findings
    assert finding.verdict == "rounding"
    assert names_it(finding, inputs, result) or "exact" in {match.order for match in finding.matches}


@pytest.mark.parametrize("merge", ["partials", "running"])
def test_a_narrow_merge_is_the_mechanism_and_sets_the_tolerance(merge):
    bias = fpsim.quantize(normal(16, 2), arithmetic="bfloat16")
    got = product(f"splits=5,merge={merge}", c=bias)
    diagnosis = fpsim.diagnose("linear", A, B.T, bias, got=got, **HALVES)
    (finding,) = diagnosis.findings
    assert {match.order for match in finding.matches} == {f"tensor-core:splits=5,merge={merge}"}
    assert finding.mechanism == "a split product's partial sums, rounded to bfloat16"
    assert "reduced_precision_reduction" in finding.fix and finding.chance < 1e-4
    assert np.all(np.abs(got - (A.astype(float) @ B + bias)) <= diagnosis.tolerance.elementwise)


def test_a_bfloat16_result_in_a_float32_array_needs_no_result_format():
    (finding,) = fpsim.diagnose("matmul", A, B, got=product("splits=4,merge=running"), storage="bfloat16").findings
    assert {match.order for match in finding.matches} == {"tensor-core:splits=4,merge=running"}
    (finding,) = fpsim.diagnose("matmul", A, B, got=product("splits=1"), storage="bfloat16").findings
    assert "split" not in finding.mechanism


def test_several_splits_that_reproduce_a_result_are_all_reported():
    # Products that are all in the first 64 and the last 64 come out alike wherever K is cut between them.
    a = A.copy()
    a[:, 64:-64] = 0
    diagnosis = fpsim.diagnose("matmul", a, B, got=product("splits=2,merge=partials", a), **HALVES)
    orders = {match.order for match in diagnosis.findings[0].matches}
    assert {f"tensor-core:splits={splits},merge=partials" for splits in (2, 3, 4, 5, 10)} <= orders
    assert "cannot be told apart" in " ".join(str(diagnosis).split())


@pytest.mark.parametrize("bug", ["last term", "one output", "scale"])
def test_a_split_s_noise_hides_no_bug(bug):
    order = "splits=5,merge=running"
    got = product(order, A[:, :-1], B[:-1]) if bug == "last term" else product(order)
    if bug == "one output":
        got[3, 4] += 4
    if bug == "scale":
        got *= 1.02
    got = fpsim.quantize(got, arithmetic="bfloat16")
    (finding,) = fpsim.diagnose("matmul", A, B, got=got, arithmetic="binary32", **HALVES).findings
    assert finding.verdict == "not-rounding"
    assert "split" not in finding.mechanism and not finding.matches


@pytest.mark.parametrize(("factor", "words"), [(1.02, "too large by 2"), (0.98, "too small by 2")])
def test_a_factor_within_a_narrow_accumulator_s_noise_shows_in_many_outputs(factor, words):
    got = fpsim.quantize(product("splits=5,merge=running") * factor, arithmetic="bfloat16")
    (finding,) = fpsim.diagnose("matmul", A, B, got=got, **HALVES).findings
    assert finding.verdict == "not-rounding" and words in finding.suspects[0]


@pytest.mark.parametrize("order", ["sequential", "reverse"])
def test_a_narrow_accumulator_that_shrinks_its_large_sums_is_no_wrong_factor(order):
    random = np.random.RandomState(0)
    a = random.lognormal(0, 2, (16, 1500))
    b = random.standard_normal((1500, 16)) + np.linspace(-1, 1, 16) * (np.arange(16) % 2)
    a, b = (x.astype(np.float16) for x in (a, b))
    got = fpsim.matmul(a, b, order=order, arithmetic="binary16").value
    assert common_factor(judge("matmul", a, b, got=got, arithmetic="binary16")[1].fit) is None


def two_products(x, weight):
    return np.tanh(x @ weight / 16) @ weight.T


@pytest.mark.parametrize("order", ["splits=2,merge=running", "splits=9,merge=running", "splits=5,merge=partials"])
@pytest.mark.parametrize(
    ("op", "shapes", "verdict"),
    [("conv2d", [(1, 64, 6, 6), (8, 64, 3, 3)], "undecided"), (two_products, [(4, 576), (576, 16)], "rounding")],
)
def test_a_split_inside_a_program_is_no_bug(op, shapes, verdict, order):
    inputs = [fpsim.quantize(normal(shape, seed), arithmetic="bfloat16") for seed, shape in enumerate(shapes)]
    got = np.array(fpsim.evaluate(op, *inputs, order=f"tensor-core:{order}", **HALVES).value)
    one_wrong = got.copy()
    one_wrong.flat[5] += 2 * got.std()
    results = [fpsim.quantize(x, arithmetic="bfloat16") for x in (got, one_wrong, got * 1.05)]
    correct, *bugs = fpsim.diagnose(op, *inputs, got=results, **HALVES).findings
    # Values between two products may be rounded to 16 bits anyway, and that covers as much as a split does.
    assert (correct.verdict, "if a product was split" in correct.mechanism) == (verdict, verdict == "undecided")
    assert [bug.verdict for bug in bugs] == ["not-rounding"] * 2


def test_a_split_that_moves_only_the_outputs_that_cancel_is_found():
    # All but three outputs have a second slice of zeros, and so are rounded only once.
    x, weight = A[:, :128].copy(), B[:128].copy()
    x[1:, 64:] = 0
    weight[64:, 3:] = 0
    x[0, 64:126], weight[64:126, :3] = -x[0, :62], weight[:62, :3]
    x[0, 62:64] = x[0, 126:] = 0
    got = fpsim.evaluate(np.matmul, x, weight, order="tensor-core:splits=2,merge=running", **HALVES).value
    assert fpsim.diagnose(np.matmul, x, weight, got=got, **HALVES).verdict == "rounding"


def test_one_value_is_too_little_to_name_a_split():
    got = product("splits=5,merge=running")[0, 0]
    (finding,) = fpsim.diagnose("dot", A[0], B[:, 0], got=got, **HALVES).findings
    assert not any("splits=5,merge" in match.order for match in finding.matches)
