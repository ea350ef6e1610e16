"""The gap between two tensors: the norm of their difference, relative to the larger of their norms."""

from __future__ import annotations

import math
from functools import reduce
from typing import Any

import numpy as np

from fpsim.array.containers import Array
from fpsim.torch.captures.records import StoredTensor

# Elements widened to binary64 at a time, which keeps memory near the tensors' own size.
_CHUNK = 2**20
_EPSILONS = {"float64": 2.0**-52, "float32": 2.0**-23, "float16": 2.0**-10, "bfloat16": 2.0**-7}
_FLOAT8_EPSILON = 2.0**-2
# A gap counts as rounding while two thirds of the bits agree: 2e-5 in binary32, where tf32 gives 3e-4.
_AGREEING_SHARE = 2 / 3


def rounding_gap(*tensors: StoredTensor) -> float:
    """The largest gap that two correct kernels plausibly leave, in the narrowest of these tensors' formats."""
    epsilons = [_EPSILONS.get(x.dtype, _FLOAT8_EPSILON) for x in tensors if x.is_floating]
    return float(max(epsilons, default=0.0) ** _AGREEING_SHARE)


def array_gap(a: Array, b: Array) -> float:
    """|a - b| / max(|a|, |b|) in the 2-norm. It is zero only for equal values, and infinite for a lone NaN."""
    a, b = a.ravel(), b.ravel()
    if np.array_equal(a, b):
        return 0.0
    norms = [0.0, 0.0, 0.0]
    equal = True
    with np.errstate(all="ignore"):
        for start in range(0, a.size, _CHUNK):
            x, y = a[start : start + _CHUNK], b[start : start + _CHUNK]
            same = (x == y) | (np.isnan(x) & np.isnan(y))
            finite = np.isfinite(x) & np.isfinite(y)
            if not (same | finite).all():
                return math.inf
            equal &= bool(same.all())
            x, y = (part[finite].astype(np.result_type(part, np.float64)) for part in (x, y))
            norms = [math.hypot(total, _norm(part)) for total, part in zip(norms, (x / 2 - y / 2, x, y), strict=True)]
    return 0.0 if equal else max(2 * norms[0] / (max(norms[1:]) or 1), math.ulp(0))


def _norm(x: Array) -> float:
    """Scaled, so that no square overflows or vanishes."""
    sizes = np.abs(x)
    largest = float(sizes.max(initial=0))
    return largest * math.sqrt(np.square(sizes / largest).sum()) if largest else 0.0


def _held_by_both(a: StoredTensor, b: StoredTensor) -> tuple[Array, Array]:
    """The values of two tensors of one size, less those that either capture left out as unread."""
    if a.held is None and b.held is None:
        return a.numpy(), b.numpy()
    parts = [None if x.held is None else x.held_part() for x in (a, b)]
    common = reduce(np.intersect1d, (part[0] for part in parts if part is not None))
    first, second = (
        x.numpy().flat[common] if part is None else part[1].numpy()[np.isin(part[0], common)]
        for x, part in zip((a, b), parts, strict=True)
    )
    return first, second


def gap(a: Any, b: Any) -> float | None:
    """The gap between two results, or None unless they are tensors of one shape, apart from axes of length 1."""
    if not (isinstance(a, StoredTensor) and isinstance(b, StoredTensor)):
        return None
    if [size for size in a.shape if size != 1] != [size for size in b.shape if size != 1]:
        return None
    return array_gap(*_held_by_both(a, b))


def gap_in_any_layout(a: StoredTensor, b: StoredTensor) -> float | None:
    """The gap between tensors of one size that different kernels may see transposed or reshaped."""
    if a.size != b.size:
        return None
    x, y = _held_by_both(a, b)
    direct = array_gap(x, y)
    if not direct or (a.shape, a.strides) == (b.shape, b.strides):
        return direct
    layouts = [(x.ravel("K"), y.ravel("K"))]
    # One recurrent kernel wants time first, and another the batch.
    layouts += [(one.swapaxes(0, 1), other) for one, other in ((x, y), (y, x)) if one.ndim > 1]
    return min(direct, *(array_gap(*pair) for pair in layouts))
