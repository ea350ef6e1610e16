"""Layers whose kernel PyTorch picks by device, or whose gradient has a kernel of its own, taken apart in one way."""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch._decomp import decompositions
from torch.nn.functional import pad

from fpsim.torch.lowering.losses import MEAN, NONE
from fpsim.torch.reproducing.primitives.floats import FIELDS, Tensor
from fpsim.torch.reproducing.refusals import refusal
from fpsim.torch.reproducing.rules.table import require
from fpsim.torch.schemas import mapped

aten = torch.ops.aten
_SUM, _MEAN, _MAX = range(3)
# From this many points, PyTorch finds Euclidean distances by a matrix product.
_MANY_POINTS = 26
_LINEAR, _NEAREST = range(2)
_ZEROS, _BORDER, _REFLECTION = range(3)
# The logarithm of no probability at all. With -inf, gradients would be NaN.
_IMPOSSIBLE = -1e30


def _wide(x: Tensor) -> Tensor:
    return x.float() if x.is_floating_point() and x.dtype not in FIELDS else x


def _in_float32(function: Callable[..., Tensor], x: Tensor, *args: Any, **kwargs: Any) -> Tensor:
    """16-bit data is computed in float32, and rounded once."""
    return function(_wide(x), *mapped(_wide, args), **kwargs).to(x.dtype)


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


def _lengths(gaps: Tensor, p: float) -> Tensor:
    require(p >= 0, "distances need a p that is not negative")
    return torch.linalg.vector_norm(gaps, p, -1) if gaps.numel() else gaps.sum(-1)


def _cdist(x1: Tensor, x2: Tensor, p: float = 2.0, compute_mode: int | None = None) -> Tensor:
    """Only x2 decides whether a product is used, so that a row of x1 does not depend on its batch."""
    require(x1.shape[-1] == x2.shape[-1], "X1 and X2 must have the same number of columns")
    if p == 2 and (compute_mode == 1 or (not compute_mode and x2.shape[-2] >= _MANY_POINTS)):
        batch = torch.broadcast_shapes(x1.shape[:-2], x2.shape[:-2])
        return aten._euclidean_dist(x1.expand(*batch, -1, -1), x2.expand(*batch, -1, -1))
    return _lengths(x1.unsqueeze(-2) - x2.unsqueeze(-3), p)


def _pdist(x: Tensor, p: float = 2.0) -> Tensor:
    require(x.ndim == 2, f"pdist only supports 2D tensors, got: {x.ndim}D")
    first, second = torch.triu_indices(len(x), len(x), 1).to(x.device)
    return _lengths(x[first] - x[second], p)


def _multilabel_margin_loss(x: Tensor, target: Tensor, reduction: int = MEAN) -> Tensor:
    """A row's labels end at the first -1. Each is set against every class that is not a label."""
    require(x.shape == target.shape and x.ndim <= 2, f"inconsistent target size: {list(target.shape)}")
    scores, labels = torch.atleast_1d(x, target)
    counted = (labels == -1).cumsum(-1) == 0
    labels = labels * counted
    others = torch.zeros_like(labels).scatter_add(-1, labels, counted.long()) == 0
    margins = (1 - scores.gather(-1, labels)[..., None] + scores[..., None, :]).relu()
    losses = torch.where(counted[..., None] & others[..., None, :], margins, 0).sum((-2, -1)) / scores.shape[-1]
    return losses if reduction == NONE else losses.mean() if reduction == MEAN else losses.sum()


def _ctc_loss(
    log_probs: Tensor,
    targets: Tensor,
    input_lengths: Any,
    target_lengths: Any,
    blank: int = 0,
    reduction: int = MEAN,
    zero_infinity: bool = False,
) -> Tensor:
    """Graves's forward recursion over the labels, with a blank before, between and after them."""
    x, device = log_probs if log_probs.ndim == 3 else log_probs[:, None], log_probs.device
    times, counts = (torch.as_tensor(each).to(device).long().view(-1) for each in (input_lengths, target_lengths))
    require(len(times) == len(counts) == x.shape[1], "input_lengths and target_lengths must be of size batch_size")
    require(times.max() <= len(x) and min(times.min(), counts.min()) >= 0, "a length is negative or too long")
    rows = targets.split(counts.tolist()) if targets.ndim == 1 and log_probs.ndim == 3 else torch.atleast_2d(targets)
    labels = torch.full((len(counts), 2 * int(counts.max()) + 1), blank, device=device)
    for label, row, count in zip(labels, rows, counts.tolist(), strict=True):
        label[1 : 2 * count : 2] = row.narrow(0, 0, count)
    may_skip = labels != labels.roll(2, 1)
    paths = pad(x.new_zeros((len(labels), 1)), (0, labels.shape[1] - 1), value=_IMPOSSIBLE)
    for t, scores in enumerate(x.gather(2, labels.expand(len(x), -1, -1)).clamp(min=_IMPOSSIBLE)):
        before = pad(paths, (2, 0), value=_IMPOSSIBLE)
        ways = torch.stack([paths, before[:, 1:-1], torch.where(may_skip, before[:, :-2], _IMPOSSIBLE)])
        paths = torch.where(t < times[:, None], ways.logsumexp(0) + scores, paths)
    ends = 2 * counts[:, None] + torch.arange(2, device=device)
    losses = -pad(paths, (1, 0), value=_IMPOSSIBLE).gather(1, ends).logsumexp(1)
    # PyTorch's gradient has this term too. It is zero, and its gradient cancels in the log-softmax before it.
    total = torch.where(torch.arange(len(x), device=device)[:, None] < times, x.exp().sum(2), 0).sum(0)
    losses = torch.where(losses > -_IMPOSSIBLE / 2, 0 if zero_infinity else math.inf, losses + (total - total.detach()))
    if reduction == NONE:
        return losses if log_probs.ndim == 3 else losses[0]
    return (losses / counts.clamp(min=1)).mean() if reduction == MEAN else losses.sum()


def _qr(a: Tensor, mode: str = "reduced") -> tuple[Tensor, Tensor]:
    """For `nn.init.orthogonal_`: Householder's reflections, with LAPACK's signs."""
    if a.is_complex():
        raise refusal(aten.linalg_qr.default, "there is no rule for complex numbers")
    require(a.ndim > 1 and a.dtype in FIELDS, "linalg.qr takes matrices of float32 or float64")
    require(mode in ("reduced", "complete", "r"), f"qr received unrecognized mode '{mode}'")
    (m, n), rest, rows, steps = a.shape[-2:], a, [a[..., :0, :]], []
    for j in range(k := min(m, n)):
        head, tail = rest[..., :1, :1], rest[..., 1:, :1]
        norm = torch.linalg.vector_norm(rest[..., :1], 2, -2, keepdim=True)
        v = torch.cat([head + torch.where(head < 0, -norm, norm), tail], -2)
        w = v / torch.where(norm == 0, 1, norm * (norm + head.abs()))
        # LAPACK leaves a column alone if it needs no reflection.
        sign = torch.where((tail == 0).all(-2, keepdim=True) & (norm > 0), -1, 1).to(a.dtype)
        rest = rest - v * (w * rest).sum(-2, keepdim=True)
        rows.append(pad(rest[..., :1, :] * sign, (j, 0)))
        steps.append((v, w, sign))
        rest = rest[..., 1:, 1:]
    extra = m - k if mode == "complete" else 0
    r = pad(torch.cat(rows, -2).triu(), (0, 0, 0, extra))
    if mode == "r":
        return a.new_empty(0), r
    q = torch.eye(m - k, extra, dtype=a.dtype, device=a.device).repeat(*a.shape[:-2], 1, 1)
    for v, w, sign in reversed(steps):
        q = torch.cat([pad(sign, (0, q.shape[-1])), pad(q, (1, 0))], -2)
        q = q - v * (w * q).sum(-2, keepdim=True)
    return q, r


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
    rows = _wide(rows)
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


_IN_FLOAT32: dict[str, Callable[..., Tensor]] = {
    "rms_norm": _rms_norm,
    "_weight_norm": _weight_norm,
    "renorm": _renorm,
    "grid_sampler": _grid_sampler,
    "cdist": _cdist,
    "pdist": _pdist,
    "multi_margin_loss": decompositions.multi_margin_loss,
    "multilabel_margin_loss": _multilabel_margin_loss,
    "ctc_loss.IntList": _ctc_loss,
    "ctc_loss.Tensor": _ctc_loss,
}
COMPOSITES: dict[str, Callable[..., Any]] = {
    "linear": _linear,
    "tensordot": _tensordot,
    "dropout": _dropout,
    "batch_norm": _batch_norm,
    "embedding_bag": _embedding_bag,
    "embedding_bag.padding_idx": _embedding_bag,
    "linalg_qr": _qr,
    **{f"max_pool{axes}d": partial(_max_pool, axes) for axes in (1, 2, 3)},
    **{name: partial(_in_float32, function) for name, function in _IN_FLOAT32.items()},
}
