"""Ops made of other ops, where PyTorch has no decomposition that suits. Their gradients are PyTorch's own formulas."""

from __future__ import annotations

import math
from functools import partial
from typing import Any

import torch

from fpsim.torch.reproducing.primitives.casts import wide
from fpsim.torch.reproducing.primitives.floats import FIELDS, Tensor
from fpsim.torch.reproducing.rules.table import decomposition, require


@decomposition("addbmm")
def _addbmm(x: Tensor, batch1: Tensor, batch2: Tensor, beta: Any, alpha: Any, call: Any = None) -> Tensor:
    """One product, with the batch as part of each sum."""
    call.on_meta()
    return torch.addmm(x, batch1.transpose(0, 1).flatten(1), batch2.flatten(0, 1), beta=beta, alpha=alpha)


@decomposition("ldexp")
def _ldexp(x: Tensor, other: Tensor) -> Tensor:
    """In two steps, since the whole power may be out of range where the result is not."""
    dtype = (x.new_ones([1] * x.ndim) * other.new_ones([1] * other.ndim) * 1.0).dtype
    exponent = other.to(torch.promote_types(dtype, torch.float32))
    half = (exponent / 2).nan_to_num(0.0, 0.0, 0.0).trunc()
    return (x.to(torch.promote_types(dtype, torch.float32)) * half.exp2() * (exponent - half).exp2()).to(dtype)


@decomposition("polar", renames={"abs": "size"})
def _polar(size: Tensor, angle: Tensor) -> Tensor:
    require(size.dtype == angle.dtype and size.dtype in FIELDS, "polar takes two float32 or two float64 tensors")
    return torch.complex(size * angle.cos(), size * angle.sin())


@decomposition("index_reduce")
def _index_reduce(x: Tensor, dim: int, index: Tensor, source: Tensor, reduce: str, include_self: bool) -> Tensor:
    places = index.long().expand(source.movedim(dim, -1).shape).movedim(-1, dim) if source.ndim else index.long()
    return x.scatter_reduce(dim, places, source, reduce, include_self=include_self)


def _unpooled(axes: int, grad_output: Tensor, x: Tensor, indices: Tensor) -> Tensor:
    places, terms = indices.flatten(-axes), grad_output.flatten(-axes)
    return x.new_zeros(x.shape).flatten(-axes).scatter_add(-1, places, terms).view(x.shape)


_pooling = partial(decomposition, ignores="kernel_size output_size")
_pooling("fractional_max_pool2d_backward")(partial(_unpooled, 2))
_pooling("fractional_max_pool3d_backward adaptive_max_pool3d_backward")(partial(_unpooled, 3))


@decomposition("histc", renames={"min": "low", "max": "high"})
def _histc(x: Tensor, bins: int, low: float, high: float) -> Tensor:
    """Equal bounds stand for the data's own."""
    if low == high and x.numel():
        low, high = x.amin().item(), x.amax().item()
    low, high = (low - 1, high + 1) if low == high else (low, high)
    require(bins > 0 and -math.inf < low < high < math.inf, f"histc cannot cut [{low}, {high}] into {bins} bins")
    values = wide(x)
    places = ((values[(values >= low) & (values <= high)] - low) * bins / (high - low)).long()
    return places.clamp(0, bins - 1).bincount(minlength=bins).to(x.dtype)


@decomposition("renorm")
def _renorm(x: Tensor, p: float, dim: int, maxnorm: float) -> Tensor:
    """The in-place and `out=` forms take the plain one, which is a composite."""
    return x.renorm(p, dim, maxnorm)


@decomposition("embedding_renorm_")
def _embedding_renorm(x: Tensor, indices: Tensor, max_norm: float, norm_type: float) -> Tensor:
    used = indices.unique().long()
    return x.index_copy_(0, used, x.index_select(0, used).renorm(norm_type, 0, max_norm))


@decomposition("_amp_foreach_non_finite_check_and_unscale_")
def _unscale(x: list[Tensor], found_inf: Tensor, inv_scale: Tensor) -> list[Tensor]:
    """A gradient scaler's step. It returns nothing."""
    for grad in x:
        found_inf.masked_fill_(~grad.isfinite().all(), 1)
        grad.mul_(inv_scale.view(()))
    return []
