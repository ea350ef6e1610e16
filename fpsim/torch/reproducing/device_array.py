"""`DeviceArray`: what a rule of the lowering table runs on here, in place of a `ProgramArray`.

A `ProgramArray` keeps its values in NumPy. This keeps them on the tensor's own device, and has only the part of
NumPy's surface that the rules use. Each operation is one primitive, in float32 or float64.
"""

from __future__ import annotations

import math
import operator
from collections.abc import Callable
from typing import Any

import numpy as np
import torch

from fpsim.errors import UnsupportedError
from fpsim.torch.reproducing import elementary
from fpsim.torch.reproducing.primitives import division, sums
from fpsim.torch.reproducing.primitives.casts import from_host, spared, spared_if_0d, widened
from fpsim.torch.reproducing.primitives.floats import FIELDS, Tensor, constant, flush
from fpsim.torch.reproducing.primitives.products import product

_ELEMENTARY = "exp exp2 expm1 log log2 log1p sin cos tanh erf"
# By NumPy's name, each elementwise function of flushed tensors.
_UFUNCS: dict[str, Callable[..., Tensor]] = {
    "add": lambda a, b: flush(a + b),
    "subtract": lambda a, b: flush(a - b),
    "multiply": lambda a, b: flush(a * b),
    "negative": lambda x: constant(0.0, x) - x,
    "divide": division.divide,
    "sqrt": division.sqrt,
    "power": elementary.pow,
    "absolute": torch.abs,
    "less": torch.lt,
    "less_equal": torch.le,
    "greater": torch.gt,
    "greater_equal": torch.ge,
    "equal": torch.eq,
    "not_equal": torch.ne,
    **{name: getattr(torch, name) for name in ("maximum", "minimum", "sign", "isnan", "isinf", "isfinite")},
    **{name: getattr(elementary, name) for name in _ELEMENTARY.split()},
}


def _operator(name: str, reflected: bool = False) -> Callable[..., Any]:
    function = _UFUNCS[name]
    if reflected:
        return lambda self, other: self.apply(function, other, self)
    return lambda self, *others: self.apply(function, self, *others)


def _logical(function: Callable[..., Tensor]) -> Callable[..., Any]:
    return lambda self, *others: self.made(function(self.held, *map(self.on_device, others)))


class DeviceArray:
    """Floats of type `dtype`, or the booleans that a comparison gives. An input is flushed only when that matters."""

    __slots__ = ("dtype", "held", "is_flushed")

    def __init__(self, held: Tensor, dtype: torch.dtype, is_flushed: bool = True) -> None:
        self.held, self.dtype, self.is_flushed = held, dtype, is_flushed

    @classmethod
    def of(cls, x: Tensor, dtype: torch.dtype, device: torch.device) -> DeviceArray:
        """An op's argument. A 0-d tensor may come from the CPU."""
        if x.ndim and x.dtype == dtype:
            return cls(x, dtype, is_flushed=False)
        return cls(widened(x, dtype) if x.ndim else widened(spared_if_0d(x), dtype).to(device), dtype)

    @property
    def tensor(self) -> Tensor:
        """The values, flushed."""
        if not self.is_flushed:
            self.held, self.is_flushed = flush(self.held), True
        return self.held.to(self.dtype) if self.held.dtype == torch.bool else self.held

    def made(self, tensor: Tensor) -> DeviceArray:
        return DeviceArray(tensor, self.dtype)

    def moved(self, tensor: Tensor) -> DeviceArray:
        """Some of the elements of `held`, or all of them in another shape."""
        return DeviceArray(tensor, self.dtype, self.is_flushed)

    def operand(self, value: Any) -> Tensor:
        """A number, a NumPy array or one of these, as a flushed tensor on this device."""
        if type(value) is DeviceArray:
            return value.tensor
        if isinstance(value, int | float):
            return constant(spared(value, self.dtype), self.held if self.held.dtype == self.dtype else self.tensor)
        return from_host(value, self.dtype, self.held.device)

    def lift(self, value: Any) -> DeviceArray:
        return self.made(self.operand(value))

    def on_device(self, index: Any) -> Any:
        """An index or a condition, with tensors in place of its arrays."""
        if isinstance(index, tuple):
            return tuple(map(self.on_device, index))
        if isinstance(index, np.ndarray | np.bool_):
            return torch.tensor(np.array(index), device=self.held.device)
        return index.held if isinstance(index, DeviceArray) else index

    def apply(self, function: Callable[..., Tensor], *operands: Any) -> DeviceArray:
        return DeviceArray(function(*map(self.operand, operands)), self.dtype)

    # Moving elements

    shape = property(lambda self: tuple(self.held.shape))
    ndim = property(lambda self: self.held.ndim)
    size = property(lambda self: self.held.numel())
    T = property(lambda self: self.moved(self.held.t()))
    mT = property(lambda self: self.moved(self.held.mT))

    def __len__(self) -> int:
        return len(self.held)

    def __bool__(self) -> bool:
        return bool(self.tensor)

    def __getitem__(self, index: Any) -> DeviceArray:
        return self.moved(self.held[self.on_device(index)])

    def __setitem__(self, index: Any, value: Any) -> None:
        self.tensor[self.on_device(index)] = self.operand(value)

    def copy(self) -> DeviceArray:
        return self.made(self.held.clone() if self.is_flushed else flush(self.held))

    def reshape(self, *shape: Any) -> DeviceArray:
        return self.moved(self.held.reshape(*shape))

    def ravel(self) -> DeviceArray:
        return self.reshape(-1)

    def swapaxes(self, first: int, second: int) -> DeviceArray:
        return self.moved(self.held.transpose(first, second))

    def squeeze(self, axis: Any) -> DeviceArray:
        return self.moved(self.held.squeeze(axis))

    # Reductions and products

    def _axes(self, axis: Any) -> list[int]:
        given = range(self.ndim) if axis is None else [axis] if isinstance(axis, int) else axis
        return sorted(each % self.ndim for each in given)

    def _count(self, axis: Any) -> int:
        return math.prod(self.held.shape[each] for each in self._axes(axis))

    def reduced(self, reduce: Callable[[Tensor, int], Tensor], axis: Any, keepdims: bool) -> DeviceArray:
        """One axis at a time, from the first. `reduce` keeps the axis."""
        axes, x = self._axes(axis), self.held if self.held.dtype == torch.bool else self.tensor
        for each in axes:
            x = reduce(x, each)
        return self.made(x if keepdims or not axes else x.squeeze(axes))

    def sum(self, axis: Any = None, *, keepdims: bool = False) -> DeviceArray:
        return self.lift(self).reduced(sums.halving, axis, keepdims)

    def max(self, axis: Any = None, *, keepdims: bool = False) -> DeviceArray:
        return self.reduced(lambda x, each: x.amax(each, keepdim=True), axis, keepdims)

    def min(self, axis: Any = None, *, keepdims: bool = False) -> DeviceArray:
        return self.reduced(lambda x, each: x.amin(each, keepdim=True), axis, keepdims)

    def all(self, axis: Any = None, *, keepdims: bool = False) -> DeviceArray:
        return self.reduced(lambda x, each: x.all(each, keepdim=True), axis, keepdims)

    def over(self, count: float) -> DeviceArray:
        return self.apply(division.divide, self, count)

    def mean(self, axis: Any = None, *, keepdims: bool = False) -> DeviceArray:
        return self.sum(axis, keepdims=keepdims).over(self._count(axis))

    def sum_of_squares(self, axis: Any, keepdims: bool) -> DeviceArray:
        return (self * self).sum(axis, keepdims=keepdims)

    def var(self, axis: Any = None, *, ddof: float = 0, keepdims: bool = False) -> DeviceArray:
        centred: DeviceArray = self - self.mean(axis, keepdims=True)
        return centred.sum_of_squares(axis, keepdims).over(max(self._count(axis) - ddof, 0))

    def std(self, axis: Any = None, *, ddof: float = 0, keepdims: bool = False) -> DeviceArray:
        return self.apply(division.sqrt, self.var(axis, ddof=ddof, keepdims=keepdims))

    def cumsum(self, axis: int) -> DeviceArray:
        return self.made(sums.scan(self.tensor, axis))

    def matmul(self, other: Any, c: Any = None) -> DeviceArray:
        """self @ other + c, with NumPy's rules for shapes. c is added to the rounded product."""
        a, b = self.held, other.held if type(other) is DeviceArray else self.operand(other)
        result = _broadcast_product(a if a.ndim > 1 else a[None], b if b.ndim > 1 else b[:, None])
        result = result if b.ndim > 1 else result.squeeze(-1)
        result = self.made(result if a.ndim > 1 else result.squeeze(-2 if b.ndim > 1 else -1))
        return result if c is None else self.apply(_UFUNCS["add"], result, c)

    def add_at(self, index: Any, terms: Any) -> None:
        """numpy.add.at: self[index] += terms, where an index that is repeated adds each time."""
        places = torch.arange(self.size, device=self.held.device).view(self.shape)[self.on_device(index)]
        spread = self.operand(terms).expand(places.shape).reshape(-1, 1)
        self.held = sums.scattered(self.tensor.reshape(-1, 1), places.reshape(-1), spread).view(self.shape)

    # NumPy's protocols

    def __array_ufunc__(self, ufunc: Any, method: str, *inputs: Any) -> Any:
        if (ufunc, method) == (np.add, "at"):
            return inputs[0].add_at(*inputs[1:])
        if ufunc is np.matmul:
            return self.lift(inputs[0]) @ inputs[1]
        if method != "__call__" or ufunc.__name__ not in _UFUNCS:
            raise UnsupportedError(f"its rule needs numpy.{ufunc.__name__}")
        return self.apply(_UFUNCS[ufunc.__name__], *inputs)

    def __array_function__(self, function: Any, types: Any, args: tuple[Any, ...], options: dict[str, Any]) -> Any:
        if function is np.where:
            return self.made(torch.where(self.on_device(args[0]), *map(self.operand, args[1:])))
        if function is np.concatenate:
            return self.made(torch.cat([self.operand(each) for each in args[0]], *args[1:]))
        if function not in _FUNCTIONS:
            raise UnsupportedError(f"its rule needs numpy.{function.__name__}")
        return _FUNCTIONS[function](*args, **options)

    def __mul__(self, other: Any) -> DeviceArray:
        """A subnormal factor guards nothing, so it is not `spared`."""
        if isinstance(other, int | float) and abs(other) < FIELDS[self.dtype].least_normal:
            other = 0.0
        return self if isinstance(other, int) and other == 1 else self.apply(_UFUNCS["multiply"], self, other)

    def __pow__(self, other: Any) -> Any:
        if isinstance(other, int | float) and other in _POWERS:
            return _POWERS[other](self)
        return self.apply(elementary.pow, self, other)

    def rsqrt(self) -> DeviceArray:
        return self.apply(division.divide, 1.0, self.apply(division.sqrt, self))

    __rmul__, __matmul__ = __mul__, matmul
    __add__, __radd__ = _operator("add"), _operator("add", True)
    __sub__, __rsub__ = _operator("subtract"), _operator("subtract", True)
    __truediv__, __rtruediv__ = _operator("divide"), _operator("divide", True)
    __rpow__, __neg__, __abs__ = _operator("power", True), _operator("negative"), _operator("absolute")
    __lt__, __le__, __eq__ = _operator("less"), _operator("less_equal"), _operator("equal")
    __gt__, __ge__, __ne__ = _operator("greater"), _operator("greater_equal"), _operator("not_equal")
    __and__ = __rand__ = _logical(operator.and_)
    __or__ = __ror__ = _logical(operator.or_)
    __invert__ = _logical(operator.invert)
    __hash__ = None  # type: ignore[assignment]
    erf = _operator("erf")


def _broadcast_product(a: Tensor, b: Tensor) -> Tensor:
    """Batch axes that only b has join its columns, so that a convolution's filters go on their grids once."""
    if a.ndim == b.ndim == 2:
        return product(a[None], b[None])[0]
    if a.shape[:-2] == b.shape[:-2]:
        return product(a.flatten(0, -3), b.flatten(0, -3)).unflatten(0, a.shape[:-2])
    if a.ndim == 3 and b.shape[1:-2] == a.shape[:1]:
        return product(a, b.movedim(0, 2).flatten(2)).unflatten(2, (len(b), -1)).movedim(2, 0)
    batch = torch.broadcast_shapes(a.shape[:-2], b.shape[:-2])
    return _broadcast_product(a.expand(*batch, -1, -1), b.expand(*batch, -1, -1))


def _filled(value: float) -> Callable[..., DeviceArray]:
    return lambda x, shape=None: x.made(x.held.new_full(x.shape if shape is None else shape, value, dtype=x.dtype))


def _taken(x: DeviceArray, indices: Any, axis: int) -> DeviceArray:
    """A CPU picks a matrix's columns several times faster than it indexes in general."""
    if axis != -1:
        raise UnsupportedError("its rule needs numpy.take along another axis")
    picked = x.held.reshape(-1, x.shape[-1]).index_select(1, x.on_device(indices.ravel() % x.shape[-1]))
    return x.moved(picked.view(*x.shape[:-1], *indices.shape))


def _moved_axes(x: DeviceArray, source: Any, destination: Any) -> DeviceArray:
    return x.moved(x.held.movedim(*(axes if isinstance(axes, int) else tuple(axes) for axes in (source, destination))))


_POWERS: dict[float, Callable[[DeviceArray], Any]] = {
    1: lambda x: x,
    2: lambda x: x * x,
    0.5: np.sqrt,
    -1: lambda x: 1 / x,
}
_FUNCTIONS: dict[Any, Callable[..., Any]] = {
    **{getattr(np, name): getattr(DeviceArray, name) for name in ("sum", "mean", "max", "min", "all")},
    np.zeros_like: _filled(0.0),
    np.ones_like: _filled(1.0),
    np.take: _taken,
    np.moveaxis: _moved_axes,
    np.atleast_1d: lambda x: x.moved(torch.atleast_1d(x.held)),
    np.split: lambda x, count, axis: [x.moved(part) for part in x.held.chunk(count, axis)],
    np.clip: lambda x, low, high: x.apply(torch.clamp, x, low, high),
    np.trace: lambda x: x.moved(x.held.diagonal()).sum(),
}
