"""Rounding into a block format, in blocks along the last axis.

A block's scale comes from its largest magnitude, so one large value coarsens all its neighbours. In mxfp4, whose
elements are 0, 0.5, 1, 1.5, 2, 3, 4 and 6, the block [100, 20, 3] has the scale 16. Its elements are then 6, 1 and
0, and it holds [96, 16, 0].

A short last block takes its scale from the values that it has, as though it were padded with zeros.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, replace

import numpy as np

from fpsim.array.containers import Array, finish
from fpsim.array.intake.sources import Source, from_literals
from fpsim.array.rounding.operations import operate
from fpsim.ieee.arithmetic import Arithmetic
from fpsim.ieee.blocks import MX_EXPONENT_LIMIT, BlockFormat
from fpsim.ieee.formats import BINARY32, Format

# What an infinity counts as when a scale is chosen: the value that its binary32 exponent field would stand for.
_INFINITY_AS = 2.0**128


@dataclass(frozen=True)
class Blocks:
    """Numbers as hardware holds them: an element for each, a scale for each block, and the tensor's own scale.

    The arrays are float32. A block that cannot be held has a NaN scale.
    """

    elements: Array
    scales: Array
    tensor_scale: float = 1.0

    def arranged(self, change: Callable[[Array], Array]) -> Blocks:
        """The elements and the scales, each moved or cut in the same way."""
        return replace(self, elements=change(self.elements), scales=change(self.scales))


def _in_blocks(values: Array, size: int) -> Array:
    """The last axis split into blocks, and the last block padded with zeros."""
    *leading, length = values.shape
    if length % size:
        values = np.pad(values, [(0, 0)] * len(leading) + [(0, -length % size)])
    return values.reshape(*leading, values.shape[-1] // size, size)


def _joined(blocks: Array, length: int) -> Array:
    *leading, count, size = blocks.shape
    return blocks.reshape(*leading, count * size)[..., :length]


def _floor_log2(x: Array) -> Array:
    return np.asarray(np.frexp(x)[1] - 1)


def _ceil_log2(x: Array) -> Array:
    fraction, exponent = np.frexp(x)
    return np.asarray(exponent - (fraction == 0.5))


def _mx_scales(largest: Array, fmt: BlockFormat) -> Array:
    """The power of two for blocks with these largest magnitudes."""
    finite = np.where(np.isfinite(largest), largest.astype(np.float64), _INFINITY_AS)
    if fmt.rule == "floor":
        exponent = _floor_log2(finite) - fmt.max_exponent
    elif fmt.rule == "ceil":
        exponent = _ceil_log2(finite) - fmt.max_exponent
    elif fmt.rule == "even":
        # The same as rounding to the element's precision first, with ties going up.
        rounds_up_a_binade = np.frexp(finite)[0] >= 1 - 2.0 ** -(fmt.element.precision + 1)
        exponent = _floor_log2(finite) + rounds_up_a_binade - fmt.max_exponent
    else:
        ratio = (largest.astype(np.float64) / fmt.largest).astype(np.float32)
        exponent = np.select([ratio == 0, np.isinf(ratio)], [-MX_EXPONENT_LIMIT, MX_EXPONENT_LIMIT], _ceil_log2(ratio))
    exponent = np.where(largest == 0, -MX_EXPONENT_LIMIT, np.clip(exponent, -MX_EXPONENT_LIMIT, MX_EXPONENT_LIMIT))
    return np.where(np.isnan(largest), np.nan, np.ldexp(1.0, exponent.astype(np.int32))).astype(np.float32)


def _rounded(values: Array, fmt: Format, low: float, high: float) -> Array:
    """Values clamped to a range of `fmt`, and rounded to nearest-even. None may be NaN."""
    return np.asarray(operate("convert", (np.clip(values, low, high),), Arithmetic(fmt)), dtype=np.float32)


def _elements(scaled: Array, fmt: BlockFormat) -> Array:
    """Values that are already divided by their scales, as elements. It is the scale that carries a NaN."""
    elements = _rounded(np.where(np.isnan(scaled), 0, scaled), fmt.element, fmt.lowest, fmt.largest)
    return elements + np.float32(0) if fmt.integers else elements


def _two_levels(blocks: Array, fmt: BlockFormat, scale_format: Format, peak: float) -> Blocks:
    """NVFP4's steps, each in binary32. The tensor's scale brings its `peak` to the top of both formats' ranges."""
    blocks = blocks.astype(np.float32)
    low, high = float(scale_format.min_normal), float(scale_format.max_finite)
    tensor_scale = np.float32(peak) / np.float32(high * fmt.largest)
    wanted = np.abs(blocks).max(axis=-1) / np.float32(fmt.largest) / tensor_scale
    # A tensor of zeros has 0 / 0 here. In one with a NaN or an infinity, the tensor's scale spoils every value.
    scales = _rounded(np.where(np.isnan(wanted), low, wanted), scale_format, low, high)
    reciprocals = np.float32(1) / tensor_scale / scales
    scaled = np.where(blocks == 0, blocks, blocks * reciprocals[..., None])
    return Blocks(_elements(scaled, fmt), scales, float(tensor_scale))


@np.errstate(all="ignore")
def encode(values: Array, fmt: BlockFormat, peak: float | None = None) -> Blocks:
    """An array of at least one axis, in `fmt`. If it is part of a tensor, `peak` is that one's largest magnitude."""
    blocks = _in_blocks(values, fmt.size)
    if fmt.scale_format is not None:
        peak = float(np.abs(values).max(initial=0)) if peak is None else peak
        encoded = _two_levels(blocks, fmt, fmt.scale_format, peak)
    else:
        scales = _mx_scales(np.abs(blocks).max(axis=-1), fmt)
        # The quotient is exact, unless it is so small that it rounds to a zero element anyway.
        encoded = Blocks(_elements(blocks / scales[..., None], fmt), scales)
    return replace(encoded, elements=_joined(encoded.elements, values.shape[-1]))


@np.errstate(all="ignore")
def decode(blocks: Blocks, fmt: BlockFormat) -> Array:
    """The values in binary32. An MX format's are exact unless they overflow."""
    scales = np.float32(blocks.tensor_scale) * blocks.scales
    values = _in_blocks(blocks.elements, fmt.size) * scales[..., None]
    return finish(np.ascontiguousarray(_joined(values, blocks.elements.shape[-1])), BINARY32)


def values_to_encode(source: Source, fmt: BlockFormat) -> Array:
    """A user's numbers as floats that round into `fmt` as the numbers themselves would."""
    if fmt.scale_format is not None:
        return source.store(BINARY32)
    if source.literals is None:
        return source.values
    # Text whose nearest float64 is a short number may lie on either side of a tie, so it is moved to its own side.
    values = np.array(source.values)
    with np.errstate(all="ignore"):
        short = np.asarray((values == values.astype(np.float32)) & np.isfinite(values))
    excess = from_literals(source.literals[short]).loss(values[short])
    values[short] = np.where(excess == 0, values[short], np.nextafter(values[short], np.copysign(np.inf, -excess)))
    return values


def encode_along(values: Array, fmt: BlockFormat, axis: int, peak: float | None = None) -> tuple[Blocks, Array]:
    """`encode` with the blocks along any axis, and the values that they hold."""
    blocks = encode(np.moveaxis(values, axis, -1), fmt, peak)

    def moved_back(x: Array) -> Array:
        return np.ascontiguousarray(np.moveaxis(x, -1, axis))

    return blocks.arranged(moved_back), moved_back(decode(blocks, fmt))


def quantize_blocks(source: Source, fmt: BlockFormat) -> Array:
    """A user's numbers as `fmt` holds them. A single number is a block of one."""
    values = np.atleast_1d(values_to_encode(source, fmt))
    return decode(encode(values, fmt), fmt).reshape(source.values.shape)
