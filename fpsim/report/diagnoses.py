"""The text of `fpsim diagnose`."""

from __future__ import annotations

import math
from typing import Any

from fpsim.diagnosis.findings import VERDICTS, Diagnosis, Finding, Tolerance
from fpsim.report.formatting import labelled, number, paragraph, plural

MEANINGS = {
    "rounding": "explained by {}",
    "lower-precision": "too far off for the stated formats, but explained by {}",
    "undecided": "farther off than is usual for {}, but not impossibly far",
    "not-rounding": "too far off to come from {}",
}
_WITHIN_WIDE_NOISE = "within the noise of {}, but that is too wide to rule out a bug"
# More matches than this, if they are as likely as not to be chance, say nothing about how a result was computed.
_FEW_MATCHES = 3
# Hundreds of splits are searched, so the text lists only this many matches.
_LISTED_SPLITS = 6
_LISTED_LEAVES = 6


def _matches(finding: Finding, outputs: int) -> str:
    if not finding.matches:
        return "no known order gives these bits" + (
            ", as is usual for atomics or an unlisted kernel" if finding.verdict == "rounding" else ""
        )
    splits = any(match.order.startswith("tensor-core:splits") for match in finding.matches)
    if finding.chance > 0.5 and len(finding.matches) > _FEW_MATCHES and not splits:
        return "many known orders give these bits, so they single out none"
    devices: dict[str, list[str]] = {}
    for match in finding.matches:
        devices.setdefault(match.order + (" unfused" if match.fma is False else ""), []).append(match.device or "")
    models = [order + (f" on {', '.join(names)}" if all(names) else "") for order, names in devices.items()]
    listed = "; ".join(models)
    if splits and len(models) > 1:
        more = f"; and {len(models) - _LISTED_SPLITS} more" * (len(models) > _LISTED_SPLITS)
        listed = f"{len(models)} orders that cannot be told apart here: {'; '.join(models[:_LISTED_SPLITS])}{more}"
    if finding.compared < outputs:
        listed += f"  (on a sample of {finding.compared:,} outputs)"
    if finding.at and finding.chance < 1e-4:
        return listed
    odds = "more likely than not" if finding.chance > 0.5 else f"about 1 in {number(1 / max(finding.chance, 1e-9), 2)}"
    return f"{listed}  (a match on so few values could be chance: {odds})"


def _finding_lines(finding: Finding, title: str, outputs: int) -> list[str]:
    where = f" at {list(finding.at)}, the worst element" if finding.at else ""
    where += f" of {finding.leaf}" if finding.leaf else ""
    typed = f" +- {number(finding.width)} as typed" if finding.width else ""
    got = f"{finding.value:.9g}" if abs(finding.error) > 1e-8 * abs(finding.value) else repr(finding.value)
    error = f"{number(finding.error, signed=True)} = {number(finding.ulps, signed=True)} ULPs"
    # A known order's bits may have cleared a larger error.
    reaches = (
        "usually stays within" if finding.verdict == "rounding" and abs(finding.error) > finding.limit else "reaches"
    )
    rows = [
        ("got", got + typed + where),
        ("exact", repr(finding.exact)),
        ("error", f"{error}; that mechanism {reaches} {number(finding.limit)}"),
    ]
    if finding.outliers and outputs > 1:
        rows.append(("wrong", f"{finding.outliers:,} of {outputs:,} elements"))
    if (stall := finding.stall) is not None:
        stalled = f"left to right, the sum stalls at {number(stall.value, 9)} from term {stall.term:,}"
        rows.append(("stall", f"{stalled}, and {plural(stall.absorbed, 'term')} are lost whole"))
    if finding.verdict != "not-rounding":
        given = "with that precision: " if finding.verdict == "lower-precision" and finding.matches else ""
        rows.append(("same bits", given + _matches(finding, outputs)))
    if finding.verdict != "not-rounding" and math.isfinite(finding.hidden_bug):
        rows.append(
            ("blind spot", f"a bug that moves a result by less than {number(finding.hidden_bug)} could hide here")
        )
    label = "suspect" if finding.verdict == "not-rounding" else "or else"
    rows += [(label * (i == 0), suspect) for i, suspect in enumerate(finding.suspects)]
    rows.append(("fix", finding.fix))
    for verdict in reversed(VERDICTS if finding.leaves and finding.verdict != "rounding" else ()):
        if names := [each.leaf for each in finding.leaves if each.verdict == verdict]:
            shown = ", ".join(names[:_LISTED_LEAVES]) + ", ..." * (len(names) > _LISTED_LEAVES)
            rows.append((verdict, f"{len(names):,} of {len(finding.leaves):,} leaves: {shown}"))
    within = finding.verdict == "undecided" and abs(finding.error) <= finding.limit
    meaning = (_WITHIN_WIDE_NOISE if within else MEANINGS[finding.verdict]).format(finding.mechanism)
    return ["", *paragraph(f"{title}{finding.verdict}: {meaning}"), *labelled(rows)]


def finding_text(finding: Finding) -> str:
    """One result's section of a diagnosis."""
    return "\n".join(_finding_lines(finding, "", outputs=1)).lstrip()


def _tolerance_lines(tolerance: Tolerance) -> list[str]:
    rows = [
        ("simulated", f"{number(tolerance.simulated)}  (one atol for all with rtol=0, from the noise on these inputs)")
    ]
    if math.isfinite(tolerance.probabilistic):
        assumption = "stated formats; 99% sure, if errors are independent with mean zero"
        rows.append(("probabilistic", f"{number(tolerance.probabilistic)}  ({assumption})"))
    if math.isfinite(tolerance.guaranteed):
        rows.append(("guaranteed", f"{number(tolerance.guaranteed)}  (stated formats; any order, barring overflow)"))
    pasted = f"  np.testing.assert_allclose(got, exact, rtol={tolerance.rtol:.2g}, atol={tolerance.atol:.2g})"
    return [pasted, *labelled(rows)]


def tolerance_text(tolerance: Tolerance) -> str:
    """The tolerances of a diagnosis."""
    heading = "Test tolerance against the exact answer; double it between two results"
    return "\n".join([heading, *_tolerance_lines(tolerance)])


def overflow_text(diagnosis: Diagnosis) -> str:
    """One line on the outputs that overflowed, or nothing if none did."""
    count = max(sum(each.overflowed for each in finding.leaves or [finding]) for finding in diagnosis.findings)
    if not count:
        return ""
    outputs = math.prod(diagnosis.settings["shape"])
    which = f"{count:,} of {outputs:,} outputs {'is' if count == 1 else 'are'}" if outputs > 1 else "the result is"
    return f"overflow: {which} infinite or NaN where the exact answer is finite"


def _subject_line(settings: dict[str, Any]) -> str:
    outputs = math.prod(settings["shape"])
    if settings["n"] is None:
        size = f"with {plural(outputs, 'output')}"
        size += f" in {len(settings['leaves']):,} leaves" if len(settings.get("leaves", ())) > 1 else ""
    else:
        size = f"of {plural(settings['n'], 'term')}" + f" for each of {outputs:,} outputs" * bool(settings["shape"])
    return f"{settings['op']} {size}; {settings['storage']} inputs, {settings['result_format']} result"


def diagnosis_text(diagnosis: Diagnosis) -> str:
    """The verdict, a section for each result, and tolerances."""
    findings = diagnosis.findings
    lines = [f"verdict: {diagnosis.verdict}", _subject_line(diagnosis.settings)]
    if overflow := overflow_text(diagnosis):
        lines.insert(0, overflow)
    for i, finding in enumerate(findings, 1):
        shape = diagnosis.settings["leaves"][finding.leaf] if finding.leaf else diagnosis.settings["shape"]
        lines += _finding_lines(finding, f"{i}. " * (len(findings) > 1), math.prod(shape))
    lines += ["", tolerance_text(diagnosis.tolerance)]
    if "leaves" in diagnosis.settings:
        lines.append("That is for each leaf in turn. fpsim.testing.assert_rounding_only tests a whole pytree.")
    return "\n".join(lines)
