"""Check NumPy's `axis` argument (None, an int or a tuple), and work out the shapes that it gives."""

from __future__ import annotations

import math
from typing import Any

from fpsim.errors import InputError, quoted, whole_number

Shape = tuple[int, ...]
Axis = int | tuple[int, ...] | None


def one_axis(axis: Any, shape: Shape) -> int:
    """An axis of this shape, counted from the front."""
    if type(axis) is int and -len(shape) <= axis < len(shape):
        return axis % len(shape)
    if not shape:
        raise InputError("a single number has no axis to work along")
    return whole_number(f"axis, for an array of shape {shape},", axis, -len(shape), len(shape) - 1) % len(shape)


def axes_of(axis: Any, shape: Shape) -> Shape:
    """The axes that `axis` names, in increasing order. None names them all."""
    if axis is None:
        return tuple(range(len(shape)))
    given = axis if isinstance(axis, tuple | list) else [axis]
    axes = sorted(one_axis(each, shape) for each in given)
    if len(set(axes)) < len(axes):
        raise InputError(f"axis {quoted(axis)} names an axis twice")
    return tuple(axes)


def count_along(axes: Shape, shape: Shape) -> int:
    """How many elements a reduction over these axes takes for each output."""
    return math.prod(shape[axis] for axis in axes)


def kept_shape(axes: Shape, shape: Shape) -> Shape:
    """The shape of a reduction with `keepdims`."""
    return tuple(1 if axis in axes else size for axis, size in enumerate(shape))


def reduced_shape(axis: Any, shape: Shape) -> Shape:
    """The shape of a reduction without `keepdims`."""
    axes = axes_of(axis, shape)
    return tuple(size for place, size in enumerate(shape) if place not in axes)


def merged(x: Any, axes: Shape) -> Any:
    """An array of any type with these axes made into one, which comes last."""
    if len(axes) == x.ndim and list(axes) == sorted(axes):
        return x.reshape(x.size)
    others = [axis for axis in range(x.ndim) if axis not in axes]
    shape = [x.shape[axis] for axis in others]
    return x.transpose((*others, *axes)).reshape((*shape, count_along(axes, x.shape)))
