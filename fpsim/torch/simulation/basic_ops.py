"""The calls that need no simulation: one sum, product or quotient of two floats has the same bits everywhere.

A number or a 0-d tensor is left out, since CUDA may cast it or take its reciprocal.
"""

from __future__ import annotations

from typing import Any

import torch

from fpsim.torch.lowering import Lowering
from fpsim.torch.schemas import aten_op

# It rounds, as any program does, but PyTorch's own kernel computes it.
BASIC = Lowering("program")
_OPS = frozenset(aten_op(f"{name}{suffix}.Tensor") for name in ("add", "sub", "mul", "div") for suffix in ("", "_"))


def _is_array(x: Any) -> bool:
    return isinstance(x, torch.Tensor) and x.layout is torch.strided and not x.is_nested and bool(x.ndim and x.numel())


def is_basic(op: Any, args: Any, kwargs: Any) -> bool:
    if op not in _OPS or kwargs or len(args) != 2 or not all(map(_is_array, args)):
        return False
    return args[0].dtype is args[1].dtype and args[0].dtype in (torch.float32, torch.float64)
