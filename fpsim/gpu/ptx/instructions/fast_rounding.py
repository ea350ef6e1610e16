"""Correct rounding of one operation, with a fast path for binary32 `fma`, `exp2`, `log2`, `tanh` and `rsqrt`.

Those are first estimated in float64. Rounding the estimate gives the right result unless it lies near a point halfway
between two binary32 values, or below the normals. Only those few elements go to `operate`, so the bits are its bits.
"""

from __future__ import annotations

from collections.abc import Callable

import numpy as np

from fpsim.array.containers import CHUNK, Array, pieces
from fpsim.array.rounding.operations import operate
from fpsim.gpu.ptx.instructions.float_types import F32
from fpsim.ieee.arithmetic import Arithmetic

SINGLE = Arithmetic(F32.format)
# A float64 has 29 bits more than a binary32, and is halfway between two of those when only the first is set.
_EXTRA_MASK = (1 << 29) - 1
_HALFWAY = 1 << 28
# The error allowed to a math library, in units of a float64's last place. Those that NumPy uses promise 4 or fewer.
_LIBRARY_ERROR = 1024


def _multiply_add(a: Array, b: Array, c: Array, out: Array) -> Array:
    """The product is exact, so this rounds once, and never moves a sum past a halfway point."""
    return np.asarray(np.add(np.multiply(a, b, out=out), c, out=out))


# Each estimate, and how far from a halfway point it must be to decide the result.
_ESTIMATES: dict[str, tuple[Callable[..., Array], int]] = {
    "fma": (_multiply_add, 0),
    "exp2": (np.exp2, _LIBRARY_ERROR),
    "log2": (np.log2, _LIBRARY_ERROR),
    "tanh": (np.tanh, _LIBRARY_ERROR),
    "rsqrt": (lambda a, out: np.reciprocal(np.sqrt(a), out=out), _LIBRARY_ERROR),
}


def rounded(name: str, operands: tuple[Array, ...], arithmetic: Arithmetic) -> Array:
    """`operate` on registers, which also knows "rcp"."""
    if name == "rcp":
        return operate("div", (np.ones(1, operands[0].dtype), *operands), arithmetic)
    if name not in _ESTIMATES or arithmetic != SINGLE:
        return operate(name, operands, arithmetic)
    out: Array = np.empty(np.broadcast(*operands).shape, np.float32)
    # A few rows at a time, so that the float64 temporaries stay in cache.
    for rows in pieces(len(out), max(2 * CHUNK // out.shape[1], 1)):
        _round_estimates(name, [x[rows] if len(x) > 1 else x for x in operands], out[rows])
    return out


def _round_estimates(name: str, operands: list[Array], out: Array) -> None:
    function, margin = _ESTIMATES[name]
    estimate = np.empty(out.shape)
    estimate[...] = operands[0]
    function(estimate, *operands[1:], out=estimate)
    out[...] = estimate
    # Each test is a distance above some pattern. What lies below that pattern wraps around, far out of the way.
    past_halfway = estimate.view(np.uint64).astype(np.uint32)
    past_halfway -= _HALFWAY - margin
    past_halfway &= _EXTRA_MASK
    # Zeros are safe, since a result near half the least subnormal is exact.
    past_zero = out.view(np.uint32) & ~F32.sign
    past_zero -= 1
    if past_halfway.min() <= 2 * margin or past_zero.min() < F32.min_normal_bits:
        doubtful = (past_halfway <= 2 * margin) | (past_zero < F32.min_normal_bits)
        out[doubtful] = operate(name, tuple(np.broadcast_to(x, out.shape)[doubtful] for x in operands), SINGLE)
