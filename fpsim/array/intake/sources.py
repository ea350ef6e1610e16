"""A user's numbers, held without losing a bit until they are rounded once into a format."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass
from decimal import Context, Decimal
from fractions import Fraction
from typing import Any

import numpy as np

from fpsim.array.containers import Array, finish, same_bits, spacing
from fpsim.array.rounding.operations import operate
from fpsim.ieee.arithmetic import Arithmetic
from fpsim.ieee.blocks import block_format
from fpsim.ieee.formats import BINARY32, BINARY64, Format, as_format
from fpsim.ieee.literals import as_literal, round_literal
from fpsim.ieee.numbers import to_float

_DOUBLE = Arithmetic(BINARY64)


@dataclass(frozen=True)
class Layout:
    """How the user's array sat in memory. Library orders depend on it.

    `strides` are in elements, so those of a packed record's field are not whole.
    `native` is false for an array that is unaligned, or whose bytes are `swapped`.
    `offset` counts the elements between a GPU tensor's allocation and its start, where that is known.
    """

    shape: tuple[int, ...]
    strides: tuple[float, ...]
    native: bool = True
    offset: int | None = None
    swapped: bool = False

    @classmethod
    def of(cls, array: Array) -> Layout:
        item = max(array.itemsize, 1)
        strides = tuple(stride / item if stride % item else stride // item for stride in array.strides)
        swapped = not array.dtype.isnative
        return cls(array.shape, strides, array.flags.aligned and not swapped, swapped=swapped)

    @property
    def memory_axes(self) -> tuple[int, ...]:
        """The axes from the slowest in memory to the fastest, as NumPy's loops nest them.

        Starting from C order, each axis moves inward past those with longer strides. An axis that is broadcast
        or has one element says nothing about order: it never moves, and others pass it only to pass a third.
        """
        steps = [abs(stride) if size > 1 else 0 for size, stride in zip(self.shape, self.strides, strict=True)]
        axes: list[int] = []
        for axis in reversed(range(len(steps))):
            place = 0
            for position, inner in enumerate(axes):
                if steps[axis] and steps[inner]:
                    if steps[inner] <= steps[axis]:
                        break
                    place = position + 1
            axes.insert(place, axis)
        return tuple(axes)

    @property
    def contiguous(self) -> bool:
        """Whether the elements fill one block of memory, going forward."""
        expected = 1
        for axis in reversed(self.memory_axes):
            if self.shape[axis] != 1 and self.strides[axis] != expected:
                return 0 in self.shape
            expected *= self.shape[axis]
        return True


@dataclass(frozen=True)
class Source:
    """Numbers as they were given.

    `values` is float32 or float64. Where that cannot be exact (text, fractions, huge integers) it is the
    nearest float64, and `literals` holds the originals. `format` is the dtype's, if the input had a float
    dtype. `private` means that no caller holds `values`, so a result need not copy it.
    """

    values: Array
    format: Format | None
    layout: Layout
    literals: Array | None = None
    private: bool = False

    @property
    def natural_format(self) -> Format:
        """The format that `arithmetic=None` stands for."""
        return self.format if self.format is not None and self.format.width >= 16 else BINARY32

    def snapshot(self) -> Source:
        """The same numbers, out of the caller's reach."""
        if self.private:
            return self
        return Source(self.values.copy(order="K"), self.format, self.layout, self.literals, private=True)

    @property
    def _repeated(self) -> Source | None:
        """The one literal, if this is a broadcast view of it."""
        if self.literals is None or self.literals.size < 2 or any(self.literals.strides):
            return None
        return from_literals(np.array([self.literals.flat[0]], dtype=object))

    def part(self, piece: slice) -> Source:
        """Some of the rows."""
        literals = None if self.literals is None else self.literals[piece]
        return Source(self.values[piece], self.format, Layout.of(self.values[piece]), literals, self.private)

    def transposed(self) -> Source:
        """The same numbers with their axes reversed."""
        literals = None if self.literals is None else self.literals.T
        return Source(self.values.T, self.format, Layout.of(self.values.T), literals, self.private)

    def store(self, fmt: Format, *, saturate: bool = False, rounding: str = "nearest-even") -> Array:
        """The numbers rounded once, to nearest, into `fmt`. It may be `values` itself."""
        if (one := self._repeated) is not None:
            return np.full(self.values.shape, one.store(fmt, saturate=saturate, rounding=rounding)[0])
        if self.format is not None and fmt.holds(self.format):
            return finish(self.values, fmt)
        arithmetic = Arithmetic(fmt, rounding, saturate=saturate)
        stored = operate("convert", (self.values,), arithmetic)
        if self.literals is not None and fmt != BINARY64:
            # Rounding twice goes wrong only where the first rounding lands on a tie of the second.
            with np.errstate(all="ignore"):
                suspect = np.abs(self.values) / spacing(self.values, fmt) % 1 == 0.5
            suspect |= np.isinf(self.values) | (fmt.precision > 51)
            stored = np.array(stored)
            stored[suspect] = [_rounded(literal, arithmetic) for literal in self.literals[suspect]]
        if saturate and fmt.infinity_bits is not None:
            # An infinite input is a value of the format, not an overflow.
            stored = np.where(np.isinf(self.values) & self._truly_infinite(), self.values, stored)
        return finish(stored, fmt)

    def _truly_infinite(self) -> Array:
        infinite = np.array(np.isinf(self.values))
        if self.literals is not None:
            infinite[infinite] = [isinstance(as_literal(x).magnitude, float) for x in self.literals[infinite]]
        return infinite

    def loss(self, stored: Array) -> Array:
        """What storing added to each number, as float64."""
        if (one := self._repeated) is not None:
            return np.broadcast_to(one.loss(stored.flat[:1])[0], stored.shape)
        with np.errstate(all="ignore"):
            loss = np.where(same_bits(stored, self.values), 0.0, np.subtract(stored, self.values, dtype=np.float64))
        if self.literals is not None:
            excess = map(_excess, map(float, self.values.flat), self.literals.flat)
            loss += np.fromiter(excess, np.float64, loss.size).reshape(loss.shape)
        return loss


def _rounded(literal: object, arithmetic: Arithmetic) -> float:
    return to_float(round_literal(as_literal(literal), arithmetic).bits, arithmetic.format)


def _excess(value: float, literal: Any, context: Context = Context(prec=20, traps=[])) -> float:  # noqa: B008
    """value - literal, where value is the literal's nearest float64."""
    if not math.isfinite(value) or not value:
        return 0.0
    try:
        return float(context.subtract(Decimal(value), Decimal(literal)))
    except (ArithmeticError, TypeError):
        return float(Fraction(value) - as_literal(literal).value)


def nearest_double(item: Any) -> float:
    """Text or any real number, as the nearest float64."""
    if isinstance(item, float):
        return item
    if isinstance(item, str) and len(item) < 400 and item.isascii() and "_" not in item:
        try:
            return float(item)
        except ValueError:
            pass
    return _rounded(item, _DOUBLE)


def from_literals(literals: Array) -> Source:
    """A source from an object array of text or exact numbers."""
    values = np.fromiter(map(nearest_double, literals.flat), np.float64, literals.size)
    values = values.reshape(literals.shape)
    return Source(values, None, Layout.of(values), literals, private=True)


def widest(formats: Sequence[Format]) -> Format:
    """The one of `formats` that holds the others, or else the narrowest standard format that does."""
    for candidate in (*formats, BINARY32):
        if all(candidate.holds(fmt) for fmt in formats):
            return candidate
    return BINARY64


def value_format(storage: Any) -> Format:
    """The format of the values in a storage. A block format's are binary32."""
    return BINARY32 if block_format(storage) else as_format(storage)


def natural_format(sources: Sequence[Source], storage: Any = None) -> Format:
    """What `arithmetic=None` means: at least binary32 with a `storage`, and otherwise the inputs' format.

    Lists and scalars follow the arrays beside them.
    """
    if storage is not None:
        return widest([BINARY32, value_format(storage)])
    return widest([source.natural_format for source in sources if source.format is not None] or [BINARY32])
