"""The reproducible mode's trainings must give their pinned digests on every device that PyTorch finds.

A case's outputs are the bytes of its digests, for each device of its type in turn. Judging them needs no PyTorch.
`python -m tests.pinned_trainings` writes the pins.
"""

from __future__ import annotations

import json
from pathlib import Path

import numpy as np

from fpsim.array.containers import Array
from fpsim.verify.backends.libraries import NumPyBackend, Unavailable
from fpsim.verify.checks.cases import CheckCase, Setup, check_count, choice

PINS = Path(__file__).with_name("trainings.json")
NAMES = ("recurrent", "convolutional", "transformer")


def _cases(device: str, *, float64: bool) -> list[CheckCase]:
    return [{"training": name, "device": device, "float64": float64} for name in NAMES]


CPU_ENTRIES = {
    "reproducible training on the CPU": _cases("cpu", float64=True),
    "reproducible training on the CPU, without float64": _cases("cpu", float64=False),
}
GPU_ENTRIES = {
    "reproducible training on CUDA": _cases("cuda", float64=True),
    "reproducible training on CUDA, without float64": _cases("cuda", float64=False),
    # Metal has no float64, and the mode must find that out for itself.
    "reproducible training on MPS": _cases("mps", float64=True),
}


def observe(backend: NumPyBackend, case: CheckCase) -> Array:
    from fpsim.torch.reproducing.trainings import train_reproducibly

    devices = backend.describe()["devices"][case["device"]]
    if not devices:
        raise Unavailable(f"PyTorch finds no {case['device'].upper()} device")
    runs = [train_reproducibly(case["training"], device, float64=case["float64"]) for device in devices]
    return np.frombuffer(b"".join(bytes.fromhex(digest) for run in runs for digest in run), np.uint8)


def judge(case: CheckCase, real: Array, setup: Setup) -> str | None:
    pins = json.loads(PINS.read_text(encoding="utf-8"))[choice(case, "training", NAMES)]
    names = list(setup["devices"][case["device"]].values())
    check_count(real, max(len(names), 1) * len(bytes.fromhex("".join(pins))))
    for name, run in zip(names, real.reshape(len(names), len(pins), -1), strict=True):
        for step, (found, pinned) in enumerate(zip(run, pins, strict=True), -1):
            if (digest := found.tobytes().hex(" ", 2)) != pinned:
                where = "the initial weights differ" if step < 0 else f"step {step} is the first to differ"
                return f"on {name}, {where}: {digest}, where {pinned} is pinned"
    return None
