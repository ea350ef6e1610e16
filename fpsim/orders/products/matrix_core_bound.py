"""The worst-case error of a chain on one of AMD's matrix cores."""

from __future__ import annotations

import numpy as np

from fpsim.array.adders.base import Terms, factors_of
from fpsim.array.containers import Array
from fpsim.array.exact import exact_dots
from fpsim.matrix_units.amd.base import MIN_NORMAL, MatrixCore
from fpsim.orders.bound_formulas import growth, lined_up_size

_UNIT_ROUNDOFF = 2.0**-24


def matrix_core_bound(core: MatrixCore, terms: Terms, start: Array | None) -> Array:
    """What the blocks' roundings can lose, and what flushing can."""
    a, b = (np.abs(x) for x in factors_of(terms))
    blocks = -(-len(a) // core.k)
    reach = lined_up_size(a, b, core.storage, start)
    # Each product, each addition and the accumulator may underflow.
    lost = np.asarray(blocks * (2 * core.k + 1) * MIN_NORMAL)
    if core.flushes_inputs:
        smallest = float(core.storage.min_normal)
        for factor, other in ((a, b), (b, a)):
            lost = lost + exact_dots(np.where(factor < smallest, factor, 0), other).floats()
    return np.asarray(growth(blocks * core.roundings * _UNIT_ROUNDOFF) * (reach + lost) + lost)
