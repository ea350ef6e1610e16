"""The ways in which finite precision moves a result, as data that a verdict can reason about and a report can name."""

from __future__ import annotations

from dataclasses import dataclass
from enum import Enum

from fpsim.ieee.arithmetic import Arithmetic
from fpsim.ieee.blocks import BlockFormat
from fpsim.ieee.formats import TF32, Format
from fpsim.ieee.modes import MODES


class Cause(Enum):
    """Where the error comes in. Each value is the phrase that names it in a report."""

    ORDER = "the order of additions in {format}"
    TENSOR_CORES = "the truncation inside tensor cores"
    SIGNS_APART = "positive and negative terms added separately in {format}"
    SPLIT = "a split product's partial sums, rounded to {format}"
    POSSIBLE_SPLIT = "partial sums rounded to {format}, if a product was split"
    OWN_FORMAT = "additions in {format}"
    OWN_INTERMEDIATES = "intermediate values rounded to {format}"
    PRINTED_INPUTS = "the digits that printing took from the inputs"
    STAGNATION = "stagnation of a {format} running sum"
    OVERFLOW = "overflow"
    INFINITE_INPUT = "an infinite input"
    NARROW_INPUTS = "inputs {rounded} to {format}"
    NARROW_INPUTS_ON_CORES = "inputs {rounded} to {format}, on tensor cores"
    BLOCK_INPUTS = "inputs quantized to {format}"
    BLOCK_INPUTS_ON_CORES = "inputs quantized to {format}, on tensor cores"
    FLUSHED_INPUTS = "subnormal {format} inputs flushed to zero"
    NARROW_RESULT = "a result rounded to {format}"
    NARROW_INPUTS_AND_RESULT = "inputs and result rounded to {format}"
    NARROW_INTERMEDIATES = "every step rounded to {format}"
    NARROW_ACCUMULATOR = "a {format} accumulator"


_NARROW_INPUTS = {
    Cause.NARROW_INPUTS,
    Cause.NARROW_INPUTS_ON_CORES,
    Cause.NARROW_INPUTS_AND_RESULT,
    Cause.FLUSHED_INPUTS,
}
_LOWER = {*_NARROW_INPUTS, Cause.NARROW_RESULT, Cause.NARROW_INTERMEDIATES, Cause.NARROW_ACCUMULATOR}
_ON_CORES = {
    Cause.TENSOR_CORES,
    Cause.NARROW_INPUTS_ON_CORES,
    Cause.NARROW_INPUTS_AND_RESULT,
    Cause.BLOCK_INPUTS_ON_CORES,
}


@dataclass(frozen=True)
class Mechanism:
    """A cause, and the format that it works in. `rounding` is how inputs get into that format, if they do.

    `blocks` is the block format that a product's factors are quantized to, if there is one. In a program with matrix
    products, narrow inputs mean those products' factors, and with `every_input` its other inputs too.
    """

    cause: Cause
    format: Format
    rounding: str = "nearest-even"
    blocks: BlockFormat | None = None
    every_input: bool = False

    def __str__(self) -> str:
        rounded = "truncated" if MODES[self.rounding].truncates else "rounded"
        return self.cause.value.format(format=self.blocks or self.format, rounded=rounded)

    @property
    def inputs(self) -> Arithmetic | None:
        """What the inputs are first rounded into, if anything."""
        if self.cause not in _NARROW_INPUTS:
            return None
        return Arithmetic(self.format, self.rounding, flush_subnormals=self.cause is Cause.FLUSHED_INPUTS)

    @property
    def on_cores(self) -> bool:
        """Whether products are added by tensor cores, which truncate."""
        return self.cause in _ON_CORES

    @property
    def lower(self) -> bool:
        """Whether it uses less precision than the user stated."""
        return self.cause in _LOWER or self.blocks is not None

    @property
    def is_tf32(self) -> bool:
        return self.format == TF32

    @property
    def narrows_additions(self) -> bool:
        return self.cause in (Cause.OWN_FORMAT, Cause.NARROW_ACCUMULATOR, Cause.POSSIBLE_SPLIT)

    @property
    def needs_its_bits(self) -> bool:
        """Whether its noise could hide a bug, so that it is allowed only where the result's bits point to it."""
        return self.cause in (Cause.SPLIT, Cause.SIGNS_APART)

    @property
    def narrows_intermediates(self) -> bool:
        return self.cause in (Cause.OWN_INTERMEDIATES, Cause.NARROW_INTERMEDIATES)

    @property
    def narrows_result(self) -> bool:
        return self.cause in (Cause.NARROW_RESULT, Cause.NARROW_INPUTS_AND_RESULT, Cause.SPLIT)
