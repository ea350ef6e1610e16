"""Average pooling and interpolation, and their gradients."""

from __future__ import annotations

import math
from functools import partial
from typing import Any

import numpy as np

from fpsim import limits
from fpsim.array.containers import Array
from fpsim.torch.lowering.cuts import planes
from fpsim.torch.lowering.infinities import any_not_finite
from fpsim.torch.lowering.scatters import IN_MEMORY, added_at, along, zeros
from fpsim.torch.lowering.table import Arguments, lowers
from fpsim.torch.lowering.windows import PADDING, Windows, per_axis

# The free parameter of the cubic convolution kernel, as PyTorch and OpenCV choose it.
_CUBIC = -0.75
# How far float32 may put a coordinate from its place, as a share of the axis.
_COORDINATE_ERROR = 2.0**-22


def _averaged(x: Any, windows: Windows, counts: Any, grad_output: Any) -> Any:
    """Each window's mean or, given the gradient of those, the gradient of x."""
    leading = x.shape[: x.ndim - len(windows.image)]
    if grad_output is None:
        return (windows.unfolded(x).sum(-2) / counts).reshape(*leading, *windows.positions)
    shares = grad_output.reshape(-1, 1, windows.indices.shape[1]) / counts
    size = math.prod(windows.image)
    # The padding's shares go to one more element, which is dropped.
    total = added_at(zeros(x, (len(shares), size + 1)), (slice(None), windows.indices), shares)
    return total[:, :size].reshape(x.shape)


def _avg_pool(
    axes: int,
    x: Any,
    kernel_size: Any,
    stride: Any,
    padding: Any,
    ceil_mode: bool,
    count_include_pad: bool,
    divisor_override: Any = None,
    grad_output: Any = None,
) -> Any:
    image = x.shape[-axes:]
    stride = stride or kernel_size
    windows = Windows.sliding(image, kernel_size, stride, padding, [1], ceil_mode)
    counts = (windows.indices != PADDING).sum(0)
    if count_include_pad:
        options = (per_axis(option, axes) for option in (kernel_size, stride, padding))
        counts = np.ones(1)
        for size, count, width, step, margin in zip(image, windows.positions, *options, strict=True):
            counts = np.outer(counts, np.minimum(width, size + 2 * margin - np.arange(count) * step)).ravel()
    return _averaged(x, windows, divisor_override or counts, grad_output)


def adaptive_windows(image: Any, counts: Any) -> Windows:
    """The windows that pool an image down to so many elements along each axis."""
    tables = []
    for size, count in zip(image, counts, strict=True):
        limits.check("elements in the result", count, limits.ELEMENTS)
        starts = np.arange(count) * size // count
        ends = -(-np.arange(1, count + 1) * size // count)
        indices = starts + np.arange((ends - starts).max())[:, None]
        tables.append(np.where(indices < ends, indices, PADDING))
    return Windows.of(image, tables)


def _adaptive_avg_pool(axes: int, x: Any, output_size: Any = None, grad_output: Any = None) -> Any:
    windows = adaptive_windows(x.shape[-axes:], per_axis(output_size or grad_output.shape[-axes:], axes))
    return _averaged(x, windows, (windows.indices != PADDING).sum(0), grad_output)


def _cubic_weight(distance: Any, near: bool) -> Any:
    if near:
        return (distance * (_CUBIC + 2) - (_CUBIC + 3)) * distance * distance + 1
    return (((distance - 5) * distance + 8) * distance - 4) * _CUBIC


def nearest_inputs(size: int, count: int, scale: Any, exact: bool) -> Array:
    """Which of `size` inputs is nearest to each of `count` outputs. That is decided in float32."""
    centres = (np.arange(count) + 0.5 * exact).astype(np.float32)
    ratio = np.float32(1 / scale if scale else size / count)
    return np.asarray(np.minimum((centres * ratio).astype(np.int64), size - 1))


def _taps(like: Any, mode: str, size: int, count: int, scale: Any, corners: bool) -> list[tuple[Array, Any]]:
    """Which of `size` inputs each of `count` outputs reads, and with what weight."""
    limits.check("elements in the result", like.size // min(size, count) * count, limits.ELEMENTS)
    if mode.startswith("nearest"):
        return [(nearest_inputs(size, count, scale, mode == "nearest-exact"), None)]
    outputs = np.arange(count)
    ratio = 1 / scale if scale else size / count
    shift = 0.0 if corners else 0.5
    ratio = (size - 1) / max(count - 1, 1) if corners else ratio
    lowest = 0 if mode == "linear" else -1
    left = np.floor(np.maximum((outputs + shift) * ratio - shift, lowest)).astype(np.int64)
    # The coordinate is rounded, and the weights inherit its error.
    offset = np.maximum(like.lift(outputs + shift) * ratio - shift, lowest) - left
    if mode == "linear":
        weights = {0: 1 - offset, 1: offset}
    else:
        weights = {k: _cubic_weight(offset - k if k < 1 else k - offset, k in (0, 1)) for k in (-1, 0, 1, 2)}
    return [(np.clip(left + k, 0, size - 1), weight) for k, weight in weights.items()]


def _weighted(values: Any, weight: Any, mode: str, size: int, judging: bool) -> Any:
    """An output that lies on an input gives its neighbours weights of zero, or rounding errors of either sign."""
    if weight is None:
        return values
    if np.isfinite(values).all():
        return values * weight
    weight = abs(weight) if mode == "linear" else weight
    absent = judging & (abs(weight) < size * _COORDINATE_ERROR) & ~np.isfinite(values)
    return np.where(absent, 0, values * weight)


def _whole_planes(arguments: Arguments, result: int) -> Any:
    """Kernels differ in which neighbours they multiply by a zero weight, so an infinity may spoil its whole plane."""
    x = arguments["grad_output"] if arguments["x"] is None else arguments["x"]
    return any_not_finite(x, range(2, x.ndim))


def _interpolate(
    mode: str,
    output_size: Any,
    x: Any = None,
    grad_output: Any = None,
    input_size: Any = None,
    align_corners: bool = False,
    scale_factors: Any = None,
    scales: Any = None,
    scales_d: Any = None,
    scales_h: Any = None,
    scales_w: Any = None,
    judging: bool = False,
) -> Any:
    """One axis at a time. Given `grad_output`, it is the gradient."""
    y = grad_output if x is None else x
    image = (input_size or y.shape)[2:]
    factors = scale_factors or ([scales] if len(image) == 1 else [scales_d, scales_h, scales_w][-len(image) :])
    counts = output_size or [int(size * factor) for size, factor in zip(image, factors, strict=True)]
    if list(counts) == list(image) and all(factor in (None, 1) for factor in factors):
        return y  # CUDA copies it.
    for axis, size, count, factor in zip(range(2, y.ndim), image, counts, factors, strict=True):
        taps = _taps(y, mode, size, count, factor, align_corners)
        y = np.moveaxis(y, axis, -1)
        if x is None:
            total = zeros(y, (*y.shape[:-1], size))
            for indices, weight in taps:
                total = added_at(total, along(-1, y.ndim, indices), _weighted(y, weight, mode, size, judging))
        else:
            first, *rest = (_weighted(y[..., indices], weight, mode, size, judging) for indices, weight in taps)
            total = sum(rest, first)
        y = np.moveaxis(total, -1, axis)
    return y


def _interpolates(names: str, mode: str, axes: int) -> None:
    traits = {"cuts": planes(axes), "nan_reach": _whole_planes, "atomics": not mode.startswith("nearest")}
    lowers(names, rounds_intermediates=True, **traits)(partial(_interpolate, mode))


for _axes, _linear in enumerate(("linear", "bilinear", "trilinear"), 1):
    _pools = partial(lowers, cuts=planes(_axes), atomics=_axes == 3)
    _pools(f"avg_pool{_axes}d")(partial(_avg_pool, _axes))
    _pools(f"avg_pool{_axes}d_backward", **IN_MEMORY)(partial(_avg_pool, _axes))
    _adaptive = f"adaptive_avg_pool{_axes}d _adaptive_avg_pool{_axes}d _adaptive_avg_pool{_axes}d_backward"
    _pools(_adaptive, rounds_intermediates=True, atomics=True)(partial(_adaptive_avg_pool, _axes))
    _interpolates(f"upsample_{_linear}{_axes}d upsample_{_linear}{_axes}d_backward", "linear", _axes)
    _interpolates(f"upsample_nearest{_axes}d_backward", "nearest", _axes)
    _interpolates(f"_upsample_nearest_exact{_axes}d_backward", "nearest-exact", _axes)
_interpolates("upsample_bicubic2d upsample_bicubic2d_backward", "cubic", 2)
