"""`asarray`: an array whose every operator rounds, for trying out an algorithm of your own."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from fpsim import rng
from fpsim.array.adders.base import Adder, Products
from fpsim.array.adders.calculator import Calculator, retagged, values_of, with_values
from fpsim.array.containers import Array, finish, to_bits
from fpsim.array.elementwise import broadcast_shape
from fpsim.array.intake.foreign_arrays import as_source
from fpsim.array.intake.metadata import refuse_masked
from fpsim.array.intake.sources import Layout, Source
from fpsim.array.operands import CHOICES, ROUNDED, Operand
from fpsim.compute import layout_templates as layouts
from fpsim.compute import simulated_functions
from fpsim.compute.draw_history import DrawHistory
from fpsim.compute.operations.array_mean import Mean
from fpsim.compute.operations.array_sum import Sum, arranged
from fpsim.compute.operations.matrix_product import Matmul
from fpsim.compute.programs import composites
from fpsim.compute.programs.axes import Axis, axes_of, kept_shape, merged
from fpsim.compute.simulated_functions import history_of, template_of
from fpsim.errors import InputError, UnsupportedError
from fpsim.ieee.arithmetic import Arithmetic, as_arithmetic
from fpsim.ieee.decimals import shortest
from fpsim.orders.libraries.base import check_operation, library_kernel
from fpsim.orders.registry import as_order


class SimulatedArray(Operand):
    """Values of one format. Arithmetic on them rounds in one arithmetic, and comparisons give NumPy booleans.

    Whatever cannot be simulated raises UnsupportedError. `numpy.asarray` and `float` read the values out.
    """

    __slots__ = ("_calculator", "_history", "_own_template")

    def __init__(self, items: Any, calculator: Calculator) -> None:
        self._data = np.asarray(items)
        self._floating = True
        self._calculator = calculator
        self._history = DrawHistory()
        self._own_template: Array | None = None

    @property
    def _adder(self) -> Adder:
        return self._calculator

    @property
    def _template(self) -> Array:
        """An array laid out as NumPy would lay out this one. The items serve, unless they lie otherwise."""
        return self._data if self._own_template is None else self._own_template

    def _like(self, items: Any, history: DrawHistory, template: Array | None = None) -> SimulatedArray:
        array = SimulatedArray(items, self._calculator)
        array._history = history
        if template is not None and array.ndim:
            plain = template.flags.c_contiguous and array._data.flags.c_contiguous and Layout.of(template).native
            array._own_template = None if plain else template
        return array

    def _moved(self, move: Callable[[Array], Any], index: Any = ()) -> SimulatedArray:
        """The same elements, picked out or rearranged by `move`."""
        items = move(self._data)
        if not isinstance(items, np.ndarray) or not items.ndim:
            return self._like(np.array(items).copy(), self._history.moved(view=False, index=index))
        history = self._history.moved(view=np.may_share_memory(items, self._data), index=index)
        return self._like(items, history, None if self._own_template is None else move(self._own_template))

    def _result(self, name: str, data: Array, floating: bool, operands: tuple[Any, ...]) -> Any:
        if name == "add" and self.arithmetic.stochastic and not data["tag"].all():
            # x + x doubles a tag, so 64 doublings leave 0, which products would then keep for ever.
            data = np.where(data["tag"] == 0, self._items(values_of(data)), data)
        template = layouts.of_elementwise([template_of(x) for x in operands], data.shape) if data.ndim > 1 else None
        if not floating:
            return data[()] if template is None else layouts.laid_out(data, template)
        history = history_of(operands)
        if name not in ROUNDED:
            history.cast = any(x._history.cast for x in operands if isinstance(x, SimulatedArray))
        if self.arithmetic.stochastic and (name in CHOICES or name == "where"):
            options = np.stack([np.broadcast_to(self._items(x), data.shape) for x in operands[-2:]])
            data = history.after_choice(data, options, self._calculator.seed)
        return self._like(data, history, template)

    def _position(self, shape: tuple[int, ...]) -> Array:
        return np.arange(int(np.prod(shape))).reshape(shape)

    def _items(self, operand: Any) -> Array:
        if isinstance(operand, SimulatedArray) and operand.arithmetic != self.arithmetic:
            raise InputError(
                f"one array is in {self.arithmetic} and the other in {operand.arithmetic}; convert one with .astype()"
            )
        return super()._items(operand)

    def _on_floats(self, name: str, items: list[Array]) -> Array:
        if len({x.shape for x in items}) > 1:
            broadcast_shape(*(x.shape for x in items))
        return super()._on_floats(name, items)

    def _as_source(self) -> Source:
        values, layout = np.asarray(self), Layout.of(self._template)
        return Source(values, self.arithmetic.format, layout, private=True)

    @property
    def arithmetic(self) -> Arithmetic:
        return self._calculator.arithmetic

    @property
    def shape(self) -> tuple[int, ...]:
        return self._data.shape

    @property
    def ndim(self) -> int:
        return self._data.ndim

    @property
    def size(self) -> int:
        return self._data.size

    @property
    def bits(self) -> Any:
        """The bit patterns."""
        bits = to_bits(np.asarray(self), self.arithmetic.format)
        return bits if self.ndim else bits.item()

    @property
    def T(self) -> SimulatedArray:
        return self._moved(np.transpose)

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> Array:
        values = finish(values_of(self._data), self.arithmetic.format)
        return np.asarray(layouts.laid_out(values, self._template), dtype=dtype)

    def __float__(self) -> float:
        return float(np.asarray(self).item())

    def __int__(self) -> int:
        return int(float(self))

    def __bool__(self) -> bool:
        return bool(np.asarray(self))

    def __format__(self, spec: str) -> str:
        return format(float(self), spec) if spec else str(self)

    def __str__(self) -> str:
        return str(np.asarray(self)) if self.ndim else shortest(self.bits, self.arithmetic.format)

    def __repr__(self) -> str:
        return f"SimulatedArray({self}, {self.arithmetic})"

    def __len__(self) -> int:
        return len(self._data)

    def __iter__(self) -> Iterator[SimulatedArray]:
        return (self[i] for i in range(len(self)))

    def __getitem__(self, index: Any) -> SimulatedArray:
        refuse_masked(index)
        return self._moved(lambda x: x[index], index)

    def __setitem__(self, index: Any, value: Any) -> None:
        refuse_masked(index)
        self._data[index] = self._items(value)
        if isinstance(value, SimulatedArray):
            self._history.absorb(value._history)

    def _update(self, result: SimulatedArray) -> SimulatedArray:
        # As in NumPy, an array is updated in place and a scalar is replaced.
        if not self.ndim:
            return result
        self._history.cast = False
        self[...] = result
        return self

    def __iadd__(self, other: Any) -> SimulatedArray:  # type: ignore[misc]
        return self._update(self + other)

    def __isub__(self, other: Any) -> SimulatedArray:  # type: ignore[misc]
        return self._update(self - other)

    def __imul__(self, other: Any) -> SimulatedArray:  # type: ignore[misc]
        return self._update(self * other)

    def __itruediv__(self, other: Any) -> SimulatedArray:  # type: ignore[misc]
        return self._update(self / other)

    def copy(self) -> SimulatedArray:
        return self._moved(np.ndarray.copy)

    def __copy__(self) -> SimulatedArray:
        return self._moved(np.copy)

    def reshape(self, *shape: Any) -> SimulatedArray:
        return self._moved(lambda x: x.reshape(*shape))

    def ravel(self) -> SimulatedArray:
        return self._moved(np.ravel)

    def tolist(self) -> Any:
        return np.asarray(self).tolist()

    def astype(self, arithmetic: Any) -> SimulatedArray:
        """The values rounded into another arithmetic. A format name keeps this one's rounding."""
        target = arithmetic if isinstance(arithmetic, Arithmetic) else self.arithmetic.replace(format=arithmetic)
        seed = self._calculator.seed
        history = self._history.moved(view=False)
        items = self._data
        narrows = not target.format.holds(self.arithmetic.format)
        if not target.stochastic:
            items = values_of(items)
            history.cast = False
        elif not self.arithmetic.stochastic:
            tagger = Calculator(target, history.draw(seed, history.place))
            items = tagger.leaves(items, part=1)
            history.cast = narrows
        elif narrows:
            if history.cast:
                items = retagged(items, rng.GOLDEN)
            history.cast = True
        calculator = Calculator(target, seed)
        array = SimulatedArray(np.array(calculator.apply("convert", items)), calculator)
        return array._like(array._data, history, layouts.of_copy(self._template))

    def fma(self, b: Any, c: Any) -> SimulatedArray:
        """self x b + c with one rounding."""
        result: SimulatedArray = self._operate("fma", self, b, c)
        return result

    def _reduced(self, items: Array, axis: Axis, history: DrawHistory) -> SimulatedArray:
        template = None if items.ndim < 2 else layouts.of_reduction(self._template, axes_of(axis, self.shape))
        return self._like(items, history, template)

    def _kept(self, result: SimulatedArray, axis: Axis, keepdims: bool) -> SimulatedArray:
        return result.reshape(kept_shape(axes_of(axis, self.shape), self.shape)) if keepdims else result

    def _reduce(self, kind: type[Sum], axis: Axis, order: Any, device: Any, seed: int | None) -> SimulatedArray:
        """An order run on this array's own items, so that their tags carry through."""
        source, order = self._as_source(), as_order(order)
        if order.on_gpu and not source.layout.contiguous:
            source = self.copy()._as_source()  # A GPU library's order is known only for a contiguous array.
        operation = kind.prepare(source, axis=axis, arithmetic=self.arithmetic, order=order, device=device)
        items = arranged(self._data, operation.settings, source.layout, operation.task.axis)
        schedule = division = self._calculator.seed if seed is None else rng.check_seed(seed)
        total = operation.add_up(self._calculator.within(operation.working), lambda *_: items, schedule)[0]
        history = history_of([self])
        if kind.averages and self.arithmetic.stochastic and seed is None:
            division = history.draw(schedule)
            if division != schedule:
                total = retagged(total, division)  # Averaging a value with itself would only double its tag.
        values = operation.round_result(values_of(total), division)
        return self._reduced(with_values(total.reshape(values.shape), values), axis, history)

    def sum(
        self, axis: Axis = None, *, order: Any = "sequential", device: Any = "h100", seed: int | None = None,
        keepdims: bool = False,
    ) -> SimulatedArray:  # fmt: skip
        """The sum in any of `reduce`'s orders. The schedule's seed defaults to the array's."""
        return self._kept(self._reduce(Sum, axis, order=order, device=device, seed=seed), axis, keepdims)

    def mean(
        self, axis: Axis = None, *, order: Any = "sequential", device: Any = "h100", seed: int | None = None,
        keepdims: bool = False,
    ) -> SimulatedArray:  # fmt: skip
        """The sum, divided by the exact count with one rounding. A `seed` also picks that rounding's bits."""
        return self._kept(self._reduce(Mean, axis, order=order, device=device, seed=seed), axis, keepdims)

    def _over(self, count: float) -> SimulatedArray:
        wide = Calculator(self.arithmetic.replace(format="binary64"), self._calculator.seed)
        divisor = wide.constants(np.array(float(count)), 0)
        return self._like(self._calculator.apply("div", self._data, divisor), history_of([self]))

    def var(self, axis: Axis = None, *, ddof: float = 0, keepdims: bool = False, **summing: Any) -> SimulatedArray:
        """The variance in two passes. `summing` is `order`, `device` and `seed`, as for `sum`."""
        order = as_order(summing.get("order", "sequential"))
        check_operation(order, "var", self.arithmetic.format, {"axis": axis})
        if library_kernel(order, "var") is not None:
            raise UnsupportedError("that library has its own variance, which fpsim.evaluate('var', x) simulates")
        variance = composites.two_pass_variance(self, axis, ddof, SimulatedArray._over, **summing)
        return self._kept(variance, axis, keepdims)

    def std(self, axis: Axis = None, *, ddof: float = 0, keepdims: bool = False, **summing: Any) -> SimulatedArray:
        root: SimulatedArray = self._operate("sqrt", self.var(axis, ddof=ddof, keepdims=keepdims, **summing))
        return root

    def sum_of_squares(self, axis: Axis, keepdims: bool) -> Any:
        return (self * self).sum(axis, keepdims=keepdims)

    def dot(self, other: Any) -> Any:
        return composites.dot(self, other)

    def cumsum(self, axis: int | None = None) -> SimulatedArray:
        """The running sums, left to right."""
        rows = self._data.ravel() if axis is None else np.moveaxis(self._data, axis, 0)
        if len(rows) > 1:
            rows = np.concatenate([rows[:1], self._calculator.scan(rows[1:], rows[0, ...])])
        items = np.moveaxis(rows, 0, axis or 0).copy()
        template = None if axis is None else layouts.of_elementwise([self._template], self.shape)
        return self._like(items, history_of([self]), template)

    def _extreme(self, find: Callable[..., Array], axis: Axis) -> SimulatedArray:
        if isinstance(axis, tuple):
            rows: SimulatedArray = merged(self, axes_of(axis, self.shape))
            return rows._extreme(find, -1)
        items = self._data.ravel() if axis is None else self._data
        at = find(values_of(items), axis=axis or 0, keepdims=True)
        chosen = np.take_along_axis(items, at, axis or 0).squeeze(axis or 0)
        history = self._history.moved(view=False)
        if self.arithmetic.stochastic:
            chosen = history.after_choice(chosen, np.moveaxis(items, axis or 0, 0), self._calculator.seed)
        return self._reduced(chosen, axis, history)

    def max(self, axis: Axis = None, *, keepdims: bool = False) -> SimulatedArray:
        return self._kept(self._extreme(np.argmax, axis), axis, keepdims)

    def min(self, axis: Axis = None, *, keepdims: bool = False) -> SimulatedArray:
        return self._kept(self._extreme(np.argmin, axis), axis, keepdims)

    def _matmul(self, a: Any, b: Any) -> SimulatedArray:
        left, right = self._items(a), self._items(b)
        batch, shape = Matmul.checked_shapes(left.shape, right.shape)
        terms = Products(*Matmul.factors(left, right, batch), fused=True)
        total = self._calculator.fold(terms) if len(terms) else self._calculator.zeros(batch)
        return self._like(np.array(total, order="C").reshape(shape), history_of([a, b]))

    def __matmul__(self, other: Any) -> SimulatedArray:
        """The matrix product, added left to right with fused multiply-adds."""
        return self._matmul(self, other)

    def __rmatmul__(self, other: Any) -> SimulatedArray:
        return self._matmul(other, self)

    def __array_ufunc__(self, ufunc: Any, method: str, *inputs: Any, **options: Any) -> Any:
        if ufunc is np.matmul and not options:
            return self._matmul(*inputs)
        return super().__array_ufunc__(ufunc, method, *inputs, **options)

    def __array_function__(self, function: Any, types: Any, args: tuple[Any, ...], options: dict[str, Any]) -> Any:
        return simulated_functions.dispatch(self, function, args, options)


def asarray(values: Any, *, arithmetic: Any, seed: int = 0) -> SimulatedArray:
    """Values rounded once, to nearest-even, into an array whose operators round in `arithmetic`.

    It is a copy, but sums in a library's order see the input's layout in memory. Under stochastic rounding each
    value carries a tag, so a loop draws fresh random bits at every turn.
    """
    resolved = as_arithmetic(arithmetic)
    seed = rng.check_seed(seed)
    source = as_source(values)
    stored = np.array(source.store(resolved.format, saturate=resolved.saturate), order="C")
    history = history_of([values])
    again = isinstance(values, SimulatedArray) and resolved.stochastic
    tagger = Calculator(resolved, history.draw(seed) if again else seed)
    array = SimulatedArray(tagger.leaves(stored), Calculator(resolved, seed))
    template = template_of(values if isinstance(values, np.ndarray | SimulatedArray) else source)
    return array._like(
        array._data, history, template if source.format == resolved.format else layouts.of_copy(template)
    )
