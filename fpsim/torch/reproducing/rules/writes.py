"""Writes and additions at indices. Of several writes to one place the last stays, and additions have no order."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch

from fpsim.errors import UnsupportedError
from fpsim.torch.reproducing.primitives.casts import flushed, widened
from fpsim.torch.reproducing.primitives.division import divide
from fpsim.torch.reproducing.primitives.floats import Tensor, constant, flush
from fpsim.torch.reproducing.primitives.sums import scattered
from fpsim.torch.reproducing.primitives.ways import for_sorting
from fpsim.torch.reproducing.rules.table import require, tensor_rule

aten = torch.ops.aten


def _is_whole(x: Tensor) -> bool:
    return not (x.is_floating_point() or x.is_complex())


def _numbered(shape: Any, device: torch.device) -> Tensor:
    return torch.arange(shape.numel(), device=device).view(shape)


def _distinct(x: Tensor, counts: bool = False) -> list[Tensor]:
    """The distinct integers, and for each element the place of its own among them."""
    return [each.to(x.device) for each in for_sorting(x.flatten()).unique(return_inverse=True, return_counts=counts)]


def _added(x: Tensor, places: Tensor, terms: Tensor) -> Tensor:
    """x in float32 or float64, with each term added at its place in the flattened x."""
    spread = widened(terms).to(x.device).expand(places.shape).reshape(-1, 1)
    return scattered(widened(x).reshape(-1, 1), places.reshape(-1), spread).view(x.shape)


def _last_writes(places: Tensor, values: Tensor) -> Tensor:
    """The values, with each that a later one overwrites made equal to that one. Then any order gives one result."""
    distinct, group = _distinct(places)
    if len(distinct) == len(group):
        return values
    turns = torch.arange(len(group), dtype=torch.int32, device=group.device)
    last = turns.new_zeros(len(distinct)).scatter_reduce(0, group, turns, "amax")
    return values.to(group.device).expand(places.shape).flatten()[last[group]].view(places.shape)


def _places(x: Tensor, pick: Callable[[Tensor], Tensor], axes: Any) -> Tensor:
    """A number for each place that `pick` takes from x, which tells apart its positions along these axes.

    The cost follows the places that are picked, however large x is.
    """
    total = pick(torch.zeros((), dtype=torch.int64, device=x.device).expand(x.shape))
    for axis in axes:
        along = torch.arange(x.shape[axis], device=x.device).view(-1, *[1] * (x.ndim - 1 - axis))
        total = total * x.shape[axis] + pick(along.expand(x.shape))
    return total


def _fitted(values: Tensor, shape: Any) -> Tensor:
    """Values may have extra leading axes of length 1."""
    return values.reshape(values.shape[max(values.ndim - len(shape), 0) :])


@tensor_rule("index_put _index_put_impl _unsafe_index_put", ignores="unsafe")
def _index_put(x: Tensor, indices: Any, values: Tensor, accumulate: bool, call: Any = None) -> Tensor:
    if accumulate and not _is_whole(x):
        call.on_meta()
        places = aten.index(_numbered(x.shape, x.device), indices)
        return _added(x, places, _fitted(values, places.shape)).to(x.dtype)
    if accumulate or values.numel() <= 1 or not x.numel() or _are_distinct(indices):
        return call.natively()
    places = _places(x, lambda each: aten.index(each, indices), range(x.ndim))
    return call.natively(values=_last_writes(places, _fitted(values, places.shape)))


def _are_distinct(indices: Any) -> bool:
    """Whether a quick look shows that no place is named twice."""
    given = [index for index in indices if index is not None]
    masks = [index.dtype in (torch.bool, torch.uint8) for index in given]
    if any(masks) or len(given) > 1:
        return all(masks) and len({index.count_nonzero().item() for index in given}) == 1
    index = for_sorting(given[0])
    return not index.numel() or (len(index.unique()) == index.numel() and bool(index.min() >= 0))


@tensor_rule("put")
def _put(x: Tensor, index: Tensor, source: Tensor, accumulate: bool, call: Any = None) -> Tensor:
    if accumulate and not _is_whole(x):
        return _added(x, _numbered(x.shape, x.device).take(index), source.reshape(index.shape)).to(x.dtype)
    if accumulate or not x.numel():
        return call.natively()
    return call.natively(source=_last_writes(index % x.numel(), source.reshape(index.shape)))


@tensor_rule("index_copy", ignores="x")
def _index_copy(dim: int, index: Tensor, source: Tensor, call: Any = None) -> Tensor:
    if index.numel() < 2 or source.shape[dim] != index.numel():
        return call.natively()
    return call.natively(source=source.index_select(dim, _last_writes(index, _numbered(index.shape, index.device))))


def _check_range(index: Tensor, size: int) -> None:
    if index.numel() and not 0 <= index.min().item() <= index.max().item() < size:
        raise IndexError("index out of range in self")


@tensor_rule("index_add")
def _index_add(x: Tensor, dim: int, index: Tensor, source: Tensor, alpha: Any, call: Any = None) -> Tensor:
    if _is_whole(x) or not source.numel():
        return call.natively()
    call.on_meta()
    start, terms = (torch.atleast_1d(widened(each)).movedim(dim, 0) for each in (x, source))
    require(start.shape[1:] == terms.shape[1:], "source must have the shape of self, apart from the given dimension")
    _check_range(index, len(start))
    terms = terms if alpha == 1 else flush(terms * constant(alpha, terms))
    total = scattered(start.reshape(len(start), -1), index.flatten().long(), terms.reshape(len(terms), -1))
    return total.view(start.shape).movedim(0, dim).reshape(x.shape).to(x.dtype).contiguous()


@tensor_rule("scatter scatter_add scatter_reduce")
def _scatter(
    x: Tensor,
    dim: int,
    index: Tensor,
    src: Tensor | None = None,
    value: Any = None,
    reduce: str | None = None,
    include_self: bool = True,
    call: Any = None,
) -> Tensor:
    reduce = "sum" if call.op.name == "scatter_add" or reduce == "add" else reduce
    if not index.numel() or (_is_whole(x) if reduce else src is None):
        return call.natively()
    if reduce in ("amax", "amin"):
        return torch.scatter_reduce(flushed(x), dim, index, flushed(src), reduce, include_self=include_self)
    call.on_meta()
    terms = x.new_full((), value) if src is None else src[tuple(map(slice, index.shape[: src.ndim]))]
    if reduce is None:
        return call.natively(src=_last_writes(_places(x, lambda each: each.gather(dim, index), range(x.ndim)), terms))
    if reduce not in ("sum", "mean"):
        raise UnsupportedError("there is no rule for a scatter that multiplies")
    places = _numbered(x.shape, x.device).gather(dim, index)
    total = _added(x if include_self else x.scatter(dim, index, 0), places, terms)
    if reduce == "mean":
        counts = places.flatten().bincount(minlength=x.numel()).view(x.shape) + include_self
        total = divide(total, widened(counts.clamp(min=1), total.dtype))
    return total.to(x.dtype)


@tensor_rule("bincount")
def _bincount(x: Tensor, weights: Tensor | None, minlength: int) -> Tensor:
    counts = x.bincount(minlength=minlength)
    if weights is None:
        return counts
    weights = widened(weights, torch.float32 if weights.dtype == torch.float32 else torch.float64)
    return _added(weights.new_zeros(counts.shape), x.long(), weights)


@tensor_rule("embedding_dense_backward")
def _embedding_backward(
    grad_output: Tensor, indices: Tensor, num_weights: int, padding_idx: int, scale_grad_by_freq: bool
) -> Tensor:
    """Only the rows that were looked up are computed."""
    used, rows, counts = _distinct(indices, counts=True)
    terms = widened(grad_output).reshape(len(rows), grad_output.shape[-1])
    sums = scattered(terms.new_zeros((len(used), terms.shape[1])), rows, terms)
    if scale_grad_by_freq:
        sums = divide(sums, widened(counts, sums.dtype)[:, None])
    sums = sums.masked_fill((used == padding_idx)[:, None], 0).to(grad_output.dtype)
    return sums.new_zeros((num_weights, sums.shape[1])).index_copy_(0, used.long(), sums)
