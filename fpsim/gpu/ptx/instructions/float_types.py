"""PTX's floating-point types: between bit patterns and values, with modifiers such as `.ftz` and `.sat` applied."""

from __future__ import annotations

from functools import cached_property

import numpy as np

from fpsim.array.containers import Array, container, from_bits, item_bytes, to_bits
from fpsim.gpu.ptx.instructions.forms import Spelling, select
from fpsim.ieee.arithmetic import Arithmetic
from fpsim.ieee.formats import as_format

ROUNDINGS = {"rn": "nearest-even", "rna": "nearest-away", "rz": "toward-zero", "rm": "down", "rp": "up"}
ROUNDING = "rn|rz|rm|rp"
# The bits of a register that hold a tf32. A tensor core ignores the other 13.
TF32_MASK = np.uint32(0xFFFF_E000)


class FloatType:
    """One type. `nan` is its canonical NaN, which `bits` gives for every NaN."""

    def __init__(self, name: str, nan: int) -> None:
        self.format = as_format(name)
        self.container = container(self.format)
        self.word = np.dtype(f"u{item_bytes(self.format)}")
        self.nan = self.word.type(nan)
        self.sign = self.word.type(1 << (8 * self.word.itemsize - 1))
        self.min_normal_bits = 1 << self.format.fraction_bits

    @cached_property
    def _table(self) -> Array:
        return from_bits(np.arange(2 * int(self.sign)), self.format)

    def values(self, bits: Array) -> Array:
        """The values of patterns, as float32 or float64."""
        if self.word.itemsize == self.container.itemsize:
            return bits.view(self.container)
        if self is BF16:
            return (bits.astype(np.uint32) << 16).view(np.float32)
        return self._table.take(bits)

    def bits(self, values: Array) -> Array:
        """The patterns of values of this type."""
        if self.word.itemsize == self.container.itemsize:
            bits = values.view(self.word)
        elif self is BF16:
            bits = (values.view(np.uint32) >> 16).astype(np.uint16)
        elif self is F16:
            bits = values.astype(np.float16).view(np.uint16)
        else:
            bits = to_bits(values, self.format)
        return np.where(np.isnan(values), self.nan, bits) if has_nan(values) else bits

    def flush(self, bits: Array) -> Array:
        """`.ftz`: subnormals become zeros of their sign."""
        past_zero = bits & ~self.sign
        # This wraps the zeros, which are common, out of the way.
        past_zero -= 1
        if past_zero.min() >= self.min_normal_bits - 1:
            return bits
        return select(past_zero < self.min_normal_bits - 1, bits & self.sign, bits)

    def operand(self, bits: Array, ftz: bool) -> Array:
        """The values that an instruction reads."""
        return self.values(self.flush(bits) if ftz else bits)

    def result(self, values: Array, ftz: bool, spelling: Spelling) -> Array:
        """The patterns that an instruction writes. `.sat` clamps to [0, 1], NaN to 0, and `.relu` only from below."""
        if "sat" in spelling or "relu" in spelling:
            # The host may leave -0 as it is.
            values = np.abs(np.maximum(values, 0))
        if "sat" in spelling:
            values = np.minimum(np.where(np.isnan(values), 0, values) if has_nan(values) else values, 1)
        bits = self.bits(values)
        return self.flush(bits) if ftz else bits

    def arithmetic(self, spelling: Spelling) -> Arithmetic:
        """How an instruction rounds into this type."""
        rounding = spelling.choice(ROUNDINGS, ROUNDINGS["rn"])
        return Arithmetic(self.format, rounding, saturate="satfinite" in spelling)


def has_nan(values: Array) -> bool:
    """Whether any value is a NaN, in one pass and with no temporary."""
    largest = np.maximum.reduce(values, axis=None)
    return bool(largest != largest)


F16 = FloatType("binary16", 0x7FFF)
BF16 = FloatType("bfloat16", 0x7FFF)
F32 = FloatType("binary32", 0x7FFF_FFFF)
F64 = FloatType("binary64", 0xFFF8_0000_0000_0000)
FLOAT_TYPES = {
    "f16": F16,
    "bf16": BF16,
    "f32": F32,
    "f64": F64,
    "tf32": FloatType("tf32", 0x7FFF_E000),
    "e4m3": FloatType("e4m3", 0x7F),
    "e5m2": FloatType("e5m2", 0x7F),
}


def float_type(name: str) -> FloatType:
    """The type called `name`, or that of each half of an x2 type."""
    return FLOAT_TYPES[name.removesuffix("x2")]
