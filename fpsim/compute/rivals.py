"""A rival of a result is what a nearby seed gives, where that has other bits. Reports set the two side by side."""

from __future__ import annotations

import numpy as np

from fpsim.array.containers import same_bits
from fpsim.compute.operations.base import Operation
from fpsim.compute.result import Result, solve
from fpsim.orders.base import PassCache
from fpsim.rng import MASK

# The search tries this many seeds, or fewer once that is too many terms.
_SEEDS = 20
_TERMS = 20_000_000


def other_seeds(operation: Operation, seed: int) -> range:
    """The seeds in which `rival_of` looks: those after `seed`, or none if no seed can change the result."""
    count = min(max(_TERMS // (operation.n or 1), 1), _SEEDS) if operation.seeded else 0
    return range(seed + 1, seed + 1 + count) if seed + count <= MASK else range(count)


def rival_of(operation: Operation, seed: int, value: float) -> Result | None:
    """The result under the first of `other_seeds` that does not give `value`, if there is one."""
    cache: PassCache = {}
    for other in other_seeds(operation, seed):
        result = solve(operation, other, None, cache)
        if not same_bits(np.asarray(result.value), np.asarray(value, result.dtype)):
            return result
    return None
