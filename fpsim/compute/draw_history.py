"""What keeps a simulated array's random bits fresh where its values' tags cannot.

Tags last only while the arithmetic is stochastic. A cast into such an arithmetic, and a mean's division, draw
from the seed and the element's position instead. The array's history tells one such draw from the next.
"""

from __future__ import annotations

import zlib
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from fpsim import rng
from fpsim.array.adders.calculator import retagged
from fpsim.array.containers import Array


@dataclass(slots=True)
class Draws:
    """The length of the longest chain of draws behind some memory. Views share it, since they share writes."""

    count: int = 0


@dataclass(slots=True)
class DrawHistory:
    """Where an array came from.

    `place` is a hash of the indices that picked it out of larger arrays, and 0 if they all began at the start.
    It gives rows that are cast one at a time different bits.
    `cast` means that its tags have already paid for a cast, so that another must not use them as they are.
    """

    draws: Draws = field(default_factory=Draws)
    place: int = 0
    cast: bool = False

    @classmethod
    def joining(cls, parents: Iterable[DrawHistory]) -> DrawHistory:
        """The history of new values computed from others."""
        count = place = 0
        for parent in parents:
            count = max(count, parent.draws.count)
            place = (rng.mix(place) + parent.place) & rng.MASK if place else parent.place
        return cls(Draws(count), place)

    def moved(self, *, view: bool, index: Any = ()) -> DrawHistory:
        """The history of the same values, rearranged or picked out by `index`."""
        place = self.place
        for axis, part in enumerate(index if isinstance(index, tuple) else (index,)):
            if start := _start(part):
                place = rng.word(place + axis, start)
        return DrawHistory(self.draws if view else Draws(self.draws.count), place, self.cast)

    def absorb(self, other: DrawHistory) -> None:
        """Note that another array's values were written into this one."""
        self.draws.count = max(self.draws.count, other.draws.count)
        self.cast |= other.cast

    def draw(self, seed: int, place: int = 0) -> int:
        """The seed for a draw, which is then counted. The first draw at place 0 uses `seed` itself."""
        count = self.draws.count
        self.draws = Draws(count + 1)
        return rng.word(rng.word(seed, count), place) if count or place else seed

    def after_choice(self, chosen: Array, options: Array, seed: int) -> Array:
        """Tagged items, `chosen` from along the first axis of `options`, with new tags where there was a tie.

        `maximum(s, s + tiny)` can return `s` itself, and the next turn would then repeat this one's rounding.
        A tie with no draw behind it is no sign of a loop, so it is only counted.
        """
        tied = ((options["value"] == chosen["value"]) & (options["tag"] != chosen["tag"])).any(axis=0)
        tied &= chosen["value"] != 0
        if not tied.any():
            return chosen
        key = self.draw(seed)
        return chosen if key == seed else np.where(tied, retagged(chosen, key), chosen)


def _start(part: Any) -> int:
    """A number for where one part of an index begins."""
    if part is None or part is Ellipsis:
        return 0
    if isinstance(part, slice):
        return int(part.start or 0)
    if isinstance(part, int | np.integer):
        return int(part)
    return zlib.crc32(np.asarray(part).astype("<i8").tobytes())
