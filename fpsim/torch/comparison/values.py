"""`Value`: what a comparison keeps of one tensor that a run made or took in, once its elements have been let go."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from itertools import pairwise
from typing import Any, Literal

from fpsim.torch.captures.records import Record, StoredTensor
from fpsim.torch.comparison.differences import FIXES, Difference, Growth
from fpsim.torch.comparison.fingerprints import Fingerprint
from fpsim.torch.comparison.layouts import AS_IS, Layout
from fpsim.torch.lowering.calls import Part
from fpsim.torch.lowering.table import RULES
from fpsim.torch.schemas import names

# Besides a replay's kinds of op, a value may be "data" from outside, a "weight" or gradient that both runs have been
# given, an "output" that the model returned, or a kernel's "workspace".
Kind = Literal["rounded", "exact", "random", "unknown", "data", "weight", "output", "workspace"]
RUNS = ("first", "second")
# Each kernel moves and packs its data in its own way, so these say nothing about what a run computes.
_COPIES = names("_to_copy to clone contiguous reshape copy lift_fresh_copy type_as")


@dataclass(eq=False, slots=True)
class Value:
    # 0 or 1. Names of modules and weights are the first run's, and `index` is a place among its records.
    run: int
    kind: Kind
    op: str
    record: Record
    stored: StoredTensor
    module: str
    index: int
    # In an optimiser, the parameter that it is being computed for.
    weight: str = ""
    # The tensors that it was computed from, each with the values that wrote it.
    reads: list[tuple[StoredTensor, list[Value]]] = field(default_factory=list)
    settings: Mapping[str, Any] = field(default_factory=dict)
    # A forward kernel's program, with its exact inputs, to try with other arguments.
    part: Part | None = None
    fingerprints: dict[Layout, Fingerprint] = field(default_factory=dict)
    from_weights: bool = False
    from_data: bool = False
    # Whether all its elements are alike, so that it could equal another by chance.
    is_plain: bool = False
    # Differences upstream that the replay has bridged, such as dropout masks. They count if this value does.
    bridged: frozenset[Difference] = frozenset()

    # The other run's value from the same place: the same phase, module and op, and as many calls in.
    counterpart: Value | None = None
    # Whether the other run has the same exact values anywhere; or failing that, whether it leads to a value that does.
    agrees: bool = False
    rejoins: bool = False
    # Whether a later op read it or another result of its call, and whether a difference already accounts for it.
    used: bool = False
    blamed: bool = False

    # The gap between the two runs' captured values here, the largest gap among what it read, and where that grew.
    gap: float | None = None
    inherited: float = 0.0
    growth: Growth | None = None
    # The value that the gap is measured against, and the layouts of this and that.
    partner: tuple[Value, Layout, Layout] | None = None

    @property
    def parents(self) -> Iterator[Value]:
        return (maker for _, makers in self.reads for maker in makers)

    @property
    def place(self) -> tuple[str, str]:
        """Its phase, and its module or, in an optimiser, its parameter."""
        return self.record.phase, self.weight or self.module

    @property
    def is_computed(self) -> bool:
        return self.kind in ("rounded", "exact", "random", "unknown")

    @property
    def does_work(self) -> bool:
        return self.is_computed and self.op not in _COPIES

    @property
    def hides_dropout(self) -> bool:
        """Whether it comes of a kernel that draws a mask and does not return it."""
        return self.kind == "random" and self.op in RULES and RULES[self.op].draw is None

    @property
    def varies(self) -> bool:
        return self.from_weights or self.from_data

    @property
    def is_activation(self) -> bool:
        """Whether it comes of both data and weights, as a mask, a batch or a normalised weight does not."""
        return self.from_weights and self.from_data

    @property
    def is_astray(self) -> bool:
        """Whether the other run has neither this value nor anything that it leads to."""
        return not (self.agrees or self.rejoins)

    def equals(self, other: Value) -> bool:
        """Whether the two have the same exact values in the same order, or one has some rows of the other."""
        ours, theirs = (
            [each for layout, each in value.fingerprints.items() if layout == AS_IS or layout.rows]
            for value in (self, other)
        )
        return any(a.agrees(b) for a in ours for b in theirs)

    def difference(self, cause: str, detail: str, verdict: str = "not-rounding", **fields: Any) -> Difference:
        """A difference that is placed here."""
        record = self.record
        given: dict[str, Any] = {"module": self.module, "op": record.op, "gap": self.gap, "fix": FIXES[cause]} | fields
        return Difference(self.index, record.step, record.phase, cause=cause, detail=detail, verdict=verdict, **given)

    def let_go(self) -> None:
        """Forget its links, so that memory does not grow with the number of steps."""
        self.reads, self.part, self.counterpart, self.partner = [], None, None, None


def _vouches_for(value: Value, parent: Value) -> bool:
    """Whether a value that both runs have shows that its parent is only another way to it.

    A norm loses too much to show that. And if the same op got the same from an unequal input, it did not look at it.
    """
    if value.is_plain or value.kind == "output" or value.stored.size == 1 < parent.stored.size:
        return False
    ours, theirs = parent.counterpart, value.counterpart
    if ours is None or theirs is None or ours.stored.shape != parent.stored.shape:
        return True
    return not (ours in theirs.parents and value.equals(theirs))


def mark_rejoining(values: list[Value]) -> None:
    """Mark those of a stage's values that lead to one which both runs have, or that a kernel saved beside one."""
    for value in reversed(values):
        for parent in value.parents:
            parent.rejoins |= _vouches_for(value, parent) if value.agrees else value.rejoins
    for before, value in pairwise(values):
        is_beside = value.part is not None and value.part is before.part and not value.stored.role
        value.rejoins |= is_beside and not before.is_astray


def ancestors(values: Iterable[Value]) -> list[Value]:
    """Those of these values that the other run lacks, and all such that they come from, in the order computed."""
    found: dict[Value, None] = {}
    waiting = list(values)
    while waiting:
        value = waiting.pop()
        if not (value in found or value.agrees or value.blamed):
            found[value] = None
            waiting += value.parents
    return sorted(found, key=lambda value: (value.record.index, value.is_computed))
