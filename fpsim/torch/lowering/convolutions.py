"""Convolutions over one, two or three axes, their transposes and their gradients, as products with patches."""

from __future__ import annotations

from functools import partial
from typing import Any

import numpy as np

from fpsim.torch import tf32
from fpsim.torch.lowering.cuts import Cut
from fpsim.torch.lowering.infinities import any_not_finite, product_without
from fpsim.torch.lowering.table import Arguments, lowers, masked_results
from fpsim.torch.lowering.windows import PADDING, Windows, per_axis

_CHOICE_OF_KERNEL = "benchmark deterministic cudnn_enabled allow_tf32"


def _filters(weight: Any, groups: int) -> Any:
    return weight.reshape(groups, len(weight) // groups, -1)


def _patches(x: Any, windows: Windows, groups: int) -> Any:
    return windows.unfolded(x).reshape(len(x), groups, -1, windows.indices.shape[1])


def _by_group(y: Any, groups: int) -> Any:
    return y.reshape(len(y), groups, y.shape[1] // groups, -1)


def _in_image(windows: Windows, channels: int) -> Any:
    """Which elements of one group's patches are not padding."""
    inside = windows.indices != PADDING
    return True if inside.all() else np.tile(inside, (channels, 1))


def _gathered(x: Any, weight: Any, bias: Any, windows: Windows, groups: int, skips_padding: bool) -> Any:
    """The convolution itself. Each output's terms run over the channels, and then over the kernel."""
    start = None if bias is None else bias.reshape(groups, -1, 1)
    in_image = _in_image(windows, x.shape[1] // groups) if skips_padding else True
    outputs = product_without(_filters(weight, groups), _patches(x, windows, groups), in_b=in_image, start=start)
    return outputs.reshape(len(x), len(weight), *windows.positions)


def _spread(y: Any, weight: Any, windows: Windows, groups: int, by_taps: bool) -> Any:
    """The transposed convolution. Each element of the image is one sum, as on a GPU, over every window that covers it.

    The CPU stores each tap's share and then adds them, which matters only if the data have 16 bits.
    """
    if by_taps:
        shares = _filters(weight, groups).mT @ _by_group(y, groups)
        return windows.folded(shares.reshape(len(y), -1, *windows.indices.shape))
    filters = weight.reshape(groups, len(weight) // groups, weight.shape[1], -1).swapaxes(1, 2)
    return _gathered(y, filters.reshape(groups * weight.shape[1], -1), None, windows.reversed(), groups, True)


def _weight_gradient(x: Any, y: Any, windows: Windows, groups: int, half_data: bool, judging: bool) -> Any:
    """One sum for each weight, over the batch and the positions.

    The CPU adds one image's share at a time to the stored result, which matters only if that has 16 bits.
    """
    if half_data and len(x) > 1:
        shares = (_weight_gradient(x[n : n + 1], y[n : n + 1], windows, groups, False, judging) for n in range(len(x)))
        return sum(shares, next(shares))
    left, right = (np.moveaxis(each, 0, 2) for each in (_by_group(y, groups), _patches(x, windows, groups)))
    inside = _in_image(windows, x.shape[1] // groups) if judging else True
    in_image = inside if inside is True else np.tile(inside, len(x)).T
    return product_without(left.reshape(*left.shape[:2], -1), right.reshape(*right.shape[:2], -1).mT, in_b=in_image)


def _windows(x: Any, kernel: Any, stride: Any, padding: Any, dilation: Any, transposed: bool, extra: Any) -> Windows:
    """The windows on x. A transposed convolution's are on its output, which has one for each position of x."""
    if padding == "same":  # One window for each element. An odd amount of padding has its extra element at the end.
        axes = zip(x.shape[2:], kernel, per_axis(dilation, len(kernel)), strict=True)
        along = [np.arange(width)[:, None] * gap + np.arange(n) - gap * (width - 1) // 2 for n, width, gap in axes]
        return Windows.of(x.shape[2:], along)
    if not transposed:
        return Windows.sliding(x.shape[2:], kernel, stride, [0] if padding == "valid" else padding, dilation)
    options = (per_axis(option, len(kernel)) for option in (stride, padding, dilation, extra))
    image, along = [], []
    for count, width, step, margin, gap, more in zip(x.shape[2:], kernel, *options, strict=True):
        image.append((count - 1) * step - 2 * margin + gap * (width - 1) + more + 1)
        along.append(np.arange(width)[:, None] * gap + np.arange(count) * step - margin)
    return Windows.of(image, along)


def _whole_planes(arguments: Arguments, result: int) -> Any:
    """Winograd's method and the FFT mix all of a plane. So NaN may fill each plane that an infinity has a part in."""
    x, weight, grad = arguments["x"], arguments["weight"], arguments.get("grad_output")
    groups, transposed = arguments["groups"], arguments["transposed"]
    if grad is not None and result == 2:
        return False
    ones = (1,) * (weight.ndim - 2)

    def planes(tensor: Any) -> Any:
        """The axes are the batch, the groups and a group's channels."""
        return any_not_finite(tensor, range(-len(ones), 0)).reshape(-1, groups, tensor.shape[-1 - len(ones)] // groups)

    if grad is not None and result == 1:
        rows, columns = (planes(each).any(0) for each in ((x, grad) if transposed else (grad, x)))
        return (rows[:, :, None] | columns[:, None]).reshape(*weight.shape[:2], *ones)
    filters = any_not_finite(weight, range(2, weight.ndim)).reshape(groups, -1, weight.shape[1])
    channels = filters.any(2 if transposed == (grad is not None) else 1)
    reach = planes(x if grad is None else grad).any(2, keepdim=True) | channels
    return reach.reshape(*x.shape[: -1 - len(ones)], -1, *ones)


def _cuts(arguments: Arguments, result: int, ndim: int) -> list[Cut]:
    """The batch and, unless it is grouped or transposed, the channels. Result 1 is the weight's gradient."""
    if arguments["x"].ndim < arguments["weight"].ndim:
        return []
    plain = arguments["groups"] == 1 and not arguments["transposed"]
    input_channels = Cut(1, {"x": 1, "weight": 1})
    if result == 0:
        channels = input_channels if "grad_output" in arguments else Cut(1, {"weight": 0, "bias": 0})
        batch = Cut(0, {"x": 0, "grad_output": 0})
        return [batch, channels] if plain else [batch]
    output_channels = Cut(0, {"grad_output": 1, "weight": 0})
    return [] if not plain else [output_channels, input_channels] if result == 1 else [output_channels]


_convolves = partial(lowers, cuts=_cuts, rounds_intermediates=True, nan_reach=_whole_planes, tf32_flag=tf32.CONVOLUTION)


@_convolves("convolution _convolution conv1d conv2d conv3d", ignores=_CHOICE_OF_KERNEL)
def convolution(
    x: Any,
    weight: Any,
    stride: Any,
    padding: Any,
    dilation: Any,
    groups: int,
    bias: Any = None,
    transposed: bool = False,
    output_padding: Any = (0,),
    half_data: bool = False,
    judging: bool = False,
    by_taps: bool = False,
) -> Any:
    """Padding is multiplied, as on a GPU, except in `judging`. A transposed convolution's gaps never are."""
    if x.ndim < weight.ndim:
        options = (stride, padding, dilation, groups, bias, transposed, output_padding, half_data, judging, by_taps)
        return convolution(x[None], weight, *options)[0]
    windows = _windows(x, weight.shape[2:], stride, padding, dilation, transposed, output_padding)
    if not transposed:
        return _gathered(x, weight, bias, windows, groups, judging)
    y = _spread(x, weight, windows, groups, by_taps or (half_data and judging))
    return y if bias is None else y + bias.reshape(-1, *(1,) * (x.ndim - 2))


# The CPU adds each sample's share of a 16-bit weight gradient in that format.
@_convolves("convolution_backward", results=masked_results, ignores="bias_sizes", accumulates_narrowly=True)
def convolution_backward(
    grad_output: Any,
    x: Any,
    weight: Any,
    stride: Any,
    padding: Any,
    dilation: Any,
    groups: int,
    transposed: bool = False,
    output_padding: Any = (0,),
    half_data: bool = False,
    judging: bool = False,
    by_taps: bool = False,
) -> Any:
    windows = _windows(x, weight.shape[2:], stride, padding, dilation, transposed, output_padding)

    def of_input() -> Any:
        if transposed:
            return _gathered(grad_output, weight, None, windows, groups, judging)
        return _spread(grad_output, weight, windows, groups, by_taps or (half_data and judging))

    image, positions = (grad_output, x) if transposed else (x, grad_output)
    return (
        of_input,
        lambda: _weight_gradient(image, positions, windows, groups, half_data, judging).reshape(weight.shape),
        lambda: grad_output.sum((0, *range(2, x.ndim))),
    )


_convolves("conv_transpose1d conv_transpose2d conv_transpose3d")(partial(convolution, transposed=True))


@lowers("col2im", rounds_intermediates=True)
def _col2im(x: Any, output_size: Any, kernel_size: Any, dilation: Any, padding: Any, stride: Any) -> Any:
    windows = Windows.sliding(output_size, kernel_size, stride, padding, dilation)
    return windows.folded(x.reshape(*x.shape[:-2], -1, *windows.indices.shape))
