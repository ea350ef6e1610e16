"""Casts that every device does alike, and the numbers that a program supplies."""

from __future__ import annotations

import math
from typing import Any

import numpy as np
import torch

from fpsim.errors import UnsupportedError
from fpsim.torch.reproducing.primitives.floats import FIELDS, Tensor, flush, nearest

_LEAST_NORMAL = FIELDS[torch.float32].least_normal


def flushed(x: Tensor) -> Tensor:
    """`flush` for a tensor of any type. A subnormal float16 is a normal float32, and stays."""
    if x.dtype in FIELDS:
        return flush(x)
    if x.dtype in (torch.bfloat16, torch.float16):
        return torch.hardshrink(x, _LEAST_NORMAL if x.dtype == torch.bfloat16 else 0.0)
    return x


def working_type(dtype: torch.dtype) -> torch.dtype:
    """The type that data of this type is computed in."""
    if dtype.is_complex:
        raise UnsupportedError("there is no rule for complex numbers")
    return dtype if dtype in FIELDS else torch.float32


def wide(x: Tensor) -> Tensor:
    """16-bit data as float32, by an ordinary op, for code that runs under the mode. Any other stays as it is."""
    return x.float() if x.is_floating_point() and x.dtype not in FIELDS else x


def widened(x: Tensor, dtype: torch.dtype | None = None) -> Tensor:
    """Any real tensor as a flushed float32 or float64, by default in its own working type."""
    dtype = dtype or working_type(x.dtype)
    if x.dtype == dtype:
        return flush(x)
    if x.is_floating_point():
        return flush(flushed(x).to(dtype) if x.element_size() > 1 else x.to(dtype))
    return x.to(dtype) if x.element_size() <= 2 else nearest(x.long(), dtype)


def cast(x: Tensor, dtype: torch.dtype) -> Tensor:
    """x in another type. A narrow float is reached through float32, as PyTorch does on most devices.

    Where C leaves a cast to an integer open, NaN gives 0 and the rest saturate at int64's ends, and then wrap around.
    """
    if dtype.is_complex or x.is_complex() or not (dtype.is_floating_point or x.is_floating_point()):
        return x.to(dtype)
    if dtype.is_floating_point:
        return widened(x, working_type(dtype)).to(dtype)
    x = widened(x)
    if dtype == torch.bool:
        return x != 0
    largest = 2.0**63 * (1 - torch.finfo(x.dtype).eps / 2)
    return x.nan_to_num(0.0).clamp(-(2.0**63), largest).long().to(dtype)


def from_host(values: Any, dtype: torch.dtype, device: torch.device) -> Tensor:
    """Numbers that NumPy has worked out, such as a table of weights, as a flushed float32 or float64."""
    return flush(torch.from_numpy(np.array(values, np.float64 if dtype == torch.float64 else np.float32)).to(device))


def spared(value: float, dtype: torch.dtype) -> float:
    """A program's number, or the least that survives the flush if the type holds it but the flush would take it.

    Programs add `finfo.tiny` or 1e-40, or clamp to it, to stay clear of log(0) and 0 / 0.
    """
    if abs(value) > _LEAST_NORMAL or dtype == torch.float16 or not value:
        return value
    info = torch.finfo(dtype)
    is_taken = info.eps / 2 < abs(value) / info.tiny <= 1
    return math.copysign(info.tiny * (1 + info.eps), value) if is_taken else value


def spared_if_0d(x: Tensor) -> Tensor:
    """The same for `finfo.tiny` in a 0-d tensor."""
    if x.ndim or x.dtype not in (*FIELDS, torch.bfloat16):
        return x
    tiny = torch.finfo(x.dtype).tiny
    return x.masked_fill(x == tiny, spared(tiny, x.dtype))
