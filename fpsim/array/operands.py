"""Arrays whose operators round: the type behind both `fpsim.asarray` and a kernel's registers."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import Any

import numpy as np

from fpsim.array.adders.base import Adder
from fpsim.array.adders.calculator import Calculator, values_of, with_values
from fpsim.array.containers import Array, with_own_zeros
from fpsim.array.intake.foreign_arrays import as_source
from fpsim.errors import UnsupportedError
from fpsim.ieee.elementary import FUNCTIONS

# NumPy's names for the operations that round, and fpsim's.
ROUNDED = {"add": "add", "subtract": "sub", "multiply": "mul", "divide": "div", "sqrt": "sqrt", "fma": "fma"}
ROUNDED |= {"power" if name == "pow" else name: name for name in FUNCTIONS}
# The rounded operations that take integers to an integer. The others give a float.
_CLOSED_ON_INTEGERS = frozenset(("add", "subtract", "multiply"))
COMPARISONS = frozenset(("less", "less_equal", "greater", "greater_equal", "equal", "not_equal"))
TESTS = frozenset(("isnan", "isinf", "isfinite", "signbit"))
# These give a value of the format from values of the format, so they need no rounding.
EXACT = frozenset(("negative", "positive", "absolute", "fabs", "copysign", "sign"))
INTEGRAL = frozenset(("floor", "ceil", "trunc", "rint"))
CHOICES = {"maximum": np.greater_equal, "minimum": np.less_equal, "fmax": np.greater_equal, "fmin": np.less_equal}
# These choose a number over a NaN, and +0 as larger than -0, as CUDA's do. The other two choose the NaN.
_IGNORE_NAN = frozenset(("fmax", "fmin"))
INTEGER_ONLY = frozenset(
    "floor_divide remainder bitwise_and bitwise_or bitwise_xor invert left_shift right_shift "  # noqa: SIM905
    "logical_and logical_or logical_xor logical_not bitwise_count".split()
)
SIMULATED = frozenset((*ROUNDED, *COMPARISONS, *TESTS, *EXACT, *INTEGRAL, *CHOICES, "square", "reciprocal"))


def _operator(name: str, reflected: bool = False) -> Callable[..., Any]:
    def method(self: Operand, *others: Any) -> Any:
        return self._operate(name, *((*others, self) if reflected else (self, *others)))

    return method


class Operand(ABC):
    """An array of an adder's items (if `_floating`), or of plain integers or booleans."""

    __slots__ = ("_data", "_floating")
    _data: Array
    _floating: bool

    @property
    @abstractmethod
    def _adder(self) -> Adder: ...

    @abstractmethod
    def _result(self, name: str, data: Array, floating: bool, operands: tuple[Any, ...]) -> Any:
        """The result of operation `name`, wrapped."""

    @abstractmethod
    def _position(self, shape: tuple[int, ...]) -> Array:
        """What tells the elements of a constant apart, for stochastic rounding."""

    @property
    def _mask(self) -> Array:
        """`numpy.ma` asks each operand for this. It would otherwise compute on the host, past `__array_ufunc__`."""
        raise UnsupportedError("masked arrays are not simulated; use .filled(0) or .compressed() first")

    def _items(self, operand: Any) -> Array:
        """Any operand as the adder's items. Numbers from outside are rounded to nearest-even first."""
        if isinstance(operand, Operand) and operand._floating:
            return operand._data
        adder = self._adder
        assert isinstance(adder, Calculator)
        source = as_source(operand._data if isinstance(operand, Operand) else operand)
        values = source.store(adder.arithmetic.format, saturate=adder.arithmetic.saturate)
        return adder.constants(values, self._position(values.shape) if adder.arithmetic.stochastic else 0)

    def _operate(self, name: str, *operands: Any) -> Any:
        if name == "square":
            return self._operate("multiply", operands[0], operands[0])
        if name == "reciprocal":
            return self._operate("divide", 1, operands[0])
        plain = [integers(x) for x in operands]
        whole = [x for x in plain if x is not None]
        if name not in SIMULATED and (name not in INTEGER_ONLY or len(whole) < len(plain)):
            on = " on floats" if name in INTEGER_ONLY else ""
            raise UnsupportedError(f"{name} is not simulated{on}, and fpsim will not use the host's instead")
        with np.errstate(all="ignore"):
            if len(whole) == len(plain) and (name in _CLOSED_ON_INTEGERS or name not in ROUNDED):
                if name in ROUNDED or name == "negative":
                    whole = [x.astype(np.int64) if x.dtype == bool else x for x in whole]
                data = np.asarray(getattr(np, name)(*whole))
                return self._result(name, data.astype(np.int64) if data.dtype.kind == "u" else data, False, operands)
            data = self._on_floats(name, [self._items(x) for x in operands])
        return self._result(name, data, name not in COMPARISONS and name not in TESTS, operands)

    def _on_floats(self, name: str, items: list[Array]) -> Array:
        if name in ROUNDED:
            return self._adder.apply(ROUNDED[name], *items)
        values = [values_of(x) for x in items]
        if name in _IGNORE_NAN:
            first, second = values
            tied = CHOICES[name](np.copysign(1, first), np.copysign(1, second))
            return np.where(np.where(first == second, tied, CHOICES[name](first, second)) | np.isnan(second), *items)
        if name in CHOICES:
            return np.where(CHOICES[name](*values) | np.isnan(values[0]), *items)
        result = np.asarray(getattr(np, name)(*values))
        if name in INTEGRAL:
            return self._adder.apply("convert", with_values(items[0], result))
        if name in EXACT:
            return with_values(items[0], with_own_zeros(result, self._adder.arithmetic.format))
        return result

    def _select(self, mask: Array, a: Any, b: Any) -> tuple[Array, bool]:
        """The data of `a` where the mask holds and of `b` elsewhere, and whether it is floating."""
        left, right = integers(a), integers(b)
        if left is not None and right is not None:
            return np.where(mask, left, right), False
        return np.where(mask, self._items(a), self._items(b)), True

    def __array_ufunc__(self, ufunc: Any, method: str, *inputs: Any, **options: Any) -> Any:
        if method != "__call__" or options:
            called = ufunc.__name__ if method == "__call__" else f"{ufunc.__name__}.{method}"
            given = f" with {', '.join(options)}=" if options else ""
            raise UnsupportedError(f"numpy.{called}{given} is not simulated, and fpsim will not use the host's instead")
        if ufunc.__name__ == "power":
            return Operand.__pow__(*inputs)
        return self._operate(ufunc.__name__, *inputs)

    def __pow__(self, exponent: Any) -> Any:
        if isinstance(self, Operand) and isinstance(exponent, int | float) and exponent in (2, 0.5):
            return self._operate("square" if exponent == 2 else "sqrt", self)
        owner = self if isinstance(self, Operand) else exponent
        if integers(self) is not None and integers(exponent) is not None:
            raise UnsupportedError("a power of two integers is not simulated; use <<, or make one of them a float")
        return owner._operate("power", self, exponent)

    def erf(self) -> Any:
        """The error function, correctly rounded."""
        return self._operate("erf", self)

    def rsqrt(self) -> Any:
        """1 / sqrt(x), with one rounding."""
        return self._operate("rsqrt", self)

    def __rpow__(self, base: Any) -> Any:
        return Operand.__pow__(base, self)

    __add__, __radd__ = _operator("add"), _operator("add", True)
    __sub__, __rsub__ = _operator("subtract"), _operator("subtract", True)
    __mul__, __rmul__ = _operator("multiply"), _operator("multiply", True)
    __truediv__, __rtruediv__ = _operator("divide"), _operator("divide", True)
    __floordiv__, __rfloordiv__ = _operator("floor_divide"), _operator("floor_divide", True)
    __mod__, __rmod__ = _operator("remainder"), _operator("remainder", True)
    __and__, __rand__ = _operator("bitwise_and"), _operator("bitwise_and", True)
    __or__, __ror__ = _operator("bitwise_or"), _operator("bitwise_or", True)
    __xor__, __rxor__ = _operator("bitwise_xor"), _operator("bitwise_xor", True)
    __lshift__, __rlshift__ = _operator("left_shift"), _operator("left_shift", True)
    __rshift__, __rrshift__ = _operator("right_shift"), _operator("right_shift", True)
    __lt__, __le__ = _operator("less"), _operator("less_equal")
    __gt__, __ge__ = _operator("greater"), _operator("greater_equal")
    __eq__, __ne__ = _operator("equal"), _operator("not_equal")
    __neg__, __pos__ = _operator("negative"), _operator("positive")
    __abs__, __invert__ = _operator("absolute"), _operator("invert")
    __hash__ = None  # type: ignore[assignment]


def integers(operand: Any) -> Array | None:
    """An operand's plain array if it holds integers or booleans, else None."""
    if isinstance(operand, Operand):
        return None if operand._floating else operand._data
    if isinstance(operand, bool | np.bool_):
        return np.asarray(operand)
    if isinstance(operand, int | np.integer) and -(2**63) <= operand < 2**63:
        return np.asarray(operand, dtype=np.int64)
    return None
