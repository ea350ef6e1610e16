"""NVIDIA's tensor cores as MMA-Sim computes them. Nothing here reads fpsim's table of devices."""

import numpy as np
import pytest

WIDE, BYTES = ("binary16", "bfloat16", "tf32"), ("e4m3", "e5m2")
# Each device's architecture, as MMA-Sim names it, its compute capability, and its input formats.
GPUS = {
    "v100": ("Volta", 70, ("binary16",)),
    "t4": ("Turing", 75, ("binary16",)),
    "a100": ("Ampere", 80, WIDE),
    "l40s": ("Ada Lovelace", 89, WIDE + BYTES),
    "rtx4090": ("Ada Lovelace", 89, WIDE + BYTES),
    "h100": ("Hopper", 90, WIDE + BYTES),
    "h200": ("Hopper", 90, WIDE + BYTES),
    "b200": ("Blackwell", 100, WIDE + BYTES),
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
