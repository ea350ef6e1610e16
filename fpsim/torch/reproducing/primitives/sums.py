"""Sums, running sums and products in a fixed order, and sums at indices in no order at all."""

from __future__ import annotations

from collections.abc import Callable

import torch

from fpsim.torch.reproducing.primitives.floats import (
    FIELDS,
    Tensor,
    all_finite,
    exponent_of,
    flush,
    nearest,
    power_of_two,
)
from fpsim.torch.reproducing.primitives.ways import for_sorting

Combine = Callable[[Tensor, Tensor], Tensor]
# A destination's largest term gets this many bits, unless there are so many terms that int64 could overflow.
_SCATTER_BITS = 38


def halving(x: Tensor, axis: int, combine: Combine = torch.add) -> Tensor:
    """Reduce an axis of a flushed tensor to length 1. It must not be empty.

    The axis is taken as padded to a power of two, and its second half is added to its first until one element is
    left. Zeros before or after the terms change nothing.
    """
    while (count := x.shape[axis]) > 1:
        half = 1 << (count - 1).bit_length() - 1
        if count == 2 * half:
            x = flush(combine(*x.chunk(2, axis)))
        else:
            first, alone, second = x.split_with_sizes((count - half, 2 * half - count, count - half), axis)
            x = torch.cat((flush(combine(first, second)), alone), axis)
    return x


def scan(x: Tensor, axis: int, combine: Combine = torch.add) -> Tensor:
    """Running sums by Hillis and Steele's scan: each element takes in the one 1, 2, 4 and so on places before it."""
    count, step = x.shape[axis], 1
    while step < count:
        later = flush(combine(x.narrow(axis, 0, count - step), x.narrow(axis, step, count - step)))
        x = torch.cat((x.narrow(axis, 0, step), later), axis)
        step *= 2
    return x


def scattered(start: Tensor, rows: Tensor, terms: Tensor) -> Tensor:
    """A copy of the matrix `start` with terms[i] added to row rows[i]. Both are flushed. The order does not matter."""
    if len(start) <= len(rows):
        return flush(start + _sums_by_row(len(start), rows, terms))
    used, places = (each.to(rows.device) for each in for_sorting(rows).unique(return_inverse=True))
    return start.index_copy(0, used, flush(start.index_select(0, used) + _sums_by_row(len(used), places, terms)))


def _sums_by_row(count: int, rows: Tensor, terms: Tensor) -> Tensor:
    """Each destination's terms are rounded to a grid set by the largest, added as integers, and rounded once.

    In float64, what the grid missed is added in the same way.
    """
    zeros = terms.new_zeros((count, terms.shape[1]))
    if not all_finite(terms):
        finite = terms.nan_to_num(0.0, 0.0, 0.0)
        return _sums_by_row(count, rows, finite) + zeros.index_add(0, rows, terms - finite)
    total, rest = _sums_on_grid(zeros, rows, terms)
    return total if terms.dtype == torch.float32 else flush(total + _sums_on_grid(zeros, rows, rest())[0])


def _sums_on_grid(zeros: Tensor, rows: Tensor, terms: Tensor) -> tuple[Tensor, Callable[[], Tensor]]:
    """The sums, and a function that gives what the terms lost to the grid."""
    bits = min(_SCATTER_BITS, 62 - len(rows).bit_length())
    largest = zeros.scatter_reduce(0, rows[:, None].expand_as(terms), terms.abs(), "amax")
    grid = (exponent_of(largest) + (1 - bits)).clamp(min=1 - FIELDS[terms.dtype].bias)
    unit = power_of_two(grid, terms.dtype)
    in_units = terms * power_of_two(-grid, terms.dtype).index_select(0, rows)
    whole = in_units.round()
    sums = torch.zeros_like(zeros, dtype=torch.int64).index_add_(0, rows, whole.long())
    return flush(nearest(sums, terms.dtype) * unit), lambda: flush(flush(in_units - whole) * unit.index_select(0, rows))
