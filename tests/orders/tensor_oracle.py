"""Tensor cores and matrix cores as MMA-Sim computes them. Nothing here reads fpsim's table of devices."""

import numpy as np
import pytest

WIDE, BYTES = ("binary16", "bfloat16", "tf32"), ("e4m3", "e5m2")
# Each device's architecture, as MMA-Sim names it, its compute capability, and its input formats.
GPUS = {
    "v100": ("Volta", 70, ("binary16",)),
    "t4": ("Turing", 75, ("binary16",)),
    "a100": ("Ampere", 80, WIDE),
    "rtx3090": ("Ampere", 86, WIDE),
    "l40s": ("Ada Lovelace", 89, WIDE + BYTES),
    "rtx4090": ("Ada Lovelace", 89, WIDE + BYTES),
    "h100": ("Hopper", 90, WIDE + BYTES),
    "h200": ("Hopper", 90, WIDE + BYTES),
    "b200": ("Blackwell", 100, WIDE + BYTES),
}
# Each AMD device's architecture, and an instruction for each of its input formats. MMA-Sim has no RDNA3.
AMD_GPUS = {
    "mi100": ("CDNA1", {"binary16": "f32_16x16x16f16", "bfloat16": "f32_16x16x8bf16"}),
    "mi250x": ("CDNA2", {"binary16": "f32_16x16x16f16", "bfloat16": "f32_16x16x16bf16_1k"}),
    "mi300x": (
        "CDNA3",
        {
            "binary16": "f32_16x16x16_f16",
            "bfloat16": "f32_16x16x16_bf16",
            "tf32": "f32_16x16x8_xf32",
            "e4m3fnuz": "f32_16x16x32_fp8_fp8",
            "e5m2fnuz": "f32_16x16x32_bf8_bf8",
        },
    ),
}
_PTX = {"binary16": "f16", "bfloat16": "bf16", "binary32": "f32", "tf32": "tf32", "e4m3": "e4m3", "e5m2": "e5m2"}


def outputs(storage):
    return ("binary32",) if storage in ("bfloat16", "tf32") else ("binary32", "binary16")


def _instruction(architecture, storage, output):
    sim, ab, d = pytest.importorskip("mmasim.nv_ptx.sim"), _PTX[storage], _PTX[output]
    if storage in BYTES and architecture == "Hopper":
        return sim.WGMMA(architecture, f"m64n8k32.{d}.{ab}.{ab}")
    if storage in BYTES and architecture == "Blackwell":
        return sim.TCGen05MMA(architecture, f"m128n16k32.kind::f8f6f4.{d}.{ab}.{ab}")
    shape = "m16n8k32" if storage in BYTES else "m16n8k8" if storage == "tf32" else "m16n8k16"
    shape = {"Volta": "m8n8k4", "Turing": "m16n8k8"}.get(architecture, shape)
    return sim.MMA(architecture, f"{shape}.{d}.{ab}.{ab}.{d}")


def mmasim_amd_dots(device, storage, a, b, c):
    """c plus the dot products over the last axis, which holds a whole number of instructions."""
    torch = pytest.importorskip("torch")
    architecture, instructions = AMD_GPUS[device]
    unit = pytest.importorskip("mmasim.amd.sim").MFMA(architecture, instructions[storage])
    a, b = (torch.tensor(x).to(unit.a_type) for x in (a, b))
    total = torch.tensor(c).float()
    for left, right in zip(a.split(unit.k, -1), b.split(unit.k, -1), strict=True):
        total = unit.dpa(left, right, total)
    return total.numpy()


def mmasim_dots(architecture, instruction, storage, output, a, b, c):
    """c plus the dot products over the last axis, by a chain of instructions.

    MMA-Sim has no emulated 8-bit `mma.sync`, so that is built from its binary16 instruction and torch's addition.
    """
    torch = pytest.importorskip("torch")
    emulated = instruction == "mma" and storage in BYTES and architecture in ("Hopper", "Blackwell")
    unit = _instruction(architecture, "binary16" if emulated else storage, output)
    depth = 32 if emulated else unit.k
    padding = [(0, 0)] * (a.ndim - 1) + [(0, -a.shape[-1] % depth)]
    a, b = (torch.tensor(np.pad(x, padding)).to(unit.a_type) for x in np.broadcast_arrays(a, b))
    total = torch.tensor(c).to(unit.d_type)
    for left, right in zip(a.split(depth, -1), b.split(depth, -1), strict=True):
        if not emulated:
            total = unit.dpa(left, right, total)
            continue
        part = torch.zeros_like(total)
        for half in (torch.arange(32) % 4 < 2, torch.arange(32) % 4 >= 2):
            part = unit.dpa(left[..., half], right[..., half], part)
        total = total + part
    return total.float().numpy()
