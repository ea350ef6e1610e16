"""Losses and their gradients."""

from __future__ import annotations

from typing import Any

import numpy as np
import torch

from fpsim.array import containers
from fpsim.errors import UnsupportedError
from fpsim.torch.lowering.activations import log1p_exp
from fpsim.torch.lowering.cuts import Cut
from fpsim.torch.lowering.reductions import log_softmax
from fpsim.torch.lowering.table import Arguments, lowers, lowers_each, lowers_like

# The values of `reduction`.
NONE, MEAN, SUM = range(3)
# Binary cross entropy keeps its logarithms above the first, and its gradient's denominator above the second.
_LEAST_LOG = -100
_LEAST_VARIANCE = 1e-12


def _reduced(losses: Any, reduction: int, weight: Any = None) -> Any:
    losses = losses if weight is None else losses * weight
    return losses if reduction == NONE else losses.mean() if reduction == MEAN else losses.sum()


def _shared(slopes: Any, grad_output: Any, reduction: int, weight: Any = None) -> Any:
    """The gradient of `_reduced`, from each loss's slope."""
    grad = slopes * grad_output if weight is None else slopes * grad_output * weight
    return grad.over(grad.size) if reduction == MEAN else grad


def _huber(gap: Any, delta: float) -> Any:
    return np.where(abs(gap) < delta, gap * gap * 0.5, (abs(gap) - 0.5 * delta) * delta)


def _smooth_l1(x: Any, target: Any, reduction: int, beta: float) -> Any:
    return _reduced(_huber(x - target, beta) / beta if beta else abs(x - target), reduction)


def _smooth_l1_backward(grad_output: Any, x: Any, target: Any, reduction: int, beta: float) -> Any:
    return _shared(np.clip((x - target) / beta, -1, 1) if beta else np.sign(x - target), grad_output, reduction)


def _binary_cross_entropy(x: Any, target: Any, weight: Any, reduction: int) -> Any:
    losses = (target - 1) * np.maximum(np.log1p(-x), _LEAST_LOG) - target * np.maximum(np.log(x), _LEAST_LOG)
    return _reduced(losses, reduction, weight)


def _binary_cross_entropy_backward(grad_output: Any, x: Any, target: Any, weight: Any, reduction: int) -> Any:
    return _shared((x - target) / np.maximum((1 - x) * x, _LEAST_VARIANCE), grad_output, reduction, weight)


def _with_logits(x: Any, target: Any, weight: Any, pos_weight: Any, reduction: int) -> Any:
    penalty = log1p_exp(-x) if pos_weight is None else log1p_exp(-x) * ((pos_weight - 1) * target + 1)
    return _reduced((1 - target) * x + penalty, reduction, weight)


def _picks(x: Any, target: Any, weight: Any, ignore_index: int) -> tuple[tuple[Any, ...], Any, Any]:
    """Where in x each target's class is, whether the target counts, and its weight."""
    counted = target != ignore_index
    classes = np.where(counted, target, 0)
    at = list(np.indices(target.shape, sparse=True))
    at.insert(min(1, x.ndim - 1), classes)
    return tuple(at), counted, x.lift(counted * 1.0) if weight is None else np.where(counted, weight[classes], 0)


def _only_targets(arguments: Arguments, chunk_size: int) -> Arguments:
    """The same loss with one class. It reads only the targets' scores, and a vocabulary has many others."""
    x, target = arguments["x"], arguments["target"]
    if x.ndim < 2 or arguments["weight"] is not None:
        return arguments
    counted = target != arguments["ignore_index"]
    classes = (target * counted).unsqueeze(1)
    rows = containers.pieces(len(x), max(chunk_size * len(x) // x.numel(), 1))
    scores = torch.cat([x[each].gather(1, classes[each]) for each in rows])
    return {**arguments, "x": scores, "target": counted.long() - 1, "ignore_index": -1}


def _by_sample(arguments: Arguments, result: int, ndim: int) -> list[Cut]:
    return [Cut(0, {"grad_output": 0, "x": 0, "target": 0})] if ndim > 1 else []


@lowers("nll_loss nll_loss2d nll_loss_nd", shrunk=_only_targets, rounds_intermediates=True)
def _nll_loss(x: Any, target: Any, weight: Any, reduction: int, ignore_index: int) -> Any:
    """The loss, and the targets' total weight, which is zero if a batch's losses are not added up."""
    at, counted, weights = _picks(x, target, weight, ignore_index)
    losses = np.where(counted, -x[at] if weight is None else -x[at] * weights, 0)
    if reduction == NONE and x.ndim > 1:
        return losses, x.lift(0.0)
    total = weights.sum()
    return losses.sum() / total if reduction == MEAN else losses.sum(), total


@lowers("nll_loss_backward nll_loss2d_backward", cuts=_by_sample, rounds_intermediates=True)
def _nll_loss_backward(
    grad_output: Any, x: Any, target: Any, weight: Any, reduction: int, ignore_index: int, total_weight: Any
) -> Any:
    at, counted, weights = _picks(x, target, weight, ignore_index)
    grad = np.zeros_like(x)
    grad[at] = np.where(counted, -(grad_output / total_weight if reduction == MEAN else grad_output) * weights, 0)
    return grad


def _cross_entropy(x: Any, target: Any, weight: Any, reduction: int, ignore_index: int) -> Any:
    if not isinstance(target, np.ndarray):
        raise UnsupportedError("fpsim has no model of a whole cross entropy against probabilities")
    return _nll_loss(log_softmax(x, min(1, x.ndim - 1)), target, weight, reduction, ignore_index)[0]


def _kl_div(x: Any, target: Any, reduction: int, log_target: bool) -> Any:
    losses = np.exp(target) * (target - x) if log_target else np.where(target == 0, 0, target * (np.log(target) - x))
    return _reduced(losses, reduction)


lowers_like("nll_loss", "nll_loss_forward nll_loss2d_forward", results=(0, 1))
lowers_each(
    {
        "kl_div": _kl_div,
        "cross_entropy_loss": _cross_entropy,
        "l1_loss": lambda x, target, reduction: _reduced(abs(x - target), reduction),
        "mse_loss": lambda x, target, reduction: _reduced((x - target) ** 2, reduction),
        "mse_loss_backward": lambda grad_output, x, target, reduction: _shared(
            (x - target) * 2, grad_output, reduction
        ),
        "huber_loss": lambda x, target, reduction, delta: _reduced(_huber(x - target, delta), reduction),
        "huber_loss_backward": lambda grad_output, x, target, reduction, delta: _shared(
            np.clip(x - target, -delta, delta), grad_output, reduction
        ),
        "smooth_l1_loss": _smooth_l1,
        "smooth_l1_loss_backward": _smooth_l1_backward,
        "binary_cross_entropy": _binary_cross_entropy,
        "binary_cross_entropy_backward": _binary_cross_entropy_backward,
        "binary_cross_entropy_with_logits": _with_logits,
    },
    rounds_intermediates=True,
)
