"""The pieces that every a-priori error bound is made of."""

from __future__ import annotations

import math
from collections.abc import Iterable

from fpsim.ieee.arithmetic import Arithmetic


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
