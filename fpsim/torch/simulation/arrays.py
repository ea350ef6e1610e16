"""`GpuArray`, the array that a lowered program runs on under `simulate`.

Basic steps round as in any `RoundingArray`, and elementary functions are CUDA's. Reductions follow PyTorch's CUDA
kernels, matrix products are in `products.py`, and scatters use atomics.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, field
from functools import cache
from typing import Any, Self

import numpy as np
import torch

from fpsim.array.adders.calculator import Calculator
from fpsim.array.containers import Array, container, read_only
from fpsim.array.intake.sources import Layout, Source
from fpsim.compute.operations.array_mean import Mean
from fpsim.compute.operations.array_sum import Sum
from fpsim.compute.operations.base import Operation
from fpsim.compute.programs.axes import Shape
from fpsim.compute.programs.rounding import RoundingArray
from fpsim.compute.programs.simulation import Simulation
from fpsim.compute.settings import Settings
from fpsim.errors import UnsupportedError
from fpsim.gpu import cuda_math
from fpsim.gpu.devices import Device
from fpsim.ieee.arithmetic import Arithmetic
from fpsim.ieee.formats import Format, format_of_dtype
from fpsim.orders.base import Context, Task
from fpsim.orders.gpu import AtomicScatter
from fpsim.orders.libraries.aten.context import HALVES, widened
from fpsim.orders.libraries.aten.order import TorchOrder
from fpsim.orders.libraries.base import LibraryCall
from fpsim.orders.registry import as_order
from fpsim.torch.simulation.products import CHAIN, multiply

TORCH = TorchOrder()
ATOMICS = AtomicScatter(text="atomic")
# For the sums that CUDA's order is not known for. Like a GPU's, its error grows with the logarithm of the length.
FALLBACK = as_order("pairwise")
CUDA_SUM = "sums in the order of CUDA's reduction"
# From the weakest to the strongest. "approximate" would be one of those after it, if the device had tables.
EVIDENCE = ("model", "approximate", "source", "compiled-code", "hardware")


def source_of(tensor: torch.Tensor) -> Source:
    """A tensor's values, which are copied only to widen a half type. It would lie the same way in a GPU's memory."""
    fmt = format_of_dtype(tensor.dtype)
    values = (tensor.float() if fmt in HALVES else tensor).numpy(force=True)
    layout = Layout(tuple(tensor.shape), tuple(tensor.stride()), offset=int(tensor.storage_offset()))
    return Source(values, fmt, layout, private=True)


def in_memory_order(x: torch.Tensor) -> torch.Tensor:
    """A view whose row-major order follows memory."""
    return x.permute(sorted(range(x.ndim), key=x.stride, reverse=True))


def is_dense(x: torch.Tensor) -> bool:
    """Whether a tensor has no gaps or overlaps, in any order of its axes."""
    return bool(x.is_contiguous() or in_memory_order(x).is_contiguous())


@cache
def _arithmetic(fmt: Format) -> Arithmetic:
    return Arithmetic(widened(fmt))


@dataclass
class OpSimulation(Simulation):
    """One operation's run. The storage is its tensors' format, and `methods` collects how its sums were added.

    `tf32` names what puts its products on tf32 tensor cores, if anything does, and `cublas` says whether it is one call
    of cuBLAS. `evidence` is that of its least certain part so far.
    """

    atomics: bool = False
    tf32: str | None = None
    half_accumulator: bool = False
    cublas: bool = False
    methods: dict[str, None] = field(default_factory=dict)
    evidence: str = EVIDENCE[-1]
    # A fresh seed, for a kernel that finds that its launch can vary.
    fresh_seed: Callable[[], int] = int

    @classmethod
    def of(cls, fmt: Format, device: Device, seed: int, *, atomics: bool) -> Self:
        arithmetic = _arithmetic(fmt)
        return cls(Settings(arithmetic, fmt, arithmetic.format, CHAIN, device), seed, atomics=atomics)

    def limit(self, evidence: str) -> None:
        """The run is known no better than this."""
        self.evidence = min(self.evidence, evidence, key=EVIDENCE.index)

    def used(self, method: str, evidence: str = "model") -> None:
        """Note how a part of the run was computed, and how well that is known to be the GPU's way."""
        self.methods[method] = None
        self.limit(evidence)

    def function(self, name: str, *operands: Array) -> Array:
        """A function of CUDA's math library, on float32 or float64 arrays."""
        values = cuda_math.call(name, *operands, device=self.settings.device)
        if not cuda_math.is_exact(name, values.dtype, self.settings.device):
            self.limit("approximate")
        return values

    def lift(self, tensor: torch.Tensor, *, copy: bool) -> GpuArray:
        """An input. The program may write to it only if it is a copy."""
        source = source_of(tensor)
        dtype = container(self.settings.arithmetic.format)
        values = np.array(source.values, dtype) if copy else read_only(np.asarray(source.values, dtype))
        array = GpuArray(values, self)
        if not copy and source.format == self.settings.storage:
            array.origin = source
        return array


class GpuArray(RoundingArray):
    """`origin` is the tensor, for an array that is still one: CUDA's orders depend on its type and its layout."""

    simulation: OpSimulation
    origin: Source | None = None

    def constant(self, values: Any) -> Self:
        if type(values) is float or (type(values) is int and abs(values) < 2**24):
            with np.errstate(over="ignore"):
                return self.with_parts(np.array(values, self.parts[0].dtype))
        return super().constant(values)

    def apply(self, name: str, *operands: Self) -> Self:
        if name not in cuda_math.FUNCTIONS:
            return super().apply(name, *operands)
        return self.with_parts(self.simulation.function(name, *(operand.parts[0] for operand in operands)))

    @property
    def has_half_tensors(self) -> bool:
        return self._settings.storage in HALVES

    def stored(self) -> Self:
        """The values as a new tensor of the op's type holds them. `lowering/steps.py` knows this class by it."""
        if not self.has_half_tensors:
            return self
        fmt = self._settings.storage
        values = np.asarray(self.simulation.operate("convert", self.parts[0], fmt=fmt), self.parts[0].dtype, order="C")
        result = self.with_parts(values)
        result.origin = Source(values, fmt, Layout.of(values), private=True)
        return result

    def _in_cudas_order(self, kind: type[Operation], axes: Shape) -> Self:
        run = self.simulation
        source = self.origin or self._source()
        try:
            totals = run.add_up(kind, source, axis=axes, order=TORCH, storage=source.format)
            fmt = source.format or self._settings.storage
            call = LibraryCall(Arithmetic(fmt), fmt, fmt, self._settings.device, layout=source.layout)
            run.used(CUDA_SUM, TORCH.evidence(call))
        except UnsupportedError:
            totals = run.add_up(kind, source, axis=axes, order=FALLBACK)
            run.used(f"{FALLBACK} sums, as CUDA's order is unknown")
        return self.with_parts(totals)

    def sum_over(self, axes: Shape) -> Self:
        return self._in_cudas_order(Sum, axes)

    def mean_over(self, axes: Shape) -> Self:
        return self._in_cudas_order(Mean, axes)

    def cumsum_along(self, axis: int) -> Self:
        self.simulation.used("one chain, as CUDA's scan is unknown")
        return super().cumsum_along(axis)

    def _factor(self) -> Source:
        values = self.parts[0]
        return self.origin or Source(values, self._settings.arithmetic.format, Layout.of(values), private=True)

    def matmul(self, other: Any, c: Any = None) -> Self:
        """Matrices skip the check of their size, since `multiply` cuts what is too large."""
        b = self.lift(other)
        if min(self.ndim, b.ndim) < 2:
            return super().matmul(b, c)
        return self.product(b, None if c is None else self.lift(c))

    def product(self, b: Self, c: Self | None) -> Self:
        totals = multiply(self.simulation, self._factor(), b._factor(), None if c is None else c._factor())
        return self.with_parts(totals.astype(self.parts[0].dtype, copy=False))

    def scattered(self, index: Array, terms: Self) -> Self:
        """Atomics add in the tensor's own type, in an order that the seed decides."""
        run, settings = self.simulation, self._settings
        totals = self.parts[0].copy()
        if not run.atomics or not len(index):
            run.used("additions in index order")
            np.add.at(totals, index, terms.parts[0])
            return self.with_parts(totals)
        run.used("seeded atomics")
        touched, bins = np.unique(index, return_inverse=True)
        arithmetic = Arithmetic(settings.storage)
        task = Task("scatter_add", arithmetic, settings.storage, settings.device, len(index))
        rows: Any = terms.rounded(settings.storage).parts[0]
        context = Context(task, run.next_seed())
        totals[touched] = ATOMICS.scatter(rows, bins, totals[touched], Calculator(arithmetic), context)
        return self.with_parts(totals)
