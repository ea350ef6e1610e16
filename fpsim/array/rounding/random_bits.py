"""Seeded random numbers on arrays: random bits, uniform numbers and shuffles, all from the hash in `fpsim.rng`.

A `key` names a stream, which has 64 random bits at each index.
"""

from __future__ import annotations

import numpy as np

from fpsim import rng
from fpsim.array.containers import CHUNK, Array

_STEPS = [(np.uint64(shift), np.uint64(multiplier)) for shift, multiplier in rng.MIX_STEPS]
_LAST_SHIFT = np.uint64(rng.MIX_LAST_SHIFT)
_GOLDEN = np.uint64(rng.GOLDEN)
_RAMP = np.arange(CHUNK, dtype=np.uint64) * _GOLDEN


def mix(values: Array) -> Array:
    """`rng.mix` of each element of a uint64 array, in place."""
    for shift, multiplier in _STEPS:
        values ^= values >> shift
        values *= multiplier
    values ^= values >> _LAST_SHIFT
    return values


def bits_at(key: int, index: Array) -> Array:
    """`rng.word(key, i)` for each i in `index`."""
    state = np.array(index, dtype=np.uint64)
    state *= _GOLDEN
    state += np.uint64((key + rng.GOLDEN) & rng.MASK)
    return mix(state)


def consecutive_bits(key: int, count: int, start: int = 0) -> Array:
    """`bits_at` for the `count` indices from `start` on."""
    out = np.empty(count, dtype=np.uint64)
    for low in range(0, count, CHUNK):
        part = out[low : low + CHUNK]
        mix(np.add(_RAMP[: len(part)], np.uint64((key + (start + low + 1) * rng.GOLDEN) & rng.MASK), out=part))
    return out


def as_uniform(bits: Array) -> Array:
    """Random bits as multiples of 2**-53 in [0, 1)."""
    return (bits >> np.uint64(11)).astype(np.float64) * 2.0**-53


def uniform(key: int, count: int, start: int = 0) -> Array:
    """`as_uniform` of `consecutive_bits`."""
    return as_uniform(consecutive_bits(key, count, start))


def permutation(key: int, count: int) -> Array:
    """A uniform shuffle of range(count). A stream never repeats a value, so any sort gives this order."""
    return np.argsort(consecutive_bits(key, count))


def sampled(key: int, count: int, size: int) -> Array:
    """The first `size` of `permutation(key, count)`, without sorting the rest."""
    if size >= count:
        return permutation(key, count)
    drawn = consecutive_bits(key, count)
    first = np.argpartition(drawn, size)[:size]
    return first[np.argsort(drawn[first])]
