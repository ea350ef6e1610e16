"""Resizing that the lowering table has no rule for: by the nearest element, with antialiasing, and of bytes."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
import torch

from fpsim.array.containers import Array
from fpsim.torch.lowering.cuts import planes
from fpsim.torch.lowering.resampling import nearest_inputs
from fpsim.torch.lowering.scatters import added_at
from fpsim.torch.lowering.windows import with_zero
from fpsim.torch.reproducing import elementary
from fpsim.torch.reproducing.calls import Call
from fpsim.torch.reproducing.primitives.floats import Tensor
from fpsim.torch.reproducing.rules.conversions import on_host
from fpsim.torch.reproducing.rules.table import formula, tensor_rule

# The free parameter of the cubic kernel, as PyTorch and Pillow choose it for antialiasing.
_CUBIC = -0.5


def _nearest(
    exact: bool,
    x: Tensor,
    output_size: Any,
    scales: Any = None,
    scales_d: Any = None,
    scales_h: Any = None,
    scales_w: Any = None,
    call: Any = None,
) -> Tensor:
    if not x.numel():
        return call.natively()
    call.on_meta()
    factors = [scales] if x.ndim == 3 else [scales_d, scales_h, scales_w][2 - x.ndim :]
    for axis, (count, factor) in enumerate(zip(output_size, factors, strict=True), 2):
        x = x.index_select(axis, torch.from_numpy(nearest_inputs(x.shape[axis], count, factor, exact)).to(x.device))
    return x


for _axes in (1, 2, 3):
    tensor_rule(f"upsample_nearest{_axes}d")(partial(_nearest, False))
    tensor_rule(f"_upsample_nearest_exact{_axes}d")(partial(_nearest, True))


def with_bytes(resize: Callable[[Call], Tensor], call: Call) -> Tensor:
    """An image of bytes is resized in float32, and rounded once."""
    x, *options = call.args
    if x.dtype != torch.uint8 or call.op.outs:
        return resize(call)
    return resize(Call(call.op, (x.float(), *options), call.kwargs, call.device)).round().clamp(0, 255).to(x.dtype)


def _cubic(d: Array) -> Array:
    return np.where(d < 1, ((_CUBIC + 2) * d - (_CUBIC + 3)) * d * d + 1, (((d - 5) * d + 8) * d - 4) * _CUBIC)


def _sinc(d: Array) -> Array:
    angles = np.maximum(d, 1e-100) * np.pi
    return np.asarray(on_host(elementary.sin, angles) / angles)


# How far each kernel reaches, and its weight at a distance within that.
_KERNELS: dict[str, tuple[int, Callable[[Array], Array]]] = {
    "bilinear": (1, lambda d: 1 - d),
    "bicubic": (2, _cubic),
    "lanczos": (3, lambda d: _sinc(d) * _sinc(d / 3)),
}


def _filter(kernel: str, size: int, count: int, scale: float | None, corners: bool) -> tuple[Array, Array]:
    """The inputs that each output reads and their weights, both as (taps, count). The kernel widens to shrink."""
    ratio = (
        (size - 1) / (count - 1) if corners and count > 1 else 0.0 if corners else 1 / scale if scale else size / count
    )
    (radius, weight_at), stretch = _KERNELS[kernel], max(ratio, 1.0)
    reach = radius * stretch
    centres = (np.arange(count) + 0.5) * ratio
    inputs = np.floor(centres - reach + 0.5).astype(np.int64) + np.arange(int(2 * reach) + 2)[:, None]
    d = abs(inputs + 0.5 - centres) / stretch
    weights = weight_at(d) * ((d < radius) & (inputs >= 0) & (inputs < size))
    # A tap of weight zero reads the element past the end, which is a zero and not a neighbour's infinity.
    return np.where(weights == 0, size, inputs), weights / weights.cumsum(0)[-1]


def _antialiased(
    kernel: str,
    output_size: Any,
    align_corners: bool,
    scales_h: Any,
    scales_w: Any,
    x: Any = None,
    grad_output: Any = None,
    input_size: Any = None,
) -> Any:
    """One axis at a time. Given `grad_output`, it is the gradient."""
    y = grad_output if x is None else x
    for axis, size, count, scale in zip(
        (2, 3), (input_size or y.shape)[2:], output_size, (scales_h, scales_w), strict=True
    ):
        inputs, weights = _filter(kernel, size, count, scale, align_corners)
        y = np.moveaxis(y, axis, -1)
        if x is None:
            zeros = np.zeros_like(y, shape=(*y.shape[:-1], size + 1))
            y = added_at(zeros, (..., inputs), y[..., None, :] * weights)[..., :size]
        else:
            y = (with_zero(y)[..., inputs] * weights).sum(-2)
        y = np.moveaxis(y, -1, axis)
    return y


for _name in _KERNELS:
    formula(f"_upsample_{_name}2d_aa _upsample_{_name}2d_aa_backward", cuts=planes(2))(partial(_antialiased, _name))
