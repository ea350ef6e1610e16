"""CUDA's autocast on CPU tensors. PyTorch's CPU autocast casts fewer operations, and its CUDA one none of these."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial, wraps
from typing import Any

import torch
from torch.utils._pytree import tree_leaves, tree_map

# The operations that only CUDA's autocast casts (ATen's autocast_mode.h), by the type that they run in.
IN_FLOAT32 = """
    acos asin cosh erfinv exp expm1 log log10 log2 log1p reciprocal rsqrt sinh tan pow.Tensor_Scalar pow.Tensor_Tensor
    pow.Scalar softplus layer_norm native_layer_norm rms_norm group_norm frobenius_norm.dim nuclear_norm
    nuclear_norm.dim cosine_similarity dist pdist renorm logsumexp softmax.int log_softmax.int cumprod cumsum sum
    sum.dim_IntList linalg_vector_norm linalg_matrix_norm linalg_matrix_norm.str_ord norm.Scalar norm.ScalarOpt_dim
    upsample_nearest1d upsample_nearest2d upsample_nearest3d upsample_linear1d upsample_bilinear2d upsample_bicubic2d
    upsample_trilinear3d _upsample_nearest_exact1d _upsample_nearest_exact2d _upsample_nearest_exact3d
    _upsample_bilinear2d_aa _upsample_bicubic2d_aa
"""
IN_HALF = """
    _convolution convolution addmv addr mv einsum chain_matmul linalg_multi_dot lstm_cell gru_cell rnn_relu_cell
    rnn_tanh_cell
"""
IN_WIDEST = "addcdiv addcmul atan2 bilinear cross dot vdot index_put scatter_add tensordot"


def _is_castable(item: Any) -> bool:
    return isinstance(item, torch.Tensor) and item.is_floating_point() and item.dtype != torch.float64


def _float32(arguments: Any) -> torch.dtype:
    return torch.float32


def _half(arguments: Any) -> torch.dtype:
    return torch.get_autocast_dtype("cpu")


def _widest(arguments: Any) -> torch.dtype:
    types = {item.dtype for item in tree_leaves(arguments) if _is_castable(item)}
    return torch.float32 if torch.float32 in types else _half(arguments)


def _cast_and_call(name: str, choose: Callable[[Any], torch.dtype], *args: Any, **kwargs: Any) -> Any:
    packet, _, overload = name.partition(".")
    op = getattr(getattr(torch.ops.aten, packet), overload or "default")
    dtype = choose((args, kwargs))
    with torch._C._ExcludeDispatchKeyGuard(torch._C.DispatchKeySet(torch._C.DispatchKey.AutocastCPU)):
        args, kwargs = tree_map(lambda item: item.to(dtype) if _is_castable(item) else item, (args, kwargs))
        return op(*args, **kwargs)


def cuda_casts() -> dict[str, Callable[..., Any]]:
    """By op, a kernel for the CPU's autocast that casts as CUDA's does."""
    lists = ((IN_FLOAT32, _float32), (IN_HALF, _half), (IN_WIDEST, _widest))
    return {name: partial(_cast_and_call, name, choose) for names, choose in lists for name in names.split()}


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
