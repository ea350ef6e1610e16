"""A register: one value for each thread of a group."""

from __future__ import annotations

from typing import Any

import numpy as np

from fpsim.array.adders.base import Adder
from fpsim.array.adders.calculator import values_of
from fpsim.array.containers import Array
from fpsim.array.operands import ROUNDED, Operand, integers
from fpsim.errors import UnsupportedError
from fpsim.gpu.machine.interface import Group
from fpsim.gpu.python.division_by_zero import DECIDED_BY, DIVISIONS, Undefined, union, within
from fpsim.gpu.python.frames import kernel_line


class Register(Operand):
    """Floats that round through the launch's arithmetic, 64-bit integers, or a mask.

    The data broadcasts against the group's (blocks, threads). A register also carries the instructions
    that made it, uncounted until a store or a `where` shows which lanes they were for.
    """

    __slots__ = ("_consecutive", "_flops", "_from_memory", "_group", "_instructions", "_undefined")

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

    @property
    def _adder(self) -> Adder:
        return self._group.job.adder

    def _position(self, shape: tuple[int, ...]) -> Array:
        return self._group.block_id * self._group.job.block + self._group.thread_id

    def _items(self, operand: Any) -> Array:
        if not isinstance(operand, Register) and getattr(operand, "ndim", isinstance(operand, list | tuple)):
            raise UnsupportedError("a register cannot be combined with a host array; pass it to launch and load it")
        return super()._items(operand)

    def _operate(self, name: str, *operands: Any) -> Any:
        if not self._floating and any(isinstance(x, int | np.uint64) and integers(x) is None for x in operands):
            raise UnsupportedError("integer registers are signed and have 64 bits, and this constant does not fit")
        if name == "less" and operands[0] is self and self._known_below(operands[1]):
            return self._result(name, np.ones((1, 1), dtype=bool), False, operands)
        return super()._operate(name, *operands)

    def _known_below(self, limit: Any) -> bool:
        """Whether the last lane alone shows that every lane is less than `limit`."""
        return self._consecutive and isinstance(limit, int) and bool(self._data[-1, -1] < limit)

    def _result(self, name: str, data: Array, floating: bool, operands: tuple[Any, ...]) -> Register:
        self._group.step()
        result = Register(self._group, data, floating, from_memory=any(map(is_from_memory, operands)))
        if floating and name in ROUNDED:
            result._instructions = 1
            result._flops = 2 if name == "fma" else 1
        for operand in operands:
            if isinstance(operand, Register) and operand._instructions:
                result._instructions += operand._instructions
                result._flops += operand._flops
                operand._instructions = operand._flops = 0
        result._undefined = _undefined_result(name, operands)
        return result

    def _retire(self, lanes: int, warps: int) -> None:
        """Count the instructions that made this register as having served `lanes` lanes of `warps` warps."""
        self._group.counters.issue(self._instructions, self._flops, lanes, warps)
        self._instructions = self._flops = 0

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
