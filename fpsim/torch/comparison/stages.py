"""Which records of two captures are compared with each other: their common steps, each cut into stages."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass, field, replace

from fpsim.torch.captures.records import OUTPUT, Record
from fpsim.torch.comparison.differences import Difference
from fpsim.torch.comparison.layouts import Rows
from fpsim.torch.comparison.rows import find_rows
from fpsim.torch.comparison.runs import Run
from fpsim.torch.comparison.values import RUNS


@dataclass
class Stage:
    """Each run's records of a step's set-up, of its forward and backward passes, or of its optimiser's work.

    If one run's input is a slice of the other's, `rows` has the number of the run with the batch, and which rows. If
    it goes on to the batch's other slices and accumulates their gradients, `in_parts` has its number instead.
    `differences` are those that show in the records, with no replay, and `unseen` says why nothing more is compared.
    """

    records: tuple[list[Record], list[Record]] = field(default_factory=lambda: ([], []))
    rows: tuple[int, Rows] | None = None
    in_parts: int | None = None
    differences: list[Difference] = field(default_factory=list)
    unseen: str = ""


def _cut(step: list[Record], is_first: bool) -> tuple[list[Record], list[Record], list[Record]]:
    """The set-up is what comes before the model first runs, such as drawing its weights."""
    end = max((i + 1 for i, record in enumerate(step) if record.phase != "optimizer"), default=0)
    start = next((i for i, record in enumerate(step[:end]) if record.module_type), 0) if is_first else 0
    return step[:start], step[start:end], step[end:]


def _in_chosen_modules(records: list[Record], run: Run, other: Run) -> list[Record]:
    if not other.lacks_modules:
        return records
    modules = set(map(other.module_name, other.modules))
    return [each for each in records if run.module_name(each.module) in modules]


def _first_in_phases(records: list[Record], phases: set[str]) -> int:
    return next((i for i, each in enumerate(records) if each.phase in phases and not each.is_mark), len(records))


def _after_the_step(records: list[Record], at: Record, cause: str, detail: str, fix: str, verdict: str) -> Difference:
    index = records[-1].index if records else 0
    return Difference(index, at.step, at.phase, "", at.op, cause, None, detail, fix, verdict)


def _step(runs: tuple[Run, Run], step: list[list[Record]], is_last: bool) -> Stage:
    """A whole step, without what the other run has nothing to set beside."""
    stage = Stage((step[0], step[1]), find_rows(*step))
    ends = [len(records) for records in step]
    if stage.rows is not None:
        batch = stage.rows[0]
        calls = [sum(each.op == OUTPUT for each in records) for records in step]
        if calls[1 - batch] > calls[batch] and all(run.trains for run in runs):
            return replace(stage, rows=None, in_parts=1 - batch)
        ends = [_first_in_phases(records, {"backward", "optimizer"}) for records in step]
        goes_on = [end < len(records) for end, records in zip(ends, step, strict=True)]
        if all(goes_on) and all(run.trains for run in runs):
            detail, fix = "They train on batches of different sizes.", "Compare a row with its batch without training."
            stage.differences.append(_after_the_step(step[0], step[0][ends[0]], "inputs", detail, fix, "not-rounding"))
        elif all(goes_on):
            stage.unseen = "The runs take gradients of different batches, so only their forward passes were compared"
    elif is_last:
        ends = [_first_in_phases(step[number], runs[number].phases - runs[1 - number].phases) for number in (0, 1)]
        for number in (number for number in (0, 1) if ends[number] < len(step[number])):
            at = step[number][ends[number]]
            what = "an optimiser's step" if at.phase == "optimizer" else f"a {at.phase} pass"
            detail = f"Only the {RUNS[number]} capture has {what}, so what follows was not compared."
            fix = "Capture the same work in both runs."
            stage.differences.append(_after_the_step(step[0], at, "program", detail, fix, "undecided"))
    return replace(stage, records=(step[0][: ends[0]], step[1][: ends[1]]))


def stages(runs: tuple[Run, Run], steps: set[int]) -> Iterator[Stage]:
    had_rows = False
    for number, ours, theirs in zip(sorted(steps), *(run.by_step(steps) for run in runs), strict=True):
        chosen = [_in_chosen_modules(ours, *runs), _in_chosen_modules(theirs, *runs[::-1])]
        step = _step(runs, chosen, number >= min(max(run.steps) for run in runs))
        # After a row and its batch, the runs have other weights if they train, and may go on to other rows if not.
        if had_rows and (step.rows is None or any(run.trains for run in runs)):
            if all(number in run.model_steps for run in runs):
                yield Stage(unseen="After a row and its batch, the runs go on with other inputs or weights")
            return
        had_rows = step.rows is not None
        cut = [_cut(records, number == min(steps)) for records in step.records]
        yield from (replace(step, records=pair) for pair in zip(*cut, strict=True) if any(pair))
