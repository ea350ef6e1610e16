"""The attention, linear, convolution, pooling and batch-norm ops of CUDA and MPS, by the rules of the CPU's own.

They are written from PyTorch's schemas and source. Each library pads and scales an attention kernel's saved logsumexp
in its own way, so it is not read: the backward program computes the softmax again, which checks it too.
"""

from __future__ import annotations

from functools import partial
from typing import Any

import numpy as np

from fpsim.errors import UnsupportedError
from fpsim.torch.lowering import attention, normalisations  # noqa: F401 (their rules must be in the table)
from fpsim.torch.lowering.convolutions import convolution, convolution_backward
from fpsim.torch.lowering.cuts import planes
from fpsim.torch.lowering.scatters import IN_MEMORY, max_pool_backward
from fpsim.torch.lowering.table import Arguments, Results, lowers, lowers_like, masked_results
from fpsim.torch.lowering.windows import PADDING, Windows

_like = partial(lowers_like, from_source=True)


def _output(given: Arguments) -> Results:
    # Flash attention puts the diagonal at the last key, and the others at the first, and versions differ.
    if given["is_causal"] and given["query"].shape[-2] != given["key"].shape[-2]:
        raise UnsupportedError("fpsim does not know how this kernel aligns a causal mask that is not square")
    return (0,)


def _gradients(given: Arguments) -> Results:
    _output(given)
    return masked_results(given) if "output_mask" in given else (0, 1, 2)


# The second result of MPS's op has room for the weights, which its faster kernels never write.
_like(
    "scaled_dot_product_attention",
    "_scaled_dot_product_flash_attention _scaled_dot_product_efficient_attention _scaled_dot_product_cudnn_attention "
    "_scaled_dot_product_attention_math_for_mps",
    results=_output,
    renames={"attn_bias": "attn_mask"},
    ignores="compute_log_sumexp return_debug_mask",
)
_like(
    "_scaled_dot_product_flash_attention_for_cpu_backward",
    "_scaled_dot_product_flash_attention_backward _scaled_dot_product_efficient_attention_backward "
    "_scaled_dot_product_cudnn_attention_backward",
    results=_gradients,
    renames={"attn_bias": "attn_mask", "grad_out_": "grad_output", "grad_input_mask": "output_mask"},
    ignores="logsumexp cum_seq_q cum_seq_k max_q max_k philox_seed philox_offset",
)


@lowers("linear_backward", results=masked_results, rounds_intermediates=True, from_source=True)
def _linear_backward(x: Any, grad_output: Any, weight: Any) -> Any:
    rows = grad_output.reshape(-1, grad_output.shape[-1])
    return lambda: grad_output @ weight, lambda: rows.T @ x.reshape(len(rows), -1), lambda: rows.sum(0)


_like("convolution", "cudnn_convolution miopen_convolution _mps_convolution")
# With 16-bit data, a GPU does not store each tap's share as the CPU does.
_transposed = partial(convolution, transposed=True)
_like(
    "convolution", "cudnn_convolution_transpose _mps_convolution_transpose", function=_transposed, ignores="half_data"
)
_like("convolution_backward", "mps_convolution_backward", accumulates_narrowly=False)
_like(
    "mps_convolution_backward",
    "mps_convolution_transpose_backward",
    function=partial(convolution_backward, transposed=True),
)


@lowers("max_pool2d_backward", cuts=planes(2), from_source=True, **IN_MEMORY)
def _max_pool_backward(
    grad_output: Any, x: Any, kernel_size: Any, stride: Any, padding: Any, dilation: Any, ceil_mode: bool
) -> Any:
    """MPS saves no indices, and finds each window's maximum again. Of equal ones, the first is taken, as on a CPU."""
    windows = Windows.sliding(x.shape[-2:], kernel_size, stride or kernel_size, padding, dilation, ceil_mode)
    inside = windows.indices != PADDING
    values = np.where(inside, windows.unfolded(x.parts[0]), -np.inf)
    taps = (inside & ((values == values.max(-2, keepdims=True)) | np.isnan(values))).argmax(-2)
    return max_pool_backward(grad_output, x, windows.indices[taps, np.arange(taps.shape[-1])])


# `save_var` holds the reciprocal of the deviation. The backward ops run only in training.
_BATCH_NORM = {"exponential_average_factor": "momentum", "epsilon": "eps", "save_var": "save_invstd"}
_like("native_batch_norm", "cudnn_batch_norm miopen_batch_norm", renames=_BATCH_NORM)
_like(
    "native_batch_norm_backward",
    "cudnn_batch_norm_backward miopen_batch_norm_backward",
    results=(0, 1, 2),
    renames=_BATCH_NORM,
    ignores="running_mean running_var reserveSpace",
)
