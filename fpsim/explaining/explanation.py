"""`explain`: what a number or an expression becomes in an arithmetic, and why."""

from __future__ import annotations

import math
import operator
from dataclasses import dataclass, field, replace
from fractions import Fraction
from functools import reduce
from typing import Any

from fpsim import rng
from fpsim.errors import InputError, quoted
from fpsim.explaining.expressions import COMPARISONS, Expression, Instruction, compile_expression
from fpsim.explaining.steps import Step, evaluate, flag_names
from fpsim.explaining.true_values import IRRATIONAL, known_error, true_difference, true_value
from fpsim.ieee.arithmetic import ROUNDINGS, Arithmetic, as_arithmetic
from fpsim.ieee.decimals import approximate, exact_text
from fpsim.ieee.formats import BINARY64, Format
from fpsim.ieee.literals import as_literal, match_literal
from fpsim.ieee.rounding import NO_FLAGS, Flags
from fpsim.printing import prints_as
from fpsim.strict_json import SCHEMA, json_number, json_value


@dataclass(frozen=True)
class ExplainedComparison:
    """Whether a comparison holds: in the arithmetic, in binary64, and with no rounding where that is known."""

    symbol: str
    right: Explanation
    holds: bool
    in_binary64: bool
    exactly: bool | None
    binary64_sides: tuple[int, int]

    def to_dict(self) -> dict[str, Any]:
        """The comparison as strict JSON."""
        answers = {"holds": self.holds, "in_binary64": self.in_binary64, "exactly": self.exactly}
        return {"symbol": self.symbol, **answers, "right": self.right.to_dict()}


@prints_as("explanations.explanation_text")
@dataclass(frozen=True)
class Explanation:
    """A stored value and the roundings that led to it.

    `exact` is the input's value with no rounding, or None where it has no finite one. `modes` holds the
    pattern that each rounding mode gives. For a comparison these describe the left side, and `comparison` the rest.
    """

    input: str
    arithmetic: Arithmetic
    seed: int
    bits: int
    flags: Flags
    exact: Fraction | None = field(repr=False)
    steps: tuple[Step, ...] = field(repr=False)
    modes: dict[str, int] = field(repr=False)
    comparison: ExplainedComparison | None = field(default=None, repr=False)

    @property
    def value(self) -> Fraction | float:
        """The stored value, exactly."""
        return self.arithmetic.format.decode(self.bits)

    @property
    def error(self) -> Fraction | None:
        """The stored value minus the exact one."""
        return known_error(self.value, self.exact, _irrational(self))

    @property
    def relative_error(self) -> Fraction | None:
        """The error over the size of the exact value."""
        return self.error / abs(self.exact) if self.error is not None and self.exact else None

    @property
    def ulps(self) -> Fraction | None:
        """The error in units of the spacing at the exact value."""
        if self.error is None or self.exact is None:
            return None
        return self.error / self.arithmetic.format.ulp(self.exact)

    @property
    def spacing(self) -> Fraction | None:
        """One unit in the last place of the stored value."""
        return None if isinstance(self.value, float) else self.arithmetic.format.ulp(self.value)

    def to_dict(self) -> dict[str, Any]:
        """Everything that `fpsim explain` shows, as strict JSON."""
        fmt = self.arithmetic.format
        sign, exponent, fraction = fmt.fields(self.bits)

        def pattern(bits: int | None) -> dict[str, Any] | None:
            return None if bits is None else {"value": json_value(bits, fmt), "bits": fmt.hex(bits)}

        exact = None
        if self.exact is not None:
            exact = approximate(self.exact, 100) if _irrational(self) else exact_text(self.exact)
        return {
            "schema": SCHEMA,
            "value": json_value(self.bits, fmt),
            "bits": fmt.hex(self.bits),
            "settings": {"input": self.input, **self.arithmetic.to_dict(), "seed": self.seed},
            "class": fmt.classify(self.bits),
            "fields": {"sign": sign, "exponent": exponent, "fraction": fraction},
            "flags": flag_names(self.flags),
            "stored": "-0" if self.bits == fmt.negative_zero_bits else exact_text(self.value),
            "exact": exact,
            "error": json_number(self.error),
            "relative_error": json_number(self.relative_error),
            "ulps": json_number(self.ulps),
            "spacing": json_number(self.spacing),
            "below": pattern(fmt.next_down(self.bits)),
            "above": pattern(fmt.next_up(self.bits)),
            "modes": {mode: pattern(bits) for mode, bits in self.modes.items()},
            "steps": [step.to_dict() for step in self.steps],
            "comparison": self.comparison and self.comparison.to_dict(),
        }


def _irrational(explanation: Explanation) -> bool:
    """Whether the exact value may have been cut off."""
    return any(step.operation in IRRATIONAL for step in explanation.steps)


def _pattern(bits: int | str, fmt: Format) -> int:
    try:
        if isinstance(bits, str):
            text = bits.strip().lower().replace(" ", "")
            binary = len(text) > (fmt.width + 3) // 4 and not text.removeprefix("0b").strip("01")
            number = int(text, 2 if binary else 16)
        else:
            number = operator.index(bits)
    except (TypeError, ValueError):
        raise InputError(f"{quoted(bits)} is not a bit pattern; write it like 0x3dcccccd") from None
    if not 0 <= number < 2 * fmt.sign_bit:
        raise InputError(f"the pattern {quoted(bits)} does not fit the {fmt.width} bits of {fmt}")
    return number


def _expression(source: object) -> Expression:
    if isinstance(source, str):
        literal = match_literal(source)
        if literal is None:
            return compile_expression(source)
        return Expression([Instruction("literal", source.strip(), literal)])
    literal = as_literal(source)
    text = "-0" if literal.negative and not literal.magnitude else exact_text(literal.value)
    return Expression([Instruction("literal", text, literal)])


def _explained(program: list[Instruction], arithmetic: Arithmetic, seed: int, first_index: int = 0) -> Explanation:
    steps = evaluate(program, arithmetic, seed, first_index)
    modes = {}
    for mode in ROUNDINGS:
        try:
            modes[mode] = evaluate(program, arithmetic.replace(rounding=mode), seed, first_index)[-1].bits
        except InputError:
            continue  # This mode leads to a NaN, in a format that has none.
    flags = reduce(operator.or_, (step.flags for step in steps))
    exact = true_value(program)
    return Explanation(program[-1].text, arithmetic, seed, steps[-1].bits, flags, exact, tuple(steps), modes)


def _compared(expression: Expression, left: Explanation) -> ExplainedComparison | None:
    if expression.comparison is None or expression.right is None:
        return None
    right = _explained(expression.right, left.arithmetic, left.seed, len(left.steps))
    test = COMPARISONS[expression.comparison]
    difference = true_difference(expression.left, expression.right)
    exactly = None if difference is None else test(difference, 0)
    a, b = (evaluate(side, Arithmetic(BINARY64), 0)[-1] for side in (expression.left, expression.right))
    holds = test(left.value, right.value)
    return ExplainedComparison(expression.comparison, right, holds, test(a.value, b.value), exactly, (a.bits, b.bits))


def explain(
    text_or_number: object = None, *, arithmetic: Any = "binary32", seed: int = 0, bits: int | str | None = None
) -> Explanation:
    """Explain a number, an expression such as "(1e8 + 1) - 1e8", a comparison, or with `bits=` a bit pattern.

    Text is read exactly. A Python float is the binary64 value that it already holds.

    `text_or_number` is rounded in `arithmetic`, and `seed` decides a stochastic rounding. Returns an Explanation, which
    prints as `fpsim explain` does. Raises InputError for text that cannot be read.
    """
    resolved = as_arithmetic(arithmetic)
    seed = rng.check_seed(seed)
    if (text_or_number is None) == (bits is None):
        raise InputError("give one thing to explain: a number, an expression or a bit pattern")
    if bits is not None:
        pattern = _pattern(bits, resolved.format)
        value = resolved.format.decode(pattern)
        exact = Fraction(value) if isinstance(value, Fraction) or math.isfinite(value) else None
        return Explanation(resolved.format.hex(pattern), resolved, seed, pattern, NO_FLAGS, exact, (), {})
    expression = _expression(text_or_number)
    left = _explained(expression.left, resolved, seed)
    text = " ".join(text_or_number.split()) if isinstance(text_or_number, str) else left.input
    return replace(left, input=text, comparison=_compared(expression, left))
