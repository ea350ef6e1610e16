"""`ProgramArray`: the one class that imitates a NumPy array, in terms of a few primitives.

A program such as `np.exp(x) / np.exp(x).sum()` is written once. NumPy hands each call to its operand, and the methods
here turn it into primitives: `apply("exp")`, `sum_over` and `apply("div")`. What those do depends on the subclass. One
rounds, another computes in mpmath, and another estimates rounding noise.
"""

from __future__ import annotations

import inspect
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from functools import cache
from typing import Any, NoReturn, Self

import numpy as np

from fpsim.array.containers import Array
from fpsim.array.elementwise import broadcast_shape
from fpsim.array.intake.foreign_arrays import as_source
from fpsim.array.intake.metadata import refuse_masked
from fpsim.compute.programs import numpy_composites
from fpsim.compute.programs import numpy_primitives as names
from fpsim.compute.programs.axes import Shape, axes_of, count_along, kept_shape, merged, one_axis
from fpsim.compute.programs.einsum import einsum
from fpsim.errors import InputError, UnsupportedError
from fpsim.ieee.formats import Format, as_format

_signature = cache(inspect.signature)


def _operator(name: str, reflected: bool = False) -> Callable[..., Any]:
    def method(self: ProgramArray, *others: Any) -> Any:
        return self._ufunc(name, *((*others, self) if reflected else (self, *others)))

    return method


def _in_place(name: str) -> Callable[..., Any]:
    def method(self: ProgramArray, other: Any) -> Any:
        result = self._ufunc(name, self, other)
        if not self.ndim:  # As in NumPy, an array is updated and a scalar is replaced.
            return result
        self[...] = result
        return self

    return method


def _leaves(how: str, advice: str) -> NoReturn:
    raise UnsupportedError(f"{how} leaves the simulated array, so what follows would not be simulated; {advice}")


def _not_simulated(what: str) -> UnsupportedError:
    return UnsupportedError(f"{what} is not simulated, and fpsim will not use the host's instead")


def _holds_arrays(items: Any) -> bool:
    """Whether this is a list with a `ProgramArray` in it, at most two deep."""
    rows = [row for row in items if isinstance(row, list | tuple)]
    return any(isinstance(item, ProgramArray) for row in (items, *rows) for item in row)


class ProgramArray(ABC):
    """An array of real numbers, held as `parts`: plain arrays of one shape. The first has the values, and any others
    have what a subclass keeps beside each, such as its digits in mpmath or its estimated error.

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
        """The variance in two passes, or its square root: the mean first, and then the squared distances from it."""
        centred = self - self.mean(axes, keepdims=True)
        variance: Self = (centred * centred).sum(axes).over(max(count_along(axes, self.shape) - ddof, 0))
        return self.apply("sqrt", variance) if root else variance

    def check_library(self, name: str, axis: Any) -> None:  # noqa: B027
        """Refuse an operation that the library whose order is simulated computes in a way of its own."""

    def sum_of_squares(self, axis: Any, keepdims: bool) -> Self:
        """What a norm takes the root of."""
        total: Self = (self * self).sum(axis, keepdims=keepdims)
        return total

    def norm(self, axis: Any, keepdims: bool) -> Self:
        """The Euclidean norm."""
        return self.apply("sqrt", self.sum_of_squares(axis, keepdims))

    def in_blocks(self, block: Callable[[slice], Self], blocks: Sequence[slice], axis: int) -> Self:
        """A result that is computed a block at a time along one axis, so that no step is larger than a block."""
        if len(blocks) == 1:
            return block(blocks[0])
        return self.joined(lambda *parts: np.concatenate(parts, axis), *map(block, blocks))

    def largest(self) -> Self:
        """The maximum along the last axis."""
        return self._along_rows(self.parts[0].argmax(-1))

    def smallest(self) -> Self:
        return self.negated().largest().negated()

    def _along_rows(self, places: Array) -> Self:
        """The element at its own place in each row along the last axis."""
        at = (*np.indices(places.shape, sparse=True), places) if places.ndim else places
        return self.with_parts(*[np.asarray(part[at], part.dtype) for part in self.parts])

    def rounded(self, fmt: Format) -> Self:
        """The values rounded to `fmt`. An array that does not round has nothing to do."""
        return self.copy()

    def kept(self, fmt: Format) -> Self:
        """The values stored in `fmt` between steps, where a compiler may also keep them wider."""
        return self.rounded(fmt)

    def within(self, fmt: Format | None, steps: Callable[..., Self], *operands: Any, in_turn: bool = False) -> Self:
        """`steps(self, *operands)`, rounded in `fmt` if that is the narrower. `in_turn` adds sums left to right."""
        narrowed = self._narrowed(fmt, in_turn)
        given = (narrowed._adopted(x) if isinstance(x, ProgramArray) else x for x in operands)
        return steps(self, *operands) if narrowed is self else self._adopted(steps(narrowed, *given))

    def _narrowed(self, fmt: Format | None, in_turn: bool) -> Self:
        """An array whose steps are as `within` says."""
        return self

    def _adopted(self, other: ProgramArray) -> Self:
        return self.with_parts(*other.parts)

    def arrival_order(self, count: int) -> Array:
        """The order in which a GPU's threads finish, where each has one of so many terms."""
        return np.arange(count)

    def mixed(self) -> Self:
        """The same values. A program calls this before it multiplies them by weights of both signs, so that an array
        that estimates errors can stop counting their bias as one-sided.
        """
        return self

    def scattered(self, index: Array, terms: Self) -> Self:
        """A copy of this 1-D array, with terms[i] added to element index[i]."""
        result: Self = numpy_composites.scatter_in_turns(self, index, terms)
        return result

    def _outside(self, operand: Any) -> Self:
        """A number, a list or any library's array, as a constant."""
        return self.constant(as_source(operand).values)

    def _elementwise(self, result: Any, operands: Sequence[Any]) -> Any:
        """The result of an elementwise function. An array whose sums follow memory lays it out as NumPy would."""
        return result

    def _reduction(self, result: Self, axes: Shape) -> Self:
        """The same, for the result of a reduction over these axes."""
        return result

    # Moving elements

    def lift(self, operand: Any) -> Self:
        """Any operand as an array of this kind."""
        if type(operand) is type(self):
            return operand
        if isinstance(operand, list | tuple) and _holds_arrays(operand):
            return self.joined(lambda *parts: np.stack(parts), *operand)
        return self._outside(operand)

    def moved(self, move: Callable[[Array], Any]) -> Self:
        """The same elements, picked out or rearranged by `move`."""
        return self.with_parts(*(np.asarray(move(part), dtype=part.dtype) for part in self.parts))

    def joined(self, join: Callable[..., Any], *operands: Any) -> Self:
        """Elements of several arrays, put together by `join`, which takes one plain array for each."""
        groups = zip(*(self.lift(operand).parts for operand in operands), strict=True)
        return self.with_parts(*(np.asarray(join(*group)) for group in groups))

    def chosen(self, condition: Any, a: Any, b: Any) -> Self:
        """numpy.where."""
        refuse_masked(condition)
        mask = np.asarray(condition != 0 if isinstance(condition, ProgramArray) else condition)
        a, b = self.lift(a), self.lift(b)
        if not mask.shape == a.shape == b.shape:
            broadcast_shape(mask.shape, a.shape, b.shape)
        result = self.with_parts(*[np.where(mask, left, right) for left, right in zip(a.parts, b.parts, strict=True)])
        chosen: Self = self._elementwise(result, (mask, a, b))
        return chosen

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
        refuse_masked(index)
        return self.moved(lambda part: part[index])

    def __setitem__(self, index: Any, value: Any) -> None:
        refuse_masked(index)
        for part, new in zip(self.parts, self.lift(value).parts, strict=True):
            part[index] = new[()]

    def copy(self) -> Self:
        return self.moved(np.ndarray.copy)

    def __copy__(self, memo: Any = None) -> Self:
        return self.moved(np.copy)

    __deepcopy__ = __copy__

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
        result = self._reduction(reduce(axes), axes)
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
        return self._reduced(lambda axes: self._rows(axes).largest(), axis, keepdims)

    def _rows(self, axes: Shape) -> Self:
        """These axes made into one, which comes last and has a largest element."""
        rows = self.with_parts(*[merged(part, axes) for part in self.parts])
        if not rows.shape[-1]:
            raise InputError(f"an empty axis has no largest or smallest element, and the shape is {self.shape}")
        return rows

    def min(self, axis: Any = None, *, keepdims: bool = False) -> Self:
        return self._reduced(lambda axes: self._rows(axes).smallest(), axis, keepdims)

    def argmax(self, axis: int | None = None, *, keepdims: bool = False) -> Any:
        return np.argmax(self.parts[0], axis, keepdims=keepdims)

    def argmin(self, axis: int | None = None, *, keepdims: bool = False) -> Any:
        return np.argmin(self.parts[0], axis, keepdims=keepdims)

    def cumsum(self, axis: int | None = None) -> Self:
        return self.ravel().cumsum_along(0) if axis is None else self.cumsum_along(one_axis(axis, self.shape))

    def matmul(self, other: Any, c: Any = None) -> Self:
        """self @ other + c, with NumPy's rules for shapes. c joins each sum, as a bias does."""
        a, b = self, self.lift(other)
        batch, shape = numpy_composites.product_shapes(a.shape, b.shape)
        if c is not None:
            c = self.lift(c)
            if broadcast_shape(c.shape, shape) != shape:
                raise InputError(f"c has shape {c.shape}, which does not fit a result of shape {shape}")
            c = c.moved(lambda part: np.broadcast_to(part, shape).reshape(batch))
        rows = a if a.ndim > 1 else a.reshape(1, a.size)
        columns = b if b.ndim > 1 else b.reshape(b.size, 1)
        return rows.product(columns, c).reshape(shape)

    def dot(self, other: Any) -> Any:
        return numpy_composites.dot(self, self.lift(other))

    def clip(self, min: Any = None, max: Any = None) -> Any:
        return numpy_composites.clip(self, min, max)

    def fma(self, b: Any, c: Any) -> Any:
        """self x b + c with one rounding."""
        return self._ufunc("fma", self, b, c)

    def _add_at(self, index: Any, terms: Any) -> None:
        """numpy.add.at: self[index] += terms, where an index that is repeated adds each time."""
        refuse_masked(index)
        places = np.asarray(np.arange(self.size).reshape(self.shape)[index])
        spread = self.lift(terms).moved(lambda part: np.broadcast_to(part, places.shape))
        self[...] = self.ravel().scattered(places.ravel(), spread.ravel()).reshape(self.shape)

    # NumPy's protocols

    def _ufunc(self, name: str, *given: Any) -> Any:
        """NumPy's elementwise function of this name, or matmul."""
        if name == "power" and isinstance(given[1], int | float) and given[1] in names.POWERS:
            return self._ufunc(names.POWERS[given[1]], given[0])
        operands = [self.lift(operand) for operand in given]
        first = operands[0]
        if name == "matmul":
            return first.matmul(operands[1])
        if len(shapes := {operand.parts[0].shape for operand in operands} - {()}) > 1:
            broadcast_shape(*(operand.shape for operand in operands))
        result: Any
        with np.errstate(all="ignore"):
            if name in names.PRIMITIVES:
                result = self.apply(names.PRIMITIVES[name], *operands)
            elif name in numpy_composites.UFUNCS:
                result = numpy_composites.UFUNCS[name](*operands)
            elif name in names.COMPARISONS:
                result = first.compared(name, operands[1])[()]
            elif name in names.TESTS:
                result = getattr(np, name)(first.parts[0])
            elif name in names.STEPS:
                result = first.stepped(name)
            else:
                raise _not_simulated(f"numpy.{name}")
        return self._elementwise(result, operands) if shapes else result

    def _target(self, out: Any) -> Self:
        """The array that `out=` or `add.at` writes into."""
        if not isinstance(out, type(self)):
            _leaves("a store into a plain array", "make it with numpy.zeros_like(x, shape=...)")
        return out

    def __array_ufunc__(self, ufunc: Any, method: str, *inputs: Any, **options: Any) -> Any:
        name = ufunc.__name__
        if "out" in options:
            out = self._target(options.pop("out")[0])
            out[...] = self.__array_ufunc__(ufunc, method, *inputs, **options)
            return out
        if method == "__call__" and not options:
            return self._ufunc(name, *inputs)
        if method == "at" and name == "add":
            return self._target(inputs[0])._add_at(*inputs[1:])
        if method == "outer" and not options:
            a, b = map(self.lift, inputs)
            return self._ufunc(name, a.reshape(a.shape + (1,) * b.ndim), b)
        if method == "reduce" and name in names.REDUCTIONS and options.keys() <= {"axis", "keepdims"}:
            return getattr(self, names.REDUCTIONS[name])(**{"axis": 0, **options})
        called = name if method == "__call__" else f"{name}.{method}"
        raise _not_simulated(f"numpy.{called} with {', '.join(options)}=" if options else f"numpy.{called}")

    def __array_function__(self, function: Any, types: Any, args: tuple[Any, ...], options: dict[str, Any]) -> Any:
        name = function.__name__
        if not args or "dtype" in options:
            raise _not_simulated(f"this call of numpy.{name}")
        if "out" in options:
            rest = {key: value for key, value in options.items() if key != "out"}
            if options["out"] is None:
                return self.__array_function__(function, types, args, rest)
            self._target(options["out"])[...] = self.__array_function__(function, types, args, rest)
            return options["out"]
        first, *others = args
        if name in names.JOINING:
            return self.joined(lambda *parts: function(parts, *others, **options), *first)
        if name == "where" and len(args) == 3:
            return self.chosen(*args)
        if name == "einsum" and isinstance(first, str) and options.keys() <= {"optimize"}:
            self.check_library("einsum", None)
            return einsum(first, *map(self.lift, others))
        if name in names.REARRANGING:
            return self.lift(first).moved(lambda part: function(part, *others, **options))
        if name in names.INSPECTING:
            return function(self.lift(first).parts[0], *others, **options)
        if name in names.FILLING:
            fill = np.zeros_like if name == "empty_like" else function
            return self.constant(fill(np.empty_like(self.parts[0], np.float64), *others, **options))
        method = names.METHODS.get(name)
        ours = numpy_composites.FUNCTIONS.get(function) if method is None else getattr(type(self), method)
        if ours is None:
            raise _not_simulated(f"{function.__module__}.{name}")
        try:
            _signature(ours).bind(first, *others, **options)
        except TypeError:
            raise _not_simulated(f"this call of numpy.{name}") from None
        return ours(self.lift(first), *others, **options)

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> Array:
        _leaves("numpy.asarray or numpy.array", "use the argument as it is, and numpy.stack to join arrays")

    def __float__(self) -> float:
        _leaves(
            "float(), a math function or a store into a plain array",
            "use NumPy's functions, and numpy.zeros_like(x, shape=...) for a new array",
        )

    def item(self) -> Any:
        _leaves("int(), item() or tolist()", "keep the value as an array")

    def tolist(self) -> Any:
        return self.item()

    __int__ = tolist

    @property
    def _mask(self) -> Array:
        """`numpy.ma` asks each operand for this. It would otherwise compute on the host, past `__array_ufunc__`."""
        raise UnsupportedError("masked arrays are not simulated; use .filled(0) or .compressed() first")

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
    __floordiv__, __rfloordiv__ = _operator("floor_divide"), _operator("floor_divide", True)
    __mod__, __rmod__ = _operator("remainder"), _operator("remainder", True)
    __lt__, __le__ = _operator("less"), _operator("less_equal")
    __gt__, __ge__ = _operator("greater"), _operator("greater_equal")
    __eq__, __ne__ = _operator("equal"), _operator("not_equal")
    __neg__, __pos__, __abs__ = _operator("negative"), _operator("positive"), _operator("absolute")
    __hash__ = None  # type: ignore[assignment]
    # NumPy has no function for these.
    erf, rsqrt = _operator("erf"), _operator("rsqrt")
