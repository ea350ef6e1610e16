"""The NumPy ufuncs that a kernel's registers take, computed on their data for `registers.py`."""

from __future__ import annotations

import numpy as np

from fpsim.array.adders.base import Adder
from fpsim.array.adders.calculator import values_of, with_values
from fpsim.array.containers import Array, with_own_zeros
from fpsim.errors import UnsupportedError
from fpsim.ieee.elementary import FUNCTIONS

# NumPy's names for the operations that round, and fpsim's.
ROUNDED = {"add": "add", "subtract": "sub", "multiply": "mul", "divide": "div", "sqrt": "sqrt", "fma": "fma"}
ROUNDED |= {"power" if name == "pow" else name: name for name in FUNCTIONS}
# These give a float even from integers.
ALWAYS_FLOAT = ROUNDED.keys() - {"add", "subtract", "multiply"} | {"fabs", "rint", "copysign"}
PREDICATES = {"less", "less_equal", "greater", "greater_equal", "equal", "not_equal"}
PREDICATES |= {"isnan", "isinf", "isfinite", "signbit"}
# These give a value of the format from values of the format, so they need no rounding.
_EXACT = {"negative", "positive", "absolute", "fabs", "copysign", "sign"}
_INTEGRAL = {"floor", "ceil", "trunc", "rint"}
_CHOICES = {"maximum": np.greater_equal, "minimum": np.less_equal, "fmax": np.greater_equal, "fmin": np.less_equal}
_ON_FLOATS = {*ROUNDED, *PREDICATES, *_EXACT, *_INTEGRAL, *_CHOICES}
_INTEGER_ARITHMETIC = {"floor_divide", "remainder", "left_shift", "right_shift"}
_INTEGER_ONLY = {*_INTEGER_ARITHMETIC, "invert", "logical_not", "bitwise_count"}
_INTEGER_ONLY |= {f"{kind}_{logic}" for kind in ("bitwise", "logical") for logic in ("and", "or", "xor")}
_ARITHMETIC = {*ROUNDED, *_INTEGER_ARITHMETIC, "negative", "positive", "sign"}


def not_simulated(what: str, where: str = "") -> UnsupportedError:
    return UnsupportedError(f"{what} is not simulated{where}, and fpsim will not use the host's instead")


def on_integers(name: str, operands: list[Array]) -> Array:
    """A ufunc on 64-bit integers and masks. In arithmetic, a mask counts as 0 or 1."""
    if name not in _ON_FLOATS and name not in _INTEGER_ONLY:
        raise not_simulated(name)
    if name in _INTEGRAL:
        return operands[0]  # NumPy before 2.1 would give floats.
    if name in _ARITHMETIC:
        operands = [x.astype(np.int64) if x.dtype == bool else x for x in operands]
    data = np.asarray(getattr(np, name)(*operands))
    return data.astype(np.int64) if data.dtype.kind == "u" else data


def on_floats(name: str, items: list[Array], adder: Adder) -> Array:
    """A ufunc on an adder's items. It gives items, or for one of the `PREDICATES` a mask."""
    if name in ROUNDED:
        return adder.apply(ROUNDED[name], *items)
    if name not in _ON_FLOATS:
        raise not_simulated(name, " on floats" if name in _INTEGER_ONLY else "")
    values = [values_of(x) for x in items]
    if name in ("fmax", "fmin"):
        # As in CUDA, a NaN loses, and +0 is larger than -0.
        first, second = values
        tied = _CHOICES[name](np.copysign(1, first), np.copysign(1, second))
        return np.where(np.where(first == second, tied, _CHOICES[name](first, second)) | np.isnan(second), *items)
    if name in _CHOICES:
        return np.where(_CHOICES[name](*values) | np.isnan(values[0]), *items)
    result = np.asarray(getattr(np, name)(*values))
    if name in _INTEGRAL:
        return adder.apply("convert", with_values(items[0], result))
    if name in _EXACT:
        return with_values(items[0], with_own_zeros(result, adder.arithmetic.format))
    return result
