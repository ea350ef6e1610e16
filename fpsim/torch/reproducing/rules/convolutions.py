"""Convolutions. Most take the lowering table's product of filters and patches, and a depthwise one goes tap by tap."""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable
from dataclasses import replace
from functools import partial, wraps
from typing import Any

import numpy as np
import torch

from fpsim.torch.lowering.convolutions import convolution, convolution_backward
from fpsim.torch.lowering.table import RULES
from fpsim.torch.lowering.windows import per_axis
from fpsim.torch.reproducing.primitives.ways import piece_size
from fpsim.torch.reproducing.rules.table import FORMULAS, require

# Patches are made this many pieces at a time.
_PIECES = 32


class _Depthwise:
    """Each channel has a filter of its own. Its patches would be as many times the image as it has taps."""

    def __init__(self, x: Any, weight: Any, stride: Any, padding: Any, dilation: Any, **_: Any) -> None:
        kernel = weight.shape[2:]
        steps, margins, gaps = (per_axis(option, len(kernel)) for option in (stride, padding, dilation))
        require(min(margins) >= 0, "negative padding is not supported")
        self.padded = x.made(torch.constant_pad_nd(x.tensor, [m for m in reversed(margins) for _ in range(2)]))
        self.inside = (..., *(slice(m, m + size) for m, size in zip(margins, x.shape[2:], strict=True)))
        along = [
            [slice(i * gap, size - (width - 1 - i) * gap, step) for i in range(width)]
            for size, width, step, gap in zip(self.padded.shape[2:], kernel, steps, gaps, strict=True)
        ]
        # For each tap, the elements that it reads and its weight in each channel.
        self.windows = [(..., *window) for window in itertools.product(*along)]
        by_tap = weight.reshape(len(weight), -1, *(1,) * len(kernel))
        self.weights = [by_tap[:, tap] for tap in range(len(self.windows))]

    @staticmethod
    def fits(x: Any, weight: Any, groups: int, transposed: bool, **_: Any) -> bool:
        return not transposed and groups == x.shape[1] == len(weight)

    def output(self, bias: Any) -> Any:
        terms = (self.padded[window] * weight for window, weight in zip(self.windows, self.weights, strict=True))
        total = sum(terms, next(terms))
        return total if bias is None else total + bias.reshape(self.weights[0].shape)

    def input_gradient(self, grad: Any) -> Any:
        total = np.zeros_like(self.padded)
        for window, weight in zip(self.windows, self.weights, strict=True):
            total[window] = total[window] + grad * weight
        return total[self.inside]

    def weight_gradient(self, grad: Any) -> Any:
        axes = (0, *range(2, grad.ndim))
        return np.concatenate([(self.padded[window] * grad).sum(axes)[:, None] for window in self.windows], 1)


@wraps(convolution)
def _forward(**given: Any) -> Any:
    """A transposed convolution adds each tap's share in turn, which spares the products with the gaps of a stride."""
    if _Depthwise.fits(**given):
        return _Depthwise(**given).output(given["bias"])
    return convolution(**given | {"by_taps": True})


@wraps(convolution_backward)
def _backward(**given: Any) -> tuple[Callable[[], Any], ...]:
    given |= {"by_taps": True}
    of_input, of_weight, of_bias = convolution_backward(**given)
    if _Depthwise.fits(**given):
        taps, grad = _Depthwise(**given), given["grad_output"]
        return partial(taps.input_gradient, grad), partial(taps.weight_gradient, grad), of_bias
    of_input = partial(_in_parts, given, 0, ("x", "grad_output"))
    if given["groups"] == 1 and not given["transposed"]:
        of_weight = partial(_in_parts, given, 1, ("x", "weight"))
    return of_input, of_weight, of_bias


def _in_parts(given: dict[str, Any], number: int, names: tuple[str, str]) -> Any:
    """The input's gradient (0) a few images at a time, or the weight's (1) a few input channels at a time.

    That bounds the memory of the patches, and changes no bit. `number` is the axis of the result and of `names` too.
    """
    x = given["x"]
    patches = x.size * math.prod(given["weight"].shape[2:])
    step = max(x.shape[number] * _PIECES * piece_size(x.held.device) // patches, 1)
    parts = []
    for start in range(0, x.shape[number], step):
        some = {name: given[name][(slice(None),) * number + (slice(start, start + step),)] for name in names}
        parts.append(convolution_backward(**given | some)[number]())
    return parts[0] if len(parts) == 1 else np.concatenate(parts, number)


FORMULAS["convolution"] = FORMULAS["_convolution"] = replace(RULES["convolution"], function=_forward)
FORMULAS["convolution_backward"] = replace(RULES["convolution_backward"], function=_backward)
