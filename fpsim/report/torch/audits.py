"""The text of `fpsim audit`."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING

from fpsim.report.diagnoses import MEANINGS
from fpsim.report.formatting import elided, first_rows, labelled, number, paragraph, plural
from fpsim.report.torch.comparisons import MODULE_WIDTH, comparison_text, module_name

if TYPE_CHECKING:
    from fpsim.torch.audits.results import Audit, Location, OpFinding, Overflow, Underflow, Unjudged

LISTED = 10
_OUTCOMES = {
    "rounding": "within rounding",
    "exact": "exact",
    "undecided": "undecided",
    "lower-precision": "in lower precision",
    "not-rounding": "not rounding",
    "sampled": "only sampled",
    "unjudged": "not judged",
    "random": "random, whose draws one run cannot check",
}


def _location(location: Location) -> str:
    module = f" in {module_name(location.module)}" if location.module else ""
    return f"{location.op}{module} ({location.phase}, step {location.step}, operation {location.index:,})"


def _finding_lines(finding: OpFinding) -> list[str]:
    detail = finding.detail
    if detail is None:
        rows = [("verdict", f"{finding.verdict}: {finding.cause}")]
    else:
        where = f" at {list(detail.at)}" if detail.at else ""
        error = f"{number(detail.error, signed=True)} = {number(detail.ulps, signed=True)} ULPs"
        rows = [
            ("verdict", f"{finding.verdict}: {MEANINGS[finding.verdict].format(detail.mechanism)}"),
            ("got", f"{detail.value:.9g}{where} of output {finding.output}, the worst element"),
            ("exact", f"{detail.exact:.9g}"),
            ("error", f"{error}; that mechanism reaches {number(detail.limit)}"),
        ]
        if finding.cause != detail.mechanism:
            rows.append(("cause", finding.cause))
    if finding.fix:
        rows.append(("fix", finding.fix))
    return labelled(rows)


def finding_text(finding: OpFinding) -> str:
    """One operation's verdict."""
    return "\n".join([*paragraph(_location(finding)), *_finding_lines(finding)])


def _percent(share: float) -> str:
    return f"{number(100 * share)}%"


def _place(each: Location) -> tuple[str, ...]:
    module = elided(module_name(each.module), MODULE_WIDTH)
    return each.op, module, each.phase, f"step {each.step}", plural(each.calls, "call")


def _range_lines(title: str, entries: Sequence[Overflow | Underflow], amounts: Sequence[tuple[str, str]]) -> list[str]:
    """The first entry of each cause in full, with the others of that cause in a table below it."""
    groups: dict[tuple[str, str], list[int]] = {}
    for i, each in enumerate(entries):
        groups.setdefault((each.cause, each.fix), []).append(i)
    lines = []
    for (cause, fix), (first, *others) in groups.items():
        lines += ["", *paragraph(f"{'Another' if first else 'First'} {title}: {_location(entries[first])}")]
        calls = [("calls", f"{entries[first].calls:,} like this")] * (entries[first].calls > 1)
        lines += labelled([amounts[first], *calls, ("cause", cause), ("fix", fix)])
        if others:
            lines += ["Likewise", *first_rows([(*_place(entries[i]), amounts[i][1]) for i in others], LISTED)]
    return lines


def _overflow_lines(overflows: Sequence[Overflow]) -> list[str]:
    real = [each for each in overflows if not each.routine]
    amounts = [("got", f"{each.value} in {plural(each.count, 'element')}") for each in real]
    return _range_lines("overflow or NaN", real, amounts)


def _underflow_lines(underflows: Sequence[Underflow]) -> list[str]:
    return _range_lines("damaging underflow", underflows, [("lost", _percent(each.share)) for each in underflows])


def _routine_lines(overflows: Sequence[Overflow]) -> list[str]:
    rows = [_place(each) for each in overflows if each.routine]
    title = "Routine overflows, in steps that GradScaler skipped while it found its scale"
    return ["", title, *first_rows(rows, LISTED)] if rows else []


def _range_alarms(audit: Audit) -> list[str]:
    """A line each for the top of the report, since a run that only rounds can still be ruined by its range."""
    lines = []
    if audit.overflow is not None:
        lines += paragraph(f"OVERFLOW OR NAN: first in {_location(audit.overflow)}")
    if audit.underflows:
        worst = max(audit.underflows, key=lambda each: each.share)
        lines += paragraph(f"UNDERFLOW: {_percent(worst.share)} of a result is lost in {_location(worst)}")
    return lines


def _other_lines(others: Sequence[OpFinding]) -> list[str]:
    rows = [
        (each.verdict, each.op, elided(module_name(each.module), MODULE_WIDTH), each.phase, plural(each.calls, "call"))
        for each in others
    ]
    return ["", "Also not rounding", *first_rows(rows, LISTED)] if rows else []


def _unjudged_lines(title: str, unjudged: Sequence[Unjudged]) -> list[str]:
    """Every operation and reason, once."""
    groups: dict[tuple[str, str], list[Unjudged]] = {}
    for each in unjudged:
        groups.setdefault((each.op, each.reason), []).append(each)
    lines = []
    for (op, reason), group in groups.items():
        calls = plural(sum(each.calls for each in group), "call")
        module = f", first in {module_name(group[0].module)}" if group[0].module else ""
        least = min(each.share for each in group)
        share = f"; at least {number(100 * least, 2)}% of each was judged" if least else ""
        lines += [*paragraph(f"{op} ({calls}{module})", "  "), *paragraph(reason + share, "      ")]
    return ["", title, *lines] if lines else []


def _headline(audit: Audit) -> list[str]:
    comparison = audit.comparison
    has_cause = audit.first is not None or not (audit.difference is None or audit.difference.harmless)
    has_cause |= comparison is not None and bool(comparison.unseen)
    passed_in_part = not has_cause and audit.verdict == "undecided"
    qualifier = " (nothing that was judged is wrong, but not everything was judged)" * passed_in_part
    counts = ", ".join(f"{audit.counts[key]:,} {words}" for key, words in _OUTCOMES.items() if audit.counts.get(key))
    total = plural(sum(audit.counts.values()), "operation")
    lines = [f"verdict: {audit.verdict}{qualifier}", *_range_alarms(audit)]
    run = f"{total} from PyTorch {audit.run['torch']} on {audit.run['device']}" + f": {counts}" * bool(counts)
    if comparison is not None:
        lines += [comparison_text(comparison), ""]
    lines += paragraph(run if comparison is None else f"The first run has {run}.")
    if audit.incomplete:
        lines += paragraph(f"incomplete: {audit.incomplete}")
    return lines


def audit_text(audit: Audit) -> str:
    """The verdict, the first operation that is not rounding, what left its format's range, and what was left out."""
    lines = _headline(audit)
    flagged = [finding for finding in audit.findings if finding.verdict != "rounding"]
    if flagged:
        lines += ["", *paragraph(f"First operation that is not rounding: {_location(flagged[0])}")]
        lines += _finding_lines(flagged[0])
    lines += _other_lines(flagged[1:])
    lines += _overflow_lines(audit.overflows) + _underflow_lines(audit.underflows) + _routine_lines(audit.overflows)
    lines += _unjudged_lines("Not judged, so not passed", [each for each in audit.unjudged if not each.share])
    lines += _unjudged_lines("Judged in part, so not passed", [each for each in audit.unjudged if each.share])
    for note in audit.notes:
        lines += ["", *paragraph(f"note: {note}")]
    return "\n".join(lines)
