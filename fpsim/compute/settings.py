"""The options that every computation shares, with their defaults filled in."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from fpsim.array.containers import Array, container
from fpsim.array.intake.sources import Source, natural_format
from fpsim.array.rounding.block_formats import encode_along, values_to_encode
from fpsim.errors import InputError
from fpsim.gpu.devices import Device, as_device
from fpsim.ieee.arithmetic import Arithmetic, as_arithmetic
from fpsim.ieee.blocks import BlockFormat, block_format
from fpsim.ieee.formats import BINARY32, TF32, Format, as_format
from fpsim.orders.base import Order
from fpsim.orders.products.base import MatrixUnitOrder, for_blocks
from fpsim.orders.products.tensor_core import TensorCoreOrder
from fpsim.orders.registry import as_order


@dataclass(frozen=True)
class Settings:
    """Inputs sit in `storage`, operations round in `arithmetic`, and the answer goes into `result_format`.

    If a product's factors are in a block format, that is `blocks`, and `storage` holds their values.
    """

    arithmetic: Arithmetic
    storage: Format
    result_format: Format
    order: Order
    device: Device
    blocks: BlockFormat | None = None

    @property
    def input_format(self) -> Format | BlockFormat:
        """What the caller named as the storage."""
        return self.blocks or self.storage

    def store(self, source: Source) -> Array:
        """An input, rounded once into storage."""
        rounding = "nearest-even"
        if isinstance(self.order, TensorCoreOrder) and self.storage == TF32:
            rounding = self.order.tf32_rounding(self.device)
        return source.store(self.storage, saturate=self.arithmetic.saturate, rounding=rounding)

    def store_factor(self, source: Source, axis: int) -> Array:
        """`store` for a factor of a product that runs along `axis`."""
        if self.blocks is None:
            return self.store(source)
        return encode_along(values_to_encode(source, self.blocks), self.blocks, axis)[1]

    def to_dict(self) -> dict[str, Any]:
        return {
            "order": str(self.order),
            **self.arithmetic.to_dict(),
            "storage": self.input_format.spelling,
            "result_format": self.result_format.spelling,
            "device": str(self.device),
        }


def default_storage(order: Order, sources: Sequence[Source]) -> Format | None:
    """The storage when no format is named: for a tensor core the inputs' own, and otherwise the arithmetic's."""
    if not isinstance(order, MatrixUnitOrder):
        return None
    arrays = [source for source in sources if source.values.ndim] or sources
    typed = list(dict.fromkeys(source.format for source in arrays if source.format is not None))
    if len(typed) > 1:
        mixed = f"order {order} reads inputs of one format, and these are {' and '.join(map(str, typed))}"
        raise InputError(f"{mixed}: name the storage, or give a wider bias as the c of matmul")
    return typed[0] if typed else None


def resolve(
    sources: Sequence[Source],
    takes_blocks: bool = False,
    /,
    *,
    arithmetic: Any = None,
    storage: Any = None,
    result_format: Any = None,
    order: Any = "sequential",
    device: Any = "h100",
) -> Settings:
    """Settings from a caller's options. With no arithmetic, it follows the storage or else the inputs."""
    blocks = block_format(storage) if takes_blocks else None
    if blocks is not None:
        storage = BINARY32
    elif arithmetic is None and storage is None:
        storage = default_storage(as_order(order), sources)
    resolved = as_arithmetic(natural_format(sources, storage) if arithmetic is None else arithmetic)
    stored, result = (resolved.format if spec is None else as_format(spec) for spec in (storage, result_format))
    for fmt in (resolved.format, stored, result):
        container(fmt)
    return Settings(resolved, stored, result, for_blocks(as_order(order), blocks), as_device(device), blocks)
