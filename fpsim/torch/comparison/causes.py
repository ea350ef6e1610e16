"""The cause of each new difference between two runs: weights, inputs, random draws, options, code or arithmetic.

Once two runs have parted, every later op gets different inputs and so gives different outputs, through no fault of its
own. So a segment of calls is blamed only for the part of its gap that it did not inherit from its inputs.
"""

from __future__ import annotations

import math
from collections.abc import Iterator, Mapping
from typing import Any

from fpsim.errors import quoted
from fpsim.torch.audits.results import OpFinding
from fpsim.torch.captures.records import StoredTensor
from fpsim.torch.comparison.alignment import Segment
from fpsim.torch.comparison.calls import WEIGHT_ROLES, ComparedCall
from fpsim.torch.comparison.differences import FIXES, Difference
from fpsim.torch.comparison.gaps import array_gap, gap, gap_in_any_layout, rounding_gap

# Each run's findings that are not rounding, by phase, module and op.
Suspects = Mapping[tuple[str, str, str], OpFinding]
# A forward op may widen the gap of its inputs this many times. Gradients cancel, so they may widen it without limit.
_MOST_GROWTH = 100
# A number that a script took from a tensor, such as a clipping factor, inherits a relative gap of about this much.
_INHERITED_RTOL = 1e-3
# A kernel's results are sought among this many of the other side's last calls.
_LAST_CALLS = 64
_OPS_NAMED = 4


class Tracker:
    """The first difference of each cause in each module so far. Give it the steps in order."""

    def __init__(self, suspects: tuple[Suspects, Suspects]) -> None:
        self._suspects = suspects
        self._found: dict[tuple[str, str, bool], Difference] = {}
        self._first_step = True
        # These describe the current step: the gaps of weights, and which segment each run's records belong to.
        self._weights: dict[str, float] = {}
        self._owners: tuple[dict[int | None, Segment], ...] = ()
        self._sizes: dict[Segment, float | None] = {}

    @property
    def differences(self) -> tuple[Difference, ...]:
        return tuple(sorted(self._found.values(), key=lambda each: each.index))

    def follow(self, segments: list[Segment]) -> dict[Segment, float | None]:
        """Note one step's differences, and return the gap after each segment."""
        self._owners = (
            {call.record.index: each for each in segments for call in each.ours},
            {call.record.index: each for each in segments for call in each.theirs},
        )
        initialisers = self._compare_weights(segments)
        self._measure(segments)
        for segment in segments:
            inherited = max(self._inherited(segment), self._compare_inputs(segment))
            if segment not in initialisers:
                self._blame(segment, inherited)
            if self._sizes[segment] is None:
                self._sizes[segment] = inherited or None
        self._first_step = False
        return self._sizes

    def _note(self, segment: Segment, cause: str, size: float | None, detail: str, **more: Any) -> None:
        record = next((call for call in segment.calls if call.is_kernel), segment.calls[0]).record
        fields: dict[str, Any] = {"module": segment.module, "fix": FIXES[cause], "op": record.op} | more
        found = Difference(segment.index, record.step, record.phase, cause=cause, gap=size, detail=detail, **fields)
        self._found.setdefault((found.cause, found.module, found.harmless), found)

    def _compare_weights(self, segments: list[Segment]) -> set[Segment | None]:
        """Compare each weight where it is first read, by name. Return the segments that drew their first values."""
        ours = _first_reads([(each, call) for each in segments for call in each.ours])
        theirs = _first_reads([(each, call) for each in segments for call in each.theirs])
        sources = set()
        for name, (segment, weight) in ours.items():
            if name not in theirs:
                continue
            other = theirs[name][1]
            size = gap_in_any_layout(weight, other)
            is_new = name not in self._weights
            self._weights[name] = size or 0.0
            if not is_new or size == 0 or (size is None and not segment.paired):
                continue
            sources |= {self._owners[0].get(weight.source), self._owners[1].get(other.source)}
            harmless = weight.dtype != other.dtype and size is not None and size <= rounding_gap(weight, other)
            detail = f"{name} {_how_unlike(weight, other)} when it is first read."
            self._note(segment, "weights", size, detail, module=name.rpartition(".")[0], harmless=harmless)
        return {each for each in sources if each is not None and all(call.draws for call in each.calls)}

    def _measure(self, segments: list[Segment]) -> None:
        """A pair's results compare directly. An unpaired segment's are best seen where a pair reads them."""
        self._sizes = {each: _result_gap(each) if each.paired else None for each in segments}
        positions = {each: position for position, each in enumerate(segments)}
        for segment in segments:
            for a, b in _paired_inputs(segment):
                makers = {self._owners[0].get(a.source), self._owners[1].get(b.source)}
                unpaired = [each for each in makers if each is not None and not each.paired]
                if unpaired and (size := gap(a, b)) is not None:
                    last = max(unpaired, key=positions.__getitem__)
                    self._sizes[last] = max(size, self._sizes[last] or 0)
        for segment in segments:
            if not segment.paired and self._sizes[segment] is None:
                self._sizes[segment] = _closest_results(segment)

    def _inherited(self, segment: Segment) -> float:
        """The largest gap among the weights and the earlier results that a segment reads."""
        sizes = [0.0]
        for calls, owners in zip((segment.ours, segment.theirs), self._owners, strict=True):
            for tensor in (tensor for call in calls for tensor in call.inputs):
                maker = owners.get(tensor.source)
                if tensor.role in WEIGHT_ROLES:
                    sizes.append(self._weights.get(tensor.name, 0.0))
                if maker is not None and maker is not segment:
                    sizes.append(self._sizes[maker] or 0.0)
        return max(sizes)

    def _compare_inputs(self, segment: Segment) -> float:
        """Note what differs in data from outside, or in how results were sliced. Return the inputs' largest gap."""
        largest = 0.0
        phase = segment.calls[0].record.phase
        for a, b in _paired_inputs(segment) if segment.paired else _outside_inputs(segment):
            if a.role in WEIGHT_ROLES and a.name == b.name and self._weights.get(a.name):
                continue
            size = gap(a, b) if segment.paired else gap_in_any_layout(a, b)
            if size == 0:
                continue
            largest = max(largest, math.inf if size is None else size)
            if _is_from_outside(a) and _is_from_outside(b):
                if a.role == "state" and self._first_step:
                    self._note(segment, "weights", size, f"The optimiser's state for {a.name} {_how_unlike(a, b)}.")
                elif phase == "forward" or self._first_step:
                    self._note(segment, "inputs", size, f"A tensor that no captured op made {_how_unlike(a, b)}.")
            elif phase == "forward" and size is not None and self._was_rearranged(a, b, size):
                self._note(segment, "program", size, "It is given other tensors, or other slices or views of them.")
        return largest

    def _was_rearranged(self, a: StoredTensor, b: StoredTensor, size: float) -> bool:
        """Views leave no record, so they show only as an input that differs more than what it came from."""
        makers = [self._owners[0].get(a.source), self._owners[1].get(b.source)]
        if a.role in WEIGHT_ROLES and b.role in WEIGHT_ROLES:
            return True
        if not all(maker is not None and maker.paired for maker in makers):
            return False
        before = max(self._sizes[maker] or 0.0 for maker in makers if maker is not None)
        return size > max(rounding_gap(a, b), _MOST_GROWTH * before)

    def _blame(self, segment: Segment, inherited: float) -> None:
        """Note what the segment itself did differently."""
        size = self._sizes[segment]
        if size == 0:
            return
        limit = rounding_gap(*(tensor for call in segment.calls for tensor in call.outputs[:1]))
        is_rounding = size is not None and size <= limit
        phase = segment.calls[0].record.phase
        may_cancel = inherited > 0 and phase != "forward"
        is_inherited = size is None or may_cancel or size <= _MOST_GROWTH * inherited
        if changed := _changed_settings(segment, inherited):
            self._note(segment, "arguments", size, changed)
        elif random := _different_draws(segment, is_rounding):
            self._note(segment, "random", size, random)
        elif not segment.paired and not segment.swaps_kernels:
            if phase == "forward" or not (may_cancel or size is None):
                self._note(segment, "program", size, _both_sides(segment), harmless=is_rounding)
        elif not segment.paired and _is_random(segment.ours) != _is_random(segment.theirs):
            self._note(segment, "program", size, f"Only one run draws at random. {_both_sides(segment)}")
        elif size is not None and (suspect := self._suspect(segment, is_inherited)):
            run, finding = suspect
            detail = f"The audit of the {run} run says {finding.verdict}: {finding.cause}"
            self._note(segment, "arithmetic", size, detail, op=finding.op, fix=finding.fix or "Audit that run alone.")
        elif not segment.paired and not is_rounding and not is_inherited:
            detail = f"{_both_sides(segment)} They differ by more than rounding, so check their masks and options."
            self._note(segment, "program", size, detail)
        elif not segment.paired and is_rounding:
            self._note(segment, "arithmetic", size, _both_sides(segment), harmless=True)
        elif size is not None and not inherited:
            more = {} if is_rounding else {"fix": "Look for cancellation in this op, or for it among the unjudged."}
            self._note(segment, "arithmetic", size, "The same inputs give other bits.", harmless=is_rounding, **more)

    def _suspect(self, segment: Segment, is_inherited: bool) -> tuple[str, OpFinding] | None:
        """An audit's finding that may explain the gap. One that both runs share explains only a new gap."""
        found = [
            next(filter(None, (suspects.get((c.record.phase, c.record.module, c.record.op)) for c in calls)), None)
            for calls, suspects in zip((segment.ours, segment.theirs), self._suspects, strict=True)
        ]
        named = [(run, finding) for run, finding in zip(("first", "second"), found, strict=True) if finding]
        return named[0] if named and not (is_inherited and len(named) == 2) else None


def _first_reads(calls: list[tuple[Segment, ComparedCall]]) -> dict[str, tuple[Segment, StoredTensor]]:
    reads: dict[str, tuple[Segment, StoredTensor]] = {}
    for segment, call in calls:
        for tensor in call.inputs:
            if tensor.role in WEIGHT_ROLES:
                reads.setdefault(tensor.name, (segment, tensor))
    return reads


def _is_from_outside(tensor: StoredTensor) -> bool:
    return tensor.source is None and tensor.role not in WEIGHT_ROLES


def _paired_inputs(segment: Segment) -> Iterator[tuple[StoredTensor, StoredTensor]]:
    if segment.paired and len(segment.ours[0].inputs) == len(segment.theirs[0].inputs):
        yield from zip(segment.ours[0].inputs, segment.theirs[0].inputs, strict=True)


def _outside_inputs(segment: Segment) -> Iterator[tuple[StoredTensor, StoredTensor]]:
    """Different kernels take their data in different places, so it is matched by its name and size, in order."""
    sides: list[dict[tuple[str, str, int], dict[int | None, StoredTensor]]] = [{}, {}]
    for side, calls in zip(sides, (segment.ours, segment.theirs), strict=True):
        for tensor in (tensor for call in calls for tensor in call.inputs if _is_from_outside(tensor)):
            side.setdefault((tensor.role, tensor.name, tensor.size), {}).setdefault(tensor.position, tensor)
    for key, ours in sides[0].items():
        theirs = list(sides[1].get(key, {}).values())
        if theirs:
            yield from ((tensor, _nearest(tensor, theirs)) for tensor in ours.values())


def _nearest(tensor: StoredTensor, others: list[StoredTensor]) -> StoredTensor:
    return min(others, key=lambda other: gap_in_any_layout(tensor, other) or 0.0)


def _how_unlike(a: StoredTensor, b: StoredTensor) -> str:
    if a.size != b.size:
        return f"has shape {a.shape} in the first run and {b.shape} in the second"
    if a.dtype != b.dtype:
        return f"is {a.dtype} in the first run and {b.dtype} in the second"
    return "has other values"


def _result_gap(pair: Segment) -> float | None:
    """A kernel's later results are its workspace, unless they are gradients or one for each tensor of a list."""
    a, b = pair.ours[0], pair.theirs[0]
    count = None if "backward" in a.op or "foreach" in a.op or not a.is_kernel else 1
    sizes = [gap(x, y) for x, y in zip(a.outputs[:count], b.outputs[:count], strict=False)]
    return max((size for size in sizes if size is not None), default=None)


def _closest_results(segment: Segment) -> float | None:
    """The gap between the last result of the side with fewer calls, and the other side's nearest to it."""
    few, many = sorted((segment.ours, segment.theirs), key=len)
    if not few:
        return None
    last = next((call for call in reversed(few) if call.is_kernel), few[-1])
    results = last.outputs if last.record.phase != "forward" else last.outputs[:1]
    sizes = (gap_in_any_layout(a, b) for a in results if a.size for call in many[-_LAST_CALLS:] for b in call.outputs)
    return min((size for size in sizes if size is not None), default=None)


def _is_random(calls: list[ComparedCall]) -> bool:
    return any(call.draws or call.draws_inside for call in calls)


def _different_draws(segment: Segment, is_rounding: bool) -> str:
    if not (_is_random(segment.ours) and _is_random(segment.theirs)):
        return ""
    if any(call.draws_inside and not call.draws for call in segment.calls):
        return "" if is_rounding else "A kernel applies dropout inside itself, where its mask cannot be compared."
    ours, theirs = ([call for call in calls if call.draws] for calls in (segment.ours, segment.theirs))
    for a, b in zip(ours, theirs, strict=False):
        x, y = a.drawn().ravel(), b.drawn().ravel()
        if x.size == y.size and array_gap(x, y):
            return f"{(x != y).sum():,} of {x.size:,} random draws differ."
    return ""


def _is_same_setting(a: Any, b: Any, inherited: float) -> bool:
    if isinstance(a, list) and isinstance(b, list):
        return len(a) == len(b) and all(_is_same_setting(x, y, inherited) for x, y in zip(a, b, strict=True))
    if isinstance(a, float) and isinstance(b, float):
        return math.isclose(a, b, rel_tol=_INHERITED_RTOL if inherited else 0) or (math.isnan(a) and math.isnan(b))
    return bool(a == b)


def _fractions(calls: list[ComparedCall]) -> list[float]:
    """The numbers, other than whole ones, among some calls' arguments."""
    values = [value for call in calls for value in call.settings.values()]
    flat = [item for value in values for item in (value if isinstance(value, list) else [value])]
    return sorted({item for item in flat if isinstance(item, float) and not item.is_integer()})


def _changed_settings(segment: Segment, inherited: float) -> str:
    if inherited and segment.calls[0].record.phase == "backward":
        # These only repeat the forward pass's.
        return ""
    if segment.paired:
        ours, theirs = segment.ours[0].settings, segment.theirs[0].settings
    elif segment.ours and segment.theirs and any("foreach" in call.op for call in segment.calls):
        # An optimiser uses the same numbers whether it takes its tensors one by one or all at once.
        ours, theirs = ({"the set of numbers used": _fractions(calls)} for calls in (segment.ours, segment.theirs))
        if not all((*ours.values(), *theirs.values())) or any("fused" in call.op for call in segment.calls):
            return ""
    else:
        return ""
    for name in (name for name in ours if name in theirs):
        if not _is_same_setting(ours[name], theirs[name], inherited):
            return f"{name} is {_shown(ours[name])} in the first run and {_shown(theirs[name])} in the second."
    return ""


def _shown(value: Any) -> str:
    return value if isinstance(value, str) else quoted(value, 120)


def _op_names(calls: list[ComparedCall]) -> str:
    names = list(dict.fromkeys(call.op for call in calls))
    return (", ".join(names[:_OPS_NAMED]) + (" and more" if len(names) > _OPS_NAMED else "")) or "nothing"


def _both_sides(segment: Segment) -> str:
    return f"The first run calls {_op_names(segment.ours)} where the second calls {_op_names(segment.theirs)}."
