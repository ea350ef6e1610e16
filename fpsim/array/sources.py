"""Take in a user's numbers from Python without losing a bit, and round them once into a format."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from decimal import Context, Decimal
from fractions import Fraction
from typing import Any

import numpy as np

from fpsim import limits
from fpsim.array.containers import CHUNK, Array, container, finish, spacing
from fpsim.array.tiers import operate
from fpsim.errors import InputError, UnsupportedError, quoted
from fpsim.ieee.arithmetic import Arithmetic
from fpsim.ieee.formats import BINARY32, BINARY64, Format, format_of_dtype
from fpsim.ieee.literals import as_literal, round_literal
from fpsim.ieee.numbers import to_float

_DOUBLE = Arithmetic(BINARY64)


@dataclass(frozen=True)
class Layout:
    """How the user's array sat in memory. Library orders depend on it.

    `strides` are in elements. `native` is false for an unaligned or byte-swapped array.
    """

    shape: tuple[int, ...]
    strides: tuple[int, ...]
    native: bool = True

    @classmethod
    def of(cls, array: Array) -> Layout:
        strides = tuple(stride // max(array.itemsize, 1) for stride in array.strides)
        return cls(array.shape, strides, bool(array.flags.aligned and array.dtype.isnative))

    @property
    def memory_axes(self) -> tuple[int, ...]:
        """The axes from the slowest in memory to the fastest."""
        return tuple(sorted(range(len(self.shape)), key=lambda axis: -(abs(self.strides[axis]) or math.inf)))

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

    def store(self, fmt: Format, *, saturate: bool = False, rounding: str = "nearest-even") -> Array:
        """The numbers rounded once, to nearest, into `fmt`. It may be `values` itself."""
        if (one := self._repeated) is not None:
            return np.full(self.values.shape, one.store(fmt, saturate=saturate, rounding=rounding)[0])
        if self.format is not None and fmt.holds(self.format):
            return np.asarray(self.values, dtype=container(fmt))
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
            loss = np.where(stored == self.values, 0.0, np.subtract(stored, self.values, dtype=np.float64))
        if self.literals is not None:
            pairs = zip(self.values.ravel().tolist(), self.literals.ravel().tolist(), strict=True)
            loss += np.array([_excess(value, literal) for value, literal in pairs]).reshape(loss.shape)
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
    values = np.array([nearest_double(item) for item in literals.ravel().tolist()], dtype=np.float64)
    values = values.reshape(literals.shape)
    return Source(values, None, Layout.of(values), literals, private=True)


def _from_tensor(tensor: Any) -> Source:
    """A PyTorch tensor, by its methods alone."""
    try:
        host = tensor.detach().cpu()
        if host.is_complex():
            raise UnsupportedError("complex numbers are not modelled; pass the real and imaginary parts in turn")
        widen = host.is_floating_point() and host.element_size() < 4
        source = as_source((host.float() if widen else host).resolve_neg().numpy())
        layout = Layout(tuple(tensor.shape), tuple(tensor.stride()))
    except UnsupportedError:
        raise
    except (TypeError, RuntimeError, NotImplementedError) as error:
        raise InputError(f"cannot read this tensor: {str(error).splitlines()[0]}") from None
    return Source(source.values, format_of_dtype(tensor.dtype), layout, source.literals, source.private or widen)


def _from_sequence(items: Any) -> Source:
    if isinstance(items, Sequence):
        limits.check("elements", len(items), limits.ELEMENTS)
        if len(items) and hasattr(items[0], "shape") and not isinstance(items[0], np.generic):
            parts = [as_source(item) for item in items]
            items = [(part.values if part.literals is None else part.literals).tolist() for part in parts]
    try:
        array = np.array(items)
        if array.dtype.kind in "US" or (array.dtype.kind == "f" and np.any(np.abs(array) >= 2.0**53)):
            # NumPy would turn floats beside text into text, and huge integers beside floats into floats.
            array = np.array(items, dtype=object)
    except (ValueError, TypeError):
        raise InputError("the values do not form an array: rows differ in length, or hold no numbers") from None
    source = _from_array(array)
    return Source(source.values, None, source.layout, source.literals, private=True)


def _from_array(array: Array) -> Source:
    limits.check("elements", array.size, limits.ELEMENTS)
    kind, fmt = array.dtype.kind, format_of_dtype(array.dtype)
    if kind == "c":
        raise UnsupportedError("complex numbers are not modelled; pass the real and imaginary parts in turn")
    huge = kind in "iu" and array.size and max(int(array.max()), -int(array.min())) > 2**53
    if kind in "OUST" or huge or (kind == "f" and array.itemsize > 8):
        return from_literals((array.astype(str) if kind == "S" else array).astype(object))
    if kind in "mM" or not np.can_cast(array.dtype, np.float64):
        raise InputError(f"an array of {array.dtype} does not hold numbers")
    with np.errstate(invalid="ignore"):
        values = np.asarray(array, dtype=np.float64 if fmt is None else container(fmt))
    return Source(values, fmt, Layout.of(array), private=not np.may_share_memory(values, array))


def as_source(values: Any) -> Source:
    """Numbers from a list, text, or a NumPy, ml_dtypes, PyTorch, JAX or CuPy array. None is imported."""
    if isinstance(values, Source):
        return values
    if hasattr(values, "_as_source"):
        return as_source(values._as_source())
    if isinstance(values, np.ma.MaskedArray) and np.ma.is_masked(values):
        raise InputError("the array has masked elements; pass values.compressed() or values.filled(0)")
    if isinstance(values, np.ndarray | np.generic):
        return _from_array(np.asarray(values))
    if hasattr(values, "detach") and hasattr(values, "stride"):
        return _from_tensor(values)
    if hasattr(values, "__cuda_array_interface__") and hasattr(values, "get"):
        source = _from_array(np.asarray(values.get()))
        strides = tuple(stride // values.itemsize for stride in values.strides)
        return Source(source.values, source.format, Layout(tuple(values.shape), strides), source.literals, True)
    if hasattr(values, "__array__") or isinstance(values, memoryview) or hasattr(values, "typecode"):
        return _from_array(np.asarray(values))
    if values is None or isinstance(values, dict | set | frozenset | bytes):
        raise InputError(f"expected an array or a list of numbers, not {quoted(values)}")
    return _from_sequence(list(values) if isinstance(values, Iterator) else values)


def integer_array(values: Any) -> Array | None:
    """A host copy of an array or list of integers or booleans, or None if it holds anything else."""
    host = values.detach().cpu() if hasattr(values, "detach") else values
    try:
        array = np.asarray(host.get() if hasattr(host, "__cuda_array_interface__") else host)
    except (TypeError, ValueError):
        return None
    return array.copy() if array.dtype.kind in "iub" else None


def widest(formats: Sequence[Format]) -> Format:
    """The one of `formats` that holds the others, or else the narrowest standard format that does."""
    for candidate in (*formats, BINARY32):
        if all(candidate.holds(fmt) for fmt in formats):
            return candidate
    return BINARY64


def natural_format(sources: Sequence[Source]) -> Format:
    """What `arithmetic=None` means for several inputs. Lists and scalars follow the arrays beside them."""
    return widest([source.natural_format for source in sources if source.format is not None] or [BINARY32])


def pieces(count: int, size: int = 64 * CHUNK) -> Iterator[slice]:
    """Consecutive slices that cover range(count)."""
    return (slice(low, min(low + size, count)) for low in range(0, count, size))
