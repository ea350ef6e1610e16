"""Two captures of one model: each cause of a difference is found, in the right module."""

import contextlib
import json

import numpy as np
import pytest

import fpsim
from fpsim.cli.main import run
from fpsim.errors import InputError

torch = pytest.importorskip("torch")
from torch import nn  # noqa: E402
from torch.nn.attention import SDPBackend, sdpa_kernel  # noqa: E402

from fpsim.torch.captures.reading import Capture  # noqa: E402
from fpsim.torch.comparison.comparing import compare  # noqa: E402
from fpsim.torch.comparison.gaps import array_gap  # noqa: E402


class Apply(nn.Module):
    def __init__(self, function=lambda x: x):
        super().__init__()
        self.function = function

    def forward(self, x):
        return self.function(x)


class Net(nn.Module):
    def __init__(self, eps=1e-5, dropout=0.0, extra=lambda x: x, causal=False):
        super().__init__()
        self.lstm = nn.LSTM(3, 8, batch_first=True)
        self.norm = nn.LayerNorm(8, eps=eps)
        self.attention = Apply(lambda x: nn.functional.scaled_dot_product_attention(x, x, x, is_causal=causal))
        self.extra = Apply(extra)
        self.dropout = nn.Dropout(dropout)
        self.head = nn.Linear(8, 2)

    def forward(self, x):
        attended = self.attention(self.norm(self.lstm(x)[0])[:, None])
        return self.head(self.dropout(self.extra(attended[:, 0])))


@contextlib.contextmanager
def other_kernels():
    with torch.backends.mkldnn.flags(enabled=False, allow_tf32=None), sdpa_kernel(SDPBackend.MATH):
        yield


def record(path, *, kernels=contextlib.nullcontext, change=None, seed=1, steps=0, adam=(), limits=(), **options):
    """Capture a forward pass, or some steps of training. `change` may alter the model and the batch."""
    torch.manual_seed(0)
    model, x = Net(**options), torch.randn(2, 4, 3)
    with torch.no_grad():
        change and change(model, x)
    optimizer = torch.optim.Adam(model.parameters(), **dict(adam))
    torch.manual_seed(seed)
    with kernels(), fpsim.torch.capture(path, model, **dict(limits)):
        if not steps:
            model(x)
        for _ in range(steps):
            optimizer.zero_grad()
            model(x).square().mean().backward()
            optimizer.step()
    return path


@pytest.fixture
def against(tmp_path):
    def audit(both=(), **second):
        first = record(tmp_path / "a.fpsim", **dict(both))
        return fpsim.torch.audit(first, against=record(tmp_path / "b.fpsim", **dict(both) | second))

    return audit


def unjudged_comparison(first, second):
    """A comparison without the audits, which take most of the time."""
    blank = fpsim.torch.Audit((), (), None, None, {}, {"versions": {}, "flags": {}})
    return compare(Capture(first), Capture(second), (blank, blank))


CAUSES = {
    "weights": ("weights", "head", {"change": lambda model, x: model.head.weight.mul_(1.5)}),
    "kernel's weights": ("weights", "lstm", {"change": lambda model, x: model.lstm.weight_hh_l0[0].add_(0.1)}),
    "inputs": ("inputs", "lstm", {"change": lambda model, x: x[0, 1].add_(0.1)}),
    "shuffled inputs": ("inputs", "lstm", {"change": lambda model, x: x.copy_(x.flip(0))}),
    "random": ("random", "dropout", {"seed": 2}),
    "arguments": ("arguments", "norm", {"eps": 1e-3}),
    "dropout rate": ("arguments", "dropout", {"dropout": 0.5}),
    "extra op": ("program", "extra", {"extra": torch.tanh}),
    "eval mode": ("program", "dropout", {"change": lambda model, x: model.eval()}),
}


@pytest.mark.slow
@pytest.mark.parametrize("swap", [False, True], ids=["a-b", "b-a"])
@pytest.mark.parametrize("kernels", [contextlib.nullcontext, other_kernels], ids=["same kernels", "other kernels"])
@pytest.mark.parametrize("case", CAUSES)
def test_each_cause_leads_whatever_the_kernels(tmp_path, case, kernels, swap):
    cause, module, options = CAUSES[case]
    common = {"dropout": 0.2, "steps": 2}
    runs = [record(tmp_path / "a", **common), record(tmp_path / "b", kernels=kernels, **common | options)]
    comparison = unjudged_comparison(*runs[:: -1 if swap else 1])
    found = comparison.difference
    assert (found.cause, found.module, found.step, found.harmless) == (cause, module, 0, False)
    assert found.gap > 1e-3 and found.fix
    # In eval mode the LSTM's kernel is also told that it is not training.
    also = {"arguments"} if case == "eval mode" else set()
    assert {each.cause for each in comparison.differences if not each.harmless} - also == {cause}


def test_equal_runs_have_no_difference(against):
    audit = against({"dropout": 0.2})
    assert audit.difference is None and "same bits" in str(audit)
    assert [gap.module for gap in audit.comparison.gaps] == ["lstm", "norm", "attention", "dropout", "head"]


@pytest.mark.slow
@pytest.mark.parametrize("foreach", [False, True])
def test_other_kernels_are_only_arithmetic_through_training(tmp_path, foreach):
    first = record(tmp_path / "a", steps=3, dropout=0.2)
    second = record(tmp_path / "b", steps=3, dropout=0.2, kernels=other_kernels, adam={"foreach": foreach})
    comparison = unjudged_comparison(first, second)
    assert (comparison.difference.cause, comparison.difference.module) == ("arithmetic", "lstm")
    assert all(each.harmless and each.cause == "arithmetic" for each in comparison.differences)


@pytest.mark.slow
@pytest.mark.parametrize("foreach", [False, True])
def test_another_learning_rate_is_an_argument(tmp_path, foreach):
    second = record(tmp_path / "b", steps=1, kernels=other_kernels, adam={"foreach": foreach, "lr": 0.01})
    found = unjudged_comparison(record(tmp_path / "a", steps=1), second).difference
    assert (found.cause, found.phase) == ("arguments", "optimizer")


@pytest.mark.slow
def test_the_report_leads_with_what_matters_and_mentions_the_first(against):
    audit = against({"dropout": 0.2}, kernels=other_kernels, seed=2)
    text = str(audit)
    assert text.startswith("The runs diverge in dropout: their random draws differ")
    assert "arithmetic" in text.partition("The first difference comes earlier")[2].splitlines()[1]
    assert audit.comparison.differences[0].module == "lstm"


@pytest.mark.slow
def test_lower_precision_in_the_second_run_outranks_earlier_rounding(against):
    @contextlib.contextmanager
    def tf32_after_other_kernels():
        with other_kernels(), fpsim.torch.simulate(tf32=True):
            yield

    found = against(kernels=tf32_after_other_kernels).difference
    assert (found.cause, found.harmless) == ("arithmetic", False)
    assert "second run says lower-precision" in found.detail and "tf32" in found.fix


@pytest.mark.slow
def test_another_mask_is_found_across_kernels(against):
    same, other = against(causal=True).difference, against(causal=True, kernels=other_kernels).difference
    assert (same.cause, same.module) == ("arguments", "attention") and "is_causal" in same.detail
    assert (other.cause, other.module, other.harmless) == ("program", "attention", False)


def test_another_view_is_a_difference_though_it_leaves_no_record(tmp_path):
    first = record(tmp_path / "a", extra=lambda x: x[:, :2].tanh())
    found = unjudged_comparison(first, record(tmp_path / "b", extra=lambda x: x[:, 2:].tanh())).difference
    assert (found.cause, found.module) == ("program", "extra")


def test_a_fused_dropout_is_compared_by_its_mask(tmp_path):
    first = record(tmp_path / "a", extra=lambda x: nn.functional.dropout(x, 0.5))
    for seed, causes in ((1, []), (2, ["random"])):
        second = record(tmp_path / "b", extra=lambda x: torch.native_dropout(x, 0.5, True)[0], seed=seed)
        assert [each.cause for each in unjudged_comparison(first, second).differences] == causes


def test_weights_drawn_inside_the_capture_are_weights(tmp_path):
    for seed in (0, 1):
        torch.manual_seed(seed)
        with fpsim.torch.capture(tmp_path / str(seed)):
            nn.Sequential(nn.Linear(3, 3))(torch.ones(2, 3))
    found = unjudged_comparison(tmp_path / "0", tmp_path / "1").difference
    assert (found.cause, found.module) == ("weights", "0")


def test_a_fused_layer_lines_up_with_its_submodules(tmp_path):
    torch.manual_seed(0)
    model, x = nn.Sequential(nn.TransformerEncoderLayer(8, 2, 16, batch_first=True)).eval(), torch.randn(2, 5, 8)
    for name, grad in (("fused", False), ("plain", True)):
        with torch.set_grad_enabled(grad), fpsim.torch.capture(tmp_path / name, model):
            model(x)
    assert all(each.harmless for each in unjudged_comparison(tmp_path / "fused", tmp_path / "plain").differences)


def test_what_only_one_capture_has_is_noted_and_not_blamed(tmp_path):
    whole = record(tmp_path / "a", steps=2)
    for options in ({"steps": 1}, {"steps": 2, "limits": {"modules": "head"}}):
        comparison = unjudged_comparison(whole, record(tmp_path / "b", **options))
        assert comparison.difference is None and "first run's operations were not compared" in comparison.notes[0]
    with pytest.raises(InputError, match="no step in common"):
        unjudged_comparison(record(tmp_path / "c"), record(tmp_path / "d", steps=2, limits={"steps": [1]}))


def test_a_gap_is_a_ratio_of_norms():
    a, b = np.random.default_rng(0).normal(size=(2, 100))
    for scale in (1e-300, 1, 1e300):
        expected = np.linalg.norm(a - b) / max(np.linalg.norm(a), np.linalg.norm(b))
        assert array_gap(a * scale, b * scale) == pytest.approx(expected)
    assert array_gap(np.array([np.nan, np.inf, 1]), np.array([np.nan, np.inf, 1])) == 0
    assert array_gap(np.array([np.nan, 1]), np.array([0.0, 1])) == np.inf


@pytest.mark.slow
def test_the_command_gives_json_a_picture_and_a_status(tmp_path, capsys):
    pytest.importorskip("matplotlib")
    first, second = str(record(tmp_path / "a", dropout=0.2)), str(record(tmp_path / "b", dropout=0.2, seed=2))
    assert run(["audit", first, "--against", second, "--json", "--plot", str(tmp_path / "gap.svg")]) == 1
    assert json.loads(capsys.readouterr().out)["difference"]["cause"] == "random"
    assert "their random draws differ" in (tmp_path / "gap.svg").read_text()
    assert run(["audit", first, "--against", first]) == 0
    assert run(["audit", first, "--plot", str(tmp_path / "alone.png")]) == 2
    assert run(["audit", first, "--against", str(tmp_path / "missing")]) == 2
    heights = fpsim.plot(fpsim.torch.audit(first, against=second)).axes[0].lines[0].get_ydata()
    assert max(heights[:3]) < 1e-8 < 0.1 < min(heights[3:])
