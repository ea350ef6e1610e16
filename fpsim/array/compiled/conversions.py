"""Rounding a whole array into a narrow format, in one pass over memory."""

from __future__ import annotations

import numpy as np

from fpsim.array.compiled.intrinsics import prefer_wide_vectors
from fpsim.array.compiled.loader import compiled
from fpsim.array.compiled.rounding import Rule, round_row, rule_for
from fpsim.array.containers import Array, is_plain, read_only
from fpsim.array.rounding import Rounder

# What the loop saves on each value, beside NumPy's several passes.
_SECONDS_EACH = 2e-9
# Values rounded together. One that is outside the normal range slows only its own block.
_BLOCK = 256


def _round_all(values: Array, out: Array, spare: Array, rule: Rule) -> None:
    prefer_wide_vectors()
    for first in range(0, len(values), _BLOCK):
        given = values[first : first + _BLOCK]
        rounded = out[first : first + _BLOCK]
        carriers = spare[: len(given)]
        for i in range(len(given)):
            carriers[i] = given[i]
        round_row(carriers, rule)
        for i in range(len(given)):
            rounded[i] = carriers[i]


def converted(values: Array, rounder: Rounder) -> Array | None:
    """The values rounded by the compiled loop, or None if NumPy should do it."""
    if np.size(values) < _BLOCK or not rounder.narrow or rounder.arithmetic.stochastic or not is_plain(values):
        return None
    if (loop := compiled(_round_all, values.size * _SECONDS_EACH)) is None:
        return None
    out = np.empty(values.shape, dtype=rounder.dtype)
    loop(read_only(values.reshape(-1)), out.reshape(-1), np.empty(_BLOCK), rule_for(rounder.arithmetic))
    return out
