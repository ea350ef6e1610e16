"""The checks of AMD's matrix cores, through CuPy on ROCm. A case names a `storage` format and its `data`.

The inputs are those of the tensor cores' checks and two more kinds, for what AMD's designs do with the accumulator.
They are frozen, because a recording holds only the outputs.
"""

from __future__ import annotations

import itertools
from typing import Any

import numpy as np

from fpsim.array.containers import Array
from fpsim.array.elementwise import quantize
from fpsim.gpu.devices import DEVICES, Device
from fpsim.ieee.formats import BINARY32, BINARY64, Format, as_format
from fpsim.verify.backends.cuda_kernels import source
from fpsim.verify.backends.libraries import NumPyBackend, Unavailable
from fpsim.verify.checks import tensor_inputs
from fpsim.verify.checks.cases import CheckCase, Setup, choice, compare
from fpsim.verify.checks.inputs import plain_values, rounded
from fpsim.verify.checks.tensor_cores import modelled, run_instructions
from fpsim.verify.checks.tensor_inputs import Dots, instruction_depth, register_format

PROBES = "kernels/matrix_probes.hip"
# The preset that has the matrix cores of each of ROCm's architectures.
ARCHITECTURES = {
    "gfx908": "mi100",
    "gfx90a": "mi250x",
    "gfx942": "mi300x",
    **dict.fromkeys(("gfx1100", "gfx1101", "gfx1102"), "w7900"),
}
_STORAGES = ("binary16", "bfloat16", "tf32", "e4m3fnuz", "e5m2fnuz")
_ROWS = 1024
# How many binades the accumulator lies above the products: from wholly below them to wholly above.
_GAPS = range(-30, 31)


def _apart(storage: Format, output: Format) -> Dots:
    """A few products, and an accumulator at every distance from them."""
    a, b, sizes = (plain_values([_ROWS, instruction_depth(storage)], BINARY64, 40 + part) for part in range(3))
    row = np.arange(_ROWS)
    a[:, 4:] = 0
    below = (np.abs(sizes) * 1024).astype(np.int32) % 14
    a, b = (rounded(np.ldexp(x, 7 - below), storage) for x in (a, b))
    c = np.ldexp(plain_values([_ROWS], BINARY64, 43), 14 + np.take(_GAPS, row % len(_GAPS)))
    # In the first rows one product meets a negative accumulator, which shows for as long as it is floored.
    first = slice(len(_GAPS))
    a[first] = 0
    a[first, 0], b[first, 0], c[first] = 128, 128, -np.ldexp(1.0, 14 + np.array(_GAPS))
    return a, b, quantize(c, arithmetic=output)


def _ties(storage: Format, output: Format) -> Dots:
    """A product that brings the sum to a tie, and a smaller one that tips it unless it is floored away."""
    starts = (1.0, -1.0, 1.5, -1.5)
    ties = (0.5, -0.5, 1.5, -1.5, 0.75, -0.75)
    rows = np.array(list(itertools.product(starts, ties, (1, -1), range(1, 13))))
    start, tie, direction, gap = rows.T
    a, b = np.zeros((2, len(rows), instruction_depth(storage)))
    a[:, 0], b[:, 0] = tie, 128
    a[:, 1], b[:, 1] = direction, np.ldexp(128.0, -gap.astype(np.int32))
    return a, b, start * 128 / float(output.epsilon)


DATA = {**tensor_inputs.DATA, "apart": _apart, "ties": _ties}
# The cases under each title of the suite.
ENTRIES = {
    f"matrix core, {storage}": [
        {"storage": storage, "data": data} for data in DATA if data != "unrounded" or storage == "tf32"
    ]
    for storage in _STORAGES
}


def dots(case: CheckCase) -> Dots:
    """A case's inputs."""
    return DATA[case["data"]](as_format(choice(case, "storage", _STORAGES)), BINARY32)


def device_of(gpu: dict[str, Any]) -> Device:
    """The preset with a real GPU's matrix cores."""
    if gpu["architecture"] not in ARCHITECTURES:
        raise Unavailable(f"there is no model of the matrix cores of {gpu['architecture']}")
    return DEVICES[ARCHITECTURES[gpu["architecture"]]]


def observe(backend: NumPyBackend, case: CheckCase) -> Array:
    """The real outputs of a chain of instructions."""
    gpu = backend.gpu or {}
    device, storage = device_of(gpu), as_format(case["storage"])
    if all(core.storage != storage for core in device.tensor_cores):
        raise Unavailable(f"{gpu['name']} has no matrix core for {storage}")
    kernel = backend.xp.RawKernel(source(PROBES), f"matrix_{storage}", options=("-std=c++17",))
    return run_instructions(backend, kernel, device.warp_size, dots(case), storage, BINARY32)


def simulated(case: CheckCase, device: Device) -> Array:
    """The model's outputs."""
    storage = register_format(as_format(case["storage"]))
    return modelled(*dots(case), order="tensor-core", storage=storage, arithmetic=BINARY32, device=device)


def judge(case: CheckCase, real: Array, setup: Setup) -> str | None:
    return compare(real, simulated(case, device_of(setup["gpu"])), BINARY32)
