"""Welford's running mean and sum of squared deviations, as an adder, so that any tree of sums can carry them."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from fpsim.array.adders.base import Adder, Terms
from fpsim.array.adders.calculator import values_of
from fpsim.array.containers import Array
from fpsim.orders.libraries.aten.context import KernelContext


class Moments(NamedTuple):
    mean: Array
    squares: Array
    n: Array


def unpacked(items: Array) -> Moments:
    return Moments(*(items[field] for field in Moments._fields))


class Welford(Adder):
    """ATen's WelfordOps. Its items are moments: adding merges two, and folding numbers takes them in one by one."""

    def __init__(self, launch: KernelContext) -> None:
        super().__init__(launch.calculator.arithmetic)
        self.launch = launch
        self.one = launch.constant(1)
        self.dtype = np.dtype([(field, launch.calculator.dtype) for field in Moments._fields])

    def zeros(self, shape: tuple[int, ...]) -> Array:
        return np.zeros(shape, self.dtype)

    def apply(self, name: str, *operands: Array) -> Array:
        assert name == "add"
        return self.merged(*operands)

    def fold(self, rows: Terms, start: Array | None = None) -> Array:
        assert isinstance(rows, np.ndarray) and start is not None
        if rows.dtype == self.dtype:
            for row in rows:
                start = self.merged(start, row)
            return start
        moments = unpacked(start)
        for row in rows:
            moments = self._updated(moments, row)
        return self.packed(moments)

    def fuse(self, rows: Terms) -> Array:
        raise NotImplementedError

    def packed(self, moments: Moments) -> Array:
        items = np.empty(moments.mean.shape, self.dtype)
        for field, values in zip(Moments._fields, moments, strict=True):
            items[field] = values
        return items

    def moved_mean(self, mean: Array, delta: Array, n: Array) -> Array:
        """The mean of n numbers, of which the last is `delta` above the mean of the others."""
        return self.launch.apply("add", mean, self.launch.apply("div", delta, n))

    def _updated(self, old: Moments, x: Array) -> Moments:
        apply = self.launch.apply
        n = apply("add", old.n, self.one)
        delta = apply("sub", x, old.mean)
        mean = self.moved_mean(old.mean, delta, n)
        return Moments(mean, self.launch.mul_add(delta, apply("sub", x, mean), old.squares), n)

    def merged_squares(self, a: Moments, b: Moments, delta: Array, share_of_b: Array) -> Array:
        apply = self.launch.apply
        between = apply("mul", apply("mul", delta, delta), a.n)
        return self.launch.mul_add(between, share_of_b, apply("add", a.squares, b.squares))

    def merged(self, own: Array, incoming: Array) -> Array:
        apply = self.launch.apply
        a, b = unpacked(own), unpacked(incoming)
        delta = apply("sub", b.mean, a.mean)
        n = apply("add", a.n, b.n)
        share_of_b = apply("div", b.n, n)
        mean = self.launch.mul_add(delta, share_of_b, a.mean)
        both = self.packed(Moments(mean, self.merged_squares(a, b, delta, share_of_b), n))
        return np.where(values_of(a.n) == 0, incoming, np.where(values_of(b.n) == 0, own, both))
