"""The orders of plain CPU code. Each starts from its first term."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from fpsim import rng
from fpsim.array.adders.base import Adder, Terms, rearranged
from fpsim.array.containers import Array
from fpsim.array.rounding.random_bits import permutation
from fpsim.orders.addition_patterns import adjacent_tree, halving_tree, lane_sums
from fpsim.orders.base import Context, Task, TreeOrder, option


@dataclass(frozen=True)
class Sequential(TreeOrder):
    """Left to right, like a plain loop."""

    name, family, chained = "sequential", "cpu", True
    scans_in_turn = True

    def arrange(self, terms: Terms, context: Context) -> Terms:
        """The terms in the order of the loop."""
        return terms

    def depth(self, n: int) -> int | None:
        return n - 1

    def runs_compiled(self, terms: Terms, adder: Adder, task: Task) -> bool:
        return adder.folds_compiled(terms)

    def add_up(self, terms: Terms, adder: Adder, context: Context, start: Array | None) -> Array:
        return adder.fold(self.arrange(terms, context), start)


@dataclass(frozen=True)
class Reverse(Sequential):
    """Right to left."""

    name = "reverse"

    def arrange(self, terms: Terms, context: Context) -> Terms:
        return terms[::-1]


@dataclass(frozen=True)
class Sorted(Sequential):
    """Smallest magnitude first; equal ones keep their order."""

    name = "sorted"
    holds_all_terms = True

    def runs_compiled(self, terms: Terms, adder: Adder, task: Task) -> bool:
        return False  # Sorting holds every term.

    def arrange(self, terms: Terms, context: Context) -> Terms:
        if context.sizes is None:
            return terms
        ranks = np.argsort(context.sizes(), axis=0, kind="stable")
        return rearranged(terms, lambda x: np.take_along_axis(np.broadcast_to(x, ranks.shape), ranks, axis=0))


@dataclass(frozen=True)
class Shuffle(Sequential):
    """A loop over a uniform random permutation, picked by the seed."""

    name = "shuffle"
    holds_all_terms = True

    @property
    def seeded(self) -> bool:
        return True

    def arrange(self, terms: Terms, context: Context) -> Terms:
        return terms[permutation(rng.stream(context.seed, rng.Purpose.SHUFFLE), len(terms))]


@dataclass(frozen=True)
class Pairwise(TreeOrder):
    """Neighbours in pairs, then those sums in pairs; an odd last one moves up."""

    name, family = "pairwise", "cpu"

    def add_up(self, terms: Terms, adder: Adder, context: Context, start: Array | None) -> Array:
        return adjacent_tree(adder, terms)


@dataclass(frozen=True)
class Simd(TreeOrder):
    """A vectorised loop: a sum in each lane, a halving tree, then the leftovers."""

    name, family = "simd", "cpu"
    lanes: int = option(8, range(1, 2**20 + 1))

    def add_up(self, terms: Terms, adder: Adder, context: Context, start: Array | None) -> Array:
        whole = len(terms) // self.lanes * self.lanes
        if not whole:
            return adder.fold(terms)
        lanes = lane_sums(adder, terms[:whole], self.lanes)
        return adder.fold(terms[whole:], halving_tree(adder, lanes)[0, ...])
