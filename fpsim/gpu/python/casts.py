"""Conversions between the integers and the floats of registers."""

from __future__ import annotations

from typing import Any

import numpy as np

from fpsim.array.adders.calculator import Calculator
from fpsim.array.containers import Array
from fpsim.ieee.arithmetic import Arithmetic
from fpsim.ieee.formats import BINARY64

# The largest float64 that a signed 64-bit integer holds.
_LARGEST_INTEGER = 2**63 - 1024


def integer_dtype(dtype: Any) -> np.dtype[Any] | None:
    """The integer or boolean type that `dtype` names, or None if it names neither."""
    try:
        found: np.dtype[Any] = np.dtype(dtype)
    except (TypeError, ValueError):
        return None
    return found if found.kind in "iub" else None


def floats_to_integers(values: Array, dtype: np.dtype[Any]) -> Array:
    """Floats cut toward zero and clamped to the type's range. A NaN gives 0, or True."""
    floats = values.astype(np.float64)
    if dtype.kind == "b":
        return np.asarray(floats != 0)
    top = min(np.iinfo(dtype).max, _LARGEST_INTEGER)
    return np.asarray(np.clip(np.nan_to_num(floats), float(np.iinfo(dtype).min), float(top))).astype(dtype)


def integers_to_items(values: Array, adder: Calculator, target: Arithmetic, position: Array) -> Array:
    """Integers rounded once into `target`. `position` tells threads apart, for stochastic rounding."""
    wide = adder.within(adder.arithmetic.replace(format=BINARY64))
    if np.abs(values.astype(np.float64)).max() < 2**53:
        return adder.within(target).apply("convert", wide.constants(values.astype(float), position))
    # Each half is exact in float64, so their fused sum is the only rounding.
    halves = [wide.constants(half.astype(float), position) for half in (values >> 32 << 32, values & 0xFFFFFFFF)]
    return adder.within(target).fuse(np.stack(halves))
