"""Evaluate an expression one rounding at a time, keeping what each rounding saw and lost."""

from __future__ import annotations

from dataclasses import dataclass
from fractions import Fraction
from typing import Any

from fpsim.explaining.expressions import CONSTANTS, Instruction
from fpsim.explaining.true_values import IRRATIONAL, held_value, known_error, pop_operands, real_result
from fpsim.ieee.arithmetic import Arithmetic
from fpsim.ieee.decimals import exact_text
from fpsim.ieee.formats import BINARY32, Format, binade, negated_bits
from fpsim.ieee.literals import Literal, as_literal, round_literal
from fpsim.ieee.operations import convert, operate, random_bits_for
from fpsim.ieee.rounding import NO_FLAGS, Flags
from fpsim.strict_json import json_number, json_value


@dataclass(frozen=True)
class Step:
    """One literal, constant or operation.

    `operands` are the values it was given, and `unrounded` is its exact result on them: None where that
    is not a finite number, or is too far out of range to hold.
    """

    operation: str
    text: str
    operands: tuple[Fraction | float, ...]
    unrounded: Fraction | None
    bits: int
    flags: Flags
    format: Format

    @property
    def value(self) -> Fraction | float:
        """The rounded result."""
        return self.format.decode(self.bits)

    @property
    def error(self) -> Fraction | None:
        """What this rounding added, where that is known."""
        return known_error(self.value, self.unrounded, self.operation in IRRATIONAL)

    @property
    def guard_round_sticky(self) -> tuple[int, int, int] | None:
        """The first two bits below the last one kept, and whether any later bit is set."""
        if self.unrounded is None:
            return None
        quarters = abs(self.unrounded) / self.format.ulp(self.unrounded) * 4
        guard, round_bit = divmod(int(quarters) % 4, 2)
        sticky = int(quarters.denominator != 1)
        return guard, round_bit, sticky

    @property
    def addends(self) -> tuple[Fraction, Fraction] | None:
        """The two nonzero values that an addition, subtraction or fma lines up."""
        finite = [x for x in self.operands if isinstance(x, Fraction)]
        if self.operation not in ("add", "sub", "fma") or len(finite) < len(self.operands):
            return None
        left = finite[0] * finite[1] if self.operation == "fma" else finite[0]
        right = -finite[1] if self.operation == "sub" else finite[-1]
        return (left, right) if left and right else None

    @property
    def shift(self) -> int | None:
        """How many places the smaller addend moves right to line up with the larger."""
        return None if self.addends is None else abs(binade(self.addends[0]) - binade(self.addends[1]))

    @property
    def cancelled_bits(self) -> int:
        """How many leading bits of the larger addend cancelled."""
        if self.addends is None:
            return 0
        if not self.unrounded:
            return self.format.precision
        return max(max(map(binade, self.addends)) - binade(self.unrounded), 0)

    def to_dict(self) -> dict[str, Any]:
        """The step as strict JSON."""
        guard, round_bit, sticky = self.guard_round_sticky or (None, None, None)
        return {
            "operation": self.operation,
            "text": self.text,
            "operands": [exact_text(x) for x in self.operands],
            "value": json_value(self.bits, self.format),
            "bits": self.format.hex(self.bits),
            "flags": flag_names(self.flags),
            "error": json_number(self.error),
            "shift": self.shift,
            "cancelled_bits": self.cancelled_bits,
            "guard": guard,
            "round": round_bit,
            "sticky": sticky,
        }


def flag_names(flags: Flags) -> list[str]:
    """The raised flags in lower case."""
    return [str(flag.name).lower().replace("_", "-") for flag in Flags if flag & flags]


def _literal_step(operation: str, text: str, literal: Literal, arithmetic: Arithmetic, seed: int, index: int) -> Step:
    bits, flags = round_literal(literal, arithmetic, random_bits_for(arithmetic, seed, index))
    return Step(operation, text, (), held_value(literal), bits, flags, arithmetic.format)


def _operation_step(
    operation: str, text: str, inputs: list[Step], arithmetic: Arithmetic, seed: int, index: int
) -> Step:
    fmt = arithmetic.format
    patterns = tuple(step.bits for step in inputs)
    if operation == "neg":
        bits = negated_bits(patterns[0], fmt)
        flags = NO_FLAGS
    elif operation == "convert":
        bits, flags = convert(patterns[0], inputs[0].format, arithmetic=arithmetic, seed=seed, index=index)
    else:
        bits, flags = operate(operation, patterns, arithmetic, seed, index)
    operands = tuple(step.value for step in inputs)
    return Step(operation, text, operands, real_result(operation, operands), bits, flags, fmt)


def evaluate(program: list[Instruction], arithmetic: Arithmetic, seed: int, first_index: int = 0) -> list[Step]:
    """Run a postfix program. Step i draws its random bits at index `first_index` + i."""
    steps: list[Step] = []
    stack: list[Step] = []
    for operation, text, literal in program:
        index = first_index + len(steps)
        if operation in CONSTANTS:
            step = _literal_step(operation, text, as_literal(real_result(operation, [])), arithmetic, seed, index)
        elif literal is None:
            step = _operation_step(operation, text, pop_operands(stack, operation), arithmetic, seed, index)
        elif operation == "binary32" and arithmetic.format != BINARY32:
            steps.append(_literal_step("literal", text, literal, Arithmetic(BINARY32), seed, index))
            step = _operation_step("convert", text, steps[-1:], arithmetic, seed, index + 1)
        else:
            step = _literal_step("literal", text, literal, arithmetic, seed, index)
        stack.append(step)
        steps.append(step)
    return steps
