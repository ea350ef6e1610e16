"""The rules for convolution and pooling. Both work on the windows that slide over an array."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from fpsim import limits
from fpsim.array.containers import Array
from fpsim.jax.steps import Step


def _window_places(
    shape: Sequence[int], sizes: Sequence[int], strides: Any, padding: Any, spread: Any = None, dilation: Any = None
) -> Array:
    """For each window, the flat places of its elements along one last axis. Padding is one past the last place.

    `spread` puts gaps between the array's elements, and `dilation` between a window's.
    """
    rank, ones = len(shape), (1,) * len(shape)
    places, inside = np.zeros(ones * 2, np.intp), np.ones(ones * 2, bool)
    axes = zip(shape, sizes, strides, padding, spread or ones, dilation or ones, strict=True)
    for axis, (length, size, stride, (before, after), gap, step) in enumerate(axes):
        span = max((length - 1) * gap + 1, 0)
        starts = np.arange(-before, span + after - (size - 1) * step, stride)
        at = starts[:, None] + step * np.arange(size)
        at = at.reshape([len(starts) if a == axis else size if a == rank + axis else 1 for a in range(2 * rank)])
        limits.check("elements in a pooling's or a convolution's windows", places.size * at.size, limits.ELEMENTS)
        places, inside = places * length + at // gap, inside & (at >= 0) & (at < span) & (at % gap == 0)
    return np.where(inside, places, math.prod(shape)).reshape(*places.shape[:rank], math.prod(sizes))


def _pooled_places(step: Step, shape: Sequence[int]) -> Array:
    dilations = (step.equation.params.get(name) for name in ("base_dilation", "window_dilation"))
    return _window_places(shape, step["window_dimensions"], step["window_strides"], step["padding"], *dilations)


def _picked(x: Any, places: Array, fill: float) -> Any:
    return np.concatenate([x.ravel(), [fill]])[places]


def _chosen_places(step: Step, x: Any, largest: bool) -> Array:
    """The place of each window's first largest element, or smallest."""
    places = _pooled_places(step, x.shape)
    which = _picked(x if largest else -x, places, -np.inf).argmax(-1, keepdims=True)
    return np.take_along_axis(places, which, -1)[..., 0]


def window_sum(step: Step, x: Any) -> Any:
    return step.sum(_picked(x, _pooled_places(step, x.shape), 0.0), (x.ndim,))


def window_extreme(step: Step, x: Any) -> Any:
    largest = step.name.endswith("max")
    return _picked(x, _chosen_places(step, x, largest), -np.inf if largest else np.inf)


def pooled_tangent(step: Step, tangents: Any, x: Any) -> Any:
    return _picked(tangents, _chosen_places(step, x, step["select_prim"].name == "ge"), 0.0)


def pooling_gradient(step: Step, source: Any, x: Any) -> Any:
    places = _chosen_places(step, x, step["select_prim"].name == "ge")
    return step.added_at(step.floats(np.zeros(x.size)), places.ravel(), source.ravel()).reshape(x.shape)


def convolution(step: Step, x: Any, kernel: Any) -> Any:
    """A matrix product for each group. An output's terms run over the channels, and then over the window."""
    x_axes, kernel_axes, result_axes = step["dimension_numbers"]
    x, kernel = step.floats(x).transpose(x_axes), step.floats(kernel).transpose(kernel_axes)
    (batch, channels, *image), (outputs, inputs, *window) = x.shape, kernel.shape
    geometry = (step[name] for name in ("window_strides", "padding", "lhs_dilation", "rhs_dilation"))
    places = _window_places(image, window, *geometry)
    limits.check("elements in a convolution's windows", batch * channels * places.size, limits.ELEMENTS)
    planes: Any = np.pad(x.reshape(batch, channels, math.prod(image)), [(0, 0), (0, 0), (0, 1)])
    by_batch, groups = step["batch_group_count"], step["batch_group_count"] * step["feature_group_count"]
    batch, positions, depth = batch // by_batch, math.prod(places.shape[:-1]), inputs * places.shape[-1]
    planes = planes.reshape(by_batch, batch, step["feature_group_count"], inputs, -1).swapaxes(1, 2)
    patches = planes[..., places.reshape(positions, places.shape[-1])].swapaxes(-2, -3)
    products = patches.reshape(groups, batch * positions, depth) @ kernel.reshape(groups, outputs // groups, depth).mT
    result = products.reshape(groups, batch, positions, outputs // groups).transpose(1, 0, 3, 2)
    return result.reshape(batch, outputs, *places.shape[:-1]).transpose(np.argsort(result_axes))
