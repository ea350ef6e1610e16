"""The attention, linear, convolution and batch-norm kernels of CUDA and MPS, as the programs of their CPU kin.

They are written from PyTorch's schemas and source. An attention kernel's saved logsumexp is padded and scaled as each
library likes, so it is not read: the backward programs compute the softmax again, which checks it too.
"""

from __future__ import annotations

from typing import Any

from fpsim.errors import UnsupportedError
from fpsim.torch.lowering.attention import attend, attend_backward, whole_heads
from fpsim.torch.lowering.convolutions import TRANSPOSED, convolution, convolution_backward, whole_planes
from fpsim.torch.lowering.infinities import where_not_finite
from fpsim.torch.lowering.normalisations import batch_norm, batch_norm_backward, batch_norm_results
from fpsim.torch.lowering.table import Arguments, Results, by_mask, lowers, masked_results

_TRAITS: dict[str, Any] = {"rounds_intermediates": True, "from_source": True}
_ATTENTION: dict[str, Any] = {**_TRAITS, "nan_reach": whole_heads}
_CONVOLUTION: dict[str, Any] = {**_TRAITS, "nan_reach": whole_planes}
_BATCH_NORM: dict[str, Any] = {**_TRAITS, "nan_reach": where_not_finite}
_SAVED = "logsumexp cum_seq_q cum_seq_k max_q max_k philox_seed philox_offset dropout_p"
_OPTIONS = "compute_log_sumexp return_debug_mask enable_gqa"
_CHOICE_OF_KERNEL = "benchmark deterministic allow_tf32"


def _output(given: Arguments) -> Results:
    # Flash attention puts the diagonal at the last key, and the others at the first, and versions differ.
    if given["is_causal"] and given["query"].shape[-2] != given["key"].shape[-2]:
        raise UnsupportedError("fpsim does not know how this kernel aligns a causal mask that is not square")
    return (0,)


def _gradients(given: Arguments) -> Results:
    _output(given)
    return tuple(number for number, wanted in enumerate(given.get("grad_input_mask", (True,) * 3)) if wanted)


@lowers(
    "_scaled_dot_product_flash_attention _scaled_dot_product_efficient_attention _scaled_dot_product_cudnn_attention",
    results=_output,
    ignores=_OPTIONS,
    **_ATTENTION,
)
def _attention(
    query: Any, key: Any, value: Any, is_causal: bool, scale: Any, attn_bias: Any = None, judging: bool = False
) -> Any:
    return attend(query, key, value, attn_bias, is_causal, scale, judging)


@lowers("_scaled_dot_product_attention_math_for_mps", results=_output, ignores=_OPTIONS, **_ATTENTION)
def _mps_attention(
    query: Any, key: Any, value: Any, attn_mask: Any, is_causal: bool, scale: Any, judging: bool = False
) -> Any:
    """Its second result has room for the weights, which its faster kernels never write."""
    return attend(query, key, value, attn_mask, is_causal, scale, judging)


@lowers(
    "_scaled_dot_product_flash_attention_backward _scaled_dot_product_cudnn_attention_backward",
    results=_gradients,
    ignores=_SAVED,
    **_ATTENTION,
)
def _attention_backward(
    grad_out: Any, query: Any, key: Any, value: Any, out: Any, is_causal: bool, scale: Any, attn_bias: Any = None,
    judging: bool = False,
) -> Any:  # fmt: skip
    return attend_backward(grad_out, query, key, value, out, attn_bias, is_causal, scale, None, judging)[:3]


@lowers("_scaled_dot_product_efficient_attention_backward", results=_gradients, ignores=_SAVED, **_ATTENTION)
def _efficient_attention_backward(
    grad_out_: Any, query: Any, key: Any, value: Any, attn_bias: Any, out: Any, grad_input_mask: Any, is_causal: bool,
    scale: Any, judging: bool = False,
) -> Any:  # fmt: skip
    gradients = attend_backward(grad_out_, query, key, value, out, attn_bias, is_causal, scale, None, judging)
    return by_mask(grad_input_mask, *gradients)


@lowers("linear_backward", results=masked_results, **_TRAITS)
def _linear_backward(x: Any, grad_output: Any, weight: Any, output_mask: Any) -> Any:
    rows = grad_output.reshape(-1, grad_output.shape[-1])
    return by_mask(
        output_mask, lambda: grad_output @ weight, lambda: rows.T @ x.reshape(len(rows), -1), lambda: rows.sum(0)
    )


@lowers("cudnn_convolution miopen_convolution _mps_convolution", ignores=_CHOICE_OF_KERNEL, **_CONVOLUTION)
def _convolution(
    x: Any, weight: Any, padding: Any, stride: Any, dilation: Any, groups: int, bias: Any = None, judging: bool = False
) -> Any:
    return convolution(x, weight, bias, stride, padding, dilation, groups, judging=judging)


@lowers("cudnn_convolution_transpose _mps_convolution_transpose", ignores=_CHOICE_OF_KERNEL, **_TRAITS | TRANSPOSED)
def _transposed_convolution(
    x: Any, weight: Any, padding: Any, output_padding: Any, stride: Any, dilation: Any, groups: int
) -> Any:
    return convolution(x, weight, None, stride, padding, dilation, groups, True, output_padding)


lowers("mps_convolution_backward", results=masked_results, **_CONVOLUTION)(convolution_backward)


@lowers("cudnn_batch_norm miopen_batch_norm", results=batch_norm_results, **_BATCH_NORM)
def _batch_norm(
    x: Any, weight: Any, bias: Any, running_mean: Any, running_var: Any, training: bool,
    exponential_average_factor: float, epsilon: float,
) -> Any:  # fmt: skip
    return batch_norm(x, weight, bias, exponential_average_factor, epsilon, running_mean, running_var, training)


@lowers(
    "cudnn_batch_norm_backward miopen_batch_norm_backward",
    results=(0, 1, 2),
    ignores="running_mean running_var reserveSpace",
    **_BATCH_NORM,
)
def _batch_norm_backward(x: Any, grad_output: Any, weight: Any, save_mean: Any, save_var: Any, epsilon: float) -> Any:
    """It runs only in training, and `save_var` holds the reciprocal of the deviation."""
    return batch_norm_backward(grad_output, x, weight, None, None, save_mean, save_var, True, epsilon, (True,) * 3)
