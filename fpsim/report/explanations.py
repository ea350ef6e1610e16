"""The text of `fpsim explain`."""

from __future__ import annotations

import re
from collections.abc import Sequence
from fractions import Fraction

from fpsim.explaining.explanation import ExplainedComparison, Explanation
from fpsim.explaining.steps import Step, flag_names
from fpsim.ieee.decimals import apart, approximate, decimal_digits, distinguishing, exact_text, shortest
from fpsim.ieee.formats import BINARY64, Format, binade
from fpsim.ieee.modes import MODES
from fpsim.ieee.rounding import Flags
from fpsim.report.formatting import elided, labelled, number, paragraph, plural, table
from fpsim.report.terms import digits_kept, terms_lines

# How many bits below the last kept one a picture shows.
_TAIL = 12
# The formats whose patterns people most often paste, by their number of hexadecimal digits.
_USUAL_FORMATS = {4: "binary16", 8: "binary32", 16: "binary64"}


def _fields(bits: int, fmt: Format) -> str:
    sign, exponent, fraction = fmt.fields(bits)
    return f"{sign} {exponent:0{fmt.exponent_bits}b} {fraction:0{fmt.fraction_bits}b}"


def _field_rows(bits: int, fmt: Format) -> list[tuple[str, str]]:
    """What the three fields say, and the number that they make."""
    sign, exponent, fraction = fmt.fields(bits)
    kind = fmt.classify(bits)
    if kind == "nan":
        quiet = bits == fmt.nan_bits or fraction >> (fmt.fraction_bits - 1)
        return [("class", f"nan ({'quiet' if quiet else 'signalling'}): this pattern is reserved for it")]
    side = "negative" if sign else "positive"
    if kind in ("zero", "infinite"):
        reason = "the exponent is all zeros" if kind == "zero" else "the exponent is all ones"
        return [("class", f"{kind} ({side}): {reason}, and the fraction is 0")]
    mantissa = approximate((exponent > 0) + fraction * fmt.epsilon, 17)
    power = exponent - fmt.bias if exponent else fmt.min_exponent
    biased = f"{exponent}, less a bias of {fmt.bias} that lets powers be negative, gives 2^{power}"
    hidden = "follows a hidden 1 that is not stored" if exponent else "has no hidden 1 before it"
    binary = elided(f"{int(exponent > 0)}.{fraction:0{fmt.fraction_bits}b}", 60)
    return [
        ("sign", f"{sign} means {side}"),
        ("exponent", biased if exponent else f"all zeros stands for the lowest power, 2^{power}"),
        ("fraction", f"{hidden}: {binary} in binary"),
        ("", f"that is {mantissa}, the mantissa (or significand)"),
        ("class", f"{kind}: {'-' if sign else '+'}{mantissa} x 2^{power}"),
    ]


def _stored(explanation: Explanation) -> str:
    negative_zero = explanation.bits == explanation.arithmetic.format.negative_zero_bits
    return "-0" if negative_zero else exact_text(explanation.value)


def _pattern(bits: int | None, explanation: Explanation) -> str:
    fmt = explanation.arithmetic.format
    return "none" if bits is None else f"{distinguishing(bits, fmt, explanation.exact)} ({fmt.hex(bits)})"


def _error(explanation: Explanation) -> str | None:
    if not explanation.error:
        return None if explanation.error is None else "none: the value is exact"
    share = explanation.relative_error
    relative = "" if share is None else f", {number(share, signed=True)} relative"
    if share is not None and abs(share) >= 1:
        return f"{number(explanation.error, signed=True)} absolute{relative}: no digit is right"
    ulps = f", {number(explanation.ulps, signed=True)} ULP" if explanation.exact else ""
    return f"{number(explanation.error, signed=True)} absolute{relative}{ulps}"


def _column(value: Fraction, top: int, last: int, fmt: Format) -> str:
    """A value's bits from 2**top down, with a bar after 2**last."""
    scaled = abs(value) / Fraction(2) ** (last - _TAIL)
    digits = f"{int(scaled):0{max(top - last, 0) + 1 + _TAIL}b}"
    kept = digits[:-_TAIL]
    if len(kept) > 2 * fmt.precision + _TAIL:
        kept = elided(kept, 2 * fmt.precision + 20)
    tail = digits[-_TAIL:] + "..." if scaled.denominator != 1 else digits[-_TAIL:].rstrip("0")
    return f"{'-' if value < 0 else '+'}{kept}|{tail}"


def _decision(step: Step, rounding: str) -> str:
    """Why a rounding went the way it did."""
    fmt = step.format
    below = step.guard_round_sticky
    if step.flags & Flags.INVALID:
        return "an invalid operation, so the result is NaN"
    if step.flags & Flags.DIVIDE_BY_ZERO:
        return "a division by zero" if step.operation == "div" else "a pole of the function, so the result is infinite"
    if step.flags & Flags.OVERFLOW:
        return f"beyond the largest finite number, {shortest(fmt.max_finite_bits, fmt)}: overflow"
    if not step.flags & Flags.INEXACT:
        return "exact: nothing to round"
    if below is None or step.unrounded is None:
        if not step.flags & Flags.UNDERFLOW:
            return "inexact"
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
    rows = [(approximate(x, max(decimal_digits(step.format), 9)), x) for x in step.addends or ()]
    rows += [("exact", step.unrounded), ("rounded", step.value)]
    last = binade(step.format.ulp(step.unrounded))
    top = max([last + step.format.fraction_bits, *(binade(x) for _, x in rows if x)])
    return [[label, _column(x, top, last, step.format)] for label, x in rows]


def _step_lines(index: int, step: Step, fmt: Format, rounding: str) -> list[str]:
    value = distinguishing(step.bits, step.format, step.unrounded)
    if not step.operands:
        change = "" if step.error is None else f"  (error {number(step.error, signed=True)})"
        where = "" if step.format == fmt else f" in {step.format}"
        return [f"  {index}. {elided(step.text, 40)} is stored{where} as {elided(exact_text(step.value), 44)}{change}"]
    notes = []
    if step.shift:
        notes.append(f"the smaller operand shifts right {plural(step.shift, 'place')} to line up")
    if step.cancelled_bits > 1:
        notes.append(f"{step.cancelled_bits} leading bits cancel" if step.unrounded else "every bit cancels")
    notes.append(_decision(step, rounding))
    if step.error:
        absorbed = step.addends is not None and step.value in step.addends
        lost = ": the smaller operand is lost whole" if absorbed else ""
        notes.append(f"error {number(step.error, signed=True)}{lost}")
    lines = [f"  {index}. {elided(step.text, 60)} = {value}", *table(_picture(step), "r", indent="     ")]
    return lines + [line for note in notes for line in paragraph(note, "     ")]


def _steps_lines(steps: Sequence[Step], explanation: Explanation) -> list[str]:
    fmt, rounding = explanation.arithmetic.format, explanation.arithmetic.rounding
    shown = [step for step in steps if step.flags or step.operation not in ("literal", "neg")]
    lines = [line for i, step in enumerate(shown, 1) for line in _step_lines(i, step, fmt, rounding)]
    return [*lines, ""] if lines else []


def _bits_hint(explanation: Explanation) -> list[str]:
    """A whole hexadecimal number may have been meant as a pattern."""
    text = explanation.input
    if not explanation.steps or not re.fullmatch("0x[0-9a-f]+", text, re.IGNORECASE):
        return []
    fmt = explanation.arithmetic.format
    digits = len(text) - len("0x")
    name = fmt.spelling if len(text) == len(fmt.hex(0)) else _USUAL_FORMATS.get(digits, fmt.spelling)
    flag = "" if name == "binary32" else f" --format {name}"
    command = f"fpsim explain --bits {elided(text, 70)}{flag}"
    return ["", "That was read as a whole number in hexadecimal. To read it as a bit pattern:", f"  {command}"]


def _truth(holds: bool | None) -> str:
    return "not known" if holds is None else str(holds).lower()


def _gap(a: Fraction, b: Fraction, fmt: Format) -> str:
    """How far apart two values are. ULPs mean something only where the values are of one size."""
    gap = abs(a - b)
    if gap == (ulp := min(fmt.ulp(a), fmt.ulp(b))):
        return f"{number(gap)}, or 1 ULP: they are neighbours"
    return f"{number(gap)}, or {number(gap / ulp)} ULPs" if gap < min(abs(a), abs(b)) else number(gap)


def _comparison_lines(left: Explanation, comparison: ExplainedComparison) -> list[str]:
    """Both sides' roundings, the two values that are compared, and the answer here, exactly and in binary64."""
    right = comparison.right
    fmt = left.arithmetic.format
    rows = [("left", _pattern(left.bits, left)), ("right", _pattern(right.bits, right))]
    if isinstance(left.value, Fraction) and isinstance(right.value, Fraction) and left.value != right.value:
        rows.append(("gap", _gap(left.value, right.value, fmt)))
    if "nan" in (fmt.classify(left.bits), fmt.classify(right.bits)):
        rows.append(("why", "a NaN is unordered, so every comparison with it is false, except !="))
    rows += [("result", _truth(comparison.holds)), ("with no rounding", _truth(comparison.exactly))]
    a, b = (shortest(bits, BINARY64) for bits in comparison.binary64_sides)
    rows.append(("in binary64", f"{_truth(comparison.in_binary64)}, as with Python's floats: {a} against {b}"))
    title = f"{elided(left.input, 60)} is {_truth(comparison.holds)} in {left.arithmetic}"
    lines = [title, "", *_steps_lines([*left.steps, *right.steps], left), *labelled(rows)]
    return lines + terms_lines(lines)


def _modes_lines(explanation: Explanation) -> list[str]:
    """Each value that some rounding mode gives, and which modes do."""
    groups: dict[int, list[str]] = {}
    for mode, pattern in explanation.modes.items():
        name = f"stochastic (seed {explanation.seed})" if MODES[mode].stochastic else mode
        groups.setdefault(pattern, []).append(name)
    rows = [(_pattern(pattern, explanation), ", ".join(modes)) for pattern, modes in groups.items()]
    return ["", "By rounding mode", *labelled(rows)] if rows else []


def _opening(explanation: Explanation) -> list[str]:
    """For one number of ordinary size: how the format stores it, and why it fits or does not."""
    fmt, exact = explanation.arithmetic.format, explanation.exact
    literal = [step.operation for step in explanation.steps] == ["literal"]
    if not literal or exact is None or fmt.classify(explanation.bits) != "normal" or explanation.flags & ~Flags.INEXACT:
        return []
    text = (
        f"A number is stored as a sign, a mantissa between 1 and 2, and a power of two to multiply it by. {fmt} has "
        f"room for {plural(fmt.precision, 'binary digit')} of mantissa, or {digits_kept(fmt)} in decimal."
    )
    if not explanation.flags:
        return [*paragraph(f"{text} This number fits."), ""]
    endless = exact.denominator & (exact.denominator - 1) != 0
    reason = "In binary this number never ends, like 1/3 in decimal" if endless else "This number needs more"
    return [*paragraph(f"{text} {reason}, so a number beside it is stored instead."), ""]


def explanation_text(explanation: Explanation) -> str:
    """One value or expression in one arithmetic."""
    if explanation.comparison is not None:
        return "\n".join(_comparison_lines(explanation, explanation.comparison))
    arithmetic = explanation.arithmetic
    bits = explanation.bits
    steps = explanation.steps
    fmt = arithmetic.format
    lines = [f"{elided(explanation.input, 60)} in {arithmetic}", "", *_opening(explanation)]
    if len(steps) > 1:
        lines += _steps_lines(steps, explanation)
    rows = [
        ("bits", f"{_fields(bits, fmt)}  (sign, exponent, fraction)"),
        ("hex", fmt.hex(bits)),
        *_field_rows(bits, fmt),
        ("stored", elided(_stored(explanation), 1200)),
    ]
    if steps and steps[-1].operation != "literal" and explanation.exact is not None:
        rows.append(("exact", apart(explanation.exact, explanation.value, 30)))
    if steps and (error := _error(explanation)):
        rows.append(("error", error))
    if fmt.classify(bits) != "nan":
        for side, way, pattern in (("below", "down", fmt.next_down(bits)), ("above", "up", fmt.next_up(bits))):
            rows.append((side, _pattern(pattern, explanation) + f", the next number {way}" * (pattern is not None)))
    if explanation.spacing is not None:
        rows.append(("spacing", f"{number(explanation.spacing)} = 2^{binade(explanation.spacing)}, one ULP"))
    if len(steps) == 1 and (picture := _picture(steps[0])) and explanation.flags:
        rows.append(("unrounded", f"{picture[0][1]}  (bits past the bar do not fit)"))
    if len(steps) == 1:
        rows.append(("why", _decision(steps[0], arithmetic.rounding)))
    rows.append(("flags", ", ".join(flag_names(explanation.flags)) or "none"))
    lines += labelled(rows) + _modes_lines(explanation)
    return "\n".join(lines + terms_lines(lines) + _bits_hint(explanation))


def _answers_table(explanations: Sequence[Explanation]) -> list[str]:
    """A comparison's two sides and its answer, in each format."""
    rows = [["format", "left", "right", "result"]]
    for left in explanations:
        assert left.comparison is not None
        sides = [_pattern(side.bits, side) for side in (left, left.comparison.right)]
        rows.append([left.arithmetic.format.name, *sides, _truth(left.comparison.holds)])
    return table(rows)


def table_text(explanations: Sequence[Explanation]) -> str:
    """One input in several formats, side by side."""
    first = explanations[0]
    title = f"{elided(first.input, 60)}, {str(first.arithmetic).partition(', ')[2]}"
    if first.comparison is not None:
        return "\n".join([title, "", *_answers_table(explanations)])
    rows = [["format", "hex", "value", "class", "error", "ULPs", "spacing", "flags"]]
    fields = []
    for each in explanations:
        fmt = each.arithmetic.format
        value = shortest(each.bits, fmt) if each.bits == fmt.negative_zero_bits else approximate(each.value, 17)
        errors = number(each.error, signed=True), number(each.ulps, signed=True), number(each.spacing)
        flags = ",".join(flag_names(each.flags))
        rows.append([fmt.name, fmt.hex(each.bits), value, fmt.classify(each.bits), *errors, flags])
        fields.append((fmt.name, _fields(each.bits, fmt)))
    lines = [title, "", *table(rows, "llllrrr"), "", "Sign, exponent and fraction", *labelled(fields)]
    return "\n".join(lines + terms_lines(lines) + _bits_hint(first))
