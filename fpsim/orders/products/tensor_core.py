"""The `tensor-core` order: which of a device's tensor cores a product runs on, and its error bound."""

from __future__ import annotations

from dataclasses import dataclass, replace

import numpy as np

from fpsim.array.adders.base import Adder, Terms, factors_of
from fpsim.array.compiled.tensor_cores import block_loop
from fpsim.array.containers import Array
from fpsim.array.exact import exact_dots
from fpsim.errors import InputError, UnsupportedError
from fpsim.gpu.devices import Device, MatrixUnit
from fpsim.ieee.arithmetic import Arithmetic
from fpsim.ieee.blocks import BlockFormat
from fpsim.ieee.formats import BINARY16, BINARY32, TF32, Format
from fpsim.matrix_units.amd import MatrixCore
from fpsim.matrix_units.amd.base import MIN_NORMAL
from fpsim.matrix_units.split_k import MERGES
from fpsim.matrix_units.tensor_core import TensorCore, emulated_chain
from fpsim.orders.base import Context, Order, Task, option
from fpsim.orders.bound_formulas import growth, lined_up_size
from fpsim.orders.products.base import MatrixUnitOrder
from fpsim.orders.products.block_scaled import BlockScaledOrder
from fpsim.orders.products.cublas import SplitProduct, check_splits


def emulates_mma(device: Device, storage: Format) -> bool:
    """Whether the device runs `mma.sync` for these inputs on its binary16 core."""
    return any(core.emulated_mma for core in device.tensor_cores if core.storage == storage)


def _matrix_core_bound(core: MatrixCore, terms: Terms, start: Array | None) -> Array:
    """The worst-case error on one of AMD's matrix cores: what the blocks' roundings can lose, and what flushing can."""
    a, b = (np.abs(x) for x in factors_of(terms))
    blocks = -(-len(a) // core.k)
    reach = lined_up_size(a, b, core.storage, start)
    # Each product, each addition and the accumulator may underflow.
    lost = np.asarray(blocks * (2 * core.k + 1) * MIN_NORMAL)
    if core.flushes_inputs:
        smallest = float(core.storage.min_normal)
        for factor, other in ((a, b), (b, a)):
            lost = lost + exact_dots(np.where(factor < smallest, factor, 0), other).floats()
    return np.asarray(growth(blocks * core.roundings * Arithmetic(BINARY32).unit_roundoff) * (reach + lost) + lost)


@dataclass(frozen=True)
class TensorCoreOrder(MatrixUnitOrder):
    """A chain of tensor-core instructions, as the device computes them. K is whole unless splits is given."""

    instruction: str = option("native", ("native", "mma"))
    tf32: str = option("round", ("round", "truncate"))
    k: int = option(0, range(1, 1025))
    fraction_bits: int = option(0, range(1, 41))
    precision: int = option(0, range(2, 25))
    splits: int = option(0, range(1, 4097), unset="none")
    merge: str = option("wide", MERGES)
    tile_depth: int = option(0, range(32, 129, 32), unset="none")

    def __post_init__(self) -> None:
        if not self.splits and (self.merge != "wide" or self.tile_depth):
            raise InputError("order tensor-core: merge and tile_depth need splits, as in tensor-core:splits=4")

    def tf32_rounding(self, device: Device) -> str:
        """How binary32 becomes tf32: cuBLAS rounds with ties away. A bare instruction truncates, as AMD's do."""
        amd = any(isinstance(core, MatrixCore) for core in device.tensor_cores)
        return "nearest-away" if self.tf32 == "round" and not amd else "toward-zero"

    def _emulated(self, task: Task) -> bool:
        return self.instruction == "mma" and emulates_mma(task.device, task.storage)

    def core(self, task: Task) -> MatrixUnit:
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
        if changes and isinstance(core, MatrixCore):
            raise UnsupportedError(f"{', '.join(changes)} can be set for NVIDIA's tensor cores, not for {task.device}")
        return replace(core, **changes, evidence="model") if changes else core

    def _split(self, task: Task) -> SplitProduct:
        core = self.core(task)
        assert isinstance(core, TensorCore)
        return SplitProduct(task, core, self.splits, self.merge, self.tile_depth)

    def check(self, task: Task) -> None:
        super().check(task)
        if self.splits:
            check_splits(task, emulated=self._emulated(task))
        core, arithmetic = self.core(task), task.arithmetic
        half_output = isinstance(core, TensorCore) and (core.storage == BINARY16 or core.storage.width <= 8)
        if arithmetic.format != BINARY32 and not (arithmetic.format == BINARY16 and half_output):
            raise UnsupportedError(
                f"a tensor core cannot accumulate {core.storage} products in {arithmetic.format} on {task.device}: "
                f"use binary32 arithmetic, with {core.storage} as the storage"
            )
        if arithmetic.replace(tininess="after") != Arithmetic(arithmetic.format):
            raise UnsupportedError("a tensor core has its own fixed rounding, with no mode, flushing or saturation")

    def for_blocks(self, fmt: BlockFormat) -> Order:
        if self != TensorCoreOrder():
            raise UnsupportedError(f"order {self} has no model for {fmt.name} inputs: use tensor-core with no options")
        return BlockScaledOrder(fmt, text=self.text)

    def evidence(self, task: Task) -> str:
        if self.splits:
            return self._split(task).evidence
        return self.core(task).evidence_for(task.n, task.arithmetic.format)

    def operand_arithmetic(self, task: Task) -> Arithmetic | None:
        return Arithmetic(TF32, self.tf32_rounding(task.device)) if task.storage == BINARY32 else None

    def own_bound(self, task: Task, terms: Terms, start: Array | None, magnitude: Array) -> Array:
        if self.splits:
            one_chain = replace(self, splits=0, merge="wide", tile_depth=0)
            return self._split(task).bound(one_chain, terms, magnitude)
        core, output = self.core(task), task.arithmetic.format
        if isinstance(core, MatrixCore):
            return _matrix_core_bound(core, terms, start)
        rounding = core.final_rounding(output)
        a, b = factors_of(terms)
        reach = lined_up_size(a, b, core.storage, start)
        reach += max(2.0 ** core.floor_for(output), float(output.min_normal))
        blocks = -(-task.n // core.k)
        if self._emulated(task):
            # Each instruction takes 32 terms, as two halves of 16 and one more addition.
            per_instruction = 2 * -(-16 // core.k) + 1
            blocks = per_instruction * -(-task.n // 32)
        truncations = (min(core.k, task.n) + 1) * 2.0**-core.fraction_bits
        per_block = truncations + 2 * rounding.unit_roundoff
        return np.asarray(growth(blocks * per_block) * reach)

    def runs_compiled(self, terms: Terms, adder: Adder, task: Task) -> bool:
        return isinstance(self.core(task), TensorCore) and block_loop(terms.shape) is not None

    def add_up(self, terms: Terms, adder: Adder, context: Context, start: Array | None) -> Array:
        task = context.task
        a, b = factors_of(terms)
        if self.splits:
            return self._split(task).total(a, b, start)
        c = np.broadcast_to(0.0 if start is None else start, terms.shape[1:])
        core = self.core(task)
        if self._emulated(task) and isinstance(core, TensorCore):
            return emulated_chain(core, a, b, c, task.arithmetic.format)
        if context.unrounded and isinstance(core, TensorCore):
            return core.chain(a, b, c, task.arithmetic.format, self.operand_arithmetic(task))
        return core.chain(a, b, c, task.arithmetic.format)
