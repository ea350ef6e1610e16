"""One rounded operation, with a shorter way for the binary32 instructions that kernels spend their time in.

Those are first estimated in float64. Rounding the estimate gives the right result unless it lies near a point halfway
between two binary32 values, or below the normals. Only those few elements go to `operate`, so the bits are its bits.
"""

from __future__ import annotations

from collections.abc import Callable

import numpy as np

from fpsim.array.containers import CHUNK, Array, pieces
from fpsim.array.dispatch import operate
from fpsim.gpu.ptx.instructions.float_types import F32
from fpsim.ieee.arithmetic import Arithmetic

SINGLE = Arithmetic(F32.format)
# A float64 has 29 bits more than a binary32, and is halfway between two of those when only the first is set.
_EXTRA_MASK = (1 << 29) - 1
_HALFWAY = 1 << 28
# The error allowed to a math library, in units of a float64's last place. Those that NumPy uses promise 4 or fewer.
_LIBRARY_ERROR = 1024


def _multiply_add(a: Array, b: Array, c: Array) -> Array:
    """The product is exact, so this rounds once, and never moves a sum past a halfway point."""
    return np.asarray(a * b + c)


# Each estimate, and how far from a halfway point it must be to decide the result.
_ESTIMATES: dict[str, tuple[Callable[..., Array], int]] = {
    "fma": (_multiply_add, 0),
    "exp2": (np.exp2, _LIBRARY_ERROR),
    "log2": (np.log2, _LIBRARY_ERROR),
    "tanh": (np.tanh, _LIBRARY_ERROR),
    "rsqrt": (lambda a: 1 / np.sqrt(a), _LIBRARY_ERROR),
}


def rounded(name: str, operands: tuple[Array, ...], arithmetic: Arithmetic) -> Array:
    """`operate` on registers, which also knows "rcp"."""
    if name == "rcp":
        return operate("div", (np.ones(1, operands[0].dtype), *operands), arithmetic)
    if name not in _ESTIMATES or arithmetic != SINGLE:
        return operate(name, operands, arithmetic)
    out = np.empty(np.broadcast(*operands).shape, np.float32)
    doubtful = np.empty(out.shape, bool)
    # A few rows at a time, so that the float64 temporaries stay in cache.
    for rows in pieces(len(out), max(CHUNK // out.shape[1], 1)):
        doubtful[rows] = _estimate(name, [x[rows] if len(x) > 1 else x for x in operands], out[rows])
    if doubtful.any():
        where = np.unravel_index(np.flatnonzero(doubtful), out.shape)
        out[where] = operate(name, tuple(np.broadcast_to(x, out.shape)[where] for x in operands), SINGLE)
    return out


def _estimate(name: str, operands: list[Array], out: Array) -> Array:
    """Put the rounded estimates in `out`, and return where they are in doubt."""
    function, margin = _ESTIMATES[name]
    estimate = function(*[x.astype(np.float64) for x in operands])
    out[...] = estimate
    extra_bits = estimate.view(np.uint64).astype(np.uint32) & _EXTRA_MASK
    near_halfway = extra_bits - (_HALFWAY - margin) <= 2 * margin if margin else extra_bits == _HALFWAY
    # Subtracting one wraps the zeros out of the way. They are safe: a result near half the least subnormal is exact.
    tiny = (out.view(np.uint32) & ~F32.sign) - 1 < F32.min_normal_bits
    return np.asarray(near_halfway | tiny)
