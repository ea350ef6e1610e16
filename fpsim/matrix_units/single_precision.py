"""The five steps of tensor_core.py in float32 and int32, which NumPy takes in half the time of float64.

That is exact for the usual case: factors of at most 12 bits, a binary32 result, and no value near either end of
float32's range. In place of an exponent e, each value has the power 2**e, and a zero has 0.
"""

from __future__ import annotations

from typing import TYPE_CHECKING

import numpy as np

from fpsim.array.containers import Array, container
from fpsim.ieee.formats import BINARY32

if TYPE_CHECKING:
    from fpsim.matrix_units.tensor_core import TensorCore

# Factors lie within 2**-30 and 2**30, and the accumulator within the squares of those. With at most 29 fraction bits, a
# sum that is not zero is then above 2**-90, and the scale that lines it up is within float32's range.
_MODERATE = 2.0**30
_LOWEST_POWER = 2.0**-90
_EXPONENT_FIELD = 0x7F80_0000


def _powers(values: Array) -> Array:
    return np.asarray(values.view(np.int32) & _EXPONENT_FIELD).view(np.float32)


def _is_moderate(values: Array, limit: float) -> bool:
    sizes = np.abs(values)
    return bool(sizes.max() < limit and (sizes.min() > 1 / limit or not ((sizes <= 1 / limit) & (sizes != 0)).any()))


@np.errstate(all="ignore")
def single_chain(core: TensorCore, a: Array, b: Array, c: Array) -> Array | None:
    """`core.chain` into binary32, or None if this is not the usual case."""
    storage = core.storage
    # A product is below 4 times its power, so that bounds a block's sum.
    if 2 * storage.precision > BINARY32.precision or 4 * core.k << core.fraction_bits > 2**31:
        return None
    if container(storage) != np.float32 or storage.min_exponent > 0 or not (a.size and b.size):
        return None
    a, b, total = (np.asarray(x, dtype=np.float32, order="C") for x in (a, b, c))
    if not (_is_moderate(a, _MODERATE) and _is_moderate(b, _MODERATE) and _is_moderate(total, _MODERATE**2)):
        return None
    least = np.float32(storage.min_normal)
    a_powers, b_powers = (np.maximum(_powers(x), (x != 0) * least) for x in (a, b))
    floor, unit = np.float32(max(2.0**core.floor, _LOWEST_POWER)), np.float32(2.0**core.fraction_bits)
    kept_bits = -1 << 53 - core.precision
    room = np.empty((min(core.k, len(a)), *np.broadcast_shapes(a.shape[1:], b.shape[1:], total.shape)), np.float32)
    for start in range(0, len(a), core.k):
        block, terms = slice(start, start + core.k), room[: len(a) - start]
        # 2. Line up, by scaling the last bit kept to 1.
        largest = np.multiply(a_powers[block], b_powers[block], out=terms).max(axis=0, initial=floor)
        scale = unit / np.maximum(largest, _powers(total))
        # 1. Multiply.
        np.multiply(a[block], b[block], out=terms)
        terms *= scale
        # 3. Cut, as converting to an integer does. 4. Add.
        units = np.asarray(np.add(terms.sum(axis=0, dtype=np.int32), np.trunc(total * scale), dtype=np.float64))
        # 5. Round toward zero. A zero is already +0.
        units.view(np.int64)[...] &= kept_bits
        total = np.asarray(units.astype(np.float32) / scale)
    return total.astype(np.float64)
