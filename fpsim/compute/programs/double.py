"""The array that computes in the host's float64: the reference for binary32 and narrower formats."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any, Self

import numpy as np

from fpsim.array.containers import Array
from fpsim.compute.programs.axes import Shape
from fpsim.compute.programs.base import ProgramArray
from fpsim.compute.programs.special_functions import SPECIAL_FUNCTIONS, special_on_host

_SPELLED_OTHERWISE: dict[str, Callable[..., Any]] = {
    "sub": np.subtract,
    "mul": np.multiply,
    "div": np.divide,
    "pow": np.power,
    "fma": lambda a, b, c: a * b + c,
    "rsqrt": lambda x: 1 / np.sqrt(x),
    "erf": np.vectorize(math.erf, otypes=[np.float64]),
}


def on_host(name: str, *operands: Array) -> Array:
    """One of `ProgramArray.apply`'s functions, in float64."""
    with np.errstate(all="ignore"):
        if name in SPECIAL_FUNCTIONS:
            return special_on_host(name, *operands)
        return np.asarray((_SPELLED_OTHERWISE.get(name) or getattr(np, name))(*operands))


class DoubleArray(ProgramArray):
    """A subclass that changes or watches some steps keeps its state in `shared`, which every result inherits."""

    def __init__(self, values: Array, shared: Any = None) -> None:
        self.parts = (np.asarray(values, dtype=np.float64),)
        self.shared = shared

    @classmethod
    def of(cls, values: Array, shared: Any = None) -> Self:
        """An array with its own copy of the values."""
        return cls(np.array(values, dtype=np.float64), shared)

    def with_parts(self, *parts: Array) -> Self:
        return type(self)(parts[0], self.shared)

    def constant(self, values: Array) -> Self:
        return self.of(values, self.shared)

    def apply(self, name: str, *operands: Self) -> Self:
        return self.with_parts(on_host(name, *(operand.parts[0] for operand in operands)))

    def sum_over(self, axes: Shape) -> Self:
        return self.with_parts(self.parts[0].sum(axes))

    def cumsum_along(self, axis: int) -> Self:
        return self.with_parts(self.parts[0].cumsum(axis))

    def product(self, b: Self, c: Self | None) -> Self:
        total = self.parts[0] @ b.parts[0]
        return self.with_parts(total if c is None else total + c.parts[0])

    def scattered(self, index: Array, terms: Self) -> Self:
        return self.with_parts(self.parts[0] + np.bincount(index, terms.parts[0], self.size))
