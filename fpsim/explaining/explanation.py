"""`explain`: what a number or an expression becomes in an arithmetic, and why."""

from __future__ import annotations

import math
import operator
from dataclasses import dataclass, field
from fractions import Fraction
from functools import reduce
from typing import Any

from fpsim import rng
from fpsim.errors import InputError, quoted
from fpsim.explaining.expressions import Instruction, compile_expression
from fpsim.explaining.steps import Step, evaluate, flag_names, true_value
from fpsim.ieee.arithmetic import ROUNDINGS, Arithmetic, as_arithmetic
from fpsim.ieee.decimals import approximate, exact_text
from fpsim.ieee.formats import Format
from fpsim.ieee.literals import as_literal, match_literal
from fpsim.ieee.rounding import NO_FLAGS, Flags
from fpsim.printing import prints_as
from fpsim.strict_json import SCHEMA, json_number, json_value


@prints_as("explanations.explanation_text")
@dataclass(frozen=True)
class Explanation:
    """A stored value and the roundings that led to it.

    `exact` is the input's value with no rounding, or None where it has no finite one. `modes` holds the
    pattern that each rounding mode gives.
    """

    input: str
    arithmetic: Arithmetic
    seed: int
    bits: int
    flags: Flags
    exact: Fraction | None = field(repr=False)
    steps: tuple[Step, ...] = field(repr=False)
    modes: dict[str, int] = field(repr=False)

    @property
    def value(self) -> Fraction | float:
        """The stored value, exactly."""
        return self.arithmetic.format.decode(self.bits)

    @property
    def error(self) -> Fraction | None:
        """The stored value minus the exact one."""
        value = self.value
        return None if self.exact is None or isinstance(value, float) else value - self.exact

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
        irrational = any(step.operation == "sqrt" for step in self.steps)

        def pattern(bits: int | None) -> dict[str, Any] | None:
            return None if bits is None else {"value": json_value(bits, fmt), "bits": fmt.hex(bits)}

        exact = None
        if self.exact is not None:
            exact = approximate(self.exact, 100) if irrational else exact_text(self.exact)
        return {
            "schema": SCHEMA,
            "value": json_value(self.bits, fmt),
            "bits": fmt.hex(self.bits),
            "settings": {"input": self.input, **self.arithmetic.to_dict(), "seed": self.seed},
            "class": fmt.classify(self.bits),
            "fields": {"sign": sign, "exponent": exponent, "fraction": fraction},
            "flags": flag_names(self.flags),
            "stored": "-0" if self.bits == fmt.sign_bit else exact_text(self.value),
            "exact": exact,
            "error": json_number(self.error),
            "relative_error": json_number(self.relative_error),
            "ulps": json_number(self.ulps),
            "spacing": json_number(self.spacing),
            "below": pattern(fmt.next_down(self.bits)),
            "above": pattern(fmt.next_up(self.bits)),
            "modes": {mode: pattern(bits) for mode, bits in self.modes.items()},
            "steps": [step.to_dict() for step in self.steps],
        }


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


def _program(source: object) -> list[Instruction]:
    if isinstance(source, str):
        literal = match_literal(source)
        return compile_expression(source) if literal is None else [Instruction("literal", source.strip(), literal)]
    literal = as_literal(source)
    text = "-0" if literal.negative and not literal.magnitude else exact_text(literal.value)
    return [Instruction("literal", text, literal)]


def explain(
    text_or_number: object = None, *, arithmetic: Any = "binary32", seed: int = 0, bits: int | str | None = None
) -> Explanation:
    """Explain a number, an expression such as "(1e8 + 1) - 1e8", or with `bits=` a bit pattern.

    Text is read exactly. A Python float is the binary64 value that it already holds.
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
    program = _program(text_or_number)
    steps = evaluate(program, resolved, seed)
    modes = {}
    for mode in ROUNDINGS:
        try:
            modes[mode] = evaluate(program, resolved.replace(rounding=mode), seed)[-1].bits
        except InputError:
            continue  # This mode leads to a NaN, in a format that has none.
    flags = reduce(operator.or_, (step.flags for step in steps))
    text = " ".join(text_or_number.split()) if isinstance(text_or_number, str) else program[0].text
    return Explanation(text, resolved, seed, steps[-1].bits, flags, true_value(program), tuple(steps), modes)
