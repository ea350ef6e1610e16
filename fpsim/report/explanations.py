"""The text of `fpsim explain`."""

from __future__ import annotations

from collections.abc import Sequence
from fractions import Fraction

from fpsim.explaining.explanation import Explanation
from fpsim.explaining.steps import Step, flag_names
from fpsim.ieee.decimals import approximate, distinguishing, exact_text, shortest
from fpsim.ieee.formats import Format, binade
from fpsim.ieee.modes import MODES
from fpsim.ieee.rounding import Flags
from fpsim.report.layout import elided, labelled, number, paragraph, plural, table

# How many bits below the last kept one a picture shows.
_TAIL = 12


def _fields(bits: int, fmt: Format) -> str:
    sign, exponent, fraction = fmt.fields(bits)
    return f"{sign} {exponent:0{fmt.exponent_bits}b} {fraction:0{fmt.fraction_bits}b}"


def _meaning(bits: int, fmt: Format) -> str:
    sign, exponent, fraction = fmt.fields(bits)
    kind = fmt.classify(bits)
    if kind == "nan":
        return "nan (quiet)" if fraction >> (fmt.fraction_bits - 1) else "nan (signalling)"
    if kind in ("zero", "infinite"):
        return f"{kind} ({'negative' if sign else 'positive'})"
    significand = approximate((exponent > 0) + fraction * fmt.epsilon, 17)
    power = f"2^({exponent} - {fmt.bias})" if exponent else f"2^{fmt.min_exponent}"
    return f"{kind}: {'-' if sign else '+'}{significand} x {power}"


def _stored(explanation: Explanation) -> str:
    return "-0" if explanation.bits == explanation.arithmetic.format.sign_bit else exact_text(explanation.value)


def _pattern(bits: int | None, fmt: Format) -> str:
    return "none" if bits is None else f"{shortest(bits, fmt)} ({fmt.hex(bits)})"


def _error(explanation: Explanation) -> str | None:
    if not explanation.error:
        return None if explanation.error is None else "none: the value is exact"
    relative = (
        "" if explanation.relative_error is None else f", {number(explanation.relative_error, signed=True)} relative"
    )
    ulps = f", {number(explanation.ulps, signed=True)} ULP" if explanation.exact else ""
    return f"{number(explanation.error, signed=True)} absolute{relative}{ulps}"


def _column(value: Fraction, top: int, last: int, fmt: Format) -> str:
    """A value's bits from 2**top down, with a bar after 2**last."""
    scaled = abs(value) / Fraction(2) ** (last - _TAIL)
    digits = f"{int(scaled):0{max(top - last, 0) + 1 + _TAIL}b}"
    kept = (
        digits[:-_TAIL]
        if len(digits) <= 2 * fmt.precision + 2 * _TAIL
        else elided(digits[:-_TAIL], 2 * fmt.precision + 20)
    )
    tail = digits[-_TAIL:] + "..." if scaled.denominator != 1 else digits[-_TAIL:].rstrip("0")
    return f"{'-' if value < 0 else '+'}{kept}|{tail}"


def _decision(step: Step, rounding: str) -> str:
    """Why a rounding went the way it did."""
    fmt = step.format
    below = step.guard_round_sticky
    if step.flags & Flags.INVALID:
        return "an invalid operation, so the result is NaN"
    if step.flags & Flags.DIVIDE_BY_ZERO:
        return "a division by zero"
    if step.flags & Flags.OVERFLOW:
        return f"beyond the largest finite number, {shortest(fmt.max_finite_bits, fmt)}: overflow"
    if not step.flags & Flags.INEXACT:
        return "exact: nothing to round"
    if below is None or step.unrounded is None:
        return f"far below the smallest positive number, {shortest(1, fmt)}: underflow"
    grown = abs(Fraction(step.value)) > abs(step.unrounded)
    if not step.value and abs(step.unrounded) >= fmt.min_subnormal:
        return "subnormal, so it is flushed to zero"
    if not any(below):
        return "exact on the operands, after flushing"
    place = "below halfway" if not below[0] else "above halfway" if any(below[1:]) else "a tie"
    to_even = ", to the even neighbour" if place == "a tie" and MODES[rounding].ties_to_even else ""
    bits = "guard {}, round {}, sticky {}".format(*below)
    return f"{bits}: {place}, so {rounding} {'adds one to the last bit' if grown else 'drops them'}{to_even}"


def _picture(step: Step) -> list[list[str]]:
    """The addends lined up, the exact result and the rounded one, with a bar where the format ends."""
    if not step.unrounded or isinstance(step.value, float):
        return []
    rows = [(f"{approximate(x, 9)}", x) for x in step.addends or ()] + [
        ("exact", step.unrounded),
        ("rounded", step.value),
    ]
    last = binade(step.format.ulp(step.unrounded))
    top = max([last + step.format.fraction_bits, *(binade(x) for _, x in rows if x)])
    return [[label, _column(x, top, last, step.format)] for label, x in rows]


def _step_lines(index: int, step: Step, rounding: str) -> list[str]:
    value = distinguishing(step.bits, step.format)
    if step.operation == "literal":
        change = "" if step.error is None else f"  (error {number(step.error, signed=True)})"
        return [f"  {index}. {elided(step.text, 40)} is stored as {elided(exact_text(step.value), 44)}{change}"]
    notes = []
    if step.shift:
        notes.append(f"the smaller operand shifts right {plural(step.shift, 'place')} to line up")
    if step.cancelled_bits > 1:
        notes.append(f"{step.cancelled_bits} leading bits cancel" if step.unrounded else "every bit cancels")
    notes.append(_decision(step, rounding))
    if step.error:
        absorbed = step.addends is not None and step.value in step.addends
        notes.append(
            f"error {number(step.error, signed=True)}" + (": the smaller operand is lost whole" if absorbed else "")
        )
    lines = [f"  {index}. {elided(step.text, 60)} = {value}", *table(_picture(step), "r", indent="     ")]
    return lines + [line for note in notes for line in paragraph(note, "     ")]


def explanation_text(explanation: Explanation) -> str:
    """One value or expression in one arithmetic."""
    arithmetic = explanation.arithmetic
    bits = explanation.bits
    steps = explanation.steps
    fmt = arithmetic.format
    lines = [f"{elided(explanation.input, 60)} in {arithmetic}", ""]
    if len(steps) > 1:
        shown = [step for step in steps if step.flags or step.operation not in ("literal", "neg")]
        lines += [line for i, step in enumerate(shown, 1) for line in _step_lines(i, step, arithmetic.rounding)] + [""]
    rows = [
        ("bits", f"{_fields(bits, fmt)}  (sign, exponent, fraction)"),
        ("hex", fmt.hex(bits)),
        ("class", _meaning(bits, fmt)),
        ("stored", elided(_stored(explanation), 1200)),
    ]
    if len(steps) > 1 and explanation.exact is not None:
        rows.append(("exact", approximate(explanation.exact, 30)))
    if steps and (error := _error(explanation)):
        rows.append(("error", error))
    if fmt.classify(bits) != "nan":
        rows += [("below", _pattern(fmt.next_down(bits), fmt)), ("above", _pattern(fmt.next_up(bits), fmt))]
    if explanation.spacing is not None:
        rows.append(("spacing", f"{number(explanation.spacing)} = 2^{binade(explanation.spacing)}, one ULP"))
    if len(steps) == 1 and (picture := _picture(steps[0])) and explanation.flags:
        rows.append(("unrounded", f"{picture[0][1]}  (bits past the bar do not fit)"))
    if len(steps) == 1:
        rows.append(("why", _decision(steps[0], arithmetic.rounding)))
    rows.append(("flags", ", ".join(flag_names(explanation.flags)) or "none"))
    lines += labelled(rows)
    if explanation.modes:
        groups: dict[int, list[str]] = {}
        for mode, pattern in explanation.modes.items():
            groups.setdefault(pattern, []).append(
                f"stochastic (seed {explanation.seed})" if MODES[mode].stochastic else mode
            )
        lines += [
            "",
            "By rounding mode",
            *labelled((_pattern(pattern, fmt), ", ".join(modes)) for pattern, modes in groups.items()),
        ]
    return "\n".join(lines)


def comparison_text(explanations: Sequence[Explanation]) -> str:
    """One input in several formats, side by side."""
    first = explanations[0]
    rows = [["format", "hex", "value", "class", "error", "ULPs", "spacing", "flags"]]
    for each in explanations:
        fmt = each.arithmetic.format
        value = shortest(each.bits, fmt) if each.bits == fmt.sign_bit else approximate(each.value, 17)
        errors = number(each.error, signed=True), number(each.ulps, signed=True), number(each.spacing)
        rows.append(
            [fmt.name, fmt.hex(each.bits), value, fmt.classify(each.bits), *errors, ",".join(flag_names(each.flags))]
        )
    fields = labelled(
        (each.arithmetic.format.name, _fields(each.bits, each.arithmetic.format)) for each in explanations
    )
    title = f"{elided(first.input, 60)}, {str(first.arithmetic).partition(', ')[2]}"
    return "\n".join([title, "", *table(rows, "llllrrr"), "", "Sign, exponent and fraction", *fields])
