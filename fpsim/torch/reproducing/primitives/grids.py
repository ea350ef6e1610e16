"""Putting each row of a matrix on a grid of its own, so that it is integers times one power of two."""

from __future__ import annotations

from collections.abc import Callable
from typing import NamedTuple

import torch

from fpsim.torch.reproducing.primitives.floats import FIELDS, Tensor, constant, exponent_of, flush, power_of_two
from fpsim.torch.reproducing.primitives.sums import halving

# No integer is larger than 2^BITS.
BITS = 26
# The longest row that `by_norm` takes. The sum of its rough squares is then exact in float32.
LONGEST = 1024
_ROUGH_BITS = 7
# More than the rough squares can lose to rounding, with room for the rounding of the integers themselves.
_SLACK = LONGEST // 2 + 32


class Slice(NamedTuple):
    """Rows that equal `integers * unit`. The integers are held as floats, and `unit` has a last axis of length 1."""

    integers: Tensor
    unit: Tensor


def least_power(dtype: torch.dtype) -> float:
    """A row is taken to reach this at least, so that subnormal numbers round to zero on its grid."""
    return float(FIELDS[dtype].least_normal * 2**BITS)


def largest_power(x: Tensor) -> Tensor:
    """The largest power of two that some element of each row reaches, or infinity if one is not finite."""
    fields = FIELDS[x.dtype]
    bits = x.abs().amax(-1, keepdim=True).view(fields.integers)
    bits = bits & constant((2 * fields.bias + 1) << fields.fraction_bits, bits)
    return bits.view(x.dtype).clamp_min_(least_power(x.dtype))


def over(exponent: int, power: Tensor) -> Tensor:
    """2^exponent / power, for a power of two, by subtracting exponents."""
    fields = FIELDS[power.dtype]
    bits = power.view(fields.integers)
    # Both terms are moved down by the bits of 2.0, so that the constant fits the integers.
    two = constant((fields.bias + 1) << fields.fraction_bits, bits)
    return (constant((exponent + fields.bias - 1) << fields.fraction_bits, bits) - (bits - two)).view(power.dtype)


def by_norm(x: Tensor, top: Tensor | None = None) -> Slice:
    """Each row on about the finest grid that keeps its 2-norm within 2^26.5. `top` is its `largest_power`.

    By Cauchy and Schwarz, no sum of products of two such rows passes 2^53.
    """
    fields = FIELDS[x.dtype]
    scale = over(_ROUGH_BITS - 1, largest_power(x) if top is None else top)
    rough = x * scale
    squares = rough.mul_(rough).round_().sum(-1, keepdim=True).add_(constant(_SLACK, x)).view(fields.integers)
    # If the squares are below 2^(e + 1), the rough values may grow by 2^((52 - e) // 2).
    halved = (constant(52 + 3 * fields.bias, squares) - (squares >> constant(fields.fraction_bits, squares))) >> 1
    growth = (halved.clamp_max_(fields.bias + BITS - _ROUGH_BITS) << constant(fields.fraction_bits, squares)).view(
        x.dtype
    )
    scale = scale * growth
    return Slice(torch.mul(x, scale, out=rough).round_(), over(0, scale))


def by_sum(x: Tensor) -> Slice:
    """Each row on the finest grid that keeps the sum of its sizes within 2^26. Zeros at either end change nothing."""
    grid = (exponent_of(halving(x.abs(), -1)) + (1 - BITS)).clamp(min=2 - FIELDS[x.dtype].bias)
    return Slice((x * power_of_two(-grid, x.dtype)).round_(), power_of_two(grid, x.dtype))


def slices(x: Tensor, count: int, on_grid: Callable[[Tensor], Slice]) -> list[Slice]:
    """Flushed rows as a sum of up to `count` slices. Each is what the ones before it missed, on a grid of its own."""
    found = [on_grid(x)]
    while len(found) < count:
        # The largest float may have been rounded up, so the slice is taken away in halves.
        half = found[-1].integers * (found[-1].unit * 0.5)
        x = flush(flush(x - half) - half)
        if not x.any():
            break
        found.append(on_grid(x))
    return found


def fixed_slices(x: Tensor, count: int) -> list[Slice]:
    """Numbers below 1 as a sum of slices on the grids 2^-26, 2^-52 and so on, whatever their rows hold."""
    found = []
    for number in range(1, count + 1):
        x = x * 2.0**BITS
        found.append(Slice(x.round(), torch.full_like(x[..., :1], 2.0 ** (-BITS * number))))
        x = x - found[-1].integers
    return found
