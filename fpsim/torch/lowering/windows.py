"""A window that slides over any number of axes, as convolution and pooling both use."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from fpsim import limits
from fpsim.array.containers import Array
from fpsim.errors import InputError

# The index of an element of the padding. A zero is put there, after the real elements.
PADDING = -1


def per_axis(option: Sequence[int], count: int) -> list[int]:
    """PyTorch lets one number stand for every axis."""
    return list(option) * count if len(option) == 1 else list(option)


@dataclass(frozen=True)
class Windows:
    """An index table, as in im2col. `image` is the input's shape, and `positions` the output's.

    indices[k, p] is the flat index in the image of element k of the window at flat position p.
    """

    image: tuple[int, ...]
    positions: tuple[int, ...]
    indices: Array

    @classmethod
    def sliding(
        cls, image: Sequence[int], kernel: Sequence[int], stride: Any, padding: Any, dilation: Any, ceil: bool = False
    ) -> Windows:
        """With `ceil`, a last window may hang over the end, if it starts before the padding there."""
        options = (per_axis(option, len(image)) for option in (kernel, stride, padding, dilation))
        along = []
        for size, width, step, margin, gap in zip(image, *options, strict=True):
            room = size + 2 * margin - gap * (width - 1) - 1
            if min(width, step, gap, margin + 1) < 1 or room <= -step:
                raise InputError(f"a window of {width} with stride {step} does not fit an axis of {size}")
            count = room // step + 1
            count += ceil and room % step > 0 and count * step < size + margin
            limits.check("elements in the windows", width * count, limits.ELEMENTS)
            along.append(np.arange(width)[:, None] * gap + np.arange(count) * step - margin)
        return cls.of(image, along)

    @classmethod
    def of(cls, image: Sequence[int], along: Sequence[Array]) -> Windows:
        """From each axis's own table of indices. One that is outside the axis is padding."""
        limits.check("elements in the windows", math.prod(table.size for table in along), limits.ELEMENTS)
        indices = np.zeros((1, 1), dtype=np.int64)
        for size, table in zip(image, along, strict=True):
            outer, inner = indices[:, None, :, None], table[None, :, None, :]
            inside = (outer != PADDING) & (inner >= 0) & (inner < size)
            indices = np.where(inside, outer * size + inner, PADDING).reshape(len(indices) * len(table), -1)
        return cls(tuple(image), tuple(table.shape[1] for table in along), indices)

    def unfolded(self, x: Any) -> Any:
        """(..., *image) as (..., window, positions)."""
        flat = x.reshape(*x.shape[: x.ndim - len(self.image)], math.prod(self.image))
        limits.check("elements in the windows", math.prod(flat.shape[:-1]) * self.indices.size, limits.ELEMENTS)
        return np.take(with_zero(flat), self.indices, -1)

    def reversed(self) -> Windows:
        """The way back: for each element of the window and of the image, the position at which the two meet."""
        size = math.prod(self.image)
        limits.check("elements in the windows", len(self.indices) * size, limits.ELEMENTS)
        sources = np.full((len(self.indices), size + 1), PADDING)
        np.put_along_axis(sources, self.indices, np.arange(self.indices.shape[1]), axis=1)
        return Windows(self.positions, self.image, sources[:, :size])

    def folded(self, columns: Any) -> Any:
        """(..., window, positions) added up into (..., *image), one element of the window after another."""
        size = math.prod(self.image)
        limits.check("elements in the result", math.prod(columns.shape[:-2]) * size, limits.ELEMENTS)
        total: Any = None
        for k, indices in enumerate(self.indices):
            sources = np.full(size + 1, PADDING)
            sources[indices] = np.arange(len(indices))
            term = np.take(with_zero(columns[..., k, :]), sources[:size], -1)
            total = term if total is None else total + term
        return total.reshape(*columns.shape[:-2], *self.image)


def with_zero(x: Any) -> Any:
    """x with a zero after the last element of each row, for padding to read."""
    return np.concatenate([x, np.zeros_like(x, shape=(*x.shape[:-1], 1))], -1)
