"""Matrix products, after Ozaki's error-free splitting. Each output depends only on its own row and column.

Rows and columns go on grids (`grids.py`), the integers are multiplied exactly, and the sum is rounded once. That is
as accurate as a native product unless large elements meet small ones, so that every term is small beside the two
norms. Such an output is found by a cheap test, and gets further slices of bits from its row and its column.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from functools import cached_property

import torch

from fpsim.torch.reproducing.primitives import grids
from fpsim.torch.reproducing.primitives.floats import Tensor, all_finite, constant, flush
from fpsim.torch.reproducing.primitives.integer_products import factor, integer_product
from fpsim.torch.reproducing.primitives.sums import halving
from fpsim.torch.reproducing.primitives.ways import piece_size

# In the grids' units, an output errs by about 2^25. It stands if its size reaches 2^44, or if the 2-norm of its
# terms reaches 2^43.5, where a native sum's own roundings are of that order. Both are scaled to meet `_ENOUGH`.
_ENOUGH = 2.0**23
_SIZE_SCALE = 2.0**-21
_FACTOR_SCALE = 2.0**-16
# A native sum of fewer terms than this errs less, so each factor counts for half and the limits are 4 times higher.
_FEW_TERMS = 64
# The bits of a float32 that bfloat16 keeps.
_BFLOAT16_BITS = -(1 << 16)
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
        self.share = 0.5 if values.shape[2] < _FEW_TERMS else 1.0

    @cached_property
    def first(self) -> grids.Slice:
        return grids.by_norm(self.values, self.top)

    @cached_property
    def exact(self) -> tuple[Tensor, ...]:
        return factor(self.first.integers)

    @cached_property
    def leading_squares(self) -> Tensor:
        """The first few terms are nearly always enough to pass the test."""
        return self.squares(self.first.integers[..., : max(self.values.shape[2] // 6, 32)])

    def squares(self, integers: Tensor) -> Tensor:
        """Scaled squares, cut to whole numbers of 8 bits. Sums of their products are exact until past `_ENOUGH`."""
        small = integers * constant(_FACTOR_SCALE * self.share, integers)
        bits = small.mul_(small).floor_().view(torch.int32)
        return bits.bitwise_and_(constant(_BFLOAT16_BITS, bits)).view(torch.float32)

    @cached_property
    def excused(self) -> Tensor | None:
        """A passing score for each row that is zero, or too small for a finer grid to exist, if there is such a row."""
        small = self.top < grids.least_power(self.top.dtype) * 2
        return small * _ENOUGH if small.any() else None


def _tiled(rows: Tensor, columns: Tensor) -> Tensor:
    """The product of rows and columns of at most 1,024 elements, in tiles that bound the memory."""
    (batch, m, k), n, size = rows.shape, columns.shape[1], piece_size(rows.device)
    height = min(m, 8 * size // max(k, _LEAST_TILE))
    width = min(n, max(size // max(k, height), _LEAST_TILE))
    depth = max(size // max(height * k, width * k, height * width), 1)
    if (height, width) == (m, n) and depth >= batch:
        return _tile(_Factor(rows), _Factor(columns))
    result = rows.new_empty((batch, m, n))
    for left, right, block in zip(rows.split(depth), columns.split(depth), result.split(depth), strict=True):
        for some, band in zip(map(_Factor, left.split(height, 1)), block.split(height, 1), strict=True):
            for others, tile in zip(right.split(width, 1), band.split(width, 2), strict=True):
                tile.copy_(_tile(some, _Factor(others)))
    return result


def _tile(rows: _Factor, columns: _Factor) -> Tensor:
    if math.inf in (rows.largest, columns.largest):
        return _with_specials(_tiled, rows.values, columns.values)
    if rows.values.dtype == torch.float64:
        return _refined(rows.values, columns.values)
    sums = integer_product(rows.exact, columns.exact, torch.float32)
    result = _in_units(sums, rows.first.unit, columns.first.unit, may_overflow=rows.largest > 2.0**64)
    terms = torch.bmm(rows.leading_squares, columns.leading_squares.mT)
    if terms.min().item() < _ENOUGH:
        _mend(result, sums, terms, rows, columns)
    return result


def _mend(result: Tensor, sums: Tensor, terms: Tensor, rows: _Factor, columns: _Factor) -> None:
    """Finish the test for the outputs that their leading `terms` leave in doubt, and refine those that fail it."""
    if rows.excused is not None:
        terms += rows.excused
    if columns.excused is not None:
        terms += columns.excused.mT
    if (doubtful := _short(terms)) is None:
        return
    batch, i, j = doubtful
    squares = [side.squares(_picked(side.first.integers, batch, picks)) for side, picks in ((rows, i), (columns, j))]
    scores = torch.maximum(_picked(terms, *doubtful), _picked(sums, *doubtful).abs() * (_SIZE_SCALE * rows.share**2))
    scores = torch.maximum(scores, torch.bmm(squares[0], squares[1].mT))
    if (failing := _short(scores)) is None:
        return
    batch, i, j = (places[picks] for places, picks in zip(doubtful, failing, strict=True))
    refined = _refined(_picked(rows.values, batch, i), _picked(columns.values, batch, j))
    mended = torch.where(_picked(scores, *failing) < _ENOUGH, refined, _picked(result, batch, i, j))
    result[batch[:, None, None], i[:, None], j] = mended


def _short(scores: Tensor) -> list[Tensor] | None:
    """Matrices, rows and columns that hold every score below `_ENOUGH`, if there is one.

    Where nearly all of an axis is needed, all of it is given, which spares a copy.
    """
    by_row = scores.amin(2)
    if by_row.min().item() >= _ENOUGH:
        return None
    found = []
    for least in (by_row.amin(1), by_row.amin(0), scores.amin((0, 1))):
        picks = (least < _ENOUGH).nonzero()[:, 0]
        found.append(picks if 4 * len(picks) < 3 * len(least) else torch.arange(len(least), device=picks.device))
    return found


def _picked(x: Tensor, *places: Tensor) -> Tensor:
    for axis, picks in sorted(enumerate(places), key=lambda pair: len(pair[1]) / x.shape[pair[0]]):
        x = x if len(picks) == x.shape[axis] else x[(slice(None),) * axis + (picks,)]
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
            part = _in_units(integer_product(left[i], right[j], rows[i].unit.dtype), rows[i].unit, columns[j].unit)
            total = part if total is None else flush(total + part)
    return total


def _in_units(sums: Tensor, row_units: Tensor, column_units: Tensor, may_overflow: bool = True) -> Tensor:
    """Whole sums cannot underflow at the first unit. If they may overflow there, the smaller unit goes first."""
    first, second = row_units, column_units.mT
    if may_overflow:
        first, second = torch.minimum(first, second), torch.maximum(first, second)
    return flush((sums * first).mul_(second))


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
