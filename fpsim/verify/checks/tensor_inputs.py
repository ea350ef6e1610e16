"""Inputs for the checks of tensor cores: dot products whose results change if any parameter of the core is one off.

They assume no device, so their outputs also show the parameters of a core that has no model yet. They may never change,
because a recording holds only the outputs.
"""

from __future__ import annotations

from collections.abc import Callable

import numpy as np

from fpsim.array.containers import Array, from_bits, to_bits
from fpsim.ieee.formats import BINARY16, BINARY32, BINARY64, TF32, Format
from fpsim.verify.checks.inputs import hard_values, plain_values, rounded

# The rows of a and b, and the c that each of their dot products starts from.
Dots = tuple[Array, Array, Array]

# One instruction takes this many bits of each vector, whatever the format.
INSTRUCTION_BITS = 256
# Two chained instructions, since one cannot show that a block ends where the instruction does.
_INSTRUCTIONS = 2
_ROWS = 256
# How many binades below a large term a small one is put. No known core keeps more than 25.
_GAPS = range(1, 33)
# A product 2**_LARGE fits binary16, and each of its two factors fits e4m3.
_LARGE = 14
# The binades that the values in a row of "mixed" span: from where nothing is cut off to where most is.
_SPREADS = (0, 2, 5, 11)


def register_format(storage: Format) -> Format:
    """The format of an input's bits. tf32 fills a binary32 register."""
    return BINARY32 if storage == TF32 else storage


def instruction_depth(storage: Format) -> int:
    """The products in one instruction."""
    return INSTRUCTION_BITS // register_format(storage).width


def _depth(storage: Format) -> int:
    return _INSTRUCTIONS * instruction_depth(storage)


def _powers_of_two(rows: list[dict[int, float]], storage: Format) -> Dots:
    """Dot products from 0 whose only products are the given ones, by position. One too small for the inputs is 0."""
    a, b = np.zeros((2, len(rows), _depth(storage)))
    for row, products in enumerate(rows):
        for position, product in products.items():
            a[row, position] = 2.0 ** (int(np.frexp(product)[1] - 1) // 2)
            b[row, position] = product / a[row, position]
    return rounded(a, storage), rounded(b, storage), np.zeros(len(rows), dtype=np.float32)


def _cancelling(storage: Format, output: Format) -> Dots:
    """large - large + small. The small term survives in a later block (k), or within the kept bits (F)."""
    large = 2.0**_LARGE
    places = [(position, _GAPS[-1]) for position in range(2, _depth(storage))]
    # Position 2 shares even the shortest block with the large terms, and 4 shares the emulated one.
    places += [(position, gap) for position in (2, 4) for gap in _GAPS]
    return _powers_of_two([{0: large, 1: -large, position: large / 2**gap} for position, gap in places], storage)


def _floor(storage: Format, output: Format) -> Dots:
    """A product at which the result is about to change, and a smaller one that tips it unless the floor cuts it off."""
    smallest = 2.0 ** (output.min_exponent - output.fraction_bits)
    # A binary16 result rounds to nearest, so it changes just above a tie. A binary32 one is cut toward zero.
    edge, direction = (smallest / 2, 1) if output == BINARY16 else (smallest, -1)
    return _powers_of_two([{0: edge, 1: direction * edge / 2**gap} for gap in _GAPS], storage)


def _scaled(storage: Format, output: Format, scales: Array) -> Dots:
    """Random values of both signs, below 2**scale for each input. Every third c is 0."""
    a, b = (plain_values([_ROWS, _depth(storage)], BINARY64, 20 + part) for part in range(2))
    c = plain_values([_ROWS], BINARY64, 22) * (np.arange(_ROWS) % 3 > 0)
    start = np.ldexp(c, 2 * scales.max(axis=1))
    return rounded(np.ldexp(a, scales), storage), rounded(np.ldexp(b, scales), storage), rounded(start, output)


def _mixed(storage: Format, output: Format) -> Dots:
    """Full significands, whose sums carry and so show the precision of the result (P)."""
    spread = np.resize(_SPREADS, _ROWS)[:, None]
    below = np.abs(plain_values([_ROWS, _depth(storage)], BINARY64, 23, scale=10)).astype(np.int32) % (spread + 1)
    return _scaled(storage, output, (6 - below).astype(np.int32))


def _tiny(storage: Format, output: Format) -> Dots:
    """Subnormal inputs, or else subnormal results."""
    top = max(storage.min_exponent, output.min_exponent // 2) + 2
    return _scaled(storage, output, (top - np.arange(_ROWS, dtype=np.int32) % 10)[:, None])


def _special(storage: Format, output: Format) -> Dots:
    """Signed zeros, infinities, NaNs and overflow."""
    a, b, _ = _mixed(storage, output)
    a[::4] = -0.0
    a[:, 0] = hard_values(_ROWS, storage, 24)
    b[:, 0] = hard_values(_ROWS, storage, 25)
    return a, b, hard_values(_ROWS, output, 26)


def unrounded_tf32(shape: list[int], part: int) -> Array:
    """binary32 values with bits that tf32 lacks. Every other one is a tie, which tells the rounding modes apart."""
    bits = to_bits(plain_values(shape, BINARY32, part), BINARY32).ravel()
    unit = 2 ** (BINARY32.precision - TF32.precision)
    bits[::2] = bits[::2] // unit * unit + unit // 2
    return from_bits(bits, BINARY32).reshape(shape)


def _unrounded(storage: Format, output: Format) -> Dots:
    """For tf32 only: inputs that the instruction itself must narrow."""
    a, b = (unrounded_tf32([_ROWS, _depth(storage)], 27 + part) for part in range(2))
    return a, b, np.zeros(_ROWS, dtype=np.float32)


# Each takes the formats of the inputs and of the result.
DATA: dict[str, Callable[[Format, Format], Dots]] = {
    "cancelling": _cancelling,
    "mixed": _mixed,
    "floor": _floor,
    "tiny": _tiny,
    "special": _special,
    "unrounded": _unrounded,
}
