"""Correctly rounded array operations, each by the fastest of three methods that is provably right.

1. The host's float32 or float64 instruction, where that is the arithmetic.
2. A float64 carrier with error-free transformations, a cache-sized chunk at a time, rescaled if need be.
3. The scalar model, for the elements that the carrier cannot prove.

Elementary functions have a method of their own, in `array/elementary/`.
Operands must already be values of the arithmetic's format, except for "convert".
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from fpsim.array.compiled.conversions import converted
from fpsim.array.containers import CHUNK, Array, pieces, with_own_zeros
from fpsim.array.rounding.error_free import Pair, two_fma, two_product, two_quotient, two_root, two_sum
from fpsim.array.rounding.random_bits import consecutive_bits
from fpsim.array.rounding.rescaling import rescaled_fma
from fpsim.array.rounding.to_format import Rounder, in_safe_range, rounder_for, to_odd
from fpsim.ieee.arithmetic import Arithmetic
from fpsim.ieee.elementary import FUNCTIONS
from fpsim.ieee.modes import Mode
from fpsim.ieee.operations import on_floats
from fpsim.ieee.rounding import EXTRA_BITS

_NATIVE: dict[str, Callable[..., Any]] = {
    "add": np.add,
    "sub": np.subtract,
    "mul": np.multiply,
    "div": np.divide,
    "sqrt": np.sqrt,
}
_PAIRS: dict[str, Callable[..., Pair]] = {
    "convert": lambda a: (a, np.zeros_like(a)),
    "add": two_sum,
    "mul": two_product,
    "div": two_quotient,
    "sqrt": two_root,
    "fma": two_fma,
}
# The operations that are a x b + c for some a, b and c.
_AS_FMA: dict[str, Callable[..., tuple[Any, ...]]] = {
    "add": lambda a, c: (a, 1.0, c),
    "mul": lambda a, b: (a, b, 0.0),
    "fma": lambda a, b, c: (a, b, c),
}
# The scalar model is the quicker for fewer elements than this.
_RESCALE_FROM = 16


def operate(
    name: str, operands: tuple[Array, ...], arithmetic: Arithmetic, random_bits: Array | int | None = None
) -> Array:
    """One rounded operation on broadcast operands.

    Under stochastic rounding `random_bits` has a uint64 for each element, or is the key of a stream from which
    element i draws at index i. NaN results are not yet canonical.
    """
    rounder = rounder_for(arithmetic)
    with np.errstate(all="ignore"):
        if rounder.native and name == "convert":
            return np.asarray(operands[0], dtype=rounder.dtype)
        if rounder.native and name in _NATIVE:
            return np.asarray(_NATIVE[name](*operands, dtype=rounder.dtype))
        if name == "convert" and not isinstance(random_bits, np.ndarray):
            rounded = converted(operands[0], rounder, random_bits if arithmetic.stochastic else None)
            if rounded is not None:
                return with_own_zeros(rounded, arithmetic.format)
        given = [*operands, random_bits] if isinstance(random_bits, np.ndarray) else list(operands)
        out = np.empty(np.broadcast(*given).shape, dtype=rounder.dtype)
        flat = out.reshape(-1)
        start = 0
        for parts in _chunks(given, out.shape, _chunk_length(name, len(given))):
            count = len(parts[0])
            chunk_bits = parts.pop() if isinstance(random_bits, np.ndarray) else None
            if isinstance(random_bits, int):
                chunk_bits = consecutive_bits(random_bits, count, start)
            _round_chunk(name, parts, rounder, chunk_bits, flat[start : start + count])
            start += count
        return with_own_zeros(out, arithmetic.format)


def _chunk_length(name: str, inputs: int) -> int:
    """Elements at a time, so that temporaries stay in cache. A conversion or a root has few, and a series many."""
    if name in FUNCTIONS:
        return CHUNK // 2
    return CHUNK * 4 if inputs == 1 else CHUNK


def _chunks(arrays: list[Array], shape: tuple[int, ...], step: int) -> Iterator[list[Array]]:
    """The broadcast arrays in C order, as 1-D pieces of float64 values or uint64 random bits."""
    dtypes = [np.uint64 if array.dtype.kind == "u" else np.float64 for array in arrays]
    size = math.prod(shape)
    if all(array.shape == shape and array.flags.c_contiguous for array in arrays):
        flat = [(array.reshape(-1), dtype) for array, dtype in zip(arrays, dtypes, strict=True)]
        for part in pieces(size, step):
            yield [np.asarray(array[part], dtype) for array, dtype in flat]
    elif size > step:
        for piece in np.nditer(arrays, ["external_loop", "buffered"], op_dtypes=dtypes, order="C", buffersize=step):
            yield [np.asarray(piece)] if len(arrays) == 1 else list(piece)
    elif size:
        whole: list[Array] = [np.empty(shape, dtype) for dtype in dtypes]
        for target, array in zip(whole, arrays, strict=True):
            target[...] = array
        yield [target.reshape(-1) for target in whole]


def _round_chunk(name: str, operands: list[Array], rounder: Rounder, random_bits: Array | None, out: Array) -> None:
    """The operation on 1-D float64 operands of one length, in `out`."""
    if name != "convert":
        operands = [rounder.flush(x) for x in operands]
    if name in FUNCTIONS:
        # Its tables take a moment to build, so it is not imported at start-up.
        from fpsim.array.elementary import functions

        out[...] = functions.evaluate(name, operands, rounder, random_bits)
        return
    if name == "sub":
        name = "add"
        operands = [operands[0], -operands[1]]
    if not rounder.narrow:
        out[...] = _wide(name, operands, rounder, random_bits)
        return
    if name == "convert":
        carrier = operands[0]
    elif name == "mul":
        carrier = operands[0] * operands[1]
    elif name in ("add", "fma"):
        first = operands[0] if name == "add" else operands[0] * operands[1]
        carrier = odd_sum(first, operands[-1], rounder.arithmetic.mode)
    else:
        carrier = to_odd(*_PAIRS[name](*operands))
    rounder.round(carrier, random_bits, out)


def odd_sum(a: Array, b: Array, mode: Mode) -> Array:
    """a + b rounded to odd in float64."""
    if mode.downward:
        # Negating twice changes nothing but the sign of an exact zero, which is negative in this mode.
        return -to_odd(*two_sum(-a, -b))
    return to_odd(*two_sum(a, b))


def _host(name: str, operands: list[Array]) -> Array:
    """The operation in plain float64."""
    if name == "fma":
        # A product that overflows in float64 must not cancel an infinite addend.
        a, b, c = operands
        return np.where(np.isinf(c) & np.isfinite(a) & np.isfinite(b), c, a * b + c)
    return operands[0] if name == "convert" else np.asarray(_NATIVE[name](*operands))


def _wide(name: str, operands: list[Array], rounder: Rounder, random_bits: Array | None) -> Array:
    """The operation in a format too wide for one float64 to carry its results."""
    high, low = _PAIRS[name](*operands)
    rounded, unproven = rounder.round_pair(high, low, random_bits)
    factors = operands[:2]
    zero_factor = (factors[0] == 0) | (factors[-1] == 0)
    if name == "fma":
        factors.append(factors[0] * factors[1])
    if name in ("mul", "div", "sqrt", "fma"):
        for factor in factors:
            unproven |= ~in_safe_range(factor) & ~zero_factor
    if name in ("div", "sqrt"):
        # The low part is approximate, so it proves nothing if it is very close to a step of the extra bits.
        steps = np.abs(low) / np.spacing(np.abs(high)) * 2.0 ** (EXTRA_BITS + 1)
        unproven |= (low != 0) & (np.abs(steps - np.rint(steps)) < 2.0**-14)
    if not unproven.any():
        return rounded
    # Exact zeros, which masked lanes make common, infinities and NaN need no rounding, so the host has them right.
    host = _host(name, operands)
    if rounder.arithmetic.mode.downward and name in ("add", "fma"):
        host = -_host(name, [-operands[0], *operands[1:-1], -operands[-1]])
    special = ~np.logical_and.reduce([np.isfinite(x) for x in operands]) | np.isnan(host)
    needs_no_rounding = special | ((host == 0) & (zero_factor | (name == "add")))
    host = np.where(np.isinf(host), np.copysign(rounder.infinite, host), host)
    rounded[needs_no_rounding] = host[needs_no_rounding]
    where = np.flatnonzero(unproven & ~needs_no_rounding)
    if name in _AS_FMA and len(where) >= _RESCALE_FROM:
        a, b, c = np.broadcast_arrays(*_AS_FMA[name](*(x[where] for x in operands)))
        rounded[where] = rescaled_fma(a, b, c, rounder, None if random_bits is None else random_bits[where])
        return rounded
    chosen_bits = [0] * len(where) if random_bits is None else random_bits[where].tolist()
    rows = zip(*(x[where].tolist() for x in operands), strict=True)
    rounded[where] = [scalar(name, row, rounder, bits) for row, bits in zip(rows, chosen_bits, strict=True)]
    return rounded


def scalar(name: str, operands: tuple[float, ...], rounder: Rounder, random_bits: int) -> float:
    """One element through the scalar model. The operands are exact and already flushed."""
    arithmetic = rounder.arithmetic
    if arithmetic.format.nan_bits is None and any(map(math.isnan, operands)):
        return math.nan  # The carrier holds a NaN where the format cannot; `finish` refuses one in a result.
    return on_floats(name, operands, arithmetic, random_bits)
