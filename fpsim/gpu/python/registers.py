"""The values of a Python kernel. A `Register` has one for each thread, and its operators round as the launch says."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np

from fpsim.array.adders.calculator import Calculator, values_of
from fpsim.array.containers import Array
from fpsim.array.intake.foreign_arrays import as_source
from fpsim.errors import UnsupportedError
from fpsim.gpu.machine.interface import Group
from fpsim.gpu.python import ufuncs
from fpsim.gpu.python.division_by_zero import DECIDED_BY, DIVISIONS, Undefined, union, within
from fpsim.gpu.python.frames import kernel_line


def _operator(name: str, reflected: bool = False) -> Callable[..., Any]:
    def method(self: Register, *others: Any) -> Register:
        return operate(self._group, name, *((*others, self) if reflected else (self, *others)))

    return method


class Register:
    """Floats that round through the launch's arithmetic, 64-bit integers, or a mask.

    The data broadcasts against the group's (blocks, threads). A register also carries the instructions
    that made it, uncounted until a store or a `where` shows which lanes they were for.
    """

    __slots__ = (
        "_consecutive",
        "_data",
        "_floating",
        "_flops",
        "_from_memory",
        "_group",
        "_instructions",
        "_undefined",
    )

    def __init__(
        self, group: Group, data: Array, floating: bool = False, *, consecutive: bool = False, from_memory: bool = False
    ) -> None:
        self._group = group
        self._data = data
        self._floating = floating
        # Whether it counts up by one from the group's first thread to its last, as `global_id` does.
        self._consecutive = consecutive
        # Whether it may depend on a value that was loaded.
        self._from_memory = from_memory
        self._instructions = self._flops = 0
        self._undefined: Undefined | None = None

    def _known_below(self, limit: Any) -> bool:
        """Whether the last lane alone shows that every lane is less than `limit`."""
        return self._consecutive and isinstance(limit, int) and bool(self._data[-1, -1] < limit)

    def _retire(self, lanes: int, warps: int) -> None:
        """Count the instructions that made this register as having served `lanes` lanes of `warps` warps."""
        self._group.counters.issue(self._instructions, self._flops, lanes, warps)
        self._instructions = self._flops = 0

    @property
    def _mask(self) -> Array:
        """`numpy.ma` asks each operand for this. It would otherwise compute on the host, past `__array_ufunc__`."""
        raise UnsupportedError("masked arrays are not simulated; use .filled(0) or .compressed() first")

    def __array_ufunc__(self, ufunc: Any, method: str, *inputs: Any, **options: Any) -> Register:
        if method != "__call__" or options:
            called = ufunc.__name__ if method == "__call__" else f"{ufunc.__name__}.{method}"
            raise ufuncs.not_simulated(f"numpy.{called} with {', '.join(options)}=" if options else f"numpy.{called}")
        return operate(self._group, ufunc.__name__, *inputs)

    erf, rsqrt = _operator("erf"), _operator("rsqrt")
    __pow__, __rpow__ = _operator("power"), _operator("power", True)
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

    def __bool__(self) -> bool:
        raise UnsupportedError(
            "a register has a value in each lane, so it cannot drive if, while, and, or, not, min or max; "
            "use mask=, w.where(...), & | ~, or w.any(...)"
        )

    def __index__(self) -> int:
        raise UnsupportedError("a register has a value in each lane, so it is no Python number; see w.cast")

    def __array__(self, *args: Any, **options: Any) -> Array:
        raise UnsupportedError("a register cannot become a NumPy array; store it in a buffer to see its values")

    def __repr__(self) -> str:
        return f"Register({values_of(self._data)})"


def integers(operand: Any) -> Array | None:
    """The data of a register or a constant if it holds integers or booleans, else None."""
    if isinstance(operand, Register):
        return None if operand._floating else operand._data
    if isinstance(operand, bool | np.bool_):
        return np.asarray(operand)
    if isinstance(operand, int | np.integer) and -(2**63) <= operand < 2**63:
        return np.asarray(operand, dtype=np.int64)
    return None


def floats(group: Group, operand: Any) -> Array:
    """A register or a constant as items of the launch's adder. Integers and constants are rounded to nearest-even."""
    if isinstance(operand, Register):
        if operand._floating:
            return operand._data
        operand = operand._data
    elif getattr(operand, "ndim", isinstance(operand, list | tuple)):
        raise UnsupportedError("a register cannot be combined with a host array; pass it to launch and load it")
    adder = group.job.adder
    assert isinstance(adder, Calculator)
    values = as_source(operand).store(adder.arithmetic.format, saturate=adder.arithmetic.saturate)
    position = group.block_id * group.job.block + group.thread_id if adder.arithmetic.stochastic else 0
    return adder.constants(values, position)


def operate(group: Group, name: str, *operands: Any) -> Register:
    """The ufunc called `name`, or "fma", "erf" or "rsqrt", on registers and constants."""
    first, last = operands[0], operands[-1]
    if name == "power" and isinstance(last, int | float) and last in (2, 0.5):
        return operate(group, "square" if last == 2 else "sqrt", first)
    if name == "square":
        return operate(group, "multiply", first, first)
    if name == "reciprocal":
        return operate(group, "divide", 1, first)
    whole = [data for data in map(integers, operands) if data is not None]
    if len(whole) < len(operands):
        too_large = any(isinstance(x, int | np.uint64) and integers(x) is None for x in operands)
        if too_large and not any(isinstance(x, Register) and x._floating for x in operands):
            raise UnsupportedError("integer registers are signed and have 64 bits, and this constant does not fit")
    elif name == "power":
        raise UnsupportedError("a power of two integers is not simulated; use <<, or make one of them a float")
    elif name == "less" and isinstance(first, Register) and first._known_below(last):
        return result_of(group, name, np.ones((1, 1), dtype=bool), False, operands)
    with np.errstate(all="ignore"):
        if len(whole) == len(operands) and name not in ufuncs.ALWAYS_FLOAT:
            return result_of(group, name, ufuncs.on_integers(name, whole), False, operands)
        data = ufuncs.on_floats(name, [floats(group, x) for x in operands], group.job.adder)
    return result_of(group, name, data, name not in ufuncs.PREDICATES, operands)


def result_of(group: Group, name: str, data: Array, floating: bool, operands: tuple[Any, ...]) -> Register:
    """An operation's result as a register, which takes over its operands' uncounted instructions."""
    group.step()
    result = Register(group, data, floating, from_memory=any(map(is_from_memory, operands)))
    if floating and name in ufuncs.ROUNDED:
        result._instructions = 1
        result._flops = 2 if name == "fma" else 1
    for operand in operands:
        if isinstance(operand, Register) and operand._instructions:
            result._instructions += operand._instructions
            result._flops += operand._flops
            operand._instructions = operand._flops = 0
    result._undefined = _undefined_result(name, operands)
    return result


def is_from_memory(value: Any) -> bool:
    return isinstance(value, Register) and value._from_memory


def undefined_in(value: Any) -> Undefined | None:
    """The lanes in which a register or a constant has no defined value."""
    return value._undefined if isinstance(value, Register) else None


def _undefined_result(name: str, operands: tuple[Any, ...]) -> Undefined | None:
    """The lanes in which an operation's result has no defined value."""
    mark = union(map(undefined_in, operands))
    if name in DIVISIONS:
        by_zero = np.asarray(integers(operands[1]) == 0)
        if by_zero.any():
            return union([mark, Undefined(by_zero, kernel_line())])
    if mark is not None and name in DECIDED_BY:
        for operand in operands:
            data, own = integers(operand), undefined_in(operand)
            if data is not None and data.dtype == bool:
                undecided = np.asarray(data != DECIDED_BY[name])
                mark = within(mark, undecided if own is None else undecided | own.lanes)
    return mark
