"""What every kind of check shares: its case, the setup that it ran on, and the comparison of bits.

A case is a small JSON object from which the inputs are generated again, so a recording holds only outputs.
The meaning of a case's fields is frozen, because old recordings must keep replaying.
"""

from __future__ import annotations

from typing import Any

import numpy as np

from fpsim import limits
from fpsim.array.containers import Array, same_bits, to_bits
from fpsim.errors import InputError, whole_number
from fpsim.gpu.devices import Device, as_device
from fpsim.ieee.formats import Format, as_format
from fpsim.verify.backends.libraries import device_of
from fpsim.verify.checks.inputs import LARGEST_INPUT, plain_values

CheckCase = dict[str, Any]
# What a backend's `describe` gave.
Setup = dict[str, Any]


def compare(real: Array, simulated: Any, fmt: Format) -> str | None:
    """None if the bits are the same, and otherwise the first difference."""
    real = np.ravel(real)
    simulated = np.ravel(simulated)
    if real.shape != simulated.shape:
        raise InputError(f"it has {real.size} outputs where its case gives {simulated.size}")
    wrong = np.flatnonzero(~same_bits(real, simulated))
    if not wrong.size:
        return None
    got, want = (fmt.hex(int(to_bits(x[wrong[0]], fmt))) for x in (real, simulated))
    return f"{wrong.size} of {real.size} differ; output {wrong[0]} is really {got}, and simulated as {want}"


def recorded_device(setup: Setup) -> Device:
    """The model of the GPU that a backend ran on. For one that had none, any will do."""
    return as_device("h100") if setup["gpu"] is None else device_of(setup["gpu"])


def summed_inputs(case: CheckCase, scale: int) -> list[Array]:
    """A case's arrays to sum, with values below 2**scale."""
    count = whole_number("inputs", case["inputs"], 1, 64)
    limits.check("elements in a recorded case", count * int(np.prod(case["shape"], dtype=object)), LARGEST_INPUT)
    return [plain_values(case["shape"], as_format(case["format"]), part, scale) for part in range(count)]
