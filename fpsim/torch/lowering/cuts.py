"""Along which axes a large call splits into independent calls of the same op, which an audit judges one at a time.

Row i of `a @ b` needs only row i of `a`. So `Cut(0, {"mat1": 0})` says that slicing the result and `mat1` along axis 0,
and leaving the other arguments whole, gives a valid call. A rule's `cuts` lists all such axes for one result. This
file has the patterns that several families of ops share.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import torch


class Cut(NamedTuple):
    """An axis of the result, and the matching axis of each argument. One that is absent or broadcast stays whole."""

    axis: int
    arguments: dict[str, int]


# From the arguments by name, the number of a result, and that result's number of axes.
Cuts = Callable[[Mapping[str, Any], int, int], list[Cut]]


def tensors_of(arguments: Mapping[str, Any]) -> dict[str, torch.Tensor]:
    return {name: value for name, value in arguments.items() if isinstance(value, torch.Tensor)}


def trailing(arguments: Mapping[str, Any], axis: int, but: str = "") -> Cut:
    """A negative axis, which the arguments share with the result as in broadcasting."""
    return Cut(axis, {name: axis for name, x in tensors_of(arguments).items() if x.ndim >= -axis and name != but})


def leading(arguments: Mapping[str, Any], axis: int, least_ndim: int) -> Cut:
    """An axis, counted from the start, that the result shares with every argument of so many axes."""
    return Cut(axis, {name: axis for name, x in tensors_of(arguments).items() if x.ndim >= least_ndim})


def every_axis(arguments: Mapping[str, Any], result: int, ndim: int) -> list[Cut]:
    return [trailing(arguments, axis) for axis in range(-ndim, 0)]


def except_dim(arguments: Mapping[str, Any], result: int, ndim: int) -> list[Cut]:
    """For an op that works along `dim` and keeps the shape, such as softmax."""
    return [cut for cut in every_axis(arguments, result, ndim) if (cut.axis - arguments["dim"]) % ndim]


def planes(axes: int) -> Cuts:
    """Pooling, resampling and padding work on the last `axes` axes, and treat each sample and channel alone."""
    return lambda arguments, result, ndim: [leading(arguments, axis, ndim) for axis in range(ndim - axes)]
