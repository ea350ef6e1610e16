"""Matching the calls of one step in two runs, as `diff` matches lines: by phase and module, and then call by call.

The result is a list of segments. Most pair one call with its counterpart. Where the runs use different kernels, one
holds all the calls that do that work, such as one fused attention against matmul, softmax and matmul.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass
from difflib import SequenceMatcher
from typing import Any

from fpsim.torch.comparison.calls import WEIGHT_ROLES, ComparedCall

Group = tuple[str, str]


@dataclass(eq=False)
class Segment:
    """Calls of the first run, and those that do their work in the second. Either side may be empty.

    A `paired` segment is one call of the same op on each side. `index` places it among the first run's records.
    """

    module: str
    ours: list[ComparedCall]
    theirs: list[ComparedCall]
    paired: bool = False
    index: int = 0

    @property
    def calls(self) -> list[ComparedCall]:
        return self.ours + self.theirs

    @property
    def swaps_kernels(self) -> bool:
        """Whether the sides differ because PyTorch chose other kernels."""
        return not self.paired and any(call.is_kernel for call in self.calls)


def _is_inside(module: str, outer: str) -> bool:
    return module != outer and (not outer or module.startswith(outer + "."))


def _fused_modules(ours: list[ComparedCall], theirs: list[ComparedCall]) -> set[Group]:
    """Modules that one run computes with a kernel, and the other through their submodules.

    An optimiser that updates all modules at once is such a kernel, of the whole model.
    """
    fused = set()
    for one, other in ((ours, theirs), (theirs, ours)):
        here = {(call.record.phase, call.record.module) for call in one}
        there = {(call.record.phase, call.record.module, call.op) for call in other}
        kernels = {(call.record.phase, call.record.module, call.op) for call in one if call.is_kernel}
        for phase, module, _ in kernels - there:
            if phase == "optimizer":
                fused.add((phase, ""))
            elif not any(_is_inside(inner, module) for each, inner in here if each == phase):
                fused.add((phase, module))
    return fused


def _grouped(calls: list[ComparedCall], fused: set[Group]) -> dict[Group, list[ComparedCall]]:
    groups = defaultdict(list)
    for call in calls:
        phase, module = call.record.phase, call.record.module
        around = [outer for each, outer in fused if each == phase and _is_inside(module, outer)]
        groups[phase, min(around, key=len, default=module)].append(call)
    return groups


def _signature(call: ComparedCall) -> tuple[str, tuple[int, ...]]:
    return call.op, call.outputs[0].shape


def _pairs(module: str, ours: list[ComparedCall], theirs: list[ComparedCall]) -> list[Segment]:
    return [Segment(module, [a], [b], paired=True) for a, b in zip(ours, theirs, strict=True)]


def _blocks(ours: list[Any], theirs: list[Any]) -> Iterator[tuple[slice, slice]]:
    for _, start, stop, other_start, other_stop in SequenceMatcher(None, ours, theirs).get_opcodes():
        yield slice(start, stop), slice(other_start, other_stop)


def _same_ops(ours: list[ComparedCall], theirs: list[ComparedCall]) -> bool:
    return [call.op for call in ours] == [call.op for call in theirs]


def _segments(module: str, ours: list[ComparedCall], theirs: list[ComparedCall]) -> list[Segment]:
    if _same_ops(ours, theirs):
        return _pairs(module, ours, theirs)
    found = []
    for here, there in _blocks([*map(_signature, ours)], [*map(_signature, theirs)]):
        if _same_ops(ours[here], theirs[there]):
            found += _pairs(module, ours[here], theirs[there])
        else:
            found.append(Segment(module, ours[here], theirs[there]))
    return _without_ambiguous_pairs(_with_halves_joined(found))


def _joined(segments: list[Segment]) -> Segment:
    ours = [call for each in segments for call in each.ours]
    return Segment(segments[0].module, ours, [call for each in segments for call in each.theirs])


def _reads_weight(segment: Segment) -> bool:
    return any(tensor.role in WEIGHT_ROLES for tensor in segment.calls[0].inputs)


def _are_halves(first: Segment, second: Segment) -> bool:
    one_sided = not (first.ours and first.theirs and second.ours and second.theirs)
    return one_sided and (first.swaps_kernels or second.swaps_kernels)


def _with_halves_joined(segments: list[Segment]) -> list[Segment]:
    """Undo a chance match that parts a kernel from the ops that stand for it. One that reads a weight is no chance."""
    kept: list[Segment] = []
    last_unpaired = None
    for segment in segments:
        kept.append(segment)
        if segment.paired:
            last_unpaired = None if _reads_weight(segment) else last_unpaired
        elif last_unpaired is not None and _are_halves(kept[last_unpaired], segment):
            kept[last_unpaired:] = [_joined(kept[last_unpaired:])]
        else:
            last_unpaired = len(kept) - 1
    return kept


def _is_ambiguous(pair: Segment, swap: Segment) -> bool:
    """Whether a pair beside a swap of kernels could as well have been made with a call inside the swap."""
    if not pair.paired or not swap.swaps_kernels or _reads_weight(pair):
        return False
    return any(call.op == pair.ours[0].op for call in swap.calls)


def _without_ambiguous_pairs(segments: list[Segment]) -> list[Segment]:
    kept: list[Segment] = []
    for segment in segments:
        kept.append(segment)
        while len(kept) > 1 and (_is_ambiguous(kept[-1], kept[-2]) or _is_ambiguous(kept[-2], kept[-1])):
            kept[-2:] = [_joined(kept[-2:])]
    return kept


def line_up(ours: list[ComparedCall], theirs: list[ComparedCall]) -> list[Segment]:
    """Every call of both runs, in segments, in the order in which the first run finished them."""
    fused = _fused_modules(ours, theirs)
    here, there = _grouped(ours, fused), _grouped(theirs, fused)
    segments = [each for group in here | there for each in _segments(group[1], here[group], there[group])]
    for segment in segments:
        segment.index = segment.ours[-1].record.index if segment.ours else -1
    # What only the second run did goes after whatever it followed there.
    previous = ours[0].record.index - 1 if ours else 0
    in_their_order = sorted((each for each in segments if each.theirs), key=lambda each: each.theirs[-1].record.index)
    for segment in in_their_order:
        segment.index = previous = segment.index if segment.ours else previous
    only_ours = [each for each in segments if not each.theirs]
    return sorted(only_ours + in_their_order, key=lambda each: each.index)
