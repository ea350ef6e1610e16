"""Lanes of a register that have no defined value, because an integer was divided by zero.

Every lane computes both sides of a `where`, so the division itself is no fault. The mark follows the value,
and the fault comes only if an active lane stores it, or uses it as an index or a mask.
"""

from __future__ import annotations

from collections.abc import Iterable
from typing import NamedTuple

import numpy as np

from fpsim.array.containers import Array

DIVISIONS = frozenset(("floor_divide", "remainder"))
# One operand with this value decides the result alone, as in `(d != 0) & (n // d > 1)`.
DECIDED_BY = {"bitwise_and": False, "logical_and": False, "bitwise_or": True, "logical_or": True}


class Undefined(NamedTuple):
    """Which lanes, and the source line of the division."""

    lanes: Array
    line: str


def within(mark: Undefined | None, lanes: Array) -> Undefined | None:
    """A mark, kept only in some lanes."""
    if mark is None:
        return None
    kept = mark.lanes & lanes
    return Undefined(kept, mark.line) if kept.any() else None


def union(marks: Iterable[Undefined | None]) -> Undefined | None:
    found = [mark for mark in marks if mark is not None]
    if not found:
        return None
    return Undefined(np.logical_or.reduce(np.broadcast_arrays(*(mark.lanes for mark in found))), found[0].line)
