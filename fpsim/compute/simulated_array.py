"""`asarray`: an array whose every operator rounds, for trying out an algorithm of your own."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from fpsim import rng
from fpsim.array.adapters import as_source
from fpsim.array.adders import Adder, Products
from fpsim.array.calculator import Calculator, values_of, with_values
from fpsim.array.containers import Array, finish, to_bits
from fpsim.array.elementwise import broadcast_shape
from fpsim.array.operands import Operand
from fpsim.array.sources import Layout, Source
from fpsim.compute import products
from fpsim.compute.bounds import unwrapped
from fpsim.compute.problem import Problem
from fpsim.compute.reductions import reduction
from fpsim.errors import InputError, UnsupportedError
from fpsim.ieee.arithmetic import Arithmetic, as_arithmetic
from fpsim.ieee.decimals import shortest

# NumPy functions that only move elements about, and so may run on the items as they are.
_REARRANGING = frozenset(
    "reshape ravel transpose swapaxes moveaxis squeeze expand_dims flip roll take repeat tile broadcast_to "  # noqa: SIM905
    "copy diagonal atleast_1d atleast_2d".split()
)
_JOINING = frozenset(("concatenate", "stack", "vstack", "hstack"))


class SimulatedArray(Operand):
    """Values of one format. Arithmetic on them rounds in one arithmetic, and comparisons give NumPy booleans.

    Whatever cannot be simulated raises UnsupportedError. `numpy.asarray` and `float` read the values out.
    """

    __slots__ = ("_calculator",)

    def __init__(self, items: Any, calculator: Calculator) -> None:
        self._data, self._floating, self._calculator = np.asarray(items), True, calculator

    @property
    def _adder(self) -> Adder:
        return self._calculator

    def _like(self, items: Any) -> SimulatedArray:
        return SimulatedArray(items, self._calculator)

    def _result(self, name: str, data: Array, floating: bool, operands: tuple[Any, ...]) -> Any:
        return self._like(data) if floating else data[()]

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
        values = np.asarray(self)
        return Source(values, self.arithmetic.format, Layout.of(values), private=True)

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
        return unwrapped(to_bits(np.asarray(self), self.arithmetic.format))

    @property
    def T(self) -> SimulatedArray:
        return self._like(self._data.T)

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> Array:
        return np.array(finish(values_of(self._data), self.arithmetic.format), dtype=dtype)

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
        items = self._data[index]
        return self._like(items if np.ndim(items) else np.array(items).copy())

    def __setitem__(self, index: Any, value: Any) -> None:
        self._data[index] = self._items(value)

    def _update(self, result: SimulatedArray) -> SimulatedArray:
        # As in NumPy, an array is updated in place and a scalar is replaced.
        if not self.ndim:
            return result
        self._data[...] = result._data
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
        return self._like(self._data.copy())

    __copy__ = copy

    def reshape(self, *shape: Any) -> SimulatedArray:
        return self._like(self._data.reshape(*shape))

    def ravel(self) -> SimulatedArray:
        return self._like(self._data.ravel())

    def tolist(self) -> Any:
        return np.asarray(self).tolist()

    def astype(self, arithmetic: Any) -> SimulatedArray:
        """The values rounded into another arithmetic. A format name keeps this one's rounding."""
        target = arithmetic if isinstance(arithmetic, Arithmetic) else self.arithmetic.replace(format=arithmetic)
        calculator = Calculator(target, self._calculator.seed)
        keeps_tags = target.stochastic and self.arithmetic.stochastic
        items = self._data if keeps_tags else calculator.leaves(values_of(self._data), part=1)
        return SimulatedArray(np.array(calculator.apply("convert", items)), calculator)

    def fma(self, b: Any, c: Any) -> SimulatedArray:
        """self x b + c with one rounding."""
        result: SimulatedArray = self._operate("fma", self, b, c)
        return result

    def _run(self, problem: Problem, arranged: list[Array], seed: int | None) -> SimulatedArray:
        """A problem's order on these arrays' own items, so that their tags carry through."""
        seed = self._calculator.seed if seed is None else rng.check_seed(seed)
        total = problem.add_up(self._calculator.within(problem.working), lambda _, part: arranged[part], seed)[0]
        values = problem.conclude(values_of(total), seed)
        return self._like(with_values(total.reshape(values.shape), values))

    def _reduce(self, op: str, axis: int | None, **options: Any) -> SimulatedArray:
        seed, array = options.pop("seed"), self._like(np.ascontiguousarray(self._data).reshape(self.shape))
        problem = reduction(array, op=op, axis=axis, arithmetic=self.arithmetic, **options)
        return self._run(problem, [array._data.ravel() if axis is None else np.moveaxis(array._data, axis, 0)], seed)

    def sum(
        self, axis: int | None = None, *, order: Any = "sequential", device: Any = "h100", seed: int | None = None
    ) -> SimulatedArray:
        """The sum in any of `reduce`'s orders. The schedule's seed defaults to the array's."""
        return self._reduce("sum", axis, order=order, device=device, seed=seed)

    def mean(
        self, axis: int | None = None, *, order: Any = "sequential", device: Any = "h100", seed: int | None = None
    ) -> SimulatedArray:
        """The sum, divided by the exact count with one rounding."""
        return self._reduce("mean", axis, order=order, device=device, seed=seed)

    def cumsum(self, axis: int | None = None) -> SimulatedArray:
        """The running sums, left to right."""
        rows = self._data.ravel() if axis is None else np.moveaxis(self._data, axis, 0)
        if len(rows) > 1:
            rows = np.concatenate([rows[:1], self._calculator.scan(rows[1:], rows[0, ...])])
        return self._like(np.moveaxis(rows, 0, axis or 0).copy())

    def _extreme(self, find: Callable[..., Array], axis: int | None) -> SimulatedArray:
        items = self._data.ravel() if axis is None else self._data
        at = find(values_of(items), axis=axis or 0, keepdims=True)
        return self._like(np.take_along_axis(items, at, axis or 0).squeeze(axis or 0))

    def max(self, axis: int | None = None) -> SimulatedArray:
        return self._extreme(np.argmax, axis)

    def min(self, axis: int | None = None) -> SimulatedArray:
        return self._extreme(np.argmin, axis)

    def _matmul(self, a: Any, b: Any) -> SimulatedArray:
        left, right = self._items(a), self._items(b)
        batch, shape = products.result_shapes("matmul", left.shape, right.shape)
        products.check_size(int(np.prod(batch)), left.shape[-1])
        terms = Products(*products.factors("matmul", left, right, batch), fused=True)
        return self._like(
            np.array(self._calculator.fold(terms) if len(terms) else self._calculator.zeros(batch)).reshape(shape)
        )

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
        name = {"amax": "max", "amin": "min"}.get(function.__name__, function.__name__)
        first = args[0] if args else None
        if isinstance(first, SimulatedArray) and not options.keys() & {"out", "dtype"}:
            if name in ("sum", "mean", "cumsum", "max", "min") and len(args) <= 2 and options.keys() <= {"axis"}:
                return getattr(first, name)(*args[1:], **options)
            if name in _REARRANGING:
                return self._like(function(first._data, *args[1:], **options))
            if name in ("shape", "ndim", "size", "argsort", "argmax", "argmin"):
                return function(np.asarray(first), *args[1:], **options)
            if name in ("zeros_like", "ones_like") and len(args) == 1:
                return self._like(self._items(function(np.asarray(first), **options)))
        if name in _JOINING and first is not None and not options.keys() & {"out", "dtype"}:
            return self._like(function([self._items(part) for part in first], *args[1:], **options))
        if name == "where" and len(args) == 3:
            return self._like(np.where(np.asarray(first), self._items(args[1]), self._items(args[2])))
        if name == "dot" and len(args) == 2 and not options and all(1 <= np.ndim(x) <= 2 for x in args):
            return self._matmul(*args)
        raise UnsupportedError(f"this call of numpy.{name} is not simulated, and fpsim will not use the host's instead")


def asarray(values: Any, *, arithmetic: Any, seed: int = 0) -> SimulatedArray:
    """Values rounded once, to nearest-even, into an array whose operators round in `arithmetic`.

    Under stochastic rounding each value carries a tag, so a loop draws fresh random bits at every turn.
    """
    resolved = as_arithmetic(arithmetic)
    calculator = Calculator(resolved, rng.check_seed(seed))
    stored = np.array(as_source(values).store(resolved.format, saturate=resolved.saturate), order="C")
    return SimulatedArray(calculator.leaves(stored), calculator)
