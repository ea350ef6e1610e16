"""What a tensor core does with a dot product.

It takes the products k at a time, and adds each such *block* to an accumulator in one step. That step is
not IEEE 754 addition:

1. Multiply exactly. A product's exponent is the sum of its factors': 1.5 x 1.5 stays 2.25 x 2**0.
2. Line the products and the accumulator up under the largest exponent among them.
3. Cut each toward zero, a fixed number of bits below that exponent. No sticky bit remembers what is lost.
4. Add what is left, exactly, so the order within a block does not matter.
5. Round once. The result is the next block's accumulator.

For example, a V100 has blocks of 4 and keeps 23 bits below the largest exponent. To add four products of 2**-24
to an accumulator of 1, it cuts each to a multiple of 2**-23, which is 0. It gives 1, though binary32 holds the
exact 1 + 2**-22.

`plain_chain` is the specification, in exact arithmetic on one dot product. `chain` is what runs: the same
steps on arrays, here or in `single_precision.py`, or in the loop of `array/compiled/tensor_cores.py`. All are tested
against it bit for bit.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import KW_ONLY, dataclass
from fractions import Fraction
from typing import Any

import numpy as np

from fpsim.array.compiled.rounding import rule_for
from fpsim.array.compiled.tensor_cores import ABSENT, OVERFLOW, Unit, block_loop, chain_blocks
from fpsim.array.containers import Array, container
from fpsim.array.rounding.operations import operate
from fpsim.errors import InputError, quoted, unknown, whole_number
from fpsim.ieee.arithmetic import Arithmetic
from fpsim.ieee.formats import BINARY16, BINARY32, Format, as_format
from fpsim.ieee.numbers import to_float
from fpsim.ieee.rounding import round_fraction
from fpsim.matrix_units.single_precision import single_chain

# How a model is known, weakest first: it is fpsim's own statement, was read in source or documentation, equals the
# vendor's compiled code, or equals results recorded on a real GPU.
EVIDENCE = ("model", "source", "compiled-code", "hardware")
# The products in one 8-bit `mma.sync`, NVIDIA's instruction that multiplies matrices and accumulates.
_MMA_DEPTH = 32


@dataclass(frozen=True)
class TensorCore:
    """How one device multiplies one input format.

    A block has `k` products. Terms keep `fraction_bits` bits below the block's largest exponent, which is
    never taken as less than `floor` (`half_floor` for a binary16 result; -400 is as good as none). A binary32
    result is cut toward zero to `precision` bits, and a binary16 one is rounded to nearest-even.

    With `emulated_mma`, the device's `mma.sync` widens these 8-bit inputs and runs on its binary16 core.
    "hardware" evidence counts only as "source" where the recordings stop: past `recorded_depth` products,
    and for a binary16 result unless `recorded_half`.
    """

    storage: Any
    k: int
    fraction_bits: int
    precision: int = 24
    floor: int = -400
    half_floor: int = -400
    evidence: str = "model"
    _: KW_ONLY
    emulated_mma: bool = False
    recorded_depth: int | None = None
    recorded_half: bool = True

    def __post_init__(self) -> None:
        object.__setattr__(self, "storage", as_format(self.storage))
        whole_number("k", self.k, 1, 1024)
        whole_number("fraction_bits", self.fraction_bits, 1, 40)
        whole_number("precision", self.precision, 2, 24)
        whole_number("floor", self.floor, -400, 0)
        whole_number("half_floor", self.half_floor, -400, 0)
        whole_number("the inputs' exponent bits", self.storage.exponent_bits, 2, 8)
        whole_number("the inputs' precision", self.storage.precision, 2, 24)
        if self.evidence not in EVIDENCE:
            raise unknown("evidence", self.evidence, EVIDENCE)
        if self.recorded_depth is not None:
            whole_number("recorded_depth", self.recorded_depth, 1, 2**31)
        for name in ("emulated_mma", "recorded_half"):
            if not isinstance(getattr(self, name), bool):
                raise InputError(f"{name} must be True or False, not {quoted(getattr(self, name))}")
        if self.emulated_mma and self.storage.width != 8:
            raise InputError(f"emulated_mma is for 8-bit inputs, not for {self.storage}")

    def evidence_for(self, depth: int, output: Format) -> str:
        """The evidence for a chain of `depth` products into `output`."""
        too_deep = self.recorded_depth is not None and depth > self.recorded_depth
        unrecorded = too_deep or (output == BINARY16 and not self.recorded_half)
        return "source" if unrecorded and self.evidence == "hardware" else self.evidence

    def final_rounding(self, output: Format) -> Arithmetic:
        """How a block's exact sum becomes the accumulator."""
        if output == BINARY16:
            return Arithmetic(BINARY16, "nearest-even")
        return Arithmetic(Format(8, self.precision - 1), "toward-zero")

    def floor_for(self, output: Format) -> int:
        """The lowest exponent that a block lines up under."""
        return self.half_floor if output == BINARY16 else self.floor

    def chain(self, a: Array, b: Array, c: Array, output: Format, reading: Arithmetic | None = None) -> Array:
        """`plain_chain` along the first axis of a and b. The other axes broadcast.

        Every kind of matrix unit has this method. Here `reading` first rounds the factors.
        float64 is exact here: a cut term has at most 42 bits, and a block has at most 1,025 terms.
        """
        floor = self.floor_for(output)
        rounding = self.final_rounding(output)
        if (loop := block_loop(np.broadcast_shapes(a.shape, b.shape))) is not None:
            unit = Unit(
                k=self.k,
                fraction_bits=self.fraction_bits,
                floor=floor,
                lowest_input=self.storage.min_exponent,
                lowest_output=output.min_exponent,
                rounding=rule_for(rounding),
                rounds_factors=reading is not None,
                reading=rule_for(reading or rounding),
            )
            return chain_blocks(loop, a, b, c, unit, container(self.storage))
        if reading is not None:
            a, b = (operate("convert", (x,), reading) for x in (a, b))
        if output == BINARY32 and (found := single_chain(self, a, b, c)) is not None:
            return found
        a, b, total = (np.asarray(x, dtype=np.float64, order="C") for x in (a, b, c))
        a_exponents = exponents(a, self.storage)
        b_exponents = exponents(b, self.storage)
        with np.errstate(all="ignore"):
            for start in range(0, len(a), self.k):
                block = slice(start, start + self.k)
                # 1. Multiply.
                products = a[block] * b[block]
                # 2. Line up.
                largest = (a_exponents[block] + b_exponents[block]).max(axis=0)
                largest = np.maximum(np.maximum(largest, exponents(total, output)), floor)
                total = cut_and_add(products, total, largest - self.fraction_bits, rounding)
        return total


def plain_chain(core: TensorCore, a: Sequence[float], b: Sequence[float], c: float, output: Format) -> float:
    """c plus the dot product of a and b. They hold values of `core.storage`, and c is a value of `output`."""
    factors = list(zip(a, b, strict=True))
    accumulator = c
    for start in range(0, len(factors), core.k):
        accumulator = _plain_block(core, factors[start : start + core.k], accumulator, output)
    return accumulator


def _plain_block(core: TensorCore, factors: list[tuple[float, float]], accumulator: float, output: Format) -> float:
    """The five steps, on one block."""
    # 1. Multiply. Factors have at most 24 bits, so a float holds each product exactly.
    terms = [x * y for x, y in factors] + [accumulator]

    # 2. Line up. Zeros take no part.
    term_exponents = [exponent_of(x, core.storage) + exponent_of(y, core.storage) for x, y in factors if x and y]
    if accumulator:
        term_exponents.append(exponent_of(accumulator, output))
    largest = max([core.floor_for(output), *term_exponents])
    return plain_cut_and_add(terms, largest - core.fraction_bits, core.final_rounding(output))


def plain_cut_and_add(terms: list[float], last_bit: int, rounding: Arithmetic) -> float:
    """Steps 3 to 5, on terms that keep their bits down to 2**last_bit."""
    if not all(map(math.isfinite, terms)):
        return sum(terms)  # Infinities and NaN follow IEEE 754.

    # 3. Cut each term to a whole number of units.
    unit = Fraction(2) ** last_bit
    units = [math.trunc(Fraction(term) / unit) for term in terms]

    # 4. Add.
    exact = sum(units) * unit

    # 5. Round.
    if abs(exact) >= OVERFLOW:
        return math.copysign(math.inf, exact)
    rounded = to_float(round_fraction(exact, rounding).bits, rounding.format)
    return rounded + 0.0  # A zero result is +0.


def exponent_of(value: float, fmt: Format) -> int:
    """The exponent of a value's leading bit. A subnormal or a zero has that of the smallest normal number."""
    return max(math.frexp(value)[1] - 1, fmt.min_exponent) if value else fmt.min_exponent


def exponents(values: Array, fmt: Format) -> Array:
    """`exponent_of` of each value. Zeros, infinities and NaN take no part."""
    exponent = np.maximum(np.frexp(values)[1] - 1, fmt.min_exponent)
    return np.where((values == 0) | ~np.isfinite(values), ABSENT, exponent).astype(np.int16)


def cut_and_add(terms: Array, accumulator: Array, last_bit: Array, rounding: Arithmetic) -> Array:
    """`plain_cut_and_add` along the first axis of `terms`, which it overwrites. Everything is float64."""
    # 3. Cut, by scaling the last bit kept to 1.
    scale = np.ldexp(1.0, -last_bit.astype(np.int32))
    terms *= scale
    np.trunc(terms, out=terms)
    # 4. Add.
    exact = (terms.sum(axis=0) + np.trunc(accumulator * scale)) / scale
    # 5. Round.
    exact = np.where(np.abs(exact) >= OVERFLOW, exact * np.inf, exact)
    return operate("convert", (exact,), rounding).astype(np.float64) + 0.0  # A zero result is +0.


def emulated_chain(core: TensorCore, a: Array, b: Array, c: Array, output: Format) -> Array:
    """8-bit `mma.sync` on Hopper and Blackwell, which runs on the binary16 `core`.

    Each 32 products make two blocks, chained from zero: products 0, 1, 4, 5 and so on, then 2, 3, 6, 7 and so
    on. An ordinary addition then joins the accumulator.
    """
    total = np.asarray(c, dtype=np.float64)
    for start in range(0, len(a), _MMA_DEPTH):
        index = np.arange(start, min(start + _MMA_DEPTH, len(a)))
        part = np.zeros(total.shape)
        for half in (index[index % 4 < 2], index[index % 4 >= 2]):
            part = core.chain(a[half], b[half], part, output)
        total = operate("add", (total, part), Arithmetic(output))
    return total
