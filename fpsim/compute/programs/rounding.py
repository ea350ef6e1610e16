"""The array that simulates: every step rounds in one arithmetic, and every sum follows one order.

`evaluate` runs a program on it, and `fpsim.asarray` hands it to the user as a `SimulatedArray`.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, Self

import numpy as np

from fpsim import limits
from fpsim.array.adders.base import Products
from fpsim.array.adders.calculator import Calculator, values_of
from fpsim.array.containers import Array, container, finish, spacing, with_own_zeros
from fpsim.array.intake.foreign_arrays import as_source
from fpsim.array.intake.sources import Layout, Source
from fpsim.compute.operations.array_mean import Mean
from fpsim.compute.operations.array_sum import Sum
from fpsim.compute.operations.matrix_product import Matmul
from fpsim.compute.operations.scatter import ScatterAdd
from fpsim.compute.programs import layouts
from fpsim.compute.programs.axes import Shape
from fpsim.compute.programs.base import ProgramArray
from fpsim.compute.programs.double import on_host
from fpsim.compute.programs.precise import PreciseArray
from fpsim.compute.programs.simulation import Simulation
from fpsim.compute.programs.special_functions import SPECIAL_FUNCTIONS
from fpsim.compute.settings import Settings
from fpsim.errors import no_model
from fpsim.ieee.formats import BINARY64, Format
from fpsim.orders.addition_patterns import adjacent_tree_prefixes
from fpsim.orders.base import Order
from fpsim.orders.cpu import Pairwise, Sequential
from fpsim.orders.libraries.base import LibraryCall, LibraryKernel, LibraryOrder, check_operation, library_kernel
from fpsim.orders.libraries.numpy_sum import NumPySum
from fpsim.orders.products.base import ProductOrder
from fpsim.orders.products.tensor_core import TensorCoreOrder
from fpsim.orders.registry import as_order

# What the other sums follow under an order that only multiplies matrices.
ORDER_BESIDE_PRODUCTS = "pairwise"
# An order with no scan of its own adds each prefix of a cumsum afresh, in quadratic time.
LONGEST_PREFIX = 4096
# Factors whose sizes multiply to no more than this need no tiles.
SMALL_PRODUCT = 2**20
# Far more than the relative error of a special function in NumPy or SciPy.
HOST_ERROR = 2.0**-42


def order_for_sums(order: Order) -> Order:
    """The order of the sums that are not matrix products."""
    return as_order(ORDER_BESIDE_PRODUCTS) if isinstance(order, ProductOrder) else order


def _special_value(name: str, operands: list[Array], fmt: Format) -> Array:
    """A special function in float64. It is mpmath's wherever the host's error could change its rounding into `fmt`."""
    operands = list(np.broadcast_arrays(*(np.asarray(x, np.float64) for x in operands)))
    values = np.array(on_host(name, *operands))
    with np.errstate(all="ignore"):
        # Each rounding mode turns at a multiple of half the spacing.
        halves = 2 * np.abs(values) / spacing(values, fmt)
        doubtful = np.abs(halves - np.rint(halves)) < HOST_ERROR * halves
    if doubtful.any():
        precise = [PreciseArray.of(x[doubtful], 2 * BINARY64.precision) for x in operands]
        values[doubtful] = precise[0].apply(name, *precise).parts[0]
    return values


class RoundingArray(ProgramArray):
    """The one part holds values of the arithmetic's format. layouts.py says what a `template` is for."""

    def __init__(self, values: Array, simulation: Simulation, template: Array | None = None) -> None:
        self.parts = (np.asarray(values),)
        self.simulation = simulation
        self._template = template

    @classmethod
    def of(cls, stored: Array, source: Source, simulation: Simulation) -> Self:
        """An input, read from storage into the arithmetic, and laid out as its `source` was."""
        storage, fmt = simulation.settings.storage, simulation.settings.arithmetic.format
        values = np.asarray(simulation.converted(stored, storage, fmt), container(fmt))
        # Converting an array into another type would close its gaps.
        return cls._lying_as(values, source.layout, simulation, gaps=source.format == storage)

    @classmethod
    def _lying_as(cls, values: Array, layout: Layout, simulation: Simulation, gaps: bool = True) -> Self:
        """A copy of the values that has this layout, or carries it as a template."""
        strides = tuple(stride // values.itemsize for stride in values.strides)
        already = values.size < 2 or (values.flags.forc and layout.native and layout.strides == strides)
        if already or not simulation.keeps_layouts:
            return cls(np.array(values), simulation)
        template = layouts.template_for(layout)
        dense = layout.contiguous and layout.native
        return cls(layouts.laid_out(values, template), simulation, template if gaps and not dense else None)

    @property
    def _settings(self) -> Settings:
        return self.simulation.settings

    @property
    def _sum_order(self) -> Order:
        return order_for_sums(self._settings.order)

    # Layouts in memory

    @property
    def _in_memory(self) -> Array:
        """An array that lies as NumPy's would."""
        return self.parts[0] if self._template is None else self._template

    @property
    def _reduces_as_numpy(self) -> bool:
        """Whether sums and running sums keep their operand's order of axes in memory. PyTorch's are in C order."""
        order = self._settings.order
        other_library = isinstance(order, LibraryOrder) and order.follows_memory and not isinstance(order, NumPySum)
        return self.simulation.keeps_layouts and not other_library and not self._in_memory.flags.c_contiguous

    def moved(self, move: Callable[[Array], Any]) -> Self:
        result = super().moved(move)
        if self._template is not None and result.ndim:
            result._template = move(self._template)
        return result

    def _elementwise(self, result: Any, operands: Sequence[Any]) -> Any:
        if result.ndim < 2 or not self.simulation.keeps_layouts:
            return result
        templates = [x._in_memory if isinstance(x, RoundingArray) else x for x in operands]
        if all(template.flags.c_contiguous for template in templates):
            return result
        template = layouts.of_elementwise(templates)
        if isinstance(result, np.ndarray):
            return layouts.laid_out(result, template)
        return self.with_parts(layouts.laid_out(result.parts[0], template))

    def _reduction(self, result: Self, axes: Shape) -> Self:
        if result.ndim < 2 or not self._reduces_as_numpy:
            return result
        return self.with_parts(layouts.laid_out(result.parts[0], layouts.of_reduction(self._in_memory, axes)))

    def _source(self) -> Source:
        """The values as the input of a sum."""
        values, layout = self.parts[0], Layout.of(self._in_memory)
        if self._settings.order.on_gpu and not layout.contiguous:
            values = values.copy()  # A GPU library's order is known only for a contiguous array.
            layout = Layout.of(values)
        return Source(values, self._settings.arithmetic.format, layout, private=True)

    # The primitives

    def check_library(self, name: str, axis: Any) -> None:
        check_operation(self._sum_order, name, self._settings.arithmetic.format, {"axis": axis})

    def _library_call(self, source: Source, seed: int) -> LibraryCall:
        arithmetic = self._settings.arithmetic
        return LibraryCall(arithmetic, arithmetic.format, arithmetic.format, self._settings.device, seed, source.layout)

    def _by_kernel(self, kernel: LibraryKernel, **options: Any) -> Self:
        source = self._source()
        call = self._library_call(source, self.simulation.next_seed())
        return self.with_parts(np.array(kernel(call, source.values, **options)))

    def with_parts(self, *parts: Array) -> Self:
        return type(self)(parts[0], self.simulation)

    def constant(self, values: Any) -> Self:
        arithmetic, source = self._settings.arithmetic, as_source(values)
        stored = source.store(arithmetic.format, saturate=arithmetic.saturate)
        return self._lying_as(stored, source.layout, self.simulation)

    def _outside(self, operand: Any) -> Self:
        """Text and fractions are rounded once, and not by way of float64."""
        return self.constant(operand)

    def apply(self, name: str, *operands: Self) -> Self:
        values = [operand.parts[0] for operand in operands]
        if name in SPECIAL_FUNCTIONS:
            name, values = "convert", [_special_value(name, values, self._settings.arithmetic.format)]
        return self.with_parts(self.simulation.operate(name, *values))

    def _narrowed(self, fmt: Format | None, in_turn: bool) -> Self:
        arithmetic, order = self._settings.arithmetic, Sequential() if in_turn else self._settings.order
        if fmt is not None and not fmt.holds(arithmetic.format):
            arithmetic = arithmetic.replace(format=fmt)
        formats: dict[str, Any] = dict.fromkeys(("storage", "result_format"), arithmetic.format)
        return type(self)(np.zeros(()), self.simulation.changed(arithmetic=arithmetic, order=order, **formats))

    def _adopted(self, other: ProgramArray) -> Self:
        assert isinstance(other, RoundingArray)
        fmt = self._settings.arithmetic.format
        values = self.simulation.converted(other.parts[0], other._settings.arithmetic.format, fmt)
        return self.with_parts(np.asarray(values, container(fmt)))

    def arrival_order(self, count: int) -> Array:
        """Warps finish as those of the order `atomic` do, and a warp's lanes in turn."""
        if not count:
            return np.arange(0)
        device = self._settings.device
        atomics = Sum.prepare(np.zeros(count, np.float32), order="atomic", device=device)
        warps = atomics.solve(self.simulation.next_seed())[1][0].schedule.warp_order
        threads = (warps[:, None].astype(np.intp) * device.warp_size + np.arange(device.warp_size)).ravel()
        return np.asarray(threads[threads < count])

    def negated(self) -> Self:
        return self.with_parts(with_own_zeros(np.asarray(-self.parts[0]), self._settings.arithmetic.format))

    def smallest(self) -> Self:
        return self._along_rows(self.parts[0].argmin(-1))

    def stepped(self, name: str) -> Self:
        """The results need no rounding, unless the format lacks 1 or its largest value is no whole number."""
        fmt = self._settings.arithmetic.format
        if fmt.max_exponent < fmt.precision or fmt.min_exponent > 0:
            return super().stepped(name)
        return self.with_parts(finish(getattr(np, name)(self.parts[0]), fmt))

    def over(self, count: float) -> Self:
        return self.with_parts(self.simulation.operate("div", self.parts[0], np.array(count, dtype=np.float64)))

    def rounded(self, fmt: Format) -> Self:
        values = self.parts[0]
        if not fmt.holds(self._settings.arithmetic.format):
            values = self.simulation.operate("convert", self.simulation.operate("convert", values, fmt=fmt))
        return self.with_parts(layouts.laid_out(values, self._in_memory))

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

    def norm(self, axis: Any, keepdims: bool) -> Self:
        self.check_library("norm", axis)
        if (kernel := library_kernel(self._sum_order, "norm")) is None:
            return super().norm(axis, keepdims)
        return self._reduced(lambda axes: self._by_kernel(kernel, axis=axes), axis, keepdims)

    def in_blocks(self, block: Callable[[slice], Self], blocks: Sequence[slice], axis: int) -> Self:
        """The blocks' sums share their schedules, as the sums of one batch do. Random bits are fresh in each."""
        sums = self.simulation.counter.sums

        def under_one_schedule(rows: slice) -> Any:
            if not self._settings.arithmetic.stochastic:
                self.simulation.counter.sums = sums
            return block(rows)

        return super().in_blocks(under_one_schedule, blocks, axis)

    def cumsum_along(self, axis: int) -> Self:
        self.check_library("cumsum", axis)
        order = self._sum_order
        if isinstance(order, LibraryOrder) and (kernel := order.kernel("cumsum")) is not None:
            if order.kernel_is_seeded("cumsum", self._library_call(self._source(), 0), {"axis": axis}):
                reason = "it varies from run to run, so evaluate the operation cumsum alone"
                raise no_model(order.name, "the cumsum of one long row inside a function", reason)
            return self._by_kernel(kernel, axis=axis)
        rows = np.moveaxis(self.parts[0], axis, 0)
        if len(rows) < 2:
            totals = rows
        elif order.scans_in_turn:
            calculator = Calculator(self._settings.arithmetic, self.simulation.next_seed())
            items = calculator.leaves(rows)
            totals = values_of(np.concatenate([items[:1], calculator.scan(items[1:], items[0, ...])]))
        elif isinstance(order, Pairwise) and not self._settings.arithmetic.stochastic:
            # The prefixes share their subtrees, unless each draws its own random bits. They still count as sums.
            self.simulation.counter.sums += len(rows) - 1
            totals = adjacent_tree_prefixes(Calculator(self._settings.arithmetic), rows)
        else:
            limits.check(f"terms in a cumsum in order {order}", len(rows), LONGEST_PREFIX)
            totals = rows.copy()
            for i in range(1, len(rows)):
                totals[i] = self.with_parts(rows[: i + 1]).sum(0).parts[0]
        result = self.with_parts(np.moveaxis(totals, 0, axis).copy())
        return self._elementwise(result, [self]) if self._reduces_as_numpy else result

    def _chained_product(self, b: Self) -> Self:
        """`product` in the sequential order. A small one takes less time this way than `Matmul` takes to prepare."""
        calculator = Calculator(self._settings.arithmetic, self.simulation.next_seed())
        rows, columns = Matmul.factors(self.parts[0], b.parts[0], max(self.shape, b.shape, key=len))
        total = calculator.fold(Products(calculator.leaves(rows, 0), calculator.leaves(columns, 1), fused=True))
        return self.with_parts(np.array(finish(values_of(total), calculator.arithmetic.format), order="C"))

    def product(self, b: Self, c: Self | None) -> Self:
        order = self._settings.order
        if type(order) is Sequential and c is None and 0 < self.size * b.size <= SMALL_PRODUCT:
            return self._chained_product(b)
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
