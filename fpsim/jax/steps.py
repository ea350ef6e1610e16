"""`Step`: one equation as a rule sees it, and the ways of adding up that XLA has."""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any

import numpy as np

from fpsim.array.containers import Array
from fpsim.ieee.formats import BINARY32, Format
from fpsim.jax.jaxprs import Equation

if TYPE_CHECKING:
    from fpsim.compute.programs.base import ProgramArray

# XLA's CPU backend adds a half type in that type, in chains of at most so many terms along each axis. A GPU's trees
# err less.
_SUM_BLOCK, _SCAN_BLOCK = 32, 16
# Destinations whose counts of terms are within this factor are padded to one length, and added together.
_PADDING = 1.25


def _padded(x: Any, shape: tuple[int, ...]) -> Any:
    return x if x.shape == shape else np.pad(x, [(0, new - old) for old, new in zip(x.shape, shape, strict=True)])


@dataclass(frozen=True)
class Step:
    """`like` is an array of the kind that is being run. `narrow` is the result's format, unless it is the widest.

    `varies` says that the equation's terms arrive in a GPU's own order.
    """

    equation: Equation
    like: ProgramArray
    narrow: Format | None
    varies: bool

    @property
    def name(self) -> str:
        return str(self.equation.primitive.name)

    @property
    def shape(self) -> tuple[int, ...]:
        """The result's."""
        return tuple(self.equation.outvars[0].aval.shape)

    @property
    def _half(self) -> Format | None:
        return None if self.narrow == BINARY32 else self.narrow

    def __getitem__(self, parameter: str) -> Any:
        return self.equation.params[parameter]

    def on(self, like: ProgramArray) -> Step:
        return replace(self, like=like)

    def floats(self, x: Any) -> Any:
        """Integers or booleans as simulated floats. Those stay as they are."""
        return self.like.constant(np.asarray(x, np.float64)) if isinstance(x, np.ndarray | np.generic) else x

    def keep(self, x: Any) -> Any:
        """A value on the way to the result, where XLA makes several steps of one primitive."""
        return x if self._half is None else x.kept(self._half)

    def arrival_order(self, count: int) -> Array:
        return self.like.arrival_order(count) if self.varies else np.arange(count)

    def _chain(self, x: Any, fmt: Format | None) -> Any:
        return self.like.within(fmt, lambda _, terms: terms.sum(-1), x, in_turn=True)

    def sum(self, x: Any, axes: tuple[int, ...]) -> Any:
        if self._half is None or not x.size or not axes:
            return x.sum(axes)
        x = np.moveaxis(x, axes, range(-len(axes), 0))
        outer = x.shape[: -len(axes)]
        while (sizes := x.shape[len(outer) :]) != (1,) * len(axes):
            cut = [(-(-size // _SUM_BLOCK), min(size, _SUM_BLOCK)) for size in sizes]
            x = _padded(x, (*outer, *map(math.prod, cut))).reshape(*outer, *(size for pair in cut for size in pair))
            x = np.moveaxis(x, range(len(outer) + 1, x.ndim, 2), range(-len(axes), 0))
            x = self._chain(x.reshape(*x.shape[: -len(axes)], -1), self._half)
        return x.reshape(outer)

    def cumsum(self, x: Any) -> Any:
        """Along the last axis."""
        return x.cumsum(-1) if self._half is None else self.running(x, lambda a, b: self.keep(a + b))

    def running(self, x: Any, join: Callable[[Any, Any], Any]) -> Any:
        """Along the last axis: a chain in each block, which then takes in the running total of the blocks before it."""
        if not x.size:
            return x
        *outer, length = x.shape
        count, width = -(-length // _SCAN_BLOCK), min(length, _SCAN_BLOCK)
        blocks = _padded(x, (*outer, count * width)).reshape(*outer, count, width).copy()
        for place in range(1, width):
            blocks[..., place] = join(blocks[..., place - 1], blocks[..., place])
        if count > 1:
            blocks[..., 1:, :] = join(self.running(blocks[..., :-1, -1], join)[..., None], blocks[..., 1:, :])
        return blocks.reshape(*outer, -1)[..., :length]

    def added_at(self, start: Any, places: Array, terms: Any) -> Any:
        """A copy of `start` with terms[i] added to element places[i], as they arrive. All three are flat.

        A place past the end drops its term.
        """
        order = self.arrival_order(len(places))
        order = order[places[order] < start.size]
        order = order[np.argsort(places[order], kind="stable")]
        used, firsts, counts = np.unique(places[order], return_index=True, return_counts=True)
        # -0 is what changes no sum.
        padded: Any = np.concatenate([terms[order], [-0.0]])
        groups = (np.log(counts) / math.log(_PADDING)).astype(int)
        result = start.copy()
        for group in np.unique(groups):
            these = np.flatnonzero(groups == group)
            turns = np.arange(counts[these].max())
            own = padded[np.where(turns < counts[these, None], firsts[these, None] + turns, -1)]
            chains = np.concatenate([start[used[these], None], own], axis=1)
            result[used[these]] = self._chain(chains, self._half if self.varies else None)
        return result
