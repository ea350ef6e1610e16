"""Ops that pick among equal values, as each device does in its own way. Here the first wins, and NaN is largest."""

from __future__ import annotations

import math
from functools import partial
from typing import Any

import numpy as np
import torch

from fpsim.torch.lowering.resampling import adaptive_windows
from fpsim.torch.lowering.windows import PADDING, Windows, per_axis
from fpsim.torch.reproducing.primitives.casts import flushed, widened, working_type
from fpsim.torch.reproducing.primitives.floats import FIELDS, Tensor
from fpsim.torch.reproducing.primitives.ways import for_sorting
from fpsim.torch.reproducing.rules.table import require, tensor_rule


def _places(x: Tensor, dim: int) -> Tensor:
    """Each element's index along an axis, in a shape that broadcasts."""
    shape = [1] * x.ndim
    shape[dim] = -1
    return torch.arange(x.shape[dim], device=x.device).view(shape)


def _first_extreme(largest: bool, x: Tensor, dim: int) -> tuple[Tensor, Tensor]:
    """The value and the index along an axis of a flushed tensor. The axis is kept."""
    value = (torch.amax if largest else torch.amin)(x, dim, keepdim=True)
    misses = (x != value) & (x == x)
    return value, (misses * x.shape[dim] + _places(x, dim)).amin(dim, keepdim=True)


def _kept(results: Any, x: Tensor, dim: int, keepdim: bool) -> list[Tensor]:
    return [each if keepdim and x.ndim else each.squeeze(dim) for each in results]


def _extreme(largest: bool, x: Tensor, dim: int | None = None, keepdim: bool = False) -> list[Tensor]:
    if dim is None:
        return [(torch.max if largest else torch.min)(flushed(x))]
    return _kept(_first_extreme(largest, torch.atleast_1d(flushed(x)), dim), x, dim, keepdim)


def _index_of_extreme(largest: bool, x: Tensor, dim: int | None, keepdim: bool) -> Tensor:
    if dim is None:
        return _extreme(largest, x.flatten(), 0)[1].view([1] * x.ndim * keepdim)
    return _extreme(largest, x, dim, keepdim)[1]


def _running_extreme(largest: bool, x: Tensor, dim: int) -> list[Tensor]:
    """PyTorch documents the last of equal values for this one."""
    rows = torch.atleast_1d(flushed(x))
    values = (torch.cummax if largest else torch.cummin)(rows, dim).values
    indices = (((rows == values) | (rows != rows)) * _places(rows, dim)).cummax(dim).values
    return [values.view(x.shape), indices.view(x.shape)]


for _name, _largest in (("max", True), ("min", False)):
    tensor_rule(_name)(partial(_extreme, _largest))
    tensor_rule(f"arg{_name}")(partial(_index_of_extreme, _largest))
    tensor_rule(f"cum{_name}")(partial(_running_extreme, _largest))


def _keys(x: Tensor) -> Tensor:
    """Integers in the order of the values. A device's own sort may go by a NaN's sign."""
    x = for_sorting(x)
    if not x.is_floating_point():
        return x.int() if x.element_size() < 4 else x
    x = widened(x)
    bits = x.view(FIELDS[x.dtype].integers)
    largest = torch.iinfo(bits.dtype).max
    return (bits ^ ((bits >> 8 * bits.element_size() - 1) & largest)).masked_fill(x.isnan(), largest)


def _with_values(x: Tensor, dim: int, indices: Tensor) -> list[Tensor]:
    indices = indices.to(x.device)
    return [flushed(x.gather(dim, indices)), indices]


@tensor_rule("sort", ignores="stable")
def _sort(x: Tensor, dim: int, descending: bool) -> list[Tensor]:
    return _with_values(x, dim, _keys(x).sort(dim=dim, descending=descending, stable=True).indices)


@tensor_rule("topk", ignores="sorted")
def topk(x: Tensor, k: int, dim: int, largest: bool) -> list[Tensor]:
    """A 32-bit key with its index below it has no equal, which spares sorting a whole vocabulary."""
    keys = _keys(x)
    if not x.ndim:
        return _with_values(x, dim, keys.topk(k, dim).indices)
    if keys.element_size() == 8:
        return _with_values(x, dim, _sort(x, dim, largest)[1].narrow(dim, 0, k).contiguous())
    places = _places(keys, dim)
    return _with_values(x, dim, ((keys.long() << 32) + (-places if largest else places)).topk(k, dim, largest).indices)


@tensor_rule("kthvalue")
def _kthvalue(x: Tensor, k: int, dim: int, keepdim: bool) -> list[Tensor]:
    rows = torch.atleast_1d(x)
    require(1 <= k <= rows.shape[dim], f"kthvalue(): selected number k out of range for dimension {dim}")
    return _kept([each.narrow(dim, k - 1, 1).contiguous() for each in _sort(rows, dim, False)], x, dim, keepdim)


def _median(skips_nan: bool, x: Tensor, dim: int | None = None, keepdim: bool = False) -> list[Tensor]:
    """The lower of the middle two."""
    if not x.numel():
        return [x.median()] if dim is None else list(x.median(dim, keepdim))
    if dim is None:
        return _median(skips_nan, x.flatten(), 0)
    rows = torch.atleast_1d(x)
    count = (rows == rows).sum(dim, keepdim=True)
    middle = (count - 1).clamp(min=0) // 2
    rank = middle if skips_nan else torch.where(count < rows.shape[dim], count, middle)
    return _kept([each.gather(dim, rank) for each in _sort(rows, dim, False)], x, dim, keepdim)


tensor_rule("median")(partial(_median, False))
tensor_rule("nanmedian")(partial(_median, True))


@tensor_rule("mode")
def _mode(x: Tensor, dim: int, keepdim: bool) -> list[Tensor]:
    """The least of the commonest values, at its last index."""
    values, indices = _sort(torch.atleast_1d(x), dim, False)
    places = _places(values, dim)
    starts = ((values != values.roll(1, dim)) * places).cummax(dim).values
    end = _first_extreme(True, places - starts, dim)[1]
    return _kept([values.gather(dim, end), indices.gather(dim, end)], x, dim, keepdim)


def _pooled(x: Tensor, windows: Windows) -> list[Tensor]:
    """Each window's largest element and its index. A window reads its first real element in place of padding."""
    table, axes = windows.indices, len(windows.image)
    first = np.where(table == PADDING, math.prod(windows.image), table).min(0)
    taps = torch.from_numpy(np.where(table == PADDING, first, table)).to(x.device)
    planes = flushed(x).flatten(-axes)
    values, indices = planes[..., taps[0]], taps[0].expand(*planes.shape[:-1], -1)
    for tap in taps[1:]:
        others = planes[..., tap]
        indices = torch.where((values == values) & ~(others <= values), tap, indices)
        values = torch.maximum(values, others)
    return [each.unflatten(-1, windows.positions).contiguous() for each in (values, indices)]


def _max_pool(
    axes: int, x: Tensor, kernel_size: Any, stride: Any, padding: Any, dilation: Any, ceil_mode: bool, call: Any = None
) -> list[Tensor]:
    call.on_meta()
    return _pooled(
        x, Windows.sliding(x.shape[-axes:], kernel_size, stride or kernel_size, padding, dilation, ceil_mode)
    )


def _adaptive_max_pool(axes: int, x: Tensor, output_size: Any, call: Any = None) -> list[Tensor]:
    call.on_meta()
    return _pooled(x, adaptive_windows(x.shape[-axes:], per_axis(output_size, axes)))


def _fractional_max_pool(
    axes: int, x: Tensor, kernel_size: Any, output_size: Any, random_samples: Tensor, call: Any = None
) -> list[Tensor]:
    """Each plane has its own windows, placed on the host. In two dimensions the width's sample comes first."""
    shape = call.on_meta()[0].shape
    planes = flushed(x).reshape(-1, math.prod(x.shape[-axes:]))
    samples = widened(random_samples, working_type(x.dtype)).cpu().numpy()
    samples = samples.reshape(-1, axes)[: len(planes), :: -1 if axes == 2 else 1]
    taps = np.zeros((len(planes), 1, 1), np.int64)
    for size, width, count, u in zip(x.shape[-axes:], kernel_size, output_size, samples.T[..., None], strict=True):
        require(count + width - 1 <= size, f"{count} windows of {width} do not fit an axis of {size}")
        step = u.dtype.type((size - width) / max(count - 1, 1))
        starts = ((np.arange(count, dtype=u.dtype) + u) * step).astype(np.int64) - (u * step).astype(np.int64)
        starts[:, -1] = size - width
        along = starts[:, None] + np.arange(width)[:, None]
        taps = taps[:, :, None, :, None] * size + along[:, None, :, None]
        taps = taps.reshape(len(planes), math.prod(taps.shape[1:3]), math.prod(taps.shape[3:]))
    places = torch.from_numpy(taps).to(x.device)
    values, picks = _first_extreme(True, planes.gather(1, places.flatten(1)).view(places.shape), 1)
    return [values.view(shape), places.gather(1, picks).view(shape)]


for _axes in (2, 3):
    tensor_rule(f"fractional_max_pool{_axes}d")(partial(_fractional_max_pool, _axes))
    tensor_rule(f"max_pool{_axes}d_with_indices")(partial(_max_pool, _axes))
    tensor_rule(f"adaptive_max_pool{_axes}d")(partial(_adaptive_max_pool, _axes))
