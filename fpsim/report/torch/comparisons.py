"""The text of `fpsim audit --against`."""

from __future__ import annotations

from typing import TYPE_CHECKING

from fpsim.report.formatting import elided, first_rows, labelled, number, paragraph, plural

if TYPE_CHECKING:
    from fpsim.torch.comparison.differences import Difference, RunComparison

_LISTED = 8
MODULE_WIDTH = 44
_CAUSES = {
    "weights": "their weights differ",
    "inputs": "their inputs differ",
    "random": "their random draws differ",
    "arguments": "an operation is given other arguments",
    "program": "they run different operations",
    "arithmetic": "their arithmetic differs",
}


def module_name(module: str) -> str:
    """A bare number, as `nn.Sequential` names its layers, would not read as a name."""
    return f"module {module}" if module.isdigit() else module or "(top level)"


def headline(comparison: RunComparison) -> str:
    """Why the runs differ, in one sentence."""
    leading = comparison.difference
    if leading is None:
        apart = any(gap.size for gap in comparison.gaps)
        return "The runs differ, for no cause that was captured" if apart else "Every result compared has the same bits"
    where = f"in {module_name(leading.module)}" if leading.module else "at the top level"
    if leading.harmless:
        return f"The runs differ only by rounding, first {where}"
    return f"The runs diverge {where}: {_CAUSES[leading.cause]}"


def _gap(difference: Difference) -> str:
    if difference.gap is None:
        return "not measured"
    return number(difference.gap, 2) + (", which is rounding" if difference.harmless else "")


def _rows(difference: Difference) -> list[tuple[str, str]]:
    where = f"{difference.op} in {module_name(difference.module)} ({difference.phase}, step {difference.step})"
    return [("cause", f"{difference.cause}. {difference.detail}"), ("where", where), ("gap", _gap(difference))]


def difference_text(difference: Difference) -> str:
    """One difference, with its size and its fix."""
    return "\n".join(labelled([*_rows(difference), ("fix", difference.fix)]))


def _other_lines(comparison: RunComparison) -> list[str]:
    """The very first difference if it does not lead, and then the rest, with rounding last."""
    first, leading = comparison.differences[0], comparison.difference
    lines = []
    if first is not leading:
        lines += ["", "The first difference comes earlier, and matters less", *labelled(_rows(first))]
    others = [each for each in comparison.differences if each is not first and each is not leading]
    others.sort(key=lambda each: each.harmless)
    listed = [
        (each.cause, elided(module_name(each.module), MODULE_WIDTH), each.phase, f"gap {_gap(each)}") for each in others
    ]
    if listed:
        lines += ["", "Other differences, whose gaps include what came before", *first_rows(listed, _LISTED)]
    return lines


def comparison_text(comparison: RunComparison) -> str:
    """The difference that matters, the first one, the rest, and what was left out."""
    lines = paragraph(headline(comparison))
    if comparison.difference is not None:
        lines += [difference_text(comparison.difference), *_other_lines(comparison)]
    run = comparison.run
    summary = f"Compared {plural(comparison.compared, 'operation')} with a run of PyTorch {run['torch']} on "
    summary += f"{run['device']}, whose own verdict is {run['verdict']}."
    if comparison.difference is not None:
        summary += " A gap is the norm of the difference over the norm of the result."
    lines += ["", *paragraph(summary)]
    for note in comparison.notes:
        lines += paragraph(f"note: {note}")
    return "\n".join(lines)
