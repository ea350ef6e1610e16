"""A batch of sums runs a tile at a time, so that the terms of a matrix product are never all held at once."""

from __future__ import annotations

import itertools
from collections.abc import Iterator
from typing import Any

import numpy as np

from fpsim.array.adders.base import Terms, picked
from fpsim.array.containers import Array

Tile = tuple[slice, ...]
# A tile has at most this many outputs, and this many terms in all.
TILE_OUTPUTS = 16_384
TILE_TERMS = 2**22
# A compiled loop cuts up its own work. Its tile takes under a second, so that progress still shows.
COMPILED_OUTPUTS = 2**21
COMPILED_TERMS = 2**30


def outputs_per_tile(n: int, compiled: bool = False) -> int:
    """How many sums of n terms make a tile."""
    outputs, terms = (COMPILED_OUTPUTS, COMPILED_TERMS) if compiled else (TILE_OUTPUTS, TILE_TERMS)
    return max(min(outputs, terms // max(n, 1)), 1)


def tiles(shape: tuple[int, ...], budget: int) -> Iterator[Tile]:
    """Blocks of at most `budget` elements that cover `shape`. The last axes are filled first."""
    axes: list[list[slice]] = []
    for size in reversed(shape):
        step = max(min(size, budget), 1)
        budget //= step
        axes.insert(0, [slice(first, first + step) for first in range(0, size, step)])
    return itertools.product(*axes)


def cut_tile(x: Array, tile: Tile) -> Array:
    """A tile of an array whose last axes broadcast against the batch."""
    lengths = x.shape[x.ndim - len(tile) :]
    parts = [part if length > 1 else slice(None) for part, length in zip(tile, lengths, strict=True)]
    index: Any = (..., *parts)
    return np.asarray(x[index])


def cut_terms(terms: Terms, tile: Tile) -> Terms:
    """The terms of the sums in a tile."""
    return picked(terms, lambda x: cut_tile(x, tile))
