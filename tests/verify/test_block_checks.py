"""The check of block-scaled tensor cores. No GPU runs here: a stand-in for `torch._scaled_mm` tests the plumbing."""

from dataclasses import replace
from types import SimpleNamespace

import numpy as np
import pytest

import fpsim
from fpsim.array.rounding.block_formats import decode
from fpsim.ieee.blocks import BLOCK_FORMATS
from fpsim.orders.products.block_scaled import unit_for
from fpsim.verify.backends.libraries import TorchBackend, Unavailable
from fpsim.verify.checks import block_scaled
from fpsim.verify.checks.registry import CHECKS

CHECK = CHECKS["block-scaled"]
GPU = {"name": "stand-in", "capability": 100, "sms": 148, "threads_per_sm": 2048}
SETUP = {"name": "torch", "version": "2.13.0+stand-in", "gpu": GPU}
B200 = fpsim.Device("b200")


def stand_in(capability=100):
    """PyTorch on the CPU, with a `_scaled_mm` that reads its arguments by torchao's layouts and runs MMA-Sim."""
    torch = pytest.importorskip("torch")
    sim = pytest.importorskip("mmasim.nv_ptx.sim")
    utils = pytest.importorskip("torchao.prototype.mx_formats.utils")

    def scaled_mm(a, b, scale_a, scale_b, out_dtype):
        assert a.is_contiguous() and b.t().is_contiguous() and out_dtype == torch.float32
        packed = a.dtype == torch.float4_e2m1fn_x2
        block, scale = (16, "ue4m3") if scale_a.dtype == torch.float8_e4m3fn else (32, "ue8m0")
        k, kind, element = (64, "mxf4nvf4", "e2m1") if packed else (32, "mxf8f6f4", "e4m3")
        name = f"m128n128k{k}.kind::{kind}.block{block}.f32.{element}.{element}.{scale}"
        instruction = sim.TCGen05MMABlockScale("Blackwell", name)
        a, b = (x.view(torch.uint8) if packed else x for x in (a, b.t()))
        alpha, beta = (utils.from_blocked(x, 128, 128 // block) for x in (scale_a, scale_b))
        total = torch.zeros(4, 128)
        for step in range(128 // k):
            at, scales_at = slice(32 * step, 32 * step + 32), slice(step * k // block, (step + 1) * k // block)
            total = instruction(a[:4, at], b[:, at].t(), total, alpha[:4, scales_at], beta[:, scales_at].t())
        return total

    backend = TorchBackend()
    names = ("from_numpy", "float32", "float8_e4m3fn", "float8_e8m0fnu", "float4_e2m1fn_x2")
    backend.xp = SimpleNamespace(_scaled_mm=scaled_mm, **{name: getattr(torch, name) for name in names})
    backend.device, backend.gpu = "cpu", GPU | {"capability": capability}
    return backend


@pytest.mark.slow
@pytest.mark.parametrize("title", block_scaled.ENTRIES)
def test_the_operands_reach_the_instruction_in_the_right_layout(title):
    for case in block_scaled.ENTRIES[title]:
        assert CHECK.judge(case, CHECK.observe(stand_in(), case), SETUP) is None


@pytest.mark.parametrize("title", block_scaled.ENTRIES)
def test_the_inputs_tell_the_unit_from_its_neighbours(title):
    cases = block_scaled.ENTRIES[title]
    fmt = BLOCK_FORMATS[cases[0]["storage"]]
    unit = unit_for(B200, fmt)
    changes = [{"k": unit.k // 2}, {"k": unit.k * 2}, {"group": 17 - unit.group}]
    changes += [{"fraction_bits": unit.fraction_bits + more} for more in (-1, 1)]
    for change in changes:
        other = SimpleNamespace(block_units=[replace(unit, **change)])
        assert any(CHECK.judge(case, block_scaled.simulated(case, other), SETUP) for case in cases), change
    a, b = (decode(block_scaled.operand(cases[0], side), fmt).astype(np.float64) for side in (0, 1))
    assert CHECK.judge(cases[0], (a[:4] @ b.T).astype(np.float32), SETUP)


@pytest.mark.slow
def test_an_older_gpu_is_skipped():
    with pytest.raises(Unavailable, match="no tensor core for mxfp4"):
        CHECK.observe(stand_in(90), {"storage": "mxfp4", "spread": 16, "cancelling": False})
