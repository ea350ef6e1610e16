"""An audit judges every result of a large operation, and loads only a chunk of it at a time."""

# ruff: noqa: E402

import pytest

torch = pytest.importorskip("torch")

from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode

import fpsim.torch
from benchmarks.corpus import torch_faults
from fpsim.cli.main import run
from fpsim.compute.programs.double import DoubleArray
from fpsim.torch.audits import chunks, exact_calls, lazy_tensors
from fpsim.torch.captures.reading import Capture
from fpsim.torch.schemas import tensors_in
from tests.memory import peak_of
from tests.pytorch.test_audit import aten, audited, normal
from tests.pytorch.test_lowering import CASES, calls_of, parts_of


@pytest.fixture
def path(tmp_path):
    return tmp_path / "run.fpsim"


def test_one_wrong_sign_in_a_million_is_found_with_no_flag(path, capsys):
    a, b = normal(1024, 16), normal(16, 1024)
    assert audited(path, lambda: a @ b).verdict == "rounding"
    assert run(["audit", str(path)]) == run(["audit", str(path), "--whole"]) == 0
    assert run(["audit", str(path), "--sample"]) == 1 and "Judged in part" in capsys.readouterr().out

    def flipped(op, args, kwargs):
        wrong = op(*args, **kwargs)
        wrong[500, 701] *= -1
        return wrong

    with torch_faults.Planted(flipped):
        audit = audited(path, lambda: a @ b)
    assert (audit.verdict, audit.first.detail.at) == ("not-rounding", (500, 701))


@pytest.mark.parametrize("inference", [False, True], ids=["training", "inference"])
@pytest.mark.parametrize("case", CASES)
def test_chunks_and_samples_have_the_values_of_the_whole(case, inference, monkeypatch):
    monkeypatch.setattr(chunks, "CHUNK_WORK", 60)
    for part, results in parts_of(calls_of(case, torch.float64, inference)):
        for which, got in enumerate(results):
            if got is None or not got.numel():
                continue
            every = list(chunks.chunks(part, which, got))
            assert sum(chunk.got.numel() for chunk in every) == got.numel()
            for chunk in (every[0], every[-1], chunks.sample(part, which, got)) if every[0].part is not part else ():
                arrays = (DoubleArray.of(x.detach().numpy()) for x in chunk.part.inputs)
                answer = torch.tensor(chunk.part.function(which)(*arrays).parts[0]).reshape(chunk.got.shape)
                torch.testing.assert_close(answer, chunk.got.double(), rtol=1e-5, atol=1e-6, equal_nan=True)


@pytest.mark.parametrize(
    "view",
    [lambda x: x, lambda x: x.permute(2, 0, 1)[1::3], lambda x: x[2:, :1].expand(-1, 4, -1), lambda x: x[1, 2, 3]],
)
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.bool])
def test_a_deferred_view_loads_the_captured_values(path, monkeypatch, view, dtype):
    monkeypatch.setattr(lazy_tensors, "LARGEST_LOADED", 0)
    monkeypatch.setattr(lazy_tensors, "_MAPPED_BYTES", 16)
    x = normal(7, 6, 5).relu().to(dtype).transpose(0, 2)
    with fpsim.torch.capture(path):
        x.clone()
    (record,) = Capture(path)
    lazy = view(lazy_tensors.deferred(record.args[0]))
    assert isinstance(lazy, lazy_tensors.Deferred) and torch.equal(lazy.load(), view(x))


@pytest.mark.parametrize("op", [aten.relu.default, aten._to_copy.default, aten._foreach_neg.default])
def test_a_large_exact_call_is_checked_in_chunks(path, monkeypatch, op):
    monkeypatch.setattr(lazy_tensors, "LARGEST_LOADED", 10)
    monkeypatch.setattr(exact_calls, "CHUNK_ELEMENTS", 16)
    x = normal(9, 20)
    inputs = [x, x[:3]] if op is aten._foreach_neg.default else x
    assert audited(path, lambda: op(inputs)).verdict == "rounding"

    def wrong_twice(ran, args, kwargs):
        if ran is not op:
            return None
        result = ran(*args, **kwargs)
        (result[0] if isinstance(result, list) else result)[[5, 8], [17, 2]] += 1
        return result

    with torch_faults.Planted(wrong_twice):
        first = audited(path, lambda: op(inputs)).first
    assert "2 of 180 elements differ: at [5, 17]" in first.cause


UNEVEN = {
    "a list": lambda x, y: torch._foreach_neg([x, y]),
    "in place": lambda x, y: torch._foreach_abs_([x, y]),
    "overwritten": lambda x, y: torch._foreach_zero_([x, y]),
    "copied": lambda x, y: torch._foreach_copy_([torch.empty_like(x), torch.empty_like(y)], [x, y]),
    "a resized out": lambda x, y: torch.abs(x, out=torch.empty(0)),
}


class LastIsWrong(TorchDispatchMode):
    """Adds 1 to the end of the last tensor that each op returns or overwrites."""

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        result = op(*args, **(kwargs or {}))
        tensors_in(args[0] if result is None else result)[-1][-1:] += 1
        return result


@pytest.mark.parametrize("largest_loaded", [2, 100])
@pytest.mark.parametrize("call", UNEVEN.values(), ids=UNEVEN)
def test_an_exact_call_is_judged_though_its_tensors_differ_in_shape(path, monkeypatch, call, largest_loaded):
    monkeypatch.setattr(lazy_tensors, "LARGEST_LOADED", largest_loaded)
    x, y = normal(2, 5), normal(3)
    assert audited(path, lambda: call(x, y)).verdict == "rounding"

    with LastIsWrong():
        assert audited(path, lambda: call(x, y)).verdict == "not-rounding"


@pytest.mark.slow
def test_memory_follows_the_chunk(path, monkeypatch):
    monkeypatch.setattr(chunks, "CHUNK_WORK", 2**13)
    monkeypatch.setattr(exact_calls, "CHUNK_ELEMENTS", 2**13)
    monkeypatch.setattr("fpsim.torch.audits.float_results.CHUNK_ELEMENTS", 2**13)
    x, weight, labels = normal(1000, 4), normal(4, 2000), torch.arange(1000)

    def step():
        scores = (x @ weight).relu_()
        torch._foreach_mul_([scores], 2)
        torch.nn.functional.nll_loss(scores, labels)

    with fpsim.torch.capture(path):
        step()
    fpsim.torch.audit(path, whole=False)
    verdict, peak = peak_of(lambda: fpsim.torch.audit(path).verdict)
    assert verdict == "rounding" and peak < 4 * 1000 * 2000


@pytest.mark.slow
def test_a_long_norm_is_judged(path):
    x = torch.rand(2**23 + 1, generator=torch.Generator().manual_seed(0))
    assert audited(path, x.norm).verdict == "rounding"
    with torch_faults.Planted(lambda op, args, kwargs: 2 * op(*args, **kwargs)):
        assert audited(path, x.norm).verdict == "not-rounding"


def pooled(kind, dtype):
    """A model whose mean gives every position the same gradient, so that its bias's sum repeats each term."""
    torch.manual_seed(0)
    if kind == "layer norm":
        layers, x = [nn.LayerNorm(32), nn.AdaptiveAvgPool2d((1, 32))], normal(24, 100, 32)
    else:
        layers, x = [nn.Conv2d(3, 32, 3), nn.ReLU(), nn.AdaptiveAvgPool2d(1)], normal(3, 3, 32, 32)
    model = nn.Sequential(*layers, nn.Flatten(), nn.Linear(32, 10)).to(dtype)
    return lambda: nn.functional.cross_entropy(model(x.to(dtype)), torch.arange(len(x)) % 10).backward()


@pytest.mark.parametrize("kind", ["layer norm", "convolution"])
def test_repeated_terms_are_rounding_and_still_show_a_fault(path, kind):
    assert audited(path, pooled(kind, torch.float32)).verdict == "rounding"
    with WrongGradient(2, 1.001):
        assert audited(path, pooled(kind, torch.float32)).verdict == "not-rounding"


class WrongGradient(TorchDispatchMode):
    """Scales one of the gradients of a convolution or a layer norm."""

    def __init__(self, which, factor):
        super().__init__()
        self.which, self.factor = which, factor

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        results = op(*args, **(kwargs or {}))
        if op in (aten.convolution_backward.default, aten.native_layer_norm_backward.default):
            results[self.which].mul_(self.factor)
        return results


@pytest.mark.slow
@pytest.mark.parametrize("factor", [1, 0, -1, 2])
def test_a_16_bit_accumulator_does_not_excuse_everything(path, factor):
    weight, x = normal(4, 4, 3, 3).bfloat16().requires_grad_(), normal(8, 4, 32, 32).bfloat16()
    with WrongGradient(1, factor):
        audit = audited(path, lambda: nn.functional.conv2d(x, weight).backward(normal(8, 4, 30, 30).bfloat16()))
    assert (audit.verdict == "rounding") == (factor == 1)
