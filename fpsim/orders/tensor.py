"""The `tensor-core` order: which of a device's tensor cores a product runs on, and its error bound."""

from __future__ import annotations

import warnings
from dataclasses import dataclass, replace

import numpy as np

from fpsim.array.adders import Adder, Terms, factors_of
from fpsim.array.containers import Array
from fpsim.array.exact import exact_dots
from fpsim.array.tensor_core import TensorCore, chain, emulated_chain
from fpsim.errors import UnsupportedError
from fpsim.gpu.devices import Device
from fpsim.ieee.arithmetic import Arithmetic
from fpsim.ieee.formats import BINARY16, BINARY32, TF32, Format
from fpsim.orders.base import Context, Task, ValueOrder, option
from fpsim.orders.growth import growth
from fpsim.orders.matrix import ProductOrder


def emulates_mma(device: Device, storage: Format) -> bool:
    """Whether the device runs `mma.sync` for these inputs on its binary16 core."""
    return any(core.emulated_mma for core in device.tensor_cores if core.storage == storage)


@dataclass(frozen=True)
class TensorCoreOrder(ProductOrder, ValueOrder):
    """A chain of tensor-core instructions, as the device computes them."""

    name = "tensor-core"
    instruction: str = option("native", ("native", "mma"))
    tf32: str = option("round", ("round", "truncate"))
    k: int = option(0, range(1, 1025))
    fraction_bits: int = option(0, range(1, 41))
    precision: int = option(0, range(2, 25))

    @property
    def input_rounding(self) -> str:
        """How binary32 becomes tf32: cuBLAS rounds with ties away, and the bare instruction truncates."""
        return "nearest-away" if self.tf32 == "round" else "toward-zero"

    def _emulated(self, task: Task) -> bool:
        return self.instruction == "mma" and emulates_mma(task.device, task.storage)

    def core(self, task: Task) -> TensorCore:
        """The device's core for these inputs, with any parameters that the order sets."""
        cores = {core.storage: core for core in task.device.tensor_cores}
        wanted = TF32 if task.storage == BINARY32 else task.storage
        if self._emulated(task):
            wanted = BINARY16
        changes = {name: value for name in ("k", "fraction_bits", "precision") if (value := getattr(self, name))}
        if wanted not in cores:
            if self.k and self.fraction_bits:
                return TensorCore(wanted, self.k, self.fraction_bits, self.precision or 24)
            has = ", ".join(map(str, cores)) or "none"
            raise UnsupportedError(f"{task.device} has no tensor core for {wanted} inputs; its storage formats: {has}")
        core = cores[wanted]
        return replace(core, **changes, evidence="model") if changes else core

    def check(self, task: Task) -> None:
        super().check(task)
        core, arithmetic = self.core(task), task.arithmetic
        half_output = core.storage == BINARY16 or core.storage.width <= 8
        if arithmetic.format != BINARY32 and not (arithmetic.format == BINARY16 and half_output):
            raise UnsupportedError(
                f"a tensor core cannot accumulate {core.storage} products in {arithmetic.format}: "
                f"use binary32 arithmetic, with {core.storage} as the storage"
            )
        if arithmetic.replace(tininess="after") != Arithmetic(arithmetic.format):
            raise UnsupportedError("a tensor core has its own fixed rounding, with no mode, flushing or saturation")

    def check_unfused(self) -> None:
        raise UnsupportedError("a tensor core never rounds its products, so it has no unfused form")

    def warn_of_inferred(self, fmt: Format) -> None:
        if fmt == BINARY16:
            warnings.warn(
                "the inputs are binary16 and no format is named, so the tensor core accumulates in binary16, where "
                "libraries accumulate in binary32: name binary16 as the storage to do as they do, or as the "
                "arithmetic (--format) to keep these bits",
                stacklevel=4,  # The caller of dot or matmul.
            )

    def storage_rounding(self, storage: Format) -> str:
        return self.input_rounding if storage == TF32 else super().storage_rounding(storage)

    def evidence(self, task: Task) -> str:
        return self.core(task).evidence_for(task.n, task.arithmetic.format)

    def operand_arithmetic(self, task: Task) -> Arithmetic | None:
        return Arithmetic(TF32, self.input_rounding) if task.storage == BINARY32 else None

    def own_bound(self, task: Task, terms: Terms, start: Array | None, magnitude: Array) -> Array:
        core, output = self.core(task), task.arithmetic.format
        rounding = core.final_rounding(output)
        # A subnormal lines up as though it were the smallest normal number.
        smallest = float(core.storage.min_normal)
        lifted = [np.where(x == 0, 0, np.maximum(np.abs(x), smallest)) for x in factors_of(terms)]
        reach = exact_dots(*lifted).floats() + (0 if start is None else np.abs(start))
        floor = core.half_floor if output == BINARY16 else core.floor
        reach += max(2.0**floor, float(output.min_normal))
        blocks = -(-task.n // core.k)
        if self._emulated(task):
            # Each instruction takes 32 terms, as two halves of 16 and one more addition.
            per_instruction = 2 * -(-16 // core.k) + 1
            blocks = per_instruction * -(-task.n // 32)
        truncations = (min(core.k, task.n) + 1) * 2.0**-core.fraction_bits
        per_block = truncations + 2 * rounding.unit_roundoff
        return np.asarray(growth(blocks * per_block) * reach)

    def add_up(self, terms: Terms, adder: Adder, context: Context, start: Array | None) -> Array:
        task = context.task
        a, b = factors_of(terms)
        c = np.broadcast_to(0.0 if start is None else start, terms.shape[1:])
        run = emulated_chain if self._emulated(task) else chain
        return run(self.core(task), a, b, c, task.arithmetic.format)
