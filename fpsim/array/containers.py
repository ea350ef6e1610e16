"""How values of a simulated format sit in NumPy arrays, and their bit patterns."""

from __future__ import annotations

import math
from collections.abc import Iterator
from functools import cache
from typing import Any

import numpy as np
from numpy.typing import NDArray

from fpsim.errors import UnsupportedError
from fpsim.ieee.formats import BINARY32, BINARY64, Format
from fpsim.ieee.rounding import no_nan

Array = NDArray[Any]

# Elements that an array operation handles at a time, so that its temporaries stay in cache.
CHUNK = 16_384


@cache
def container(fmt: Format) -> np.dtype[Any]:
    """float32 if it holds every value of the format, else float64."""
    if not BINARY64.holds(fmt):
        raise UnsupportedError(f"{fmt} does not fit in binary64, so only explain and fpsim.ieee can use it")
    return np.dtype(np.float32 if BINARY32.holds(fmt) else np.float64)


def item_bytes(fmt: Format) -> int:
    """Bytes for one value in a file or in a GPU's memory. tf32 travels in binary32's."""
    return 1 << max((fmt.width - 1).bit_length() - 3, 0)


def with_own_zeros(values: Array, fmt: Format) -> Array:
    """`values`, with +0 for each -0 if the format has no negative zero."""
    if fmt.negative_zero_bits is not None:
        return values
    return np.where(values == 0, values.dtype.type(0), values)


def finish(values: Array, fmt: Format) -> Array:
    """Values of `fmt` as a user gets them: in its container, with every NaN the positive quiet one."""
    with np.errstate(invalid="ignore"):  # Widening a signalling NaN would warn.
        values = with_own_zeros(np.asarray(values, dtype=container(fmt)), fmt)
    if values.size and np.isnan(values.max()):
        if fmt.nan_bits is None:
            raise no_nan(fmt)
        return np.where(np.isnan(values), values.dtype.type(np.nan), values)
    return values


def is_plain(values: Array) -> bool:
    """Whether an array is one aligned run of the host's float32 or float64, in C order."""
    return values.dtype in (np.float32, np.float64) and values.flags.c_contiguous and values.flags.aligned


def read_only(values: Array) -> Array:
    """A view that refuses writes, for an array that a result keeps and also hands out."""
    view = values.view()
    view.flags.writeable = False
    return view


def freeze_arrays(record: Any) -> None:
    """Make the arrays in a frozen dataclass's fields read-only, in tuples and lists too."""

    def frozen(item: Any) -> Any:
        if type(item) in (tuple, list):
            return type(item)(map(frozen, item))
        return read_only(item) if isinstance(item, np.ndarray) else item

    for name, value in list(vars(record).items()):
        object.__setattr__(record, name, frozen(value))


def to_bits(values: Array, fmt: Format) -> Array:
    """The patterns of values of `fmt`, in the narrowest unsigned type that holds them."""
    flat = with_own_zeros(np.asarray(values, dtype=np.float64).reshape(-1), fmt)
    size = np.where(np.isfinite(flat), np.abs(flat), 0.0)
    scale = np.where(size < float(fmt.min_normal), fmt.min_exponent, np.frexp(size)[1] - 1).astype(np.int32)
    significand = np.ldexp(size, fmt.fraction_bits - scale).astype(np.uint64)
    bits = ((scale - fmt.min_exponent).astype(np.uint64) << np.uint64(fmt.fraction_bits)) + significand
    bits[np.isinf(flat)] = fmt.infinity_bits or 0
    bits[np.signbit(flat)] |= np.uint64(fmt.sign_bit)
    bits[np.isnan(flat)] = fmt.nan_bits or 0
    return bits.astype(np.min_scalar_type(2 * fmt.sign_bit - 1)).reshape(np.shape(values))


def from_bits(bits: Array, fmt: Format) -> Array:
    """The values of patterns of `fmt`."""
    flat = np.asarray(bits).astype(np.uint64).reshape(-1)
    magnitude = (flat & np.uint64(fmt.sign_bit - 1)).astype(np.int64)
    scale = np.maximum(magnitude >> fmt.fraction_bits, 1)
    significand = magnitude - ((scale - 1) << fmt.fraction_bits)
    with np.errstate(over="ignore"):
        values = np.ldexp(significand.astype(np.float64), (scale - fmt.bias - fmt.fraction_bits).astype(np.int32))
    values[magnitude > fmt.max_finite_bits] = np.nan
    if fmt.infinity_bits is not None:
        values[magnitude == fmt.infinity_bits] = np.inf
    values = np.where(flat >= np.uint64(fmt.sign_bit), -values, values)
    if fmt.negative_zero_bits is None:
        values[flat == np.uint64(fmt.sign_bit)] = np.nan
    return np.asarray(values, dtype=container(fmt)).reshape(np.shape(bits))


def same_bits(a: Array, b: Array) -> Array:
    """Where two arrays hold the same value. The sign of zero counts, and all NaNs are one class."""
    return np.asarray(((a == b) & (np.signbit(a) == np.signbit(b))) | (np.isnan(a) & np.isnan(b)))


def spacing(values: Array, fmt: Format) -> Array:
    """One unit in the last place of `fmt` at each finite value."""
    exponent = np.where(values == 0, fmt.min_exponent, np.maximum(np.frexp(values)[1] - 1, fmt.min_exponent))
    return np.asarray(np.ldexp(1.0, (exponent - fmt.fraction_bits).astype(np.int32)))


def pieces(count: int, size: int = 64 * CHUNK) -> Iterator[slice]:
    """Consecutive slices that cover range(count)."""
    return (slice(low, min(low + size, count)) for low in range(0, count, size))


def chunk_indices(shape: tuple[int, ...], size: int) -> Iterator[tuple[slice, ...]]:
    """Indices that cover an array of this shape in C order, each of at most `size` elements."""
    if math.prod(shape) <= size:
        yield ()
        return
    inner = math.prod(shape[1:])
    for rows in pieces(shape[0], max(size // inner, 1)):
        yield from ((rows, *rest) for rest in chunk_indices(shape[1:], size))
