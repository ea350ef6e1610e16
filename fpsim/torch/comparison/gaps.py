"""The gap between two tensors: the norm of their difference, relative to the larger of their norms."""

from __future__ import annotations

import math

import numpy as np

from fpsim.array.containers import Array
from fpsim.torch.captures.records import StoredTensor
from fpsim.torch.comparison.layouts import Layout, layouts_between

# Elements widened to binary64 at a time, which keeps memory near the tensors' own size.
_CHUNK = 2**20
_EPSILONS = {"float64": 2.0**-52, "float32": 2.0**-23, "float16": 2.0**-10, "bfloat16": 2.0**-7}
_FLOAT8_EPSILON = 2.0**-2
# Two machines' `uniform_`, `normal_` or `sin` give numbers that are this many epsilons apart at most, and as a whole.
_LAST_BITS, _LAST_BITS_OVERALL = 128, 4


def epsilon(*tensors: StoredTensor) -> float:
    """The epsilon of the narrowest float format among these tensors, or zero if they are all integers."""
    return max((_EPSILONS.get(x.dtype, _FLOAT8_EPSILON) for x in tensors if x.is_floating), default=0.0)


def norm(x: Array) -> float:
    """Scaled where a square would overflow or vanish."""
    with np.errstate(all="ignore"):
        plain = math.sqrt(abs(np.vdot(x, x)))
        if 1e-140 < plain < 1e140:
            return plain
        largest = float(np.abs(x).max(initial=0))
        return largest * math.sqrt(np.square(np.abs(x) / largest).sum()) if largest else 0.0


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
            norms = [math.hypot(total, norm(part)) for total, part in zip(norms, (x / 2 - y / 2, x, y), strict=True)]
    return 0.0 if equal else max(2 * norms[0] / (max(norms[1:]) or 1), math.ulp(0))


def nearest(a: StoredTensor, b: StoredTensor) -> tuple[float, Layout, Layout]:
    """The gap between two tensors of one size, in the layouts that bring them closest, and those layouts."""
    x, y = a.numpy(), b.numpy()
    gaps = ((array_gap(ours.of(x), theirs.of(y)), ours, theirs) for ours, theirs in layouts_between(a, b))
    return min(gaps, key=lambda each: each[0])


def differ_in_last_bits(a: StoredTensor, b: StoredTensor, layouts: tuple[Layout, Layout]) -> bool:
    """Whether two tensors that no captured arithmetic made, such as data or draws, are the same but for rounding."""
    if not (a.is_floating and b.is_floating):
        return False
    x, y = (layout.of(each.numpy()).ravel().astype(np.float64) for layout, each in zip(layouts, (a, b), strict=True))
    with np.errstate(all="ignore"):
        # A number that came out near zero has the error of the larger ones that it was made from.
        sizes = np.abs(x) + np.quantile(np.nan_to_num(np.abs(x)), 0.25)
        apart = np.where((x == y) | (np.isnan(x) & np.isnan(y)), 0, np.abs(x - y))
        if epsilon(a, b) <= _EPSILONS["float32"]:
            is_close = array_gap(x, y) <= _LAST_BITS_OVERALL * epsilon(a, b)
            return bool(is_close and (apart <= _LAST_BITS * epsilon(a, b) * sizes).all())
        # In a narrow format a real change can be one ULP too, but rounding moves few elements that far.
        few = a.dtype != b.dtype or np.count_nonzero(apart) <= 1 + x.size / 64
        return bool(few and (apart <= epsilon(a, b) * sizes).all())
