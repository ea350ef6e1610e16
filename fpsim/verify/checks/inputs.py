"""Seeded inputs for the checks. They may never change, because a recording holds only the outputs."""

from __future__ import annotations

from typing import Any

import numpy as np

from fpsim import limits, rng
from fpsim.array import elementwise
from fpsim.array.containers import Array, from_bits
from fpsim.array.rounding.random_bits import as_uniform, consecutive_bits
from fpsim.errors import whole_number
from fpsim.ieee.arithmetic import Arithmetic
from fpsim.ieee.formats import Format

LARGEST_INPUT = 2**26


def _words(count: int, part: int) -> Array:
    limits.check("elements in a recorded case", count, LARGEST_INPUT)
    return consecutive_bits(rng.stream(0, rng.Purpose.SAMPLE, 100 + part), count)


def rounded(values: Array, fmt: Format) -> Array:
    """To nearest, and to the largest finite value on overflow."""
    return elementwise.quantize(values, arithmetic=Arithmetic(fmt, saturate=True))


def plain_values(shape: Any, fmt: Format, part: int, scale: int = 0) -> Array:
    """Values of both signs, below 2**scale, spread over four binades."""
    shape = [whole_number("a size", size, 1, LARGEST_INPUT) for size in shape]
    bits = _words(int(np.prod(shape, dtype=object)), part)
    fraction = 2 * as_uniform(bits) - 1
    exponent = whole_number("scale", scale, -200, 200) - (bits & np.uint64(3)).astype(np.int32)
    return rounded(np.ldexp(fraction, exponent), fmt).reshape(shape)


def hard_values(count: int, fmt: Format, part: int) -> Array:
    """Patterns of every class: most near 1, some subnormal or huge, and a few zeros, infinities and NaNs."""
    bits = _words(count, part)
    top = 2**fmt.exponent_bits - 1
    choice = (bits >> np.uint64(60)).astype(np.int64)
    centres = np.array([fmt.bias] * 9 + [0, 0, fmt.bias // 2, top - 2, 3 * fmt.bias // 2, -9, top + 9])
    exponent = np.clip(centres[choice] + (bits >> np.uint64(57) & np.uint64(3)).astype(np.int64) - 1, 0, top)
    fraction = np.where(
        (choice >= 14) & (bits & np.uint64(2) > 0), np.uint64(0), bits & np.uint64(2**fmt.fraction_bits - 1)
    )
    sign = (bits >> np.uint64(56) & np.uint64(1)) * np.uint64(fmt.sign_bit)
    return from_bits(sign | exponent.astype(np.uint64) << np.uint64(fmt.fraction_bits) | fraction, fmt)
