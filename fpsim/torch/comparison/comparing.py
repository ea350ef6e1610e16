"""`compare`: read two captures side by side, a step at a time."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator
from itertools import groupby

from fpsim.errors import InputError
from fpsim.torch.audits.results import Audit
from fpsim.torch.captures.reading import Capture
from fpsim.torch.comparison.alignment import Segment, line_up
from fpsim.torch.comparison.calls import ComparedCall, steps
from fpsim.torch.comparison.causes import Suspects, Tracker
from fpsim.torch.comparison.differences import Gap, RunComparison

_RUNS = ("first", "second")


def _suspects(audit: Audit) -> Suspects:
    flagged = [each for each in audit.findings if each.verdict in ("lower-precision", "not-rounding")]
    return {(each.phase, each.module, each.op): each for each in flagged}


def _shared_steps(
    first: Capture, second: Capture, lone: Counter[str]
) -> Iterator[tuple[list[ComparedCall], list[ComparedCall]]]:
    """The calls of each step that both runs have. `lone` counts the calls of the other steps."""
    their_steps = steps(second)
    theirs = next(their_steps, None)
    for step, calls in steps(first):
        while theirs is not None and theirs[0] < step:
            lone["second"] += len(theirs[1])
            theirs = next(their_steps, None)
        if theirs is not None and theirs[0] == step:
            yield calls, theirs[1]
            theirs = next(their_steps, None)
        else:
            lone["first"] += len(calls)
    lone["second"] += sum(len(calls) for _, calls in ([theirs, *their_steps] if theirs else ()))


def _in_both(calls: list[ComparedCall], others: list[ComparedCall], other_is_partial: bool) -> list[ComparedCall]:
    """The calls in phases that the other run has too, and in its modules if it left some out."""
    if other_is_partial:
        modules = {(call.record.phase, call.record.module) for call in others}
        return [call for call in calls if (call.record.phase, call.record.module) in modules]
    phases = {call.record.phase for call in others}
    return [call for call in calls if call.record.phase in phases]


def _is_partial(capture: Capture) -> bool:
    return not capture.finished or any("steps" not in reason for reason in capture.skipped)


def _is_constant(segment: Segment) -> bool:
    """Fresh zeros and an optimiser's count of steps agree however far apart the runs are."""
    if all(call.record.phase == "optimizer" and not call.outputs[0].shape for call in segment.calls):
        return True
    return all(call.op.startswith(("zero", "ones")) for call in segment.calls)


def _gaps(sizes: dict[Segment, float | None]) -> Iterator[Gap]:
    """The largest gap in each run of one module's segments."""
    measured = [(each, size) for each, size in sizes.items() if size is not None and not _is_constant(each)]
    for (phase, module), group in groupby(measured, key=lambda pair: (pair[0].calls[0].record.phase, pair[0].module)):
        segments, gaps = zip(*group, strict=True)
        yield Gap(segments[0].index, segments[0].calls[0].record.step, phase, module, max(gaps))


def _notes(first: Audit, second: Audit, lone: Counter[str]) -> Iterator[str]:
    for run in _RUNS:
        if lone[run]:
            yield f"{lone[run]:,} of the {run} run's operations were not compared, since the other capture lacks them"
    for kind in ("versions", "flags"):
        ours, theirs = first.run[kind], second.run[kind]
        changed = [name for name in ours | theirs if ours.get(name) != theirs.get(name)]
        if changed:
            pairs = (f"{name} {ours.get(name)} against {theirs.get(name)}" for name in changed)
            yield f"the {kind} differ: {', '.join(pairs)}"
    if second.incomplete:
        yield f"the second capture is incomplete: {second.incomplete}"
    if second.unjudged:
        count = sum(each.calls for each in second.unjudged)
        yield f"{count:,} of the second run's operations were not fully judged; audit it alone to list them"
    yield from (f"in the second capture, {note}" for note in second.notes if note not in first.notes)


def compare(first: Capture, second: Capture, audits: tuple[Audit, Audit]) -> RunComparison:
    """Where two runs differ and why. Their audits tell a kernel's fault from rounding."""
    tracker = Tracker((_suspects(audits[0]), _suspects(audits[1])))
    lone: Counter[str] = Counter()
    gaps: list[Gap] = []
    compared = 0
    for all_ours, all_theirs in _shared_steps(first, second, lone):
        ours = _in_both(all_ours, all_theirs, _is_partial(second))
        theirs = _in_both(all_theirs, all_ours, _is_partial(first))
        lone.update(first=len(all_ours) - len(ours), second=len(all_theirs) - len(theirs))
        gaps += _gaps(tracker.follow(line_up(ours, theirs)))
        compared += len(ours)
    if not compared:
        raise InputError(f"{first.path} and {second.path} have no step in common; capture the same steps in both")
    run = audits[1].run | {"verdict": audits[1].verdict}
    return RunComparison(tracker.differences, tuple(gaps), compared, run, tuple(_notes(*audits, lone)))
