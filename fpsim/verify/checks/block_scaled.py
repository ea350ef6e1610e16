"""The checks of block-scaled tensor cores, which `torch._scaled_mm` reaches through cuBLAS.

A case names a block format as its `storage`, and how many binades its scales `spread` over. Elements and scales are
drawn directly, so no quantizer takes part. Their signs and sizes vary enough that terms are cut and sums are inexact,
which tells the unit from one with another depth, grouping, width or rounding. With `cancelling`, the first block
has large products that sum to zero, and shows what they cut from the rest. K is too short for cuBLAS to split.
"""

from __future__ import annotations

from typing import Any

import numpy as np

from fpsim import rng
from fpsim.array.containers import Array, from_bits, to_bits
from fpsim.array.rounding.block_formats import Blocks
from fpsim.array.rounding.random_bits import consecutive_bits
from fpsim.errors import first_line, whole_number
from fpsim.gpu.devices import Device
from fpsim.ieee.blocks import BLOCK_FORMATS, MX_EXPONENT_LIMIT, BlockFormat
from fpsim.ieee.formats import BINARY32
from fpsim.matrix_units.block_scaled import scaled_chain
from fpsim.orders.products.block_scaled import unit_for
from fpsim.verify.backends.libraries import NumPyBackend, TorchBackend, Unavailable
from fpsim.verify.checks.cases import CheckCase, Setup, choice, compare, recorded_device

# cuBLAS reads scales in tiles of 128 rows and 4 blocks, so these sizes need no padding.
_SIDE = 128
_DEPTH = 128
_TILE_BLOCKS = 4
_RECORDED_ROWS = 4
_LEAST_CAPABILITY = 100
# PyTorch's dtypes for the elements and the scales.
_DTYPES = {
    "mxfp8": ("float8_e4m3fn", "float8_e8m0fnu"),
    "mxfp4": ("float4_e2m1fn_x2", "float8_e8m0fnu"),
    "nvfp4": ("float4_e2m1fn_x2", "float8_e4m3fn"),
}
# e4m3 scales have only this many whole binades.
_NVFP4_SPREAD = 14
# The cases under each title of the suite.
ENTRIES: dict[str, list[CheckCase]] = {
    f"block-scaled core, {name}": [
        *({"storage": name, "spread": spread, "cancelling": False} for spread in spreads),
        {"storage": name, "spread": 1, "cancelling": True},
    ]
    for name, spreads in (("mxfp8", (1, 8)), ("mxfp4", (16, 32)), ("nvfp4", (_NVFP4_SPREAD,)))
}
# The scale of a cancelling block: enough to push the last bits of its neighbours' products past those that are kept.
_CANCELLING_SCALES = {"mxfp8": 2.0**4, "mxfp4": 2.0**17, "nvfp4": 448.0}


def _format(case: CheckCase) -> BlockFormat:
    return BLOCK_FORMATS[choice(case, "storage", _DTYPES)]


def _drawn(shape: tuple[int, int], below: int, part: int) -> Array:
    words = consecutive_bits(rng.stream(0, rng.Purpose.SAMPLE, 1600 + part), shape[0] * shape[1])
    return (words % np.uint64(below)).astype(np.int32).reshape(shape)


def operand(case: CheckCase, side: int) -> Blocks:
    """The rows of the first factor, or the columns of the second."""
    fmt = _format(case)
    spread = whole_number("spread", case["spread"], 1, 64 if fmt.scale_format is None else _NVFP4_SPREAD)
    elements = from_bits(_drawn((_SIDE, _DEPTH), 2**fmt.element.width, 2 * side), fmt.element)
    shape = _SIDE, _DEPTH // fmt.size
    if fmt.scale_format is None:
        scales = np.ldexp(np.float32(1), _drawn(shape, spread, 2 * side + 1) - spread // 2)
    else:
        per_binade = 2**fmt.scale_format.fraction_bits
        scales = from_bits(per_binade + _drawn(shape, spread * per_binade, 2 * side + 1), fmt.scale_format)
    if case["cancelling"]:
        scales[:, 0] = _CANCELLING_SCALES[fmt.name]
        elements[:, : fmt.size] = fmt.largest * (-1) ** (side * np.arange(fmt.size))
    return Blocks(np.nan_to_num(elements), scales)


def element_bytes(blocks: Blocks, fmt: BlockFormat) -> Array:
    """Elements as they sit in memory. Of two 4-bit ones, the first is in the low half of their byte."""
    bits = to_bits(blocks.elements, fmt.element)
    return bits if fmt.element.width == 8 else np.asarray(bits[:, ::2] | bits[:, 1::2] << 4)


def scale_bytes(blocks: Blocks, fmt: BlockFormat) -> Array:
    """Scales in cuBLAS's layout: a tile after another, and within one, rows r, r + 32, r + 64 and r + 96 together."""
    if fmt.scale_format is None:
        bits = (np.frexp(blocks.scales)[1] - 1 + MX_EXPONENT_LIMIT).astype(np.uint8)
    else:
        bits = to_bits(blocks.scales, fmt.scale_format)
    return np.ravel(bits.reshape(4, 32, -1, _TILE_BLOCKS).transpose(2, 1, 0, 3))


def observe(backend: NumPyBackend, case: CheckCase) -> Array:
    """The first rows of the real product."""
    assert isinstance(backend, TorchBackend)
    torch, fmt = backend.xp, _format(case)
    backend.require(_LEAST_CAPABILITY, f"tensor core for {fmt}")

    def tensor(data: Array, dtype: str) -> Any:
        return torch.from_numpy(np.ascontiguousarray(data)).to(backend.device).view(getattr(torch, dtype))

    sides = operand(case, 0), operand(case, 1)
    element_type, scale_type = _DTYPES[fmt.name]
    try:
        a, b = (tensor(element_bytes(side, fmt), element_type) for side in sides)
        scales = [tensor(scale_bytes(side, fmt), scale_type) for side in sides]
        product = torch._scaled_mm(a, b.t(), *scales, out_dtype=torch.float32)
    except (AttributeError, RuntimeError, ValueError) as error:
        raise Unavailable(f"this PyTorch cannot multiply {fmt} into float32: {first_line(error)}") from None
    return backend.download(product)[:_RECORDED_ROWS]


def simulated(case: CheckCase, device: Device) -> Array:
    """The model's rows."""
    fmt = _format(case)
    if (unit := unit_for(device, fmt)) is None:
        raise Unavailable(f"the model of {device.name} has no tensor core for {fmt}")
    rows = operand(case, 0).arranged(lambda x: x[:_RECORDED_ROWS].T[:, :, None])
    columns = operand(case, 1).arranged(lambda x: x.T[:, None, :])
    return scaled_chain(unit, fmt, rows, columns, np.zeros((_RECORDED_ROWS, _SIDE))).astype(np.float32)


def judge(case: CheckCase, real: Array, setup: Setup) -> str | None:
    return compare(real, simulated(case, recorded_device(setup)), BINARY32)
