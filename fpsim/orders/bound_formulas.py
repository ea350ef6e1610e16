"""Formulas that worst-case error bounds share, for compute/sum_bounds.py and for orders that state their own."""

from __future__ import annotations

import math
from collections.abc import Iterable

import numpy as np

from fpsim.array.containers import Array
from fpsim.array.exact import exact_dots
from fpsim.ieee.arithmetic import Arithmetic
from fpsim.ieee.formats import Format


def growth(roundoff: float) -> float:
    """A bound on the product of (1 + u) over some roundings, less 1, given the sum of their u.

    For h equal roundings it is below Higham's gamma_h = hu / (1 - hu), and it still holds once hu >= 1.
    """
    return math.expm1(roundoff) if roundoff < 700 else math.inf


def underflow_allowance(arithmetics: Iterable[Arithmetic], multiplies: bool) -> float:
    """The most that one operation can lose below the normal range. An addition loses nothing unless it flushes."""
    return max(
        float(a.format.min_normal if a.flush_subnormals else a.format.min_subnormal * multiplies) for a in arithmetics
    )


def lined_up_size(a: Array, b: Array, storage: Format, start: Array | None) -> Array:
    """|start| plus the sum of |a b| as a matrix unit lines it up, with a subnormal as the smallest normal number."""
    smallest = float(storage.min_normal)
    lifted = [np.where(x == 0, 0, np.maximum(np.abs(x), smallest)) for x in (a, b)]
    return np.asarray(exact_dots(*lifted).floats() + (0 if start is None else np.abs(start)))
