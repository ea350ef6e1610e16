"""What a tensor core does with a block of products.

It is not IEEE 754 addition. The products are exact and not normalised. They and the accumulator are lined
up under the largest exponent among them, and bits beyond a fixed width are cut off with no sticky bit. What
is left is added exactly and rounded once. That result is the next block's accumulator.
"""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import numpy as np

from fpsim.array.containers import Array
from fpsim.array.dispatch import operate
from fpsim.errors import InputError, quoted, unknown, whole_number
from fpsim.ieee.arithmetic import Arithmetic
from fpsim.ieee.formats import BINARY16, Format, as_format

EVIDENCE = ("model", "source", "compiled-code", "hardware")
_ABSENT = -1000


@dataclass(frozen=True)
class TensorCore:
    """How one device multiplies one input format.

    A block has `k` products. Terms keep `fraction_bits` bits below the block's largest exponent, which is
    never taken as less than `floor` (`half_floor` for a binary16 result). A binary32 result is cut toward
    zero to `precision` bits, and a binary16 one is rounded to nearest-even.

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
        for flag in ("emulated_mma", "recorded_half"):
            if not isinstance(getattr(self, flag), bool):
                raise InputError(f"{flag} must be True or False, not {quoted(getattr(self, flag))}")
        if self.emulated_mma and self.storage.width != 8:
            raise InputError(f"emulated_mma is for 8-bit inputs, not for {self.storage}")

    def evidence_for(self, depth: int, output: Format) -> str:
        """The evidence for a chain of `depth` products into `output`."""
        too_deep = self.recorded_depth is not None and depth > self.recorded_depth
        unrecorded = too_deep or (output == BINARY16 and not self.recorded_half)
        return "source" if unrecorded and self.evidence == "hardware" else self.evidence

    def final_rounding(self, output: Format) -> Arithmetic:
        """How a block's exact sum becomes the accumulator."""
        return Arithmetic(BINARY16) if output == BINARY16 else Arithmetic(Format(8, self.precision - 1), "toward-zero")


def exponents(values: Array, fmt: Format) -> Array:
    """The exponent that each value lines up by. Zeros take no part."""
    exponent = np.maximum(np.frexp(values)[1] - 1, fmt.min_exponent)
    return np.where((values == 0) | ~np.isfinite(values), _ABSENT, exponent).astype(np.int16)


def chain(core: TensorCore, a: Array, b: Array, c: Array, output: Format) -> Array:
    """c plus the sum over the first axis of a x b, a block at a time. A short last block is padded with zeros."""
    a, b, total = (np.asarray(x, dtype=np.float64) for x in (a, b, c))
    a_exponents, b_exponents = exponents(a, core.storage), exponents(b, core.storage)
    floor = core.half_floor if output == BINARY16 else core.floor
    rounding = core.final_rounding(output)
    with np.errstate(all="ignore"):
        for start in range(0, len(a), core.k):
            block = slice(start, start + core.k)
            largest = np.maximum((a_exponents[block] + b_exponents[block]).max(axis=0), exponents(total, output))
            scale = np.ldexp(1.0, core.fraction_bits - np.maximum(largest, floor).astype(np.int32))
            aligned = a[block] * b[block]
            aligned *= scale
            exact = (np.trunc(aligned, out=aligned).sum(axis=0) + np.trunc(total * scale)) / scale
            # Overflow gives infinity even though the cut is toward zero, and a zero result is +0.
            exact = np.where(np.abs(exact) >= 2.0**128, exact * np.inf, exact)
            total = operate("convert", (exact,), rounding).astype(np.float64) + 0.0
    return total


def emulated_chain(core: TensorCore, a: Array, b: Array, c: Array, output: Format) -> Array:
    """8-bit `mma.sync` on Hopper and Blackwell, which runs on the binary16 `core`.

    Each 32 products make two blocks, of indices 0 and 1 modulo 4 and then 2 and 3, chained from zero. An
    ordinary addition then joins the accumulator.
    """
    total = np.asarray(c, dtype=np.float64)
    for start in range(0, len(a), 32):
        index = np.arange(start, min(start + 32, len(a)))
        part = np.zeros(total.shape)
        for half in (index[index % 4 < 2], index[index % 4 >= 2]):
            part = chain(core, a[half], b[half], part, output)
        total = operate("add", (total, part), Arithmetic(output))
    return total
