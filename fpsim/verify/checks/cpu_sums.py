"""The checks of `torch-cpu` and `gloo`, which need PyTorch but no GPU."""

from __future__ import annotations

from typing import Any

import numpy as np

from fpsim.array.containers import Array
from fpsim.array.intake.sources import Layout
from fpsim.ieee.formats import as_format
from fpsim.orders.registry import as_order
from fpsim.verify.backends.libraries import NumPyBackend, Unavailable
from fpsim.verify.backends.torch_cpu import CpuTorch
from fpsim.verify.checks.cases import CheckCase, Setup, compare, summed_inputs
from fpsim.verify.checks.sums import simulated_sums

FORMATS = ("binary16", "bfloat16", "binary32", "binary64")
X86 = ("x86_64", "amd64")
# A half type's last rounding hides the order of its binary32 additions, unless terms this large come and go.
SPIKE = 2.0**14
# The other terms are then made small, by this power of two.
BESIDE_SPIKES = -8
# A long all-reduce is recorded only within this many elements of where its chunks meet.
NEAR_CUTS = 32


def _sums(threads: int, shape: list[int], formats: tuple[str, ...] = FORMATS, **more: Any) -> list[CheckCase]:
    inputs = 1 if "axis" in more else 3
    order = f"torch-cpu:threads={threads}"
    return [{"order": order, "format": fmt, "shape": shape, "inputs": inputs, **more} for fmt in formats]


ENTRIES = {
    "torch.sum on one CPU thread": [case for n in (7, 100, 20_011) for case in _sums(1, [n])],
    "torch.sum on several CPU threads": [
        *_sums(2, [40_009]),
        *_sums(16, [100_003], ("bfloat16", "binary32")),
        *_sums(9, [300_007], ("binary32",)),
    ],
    "torch.sum and mean along an axis, on a CPU": [
        *_sums(1, [9, 300], axis=1),
        *_sums(1, [300, 45], axis=0),
        *_sums(2, [1000, 38], ("binary32",), axis=0),
        *_sums(1, [300, 7], axis=0, op="mean"),
    ],
    "Gloo's all-reduce, on loopback": [
        {"order": "gloo", "format": fmt, "shape": [ranks, n], "inputs": 1, "axis": 0}
        for fmt, ranks, n in zip(FORMATS, (3, 4, 5, 3), (101, 250, 203, 800_020), strict=True)
    ],
}


def _inputs(case: CheckCase) -> list[Array]:
    fmt = as_format(case["format"])
    spiked = fmt.width == 16 and case["order"] != "gloo"
    arrays = [np.array(x) for x in summed_inputs(case, BESIDE_SPIKES * spiked)]
    if fmt.width == 64:
        # Thirds use every bit, so that even a sum of a few terms has to round.
        return [x / 3 for x in arrays]
    if not spiked:
        return arrays
    for x in arrays:
        terms = np.moveaxis(x, case.get("axis", 0), 0)
        terms[1] = SPIKE
        terms[len(terms) // 3] = -SPIKE
    return arrays


def _recorded(case: CheckCase, outputs: list[Any]) -> Array:
    if case["order"] != "gloo":
        return np.ravel(outputs)
    ranks, length = case["shape"]
    cuts = np.arange(ranks + 1) * length // ranks
    near = np.add.outer(cuts, np.arange(-NEAR_CUTS, NEAR_CUTS))
    return np.asarray(outputs)[:, np.unique(near % length)].ravel()


def observe(backend: NumPyBackend, case: CheckCase) -> Array:
    fmt = as_format(case["format"])
    order: Any = as_order(case["order"])
    torch = CpuTorch()
    if order.name == "gloo":
        return _recorded(case, [torch.all_reduce(x, fmt) for x in _inputs(case)])
    op, axis = case.get("op", "sum"), case.get("axis")
    sums = [torch.reduce(x, op, axis, fmt, fmt, Layout.of(x), order.threads) for x in _inputs(case)]
    return _recorded(case, sums)


def judge(case: CheckCase, real: Array, setup: Setup) -> str | None:
    if case["order"] != "gloo" and setup["machine"].lower() not in X86:
        raise Unavailable(f"measured, but order torch-cpu is a model of x86, not of {setup['machine']}")
    sums = simulated_sums(case, _inputs(case), order=case["order"])
    return compare(real, _recorded(case, sums), as_format(case["format"]))
