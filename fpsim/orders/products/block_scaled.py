"""What the `tensor-core` order becomes when its inputs are in a block format."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from fpsim.array.adders.base import Adder, Products, Terms
from fpsim.array.containers import Array
from fpsim.array.exact import exact_dots
from fpsim.array.rounding.block_formats import Blocks
from fpsim.errors import UnsupportedError
from fpsim.gpu.devices import DEVICES, Device
from fpsim.ieee.arithmetic import Arithmetic
from fpsim.ieee.blocks import BlockFormat
from fpsim.ieee.formats import BINARY32
from fpsim.matrix_units.block_scaled import BlockUnit, scaled_chain
from fpsim.orders.base import Context, Task
from fpsim.orders.bound_formulas import growth
from fpsim.orders.products.base import MatrixUnitOrder

_UNIT_ROUNDOFF = Arithmetic(BINARY32).unit_roundoff
# With tensor scales, each stored value is rounded twice, and the unit's sum three times more on its way out.
_SCALING_ROUNDINGS = 7


def unit_for(device: Device, fmt: BlockFormat) -> BlockUnit | None:
    """The device's unit for a block format, if it has one."""
    return next((unit for unit in device.block_units if fmt.name in unit.formats), None)


def devices_with(fmt: BlockFormat) -> list[str]:
    """The presets that have a unit for a block format."""
    return [name for name, device in DEVICES.items() if unit_for(device, fmt)]


def _sides(terms: Terms) -> tuple[Blocks, Blocks]:
    if not isinstance(terms, Products) or terms.blocks is None:
        raise UnsupportedError("a block-scaled tensor core needs the inputs' scales, and these terms have none")
    return terms.blocks


@dataclass(frozen=True)
class BlockScaledOrder(MatrixUnitOrder):
    """A chain of block-scaled tensor-core instructions.

    The unit knows nothing of a tensor's own scale. Where there is one, the chain starts from zero, its sum is
    multiplied by the product of the two tensors' scales, and c is added last, each step in binary32.
    """

    format: BlockFormat

    def unit(self, task: Task) -> BlockUnit:
        if (unit := unit_for(task.device, self.format)) is None:
            others = ", ".join(devices_with(self.format))
            hint = f"use {others} or another order" if others else "no device has, so use another order"
            raise UnsupportedError(f"{task.device} has no tensor core for {self.format.name} inputs; {hint}")
        return unit

    def check(self, task: Task) -> None:
        self.unit(task)
        if task.arithmetic.replace(tininess="after") != Arithmetic(BINARY32):
            raise UnsupportedError(
                f"a tensor core accumulates {self.format.name} products in binary32, with its own fixed rounding, "
                f"not in {task.arithmetic}"
            )

    def evidence(self, task: Task) -> str:
        return self.unit(task).evidence

    def operand_arithmetic(self, task: Task) -> Arithmetic | None:
        return None

    def own_bound(self, task: Task, terms: Terms, start: Array | None, magnitude: Array) -> Array:
        unit, fmt = self.unit(task), self.format
        # A term lines up as though its elements were at least this large.
        smallest = float(fmt.element.min_normal) if unit.group == 1 else 1.0
        a, b = _sides(terms)
        lifted = []
        for side in (a, b):
            scales = np.repeat(side.scales.astype(np.float64), fmt.size, axis=0)[: task.n] * side.tensor_scale
            lifted.append(np.where(side.elements == 0, 0, np.maximum(np.abs(side.elements), smallest)) * scales)
        reach = exact_dots(*lifted).floats() + (0 if start is None else np.abs(start))
        tiny = float(BINARY32.min_normal)
        per_step = (unit.k // unit.group + 1) * 2.0**-unit.fraction_bits + 2 * _UNIT_ROUNDOFF
        roundoff = -(-task.n // unit.k) * per_step
        if fmt.scale_format is not None:
            # A scale, or the product of two, loses more than a rounding where it is subnormal.
            least = float(fmt.scale_format.min_normal)
            scalings = (a.tensor_scale * least, b.tensor_scale * least, a.tensor_scale * b.tensor_scale)
            underflow = sum(2 * tiny / scaling for scaling in scalings if scaling)
            roundoff += (_SCALING_ROUNDINGS + underflow) * _UNIT_ROUNDOFF
        return np.asarray(growth(roundoff) * (reach + tiny))

    @np.errstate(all="ignore")
    def add_up(self, terms: Terms, adder: Adder, context: Context, start: Array | None) -> Array:
        unit = self.unit(context.task)
        a, b = _sides(terms)
        zeros = np.zeros(terms.shape[1:])
        if self.format.scale_format is None:
            return scaled_chain(unit, self.format, a, b, zeros if start is None else start + zeros)
        total = scaled_chain(unit, self.format, a, b, zeros).astype(np.float32)
        total = total * (np.float32(a.tensor_scale) * np.float32(b.tensor_scale))
        return np.asarray(total if start is None else total + start.astype(np.float32))
