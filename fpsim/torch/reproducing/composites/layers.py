"""Layers whose kernel PyTorch picks by device, each taken apart in one way."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch._decomp import decompositions

from fpsim.errors import NotReproducibleError
from fpsim.torch.reproducing.primitives.floats import FIELDS, Tensor

aten = torch.ops.aten
_SUM, _MEAN, _MAX = range(3)
# From this many points, PyTorch finds Euclidean distances by a matrix product.
_MANY_POINTS = 26


def _linear(input: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """One product with its bias, whatever the input's layout, so that 16-bit data is rounded once."""
    if bias is None or weight.ndim != 2 or bias.ndim > 1:
        product = input @ weight.t()
        return product if bias is None else product + bias
    rows = input.reshape(input.shape[:-1].numel(), input.shape[-1])
    return aten._unsafe_view(torch.addmm(bias, rows, weight.t()), (*input.shape[:-1], len(weight)))


def _dropout(input: Tensor, p: float, train: bool) -> Tensor:
    if not 0 <= p <= 1:
        raise RuntimeError(f"dropout probability has to be between 0 and 1, but got {p}")
    return aten.native_dropout(input, p, True)[0] if train and p and input.numel() else input


def _batch_norm(input: Tensor, *arguments: Any) -> Tensor:
    """The last argument says whether cuDNN may be used."""
    return aten.native_batch_norm(input, *arguments[:-1])[0] if input.numel() else input.clone()


def _rms_norm(input: Tensor, normalized_shape: Any, weight: Tensor | None = None, eps: float | None = None) -> Tensor:
    axes = list(range(-len(normalized_shape), 0))
    if list(input.shape[axes[0] :]) != list(normalized_shape):
        raise RuntimeError(f"normalized_shape {normalized_shape} does not fit an input of shape {list(input.shape)}")
    x = input if input.dtype in FIELDS else input.float()
    y = x * ((x * x).mean(axes, keepdim=True) + (torch.finfo(x.dtype).eps if eps is None else eps)).rsqrt()
    return (y if weight is None else y * weight).to(input.dtype)


def _weight_norm(v: Tensor, g: Tensor, dim: int = 0) -> Tensor:
    wide = v if v.dtype in FIELDS else v.float()
    return (wide * (g / torch.norm_except_dim(wide, 2, dim))).to(v.dtype)


def _max_pool(axes: int, *args: Any, **kwargs: Any) -> Tensor:
    return getattr(aten, f"max_pool{axes}d_with_indices")(*args, **kwargs)[0]


def _grid_sampler(
    input: Tensor, grid: Tensor, interpolation_mode: int, padding_mode: int, align_corners: bool
) -> Tensor:
    if input.ndim != 4:
        raise NotReproducibleError(
            "grid_sample cannot be made reproducible in three dimensions: there is no rule for it"
        )
    return decompositions.grid_sampler_2d(input, grid, interpolation_mode, padding_mode, align_corners)


def _cdist(x1: Tensor, x2: Tensor, p: float = 2.0, compute_mode: int | None = None) -> Tensor:
    """Only x2 decides whether a product is used, so that a row of x1 does not depend on its batch."""
    if p == 2 and (compute_mode == 1 or (not compute_mode and x2.shape[-2] >= _MANY_POINTS)):
        batch = torch.broadcast_shapes(x1.shape[:-2], x2.shape[:-2])
        return aten._euclidean_dist(x1.expand(*batch, -1, -1), x2.expand(*batch, -1, -1))
    return torch.linalg.vector_norm(x1.unsqueeze(-2) - x2.unsqueeze(-3), p, -1)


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
    rows = rows if rows.dtype in FIELDS else rows.float()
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


COMPOSITES: dict[str, Callable[..., Any]] = {
    "linear": _linear,
    "dropout": _dropout,
    "batch_norm": _batch_norm,
    "rms_norm": _rms_norm,
    "_weight_norm": _weight_norm,
    "grid_sampler": _grid_sampler,
    "cdist": _cdist,
    "embedding_bag": _embedding_bag,
    "embedding_bag.padding_idx": _embedding_bag,
    **{f"max_pool{axes}d": partial(_max_pool, axes) for axes in (1, 2, 3)},
}
