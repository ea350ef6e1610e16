"""The test that tells which outputs of a product are accurate enough from one slice of bits.

In the grids' units, an output errs by about 2^25. It passes if its size reaches 2^44, or if the 2-norm of its terms
reaches 2^43.5, since a native sum's own roundings are then of that order. Each is scaled to a *score* that must reach
`ENOUGH`. The score of the terms is a product of coarse squares, which any device sums exactly until it is past that.
"""

from __future__ import annotations

import torch

from fpsim.torch.reproducing.primitives.floats import Tensor, constant
from fpsim.torch.reproducing.primitives.grids import least_power

ENOUGH = 2.0**23
_SIZE_SCALE = 2.0**-21
_FACTOR_SCALE = 2.0**-16
# A native sum of fewer terms than this errs less, so each factor counts for half and the limits are 4 times higher.
_FEW_TERMS = 64
# The bits of a float32 that bfloat16 keeps.
_BFLOAT16_BITS = -(1 << 16)


def _share(terms: int) -> float:
    return 0.5 if terms < _FEW_TERMS else 1.0


def squares(integers: Tensor, count: int | None = None) -> Tensor:
    """The scaled squares of each row's first `count` integers, or of all, cut to whole numbers of 8 bits."""
    small = integers[..., :count] * constant(_FACTOR_SCALE * _share(integers.shape[-1]), integers)
    bits = small.mul_(small).floor_().view(torch.int32)
    return bits.bitwise_and_(constant(_BFLOAT16_BITS, bits)).view(torch.float32)


def leading_squares(integers: Tensor) -> Tensor:
    """The first few terms are nearly always enough to pass, and the rest can only add to a score."""
    return squares(integers, max(integers.shape[-1] // 8, 32))


def with_sizes(scores: Tensor, sums: Tensor, terms: int, row_tops: Tensor, column_tops: Tensor) -> Tensor:
    """The scores, raised where the sum is large, or where a row or column is zero or too small for a finer grid."""
    scores = torch.maximum(scores, sums.abs().mul_(constant(_SIZE_SCALE * _share(terms) ** 2, sums)))
    least = constant(least_power(sums.dtype), sums)
    for tops in (row_tops, column_tops.mT):
        scores.add_((tops == least) * constant(ENOUGH, sums))
    return scores


def all_pass(scores: Tensor) -> bool:
    return bool(scores.min().item() >= ENOUGH)


def short_along(*least_scores: Tensor) -> list[Tensor]:
    """For each axis, given the least score at each place along it, the places that fall short.

    Where that is nearly all of them, all are given, which spares a copy.
    """
    found = []
    for least in least_scores:
        picks = (least < constant(ENOUGH, least)).nonzero().view(-1)
        found.append(picks if 4 * picks.numel() < 3 * least.numel() else torch.arange(len(least), device=least.device))
    return found
