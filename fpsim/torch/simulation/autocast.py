"""CUDA's autocast on CPU tensors. PyTorch's CPU autocast casts fewer operations, and its CUDA one none of these."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial, wraps
from typing import Any

import torch
from torch.utils._pytree import tree_leaves, tree_map

from fpsim.torch.schemas import names

# The operations that only CUDA's autocast casts (ATen's autocast_mode.h), by the type that they run in.
IN_FLOAT32 = names("""
    acos asin cosh erfinv exp expm1 log log10 log2 log1p reciprocal rsqrt sinh tan pow.Tensor_Scalar pow.Tensor_Tensor
    pow.Scalar softplus layer_norm native_layer_norm rms_norm group_norm frobenius_norm.dim nuclear_norm
    nuclear_norm.dim cosine_similarity dist pdist renorm logsumexp softmax.int log_softmax.int cumprod cumsum sum
    sum.dim_IntList linalg_vector_norm linalg_matrix_norm linalg_matrix_norm.str_ord norm.Scalar norm.ScalarOpt_dim
    upsample_nearest1d upsample_nearest2d upsample_nearest3d upsample_linear1d upsample_bilinear2d upsample_bicubic2d
    upsample_trilinear3d _upsample_nearest_exact1d _upsample_nearest_exact2d _upsample_nearest_exact3d
    _upsample_bilinear2d_aa _upsample_bicubic2d_aa
""")
IN_HALF = names("""
    _convolution convolution addmv addr mv einsum chain_matmul linalg_multi_dot lstm_cell gru_cell rnn_relu_cell
    rnn_tanh_cell
""")
IN_WIDEST = names("addcdiv addcmul atan2 bilinear cross dot vdot index_put scatter_add tensordot")


def _is_castable(item: Any) -> bool:
    return isinstance(item, torch.Tensor) and item.is_floating_point() and item.dtype != torch.float64


def _cast_and_call(name: str, *args: Any, **kwargs: Any) -> Any:
    packet, _, overload = name.partition(".")
    op = getattr(getattr(torch.ops.aten, packet), overload or "default")
    types = (item.dtype for item in tree_leaves((args, kwargs)) if _is_castable(item)) if name in IN_WIDEST else ()
    dtype = torch.float32 if name in IN_FLOAT32 or torch.float32 in types else torch.get_autocast_dtype("cpu")
    with torch._C._ExcludeDispatchKeyGuard(torch._C.DispatchKeySet(torch._C.DispatchKey.AutocastCPU)):
        args, kwargs = tree_map(lambda item: item.to(dtype) if _is_castable(item) else item, (args, kwargs))
        return op(*args, **kwargs)


# By op, a kernel for the CPU's autocast that casts as CUDA's does.
CUDA_CASTS = {name: partial(_cast_and_call, name) for name in IN_FLOAT32 | IN_HALF | IN_WIDEST}


def cuda_meaning_cpu() -> Callable[..., None]:
    """A constructor for `torch.autocast` that reads "cuda" as "cpu". With no GPU, PyTorch's own would turn it off."""
    original = torch.autocast.__init__

    @wraps(original)
    def construct(self: Any, device_type: str, dtype: torch.dtype | None = None, *args: Any, **kwargs: Any) -> None:
        if device_type == "cuda":
            dtype = dtype or torch.get_autocast_dtype("cuda")
            device_type = "cpu"
        original(self, device_type, dtype, *args, **kwargs)

    return construct
