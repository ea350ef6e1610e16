"""Overflows and underflows. The scaler is PyTorch's own, and losses are checked against runs in float64."""

import json
import math

import pytest

torch = pytest.importorskip("torch")

from torch import nn  # noqa: E402
from torch.nn import functional  # noqa: E402

import fpsim.torch  # noqa: E402
from fpsim.torch.audits import chunks, float_results, one_call  # noqa: E402
from tests.torch_models import MODELS, adam, build, loss_of, train_step  # noqa: E402


@pytest.fixture
def audited(tmp_path):
    def audit(function, model=None, **options):
        with fpsim.torch.capture(tmp_path / "run.fpsim", model):
            function()
        return fpsim.torch.audit(tmp_path / "run.fpsim", **options)

    return audit


@pytest.fixture
def range_only(monkeypatch):
    """Most of an audit's time goes on the verdicts, which these tests do not read."""
    monkeypatch.setattr(one_call, "judge_chunk", lambda *_: one_call.Outcome("rounding", "not judged in this test"))


def normal(*shape):
    return torch.randn(shape, generator=torch.Generator().manual_seed(sum(shape)))


def mlp(dtype=torch.float32):
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(0)
        return nn.Sequential(nn.Linear(8, 16), nn.ReLU(), nn.Linear(16, 4)).to(dtype)


def places(entries):
    return [(each.module, each.op.split(".")[1], each.phase) for each in entries]


def squared(model, x):
    return model(x).float().square().mean()


def scaled_training(model, batches, scale, loss=squared, clip=False, **options):
    """Returns the steps that the scaler skipped."""
    optimizer, scaler = torch.optim.Adam(model.parameters(), **options), torch.amp.GradScaler("cpu", init_scale=scale)
    skipped = []
    for step, x in enumerate(batches):
        optimizer.zero_grad()
        with torch.autocast("cpu", torch.float16):
            value = loss(model, x)
        scaler.scale(value).backward()
        if clip:
            scaler.unscale_(optimizer)
            nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        before = scaler.get_scale()
        scaler.step(optimizer)
        scaler.update()
        skipped += [step] * (scaler.get_scale() < before)
    return skipped


# Overflows


def test_each_overflow_is_listed_and_what_passes_through_is_not(audited):
    model = nn.Sequential(*(nn.Linear(4, 4) for _ in range(3)), nn.LayerNorm(4), nn.Softmax(-1)).half()
    for parameter in model.parameters():
        nn.init.constant_(parameter, 100)
    # The first row overflows in layer 0, and the second only in layer 1.
    x = torch.tensor([[1000.0] * 4, [10.0] * 4]).half()
    audit = audited(lambda: (model(x), model(x)), model)
    assert [(each.module, each.count, each.calls) for each in audit.overflows] == [("0", 4, 2), ("1", 4, 2)]
    assert (audit.verdict, audit.overflow) == ("rounding", audit.overflows[0])
    assert str(audit).splitlines()[1].startswith("OVERFLOW OR NAN: first in aten.addmm.default in module 0")
    document = json.loads(json.dumps(audit.to_dict(), allow_nan=False))
    assert [(each["module"], each["value"]) for each in document["overflows"]] == [("0", "inf"), ("1", "inf")]


def test_an_overflow_is_followed_through_writes_to_part_of_a_tensor(audited):
    def run():
        rows = torch.zeros(3, 4).half()
        rows[0] = x * x
        rows[1] = x
        rows[2].add_(1)
        return torch.cat([rows, rows]).softmax(-1)

    x = torch.full((4,), 300.0).half()
    assert places(audited(run).overflows) == [("", "mul", "forward")]


def test_an_overflow_hides_no_nan_of_another_origin(audited):
    x, data = torch.full((2, 2), 300.0).half(), torch.tensor([math.nan, 1])
    audit = audited(lambda: ((x * x).sum(), x.masked_fill(x > 0, -math.inf).softmax(-1).sum(), data.exp().sum()))
    assert [op for _, op, _ in places(audit.overflows)] == ["mul", "_softmax", "exp"]
    assert "whole row" in audit.overflows[1].cause and "NaN already" in audit.overflows[2].cause


def test_an_op_with_no_reference_can_overflow(audited):
    x = torch.full((64,), 60000.0).half()
    audit = audited(lambda: (torch.native_dropout(x, 0.5, True), torch.special.i0(x.float())))
    assert [op for _, op, _ in places(audit.overflows)] == ["native_dropout", "i0"]


@pytest.mark.slow
@pytest.mark.parametrize("options", [{}, {"fused": True}, {"foreach": True, "clip": True}])
def test_a_scalers_overflows_are_routine(audited, range_only, options):
    model, skipped = mlp(), []
    audit = audited(lambda: skipped.extend(scaled_training(model, [normal(4, 8)] * 5, 2.0**20, **options)), model)
    assert 0 < len(skipped) < 5
    assert audit.overflows and all(each.routine and not each.fix for each in audit.overflows)
    assert (audit.overflow, audit.underflows) == (None, ())
    assert "Routine overflows" in str(audit) and "OVERFLOW" not in str(audit) and "fix" not in str(audit)


@pytest.mark.slow
@pytest.mark.parametrize("fused", [False, True])
@pytest.mark.parametrize(("factor", "cause"), [(1e6, "65504"), (math.nan, "NaN already")])
def test_a_routine_overflow_hides_no_later_one(audited, range_only, fused, factor, cause):
    model, batches = mlp(), [normal(4, 8), normal(4, 8), normal(4, 8) * factor]
    audit = audited(lambda: scaled_training(model, batches, 2.0**20, fused=fused), model)
    assert audit.overflows[0].routine
    assert (audit.overflow.step, audit.overflow.phase, audit.overflow.module) == (2, "forward", "0")
    assert cause in audit.overflow.cause


@pytest.mark.slow
@pytest.mark.parametrize(
    ("loss", "scale", "phase", "cause"),
    [
        (lambda model, x: model(x * 1e6).sum(), 2.0**10, "forward", "65504"),
        (lambda model, x: (model(x) * 0).sqrt().sum(), 2.0**4, "backward", "by zero"),
        (lambda model, x: model(x).float().sum() * 1e6, 1.0, "backward", "65504"),
    ],
    ids=["the forward pass", "the root of zero", "no scale left to lower"],
)
def test_a_step_that_no_scale_would_save_is_not_routine(audited, range_only, loss, scale, phase, cause):
    model, skipped = mlp(), []
    audit = audited(lambda: skipped.extend(scaled_training(model, [normal(4, 8)] * 3, scale, loss)), model)
    assert skipped == [0, 1, 2]
    assert not any(each.routine for each in audit.overflows)
    assert (audit.overflow.phase, audit.overflow.calls) == (phase, 3) and cause in audit.overflow.cause


def test_gradients_that_overflow_with_no_scaler_are_not_excused_by_a_later_one(audited, range_only):
    plain, scaled, x = mlp(torch.float16), mlp(), normal(4, 8)

    def run():
        (plain(x.half()).float().sum() * 1e6).backward()
        torch.optim.SGD(plain.parameters()).step()
        scaled_training(scaled, [x], 2.0**24)

    first, *later = audited(run).overflows
    assert not first.routine and "GradScaler" in first.fix
    assert later and all(each.routine for each in later)


# Underflows


def test_gradients_that_all_vanish_are_named_with_the_fix(audited):
    model, x = mlp(torch.float16), normal(4, 8).half()
    audit = audited(lambda: (squared(model, x) * 1e-8).backward(), model)
    assert not any(parameter.grad.any() for parameter in model.parameters())
    (lost,) = audit.underflows
    assert (audit.verdict, places([lost]), lost.share) == ("rounding", [("", "_to_copy", "backward")], 1)
    assert "GradScaler" in lost.fix and "bfloat16" in lost.fix and "float16" in lost.cause
    assert str(audit).splitlines()[1].startswith("UNDERFLOW: 100% of a result is lost")
    assert audit.to_dict()["underflows"] == [lost.to_dict()]


@pytest.mark.parametrize("whole", [True, False])
@pytest.mark.parametrize(("size", "damaging"), [(1e-8, True), (1e-7, True), (1e-6, True), (1e-5, False), (1, False)])
def test_the_share_lost_is_that_of_a_run_in_float64(audited, range_only, monkeypatch, size, damaging, whole):
    monkeypatch.setattr(chunks, "CHUNK_WORK", 2**10)
    monkeypatch.setattr(float_results, "CHUNK_ELEMENTS", 2**10)
    a, b = (normal(64, 16) * size**0.5).half(), (normal(16, 48) * size**0.5 / 4).half()
    exact = a.double() @ b.double()
    share = float(((a @ b) - exact).abs().sum() / exact.abs().sum())
    shares = [each.share for each in audited(lambda: a @ b, whole=whole).underflows]
    assert shares == [pytest.approx(share, rel=1e-6 if whole else 0.2)] * damaging


def test_the_layer_where_gradients_vanish_is_named(audited, range_only):
    model, x = mlp(torch.float16), normal(4, 8).half()
    model[2].weight.data *= 1e-3
    audit = audited(lambda: (squared(model, x) * 1e-2).backward(), model)
    assert places(audit.underflows)[0] == ("2", "mm", "backward")


def test_the_many_small_gradients_of_a_large_vocabulary_count(audited, range_only):
    logits = normal(4, 2000).half().requires_grad_()
    audit = audited(lambda: (functional.cross_entropy(logits.float(), torch.arange(4)) * 1e-4).backward())
    assert logits.grad.count_nonzero() < 0.2 * logits.numel()
    assert 0.25 < audit.underflows[0].share < 0.5


@pytest.mark.parametrize("options", [{}, {"foreach": True}, {"fused": True}])
@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_adams_squares_underflow_in_float16_beside_a_large_one(audited, range_only, options, dtype):
    weight = nn.Parameter(normal(64).to(dtype))
    weight.grad = torch.cat([normal(63) * 1e-3, torch.ones(1)]).to(dtype)
    audit = audited(torch.optim.Adam([weight], eps=1e-4, **options).step)
    found = [("squared gradients" in each.cause, each.share > 0.9, "float32" in each.fix) for each in audit.underflows]
    assert found == [(True, True, True)] * (dtype == torch.float16)


@pytest.mark.parametrize("foreach", [False, True])
def test_adams_default_epsilon_is_zero_in_float16(audited, range_only, foreach):
    weight = nn.Parameter(normal(4).half())
    weight.grad = torch.tensor([0.0, 1, 2, 3]).half()
    audit = audited(torch.optim.Adam([weight], foreach=foreach).step)
    (lost,) = audit.underflows
    assert weight.isnan().any() and audit.overflow.index > lost.index
    assert "epsilon 1e-08 is zero in float16" in lost.cause and lost.share == 0.25


@pytest.mark.parametrize(
    ("function", "op"),
    [
        (lambda x: (x.float() * 1e-8).half(), "_to_copy"),
        (lambda x: torch.empty_like(x).copy_(x[0].float() * 1e-8), "copy_"),
        (lambda x: (x.float() * 1e-3).to(torch.float8_e4m3fn), "_to_copy"),
        (lambda x: (x * 1e-4).square(), "pow"),
        (lambda x: (x.float() - 200).exp(), "exp"),
        (lambda x: functional.normalize(x * 0), "clamp_min"),
        (lambda x: x.float().to(torch.float8_e4m3fn), None),
        (lambda x: (x.float() * 1e-8).bfloat16(), None),
        (lambda x: (x * 30).softmax(-1), None),
        (lambda x: x.masked_fill(x < 2, -100).exp(), None),
        (lambda x: (x - 1e4).exp(), None),
        (lambda x: x * torch.tensor([1e-4, *[1.0] * 31]).half().square(), None),
        (lambda x: (x * 0) @ x.T + (x - x).sum(), None),
        (lambda x: (x - 10).relu() * 0.1, None),
        (lambda x: x.square().sum(-1) + 1e-12, None),
        (lambda x: (x * 1e-3).half() - (x * 1.001e-3).half(), None),
        (lambda x: functional.layer_norm(x[:, :1].expand(-1, 7) * 0.1, (7,)), None),
        (lambda x: torch._softmax_backward_data(x * 0 + 0.01, x.softmax(-1), -1, x.dtype), None),
    ],
)
def test_only_a_damaging_underflow_is_listed(audited, range_only, function, op):
    x = normal(8, 32).half()
    assert [name for _, name, _ in places(audited(lambda: function(x)).underflows)] == [op] * bool(op)


@pytest.mark.slow
@pytest.mark.parametrize(("size", "damaging"), [(1, False), (1e-5, True)])
def test_a_gradient_may_fade_through_a_recurrence(audited, range_only, size, damaging):
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(0)
        cell = nn.RNN(2, 8).half()
    x = normal(40, 2, 2).half().requires_grad_()
    audit = audited(lambda: (cell(x)[0][-1].float().mean() * size).backward(), cell)
    assert not x.grad[0].any() and bool(audit.underflows) == damaging


@pytest.mark.slow
@pytest.mark.parametrize("precision", ["float16", "autocast", "bfloat16", "float32"])
@pytest.mark.parametrize("name", MODELS)
def test_healthy_training_has_neither(audited, range_only, name, precision):
    model, x = build(name, torch.float32 if precision == "autocast" else getattr(torch, precision))
    optimizer = torch.optim.SGD(model.parameters(), 0.01, 0.9) if precision == "float16" else adam(model, eps=1e-8)

    def train():
        if precision == "autocast":
            return scaled_training(model, [x] * 2, 2.0**10, loss_of)
        return [train_step(model, x, optimizer) for _ in range(2)]

    # oneDNN has no float16 LSTM on most processors.
    with torch.backends.mkldnn.flags(enabled=precision != "autocast", allow_tf32=None):
        audit = audited(train, model)
    assert (audit.overflows, audit.underflows) == ((), ())
