import json
import math
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import pytest

torch = pytest.importorskip("torch")

from torch import nn  # noqa: E402

import fpsim.torch  # noqa: E402
from benchmarks.corpus import torch_faults  # noqa: E402
from fpsim.cli.main import run  # noqa: E402
from fpsim.torch.audits import advice, chunks, lazy_tensors, one_call  # noqa: E402
from fpsim.torch.captures.reading import Capture  # noqa: E402
from tests.memory import peak_of  # noqa: E402
from tests.torch_models import MODELS, adam, build, train_step  # noqa: E402

aten = torch.ops.aten


@pytest.fixture
def path(tmp_path):
    return tmp_path / "run.fpsim"


def audited(path, function, model=None, **options):
    with fpsim.torch.capture(path, model):
        function()
    return fpsim.torch.audit(path, **options)


def normal(*shape):
    return torch.randn(shape, generator=torch.Generator().manual_seed(sum(shape)))


def with_fault(path, fault, site, name="gpt", dtype=torch.float32):
    model, x = build(name, dtype)
    with torch_faults.inside(model.get_submodule(site)) as armed, torch_faults.Planted(fault, armed):
        return audited(path, lambda: model(x), model)


def off_at(wanted, at):
    """A fault that adds 1 to one result of an op."""

    def fault(op, args, kwargs):
        if op is not wanted:
            return None
        wrong = op(*args, **kwargs)
        wrong[at] += 1
        return wrong

    return torch_faults.Planted(fault)


@pytest.mark.slow
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("name", MODELS)
def test_a_correct_training_step_is_all_judged_and_all_rounding(path, name, dtype):
    model, x = build(name, dtype)
    audit = audited(path, lambda: train_step(model, x, adam(model)), model)
    assert (audit.verdict, audit.first, audit.unjudged, audit.overflow) == ("rounding", None, (), None)
    assert {finding.phase for finding in audit.findings} == {"forward", "backward", "optimizer"}
    assert sum(finding.calls for finding in audit.findings) == sum(not each.is_mark for each in Capture(path))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("fault", "site", "verdict", "cause"),
    [
        (torch_faults.epsilon, "norm2", "not-rounding", "with eps="),
        (torch_faults.variance_divisor, "norm1", "not-rounding", "n - 1"),
        (torch_faults.tanh_gelu, "mlp.1", "not-rounding", "tanh"),
        (torch_faults.dropped_term, "mlp.2", "not-rounding", "last term"),
        (torch_faults.secret_tf32, "attention.qkv", "lower-precision", "allow no TF32"),
        (torch_faults.secret_bfloat16, "head", "lower-precision", "bfloat16"),
    ],
)
def test_a_planted_fault_is_the_only_flag_and_has_its_cause(path, fault, site, verdict, cause):
    audit = with_fault(path, fault, site)
    assert (audit.verdict, audit.first.module, audit.first.phase) == (verdict, site, "forward")
    assert cause in audit.first.cause
    assert [finding for finding in audit.findings if finding.verdict != "rounding"] == [audit.first]
    assert site in str(audit)
    assert json.loads(json.dumps(audit.to_dict(), allow_nan=False))["first"]["module"] == site


def test_tf32_is_put_down_to_the_setting_that_allowed_it(path):
    audit = with_fault(path, torch_faults.secret_tf32, "stem.0", "resnet")
    (record,) = [each for each in Capture(path) if each.index == audit.first.index]
    outcome = one_call.judge_record(record, whole=False)
    on_gpu = replace(record, outputs=(replace(record.outputs[0], device="cuda:0"),))
    cause, fix = advice.advice(replace(on_gpu, flags={"cudnn_tf32": True}), outcome)
    assert "by default" in cause
    assert "cudnn.allow_tf32 = False" in fix
    assert "allow no TF32" in advice.advice(replace(on_gpu, flags={"matmul_tf32": True}), outcome)[0]


@pytest.mark.parametrize("cell", ["lstm_cell", "gru_cell", "rnn_tanh_cell", "rnn_relu_cell"])
def test_tf32_in_a_recurrent_cell_is_put_down_to_the_matmul_flag(path, cell):
    """A cell calls cuBLAS, and only a whole network calls cuDNN."""
    a = normal(16, 16)
    with torch_faults.Planted(torch_faults.secret_tf32), fpsim.torch.capture(path):
        a @ a
    (product,) = Capture(path)
    outcome = one_call.judge_record(product, whole=True)
    record = replace(product, op=f"aten.{cell}.default", outputs=(replace(product.outputs[0], device="cuda:0"),))
    cause, fix = advice.advice(replace(record, flags={"matmul_tf32": True, "cudnn_rnn_tf32": True}), outcome)
    assert cause.endswith("TF32 was on for matrix products")
    assert 'set_float32_matmul_precision("highest")' in fix
    assert "allow no TF32" in advice.advice(replace(record, flags={"cudnn_rnn_tf32": True}), outcome)[0]


def test_an_overflow_inside_a_kernel_is_flagged_though_its_results_are_finite(path):
    model, x = nn.LayerNorm(64).half(), (100 * normal(4, 64)).half()
    with torch_faults.Planted(torch_faults.overflow):
        audit = audited(path, lambda: model(x), model)
    assert (audit.first.op, audit.overflow) == ("aten.native_layer_norm.default", None)


def test_a_wrong_copy_is_not_rounding(path):
    x = normal(3, 4)
    with off_at(aten.cat.default, (4, 1)):
        audit = audited(path, lambda: torch.cat([x, x]))
    assert audit.verdict == "not-rounding"
    assert "at [4, 1]" in audit.first.cause


def test_an_unknown_operation_never_passes(path, capsys):
    x = normal(3, 3)
    audit = audited(path, lambda: torch.special.bessel_j0(x) + 1)
    assert (audit.verdict, audit.first) == ("undecided", None)
    assert [each.op for each in audit.unjudged] == ["aten.special_bessel_j0.default"]
    assert run(["audit", str(path)]) == 1
    assert "special_bessel_j0" in capsys.readouterr().out


def test_an_empty_or_unfinished_capture_never_passes(path):
    with pytest.warns(UserWarning, match="no operations"):
        assert audited(path, lambda: None).verdict == "undecided"
    path.unlink()
    with pytest.raises(ZeroDivisionError):
        audited(path, lambda: (torch.ones(2) * 3, 1 / 0))
    audit = fpsim.torch.audit(path)
    assert audit.verdict == "undecided"
    assert "did not finish" in str(audit)


def test_a_module_that_ran_in_another_thread_never_passes(path):
    model, x = nn.Linear(2, 2), torch.ones(2)
    with ThreadPoolExecutor() as pool:
        audit = audited(path, lambda: pool.submit(model, x).result() * 2)
    assert audit.verdict == "undecided" and "another thread" in audit.incomplete


def test_a_sample_never_passes_and_the_whole_finds_any_element(path, monkeypatch):
    monkeypatch.setattr(chunks, "CHUNK_WORK", 500)
    a, b = normal(40, 8), normal(8, 50)
    sampled = audited(path, lambda: a @ b, whole=False)
    assert (sampled.verdict, sampled.findings) == ("undecided", ())
    assert 0 < sampled.unjudged[0].share < 1
    assert fpsim.torch.audit(path).verdict == "rounding"
    with off_at(aten.mm.default, (17, 23)):
        assert audited(path, lambda: a @ b).first.detail.at == (17, 23)
    with off_at(aten.mm.default, (39, 49)):
        assert audited(path, lambda: a @ b, whole=False).first.detail.at == (39, 49)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["gpt", "resnet", "encoder"])
def test_every_chunk_of_a_correct_operation_is_correct(path, monkeypatch, name):
    monkeypatch.setattr(chunks, "CHUNK_WORK", 400)
    monkeypatch.setattr(lazy_tensors, "LARGEST_LOADED", 50)
    model, x = build(name)
    assert audited(path, lambda: train_step(model, x), model).verdict == "rounding"


def test_the_first_overflow_is_named_though_it_is_rounding(path):
    model = nn.Sequential(nn.Linear(4, 4), nn.Linear(4, 4), nn.Softmax(-1)).half()
    for parameter in model.parameters():
        nn.init.constant_(parameter, 100)
    x = torch.full((2, 4), 10.0).half()
    audit = audited(path, lambda: model(x), model)
    assert (audit.first, audit.overflow.module, audit.overflow.value, audit.overflow.count) == (None, "1", math.inf, 8)
    assert "65504" in str(audit)


@pytest.mark.parametrize(
    ("function", "op", "cause"),
    [
        (lambda x: x.masked_fill(x > 0, -math.inf).softmax(-1), None, None),
        (lambda x: (x + torch.tensor([0, -math.inf])).softmax(-1), None, None),
        (lambda x: (x.half() * 100 + torch.tensor([-65504, 0]).half()).softmax(-1), None, None),
        (lambda x: x.masked_fill(x < 9, -math.inf).softmax(-1), "_softmax", "whole row"),
        (lambda x: (x * 1e6).half(), "_to_copy", "float16"),
        (lambda x: x / (x - x), "div", "by zero"),
        (lambda x: x.sqrt(), "sqrt", "negative"),
    ],
)
def test_a_mask_is_no_overflow(path, function, op, cause):
    x = torch.tensor([[-1.0, 2.0]])
    audit = audited(path, lambda: function(x))
    assert audit.first is None
    assert (audit.overflow and audit.overflow.op.split(".")[1]) == op
    assert op is None or cause in audit.overflow.cause


@pytest.mark.slow
def test_memory_does_not_grow_with_steps(path):
    model, x = nn.Linear(64, 64), normal(64, 64)
    peaks, findings = [], []
    for steps in (2, 2, 40):
        with fpsim.torch.capture(path, model):
            for _ in range(steps):
                model(x)
        count, peak = peak_of(lambda: len(fpsim.torch.audit(path).findings))
        findings.append(count)
        peaks.append(peak)
    assert findings[2] == findings[1]
    assert peaks[2] < 1.5 * peaks[1]


def test_the_command(path, capsys):
    audited(path, lambda: torch.ones(3).exp())
    assert run(["audit", str(path), "--json"]) == 0
    assert json.loads(capsys.readouterr().out)["verdict"] == "rounding"
    path.write_bytes(path.read_bytes()[:-5])
    assert run(["audit", str(path)]) == 2
    assert "truncated" in capsys.readouterr().err
