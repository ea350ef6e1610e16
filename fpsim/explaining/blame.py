"""Which of an expression's roundings moved its result most.

Each step's value is carried through the later steps exactly, once rounded and once not, and the results are compared.
"""

from __future__ import annotations

from collections.abc import Sequence
from fractions import Fraction

from fpsim.explaining.steps import Step
from fpsim.explaining.true_values import real_result
from fpsim.ieee.rounding import Flags


def _consumers(steps: Sequence[Step]) -> dict[int, tuple[int, int]]:
    """For each step but the last, the step that uses its result, and as which operand."""
    consumers = {}
    stack: list[int] = []
    for index, step in enumerate(steps):
        for place in reversed(range(len(step.operands))):
            consumers[stack.pop()] = (index, place)
        stack.append(index)
    return consumers


def _carried(
    steps: Sequence[Step], consumers: dict[int, tuple[int, int]], index: int, value: Fraction | None
) -> Fraction | None:
    """The final result if step `index` gave `value` and nothing after it rounded."""
    while index in consumers:
        index, place = consumers[index]
        operands: list[Fraction | float | None] = list(steps[index].operands)
        operands[place] = value
        value = real_result(steps[index].operation, operands)
    return value


def costliest_step(steps: Sequence[Step]) -> Step | None:
    """The first step to overflow, or else the one whose rounding moves the result most. None if nothing rounded."""
    for step in steps:
        if step.flags & Flags.OVERFLOW:
            return step
    consumers = _consumers(steps)

    def harm(index: int) -> tuple[bool, Fraction]:
        step = steps[index]
        with_rounding = _carried(steps, consumers, index, Fraction(step.value))
        without = _carried(steps, consumers, index, step.unrounded)
        if with_rounding is None or without is None:
            # Above all comes a rounding that alone leaves the result with no value, as by making a divisor zero.
            return without is not None, Fraction(0)
        return False, abs(with_rounding - without)

    inexact = [i for i, step in enumerate(steps) if step.flags & Flags.INEXACT and isinstance(step.value, Fraction)]
    return steps[max(inexact, key=harm)] if inexact else None
