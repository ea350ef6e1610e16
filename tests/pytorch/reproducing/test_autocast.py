"""Autocast under `reproducible`, which follows CUDA's list on every device."""

# ruff: noqa: E402

import pytest

torch = pytest.importorskip("torch")

from torch import nn
from torch.nn import functional as F

from fpsim.torch import cuda_autocast, reproducible
from tests.pytorch.reproducing.op_cases import CLASSES, WAYS, bits, outputs_of, prepared

# CUDA also lists kernels that the mode never reaches, and one op only to forbid it.
UNCAST = {
    *("_convolution.deprecated", "_scaled_dot_product_flash_attention", "_thnn_fused_gru_cell"),
    *("_thnn_fused_lstm_cell", "cudnn_convolution", "cudnn_convolution_transpose", "binary_cross_entropy"),
}


def test_the_list_is_the_one_that_pytorch_registers_for_cuda():
    listed = torch._C._dispatch_get_registrations_for_dispatch_key("AutocastCUDA")
    assert {name.removeprefix("aten::") for name in listed} - UNCAST == cuda_autocast.CAST


def types_under_autocast(**options):
    wide = torch.ones(2, 4, 4)
    with torch.autocast("cpu", **options):
        narrow = wide @ wide
        results = {
            "matmul": narrow,
            "softmax": narrow.softmax(-1),
            "layer norm": F.layer_norm(narrow, (4,)),
            "sum": narrow.sum(),
            "widest": narrow.addcmul(narrow, wide),
            "unlisted": narrow.tanh(),
            "only in the CPU's list": F.pad(narrow, (1, 1), "reflect"),
            "float64": wide.double() @ wide.double(),
        }
    return {name: x.dtype for name, x in results.items()}


@pytest.mark.parametrize("options", [{}, {"dtype": torch.float16}], ids=["default", "float16"])
def test_results_have_cudas_types(options):
    half = options.get("dtype", torch.bfloat16)
    with reproducible():
        types = types_under_autocast(**options)
    assert types == {
        **dict.fromkeys(("matmul", "unlisted", "only in the CPU's list"), half),
        **dict.fromkeys(("softmax", "layer norm", "sum", "widest"), torch.float32),
        "float64": torch.float64,
    }


def test_pytorchs_own_lists_and_defaults_come_back():
    before = types_under_autocast(), torch.get_autocast_dtype("cuda")
    with reproducible():
        assert torch.get_autocast_dtype("cuda") == torch.bfloat16
        assert types_under_autocast() != before[0]
    assert (types_under_autocast(), torch.get_autocast_dtype("cuda")) == before


def test_a_product_takes_rounded_inputs_and_rounds_once():
    function, inputs = prepared("linear")
    with reproducible():
        with torch.autocast("cpu"):
            results = outputs_of(function, inputs)
        answers = [y.bfloat16() for y in outputs_of(function, [x.bfloat16() for x in inputs])]
    assert bits(results) == bits(answers)


def test_inference_mode_casts_alike():
    names = ("cross entropy", "attention", "distances", "lstm padded", "encoder", "normalize", "weight norm", "ctc")
    cases = [prepared(name) for name in names]
    with reproducible(), torch.autocast("cpu"):
        for dtype in (torch.float32, torch.bfloat16):
            for name, case in zip(names, cases, strict=True):
                plain = outputs_of(*case, dtype)
                with torch.inference_mode():
                    assert bits(outputs_of(*case, dtype)) == bits(plain), name


def test_every_way_gives_the_same_gradients():
    def gradients():
        torch.manual_seed(0)
        model = nn.Sequential(nn.Conv1d(2, 4, 3), nn.BatchNorm1d(4), nn.GELU(), nn.Flatten(), nn.Linear(16, 5))
        with torch.autocast("cpu"):
            loss = F.cross_entropy(model(torch.randn(4, 2, 6)), CLASSES)
        return [loss, *torch.autograd.grad(loss, list(model.parameters()))]

    results = []
    for way in WAYS:
        with way():
            results.append(gradients())
    assert {x.dtype for x in results[0]} == {torch.float32}
    assert bits(results[0]) == bits(results[1]) == bits(results[2])
