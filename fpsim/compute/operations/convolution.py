"""A 2-D convolution as PyTorch defines it, computed as a matrix product with the image's patches."""

from __future__ import annotations

import math
from typing import Any

import numpy as np

from fpsim import limits
from fpsim.compute.operations.base import SWEEP_SIDE, Shape
from fpsim.compute.operations.dot_product import check_size
from fpsim.compute.operations.program import Program, check_fits, row_blocks
from fpsim.errors import InputError, quoted, whole_number

Pair = tuple[int, int]


def _pair(name: str, value: Any, low: int) -> Pair:
    """An option for the height and the width."""
    given = list(value) if isinstance(value, tuple | list) else [value]
    if len(given) not in (1, 2):
        raise InputError(f"{name} must be a whole number or a pair of them, not {quoted(value)}")
    return whole_number(name, given[0], low, limits.ELEMENTS), whole_number(name, given[-1], low, limits.ELEMENTS)


def _spans(kernel: Shape, dilation: Pair) -> list[int]:
    """The height and width that the kernel covers."""
    return [step * (size - 1) + 1 for size, step in zip(kernel, dilation, strict=True)]


def _margins(padding: Any, spans: list[int]) -> list[Pair]:
    """The zeros before and after the rows, and the columns. "same" puts an odd one at the end."""
    if padding == "same":
        return [((span - 1) // 2, span // 2) for span in spans]
    return [(size, size) for size in padding]


class Conv2d(Program):
    name = "conv2d"
    vector_inputs = (2,)

    @staticmethod
    def program(
        x: Any, weight: Any, bias: Any = None, *, stride: Any = 1, padding: Any = 0, dilation: Any = 1, groups: int = 1
    ) -> Any:
        """Each output's terms run over the channels, then the kernel's rows, then its columns."""
        spans = _spans(weight.shape[2:], dilation)
        padded = np.pad(x, [(0, 0)] * (x.ndim - 2) + _margins(padding, spans))
        windows = np.lib.stride_tricks.sliding_window_view(padded, spans, axis=(-2, -1))
        windows = windows[..., :: stride[0], :: stride[1], :: dilation[0], :: dilation[1]]
        batch = x.shape[:-3]
        height, width = windows.shape[-4:-2]
        filters = weight.reshape(groups, len(weight) // groups, -1)
        start = None if bias is None else bias.reshape(groups, -1, 1)

        def block(rows: slice) -> Any:
            count = rows.stop - rows.start
            patches = np.moveaxis(windows[..., rows, :, :, :], (-2, -1), (-4, -3))
            columns = patches.reshape(*batch, groups, filters.shape[-1], count * width)
            return filters.matmul(columns, start).reshape(*batch, len(weight), count, width)

        return x.in_blocks(block, row_blocks(height, windows.size // height, weight.size), axis=-2)

    @classmethod
    def input_shapes(cls, n: int) -> list[Shape]:
        """n input channels under a 3 x 3 kernel, so each output adds 9n products."""
        return [(1, n, 4, 4), (SWEEP_SIDE, n, 3, 3)]

    @classmethod
    def check(
        cls, x: Shape, weight: Shape, bias: Shape | None, *, stride: Any, padding: Any, dilation: Any, groups: Any
    ) -> dict[str, Any]:
        groups = whole_number("groups", groups, 1, limits.ELEMENTS)
        if len(x) not in (3, 4) or len(weight) != 4 or 0 in weight or x[-3] != weight[1] * groups:
            wanted = "x of shape (N, C, H, W) or (C, H, W) and a weight of shape (out, C / groups, kH, kW)"
            raise InputError(f"conv2d takes {wanted}, not {x} and {weight} with groups={groups}")
        if weight[0] % groups:
            raise InputError(f"{groups} groups do not divide the weight's {weight[0]} output channels")
        check_fits(f"for a weight of shape {weight}, the bias", bias, weight[:1])
        stride = _pair("stride", stride, 1)
        dilation = _pair("dilation", dilation, 1)
        if not isinstance(padding, str) or padding != "same":
            padding = _pair("padding", 0 if isinstance(padding, str) and padding == "valid" else padding, 0)
        elif stride != (1, 1):
            raise InputError("padding 'same' needs a stride of 1")
        return {"stride": stride, "padding": padding, "dilation": dilation, "groups": groups}

    @classmethod
    def result_shape(
        cls, x: Shape, weight: Shape, bias: Shape | None, *, stride: Pair, padding: Any, dilation: Pair, groups: int
    ) -> Shape:
        spans = _spans(weight[2:], dilation)
        height, width = (size + sum(ends) for size, ends in zip(x[-2:], _margins(padding, spans), strict=True))
        if height < spans[0] or width < spans[1]:
            raise InputError(
                f"the kernel covers {spans[0]} x {spans[1]}, more than the padded {height} x {width} image"
            )
        limits.check("elements in the padded image", math.prod(x[:-2]) * height * width, limits.ELEMENTS)
        shape = (*x[:-3], weight[0], (height - spans[0]) // stride[0] + 1, (width - spans[1]) // stride[1] + 1)
        check_size(math.prod(shape), math.prod(weight[1:]))
        return shape
