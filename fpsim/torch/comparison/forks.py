"""Where two replays part: the first op whose result the other run lacks, on the way to one that should have agreed.

Different kernels share few intermediate values, so it is usual for a value to be in one run only. It is *astray* only
if it leads to no value that both runs have.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property

from fpsim.torch.comparison.gaps import nearest
from fpsim.torch.comparison.tracing import Trace
from fpsim.torch.comparison.values import Value, ancestors

Sides = tuple[list[Value], list[Value]]
# Masks and the like are made ahead, in each kernel's own way. So the runs part at the first activation, if any.
_ROOTS: tuple[Callable[[Value], bool], ...] = (lambda x: x.is_activation, lambda x: x.varies, lambda x: True)


@dataclass
class Fork:
    """The runs part at `root`, which may be in either. `astray` has each run's values in its module that are."""

    traces: tuple[Trace, Trace]
    root: Value
    astray: Sides

    @cached_property
    def given(self) -> Sides:
        """What those were given besides activations, and that the other run lacks: data, draws, masks and constants."""
        ours, theirs = (
            [x for value in side for x in (value, *value.parents) if not x.is_activation] for side in self.astray
        )
        return [x for x in ancestors(ours) if x.is_astray], [x for x in ancestors(theirs) if x.is_astray]

    @cached_property
    def everything(self) -> Sides:
        """Each run's values in the module, in this stage."""
        ours, theirs = ([each for each in trace.values if each.place == self.root.place] for trace in self.traces)
        return ours, theirs

    @property
    def has_as_many_ops(self) -> bool:
        ours, theirs = (sorted(each.op for each in side if each.does_work) for side in self.astray)
        return ours == theirs

    @cached_property
    def has_same_ops(self) -> bool:
        """Whether the runs spell the module alike, so that a value's counterpart is no chance."""
        ours, theirs = ({x.op for x in (*self.astray[run], *self.given[run]) if x.does_work} for run in (0, 1))
        first, second = ([each.op for each in side if each.does_work] for side in self.everything)
        return ours == theirs or (first == second and bool(first))

    @property
    def only_follows(self) -> bool:
        """Whether the other run had gone its own way before it came to this module."""
        first = next((each for each in self.astray[1 - self.root.run] if each.is_activation), None)
        return first is not None and any(each.is_activation and each.is_astray for each in first.parents)


def _measure_against_counterpart(value: Value) -> None:
    other = value.counterpart
    if value.gap is None and other is not None and other.is_astray and other.stored.size == value.stored.size:
        value.gap = other.gap = nearest(value.stored, other.stored)[0]


def forks(traces: tuple[Trace, Trace], lost: Sequence[Value]) -> list[Fork]:
    """The first in the forward and backward passes, since the rest follow from it, or one for each parameter's update.

    `lost` are the values that failed to agree and their ancestors.
    """
    astray = [[each for each in lost if each.run == run and each.is_astray] for run in (0, 1)]
    by_place: dict[tuple[str, str], Sides] = defaultdict(lambda: ([], []))
    for each in (*astray[0], *astray[1]):
        by_place[each.place][each.run].append(each)
    for each in astray[0]:
        _measure_against_counterpart(each)
    if all(phase == "optimizer" for phase, _ in by_place):
        updates = [sides for sides in by_place.values() if any(x.weight for x in sides[0] + sides[1])]
        updates = updates or list(by_place.values())
        return [
            Fork(traces, max(ours + theirs, key=lambda x: (bool(x.weight), x.varies)), (ours, theirs))
            for ours, theirs in updates
        ]
    test = next(test for test in _ROOTS if any(map(test, astray[0] + astray[1])))
    roots = filter(None, (next(filter(test, side), None) for side in astray))
    found = (Fork(traces, root, by_place[root.place]) for root in roots)
    return [min(found, key=lambda fork: (fork.only_follows, fork.has_as_many_ops, fork.root.index))]
