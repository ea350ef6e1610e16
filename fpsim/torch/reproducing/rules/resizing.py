"""Resizing that the lowering table has no rule for: by the nearest element, and with antialiasing."""

from __future__ import annotations

from functools import partial
from typing import Any

import numpy as np
import torch

from fpsim.array.containers import Array
from fpsim.torch.lowering.cuts import planes
from fpsim.torch.lowering.resampling import nearest_inputs
from fpsim.torch.reproducing.primitives.floats import Tensor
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
    call.on_meta()
    factors = [scales] if x.ndim == 3 else [scales_d, scales_h, scales_w][2 - x.ndim :]
    for axis, (count, factor) in enumerate(zip(output_size, factors, strict=True), 2):
        x = x.index_select(axis, torch.from_numpy(nearest_inputs(x.shape[axis], count, factor, exact)).to(x.device))
    return x


for _axes in (1, 2, 3):
    tensor_rule(f"upsample_nearest{_axes}d")(partial(_nearest, False))
    tensor_rule(f"_upsample_nearest_exact{_axes}d")(partial(_nearest, True))


def _filter(cubic: bool, size: int, count: int, scale: float | None, corners: bool) -> tuple[Array, Array]:
    """The inputs that each output reads and their weights, both as (taps, count). The kernel widens to shrink."""
    ratio = (
        (size - 1) / (count - 1) if corners and count > 1 else 0.0 if corners else 1 / scale if scale else size / count
    )
    stretch = max(ratio, 1.0)
    reach = (1 + cubic) * stretch
    centres = (np.arange(count) + 0.5) * ratio
    inputs = np.floor(centres - reach + 0.5).astype(np.int64) + np.arange(int(2 * reach) + 2)[:, None]
    d = abs(inputs + 0.5 - centres) / stretch
    weights = np.maximum(1 - d, 0)
    if cubic:
        near, far = ((_CUBIC + 2) * d - (_CUBIC + 3)) * d * d + 1, (((d - 5) * d + 8) * d - 4) * _CUBIC
        weights = np.where(d < 1, near, np.where(d < 2, far, 0))
    weights = weights * ((inputs >= 0) & (inputs < size))
    # A tap of weight zero reads the element past the end, which is a zero and not a neighbour's infinity.
    return np.where(weights == 0, size, inputs), weights / weights.cumsum(0)[-1]


def _antialiased(
    cubic: bool,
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
        inputs, weights = _filter(cubic, size, count, scale, align_corners)
        y = np.moveaxis(y, axis, -1)
        if x is None:
            total = np.zeros_like(y, shape=(*y.shape[:-1], size + 1))
            np.add.at(total, (..., inputs), y[..., None, :] * weights)
            y = total[..., :size]
        else:
            y = (np.concatenate([y, np.zeros_like(y[..., :1])], -1)[..., inputs] * weights).sum(-2)
        y = np.moveaxis(y, -1, axis)
    return y


for _name, _is_cubic in (("bilinear", False), ("bicubic", True)):
    formula(f"_upsample_{_name}2d_aa _upsample_{_name}2d_aa_backward", cuts=planes(2))(partial(_antialiased, _is_cubic))
