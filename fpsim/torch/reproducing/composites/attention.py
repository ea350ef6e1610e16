"""Scaled dot-product attention, in which a query's output depends on no key that it does not attend to."""

from __future__ import annotations

import math
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial

import torch
from torch.utils.checkpoint import checkpoint

from fpsim.torch.reproducing.primitives.casts import wide
from fpsim.torch.reproducing.primitives.floats import Tensor

# Queries go in blocks of about this many scores. The gradients' bits depend on it, so it is the same on every device.
_SCORES = 1 << 22
_LEAST_QUERIES = 32


class _Running(threading.local):
    # True while the one `bmm` of weights and values runs, which then takes `products.weighted_sum`.
    weighs_values = False


running = _Running()


@contextmanager
def weighing_values() -> Iterator[None]:
    running.weighs_values = True
    try:
        yield
    finally:
        running.weighs_values = False


def attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    *,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> Tensor:
    """16-bit data is computed in float32 and rounded once. Long inputs keep no scores for the backward pass."""
    if not query.dtype == key.dtype == value.dtype:
        raise RuntimeError(
            f"query, key and value must have one dtype, not {query.dtype}, {key.dtype} and {value.dtype}"
        )
    q, k, v = map(wide, (query, key, value))
    if enable_gqa:
        k, v = (x.repeat_interleave(q.shape[-3] // x.shape[-3], -3) for x in (k, v))
    batch = torch.broadcast_shapes(q.shape[:-2], k.shape[:-2], v.shape[:-2])
    q, k, v = (x.expand(*batch, -1, -1) for x in (q, k, v))
    queries, keys = q.shape[-2], k.shape[-2]
    step = max(_SCORES // max(batch.numel() * keys, 1), _LEAST_QUERIES)
    block = partial(_block, 1 / math.sqrt(q.shape[-1] or 1) if scale is None else scale, dropout_p)
    if queries <= step:
        return _laid_out(block(q, k, v, attn_mask, 0 if is_causal else None), query)
    if torch.is_grad_enabled():
        block = partial(checkpoint, block, use_reentrant=False)
    outputs = []
    for start in range(0, queries, step):
        rows, seen = slice(start, start + step), slice(start + step if is_causal else None)
        mask = None if attn_mask is None else attn_mask.expand(*attn_mask.shape[:-2], queries, keys)[..., rows, seen]
        outputs.append(block(q[..., rows, :], k[..., seen, :], v[..., seen, :], mask, start if is_causal else None))
    return _laid_out(torch.cat(outputs, -2), query)


def _block(scale: float, p: float, q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None, first: int | None) -> Tensor:
    """Under a causal mask, `first` is the position of the first query."""
    batch = q.shape[:-2]
    q, k, v = (x.reshape(batch.numel(), *x.shape[-2:]) for x in (q, k, v))
    scores = (torch.bmm(q, k.mT) * scale).view(*batch, q.shape[1], k.shape[1])
    if first is not None:
        future = torch.ones(scores.shape[-2:], dtype=torch.bool, device=q.device).triu(first + 1)
        scores = scores.masked_fill(future, -math.inf)
    if mask is not None:
        scores = scores.masked_fill(~mask, -math.inf) if mask.dtype == torch.bool else scores + mask.to(scores.dtype)
    weights = torch.dropout(torch.ops.aten._safe_softmax(scores, -1), p, True).reshape(len(q), *scores.shape[-2:])
    with weighing_values():
        return torch.bmm(weights, v).reshape(*batch, q.shape[1], v.shape[2])


def _laid_out(output: Tensor, query: Tensor) -> Tensor:
    """Fused kernels give the heads the query's layout, and models rely on that to merge them with a view."""
    output = output.to(query.dtype)
    if output.ndim == query.ndim == 4 and query.stride(1) < query.stride(2):
        return output.transpose(1, 2).contiguous().transpose(1, 2)
    return output
