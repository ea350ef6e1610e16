"""What a block-scaled tensor core does with a dot product of elements and their scales.

It follows the five steps of tensor_core.py, k products at a time, and differs only in its terms:

- With 8-bit and 6-bit elements, a term is one product times its two scales. Its exponent is the sum of all four.
- With 4-bit elements, a term is the exact sum of a *group* of 16 products, times its two scales. It lines up by the
  exponents of its scales alone, however large or small that sum is.

`plain_scaled_chain` is the specification, in exact arithmetic on one dot product. `scaled_chain` is what runs.
"""

from __future__ import annotations

import math
from dataclasses import dataclass

import numpy as np

from fpsim.array.containers import Array
from fpsim.array.rounding.block_formats import Blocks
from fpsim.ieee.arithmetic import Arithmetic
from fpsim.ieee.blocks import BlockFormat
from fpsim.ieee.formats import BINARY32, BINARY64
from fpsim.matrix_units.tensor_core import cut_and_add, exponent_of, exponents, plain_cut_and_add

_CUT = Arithmetic(BINARY32, "toward-zero")


@dataclass(frozen=True)
class BlockUnit:
    """How a device multiplies the block `formats`, which are given by name.

    A step takes `k` products, in groups of `group`. Terms keep `fraction_bits` bits below the step's largest
    exponent, which is never taken as less than `floor`. The result is cut toward zero to binary32.
    """

    formats: tuple[str, ...]
    k: int
    group: int
    fraction_bits: int
    floor: int
    evidence: str = "source"


def plain_scaled_chain(unit: BlockUnit, fmt: BlockFormat, a: Blocks, b: Blocks, c: float) -> float:
    """c plus the dot product of two vectors, leaving out their tensor scales."""
    left, right = a.elements.tolist(), b.elements.tolist()
    accumulator = c
    for start in range(0, len(left), unit.k):
        terms = [accumulator]
        term_exponents = [exponent_of(accumulator, BINARY32)] if accumulator else []
        for first in range(start, min(start + unit.k, len(left)), unit.group):
            # 1. Multiply. A float holds each term exactly.
            group = slice(first, first + unit.group)
            products = [x * y for x, y in zip(left[group], right[group], strict=True)]
            scales = [float(side.scales[first // fmt.size]) for side in (a, b)]
            terms.append(sum(products) * math.prod(scales))
            # 2. Line up. Zeros take no part, but a group whose products cancel does.
            exponent = sum(exponent_of(scale, fmt.scale_format or BINARY64) for scale in scales)
            if unit.group == 1:
                exponent += exponent_of(left[first], fmt.element) + exponent_of(right[first], fmt.element)
            if any(products) and all(scales):
                term_exponents.append(exponent)
        accumulator = plain_cut_and_add(terms, max([unit.floor, *term_exponents]) - unit.fraction_bits, _CUT)
    return accumulator


def _factors(unit: BlockUnit, fmt: BlockFormat, side: Blocks) -> tuple[Array, Array]:
    """One side's scaled elements, padded to whole groups, and what each adds to its term's exponent."""
    scales = np.repeat(side.scales.astype(np.float64), fmt.size, axis=0)
    elements = np.zeros(scales.shape)
    elements[: len(side.elements)] = side.elements
    # Only to mark zeros as taking no part.
    presence = (elements != 0).astype(np.float64)
    own = exponents(elements if unit.group == 1 else presence, fmt.element)
    return elements * scales, own + exponents(scales, fmt.scale_format or BINARY64)


@np.errstate(all="ignore")
def scaled_chain(unit: BlockUnit, fmt: BlockFormat, a: Blocks, b: Blocks, c: Array) -> Array:
    """`plain_scaled_chain` along the first axis. The other axes broadcast.

    float64 is exact here: a cut term has at most 47 bits where there are five, and 27 where there are 33.
    """
    left, left_exponents = _factors(unit, fmt, a)
    right, right_exponents = _factors(unit, fmt, b)
    total = np.asarray(c, dtype=np.float64)
    for start in range(0, len(left), unit.k):
        step = slice(start, start + unit.k)
        # 1. Multiply.
        terms = left[step] * right[step]
        if unit.group > 1:
            terms = terms.reshape(len(terms) // unit.group, unit.group, *terms.shape[1:]).sum(axis=1)
        # 2. Line up.
        largest = (left_exponents[step] + right_exponents[step]).max(axis=0)
        largest = np.maximum(np.maximum(largest, exponents(total, BINARY32)), unit.floor)
        total = cut_and_add(terms, total, largest - unit.fraction_bits, _CUT)
    return total
