"""What a comparison's report should add: what it did not see, and what only the second run's audit knows."""

from __future__ import annotations

from collections.abc import Iterator, Mapping

from fpsim.torch.audits.results import Audit, Location
from fpsim.torch.comparison.runs import Run
from fpsim.torch.comparison.values import RUNS


def _place(each: Location) -> str:
    return f"{each.op} in {each.module or 'no module'} ({each.phase}, step {each.step})"


def notes(runs: tuple[Run, Run], audits: tuple[Audit, Audit], compared: Mapping[int, int]) -> Iterator[str]:
    """`compared` has the number of each run's operations that were."""
    first, second = audits
    for number, run in enumerate(runs):
        if lone := run.operations - compared[number]:
            yield f"{lone:,} of the {RUNS[number]} run's operations have no counterpart, and were not compared"
    if all("backward" in run.phases and not run.trains for run in runs):
        yield "neither capture has an optimiser's step, so the runs may yet differ there"
    for kind in ("versions", "flags"):
        ours, theirs = first.run[kind], second.run[kind]
        if changed := [name for name in ours | theirs if ours.get(name) != theirs.get(name)]:
            pairs = (f"{name} is {ours.get(name, 'unset')} against {theirs.get(name, 'unset')}" for name in changed)
            yield f"the {kind} differ: {'; '.join(pairs)}"
    if second.incomplete:
        yield f"the second capture is incomplete: {second.incomplete}"
    if second.unjudged:
        count = sum(each.calls for each in second.unjudged)
        yield f"{count:,} of the second run's operations were not fully judged; audit it alone to list them"
    if second.overflow is not None:
        yield f"the second run overflows, first at {_place(second.overflow)}; audit it alone for the fix"
    if second.underflows:
        yield f"the second run underflows, first at {_place(second.underflows[0])}; audit it alone for the fix"
    yield from (f"in the second capture, {note}" for note in second.notes if note not in first.notes)
