"""`Fingerprint`: a few numbers that tell whether two replayed tensors are equal, so that neither has to be kept.

It holds two sums of the elements with fixed random weights. A change in the tensor, even in one element, moves each sum
by about the norm of the change.
"""

from __future__ import annotations

import math
from bisect import bisect_left, bisect_right
from collections import defaultdict
from collections.abc import Iterable, Iterator
from functools import lru_cache
from typing import Generic, NamedTuple, TypeVar

import numpy as np

from fpsim import rng
from fpsim.array.containers import Array
from fpsim.array.rounding.random_bits import uniform
from fpsim.torch.comparison.gaps import norm

Item = TypeVar("Item")
# Two replays of one function differ by float64's own rounding. Usually that is far below this share of the norm.
_CLOSE = 1e-11
# Where terms cancel it is more, but in step with the real run's error: 2^-29 of that in float32. This leaves a margin.
_SHARE_OF_REAL_ERROR = 2.0**-20
# Elements this large, such as a mask's -1e9, would drown the others, so such a tensor is taken on a log scale.
_LARGE = 5000.5
_BLOCK = 1024


class Fingerprint(NamedTuple):
    """`size` is the number of elements, and `tolerance` how far the replay's own rounding may have moved the sums."""

    size: int
    first: float
    second: float
    tolerance: float

    def distance(self, other: Fingerprint) -> float:
        if self.size != other.size:
            return math.inf
        return max(abs(self.first - other.first), abs(self.second - other.second))

    def agrees(self, other: Fingerprint) -> bool:
        return self.distance(other) <= max(self.tolerance, other.tolerance)


@lru_cache(maxsize=64)
def _weights(count: int, stream: int) -> Array:
    """Two columns of numbers. None is near zero, so that every element counts."""
    draws = uniform(rng.stream(0, rng.Purpose.WEIGHTS, stream), 2 * count).reshape(count, 2) - 0.5
    return np.asarray(draws + np.sign(draws))


def _tamed(values: Array) -> Array:
    return np.asarray(np.nan_to_num(np.arcsinh(values), nan=900, posinf=800, neginf=-800))


class Measured(NamedTuple):
    """Exact values that are ready to be fingerprinted in any layout."""

    values: Array
    tolerance: float

    @classmethod
    def of(cls, exact: Array, real: Array, floor: float = 0.0) -> Measured:
        """`real` is what the run itself got. `floor` is a tolerance for values that should be zero."""
        if exact.dtype.kind == "c":
            exact, real = (x.real + math.pi * x.imag for x in (exact, real))
        values = exact.astype(np.float64, copy=False)
        if exact.dtype.kind != "f":
            return cls(values, 1e-14 * norm(values))
        with np.errstate(all="ignore"):
            if not max(values.max(), -values.min()) <= _LARGE:
                values, real = _tamed(values), np.arcsinh(real)
            size, errors = norm(values), real - values
            error = norm(errors)
            if not math.isfinite(error):
                error = norm(errors[np.isfinite(errors)])
        return cls(values, _CLOSE * size + _SHARE_OF_REAL_ERROR * error + floor)

    def fingerprint(self, listed: Array) -> Fingerprint:
        """The fingerprint of `self.values` in some layout."""
        flat, weights = listed.ravel(), _weights(_BLOCK, 0)
        blocks, rest = divmod(flat.size, _BLOCK)
        sums = flat[flat.size - rest :] @ weights[:rest]
        if blocks:
            of_blocks = flat[: flat.size - rest].reshape(blocks, _BLOCK) @ weights
            sums = sums + (of_blocks * _weights(1 << blocks.bit_length(), 1)[:blocks]).sum(0)
        return Fingerprint(flat.size, float(sums[0]), float(sums[1]), self.tolerance)


class Index(Generic[Item]):
    """Items that can be found by a fingerprint that agrees with theirs."""

    def __init__(self, items: Iterable[tuple[Fingerprint, Item]]) -> None:
        self._items: dict[Fingerprint, list[Item]] = defaultdict(list)
        for fingerprint, item in items:
            self._items[fingerprint].append(item)
        self._sorted = sorted(self._items)

    def find(self, wanted: Fingerprint) -> Iterator[list[Item]]:
        """The items of each fingerprint that agrees. The other run's tolerance is taken to be much like this one's."""
        reach = 16 * wanted.tolerance
        start = bisect_left(self._sorted, (wanted.size, wanted.first - reach))
        stop = bisect_right(self._sorted, (wanted.size, wanted.first + reach, math.inf))
        return (self._items[each] for each in self._sorted[start:stop] if each.agrees(wanted))
