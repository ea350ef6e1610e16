"""What an atomic does to memory: add, minimum, exchange and so on. One whose result is unread is a *reduction*."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, ClassVar

import numpy as np

from fpsim.array.adders.base import Adder, fold_segments
from fpsim.array.adders.calculator import TAGGED, Calculator, values_of
from fpsim.array.containers import Array, from_bits, to_bits
from fpsim.gpu.machine.raw_memory import unsigned
from fpsim.ieee.arithmetic import Arithmetic


class Reduction(ABC):
    """`memory = memory op value`. Equal reductions of one type share a log, so subclasses are frozen dataclasses."""

    # Whether every order of the values gives the same result, so that no schedule is needed.
    associative: ClassVar[bool] = False
    # Whether each value counts as a floating-point operation.
    floating: ClassVar[bool] = False

    @abstractmethod
    def apply(self, memory: Array, elements: Array, items: Array, adder: Adder) -> None:
        """Combine `items` into `memory[elements]`, first to last. A single element stands for all the items."""


@dataclass(frozen=True)
class IntegerReduction(Reduction):
    """An associative ufunc. The access's type decides the width and the sign."""

    associative = True
    ufunc: np.ufunc

    def apply(self, memory: Array, elements: Array, items: Array, adder: Adder) -> None:
        assert memory.dtype.kind != "f", "floats are reduced by FloatAdd, EncodedAdd or Sequential"
        self.ufunc.at(memory, np.broadcast_to(elements, items.shape[:1]), items.astype(memory.dtype))


ADD = IntegerReduction(np.add)
MIN = IntegerReduction(np.minimum)
MAX = IntegerReduction(np.maximum)
AND = IntegerReduction(np.bitwise_and)
OR = IntegerReduction(np.bitwise_or)
XOR = IntegerReduction(np.bitwise_xor)


@dataclass(frozen=True)
class Exchange(Reduction):
    """The last value stays."""

    def apply(self, memory: Array, elements: Array, items: Array, adder: Adder) -> None:
        memory[np.broadcast_to(elements, items.shape[:1])] = items


EXCHANGE = Exchange()


@dataclass(frozen=True)
class FloatAdd(Reduction):
    """Addition of the launch's adder's items, in a typed buffer, rounded in `arithmetic`."""

    floating = True
    arithmetic: Arithmetic

    def apply(self, memory: Array, elements: Array, items: Array, adder: Adder) -> None:
        adder = adder.within(self.arithmetic)
        if elements.min() == elements.max():
            memory[elements[0]] = adder.fold(items, memory[elements[0], ...])
            return
        order = np.argsort(elements, kind="stable")
        ordered = elements[order]
        run_starts = np.flatnonzero(np.concatenate([[True], ordered[1:] != ordered[:-1]]))
        run_lengths = np.diff(run_starts, append=len(elements))
        touched = ordered[run_starts]
        memory[touched] = fold_segments(adder, memory[touched], items[order], run_lengths)


@dataclass(frozen=True)
class FloatExtreme(Reduction):
    """The maximum (`sign` 1) or minimum (-1) in a typed buffer. As in fmax, a NaN loses, and +0 is above -0."""

    associative = True
    sign: int

    def apply(self, memory: Array, elements: Array, items: Array, adder: Adder) -> None:
        touched = np.unique(elements)
        numbers = ~np.isnan(values_of(items))
        cells = np.concatenate([touched, np.broadcast_to(elements, items.shape)[numbers]])
        candidates = np.concatenate([memory[touched], items[numbers]])
        values = self.sign * values_of(candidates)
        # The last key counts most. Tags break ties, so that even they do not depend on the order.
        keys = [~np.signbit(values), values, ~np.isnan(values), cells]
        order = np.lexsort([candidates["tag"], *keys] if candidates.dtype == TAGGED else keys)
        last_of_each_cell = np.searchsorted(cells[order], touched, side="right") - 1
        memory[touched] = candidates[order[last_of_each_cell]]


@dataclass(frozen=True)
class EncodedAdd(Reduction):
    """Addition in a raw buffer, whose bits are read as the format of `arithmetic`. That also says what flushes.

    `nan` is the pattern of every NaN that it gives, if that is not the format's usual one.
    """

    floating = True
    arithmetic: Arithmetic
    nan: int | None = None

    def apply(self, memory: Array, elements: Array, items: Array, adder: Adder) -> None:
        fmt, calculator = self.arithmetic.format, Calculator(self.arithmetic)
        touched, positions = np.unique(elements, return_inverse=True)
        totals = from_bits(unsigned(memory)[touched], fmt).astype(calculator.dtype)
        values = from_bits(unsigned(items), fmt).astype(calculator.dtype)
        FloatAdd(self.arithmetic).apply(totals, positions, values, calculator)
        unsigned(memory)[touched] = to_bits(totals, fmt)
        if self.nan is not None:
            unsigned(memory)[touched[np.isnan(totals)]] = self.nan


@dataclass(frozen=True)
class Sequential(Reduction):
    """Any `combine(old, value)`, one value at a time, such as an increment that wraps around."""

    combine: Callable[[Any, Any], Any]

    def apply(self, memory: Array, elements: Array, items: Array, adder: Adder) -> None:
        for element, item in zip(np.broadcast_to(elements, items.shape[:1]).tolist(), items, strict=True):
            memory[element] = self.combine(memory[element], item)
