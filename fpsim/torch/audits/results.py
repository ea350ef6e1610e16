"""`Audit`, the result of `fpsim.torch.audit`, and the entries in it."""

from __future__ import annotations

from dataclasses import dataclass, field, replace
from typing import Any, Generic, TypeVar

from fpsim.diagnosis.findings import VERDICTS, Finding
from fpsim.printing import prints_as
from fpsim.strict_json import SCHEMA, json_fields
from fpsim.torch.captures.records import Record
from fpsim.torch.comparison.differences import Difference, RunComparison


@dataclass(frozen=True)
class Location:
    """Where an operation ran. `index` counts the capture's operations, and `module` is as in `named_modules`.

    An entry stands for all of a module's calls of this op with one outcome. It is the first, and `calls` counts them.
    """

    index: int
    step: int
    phase: str
    module: str
    op: str
    calls: int

    def to_dict(self) -> dict[str, Any]:
        return json_fields(vars(self))


def location(record: Record) -> dict[str, Any]:
    """The fields of a `Location` for one call."""
    return {name: getattr(record, name) for name in ("index", "step", "phase", "module", "op")} | {"calls": 1}


Entry = TypeVar("Entry", bound=Location)


class Tally(Generic[Entry]):
    """Counts each entry with the first like it, so that more steps of one model take no more memory."""

    def __init__(self) -> None:
        self._kept: dict[tuple[str, ...], Entry] = {}

    def add(self, entry: Entry, *kind: str) -> None:
        key = (entry.module, entry.op, entry.phase, *kind)
        first = self._kept.get(key)
        self._kept[key] = entry if first is None else replace(first, calls=first.calls + entry.calls)

    def entries(self) -> tuple[Entry, ...]:
        """In the order of their first calls."""
        return tuple(sorted(self._kept.values(), key=lambda entry: entry.index))


@prints_as("torch.audits.finding_text")
@dataclass(frozen=True)
class OpFinding(Location):
    """The verdict on an operation. Unless it is rounding, `detail` describes the worst element of `output`."""

    verdict: str
    cause: str
    fix: str = ""
    output: int = 0
    detail: Finding | None = None

    def to_dict(self) -> dict[str, Any]:
        return {**vars(self), "detail": None if self.detail is None else self.detail.to_dict()}


@dataclass(frozen=True)
class Unjudged(Location):
    """An operation that has not passed, since only this `share` of its results was judged."""

    reason: str
    share: float = 0.0


@dataclass(frozen=True)
class Overflow(Location):
    """An operation that made `count` results infinite or NaN, the first of which is `value`.

    It is `routine` if a gradient scaler's scale caused it and the scaler skipped that step. It then needs no fix.
    """

    cause: str
    fix: str
    value: float
    count: int
    routine: bool = False


@dataclass(frozen=True)
class Underflow(Location):
    """An operation that lost this `share` of its exact result, because the values are too small for their format."""

    cause: str
    fix: str
    share: float


@prints_as("torch.audits.audit_text")
@dataclass(frozen=True, eq=False)
class Audit:
    """The operations of a capture, each judged from its own inputs.

    `findings` holds those with a verdict, and `unjudged` those that could not be judged or were only sampled.
    `overflows` has those that made an infinity or a NaN, and `underflows` those that lost much of their result for
    being too small. Neither changes the verdict, since the format allows nothing better.
    `incomplete` says why the capture is not all of what was
    asked for, if it is not. `counts` has the number of calls of each outcome, and `run` how they were captured.
    `settings` has the audit's own arguments.
    """

    findings: tuple[OpFinding, ...]
    unjudged: tuple[Unjudged, ...]
    overflows: tuple[Overflow, ...]
    underflows: tuple[Underflow, ...]
    incomplete: str | None
    counts: dict[str, int]
    run: dict[str, Any]
    notes: tuple[str, ...] = ()
    comparison: RunComparison | None = None
    settings: dict[str, Any] = field(default_factory=dict)

    @property
    def difference(self) -> Difference | None:
        """Why this run differs from the one that it was audited against, if it does."""
        return None if self.comparison is None else self.comparison.difference

    @property
    def first(self) -> OpFinding | None:
        """The first finding that is not rounding."""
        return next((finding for finding in self.findings if finding.verdict != "rounding"), None)

    @property
    def overflow(self) -> Overflow | None:
        """The first overflow that is not routine."""
        return next((each for each in self.overflows if not each.routine), None)

    @property
    def verdict(self) -> str:
        """The most alarming of the findings and the comparison. It is undecided at best if anything was left out."""
        at_best = "undecided" if self.unjudged or self.incomplete else "rounding"
        both = "rounding" if self.comparison is None else self.comparison.verdict
        return max([at_best, both, *(finding.verdict for finding in self.findings)], key=VERDICTS.index)

    def to_dict(self) -> dict[str, Any]:
        """The audit as strict JSON."""
        return {
            "schema": SCHEMA,
            "value": None,
            "bits": None,
            "settings": self.settings,
            "verdict": self.verdict,
            "first": None if self.first is None else self.first.to_dict(),
            "overflow": None if self.overflow is None else self.overflow.to_dict(),
            "overflows": [each.to_dict() for each in self.overflows],
            "underflows": [each.to_dict() for each in self.underflows],
            "difference": None if self.difference is None else self.difference.to_dict(),
            "comparison": None if self.comparison is None else self.comparison.to_dict(),
            "findings": [finding.to_dict() for finding in self.findings],
            "unjudged": [each.to_dict() for each in self.unjudged],
            "incomplete": self.incomplete,
            "counts": self.counts,
            "run": self.run,
            "notes": list(self.notes),
        }
