"""Evaluate an expression one rounding at a time, keeping what each rounding saw and lost."""

from __future__ import annotations

import math
from dataclasses import dataclass
from fractions import Fraction
from typing import Any

from fpsim.explaining.expressions import Instruction
from fpsim.ieee.arithmetic import Arithmetic
from fpsim.ieee.decimals import exact_text
from fpsim.ieee.formats import Format, binade
from fpsim.ieee.literals import Literal, round_literal
from fpsim.ieee.numbers import ARITY
from fpsim.ieee.operations import operate, random_word
from fpsim.ieee.rounding import NO_FLAGS, Flags
from fpsim.strict_json import json_number, json_value

# An irrational root is carried to this many bits, far more than any format or report uses.
_ROOT_BITS = 1024
# Past this many bits an exact value is dropped, so that a long product of huge literals stays quick.
_EXACT_BITS = 200_000


@dataclass(frozen=True)
class Step:
    """One literal or operation.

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
        """What this rounding added."""
        value = self.value
        return None if self.unrounded is None or isinstance(value, float) else value - self.unrounded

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


def _root(value: Fraction) -> Fraction:
    square = value.numerator * value.denominator << 2 * _ROOT_BITS
    root = math.isqrt(square)
    return Fraction(root if root * root == square else root | 1, value.denominator << _ROOT_BITS)


def _real(operation: str, operands: list[Fraction | float | None]) -> Fraction | None:
    """The operation on real numbers."""
    x = [value for value in operands if isinstance(value, Fraction)]
    size = sum(value.numerator.bit_length() + value.denominator.bit_length() for value in x)
    if len(x) < len(operands) or size > _EXACT_BITS:
        return None
    match operation:
        case "neg":
            return -x[0]
        case "add":
            return x[0] + x[1]
        case "sub":
            return x[0] - x[1]
        case "mul":
            return x[0] * x[1]
        case "div":
            return x[0] / x[1] if x[1] else None
        case "fma":
            return x[0] * x[1] + x[2]
        case _:
            return _root(x[0]) if x[0] >= 0 else None


def _held_value(literal: Literal) -> Fraction | None:
    """A literal's value, unless it is not finite or is too far out of range to hold."""
    return literal.value if isinstance(literal.value, Fraction) and not literal.clamped else None


def _pop_operands(stack: list[Any], operation: str) -> list[Any]:
    """Take an operation's operands off the stack, in the order they were pushed."""
    count = 1 if operation == "neg" else ARITY[operation]
    operands = stack[-count:]
    del stack[-count:]
    return operands


def evaluate(program: list[Instruction], arithmetic: Arithmetic, seed: int) -> list[Step]:
    """Run a postfix program. Step i rounds with random word i."""
    fmt = arithmetic.format
    steps: list[Step] = []
    stack: list[int] = []
    for index, (operation, text, literal) in enumerate(program):
        operands: list[Fraction | float] = []
        if literal is not None:
            bits, flags = round_literal(literal, arithmetic, random_word(arithmetic, seed, index))
            unrounded = _held_value(literal)
        else:
            patterns = tuple(_pop_operands(stack, operation))
            operands = [fmt.decode(pattern) for pattern in patterns]
            unrounded = _real(operation, list(operands))
            if operation == "neg":
                bits = patterns[0] if patterns[0] == fmt.nan_bits else patterns[0] ^ fmt.sign_bit
                flags = NO_FLAGS
            else:
                bits, flags = operate(operation, patterns, arithmetic, seed, index)
        stack.append(bits)
        steps.append(Step(operation, text, tuple(operands), unrounded, bits, flags, fmt))
    return steps


def true_value(program: list[Instruction]) -> Fraction | None:
    """The expression's value with no rounding anywhere, where it has a finite one."""
    stack: list[Fraction | None] = []
    for operation, _, literal in program:
        if literal is not None:
            stack.append(_held_value(literal))
        else:
            stack.append(_real(operation, _pop_operands(stack, operation)))
    return stack[0]
