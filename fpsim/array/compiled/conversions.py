"""Rounding a whole array into a narrow format, in one pass over memory."""

from __future__ import annotations

import numpy as np

from fpsim.array.compiled.intrinsics import prefer_wide_vectors
from fpsim.array.compiled.loader import compiled
from fpsim.array.compiled.rounding import Rule, randoms_for, round_carrier, round_row, rule_for
from fpsim.array.containers import CHUNK, Array, is_plain, pieces, read_only
from fpsim.array.rounding.random_bits import consecutive_bits
from fpsim.array.rounding.to_format import Rounder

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


def _round_randomly(values: Array, out: Array, randoms: Array, rule: Rule) -> None:
    for i in range(len(values)):
        out[i] = round_carrier(np.float64(values[i]), randoms[i], rule)


def converted(values: Array, rounder: Rounder, key: int | None) -> Array | None:
    """The values rounded by a compiled loop, or None if NumPy should do it.

    Stochastic rounding gives element i the random bits at index i of the stream `key`.
    """
    if np.size(values) < _BLOCK or not rounder.narrow or not is_plain(values):
        return None
    if (loop := compiled(_round_all if key is None else _round_randomly, values.size * _SECONDS_EACH)) is None:
        return None
    rule = rule_for(rounder.arithmetic)
    given = read_only(values.reshape(-1))
    out = np.empty(len(given), dtype=rounder.dtype)
    if key is None:
        loop(given, out, np.empty(_BLOCK), rule)
    else:
        for part in pieces(len(given), CHUNK):
            random_bits = consecutive_bits(key, len(given[part]), part.start)
            loop(given[part], out[part], randoms_for(rounder.arithmetic, random_bits), rule)
    return out.reshape(values.shape)
