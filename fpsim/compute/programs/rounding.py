"""The array that simulates: every step rounds in one arithmetic, and every sum follows one order."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any, Self

import numpy as np

from fpsim import limits, rng
from fpsim.array.adders.calculator import Calculator, values_of
from fpsim.array.containers import Array, container, finish, with_own_zeros
from fpsim.array.intake.foreign_arrays import as_source
from fpsim.array.intake.sources import Layout, Source
from fpsim.array.rounding.operations import operate
from fpsim.compute import layout_templates as layouts
from fpsim.compute.operations.array_mean import Mean
from fpsim.compute.operations.array_sum import Sum
from fpsim.compute.operations.base import Operation, Progress
from fpsim.compute.operations.matrix_product import Matmul
from fpsim.compute.operations.scatter import ScatterAdd
from fpsim.compute.operations.summation import rounding_key
from fpsim.compute.programs.axes import Shape
from fpsim.compute.programs.base import ProgramArray
from fpsim.compute.settings import Settings
from fpsim.gpu.machine.finished_run import Run
from fpsim.ieee.formats import Format
from fpsim.orders.addition_patterns import adjacent_tree_prefixes
from fpsim.orders.base import Order
from fpsim.orders.cpu import Pairwise
from fpsim.orders.libraries.base import LibraryCall, LibraryKernel, check_operation, library_kernel
from fpsim.orders.products.base import ProductOrder
from fpsim.orders.products.tensor_core import TensorCoreOrder
from fpsim.orders.registry import as_order

# What the other sums follow under an order that only multiplies matrices.
ORDER_BESIDE_PRODUCTS = "pairwise"
# The random streams below this one are a sum's own.
FIRST_STREAM = 16
# An order with no scan of its own adds each prefix of a cumsum afresh, in quadratic time.
LONGEST_PREFIX = 4096


def order_for_sums(order: Order) -> Order:
    """The order of the sums that are not matrix products."""
    return as_order(ORDER_BESIDE_PRODUCTS) if isinstance(order, ProductOrder) else order


@dataclass
class Simulation:
    """One run of a program. Steps and sums are counted, so that each draws its own random bits and schedule.

    `array` takes an input in and `result` takes the answer out. `runs` has the launches of the first sum.
    """

    settings: Settings
    seed: int = 0
    progress: Progress | None = None
    runs: list[Run] = field(default_factory=list)
    steps: int = 0
    sums: int = 0

    def array(self, stored: Array, layout: Layout | None = None) -> RoundingArray:
        """An input, read from storage into the arithmetic. `layout` is how the caller's own array lay in memory."""
        fmt = self.settings.arithmetic.format
        values = stored if fmt.holds(self.settings.storage) else self.operate("convert", stored)
        # A copy of a broadcast array would otherwise take an order in memory that the array never had.
        in_c_order = layout is not None and layout.memory_axes == tuple(range(values.ndim))
        return RoundingArray(np.array(values, dtype=container(fmt), order="C" if in_c_order else "K"), self, layout)

    def result(self, values: Array) -> Array:
        """Values of the arithmetic, rounded once into the result's format."""
        fmt = self.settings.result_format
        if not fmt.holds(self.settings.arithmetic.format):
            values = self.operate("convert", values, fmt=fmt)
        return finish(np.array(values), fmt)

    def operate(self, name: str, *operands: Array, fmt: Format | None = None) -> Array:
        """One elementwise step, rounded into `fmt` if that is given."""
        arithmetic = self.settings.arithmetic if fmt is None else self.settings.arithmetic.replace(format=fmt)
        self.steps += 1
        return operate(name, operands, arithmetic, rounding_key(arithmetic, self.seed, FIRST_STREAM + self.steps))

    def next_seed(self) -> int:
        """The seed of the next sum. The first has the run's own, and so the bits that `reduce` or `matmul` gives."""
        self.sums += 1
        return self.seed if self.sums == 1 else rng.stream(self.seed, rng.Purpose.STEP, self.sums)

    def add_up(self, kind: type[Operation], *inputs: Any, order: Order, **options: Any) -> Array:
        """The values of an operation whose outputs are sums."""
        settings = self.settings
        operation = kind.prepare(
            *inputs, arithmetic=settings.arithmetic, order=order, device=settings.device, **options
        )
        values, runs = operation.solve(self.next_seed(), self.progress)
        self.runs = self.runs or runs
        return np.array(values)


class RoundingArray(ProgramArray):
    def __init__(self, values: Array, simulation: Simulation, layout: Layout | None = None) -> None:
        self.parts = (np.asarray(values),)
        self.simulation = simulation
        self._layout = layout

    @property
    def _settings(self) -> Settings:
        return self.simulation.settings

    @property
    def _sum_order(self) -> Order:
        return order_for_sums(self._settings.order)

    def _source(self) -> Source:
        values = self.parts[0]
        layout = self._layout or Layout.of(values)
        if self._settings.order.on_gpu:
            # A GPU library's order is known only for a contiguous array.
            values = values if Layout.of(values).contiguous else values.copy()
            layout = Layout.of(values)
        return Source(values, self._settings.arithmetic.format, layout, private=True)

    def check_library(self, name: str, axis: Any) -> None:
        check_operation(self._sum_order, name, self._settings.arithmetic.format, {"axis": axis})

    def _by_kernel(self, kernel: LibraryKernel, **options: Any) -> Self:
        arithmetic, source = self._settings.arithmetic, self._source()
        seed = self.simulation.next_seed()
        call = LibraryCall(arithmetic, arithmetic.format, arithmetic.format, self._settings.device, seed, source.layout)
        return self.with_parts(np.array(kernel(call, source.values, **options)))

    def with_parts(self, *parts: Array) -> Self:
        return type(self)(parts[0], self.simulation)

    def constant(self, values: Array) -> Self:
        arithmetic = self._settings.arithmetic
        return self.with_parts(np.array(as_source(values).store(arithmetic.format, saturate=arithmetic.saturate)))

    def apply(self, name: str, *operands: Self) -> Self:
        given = [operand.parts[0] for operand in operands]
        values = self.simulation.operate(name, *given)
        if self._settings.order.follows_memory and not all(x.flags.c_contiguous for x in given):
            values = layouts.laid_out(values, layouts.of_elementwise(given, values.shape))
        return self.with_parts(values)

    def negated(self) -> Self:
        return self.with_parts(with_own_zeros(np.asarray(-self.parts[0]), self._settings.arithmetic.format))

    def over(self, count: float) -> Self:
        return self.with_parts(self.simulation.operate("div", self.parts[0], np.array(count, dtype=np.float64)))

    def rounded(self, fmt: Format) -> Self:
        values = self.parts[0]
        if not fmt.holds(self._settings.arithmetic.format):
            values = self.simulation.operate("convert", self.simulation.operate("convert", values, fmt=fmt))
        return self.with_parts(layouts.laid_out(values, self.parts[0]))

    def sum_over(self, axes: Shape) -> Self:
        return self.with_parts(self.simulation.add_up(Sum, self._source(), axis=axes, order=self._sum_order))

    def mean_over(self, axes: Shape) -> Self:
        return self.with_parts(self.simulation.add_up(Mean, self._source(), axis=axes, order=self._sum_order))

    def variance_over(self, axes: Shape, ddof: float, root: bool) -> Self:
        name = "std" if root else "var"
        self.check_library(name, axes)
        kernel = library_kernel(self._sum_order, name)
        return (
            super().variance_over(axes, ddof, root) if kernel is None else self._by_kernel(kernel, axis=axes, ddof=ddof)
        )

    def sum_of_squares(self, axis: Any, keepdims: bool) -> Self:
        self.check_library("norm", axis)
        return super().sum_of_squares(axis, keepdims)

    def in_blocks(self, block: Callable[[slice], Self], blocks: Sequence[slice], axis: int) -> Self:
        """The blocks' sums share their schedules, as the sums of one batch do. Random bits are fresh in each."""
        simulation, sums = self.simulation, self.simulation.sums

        def under_one_schedule(rows: slice) -> Any:
            if not self._settings.arithmetic.stochastic:
                simulation.sums = sums
            return block(rows)

        return super().in_blocks(under_one_schedule, blocks, axis)

    def cumsum_along(self, axis: int) -> Self:
        self.check_library("cumsum", axis)
        order = self._sum_order
        if (kernel := library_kernel(order, "cumsum")) is not None:
            return self._by_kernel(kernel, axis=axis)
        rows = np.moveaxis(self, axis, 0)  # type: ignore[type-var]
        if order.scans_in_turn:
            totals = rows._scanned()
        elif isinstance(order, Pairwise) and not self._settings.arithmetic.stochastic:
            # The prefixes share their subtrees, unless each draws its own random bits. They still count as sums.
            self.simulation.sums += max(len(rows) - 1, 0)
            totals = self.with_parts(adjacent_tree_prefixes(Calculator(self._settings.arithmetic), rows.parts[0]))
        else:
            limits.check(f"terms in a cumsum in order {order}", len(rows), LONGEST_PREFIX)
            totals = rows.copy()
            for i in range(1, len(rows)):
                totals[i] = rows[: i + 1].sum(0)
        result: Self = np.moveaxis(totals, 0, axis).copy()  # type: ignore[type-var]
        return result

    def _scanned(self) -> Self:
        """The running sums down the first axis, as one chain."""
        if len(self) < 2:
            return self.copy()
        calculator = Calculator(self._settings.arithmetic, self.simulation.next_seed())
        items = calculator.leaves(self.parts[0])
        return self.with_parts(values_of(np.concatenate([items[:1], calculator.scan(items[1:], items[0, ...])])).copy())

    def product(self, b: Self, c: Self | None) -> Self:
        order = self._settings.order
        # A tensor core reads only the storage format, so computed factors are rounded back into it.
        storage = self._settings.storage if isinstance(order, TensorCoreOrder) else None
        inputs = (None if x is None else x._source() for x in (self, b, c))
        # A merge that is not wide keeps its partial sums in the result's format, so the product is written in that.
        narrow = isinstance(order, TensorCoreOrder) and order.merge != "wide"
        written = self._settings.result_format if narrow else None
        values = self.simulation.add_up(Matmul, *inputs, order=order, storage=storage, result_format=written)
        return self.with_parts(values.astype(self.parts[0].dtype, copy=False))

    def scattered(self, index: Array, terms: Self) -> Self:
        """What an element already holds is the first term of its sum."""
        joined: Any = np.concatenate([self, terms])
        values = joined._source()
        bins = np.concatenate([np.arange(self.size), index])
        return self.with_parts(self.simulation.add_up(ScatterAdd, values, bins, size=self.size, order=self._sum_order))
