"""Infinite and NaN inputs, on which correct kernels do not all agree.

One kernel skips a convolution's padding or attention's masked keys, and another multiplies by those zeros, which
turns an infinity into NaN. One takes x - mean and then scales, and another scales both first, and gets inf - inf.
So when `judging`, a rule's function gives the answer with the fewest NaNs. The rule's `nan_reach` marks the elements
where another correct kernel may give NaN instead, and an audit accepts NaN there.
"""

from __future__ import annotations

from typing import Any

import numpy as np
import torch

from fpsim.torch.lowering.table import Arguments


def where_not_finite(arguments: Arguments, result: int) -> bool:
    """The `nan_reach` that accepts NaN only where the answer is itself infinite or NaN."""
    return False


def any_not_finite(x: torch.Tensor, axes: Any) -> torch.Tensor:
    """Whether there is an infinity or a NaN along these axes, which are kept."""
    return (~x.isfinite()).any(tuple(axes), keepdim=True)


def _meets(left: Any, right: Any) -> Any:
    """A matrix product of booleans."""
    return (left * np.float32(1)) @ (right * np.float32(1)) > 0


def product_without(a: Any, b: Any, in_a: Any = True, in_b: Any = True, start: Any = None) -> Any:
    """a @ b + start, without the terms that only padding or a mask made: where `in_a` or `in_b` is false.

    That changes nothing unless a factor is infinite or NaN. Such terms are then counted apart, by their signs.
    """
    if in_a is True and in_b is True:
        return a.matmul(b, start)
    finite_a, finite_b = np.isfinite(a), np.isfinite(b)
    if (in_a is True or finite_b.all()) and (in_b is True or finite_a.all()):
        return a.matmul(b, start)
    in_a, in_b = np.broadcast_to(in_a, a.shape), np.broadcast_to(in_b, b.shape)

    def infinite(signs_a: Any, signs_b: Any) -> Any:
        return _meets(signs_a & ~finite_a, signs_b) | _meets(signs_a, signs_b & ~finite_b)

    above = infinite(a > 0, b > 0) | infinite(a < 0, b < 0)
    below = infinite(a > 0, b < 0) | infinite(a < 0, b > 0)
    invalid = _meets(np.isnan(a), in_b) | _meets(in_a, np.isnan(b)) | (above & below)
    invalid |= _meets(~finite_a, (b == 0) & in_b) | _meets((a == 0) & in_a, ~finite_b)
    finite: Any = np.where(finite_a, a, 0)
    total = finite.matmul(np.where(finite_b, b, 0), start)
    special = np.where(invalid, np.nan, np.where(above, np.inf, -np.inf))
    return np.where(above | below | invalid, total + special, total)
