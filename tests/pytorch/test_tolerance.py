"""`fpsim.torch.tolerance`, against real CPU runs in the half types."""

import copy
import json
from dataclasses import dataclass

import pytest

import fpsim

torch = pytest.importorskip("torch")

from torch import nn  # noqa: E402

from fpsim.torch import simulate, tolerance  # noqa: E402
from tests import torch_models  # noqa: E402


@pytest.fixture(autouse=True)
def seeded():
    with torch.random.fork_rng(devices=[]), torch.no_grad():
        torch.manual_seed(0)
        yield


def passes(port, reference, limits):
    return torch.allclose(port.float(), reference, rtol=limits.rtol, atol=limits.atol)


@pytest.mark.slow
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize("name", torch_models.MODELS)
def test_a_real_port_passes_on_new_inputs_and_a_broken_one_does_not(name, dtype):
    model, x = torch_models.build(name)
    limits = tolerance(model.eval(), x, dtype=dtype)
    port = copy.deepcopy(model).to(dtype)
    fresh, narrow = (torch_models.build(name, each, seed=1)[1] for each in (torch.float32, dtype))
    assert passes(port(narrow), model(fresh), limits)
    last = [weight for weight in port.parameters() if weight.ndim > 1][-1]
    last.copy_(last.roll(1, 1))
    assert not passes(port(narrow), model(fresh), limits)


def test_tolerances_follow_the_format_and_cover_other_devices():
    model, x = torch_models.build("gpt")
    single, tf32, brain = (tolerance(model, x, **each) for each in ({}, {"tf32": True}, {"dtype": "bf16"}))
    assert 0 < 100 * single.atol < tf32.atol < brain.atol / 3
    with simulate("a100", tf32=True):
        port = model(x)
    assert passes(port, model(x), tf32)
    assert not passes(port, model(x), single)


def test_the_model_its_inputs_and_the_generator_are_left_alone():
    model = nn.Sequential(nn.ReLU(inplace=True), nn.Linear(8, 8), nn.BatchNorm1d(8), nn.Dropout(0.5))
    x = torch.randn(16, 8)
    before = copy.deepcopy([x, torch.get_rng_state(), model.state_dict()])
    limits = tolerance(model, x, dtype=torch.float16)
    torch.testing.assert_close([x, torch.get_rng_state(), model.state_dict()], before, rtol=0, atol=0)
    assert all(module.training for module in model.modules())
    assert "dropout" in str(limits)
    assert limits.atol < 0.05
    assert limits == tolerance(model, x, dtype=torch.float16)


def test_nested_inputs_and_outputs():
    @dataclass
    class Scores:
        large: torch.Tensor

    def model(batch, scale):
        y = batch["x"][batch["rows"]].tanh()
        return {"small": y, "more": (y.argmax(), None, Scores(y * scale))}

    limits = tolerance(model, {"x": torch.randn(9, 20), "rows": torch.tensor([1, 4])}, 1000, dtype=torch.bfloat16)
    assert list(limits.outputs) == ["output['small']", "output['more'][2].large"]
    assert json.loads(json.dumps(limits.to_dict()))["atol"] == limits.atol


def test_keyword_inputs_and_objects_that_hold_tensors():
    class Cache:
        def __init__(self, keys):
            self.layers, self.itself = [keys], self

    seen = []

    class Decoder(nn.Linear):
        def forward(self, tokens, *, cache, mask, label):
            seen.append((cache.layers[0].dtype, len(cache.layers[0]), mask.dtype, label))
            cache.layers[0] = torch.cat([cache.layers[0], super().forward(tokens)])
            return {"logits": cache.layers[0][mask].sum(0), "cache": cache}

    cache, label = Cache(torch.randn(3, 40)), object()
    batch = {"tokens": torch.randn(2, 8), "cache": cache, "mask": torch.ones(5, dtype=torch.bool), "label": label}
    limits = tolerance(Decoder(8, 40), **batch, dtype=torch.float16)
    assert list(limits.outputs) == ["output['logits']", "output['cache'].layers[0]"]
    assert set(seen) == {(dtype, 3, torch.bool, label) for dtype in (torch.float32, torch.float16)}
    assert cache.layers[0].shape == (3, 40)
    assert 1e-4 < limits.atol < 0.1


def test_a_function_that_hides_its_module_is_refused():
    table = nn.Embedding(4, 4)
    with pytest.raises(fpsim.InputError, match="pass the module itself"):
        tolerance(lambda tokens: table(tokens).exp(), torch.arange(4), dtype=torch.bfloat16)


@pytest.mark.slow
def test_the_float32_tolerance_covers_cudnns_default_tf32():
    model, x = torch_models.build("resnet")
    default, strict = tolerance(model.eval(), x), tolerance(model, x, tf32=False)
    fresh = torch_models.build("resnet", seed=1)[1]
    with simulate("a100"):
        port = model(fresh)
    assert (default.format, strict.format) == ("tf32", "binary32")
    assert "in tf32" in str(default)
    assert passes(port, model(fresh), default)
    assert not passes(port, model(fresh), strict)


def test_flags_meant_for_a_gpu_do_not_narrow_the_reference():
    onednn = []

    def model(x):
        onednn.append(torch.backends.mkldnn.enabled)
        return x @ x

    torch.set_float32_matmul_precision("medium")
    try:
        assert tolerance(model, torch.randn(8, 8)).format == "tf32"
    finally:
        torch.set_float32_matmul_precision("highest")
    assert not any(onednn)
    assert torch.backends.mkldnn.enabled


def test_overflow_is_reported_and_does_not_widen_the_tolerance():
    x = torch.tensor([0.1, 1.3, 12.0])
    with pytest.warns(RuntimeWarning, match="binary16 overflows, first in exp: 1 output"):
        limits = tolerance(torch.exp, x, dtype=torch.float16)
    assert limits.overflowed == 1
    assert limits.atol < 0.1


def test_overflow_inside_the_model_is_reported():
    with pytest.warns(RuntimeWarning, match="exp makes an infinity"):
        tolerance(lambda x: 1 / x.exp(), torch.tensor([0.1, 1.3, 12.0]), dtype=torch.float16)


@pytest.mark.parametrize(
    ("model", "options", "message"),
    [
        (torch.exp, {"dtype": torch.float64}, "dtype must be"),
        (torch.exp, {"dtype": torch.float16, "tf32": True}, "does not go with"),
        (torch.exp, {"tf32": True, "device": "t4"}, "t4 has no tensor core for tf32"),
        (torch.argmax, {}, "no floating-point tensor"),
        (torch.randn_like, {}, "random even in eval mode"),
        ("gpt2", {}, "model must be"),
    ],
)
def test_refusals(model, options, message):
    with pytest.raises(fpsim.InputError, match=message):
        tolerance(model, torch.ones(3), **options)


def test_a_model_that_an_earlier_block_left_on_the_gpu_keeps_its_tolerance():
    model, x = nn.Conv2d(8, 8, 3), torch.randn(2, 8, 8, 8)
    before = tolerance(model, x)
    with simulate():
        model.cuda()
        x = x.cuda()
    after = tolerance(model, x)
    assert (after.format, after.rtol, after.atol) == ("tf32", before.rtol, before.atol)
