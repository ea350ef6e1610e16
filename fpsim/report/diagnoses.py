"""The text of `fpsim diagnose`."""

from __future__ import annotations

import math

from fpsim.diagnosis.findings import Diagnosis, Finding, Tolerance
from fpsim.report.layout import labelled, number, paragraph, plural

_MEANINGS = {
    "rounding": "explained by {}",
    "lower-precision": "too far off for the stated formats, but explained by {}",
    "undecided": "farther off than is usual for {}, but not impossibly far",
    "not-rounding": "too far off to come from {}",
}


def _matches(finding: Finding) -> str:
    if not finding.matches:
        return "no known order gives these bits" + (
            ", as is usual for atomics or an unlisted kernel" if finding.verdict == "rounding" else ""
        )
    devices: dict[str, list[str]] = {}
    for match in finding.matches:
        devices.setdefault(match.order + (" unfused" if match.fma is False else ""), []).append(match.device or "")
    listed = "; ".join(order + (f" on {', '.join(names)}" if all(names) else "") for order, names in devices.items())
    if finding.at and finding.chance < 1e-4:
        return listed
    odds = "more likely than not" if finding.chance > 0.5 else f"about 1 in {number(1 / max(finding.chance, 1e-9), 2)}"
    return f"{listed}  (a match on so few values could be chance: {odds})"


def _finding_lines(finding: Finding, title: str, outputs: int) -> list[str]:
    where = f" at {list(finding.at)}, the worst element" if finding.at else ""
    typed = f" +- {number(finding.width)} as typed" if finding.width else ""
    got = f"{finding.value:.9g}" if abs(finding.error) > 1e-8 * abs(finding.value) else repr(finding.value)
    error = f"{number(finding.error, signed=True)} = {number(finding.ulps, signed=True)} ULPs"
    rows = [
        ("got", got + typed + where),
        ("exact", repr(finding.exact)),
        ("error", f"{error}; that mechanism reaches {number(finding.limit)}"),
    ]
    if finding.outliers and outputs > 1:
        rows.append(("wrong", f"{finding.outliers:,} of {outputs:,} elements"))
    if (stall := finding.stall) is not None:
        stalled = f"left to right, the sum stalls at {number(stall.value, 9)} from term {stall.term:,}"
        rows.append(("stall", f"{stalled}, and {plural(stall.absorbed, 'term')} are lost whole"))
    if finding.verdict != "not-rounding":
        given = "with that precision: " if finding.verdict == "lower-precision" and finding.matches else ""
        rows.append(("same bits", given + _matches(finding)))
    if finding.verdict != "not-rounding" and math.isfinite(finding.hidden_bug):
        rows.append(
            ("blind spot", f"a bug that moves a result by less than {number(finding.hidden_bug)} could hide here")
        )
    label = "suspect" if finding.verdict == "not-rounding" else "or else"
    rows += [(label * (i == 0), suspect) for i, suspect in enumerate(finding.suspects)]
    rows.append(("fix", finding.fix))
    return [
        "",
        *paragraph(f"{title}{finding.verdict}: {_MEANINGS[finding.verdict].format(finding.mechanism)}"),
        *labelled(rows),
    ]


def finding_text(finding: Finding) -> str:
    """One result's section of a diagnosis."""
    return "\n".join(_finding_lines(finding, "", outputs=1)).lstrip()


def _tolerance_lines(tolerance: Tolerance) -> list[str]:
    rows = [
        ("simulated", f"{number(tolerance.simulated)}  (recommended: from running real orders on these inputs)"),
        ("probabilistic", f"{number(tolerance.probabilistic)}  (99% sure, if errors are independent with mean zero)"),
        ("guaranteed", f"{number(tolerance.guaranteed)}  (any order, barring overflow)"),
    ]
    return labelled(rows)


def tolerance_text(tolerance: Tolerance) -> str:
    """The tolerances of a diagnosis."""
    heading = "Test tolerance (atol) against exact; double it between two results"
    return "\n".join([heading, *_tolerance_lines(tolerance)])


def diagnosis_text(diagnosis: Diagnosis) -> str:
    """The verdict, a section for each result, and tolerances."""
    settings = diagnosis.settings
    tolerance = diagnosis.tolerance
    findings = diagnosis.findings
    outputs = math.prod(settings["shape"])
    size = plural(settings["n"], "term") + (f" for each of {outputs:,} outputs" if settings["shape"] else "")
    lines = [
        f"verdict: {diagnosis.verdict}",
        f"{settings['op']} of {size}; {settings['storage']} inputs, {settings['result_format']} result",
    ]
    for i, finding in enumerate(findings, 1):
        lines += _finding_lines(finding, f"{i}. " * (len(findings) > 1), outputs)
    heading = f"Test tolerance (atol) against exact, adding in {settings['format']}; double it between two results"
    return "\n".join([*lines, "", heading, *_tolerance_lines(tolerance)])


def overflow_text(diagnosis: Diagnosis) -> str:
    return ""
