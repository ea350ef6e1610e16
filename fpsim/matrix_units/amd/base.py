"""What AMD's matrix cores share.

Like a tensor core, each takes the products of a dot product k at a time, and adds such a *block* to an accumulator.
The accumulator is always binary32, and a last block that is short is filled with +0. How a block is added differs
with each design, which states it twice: `plain_block` is the specification, in exact arithmetic on one dot product,
and `block` is what runs, on arrays. They are tested against each other bit for bit.
"""

from __future__ import annotations

import math
from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass, field
from fractions import Fraction
from typing import Any, ClassVar

import numpy as np

from fpsim.array.containers import Array
from fpsim.ieee.arithmetic import Arithmetic
from fpsim.ieee.formats import BINARY32, Format, as_format
from fpsim.ieee.numbers import to_float
from fpsim.ieee.rounding import round_fraction
from fpsim.matrix_units.tensor_core import exponent_of

# The exponent that stands for a block with no products. It is below that of any product's last bit.
NO_EXPONENT = -400
MIN_NORMAL = float(BINARY32.min_normal)


@dataclass(frozen=True)
class MatrixCore(ABC):
    """How one AMD device multiplies one input format.

    With `flushes_inputs`, a subnormal factor counts as zero. "hardware" evidence counts only as "source" past
    `recorded_depth` products.
    """

    design: str = field(init=False)
    storage: Any
    k: int
    evidence: str = "source"
    flushes_inputs: bool = False
    recorded_depth: int | None = None
    emulated_mma: ClassVar[bool] = False

    def __post_init__(self) -> None:
        object.__setattr__(self, "design", type(self).__name__.lower())
        object.__setattr__(self, "storage", as_format(self.storage))

    def evidence_for(self, depth: int, output: Format) -> str:
        """The evidence for a chain of `depth` products."""
        too_deep = self.recorded_depth is not None and depth > self.recorded_depth
        return "source" if too_deep else self.evidence

    @property
    @abstractmethod
    def roundings(self) -> int:
        """A block errs by at most this many binary32 roundings of its terms' total size, flushing apart."""

    @abstractmethod
    def plain_block(self, a: list[float], b: list[float], c: float) -> float:
        """c plus k products."""

    @abstractmethod
    def block(self, a: Array, b: Array, c: Array) -> Array:
        """`plain_block` along the first axis of a and b. Everything is float64."""

    def plain_chain(self, a: Sequence[float], b: Sequence[float], c: float) -> float:
        """c plus the dot product of a and b, which hold values of `storage`."""
        padding = [0.0] * (-len(a) % self.k)
        left, right = [*a, *padding], [*b, *padding]
        for start in range(0, len(left), self.k):
            c = self.plain_block(left[start : start + self.k], right[start : start + self.k], c)
        return c

    def chain(self, a: Array, b: Array, c: Array, output: Format = BINARY32) -> Array:
        """`plain_chain` along the first axis of a and b. The other axes broadcast."""
        assert output == BINARY32
        total = np.asarray(c, dtype=np.float64)
        with np.errstate(all="ignore"):
            for start in range(0, len(a), self.k):
                total = self.block(self._factors(a, start), self._factors(b, start), total)
        return total

    def _factors(self, values: Array, start: int) -> Array:
        """One input's part in the block at `start`."""
        part = np.asarray(values[start : start + self.k], dtype=np.float64)
        if len(part) == self.k:
            return part
        return np.concatenate([part, np.zeros((self.k - len(part), *part.shape[1:]))])


def largest_product_exponent(a: list[float], b: list[float], fmt: Format) -> int:
    """A product's exponent is the sum of its factors'. Zeros take no part."""
    found = [exponent_of(x, fmt) + exponent_of(y, fmt) for x, y in zip(a, b, strict=True) if x and y]
    return max(found, default=NO_EXPONENT)


def nearest(value: Fraction, fmt: Format = BINARY32) -> float:
    """A rational number rounded to nearest-even."""
    return to_float(round_fraction(value, Arithmetic(fmt)).bits, fmt)


def flushed(value: float, fmt: Format = BINARY32) -> float:
    """A zero of the same sign in place of a subnormal."""
    return math.copysign(0.0, value) if abs(value) < float(fmt.min_normal) else value


def single(values: Array) -> Array:
    """`nearest` on exact float64 values, which is the host's own conversion."""
    return np.asarray(values, dtype=np.float32).astype(np.float64)
