"""What an order for matrix products adds to `Order`.

Any order can compute a product, by taking each output as a sum of its own. A `ProductOrder` stands for a GPU's matrix
kernel, and so computes nothing else.
"""

from __future__ import annotations

from dataclasses import dataclass

from fpsim.errors import UnsupportedError
from fpsim.ieee.blocks import BlockFormat
from fpsim.orders.base import Order, Task, ValueOrder


@dataclass(frozen=True)
class ProductOrder(Order):
    """An order for dot and matmul only."""

    family, from_zero, chained, on_gpu = "matmul", True, True, True

    def check(self, task: Task) -> None:
        if not task.multiplies:
            raise UnsupportedError(f"order {self.name} is for dot and matmul, not for {task.op}")


@dataclass(frozen=True)
class MatrixUnitOrder(ProductOrder, ValueOrder):
    """An order that runs on tensor cores or matrix cores.

    It reads narrow inputs as they are, never rounds a product, and adds in binary32 unless another arithmetic is named.
    """

    name = "tensor-core"

    def for_blocks(self, fmt: BlockFormat) -> Order:
        """The order that takes this one's place when the inputs are in a block format."""
        return self


def for_blocks(order: Order, fmt: BlockFormat | None) -> Order:
    """The order that multiplies inputs stored in `fmt`. Only a matrix unit reads the elements and scales apart."""
    return order.for_blocks(fmt) if fmt is not None and isinstance(order, MatrixUnitOrder) else order
