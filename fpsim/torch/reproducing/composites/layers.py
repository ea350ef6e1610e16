"""Layers whose kernel PyTorch picks by device, or whose gradient has a kernel of its own, taken apart in one way."""

from __future__ import annotations

import itertools
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch._decomp import decompositions

from fpsim.torch.reproducing.primitives.casts import wide
from fpsim.torch.reproducing.primitives.floats import Tensor
from fpsim.torch.reproducing.rules.table import require

aten = torch.ops.aten
_SUM, _MEAN, _MAX = range(3)
_LINEAR, _NEAREST = range(2)
_ZEROS, _BORDER, _REFLECTION = range(3)


def _linear(input: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """One product with its bias, whatever the input's layout, so that 16-bit data is rounded once."""
    if bias is None or weight.ndim != 2 or bias.ndim > 1:
        product = input @ weight.t()
        return product if bias is None else product + bias
    rows = input.reshape(input.shape[:-1].numel(), input.shape[-1])
    return aten._unsafe_view(torch.addmm(bias, rows, weight.t()), (*input.shape[:-1], len(weight)))


def _tensordot(a: Tensor, b: Tensor, dims_self: Any, dims_other: Any) -> Tensor:
    """For a single number, PyTorch takes a matrix product or a plain sum, by the device and the strides."""
    require(len(dims_self) == len(dims_other), "both dimension lists should have same length")
    for i, j in zip(dims_self, dims_other, strict=True):
        if a.shape[i] != b.shape[j]:
            require(1 in (a.shape[i], b.shape[j]), f"contracted dimensions of {a.shape[i]} and {b.shape[j]} differ")
            a, b = a.sum(i, keepdim=True, dtype=a.dtype), b.sum(j, keepdim=True, dtype=b.dtype)
    count = len(dims_self)
    a, b = (x.movedim(list(dims), list(range(count))) for x, dims in ((a, dims_self), (b, dims_other)))
    rows, columns = (x.reshape(x.shape[:count].numel(), x.shape[count:].numel()) for x in (a, b))
    return torch.mm(rows.t(), columns).reshape(a.shape[count:] + b.shape[count:])


def _dropout(input: Tensor, p: float, train: bool) -> Tensor:
    require(0 <= p <= 1, f"dropout probability has to be between 0 and 1, but got {p}")
    return aten.native_dropout(input, p, True)[0] if train and p and input.numel() else input


def _batch_norm(input: Tensor, *arguments: Any) -> Tensor:
    """The last argument says whether cuDNN may be used."""
    if not input.numel():
        return input.clone()
    for x in arguments[:4]:
        require(x is None or x.numel() == input.shape[1], f"batch_norm needs {input.shape[1]} of each statistic")
    return aten.native_batch_norm(input, *arguments[:-1])[0]


def _rms_norm(x: Tensor, normalized_shape: Any, weight: Tensor | None = None, eps: float | None = None) -> Tensor:
    axes, shape = list(range(-len(normalized_shape), 0)), list(normalized_shape)
    fits = axes and list(x.shape[axes[0] :]) == shape and (weight is None or list(weight.shape) == shape)
    require(fits, f"normalized_shape {shape} does not fit the weight, or an input of shape {list(x.shape)}")
    y = x * ((x * x).mean(axes, keepdim=True) + (torch.finfo(x.dtype).eps if eps is None else eps)).rsqrt()
    return y if weight is None else y * weight


def _weight_norm(v: Tensor, g: Tensor, dim: int = 0) -> Tensor:
    return v * (g / torch.norm_except_dim(v, 2, dim))


def _renorm(x: Tensor, p: float, dim: int, maxnorm: float) -> Tensor:
    """PyTorch's own gradient goes through float64."""
    require(x.ndim > 1 and p > 0 and maxnorm >= 0, "renorm needs two dimensions, p > 0 and maxnorm >= 0")
    rows = x.transpose(0, dim)
    norms = torch.linalg.vector_norm(rows, p, list(range(1, x.ndim)), keepdim=True).transpose(0, dim)
    return x * torch.where(norms > maxnorm, maxnorm / (norms + 1e-7), 1)


def _max_pool(axes: int, *args: Any, **kwargs: Any) -> Tensor:
    return getattr(aten, f"max_pool{axes}d_with_indices")(*args, **kwargs)[0]


def _grid_sampler(x: Tensor, grid: Tensor, mode: int, padding: int, corners: bool) -> Tensor:
    """PyTorch has a decomposition for images, and none for volumes."""
    fits = x.ndim == grid.ndim in (4, 5) and len(x) == len(grid) and grid.shape[-1] == x.ndim - 2
    require(fits, f"a grid of shape {list(grid.shape)} does not fit an input of shape {list(x.shape)}")
    if x.ndim == 4:
        return decompositions.grid_sampler_2d(x, grid, mode, padding, corners)
    require(mode in (_LINEAR, _NEAREST), "bicubic interpolation only supports 4D input")
    taps = []
    for size, along in zip(x.shape[2:], reversed(grid.flatten(1, 3)[:, None].unbind(-1)), strict=True):
        low, span = (0.0, size - 1) if corners else (-0.5, size)
        p = (along + 1) * (span / 2)
        p = (span - (span - p % (2 * span)).abs() if padding == _REFLECTION and span else p) + low
        p = p if padding == _ZEROS else p.clamp(0, size - 1)
        left = p.detach().floor()
        pairs = [(p.round(), 1)] if mode == _NEAREST else [(left, left + 1 - p), (left + 1, p - left)]
        taps.append([(at.long().clamp(0, size - 1), weight * ((at >= 0) & (at < size))) for at, weight in pairs])
    total: Tensor = 0
    for (i, a), (j, b), (k, c) in itertools.product(*taps):
        places = ((i * x.shape[3] + j) * x.shape[4] + k).expand(-1, x.shape[1], -1)
        total = total + x.flatten(2).gather(2, places) * (a * b * c)
    return total.unflatten(2, grid.shape[1:4])


def _embedding_bag(
    weight: Tensor,
    indices: Tensor,
    offsets: Tensor,
    scale_grad_by_freq: bool = False,
    mode: int = _SUM,
    sparse: bool = False,
    per_sample_weights: Tensor | None = None,
    include_last_offset: bool = False,
    padding_idx: int | None = None,
) -> tuple[Tensor, ...]:
    """The last three results are for a kernel's own backward pass, and are empty."""
    count, indices = len(offsets) - include_last_offset, indices.flatten()
    bags = torch.bucketize(torch.arange(len(indices), device=weight.device), offsets.long(), right=True) - 1
    kept = bags < count if padding_idx is None else (bags < count) & (indices != padding_idx % len(weight))
    bags, rows = bags[kept], torch.embedding(weight, indices[kept], -1, scale_grad_by_freq, sparse)
    rows = wide(rows)
    if per_sample_weights is not None:
        rows = rows * per_sample_weights.flatten()[kept, None]
    output, places = rows.new_zeros((count, weight.shape[1])), bags[:, None].expand_as(rows)
    if mode == _MAX:
        output = output.scatter_reduce(0, places, rows, "amax", include_self=False)
    else:
        output = output.index_add(0, bags, rows)
    if mode == _MEAN:
        output = output / bags.bincount(minlength=count).clamp(min=1)[:, None]
    return output.to(weight.dtype), *(offsets.new_empty(0) for _ in range(3))


IN_FLOAT32: dict[str, Callable[..., Tensor]] = {
    "rms_norm": _rms_norm,
    "_weight_norm": _weight_norm,
    "renorm": _renorm,
    "grid_sampler": _grid_sampler,
}
COMPOSITES: dict[str, Callable[..., Any]] = {
    "linear": _linear,
    "tensordot": _tensordot,
    "dropout": _dropout,
    "batch_norm": _batch_norm,
    "embedding_bag": _embedding_bag,
    "embedding_bag.padding_idx": _embedding_bag,
    **{f"max_pool{axes}d": partial(_max_pool, axes) for axes in (1, 2, 3)},
}
