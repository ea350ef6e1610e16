"""Matrix products, after Ozaki's error-free splitting. Each output depends only on its own row and column.

Rows and columns go on grids (`grids.py`), the integers are multiplied exactly, and the sum is rounded once. That is
as accurate as a native product unless large elements meet small ones, so that every term is small beside the two
norms. Such an output is found by a cheap test (`scores.py`), and gets more slices of its row and its column.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable
from functools import cached_property, partial

import torch

from fpsim.torch.reproducing.primitives import grids, scores
from fpsim.torch.reproducing.primitives.floats import Tensor, all_finite, flush
from fpsim.torch.reproducing.primitives.integer_products import factor, integer_product
from fpsim.torch.reproducing.primitives.sums import halving
from fpsim.torch.reproducing.primitives.ways import piece_size

_SLICES = 3
_LEAST_TILE = 256


def product(a: Tensor, b: Tensor) -> Tensor:
    """a @ b, for shapes (batch, M, K) and (batch, K, N). Neither need be flushed.

    A long K is cut into equal runs of at most 1,024, and their results are added by `halving`.
    """
    (batch, m, k), n = a.shape, b.shape[2]
    if not a.numel() or not b.numel():
        return a.new_zeros((batch, m, n))
    if k <= grids.LONGEST:
        return _tiled(a, b.mT)
    runs = -(-k // grids.LONGEST)
    rows, columns = (_in_runs(x, runs) for x in (a, b.mT))
    step = max(32 * piece_size(a.device) // (batch * runs * n), _LEAST_TILE)
    sums = [halving(_tiled(some, columns).unflatten(0, (batch, runs)), 1) for some in rows.split(step, 1)]
    return (sums[0] if len(sums) == 1 else torch.cat(sums, 2)).squeeze(1)


def _in_runs(x: Tensor, runs: int) -> Tensor:
    if padding := -x.shape[2] % runs:
        x = torch.constant_pad_nd(x, (0, padding))
    return x.unflatten(2, (runs, -1)).transpose(1, 2).flatten(0, 1)


class _Factor:
    """Some rows of one factor, with what each tile that they are in needs of them."""

    def __init__(self, values: Tensor) -> None:
        self.values = values
        self.top = grids.largest_power(values)
        self.largest = self.top.max().item()

    @cached_property
    def first(self) -> grids.Slice:
        return grids.by_norm(self.values, self.top)

    @cached_property
    def exact(self) -> tuple[Tensor, ...]:
        return factor(self.first.integers)

    @cached_property
    def leading_squares(self) -> Tensor:
        return scores.leading_squares(self.first.integers)


def _tiled(rows: Tensor, columns: Tensor) -> Tensor:
    """The product of rows and columns of at most 1,024 elements, in bands and tiles that bound the memory."""
    (batch, m, k), n, size = rows.shape, columns.shape[1], piece_size(rows.device)
    height = min(m, 2 * size // max(k, _LEAST_TILE))
    width = min(n, max(size // max(k, height), _LEAST_TILE))
    depth = max(size // max(height * k, width * k, height * width), 1)
    result = rows.new_empty((batch, m, n))
    for left, right, block in _split(depth, 0, rows, columns, result):
        for some, band in _split(height, 1, left, block):
            _fill(band, some, right, width)
    return result


def _split(length: int, axis: int, *tensors: Tensor) -> Iterable[tuple[Tensor, ...]]:
    if length >= tensors[0].shape[axis]:
        return [tensors]
    return zip(*(x.split(length, axis) for x in tensors), strict=True)


def _fill(band: Tensor, rows: Tensor, columns: Tensor, width: int) -> None:
    """Each tile's outputs from one slice of bits. Those that are left in doubt are then settled together."""
    left, doubts = _Factor(rows), []
    for number, (some, tile) in enumerate(_split(width, 1, columns, band.mT)):
        if (so_far := _tile(tile.mT, left, _Factor(some))) is not None:
            (short,) = scores.short_along(so_far.amin((0, 1)))
            doubts.append((short + number * width, _picked(so_far, None, None, short)))
    if doubts:
        for j, so_far in _split(width, -1, *(torch.cat(each, -1) for each in zip(*doubts, strict=True))):
            _settle(band, so_far, j, rows, _picked(columns, None, j))


def _tile(result: Tensor, rows: _Factor, columns: _Factor) -> Tensor | None:
    """Write the outputs, and return their scores from the leading terms unless all of those pass."""
    is_finite = math.inf not in (rows.largest, columns.largest)
    if not is_finite or result.dtype == torch.float64:
        result.copy_((_refined if is_finite else partial(_with_specials, _tiled))(rows.values, columns.values))
        return None
    sums = integer_product(rows.exact, columns.exact, torch.float32)
    so_far = torch.bmm(rows.leading_squares, columns.leading_squares.mT)
    if in_doubt := not scores.all_pass(so_far):
        so_far = scores.with_sizes(so_far, sums, rows.values.shape[2], rows.top, columns.top)
        in_doubt = not scores.all_pass(so_far)
    flush(_in_units(sums, rows.first.unit, columns.first.unit, may_overflow=rows.largest > 2.0**64), out=result)
    return so_far if in_doubt else None


def _settle(result: Tensor, so_far: Tensor, j: Tensor, rows: Tensor, columns: Tensor) -> None:
    """Finish the test for columns j of the result, with every term, and refine the outputs that fail it."""
    batch, i = scores.short_along(so_far.amin((1, 2)), so_far.amin((0, 2)))
    rows, columns = _picked(rows, batch, i), _picked(columns, batch)
    squares = [scores.squares(grids.by_norm(x).integers) for x in (rows, columns)]
    final = torch.maximum(_picked(so_far, batch, i), torch.bmm(squares[0], squares[1].mT))
    if scores.all_pass(final):
        return
    failing = scores.short_along(final.amin((1, 2)), final.amin((0, 2)), final.amin((0, 1)))
    refined = _refined(_picked(rows, *failing[:2]), _picked(columns, failing[0], failing[2]))
    places = batch[failing[0], None, None], i[failing[1], None], j[failing[2]]
    result[places] = torch.where(_picked(final, *failing) < scores.ENOUGH, refined, result[places])


def _picked(x: Tensor, *places: Tensor | None) -> Tensor:
    """The elements at these increasing places along each leading axis."""
    for axis, picks in enumerate(places):
        if picks is not None and picks.numel() < x.shape[axis]:
            x = x[(slice(None),) * axis + (picks,)]
    return x


def _refined(rows: Tensor, columns: Tensor) -> Tensor:
    left, right = (grids.slices(flush(x), _SLICES, grids.by_norm) for x in (rows, columns))
    return _of_slices(left, right, _SLICES)


def _of_slices(rows: list[grids.Slice], columns: list[grids.Slice], count: int) -> Tensor:
    """The products of slices i and j, for i + j below `count`, added from the smallest up."""
    left, right = ([factor(each.integers) for each in side] for side in (rows, columns))
    total = None
    for i, j in ((i, place - i) for place in reversed(range(count)) for i in range(place + 1)):
        if i < len(rows) and j < len(columns):
            sums = integer_product(left[i], right[j], rows[i].unit.dtype)
            part = flush(_in_units(sums, rows[i].unit, columns[j].unit))
            total = part if total is None else flush(total + part)
    return total


def _in_units(sums: Tensor, row_units: Tensor, column_units: Tensor, may_overflow: bool = True) -> Tensor:
    """Scale whole sums in place. One unit cannot make them underflow. If it may overflow, the smaller goes first."""
    first, second = row_units, column_units.mT
    if may_overflow:
        first, second = torch.minimum(first, second), torch.maximum(first, second)
    return sums.mul_(first).mul_(second)


def _with_specials(multiply: Callable[[Tensor, Tensor], Tensor], rows: Tensor, columns: Tensor) -> Tensor:
    """An output is infinite if all its terms that are not finite are infinities of one sign, and NaN if they differ."""
    sides = flush(rows), flush(columns)
    finite = multiply(*(x.nan_to_num(0.0, 0.0, 0.0) for x in sides))
    signs = [x.nan_to_num(0.0).sign() for x in sides]
    infinities = [sign * x.isinf() for sign, x in zip(signs, sides, strict=True)]
    balance = torch.bmm(infinities[0], signs[1].mT) + torch.bmm(signs[0], infinities[1].mT)
    count = (~rows.isfinite()).sum(2, keepdim=True) + (~columns.isfinite()).sum(2, keepdim=True).mT
    return torch.where(count == 0, finite, torch.where(balance.abs() == count, balance * math.inf, math.nan))


def weighted_sum(weights: Tensor, values: Tensor) -> Tensor:
    """Attention's weights @ values, in which a key of weight zero at either end has no effect at all.

    A column's grid would be set by every key, even a masked or future one. So each key's values are scaled to below 1,
    its weights take the scale, and the values go on fixed grids.
    """
    if not weights.numel() or not values.numel():
        return product(weights, values)
    top = grids.largest_power(values)
    if not (all_finite(top) and all_finite(weights)):
        return _with_specials(lambda rows, columns: weighted_sum(rows, columns.mT), weights, values.mT)
    count = 2 if values.dtype == torch.float32 else _SLICES
    rows = grids.slices(flush(flush(weights) * top.mT), count, grids.by_sum)
    columns = grids.fixed_slices(flush(flush(values) * grids.over(1, top)).mT * 0.25, count)
    return _of_slices(rows, columns, count) * 2
