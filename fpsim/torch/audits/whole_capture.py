"""`audit`: judge each record of a capture, and keep only what a report needs."""

from __future__ import annotations

import os
from collections import Counter
from collections.abc import Iterator, Mapping
from contextlib import closing
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch.utils._python_dispatch import _disable_current_modes

from fpsim.compute.operations.base import Progress
from fpsim.files import StrPath
from fpsim.torch.audits.advice import advice, settings_notes
from fpsim.torch.audits.compiled import COMPILED_FIX, CompiledJudge
from fpsim.torch.audits.one_call import Outcome, judge_record, watch_record
from fpsim.torch.audits.ranges import Ranges
from fpsim.torch.audits.results import Audit, OpFinding, Tally, Unjudged, location
from fpsim.torch.audits.workers import judged_ahead
from fpsim.torch.captures import layout
from fpsim.torch.captures.reading import Capture
from fpsim.torch.captures.records import COMPILED, Record
from fpsim.torch.comparison.comparing import Comparison

# Of the time that two runs take, each one's audit has about this share.
_AUDIT_SHARE = 0.35


def _finding(record: Record, outcome: Outcome) -> OpFinding:
    if outcome.kind in ("exact", "rounding"):
        return OpFinding(**location(record), verdict="rounding", cause=outcome.cause or "it is exact")
    cause, fix = (outcome.cause, COMPILED_FIX) if record.op == COMPILED else advice(record, outcome)
    return OpFinding(
        **location(record), verdict=outcome.kind, cause=cause, fix=fix, output=outcome.output, detail=outcome.detail
    )


def _left_out(skipped: Mapping[str, int], *, chosen: bool) -> list[str]:
    reasons = {reason: count for reason, count in skipped.items() if (reason in layout.CHOSEN) == chosen}
    return [f"{count:,} operation{'s' * (count > 1)} not captured: {reason}" for reason, count in reasons.items()]


def _incomplete(capture: Capture, counts: Counter[str]) -> str | None:
    reasons = _left_out(capture.skipped, chosen=False)
    if not capture.finished:
        reasons.insert(0, f"the run did not finish: {capture.stopped}")
    if counts.total() == counts["random"]:
        reasons.insert(0, "the capture has no operation to judge")
    return "; ".join(reasons) or None


def _run(capture: Capture) -> dict[str, Any]:
    accelerators = [name for device, name in capture.devices.items() if device != "cpu"]
    return {
        "torch": capture.versions.get("torch", "unknown"),
        "device": ", ".join(accelerators or capture.devices.values()) or "no device",
        "versions": dict(capture.versions),
        "flags": dict(capture.flags),
    }


def examine(
    path: StrPath, *, against: StrPath | None = None, whole: bool = True, progress: Progress | None = None
) -> Audit:
    """`audit`, which tells `progress` what share of its work is done."""
    first, second = Capture(path), None if against is None else Capture(against)
    settings = {"path": os.fspath(path), "against": None if against is None else os.fspath(against), "whole": whole}
    if second is None:
        return replace(_judge_capture(first, whole, progress), settings=settings)
    comparison = Comparison(first, second)
    ours = _judge_capture(first, whole, _part_of(progress, 0, _AUDIT_SHARE))
    theirs = _judge_capture(second, whole, _part_of(progress, _AUDIT_SHARE, 2 * _AUDIT_SHARE))
    with _disable_current_modes(), torch.inference_mode(False):
        result = comparison.result((ours, theirs), _part_of(progress, 2 * _AUDIT_SHARE, 1))
    return replace(ours, comparison=result, settings=settings)


def _part_of(progress: Progress | None, start: float, stop: float) -> Progress | None:
    return progress and (lambda share: progress(start + share * (stop - start)))


def _outcomes(
    capture: Capture, whole: bool, ranges: Ranges, progress: Progress | None
) -> Iterator[tuple[Record, Outcome]]:
    """Each call that has values, in order, once `ranges` has seen it."""
    compiled = CompiledJudge(capture)
    with closing(judged_ahead(capture, whole)) as records:
        for record, known in records:
            if record.is_mark:
                continue
            if progress is not None:
                progress(record.index / len(capture))
            watch = partial(ranges.watch, record)
            # The caller may be inside `simulate` or a capture, and neither must see the reference at work.
            with _disable_current_modes(), torch.inference_mode(False):
                if record.op == COMPILED:
                    outcome: Outcome | None = compiled.judge(record)
                elif record.index not in known:
                    outcome = judge_record(record, whole=whole, watch=watch)
                else:
                    outcome, sizes = known[record.index]
                    if sizes is not None:
                        ranges.watch_calm(record, sizes)
                    elif outcome is not None:
                        outcome = watch_record(record, watch) or outcome
            if outcome is not None:
                yield record, outcome


def _judge_capture(capture: Capture, whole: bool, progress: Progress | None) -> Audit:
    findings: Tally[OpFinding] = Tally()
    unjudged: Tally[Unjudged] = Tally()
    ranges = Ranges(whole)
    counts: Counter[str] = Counter()
    notes = dict.fromkeys([*capture.notes, *_left_out(capture.skipped, chosen=True)])
    for record, outcome in _outcomes(capture, whole, ranges, progress):
        counts[outcome.kind] += 1
        notes |= dict.fromkeys(settings_notes(record, outcome))
        if outcome.kind in ("unjudged", "sampled"):
            entry = Unjudged(**location(record), reason=outcome.cause, share=outcome.share)
            unjudged.add(entry, str(entry.share), entry.reason)
        elif outcome.kind != "random":
            finding = _finding(record, outcome)
            findings.add(finding, finding.verdict)
    return Audit(
        findings=findings.entries(),
        unjudged=unjudged.entries(),
        overflows=ranges.overflows.entries(),
        underflows=ranges.underflows.entries(),
        incomplete=_incomplete(capture, counts),
        counts=dict(counts),
        run=_run(capture),
        notes=tuple(notes),
    )


def audit(path: StrPath, *, against: StrPath | None = None, whole: bool = True) -> Audit:
    """Judge each operation in a capture from its own inputs, as `diagnose` would. No GPU is needed.

    Every result is judged. With `whole=False` a large operation is judged only on a sample, which is quicker. One that
    was sampled or could not be judged is listed in `unjudged`, and the verdict is then undecided at best. With
    `against`, another capture of the same model, the verdict covers both runs and whether they differ only by rounding,
    and `difference` says where they diverge and why.

    A large capture is judged on every core, or on as many as OMP_NUM_THREADS says.

    Returns an Audit. Raises InputError if `path` or `against` is no capture or is damaged, or if they are of different
    models.
    """
    return examine(path, against=against, whole=whole)
