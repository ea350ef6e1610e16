"""Distances and losses whose gradients have kernels of their own, as ordinary ops that autograd can follow."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

import torch
from torch._decomp import decompositions
from torch.nn.functional import pad

from fpsim.torch.lowering.losses import MEAN, NONE
from fpsim.torch.reproducing.primitives.floats import Tensor
from fpsim.torch.reproducing.rules.table import require

aten = torch.ops.aten
# From this many points, PyTorch finds Euclidean distances by a matrix product.
_MANY_POINTS = 26
# The logarithm of no probability at all. With -inf, gradients would be NaN.
_IMPOSSIBLE = -1e30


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


IN_FLOAT32: dict[str, Callable[..., Tensor]] = {
    "cdist": _cdist,
    "pdist": _pdist,
    "multi_margin_loss": decompositions.multi_margin_loss,
    "multilabel_margin_loss": _multilabel_margin_loss,
    "ctc_loss.IntList": _ctc_loss,
    "ctc_loss.Tensor": _ctc_loss,
}
