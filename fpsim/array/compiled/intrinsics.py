"""Machine instructions that Python lacks, such as a fused multiply-add: in plain Python, and as Numba emits them."""

from __future__ import annotations

import struct
from typing import Any

import numpy as np

from fpsim.ieee.arithmetic import Arithmetic
from fpsim.ieee.formats import BINARY32, BINARY64
from fpsim.ieee.operations import on_floats

_pack_float, _unpack_float = struct.Struct("d").pack, struct.Struct("d").unpack
_pack_bits, _unpack_bits = struct.Struct("q").pack, struct.Struct("q").unpack


def bits_of(value: float) -> int:
    """A float64's pattern, as a signed integer."""
    bits: int = _unpack_bits(_pack_float(value))[0]
    return bits


def float_of(bits: int) -> float:
    """The float64 with a pattern, given as a signed integer."""
    value: float = _unpack_float(_pack_bits(bits))[0]
    return value


def fma(a: Any, b: Any, c: Any) -> Any:
    """a x b + c with one rounding, to nearest-even. All three are float32, or all are float64."""
    fmt = BINARY32 if isinstance(c, np.float32) else BINARY64
    return type(c)(on_floats("fma", map(float, (a, b, c)), Arithmetic(fmt)))


def prefer_wide_vectors() -> None:
    """Let the calling function's loops use 512-bit vectors. LLVM holds them back even on a CPU that has them."""


def teach(numba: Any) -> None:
    """Give Numba its form of each function here."""

    def emit_fma(context: Any, builder: Any, signature: Any, operands: Any) -> Any:
        return builder.fma(*operands)

    def emit_preference(context: Any, builder: Any, signature: Any, operands: Any) -> Any:
        # llvmlite's own `add` takes only the attributes that have no value.
        set.add(builder.function.attributes, '"prefer-vector-width"="512"')
        return context.get_dummy_value()

    prefer = numba.extending.intrinsic(lambda context: (numba.types.none(), emit_preference))
    numba.extending.overload(prefer_wide_vectors, inline="always")(lambda: lambda: prefer())
    fused = numba.extending.intrinsic(lambda context, a, b, c: (c(c, c, c), emit_fma))
    forms: dict[Any, Any] = {
        bits_of: lambda value: lambda value: np.float64(value).view(np.int64),
        float_of: lambda bits: lambda bits: np.int64(bits).view(np.float64),
        fma: lambda a, b, c: lambda a, b, c: fused(a, b, c),
    }
    for function, form in forms.items():
        numba.extending.overload(function, jit_options={"_nrt": False, "forceinline": True})(form)
