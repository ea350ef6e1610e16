"""The options that every computation shares, with their defaults filled in."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from fpsim.array.containers import Array, container
from fpsim.array.sources import Source, natural_format
from fpsim.gpu.devices import Device, as_device
from fpsim.ieee.arithmetic import Arithmetic, as_arithmetic
from fpsim.ieee.formats import Format, as_format
from fpsim.orders.base import Order
from fpsim.orders.registry import as_order


@dataclass(frozen=True)
class Settings:
    """Inputs sit in `storage`, operations round in `arithmetic`, and the answer goes into `result_format`."""

    arithmetic: Arithmetic
    storage: Format
    result_format: Format
    order: Order
    device: Device

    def store(self, source: Source) -> Array:
        """An input, rounded once into storage."""
        rounding = self.order.storage_rounding(self.storage)
        return source.store(self.storage, saturate=self.arithmetic.saturate, rounding=rounding)

    def to_dict(self) -> dict[str, Any]:
        return {
            "order": str(self.order),
            **self.arithmetic.to_dict(),
            "storage": self.storage.spelling,
            "result_format": self.result_format.spelling,
            "device": str(self.device),
        }


def resolve(
    sources: Sequence[Source],
    *,
    arithmetic: Any = None,
    storage: Any = None,
    result_format: Any = None,
    order: Any = "sequential",
    device: Any = "h100",
) -> Settings:
    """Settings from a caller's options. With no arithmetic, it follows the storage or else the inputs."""
    resolved = as_arithmetic(natural_format(sources, storage) if arithmetic is None else arithmetic)
    stored, result = (resolved.format if spec is None else as_format(spec) for spec in (storage, result_format))
    for fmt in (resolved.format, stored, result):
        container(fmt)
    return Settings(resolved, stored, result, as_order(order), as_device(device))
