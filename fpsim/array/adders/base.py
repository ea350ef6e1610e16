"""The adder: the interface that every summation order is written against.

An order never computes with numbers itself. It asks its adder to `add` two arrays of *items*, to `fold` rows of them
from left to right, or to `fuse` rows with one rounding. What an item is depends on the adder:

    Calculator          a value, so the order gives its sum
    DepthAdder          a count of roundings, so the order gives its depth
    RunningBoundAdder   a value with an error bound
    trees' Recorder     a node, so the order gives its tree

The first axis runs over terms, and any others are a batch of independent sums.
"""

from __future__ import annotations

import copy
from abc import ABC, abstractmethod
from dataclasses import dataclass
from functools import cached_property
from typing import Any, Self

import numpy as np

from fpsim.array.containers import Array
from fpsim.array.rounding.block_formats import Blocks
from fpsim.ieee.arithmetic import Arithmetic


@dataclass(frozen=True)
class Products:
    """Terms a x b that are not formed until they are added. The factors broadcast over the batch axes.

    If `fused`, a product that joins a running sum is not rounded first. Factors in a block format come with
    their elements and scales, as `blocks`. Only `picked` keeps those, since any other change may outdate them.
    """

    a: Array
    b: Array
    fused: bool
    blocks: tuple[Blocks, Blocks] | None = None

    @cached_property
    def shape(self) -> tuple[int, ...]:
        return np.broadcast_shapes(self.a.shape, self.b.shape)

    def __len__(self) -> int:
        return len(self.a)

    def __getitem__(self, index: Any) -> Products:
        return Products(self.a[index], self.b[index], self.fused)


Terms = Array | Products


def rearranged(terms: Terms, change: Any) -> Terms:
    """`change` applied to the terms, or to both of their factors."""
    if isinstance(terms, Products):
        return Products(change(terms.a), change(terms.b), terms.fused)
    return np.asarray(change(terms))


def picked(terms: Terms, pick: Any) -> Terms:
    """The terms of some of the sums. `pick` chooses along the batch axes of an array, and keeps the first whole."""
    if not isinstance(terms, Products) or terms.blocks is None:
        return rearranged(terms, pick)
    left, right = terms.blocks
    return Products(pick(terms.a), pick(terms.b), terms.fused, (left.arranged(pick), right.arranged(pick)))


def factors_of(terms: Terms) -> tuple[Array, ...]:
    """The arrays whose elementwise product the terms are: two for products, and otherwise one."""
    return (terms.a, terms.b) if isinstance(terms, Products) else (terms,)


def is_fused(terms: Terms) -> bool:
    """Whether the terms are products that join a running sum unrounded."""
    return isinstance(terms, Products) and terms.fused


def in_rows(terms: Terms, *shape: int) -> Terms:
    """The first axis split into `shape`."""
    return rearranged(terms, lambda x: x.reshape(shape + x.shape[1:]))


class Adder(ABC):
    """Additions in one arithmetic."""

    def __init__(self, arithmetic: Arithmetic) -> None:
        self.arithmetic = arithmetic

    def within(self, arithmetic: Arithmetic) -> Self:
        """The same kind of adder in another arithmetic. Items pass between the two through `convert`."""
        sibling = copy.copy(self)
        sibling.arithmetic = arithmetic
        return sibling

    @abstractmethod
    def zeros(self, shape: tuple[int, ...]) -> Array:
        """Items that are +0 and stand for no term."""

    @abstractmethod
    def apply(self, name: str, *operands: Array) -> Array:
        """One rounded operation on items: "add", and where the adder has them "mul", "fma" and others."""

    @abstractmethod
    def fold(self, rows: Terms, start: Array | None = None) -> Array:
        """Add rows from first to last, onto `start` or else starting from the first row."""

    @abstractmethod
    def fuse(self, rows: Terms) -> Array:
        """Add all the rows exactly, and round once."""

    def folds_compiled(self, rows: Terms) -> bool:
        """Whether `fold` would give these rows to a compiled loop."""
        return False

    def ones(self, shape: tuple[int, ...]) -> Array:
        """Items that are an exact factor of 1, for an adder that multiplies."""
        raise NotImplementedError

    def add(self, a: Terms, b: Terms) -> Array:
        """a + b. Products that meet here are rounded first."""
        return self.apply("add", self.round_products(a), self.round_products(b))

    def convert(self, items: Array, source: Arithmetic) -> Array:
        """Items made in the arithmetic `source`, rounded into this one."""
        return items if self.arithmetic.format.holds(source.format) else self.apply("convert", items)

    def round_products(self, terms: Terms) -> Array:
        """Terms as items, with products rounded."""
        return self.apply("mul", terms.a, terms.b) if isinstance(terms, Products) else terms

    def unless_fused(self, terms: Terms) -> Terms:
        """Fused products as they are, and any other terms as items."""
        return terms if isinstance(terms, Products) and terms.fused else self.round_products(terms)

    def join(self, total: Array, term: Terms) -> Array:
        """One step of a running sum."""
        if isinstance(term, Products) and term.fused:
            return self.apply("fma", term.a, term.b, total)
        return self.add(total, term)

    def _begin(self, rows: Terms, start: Array | None) -> tuple[Array, Terms]:
        """The first running total of a fold, and the rows that remain."""
        if start is None:
            return self.round_products(rows[0, ...]), rows[1:]
        return np.broadcast_to(start, rows.shape[1:]), rows


def fold_segments(adder: Adder, starts: Array, items: Array, counts: Array) -> Array:
    """Fold consecutive runs of `items`, of the given lengths, each onto its own start."""
    totals = np.array(starts)
    first = np.cumsum(counts) - counts
    live = np.flatnonzero(counts)
    done = 0
    # While many runs are live, they advance together. The few long ones then finish one at a time.
    while len(live) > 8:
        steps = int(counts[live].min()) - done
        totals[live] = adder.fold(items[first[live] + np.arange(done, done + steps)[:, None]], totals[live])
        done += steps
        live = live[counts[live] > done]
    for run in live.tolist():
        totals[run] = adder.fold(items[first[run] + done : first[run] + counts[run]], totals[run, ...])
    return totals
