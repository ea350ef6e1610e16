"""Convolutions over one, two or three axes, their transposes and their gradients, as products with patches."""

from __future__ import annotations

from functools import partial
from typing import Any

import numpy as np

from fpsim.torch.lowering.table import by_mask, lowers, masked_results
from fpsim.torch.lowering.windows import Windows, per_axis

_CHOICE_OF_KERNEL = "benchmark deterministic cudnn_enabled allow_tf32"


def _filters(weight: Any, groups: int) -> Any:
    return weight.reshape(groups, len(weight) // groups, -1)


def _patches(x: Any, windows: Windows, groups: int) -> Any:
    return windows.unfolded(x).reshape(len(x), groups, -1, windows.places.shape[1])


def _by_group(y: Any, groups: int) -> Any:
    return y.reshape(len(y), groups, y.shape[1] // groups, -1)


def _gathered(x: Any, weight: Any, bias: Any, windows: Windows, groups: int) -> Any:
    """The convolution itself. Each output's terms run over the channels, and then over the kernel."""
    start = None if bias is None else bias.reshape(groups, -1, 1)
    outputs = _filters(weight, groups).matmul(_patches(x, windows, groups), start)
    return outputs.reshape(len(x), len(weight), *windows.positions)


def _spread(y: Any, weight: Any, windows: Windows, groups: int) -> Any:
    """Its transpose. Each element of the image is one sum, as in a real kernel, over every window that covers it."""
    filters = weight.reshape(groups, len(weight) // groups, weight.shape[1], -1).swapaxes(1, 2)
    return _gathered(y, filters.reshape(groups * weight.shape[1], -1), None, windows.reversed(), groups)


def _weight_gradient(x: Any, y: Any, windows: Windows, groups: int, half_data: bool) -> Any:
    """One sum for each weight, over the batch and the positions.

    The CPU adds one image's share at a time to the stored result, which matters only if that has 16 bits.
    """
    if half_data and len(x) > 1:
        shares = (_weight_gradient(x[n : n + 1], y[n : n + 1], windows, groups, False) for n in range(len(x)))
        return sum(shares, next(shares))
    left, right = (np.moveaxis(each, 0, 2) for each in (_by_group(y, groups), _patches(x, windows, groups)))
    return left.reshape(*left.shape[:2], -1) @ right.reshape(*right.shape[:2], -1).mT


def _transposed_windows(x: Any, kernel: Any, stride: Any, padding: Any, dilation: Any, extra: Any) -> Windows:
    """The windows on a transposed convolution's output, which has one for each position of x."""
    options = (per_axis(option, len(kernel)) for option in (stride, padding, dilation, extra))
    image, along = [], []
    for count, width, step, margin, gap, more in zip(x.shape[2:], kernel, *options, strict=True):
        image.append((count - 1) * step - 2 * margin + gap * (width - 1) + more + 1)
        along.append(np.arange(width)[:, None] * gap + np.arange(count) * step - margin)
    return Windows.of(image, along)


@lowers("convolution _convolution conv1d conv2d conv3d", ignores=_CHOICE_OF_KERNEL, rounds_intermediates=True)
def convolution(
    x: Any,
    weight: Any,
    bias: Any,
    stride: Any,
    padding: Any,
    dilation: Any,
    groups: int,
    transposed: bool = False,
    output_padding: Any = (0,),
) -> Any:
    if x.ndim < weight.ndim:
        return convolution(x[None], weight, bias, stride, padding, dilation, groups, transposed, output_padding)[0]
    kernel = weight.shape[2:]
    if isinstance(padding, str):
        spans = [gap * (width - 1) for width, gap in zip(kernel, per_axis(dilation, len(kernel)), strict=True)]
        x = np.pad(x, [(0, 0)] * 2 + [(span // 2, span - span // 2) for span in spans]) if padding == "same" else x
        padding = [0]
    if not transposed:
        return _gathered(x, weight, bias, Windows.sliding(x.shape[2:], kernel, stride, padding, dilation), groups)
    y = _spread(x, weight, _transposed_windows(x, kernel, stride, padding, dilation, output_padding), groups)
    return y if bias is None else y + bias.reshape(-1, *(1,) * len(kernel))


# The CPU adds each sample's share of a 16-bit weight gradient in that format.
@lowers(
    "convolution_backward",
    results=masked_results,
    ignores="bias_sizes",
    rounds_intermediates=True,
    accumulates_narrowly=True,
)
def convolution_backward(
    grad_output: Any,
    x: Any,
    weight: Any,
    stride: Any,
    padding: Any,
    dilation: Any,
    groups: int,
    output_mask: Any,
    transposed: bool = False,
    output_padding: Any = (0,),
    half_data: bool = False,
) -> Any:
    kernel = weight.shape[2:]
    if transposed:
        windows = _transposed_windows(x, kernel, stride, padding, dilation, output_padding)
    else:
        windows = Windows.sliding(x.shape[2:], kernel, stride, padding, dilation)

    def of_input() -> Any:
        if transposed:
            return _gathered(grad_output, weight, None, windows, groups)
        return _spread(grad_output, weight, windows, groups)

    image, positions = (grad_output, x) if transposed else (x, grad_output)
    return by_mask(
        output_mask,
        of_input,
        lambda: _weight_gradient(image, positions, windows, groups, half_data).reshape(weight.shape),
        lambda: grad_output.sum((0, *range(2, x.ndim))),
    )


lowers("conv_transpose1d conv_transpose2d conv_transpose3d", rounds_intermediates=True)(
    partial(convolution, transposed=True)
)


@lowers("col2im", rounds_intermediates=True)
def _col2im(x: Any, output_size: Any, kernel_size: Any, dilation: Any, padding: Any, stride: Any) -> Any:
    windows = Windows.sliding(output_size, kernel_size, stride, padding, dilation)
    return windows.folded(x.reshape(*x.shape[:-2], -1, *windows.places.shape))
