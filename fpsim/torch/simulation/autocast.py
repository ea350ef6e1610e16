"""CUDA's autocast on CPU tensors. PyTorch's CPU autocast casts fewer operations, and its CUDA one none of these."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import contextmanager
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
KEY = "AutocastCPU"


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


@contextmanager
def _cudas_casts() -> Iterator[None]:
    with torch.library._scoped_library("aten", "IMPL") as library:
        for names, choose in ((IN_FLOAT32, _float32), (IN_HALF, _half), (IN_WIDEST, _widest)):
            for name in names.split():
                full = f"aten::{name}"
                if torch._C._dispatch_has_kernel(full) and not torch._C._dispatch_has_kernel_for_dispatch_key(
                    full, KEY
                ):
                    library.impl(name, partial(_cast_and_call, name, choose), KEY)
        yield


@contextmanager
def _cuda_meaning_cpu() -> Iterator[None]:
    """PyTorch has no switch for this: with no GPU, its constructor turns `autocast("cuda")` off."""
    original = torch.autocast.__init__

    @wraps(original)
    def construct(self: Any, device_type: str, dtype: torch.dtype | None = None, *args: Any, **kwargs: Any) -> None:
        if device_type == "cuda":
            dtype = dtype or torch.get_autocast_dtype("cuda")
            device_type = "cpu"
        original(self, device_type, dtype, *args, **kwargs)

    setattr(torch.autocast, "__init__", construct)  # noqa: B010
    try:
        yield
    finally:
        setattr(torch.autocast, "__init__", original)  # noqa: B010


@contextmanager
def cuda_autocast() -> Iterator[None]:
    """Within it, `torch.autocast` for "cuda" or "cpu" casts CPU tensors as it would cast CUDA's."""
    with _cudas_casts(), _cuda_meaning_cpu():
        yield
