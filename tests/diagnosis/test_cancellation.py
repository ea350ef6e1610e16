"""Data far from zero, and orders that cancel late: what is a bug there, and what is not."""

import numpy as np
import pytest

import fpsim
from tests.oracles import normal


def finding(*args, **options):
    return fpsim.diagnose(*args, **options).findings[0]


def loop(terms):
    return np.cumsum(terms, axis=-1)[..., -1]


@pytest.mark.parametrize("offset", [-1e7, 1e5])
def test_an_offset_excuses_nothing_in_log_softmax(offset):
    x = np.float32([[0, 0, 1], [1, 0, 0]]) + np.float32(offset)
    top = x.max(-1, keepdims=True)
    log_sum = np.log(np.exp(x - top).sum(-1, keepdims=True))
    findings = fpsim.diagnose(
        "log_softmax", x, got=[(x - top) - log_sum, x - (top + log_sum), np.ones_like(x)]
    ).findings
    assert [each.verdict for each in findings] == ["rounding", "not-rounding", "not-rounding"]
    assert (x - (top + log_sum))[0].tolist() == [-2, -2, -1] or offset > 0


def test_an_exact_difference_has_no_noise_unless_it_is_multiplied_out():
    x, scale = normal(50) + np.float32(1e6), normal(50, 1)
    assert finding(lambda x: x - x[0], x, got=x - x[0] + np.float32(0.01) * scale).verdict == "not-rounding"
    assert finding(lambda x, s: (x - x[0]) * s, x, scale, got=x * scale - x[0] * scale).verdict == "rounding"


@pytest.mark.slow
def test_pytorch_normalises_offset_data():
    torch = pytest.importorskip("torch")
    x, gain = normal((8, 6, 100)), normal(6, 1)
    x[:, 2] += 1e4
    mean, variance = x.mean((0, 2)), x.var((0, 2))

    def batch_norm(x, mean, variance, gain):
        return (x - mean[:, None]) / np.sqrt(variance[:, None] + 1e-5) * gain[:, None]

    got = torch.nn.functional.batch_norm(*map(torch.tensor, (x, mean, variance, gain)))
    assert finding(batch_norm, x, mean, variance, gain, got=got).verdict == "rounding"
    assert finding("layer_norm", x, got=torch.layer_norm(torch.tensor(x), (100,))).verdict == "rounding"
    assert finding("var", x, axis=-1, got=torch.tensor(x).var(-1, correction=0)).verdict == "rounding"


@pytest.mark.slow
def test_a_loop_gives_equal_values_a_spread():
    x = np.full(150_000, 271.46, np.float32)
    found = finding("std", x, ddof=1, got=np.float32(0.22943307))
    assert found.verdict == "rounding" and "sequential" in [match.order for match in found.matches]
    found = finding("std", x, ddof=1, got=np.float32(30))
    assert found.verdict == "not-rounding" and not any("n - 1" in suspect for suspect in found.suspects)


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(4))
def test_positive_and_negative_terms_in_a_loop_each(seed):
    x, y = normal(10_000, seed), normal(10_000, seed + 10)
    for op, inputs, terms in (("sum", (x,), x), ("dot", (x, y), x * y), (lambda x: 2 * x.sum(), (x,), 2 * x)):
        positive, negative = terms[terms > 0], terms[terms < 0]
        got = [loop(positive) + loop(negative), loop(np.concatenate([negative, positive]))]
        assert fpsim.diagnose(op, *inputs, got=got).verdict == "rounding"
    backwards = loop(x[x > 0][::-1]) + loop(x[x < 0][::-1])
    assert finding("sum", x, got=backwards).verdict in ("rounding", "undecided")
    assert finding("sum", x, got=x.sum() + np.float32(0.1)).verdict == "not-rounding"


def one_pass(x, ddof=0):
    count = np.float32(x.shape[-1])
    return (loop(x * x) - loop(x) * loop(x) / count) / (count - ddof)


def is_one_pass(found):
    return found.verdict == "not-rounding" and len(found.suspects) >= 1 and '"one-pass" variance' in found.suspects[0]


def test_a_variance_in_one_pass_is_named():
    assert is_one_pass(finding("var", np.float32([2281.5, 2281.25]), ddof=1, got=np.float32(0)))
    x = np.float32(1449.5) + np.random.default_rng(0).uniform(-0.5, 0.5, (20, 64)).astype(np.float32)
    assert is_one_pass(finding("var", x, axis=-1, got=one_pass(x)))
    with np.errstate(invalid="ignore"):
        normalised = (x - x.mean(-1, keepdims=True)) / np.sqrt(one_pass(x) + np.float32(1e-5))[:, None]
    assert np.isnan(normalised).any()
    assert is_one_pass(finding("layer_norm", x, got=normalised))
    assert is_one_pass(finding("layer_norm", x, got=np.full_like(x, np.nan)))


def test_other_bugs_are_not_blamed_on_one_pass():
    x = normal((20, 64))
    assert "uninitialised" in finding("layer_norm", x, got=np.full_like(x, np.nan)).suspects[0]
    assert not is_one_pass(finding("var", x + 10, axis=-1, got=x.var(-1) + np.float32(0.1) * x[:, 0]))
    narrowed = (x + 10).astype(np.float16).astype(np.float32)
    assert finding("var", x + 10, axis=-1, got=narrowed.var(-1)).verdict == "lower-precision"


@pytest.mark.slow
@pytest.mark.parametrize(("op", "options"), [("mean", {}), ("std", {"ddof": 0}), ("norm", {})])
def test_a_suspect_must_give_the_size_of_the_error(op, options):
    """With so many terms, one more or less changes nothing, yet it lands within rounding of a result barely too far."""
    x = normal(2_000_000) + np.float32(3)
    limit = finding(
        op, x, got=getattr(np.linalg if op == "norm" else np, op)(x.astype(float)).astype(np.float32), **options
    )
    found = finding(op, x, got=np.float32(limit.exact + 1.05 * limit.hidden_bug), **options)
    assert (found.verdict, found.suspects) == ("not-rounding", ())


@pytest.mark.parametrize("op", ["softmax", "layer_norm"])
def test_binary64_data_in_binary32_is_lower_precision(op):
    x = normal((8, 100), dtype=np.float64) / 3 + 30
    got = fpsim.evaluate(op, x.astype(np.float32), order="reverse").value.astype(np.float64)
    assert [finding(op, x, got=each).verdict for each in (got, got * 1.001)] == ["lower-precision", "not-rounding"]


@pytest.mark.slow
def test_adding_zero_makes_no_noise():
    def welford(x):
        mean = squares = 0 * x[0]
        for count, row in enumerate(x, 1):
            step = row - mean
            mean = mean + step / count
            squares = squares + step * (row - mean)
        return squares / len(x)

    x = normal((100, 8)) + np.float32(1e4)
    findings = fpsim.diagnose(welford, x, got=[x.var(0), x.var(0) * np.float32(1.05)]).findings
    assert [each.verdict for each in findings] == ["rounding", "not-rounding"]


@pytest.mark.parametrize(("dtype", "offset"), [(np.float16, 1000), (np.float32, 1e7)])
def test_scores_that_rounding_swamps_do_not_clear_zeros(dtype, offset):
    x = (normal((500, 6), dtype=np.float64) + offset).astype(dtype)
    assert finding(lambda x: (x - x.mean(0)) / x.std(0), x, got=0 * x).verdict != "rounding"


def test_slight_noise_everywhere_has_no_suspect():
    x = normal((500, 6)) + np.float32(1000)
    scores = (x - x.mean(0, dtype=np.float64)) / x.std(0, dtype=np.float64)
    got = (scores * (1 + normal(x.shape, 1) / 300)).astype(np.float32)
    found = finding(lambda x: (x - x.mean(0)) / x.std(0), x, got=got)
    assert (found.verdict, found.suspects) == ("not-rounding", ())
