"""`ProgramArray`: NumPy's operators, methods and functions, written once over a few primitives."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NoReturn, Self

import numpy as np

from fpsim.array.containers import Array
from fpsim.array.elementwise import broadcast_shape
from fpsim.array.intake.foreign_arrays import as_source
from fpsim.compute.programs import composites, functions, ufuncs
from fpsim.compute.programs.axes import Shape, axes_of, count_along, kept_shape, merged, one_axis
from fpsim.errors import InputError, UnsupportedError
from fpsim.ieee.formats import Format, as_format


def _operator(name: str, reflected: bool = False) -> Callable[..., Any]:
    def method(self: ProgramArray, *others: Any) -> Any:
        return ufuncs.call(self, name, *((*others, self) if reflected else (self, *others)))

    return method


def _in_place(name: str) -> Callable[..., Any]:
    def method(self: ProgramArray, other: Any) -> Any:
        result = ufuncs.call(self, name, self, other)
        if not self.ndim:  # As in NumPy, an array is updated and a scalar is replaced.
            return result
        self[...] = result
        return self

    return method


def _leaves(how: str, advice: str) -> NoReturn:
    raise UnsupportedError(f"{how} leaves the simulated array, so what follows would not be simulated; {advice}")


class ProgramArray(ABC):
    """An array of real numbers, held as `parts`: plain arrays of one shape, of which the first has the values.

    A subclass supplies the abstract primitives. Their operands are of its own type and have been checked, and
    their results share no memory with them. Elements move by moving every part alike. Comparisons and indices
    are plain NumPy arrays.
    """

    parts: tuple[Array, ...]

    # The primitives

    @abstractmethod
    def with_parts(self, *parts: Array) -> Self:
        """An array of this kind, with these parts."""

    @abstractmethod
    def constant(self, values: Array) -> Self:
        """Numbers that the program supplies, given in float32 or float64."""

    @abstractmethod
    def apply(self, name: str, *operands: Self) -> Self:
        """add, sub, mul, div, sqrt, fma or an elementary function, of operands that broadcast."""

    @abstractmethod
    def sum_over(self, axes: Shape) -> Self:
        """The sum over these axes, which are in increasing order."""

    @abstractmethod
    def cumsum_along(self, axis: int) -> Self:
        """The running sums."""

    @abstractmethod
    def product(self, b: Self, c: Self | None) -> Self:
        """self @ b + c. Both factors have at least two axes, and c has the result's shape."""

    # Primitives that have a default

    def negated(self) -> Self:
        """-self. By default only the first part has a sign."""
        return self.with_parts(-self.parts[0], *(part.copy() for part in self.parts[1:]))

    def compared(self, name: str, other: Self) -> Array:
        """One of NumPy's six comparisons."""
        return np.asarray(getattr(np, name)(self.parts[0], other.parts[0]))

    def stepped(self, name: str) -> Self:
        """NumPy's sign, or one of its roundings to a whole number."""
        return self.constant(np.asarray(getattr(np, name)(self.parts[0])))

    def over(self, count: float) -> Self:
        """self / count, where the format need not hold the count."""
        return self.apply("div", self, self.lift(count))

    def mean_over(self, axes: Shape) -> Self:
        return self.sum_over(axes).over(count_along(axes, self.shape))

    def variance_over(self, axes: Shape, ddof: float, root: bool) -> Self:
        """The variance, or its square root."""
        variance: Self = composites.two_pass_variance(self, axes, ddof, type(self).over)
        return self.apply("sqrt", variance) if root else variance

    def check_library(self, name: str, axis: Any) -> None:  # noqa: B027
        """Refuse an operation that the library whose order is simulated computes in a way of its own."""

    def sum_of_squares(self, axis: Any, keepdims: bool) -> Self:
        """What a norm takes the root of."""
        return self.apply("mul", self, self).sum(axis, keepdims=keepdims)

    def in_blocks(self, block: Callable[[slice], Self], blocks: Sequence[slice], axis: int) -> Self:
        """A result that is computed a block at a time along one axis, so that no step is larger than a block."""
        if len(blocks) == 1:
            return block(blocks[0])
        return self.joined(lambda *parts: np.concatenate(parts, axis), *map(block, blocks))

    def largest(self) -> Self:
        """The maximum along the last axis."""
        at = np.argmax(self.parts[0], axis=-1, keepdims=True)
        return self.moved(lambda part: np.take_along_axis(part, at, -1)[..., 0])

    def rounded(self, fmt: Format) -> Self:
        """The values after a stay in `fmt`. An array that does not round has nothing to do."""
        return self.copy()

    def mixed(self) -> Self:
        """The same values, about to meet weights of both signs. That matters to an array that carries errors."""
        return self

    def scattered(self, index: Array, terms: Self) -> Self:
        """A copy of this 1-D array, with terms[i] added to element index[i]."""
        result: Self = composites.scatter_in_turns(self, index, terms)
        return result

    # Moving elements

    def lift(self, operand: Any) -> Self:
        """Any operand as an array of this kind."""
        if isinstance(operand, type(self)):
            return operand
        if isinstance(operand, list | tuple) and any(isinstance(item, ProgramArray) for item in operand):
            return self.joined(lambda *parts: np.stack(parts), *operand)
        return self.constant(as_source(operand).values)

    def moved(self, move: Callable[[Array], Any]) -> Self:
        """The same elements, picked out or rearranged by `move`."""
        return self.with_parts(*(np.asarray(move(part), dtype=part.dtype) for part in self.parts))

    def joined(self, join: Callable[..., Any], *operands: Any) -> Self:
        """Elements of several arrays, put together by `join`, which takes one plain array for each."""
        groups = zip(*(self.lift(operand).parts for operand in operands), strict=True)
        return self.with_parts(*(np.asarray(join(*group)) for group in groups))

    def chosen(self, condition: Any, a: Any, b: Any) -> Self:
        """numpy.where."""
        mask = condition != 0 if isinstance(condition, ProgramArray) else np.asarray(condition)
        a, b = self.lift(a), self.lift(b)
        broadcast_shape(mask.shape, a.shape, b.shape)
        return self.joined(lambda left, right: np.where(mask, left, right), a, b)

    @property
    def shape(self) -> Shape:
        return self.parts[0].shape

    @property
    def ndim(self) -> int:
        return self.parts[0].ndim

    @property
    def size(self) -> int:
        return self.parts[0].size

    @property
    def T(self) -> Self:
        return self.transpose()

    @property
    def mT(self) -> Self:
        return self.swapaxes(-1, -2)

    def __len__(self) -> int:
        return len(self.parts[0])

    def __iter__(self) -> Iterator[Self]:
        return (self[i] for i in range(len(self)))

    def __getitem__(self, index: Any) -> Self:
        return self.moved(lambda part: part[index])

    def __setitem__(self, index: Any, value: Any) -> None:
        for part, new in zip(self.parts, self.lift(value).parts, strict=True):
            part[index] = new[()]

    def copy(self) -> Self:
        return self.moved(np.ndarray.copy)

    __copy__ = copy

    def reshape(self, *shape: Any) -> Self:
        return self.moved(lambda part: part.reshape(*shape))

    def ravel(self) -> Self:
        return self.moved(np.ravel)

    def flatten(self) -> Self:
        return self.moved(np.ndarray.flatten)

    def transpose(self, *axes: Any) -> Self:
        return self.moved(lambda part: part.transpose(*axes))

    def swapaxes(self, first: int, second: int) -> Self:
        return self.moved(lambda part: part.swapaxes(first, second))

    def squeeze(self, axis: Any = None) -> Self:
        return self.moved(lambda part: part.squeeze(axis))

    def astype(self, fmt: Any) -> Self:
        """The values rounded into a format. Later operations still round in the program's arithmetic."""
        return self.rounded(as_format(fmt))

    # Reductions and products

    def _reduced(self, reduce: Callable[[Shape], Self], axis: Any, keepdims: bool) -> Self:
        axes = axes_of(axis, self.shape)
        result = reduce(axes)
        return result.reshape(kept_shape(axes, self.shape)) if keepdims else result

    def sum(self, axis: Any = None, *, keepdims: bool = False) -> Self:
        return self._reduced(self.sum_over, axis, keepdims)

    def mean(self, axis: Any = None, *, keepdims: bool = False) -> Self:
        return self._reduced(self.mean_over, axis, keepdims)

    def var(self, axis: Any = None, *, ddof: float = 0, keepdims: bool = False) -> Self:
        return self._reduced(lambda axes: self.variance_over(axes, ddof, root=False), axis, keepdims)

    def std(self, axis: Any = None, *, ddof: float = 0, keepdims: bool = False) -> Self:
        return self._reduced(lambda axes: self.variance_over(axes, ddof, root=True), axis, keepdims)

    def max(self, axis: Any = None, *, keepdims: bool = False) -> Self:
        if not count_along(axes_of(axis, self.shape), self.shape):
            raise InputError(f"an empty axis has no largest or smallest element, and the shape is {self.shape}")
        return self._reduced(lambda axes: merged(self, axes).largest(), axis, keepdims)

    def min(self, axis: Any = None, *, keepdims: bool = False) -> Self:
        return self.negated().max(axis, keepdims=keepdims).negated()

    def argmax(self, axis: int | None = None, *, keepdims: bool = False) -> Any:
        return np.argmax(self.parts[0], axis, keepdims=keepdims)

    def argmin(self, axis: int | None = None, *, keepdims: bool = False) -> Any:
        return np.argmin(self.parts[0], axis, keepdims=keepdims)

    def cumsum(self, axis: int | None = None) -> Self:
        return self.ravel().cumsum_along(0) if axis is None else self.cumsum_along(one_axis(axis, self.shape))

    def matmul(self, other: Any, c: Any = None) -> Self:
        """self @ other + c, with NumPy's rules for shapes. c joins each sum, as a bias does."""
        a, b = self, self.lift(other)
        batch, shape = composites.product_shapes(a.shape, b.shape)
        if c is not None:
            c = self.lift(c)
            if broadcast_shape(c.shape, shape) != shape:
                raise InputError(f"c has shape {c.shape}, which does not fit a result of shape {shape}")
            c = c.moved(lambda part: np.broadcast_to(part, shape).reshape(batch))
        rows = a if a.ndim > 1 else a[None]
        columns = b if b.ndim > 1 else b[:, None]
        return rows.product(columns, c).reshape(shape)

    def dot(self, other: Any) -> Any:
        return composites.dot(self, self.lift(other))

    def clip(self, low: Any = None, high: Any = None) -> Any:
        return composites.clip(self, low, high)

    # NumPy's protocols

    def __array_ufunc__(self, ufunc: Any, method: str, *inputs: Any, **options: Any) -> Any:
        return ufuncs.dispatch(self, ufunc.__name__, method, inputs, options)

    def __array_function__(self, function: Any, types: Any, args: tuple[Any, ...], options: dict[str, Any]) -> Any:
        return functions.dispatch(self, function, args, options)

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> NoReturn:
        _leaves("numpy.asarray or numpy.array", "use the argument as it is, and numpy.stack to join arrays")

    def __float__(self) -> NoReturn:
        _leaves(
            "float(), a math function or a store into a plain array",
            "use NumPy's functions, and numpy.zeros_like(x, shape=...) for a new array",
        )

    def item(self) -> NoReturn:
        _leaves("int(), item() or tolist()", "keep the value as an array")

    __int__ = tolist = item

    def __bool__(self) -> bool:
        return bool(self != 0)

    def __repr__(self) -> str:
        return f"{type(self).__name__}({self.parts[0]})"

    __add__, __radd__, __iadd__ = _operator("add"), _operator("add", True), _in_place("add")
    __sub__, __rsub__, __isub__ = _operator("subtract"), _operator("subtract", True), _in_place("subtract")
    __mul__, __rmul__, __imul__ = _operator("multiply"), _operator("multiply", True), _in_place("multiply")
    __truediv__, __rtruediv__, __itruediv__ = _operator("divide"), _operator("divide", True), _in_place("divide")
    __pow__, __rpow__, __ipow__ = _operator("power"), _operator("power", True), _in_place("power")
    __matmul__, __rmatmul__ = _operator("matmul"), _operator("matmul", True)
    __lt__, __le__ = _operator("less"), _operator("less_equal")
    __gt__, __ge__ = _operator("greater"), _operator("greater_equal")
    __eq__, __ne__ = _operator("equal"), _operator("not_equal")
    __neg__, __pos__, __abs__ = _operator("negative"), _operator("positive"), _operator("absolute")
    __hash__ = None  # type: ignore[assignment]
    # NumPy has no function for these.
    fma, erf, rsqrt = _operator("fma"), _operator("erf"), _operator("rsqrt")
