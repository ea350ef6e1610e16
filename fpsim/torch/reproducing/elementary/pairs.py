"""Numbers held as the sum of a high and a low float, for about twice the precision."""

from __future__ import annotations

from typing import TypeAlias

from fpsim.torch.reproducing.primitives.floats import FIELDS, Tensor, constant

Pair: TypeAlias = tuple[Tensor, Tensor]


def exact_sum(a: Tensor, b: Tensor) -> Pair:
    """The rounded sum and its error. It needs a to be a multiple of b's last bit, as it is when |a| >= |b|."""
    high = a + b
    return high, (a - high).add_(b)


def truncated(x: Tensor, dropped_bits: int) -> Tensor:
    bits = x.view(FIELDS[x.dtype].integers)
    return (bits & constant(-(1 << dropped_bits), bits)).view(x.dtype)


def exact_product(a: Tensor, b: Tensor) -> Pair:
    """The rounded product and its error, from the products of the factors' halves."""
    half = FIELDS[a.dtype].fraction_bits // 2 + 1
    a_head, b_head = truncated(a, half), truncated(b, half)
    a_tail, b_tail = a - a_head, b - b_head
    high = a * b
    return high, (a_head * b_head).sub_(high).add_(a_head * b_tail).add_(a_tail * b_head).add_(a_tail * b_tail)


def times(a: Pair, b: tuple[Tensor, ...]) -> Pair:
    high, low = exact_product(a[0], b[0])
    return high, low.add_((a[0] * b[1]).add_(a[1] * b[0]))
