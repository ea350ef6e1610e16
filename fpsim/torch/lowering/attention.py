"""Scaled dot-product attention, its gradients, and the fused layers of `nn.TransformerEncoder` in evaluation."""

from __future__ import annotations

import math
import operator
from functools import cache, partial, reduce
from typing import Any

import numpy as np

from fpsim.compute.operations.attention import Attention
from fpsim.compute.operations.linear import Linear
from fpsim.torch.lowering.activations import fused_gelu
from fpsim.torch.lowering.cuts import Cut, tensors_of
from fpsim.torch.lowering.infinities import any_not_finite, product_without
from fpsim.torch.lowering.normalisations import layer_norm
from fpsim.torch.lowering.reductions import logsumexp, safe_softmax
from fpsim.torch.lowering.table import Arguments, lowers

# The `mask_type` of a mask with a row for each sequence of the batch, which hides its padding.
_KEY_PADDING = 1
_HEADS = -3


def _scale(query: Any, scale: Any) -> Any:
    return 1 / math.sqrt(query.shape[-1]) if scale is None else scale


def _for_each_head(x: Any, query: Any) -> Any:
    """Keys or values, repeated where a group of the query's heads shares one."""
    if min(x.ndim, query.ndim) < 3 or x.shape[_HEADS] >= query.shape[_HEADS]:
        return x
    return np.repeat(x, query.shape[_HEADS] // x.shape[_HEADS], _HEADS)


def _over_shared_heads(grad: Any, x: Any) -> Any:
    """The gradient of `_for_each_head`."""
    return grad if grad.shape == x.shape else grad.reshape(*x.shape[:-2], -1, *x.shape[-2:]).sum(_HEADS)


def _seen(scores: Any, mask: Any, causal: bool) -> Any:
    """Where a key takes part."""
    seen = np.tri(*scores.shape[-2:], dtype=np.bool_) if causal else np.True_
    if mask is not None:
        seen = seen & (mask if isinstance(mask, np.ndarray) else mask != -np.inf)
    return np.broadcast_to(seen, scores.shape)


def _scores(query: Any, key: Any, mask: Any, causal: bool, scale: Any) -> Any:
    """A mask is added to them, or is booleans that are true where a key takes part."""
    scores = (query @ _for_each_head(key, query).mT) * _scale(query, scale)
    if mask is not None and not isinstance(mask, np.ndarray):
        scores = scores + mask
    return np.where(_seen(scores, mask, causal), scores, -np.inf) if causal or mask is not None else scores


def _whole_heads(arguments: Arguments, result: int) -> Any:
    """A kernel may add a mask to NaN, or multiply a masked weight by an infinity, anywhere in that head."""
    query, key = arguments["query"], arguments["key"]
    tensors = [arguments.get(name) for name in ("query", "key", "value", "grad_output")]
    heads = [any_not_finite(x, (-2, -1)) for x in tensors if x is not None]
    if query.ndim > 2:
        heads = [
            x.repeat_interleave(max(query.shape[_HEADS] // x.shape[_HEADS], 1), _HEADS) for x in heads if x.ndim > 2
        ]
    reach = reduce(operator.or_, heads)
    if "out" not in arguments:
        return reach[..., 0] if result else reach
    if result in (1, 2) and key.ndim > 2:
        return reach.unflatten(_HEADS, (key.shape[_HEADS], -1)).any(_HEADS)
    return reach


def _by_head(arguments: Arguments, result: int, ndim: int) -> list[Cut]:
    """Each sequence and head is attended alone. `logsumexp` has one axis fewer, and a mask may be broadcast."""
    full, tensors = arguments["query"].ndim, tensors_of(arguments)
    return [
        Cut(axis, {name: axis - full for name, x in tensors.items() if x.ndim >= full - axis} | {"logsumexp": axis})
        for axis in range(full - 2 if ndim <= full else 0)
    ]


def _work(arguments: Arguments, results: int) -> float:
    scores = math.prod(arguments["query"].shape[:-1]) * arguments["key"].shape[-2]
    return float(max(results, scores, *(x.numel() for x in tensors_of(arguments).values())))


# CUDA's fused attention keeps float32's accuracy, whatever the flags.
_attends = partial(lowers, cuts=_by_head, work=_work, rounds_intermediates=True, nan_reach=_whole_heads, tf32_flag=None)


def _output(query: Any, key: Any, value: Any, mask: Any, causal: bool, scale: Any, judging: bool) -> Any:
    key, value = _for_each_head(key, query), _for_each_head(value, query)
    if not all(np.isfinite(x).all() for x in (query, key, value)):
        scores = _scores(query, key, mask, causal, scale)
        return product_without(safe_softmax(scores, -1), value, _seen(scores, mask, causal) if judging else True)
    # A mask's values are only ever added, so the program takes them as constants.
    plain = mask if mask is None or isinstance(mask, np.ndarray) else mask.parts[0]
    return Attention.program(query, key, value, mask=plain, causal=causal, scale=_scale(query, scale))


@_attends("scaled_dot_product_attention", ignores="enable_gqa")
@_attends("_scaled_dot_product_flash_attention_for_cpu", results=(0, 1))
def _attention(
    query: Any, key: Any, value: Any, is_causal: bool, scale: Any, attn_mask: Any = None, judging: bool = False
) -> Any:
    """The output, and the logarithm of each softmax's denominator, which is zero for a query that sees no key."""

    def log_denominators() -> Any:
        total = logsumexp(_scores(query, key, attn_mask, is_causal, scale), -1)
        return np.where(total == -np.inf, 0, total)

    return lambda: _output(query, key, value, attn_mask, is_causal, scale, judging), log_denominators


@_attends("_scaled_dot_product_flash_attention_for_cpu_backward", results=(0, 1, 2), ignores="dropout_p")
def _attention_backward(
    grad_output: Any, query: Any, key: Any, value: Any, out: Any, is_causal: bool, scale: Any,
    attn_mask: Any = None, logsumexp: Any = None, judging: bool = False,
) -> tuple[Any, Any, Any, Any]:  # fmt: skip
    """The gradients of the query, key, value and scores. A flash kernel works from the `out` and `logsumexp` saved."""
    scores = _scores(query, key, attn_mask, is_causal, scale)
    weights = safe_softmax(scores, -1) if logsumexp is None else np.exp(scores - logsumexp[..., None])
    seen = _seen(scores, attn_mask, is_causal) if judging else True
    seen_by = np.swapaxes(seen, -1, -2) if judging else True

    def where_seen(x: Any) -> Any:
        return np.where(seen, x, 0) if judging else x

    @cache
    def of_scores() -> Any:
        of_weights = grad_output @ _for_each_head(value, query).mT
        return where_seen(weights * (of_weights - (grad_output * out).sum(-1, keepdims=True)))

    scaled = cache(lambda: of_scores() * _scale(query, scale))
    return (
        lambda: product_without(scaled(), _for_each_head(key, query), seen),
        lambda: _over_shared_heads(product_without(scaled().mT, query, seen_by), key),
        lambda: _over_shared_heads(product_without(where_seen(weights).mT, grad_output, seen_by), value),
        of_scores,
    )


def _linear(x: Any, weight: Any, bias: Any) -> Any:
    return Linear.program(x.mixed(), weight, bias)


def _whole_sequences(arguments: Arguments, result: int) -> Any:
    """A query that sees no key gets NaN from some of these kernels, and zeros from others."""
    mask, x = arguments["mask"], arguments.get("src", arguments.get("query"))
    reach = any_not_finite(x, (1, 2)).ravel()
    if mask is not None:
        blind = (mask != 0).all(-1)
        by_sequence = mask.ndim > 2 or arguments["mask_type"] == _KEY_PADDING
        reach = reach | (blind.reshape(len(mask), -1).any(1) if by_sequence else blind.any())
    per_head = result == 1 and not arguments["average_attn_weights"]
    return reach.reshape(-1, *(1,) * (3 if per_head else 2))


def _split_heads(x: Any, heads: int) -> Any:
    return x.reshape(*x.shape[:2], heads, -1).swapaxes(1, 2)


@lowers(
    "_native_multi_head_attention",
    results=lambda given: (0, 1) if given["need_weights"] else (0,),
    ignores="embed_dim need_weights",
    rounds_intermediates=True,
    nan_reach=_whole_sequences,
)
def _multi_head_attention(
    query: Any,
    key: Any,
    value: Any,
    num_head: int,
    qkv_weight: Any,
    qkv_bias: Any,
    proj_weight: Any,
    proj_bias: Any,
    mask: Any,
    mask_type: Any,
    average_attn_weights: bool = True,
) -> Any:
    """Here a mask hides a key wherever it is not zero."""
    projections = zip((query, key, value), np.split(qkv_weight, 3), np.split(qkv_bias, 3), strict=True)
    q, k, v = (_split_heads(_linear(*each), num_head) for each in projections)
    seen = None if mask is None else mask == 0
    if seen is not None and seen.ndim == 2 and mask_type == _KEY_PADDING:
        seen = seen[:, None, None]
    weights = safe_softmax(_scores(q, k, seen, False, None), -1)
    output = _linear((weights @ v).swapaxes(1, 2).reshape(query.shape), proj_weight, proj_bias)
    return output, lambda: weights.mean(1) if average_attn_weights else weights


@lowers("_transformer_encoder_layer_fwd", rounds_intermediates=True, nan_reach=_whole_sequences)
def _encoder_layer(
    src: Any,
    embed_dim: int,
    num_heads: int,
    qkv_weight: Any,
    qkv_bias: Any,
    proj_weight: Any,
    proj_bias: Any,
    use_gelu: bool,
    norm_first: bool,
    eps: float,
    norm_weight_1: Any,
    norm_bias_1: Any,
    norm_weight_2: Any,
    norm_bias_2: Any,
    ffn_weight_1: Any,
    ffn_bias_1: Any,
    ffn_weight_2: Any,
    ffn_bias_2: Any,
    mask: Any,
    mask_type: Any,
    device: str = "cpu",
) -> Any:
    def attention(x: Any) -> Any:
        parameters = (qkv_weight, qkv_bias, proj_weight, proj_bias)
        return _multi_head_attention(x, x, x, num_heads, *parameters, mask, mask_type)[0]

    def feed_forward(x: Any) -> Any:
        hidden = _linear(x, ffn_weight_1, ffn_bias_1)
        return _linear(fused_gelu(hidden, device) if use_gelu else np.maximum(hidden, 0), ffn_weight_2, ffn_bias_2)

    x = src
    for block, weight, bias in ((attention, norm_weight_1, norm_bias_1), (feed_forward, norm_weight_2, norm_bias_2)):
        if norm_first:
            x = x + block(layer_norm(x, [embed_dim], weight, bias, eps))
        else:
            x = layer_norm(x + block(x), [embed_dim], weight, bias, eps)
    return x
