"""Which products a GPU would run in less precision than their tensors have, as PyTorch's flags decide."""

from __future__ import annotations

import os
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Literal

import torch

from fpsim.torch.lowering import Part
from fpsim.torch.simulation.recurrent import inside_network

# The three kinds of kernel that have a flag, under the names of PyTorch's `fp32_precision` settings.
Flag = Literal["matmul", "conv", "rnn"]
_ALLOWED_BY = {
    "matmul": "PyTorch's flag for matrix products",
    "conv": "cuDNN's flag for convolutions",
    "rnn": "cuDNN's flag for RNNs",
}
# PyTorch keeps cuBLAS from using tf32 in products with a vector. Its fused attention keeps float32's accuracy.
_WITH_A_VECTOR = ("mv", "addmv", "dot", "vdot", "addr")
_FUSED_ATTENTION = "_scaled_dot_product"
_CHANNELS_LAST = {4: torch.channels_last, 5: torch.channels_last_3d}


def allows_tf32(flag: Flag) -> bool:
    """PyTorch's setting at this moment, however it was spelled.

    From 2.9 every spelling ends up in `fp32_precision`, and reading `allow_tf32` fails once a script has set that.
    """
    if os.environ.get("NVIDIA_TF32_OVERRIDE") == "0":
        return False
    backend = torch.backends.cuda.matmul if flag == "matmul" else torch.backends.cudnn
    setting = getattr(getattr(backend, flag, backend), "fp32_precision", None)
    return bool(backend.allow_tf32 if setting is None else setting == "tf32")


def _has_depthwise_kernel(given: Mapping[str, Any]) -> bool:
    """Whether PyTorch convolves with its own kernel, which uses no tensor core, and not with cuDNN or cuBLAS."""
    x, weight = given["x"], given["weight"]
    if given.get("transposed") or not x.shape[1] == given["groups"] > 1:
        return False
    layout = _CHANNELS_LAST.get(x.ndim)
    channels_last = layout and any(t.is_contiguous(memory_format=layout) and not t.is_contiguous() for t in (x, weight))
    return not (channels_last and torch.backends.cudnn.enabled)


def _flag_of(part: Part) -> Flag | None:
    """The flag that the op's products obey on CUDA. Without cuDNN, convolutions and RNNs call cuBLAS."""
    if part.name.startswith(_FUSED_ATTENTION):
        return None
    if "convolution" in part.name:
        return None if _has_depthwise_kernel(part.arguments) else "conv" if torch.backends.cudnn.enabled else "matmul"
    return "rnn" if torch.backends.cudnn.enabled and ("rnn" in part.name or inside_network()) else "matmul"


@dataclass(frozen=True)
class Precision:
    """`tf32` is the caller's choice for every product, or None to follow the flags on a device that `has_tf32`."""

    tf32: bool | None
    has_tf32: bool

    def allows(self, flag: Flag) -> bool:
        return self.has_tf32 and allows_tf32(flag) if self.tf32 is None else self.tf32

    def tf32_cause(self, part: Part) -> str | None:
        """What puts this op's float32 products on tf32 tensor cores, if anything does."""
        if self.tf32 is not None:
            return "tf32=True" if self.tf32 else None
        flag = None if part.name in _WITH_A_VECTOR else _flag_of(part)
        return _ALLOWED_BY[flag] if flag and self.allows(flag) else None


def accumulates_in_half(part: Part) -> bool:
    """Whether cuBLAS has been told to add this op's float16 products in float16."""
    if not getattr(torch.backends.cuda.matmul, "allow_fp16_accumulation", False):
        return False
    return part.name not in ("dot", "vdot", "addr") and _flag_of(part) == "matmul"
