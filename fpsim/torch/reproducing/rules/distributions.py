"""Draws that take as many rounds as their values need. Each round draws afresh for every element."""

from __future__ import annotations

from typing import Any

import torch

from fpsim.torch.reproducing.primitives.casts import wide
from fpsim.torch.reproducing.primitives.floats import Tensor
from fpsim.torch.reproducing.rules.table import decomposition, require


def _waits(like: Tensor, generator: Any) -> Tensor:
    return torch.empty_like(like).exponential_(generator=generator)


def _gammas(shape: Tensor, generator: Any) -> Tensor:
    """Marsaglia and Tsang's rejection method, for shapes of at least 1."""
    d = shape - 1 / 3
    c, t, pending = (9 * d).rsqrt(), torch.zeros_like(d), torch.ones_like(d, dtype=torch.bool)
    while pending.any():
        z = torch.empty_like(d).normal_(generator=generator)
        t = torch.where(pending, z * c, t)
        log_chance = z * z / 2 + d * (3 * (t.log1p() - t) - t * t * (3 + t))
        pending &= (t <= -1) | (-_waits(d, generator) > log_chance)
    return d * (1 + t) ** 3


def _log_gammas(x: Tensor, generator: Any) -> Tensor:
    """Any shape. A small one's draws are too small for a float, and their logarithms are not."""
    require(x.is_floating_point(), f"gamma draws are not implemented for {x.dtype}")
    shape = wide(x)
    return _gammas(shape + (shape < 1), generator).log() - torch.where(shape < 1, _waits(shape, generator) / shape, 0)


@decomposition("_standard_gamma")
def _gamma(x: Tensor, generator: Any) -> Tensor:
    return _log_gammas(x, generator).exp().to(x.dtype).clamp(min=torch.finfo(x.dtype).tiny)


@decomposition("_sample_dirichlet")
def _dirichlet(x: Tensor, generator: Any) -> Tensor:
    shares, info = _log_gammas(x, generator).softmax(-1).to(x.dtype), torch.finfo(x.dtype)
    return shares.clamp(info.tiny, 1 - info.eps / 2)


@decomposition("binomial")
def _binomial(count: Tensor, prob: Tensor, generator: Any) -> Tensor:
    """How many of n uniform numbers are below p. The middle one has a beta distribution, and settles half of them."""
    require(count.is_floating_point() and count.isfinite().all(), "binomial takes finite floating-point counts")
    n, p = torch.broadcast_tensors(wide(count).floor(), wide(prob))
    total = torch.zeros_like(n)
    while (n > 0).any():
        rank = (n / 2).ceil().clamp(min=0)
        before, after = (_gammas(each.clamp(min=1), generator) for each in (rank, n + 1 - rank))
        middle = before / (before + after)
        below = (middle < p) | (p >= 1)
        total = total + rank * below
        n = torch.where(below, n - rank, rank - 1)
        p = torch.where(p >= 1, p, torch.where(below, (p - middle) / (1 - middle), p / middle))
    return total.to(count.dtype)


@decomposition("poisson")
def _poisson(x: Tensor, generator: Any) -> Tensor:
    """How many events come within a time. Jump ahead by whole events, and share out those of the jump that overshoots.

    The wait for n events has a gamma distribution, and the n - 1 before the last are uniform within it.
    """
    require(x.is_floating_point() and (x.isfinite() & (x >= 0)).all(), "invalid Poisson rate, expected rate >= 0")
    left = wide(x)
    total, count, share = (torch.zeros_like(left) for _ in range(3))
    while (running := left > 0).any():
        events = left.floor().clamp(min=1)
        wait = _gammas(events, generator)
        overshoots = running & (wait > left)
        count, share = torch.where(overshoots, events - 1, count), torch.where(overshoots, left / wait, share)
        total, left = total + events * (running & ~overshoots), left - wait
    return (total + _binomial(count, share, generator)).to(x.dtype)
