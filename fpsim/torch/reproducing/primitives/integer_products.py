"""The exact product of matrices of integers, rounded once. No order, FMA, split or tensor core can change it."""

from __future__ import annotations

import torch

from fpsim.torch.reproducing.primitives.floats import Tensor, nearest
from fpsim.torch.reproducing.primitives.ways import way_of

# A digit is at most 256 in size, which bfloat16 and tf32 both hold. The products of 256 pairs stay within 2^24.
_DIGIT_BITS = 9
_TERMS_PER_MATMUL = 256


def factor(integers: Tensor) -> tuple[Tensor, ...]:
    """Whole numbers of at most 2^26, as `integer_product` takes them: in float64, or as three digits, highest first."""
    if integers.dtype == torch.float64 or way_of(integers.device).float64_products:
        return (integers.double(),)
    high = (integers * 2.0 ** (-2 * _DIGIT_BITS)).round_()
    rest = integers - high * 2.0 ** (2 * _DIGIT_BITS)
    middle = (rest * 2.0**-_DIGIT_BITS).round_()
    return high, middle, rest.sub_(middle * 2.0**_DIGIT_BITS)


def integer_product(rows: tuple[Tensor, ...], columns: tuple[Tensor, ...], dtype: torch.dtype) -> Tensor:
    """The float nearest to the sum of products of each row and each column.

    The factors have shapes (batch, M, K) and (batch, N, K). No sum of the products' sizes may pass 2^53.
    """
    if len(rows) == 1:
        return torch.bmm(rows[0], columns[0].mT).to(dtype)
    total: Tensor = 0
    for place in range(5):
        total = total << _DIGIT_BITS
        for i in range(max(place - 2, 0), min(place, 2) + 1):
            pieces = (digits.split(_TERMS_PER_MATMUL, -1) for digits in (rows[i], columns[place - i]))
            for left, right in zip(*pieces, strict=True):
                total += torch.bmm(left, right.mT).long()
    return nearest(total, dtype)
