"""Line up one step of two runs: by phase and module, and within a module call by call."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass
from difflib import SequenceMatcher
from typing import Any

from fpsim.torch.comparison.calls import WEIGHT_ROLES, Call

Group = tuple[str, str]


@dataclass(eq=False)
class Stretch:
    """Calls of the first run, and those that do their work in the second. Either side may be empty.

    A `paired` stretch is one call of the same op on each side. `index` places it among the first run's records.
    """

    module: str
    ours: list[Call]
    theirs: list[Call]
    paired: bool = False
    index: int = 0

    @property
    def calls(self) -> list[Call]:
        return self.ours + self.theirs

    @property
    def swaps_kernels(self) -> bool:
        """Whether the sides differ because PyTorch chose other kernels."""
        return not self.paired and any(call.is_kernel for call in self.calls)


def _is_inside(module: str, outer: str) -> bool:
    return module != outer and (not outer or module.startswith(outer + "."))


def _fused_modules(ours: list[Call], theirs: list[Call]) -> set[Group]:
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


def _grouped(calls: list[Call], fused: set[Group]) -> dict[Group, list[Call]]:
    groups = defaultdict(list)
    for call in calls:
        phase, module = call.record.phase, call.record.module
        around = [outer for each, outer in fused if each == phase and _is_inside(module, outer)]
        groups[phase, min(around, key=len, default=module)].append(call)
    return groups


def _signature(call: Call) -> tuple[str, tuple[int, ...]]:
    return call.op, call.outputs[0].shape


def _pairs(module: str, ours: list[Call], theirs: list[Call]) -> list[Stretch]:
    return [Stretch(module, [a], [b], paired=True) for a, b in zip(ours, theirs, strict=True)]


def _blocks(ours: list[Any], theirs: list[Any]) -> Iterator[tuple[slice, slice]]:
    for _, start, stop, other_start, other_stop in SequenceMatcher(None, ours, theirs).get_opcodes():
        yield slice(start, stop), slice(other_start, other_stop)


def _same_ops(ours: list[Call], theirs: list[Call]) -> bool:
    return [call.op for call in ours] == [call.op for call in theirs]


def _stretches(module: str, ours: list[Call], theirs: list[Call]) -> list[Stretch]:
    if _same_ops(ours, theirs):
        return _pairs(module, ours, theirs)
    found = []
    for here, there in _blocks([*map(_signature, ours)], [*map(_signature, theirs)]):
        if _same_ops(ours[here], theirs[there]):
            found += _pairs(module, ours[here], theirs[there])
        else:
            found.append(Stretch(module, ours[here], theirs[there]))
    return _without_ambiguous_pairs(_with_halves_joined(found))


def _joined(stretches: list[Stretch]) -> Stretch:
    ours = [call for each in stretches for call in each.ours]
    return Stretch(stretches[0].module, ours, [call for each in stretches for call in each.theirs])


def _reads_weight(stretch: Stretch) -> bool:
    return any(tensor.role in WEIGHT_ROLES for tensor in stretch.calls[0].inputs)


def _are_halves(first: Stretch, second: Stretch) -> bool:
    one_sided = not (first.ours and first.theirs and second.ours and second.theirs)
    return one_sided and (first.swaps_kernels or second.swaps_kernels)


def _with_halves_joined(stretches: list[Stretch]) -> list[Stretch]:
    """Undo a chance match that parts a kernel from the ops that stand for it. One that reads a weight is no chance."""
    kept: list[Stretch] = []
    last_unpaired = None
    for stretch in stretches:
        kept.append(stretch)
        if stretch.paired:
            last_unpaired = None if _reads_weight(stretch) else last_unpaired
        elif last_unpaired is not None and _are_halves(kept[last_unpaired], stretch):
            kept[last_unpaired:] = [_joined(kept[last_unpaired:])]
        else:
            last_unpaired = len(kept) - 1
    return kept


def _is_ambiguous(pair: Stretch, swap: Stretch) -> bool:
    """Whether a pair beside a swap of kernels could as well have been made with a call inside the swap."""
    if not pair.paired or not swap.swaps_kernels or _reads_weight(pair):
        return False
    return any(call.op == pair.ours[0].op for call in swap.calls)


def _without_ambiguous_pairs(stretches: list[Stretch]) -> list[Stretch]:
    kept: list[Stretch] = []
    for stretch in stretches:
        kept.append(stretch)
        while len(kept) > 1 and (_is_ambiguous(kept[-1], kept[-2]) or _is_ambiguous(kept[-2], kept[-1])):
            kept[-2:] = [_joined(kept[-2:])]
    return kept


def line_up(ours: list[Call], theirs: list[Call]) -> list[Stretch]:
    """Every call of both runs, in stretches, in the order in which the first run finished them."""
    fused = _fused_modules(ours, theirs)
    here, there = _grouped(ours, fused), _grouped(theirs, fused)
    stretches = [each for group in here | there for each in _stretches(group[1], here[group], there[group])]
    for stretch in stretches:
        stretch.index = stretch.ours[-1].record.index if stretch.ours else -1
    # What only the second run did goes after whatever it followed there.
    previous = ours[0].record.index - 1 if ours else 0
    in_their_order = sorted((each for each in stretches if each.theirs), key=lambda each: each.theirs[-1].record.index)
    for stretch in in_their_order:
        stretch.index = previous = stretch.index if stretch.ours else previous
    only_ours = [each for each in stretches if not each.theirs]
    return sorted(only_ours + in_their_order, key=lambda each: each.index)
