"""GPUs as data."""

from __future__ import annotations

import math
from collections.abc import Iterable
from dataclasses import asdict, dataclass
from typing import Any

from fpsim.array.tensor_core import TensorCore
from fpsim.errors import InputError, quoted, unknown, whole_number

WARP = 32
MAX_BLOCK = 1024


def _cores(storages: str, k: int, fraction_bits: int, **rest: Any) -> tuple[TensorCore, ...]:
    rest.setdefault("evidence", "hardware")
    return tuple(TensorCore(storage, k, fraction_bits, **rest) for storage in storages.split())


_AMPERE_FLOORS: dict[str, Any] = {"floor": -132, "half_floor": -20}
_HOPPER_FLOORS: dict[str, Any] = {"floor": -133, "half_floor": -21}
_AMPERE = _cores("binary16 bfloat16", 8, 24, **_AMPERE_FLOORS) + _cores("tf32", 4, 24, **_AMPERE_FLOORS)
_ADA = _AMPERE + _cores("e4m3 e5m2", 16, 13, precision=14, **_AMPERE_FLOORS)
# The tf32 recordings hold four products each, which does not show the size of a block.
_HOPPER_TF32 = _cores("tf32", 8, 25, recorded_depth=4, **_HOPPER_FLOORS)
_HOPPER_WIDE = _cores("binary16 bfloat16", 16, 25, **_HOPPER_FLOORS) + _HOPPER_TF32
_HOPPER_BYTES: dict[str, Any] = {"emulated_mma": True, "recorded_half": False, **_HOPPER_FLOORS}
_HOPPER = _HOPPER_WIDE + _cores("e4m3 e5m2", 32, 13, precision=14, **_HOPPER_BYTES)
_BLACKWELL = _HOPPER_WIDE + _cores("e4m3 e5m2", 32, 25, evidence="source", **_HOPPER_BYTES)

_FIELDS = ("sms", "warps_per_sm", "blocks_per_sm", "peak_flops", "bandwidth", "clock", "tensor_cores")
# The residency limits decide the schedule and are frozen. The three nominal rates affect only statistics.
_PRESETS: dict[str, tuple[Any, ...]] = {
    "v100": (80, 64, 32, 15.7e12, 900e9, 1.53e9, _cores("binary16", 4, 23, half_floor=-19)),
    "t4": (40, 32, 16, 8.1e12, 320e9, 1.59e9, _cores("binary16", 8, 24, half_floor=-20, evidence="source")),
    "a100": (108, 64, 32, 19.5e12, 2039e9, 1.41e9, _AMPERE),
    "l40s": (142, 48, 24, 91.6e12, 864e9, 2.52e9, _ADA),
    "rtx4090": (128, 48, 24, 82.6e12, 1008e9, 2.52e9, _ADA),
    "h100": (132, 64, 32, 67e12, 3350e9, 1.98e9, _HOPPER),
    "h200": (132, 64, 32, 67e12, 4800e9, 1.98e9, _HOPPER),
    "b200": (148, 64, 32, 75e12, 7700e9, 1.98e9, _BLACKWELL),
}


@dataclass(frozen=True, init=False)
class Device:
    """A GPU: `Device("a100")`, a changed preset such as `Device("a100", sms=4)`, or `Device("mine", sms=20)`.

    A new name needs `sms`. It has an H100's other limits and no tensor cores unless they are given.
    `peak_flops` is binary32 FLOP/s, `bandwidth` is bytes/s and `clock` is Hz.
    """

    name: str
    sms: int
    warps_per_sm: int
    blocks_per_sm: int
    peak_flops: float
    bandwidth: float
    clock: float
    tensor_cores: tuple[TensorCore, ...]

    def __init__(
        self,
        name: str = "custom",
        *,
        sms: int | None = None,
        warps_per_sm: int | None = None,
        blocks_per_sm: int | None = None,
        peak_flops: float | None = None,
        bandwidth: float | None = None,
        clock: float | None = None,
        tensor_cores: Iterable[TensorCore] | None = None,
    ) -> None:
        key = name.lower().replace(" ", "").replace("-", "") if isinstance(name, str) else None
        if key is None or (key not in _PRESETS and sms is None):
            raise unknown("device", name, _PRESETS)
        base = _PRESETS.get(key, (*_PRESETS["h100"][:-1], ()))
        given = (sms, warps_per_sm, blocks_per_sm, peak_flops, bandwidth, clock, tensor_cores)
        fields: dict[str, Any] = {
            f: old if new is None else new for f, old, new in zip(_FIELDS, base, given, strict=True)
        }
        for count in _FIELDS[:3]:
            fields[count] = whole_number(count, fields[count], 1, 4096)
        for rate in _FIELDS[3:6]:
            if not isinstance(fields[rate], int | float) or not 0 < fields[rate] < math.inf:
                raise InputError(f"{rate} must be a positive number, not {quoted(fields[rate])}")
        fields["tensor_cores"] = tuple(fields["tensor_cores"])
        if not all(isinstance(core, TensorCore) for core in fields["tensor_cores"]):
            raise InputError("tensor_cores must be a list of fpsim.TensorCore")
        vars(self).update(fields, name=key if key in _PRESETS else name)

    def __str__(self) -> str:
        return self.name

    def __repr__(self) -> str:
        return f"Device({self.name!r})" if self.preset else f"Device({self.name!r}, sms={self.sms}, ...)"

    @property
    def preset(self) -> bool:
        """Whether this is a real GPU's entry, unchanged."""
        return self == DEVICES.get(self.name)

    @property
    def ridge(self) -> float:
        """The FLOP/byte at which a kernel stops being limited by memory."""
        return self.peak_flops / self.bandwidth

    def resident_blocks(self, threads: int) -> int:
        """How many blocks of `threads` fit on the whole device at once."""
        per_sm = min(self.blocks_per_sm, self.warps_per_sm // -(-threads // WARP))
        if not per_sm:
            raise InputError(f"a block of {threads} threads does not fit the {self.warps_per_sm} warps of an SM")
        return self.sms * per_sm

    def to_dict(self) -> dict[str, Any]:
        """The device as JSON."""
        cores = [{**asdict(core), "storage": core.storage.spelling} for core in self.tensor_cores]
        return {**vars(self), "tensor_cores": cores}


DEVICES = {name: Device(name) for name in _PRESETS}


def as_device(spec: Any) -> Device:
    """A Device as it is, or the preset with that name."""
    if isinstance(spec, Device):
        return spec
    return DEVICES[spec] if isinstance(spec, str) and spec in DEVICES else Device(spec)
