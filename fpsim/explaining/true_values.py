"""What operations and whole expressions give on the real numbers, with no rounding."""

from __future__ import annotations

import math
from collections.abc import Sequence
from fractions import Fraction
from functools import lru_cache
from typing import Any

from fpsim.explaining.expressions import CONSTANTS, Instruction
from fpsim.ieee import elementary
from fpsim.ieee.formats import binade
from fpsim.ieee.literals import Literal
from fpsim.ieee.operations import ARITY

# An irrational value is carried to this many bits, far more than any format or report uses.
BITS = 1024
# Of those, a difference is believed only within this many. Further down it may be nothing but the cut.
_TRUSTED_BITS = 900
# Past this many bits an exact value is dropped, so that a long product of huge literals stays quick.
_EXACT_BITS = 200_000
# No format reaches 2**±this. An elementary function's value out there may only stand in for a farther one.
_FAR_BINADE = 70_000
# An expression's value must come out the same to this many bits, or 100 digits, when irrationals are carried further.
_STABLE_BITS = 340
# The operations whose value can be irrational.
IRRATIONAL = frozenset(("sqrt", *elementary.FUNCTIONS, *CONSTANTS))


def _root(value: Fraction, bits: int) -> Fraction:
    square = value.numerator * value.denominator << 2 * bits
    root = math.isqrt(square)
    return Fraction(root if root * root == square else root | 1, value.denominator << bits)


@lru_cache(maxsize=1024)
def _elementary(name: str, operands: tuple[Fraction, ...], bits: int) -> Fraction | None:
    if name == "pow" and operands[1] and binade(operands[1]) > 2 * BITS:
        return None
    value = elementary.finite_value(name, list(operands), bits)
    return None if value and abs(binade(value)) > _FAR_BINADE else value


def real_result(operation: str, operands: Sequence[Fraction | float | None], bits: int = BITS) -> Fraction | None:
    """The operation on real numbers, or None where that is not a finite number of a manageable size."""
    x = [value for value in operands if isinstance(value, Fraction)]
    size = sum(value.numerator.bit_length() + value.denominator.bit_length() for value in x)
    if len(x) < len(operands) or size > _EXACT_BITS:
        return None
    match operation:
        case "neg":
            return -x[0]
        case "convert":
            return x[0]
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
        case "sqrt":
            return _root(x[0], bits) if x[0] >= 0 else None
        case "e":
            return _elementary("exp", (Fraction(1),), bits)
        case _:
            return _elementary(operation, tuple(x), bits)


def known_error(value: Fraction | float, exact: Fraction | None, irrational: bool) -> Fraction | None:
    """value - exact, unless either is not finite, or the difference may come only from cutting off an irrational."""
    if exact is None or isinstance(value, float):
        return None
    too_close = irrational and value != exact and abs(value - exact) * 2**_TRUSTED_BITS < abs(value)
    return None if too_close else value - exact


def held_value(literal: Literal) -> Fraction | None:
    """A literal's value, unless it is not finite or is too far out of range to hold."""
    return literal.value if isinstance(literal.value, Fraction) and not literal.clamped else None


def pop_operands(stack: list[Any], operation: str) -> list[Any]:
    """Take an operation's operands off the stack, in the order they were pushed."""
    count = 0 if operation in CONSTANTS else 1 if operation == "neg" else ARITY[operation]
    return [stack.pop() for _ in range(count)][::-1]


def _run(program: list[Instruction], bits: int) -> Fraction | None:
    stack: list[Fraction | None] = []
    for operation, _, literal in program:
        if literal is not None:
            stack.append(held_value(literal))
        else:
            stack.append(real_result(operation, pop_operands(stack, operation), bits))
    return stack[0]


def true_value(program: list[Instruction]) -> Fraction | None:
    """The expression's value with no rounding anywhere, where it has a finite one that can be known.

    Where irrationals cancel, as in sin(pi), what is left is only the error of cutting them off, and is not given.
    """
    value = _run(program, BITS)
    if value is None or IRRATIONAL.isdisjoint(each.operation for each in program):
        return value
    finer = _run(program, BITS + _STABLE_BITS)
    return value if finer is not None and abs(value - finer) * 2**_STABLE_BITS <= abs(finer) else None


def true_difference(left: list[Instruction], right: list[Instruction]) -> Fraction | None:
    """One expression minus another, where even its sign is known. Irrationals that agree so far may yet differ."""
    difference = true_value([*left, *right, Instruction("sub", "")])
    if difference != 0 or [(op, literal) for op, _, literal in left] == [(op, literal) for op, _, literal in right]:
        return difference
    return difference if _run(left, BITS) == _run(left, BITS + _STABLE_BITS) else None
