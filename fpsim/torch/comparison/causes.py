"""Why two replays came apart: the first op whose result the other run lacks, and what is different about it.

Different kernels share few intermediate values, so it is usual for a value to be in one run only. It is to blame only
if it leads to no value that both runs have.
"""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import replace

from fpsim.torch.comparison.arguments import Changed, argument_that_explains, as_written, changed_setting
from fpsim.torch.comparison.differences import Difference
from fpsim.torch.comparison.ends import Ends
from fpsim.torch.comparison.gaps import epsilon, nearest
from fpsim.torch.comparison.layouts import AS_IS
from fpsim.torch.comparison.runs import shared_start
from fpsim.torch.comparison.tracing import Trace
from fpsim.torch.comparison.values import RUNS, Value, ancestors
from fpsim.torch.comparison.weights import Checked
from fpsim.torch.lowering.table import RULES
from fpsim.torch.schemas import names

_OPS_NAMED = 4
# Each kernel moves and packs its data in its own way, so these say nothing about what a run computes.
COPIES = names("_to_copy to clone contiguous reshape copy lift_fresh_copy type_as")
_FLOAT32_ROUNDOFF = 2.0**-24
_PARTS_FIX = "Weigh each part's loss by its share of the rows or tokens. Batch norm and dropout differ with them too."
_UPDATE_FIX = (
    "Give both optimisers the same parameters, and call step() at the same points. GradScaler skips it after an "
    "overflow."
)


def both_sides(ours: Sequence[Value], theirs: Sequence[Value]) -> str:
    """Which ops each run has that the other lacks."""
    ops = [[each.op for each in own if each.is_computed and each.op not in COPIES] for own in (ours, theirs)]
    only = [[op for op in own if op not in other] for own, other in (ops, ops[::-1])]
    if not any(only):
        only = [[op for op in own if own.count(op) > other.count(op)] for own, other in (ops, ops[::-1])]
    names = [list(dict.fromkeys(own)) for own in only]
    first, second = (", ".join(own[:_OPS_NAMED]) + " and more" * (len(own) > _OPS_NAMED) for own in names)
    if first and second:
        return f"The first run calls {first} where the second calls {second}."
    if not (first or second):
        return "It is given other tensors, or other slices or views of them."
    run, shown = (0, first) if first else (1, second)
    if names[run][0] in ops[1 - run]:
        return f"The {RUNS[run]} run calls {shown} more often."
    return f"Only the {RUNS[run]} run calls {shown}."


def _sentence(changes: Sequence[Changed]) -> str:
    return "; ".join(map(str, changes[:_OPS_NAMED])) + "."


class Blame:
    """The causes of one stage's `failed` values."""

    def __init__(self, traces: tuple[Trace, Trace], failed: Sequence[Value], checked: Checked) -> None:
        self._traces = traces
        self._given = checked.given
        self._exact_gap = max(
            checked.exact_gap, *(_exact_gap(each) for each in failed if each not in checked.failed), 0
        )
        self._lost = ancestors(failed)
        self._astray = [[each for each in self._lost if each.run == run and not each.rejoins] for run in (0, 1)]
        self._by_place: dict[tuple[str, str], tuple[list[Value], list[Value]]] = defaultdict(lambda: ([], []))
        for each in (*self._astray[0], *self._astray[1]):
            self._by_place[each.place][each.run].append(each)
        self._fallback = failed[0]

    def differences(self) -> list[Difference]:
        """One for the forward and backward passes, since the rest follows from it, or each of an optimiser's."""
        for each in self._astray[0]:
            _measure_against_counterpart(each)
        if not self._by_place:
            found = [
                self._fallback.difference("program", "It is given other tensors, or other slices or views of them.")
            ]
        elif all(phase == "optimizer" for phase, _ in self._by_place):
            found = list(self._in_optimiser())
        else:
            found = [self._explained(self._root())]
        for each in self._lost:
            each.blamed = True
        return found

    def _in_optimiser(self) -> Iterator[Difference]:
        """Parameters that differ alike make one difference, in the module that has them all."""
        alike: dict[tuple[str, str], list[Difference]] = defaultdict(list)
        places = [place for place in self._by_place if place[1]] or list(self._by_place)
        for place in places:
            own = [each for side in self._by_place[place] for each in side]
            root = next((each for each in own if each.varies), own[0])
            found = self._explained(root)
            alike[found.cause, found.detail].append(found)
        for group in alike.values():
            module = ".".join(shared_start([each.module.split(".") for each in group]))
            gaps = [each.gap for each in group if each.gap is not None]
            yield replace(group[0], module=module, gap=max(gaps, default=None))

    def _root(self) -> Value:
        """Masks and the like are made ahead, in each kernel's own way. So this is the first activation, if any."""
        tests = (lambda each: each.is_activation, lambda each: each.varies, lambda each: True)
        for test in tests:
            firsts = [next(filter(test, own), None) for own in self._astray]
            if roots := [each for each in firsts if each is not None]:
                break
        return min(roots, key=lambda root: (self._only_follows(root), self._has_same_ops(root), root.index))

    def _only_follows(self, root: Value) -> bool:
        """Whether the other run had gone its own way before it came to this module."""
        first = next((each for each in self._by_place[root.place][1 - root.run] if each.is_activation), None)
        return first is not None and any(each.is_activation and each.is_astray for each in first.parents)

    def _has_same_ops(self, root: Value) -> bool:
        ours, theirs = ([each.op for each in own if _does_work(each)] for own in self._by_place[root.place])
        return sorted(ours) == sorted(theirs)

    def _explained(self, root: Value) -> Difference:
        own = self._by_place[root.place]
        # What the module's lost values were given, besides activations: data, draws, masks and constants.
        given = [_side_inputs(each) for each in own]
        ours, theirs = ({each.op for each in (*a, *b) if _does_work(each)} for a, b in zip(own, given, strict=True))
        whole = [[x.op for x in trace.values if x.place == root.place and _does_work(x)] for trace in self._traces]
        same_ops = ours == theirs or (whole[0] == whole[1] and bool(whole[0]))
        found = (
            self._other_options(root)
            or self._uncomputed(root, given)
            or self._other_data(root, given, same_ops)
            or self._other_arguments(root, given, same_ops)
            or self._other_program(root, given)
        )
        return found if found.gap is not None else replace(found, gap=self._gap(root))

    def _gap(self, root: Value) -> float | None:
        """The largest in the root's module, or else the first after it."""
        if root.weight:
            return max((each.gap or 0 for each in self._given if each.weight == root.weight), default=None)
        near = [each.gap for each in self._by_place[root.place][0] if each.gap is not None and each.varies]
        later = (each.gap for each in self._astray[0] if each.index >= root.index and each.is_activation and each.gap)
        return max(near) if near and root.counterpart is not None else next(later, None)

    def _other_options(self, root: Value) -> Difference | None:
        first, second = (trace.options.get(root.weight) for trace in self._traces)
        if first is None or second is None or not (changes := changed_setting(first[1], second[1])):
            return None
        if first[0] != second[0] and first[1].keys() - second[1].keys() and second[1].keys() - first[1].keys():
            return root.difference("program", f"The optimiser is {first[0]} and {second[0]}.")
        classes = f"The optimiser is {first[0]} and {second[0]}: " * (first[0] != second[0])
        return root.difference("arguments", classes + _sentence(changes))

    def _attributes(self, root: Value) -> list[Changed]:
        first, second = (trace.attributes.get(root.module) for trace in self._traces)
        is_known = first is not None and second is not None and root.record.module_type and not root.weight
        return changed_setting(first or {}, second or {}) if is_known else []

    def _uncomputed(self, root: Value, given: list[list[Value]]) -> Difference | None:
        """An op with no model, or a draw, for which the other run has no like call."""
        lone = [[each for each in (*own, root) if each.kind in ("unknown", "random")] for own in given]
        for each in (*lone[0], *lone[1]):
            other = each.counterpart
            if each.kind == "unknown":
                detail = f"fpsim has no model of {each.op}, so cannot tell whether the other run does the same."
                return each.difference("program", detail, "undecided")
            if other is not None and other.op == each.op and changed_setting(each.settings, other.settings):
                return self._other_argument(each)
            if each.op in RULES and RULES[each.op].draw is None and self._draws_in(1 - each.run, each.place):
                detail = "A kernel applies dropout inside itself, where its mask cannot be compared."
                return each.difference("random", detail, "undecided")
            if other is not None and other.stored.size != each.stored.size and self._has_same_ops(root):
                return each.difference("random", "The two runs draw tensors of different sizes.")
        return None

    def _draws_in(self, run: int, place: tuple[str, str]) -> bool:
        return any(each.kind == "random" and each.place == place for each in self._traces[run].values)

    def _other_data(self, root: Value, given: list[list[Value]], same_ops: bool) -> Difference | None:
        data = [
            [each for each in (*own, root) if each.kind == "data" and each.run == run] for run, own in enumerate(given)
        ]
        for each in (*data[0], *data[1]):
            other = each.counterpart if each.counterpart is not None and not each.counterpart.equals(each) else None
            other = other or next((x for x in data[1 - each.run] if min(x.stored.size, each.stored.size) > 1), None)
            if other is not None:
                return _unlike_data(root, *sorted((each, other), key=lambda value: value.run))
        prepared = [[each for each in own if each.is_computed and not each.record.module_type] for own in given]
        is_models = root.record.module_type or (same_ops and self._traces[0].run.has_modules)
        if root.record.phase == "forward" and any(prepared) and is_models:
            changes = next(filter(None, map(_changes, prepared[0])), [])
            how = _sentence(changes) if changes else both_sides(*prepared)
            return root.difference("inputs", f"Its data is prepared in another way. {how}")
        if root.counterpart is not None and same_ops and not _changes(root) and _reads_other_data(root):
            return root.difference("inputs", "It is given other slices or views of the data.")
        return None

    def _other_arguments(self, root: Value, given: list[list[Value]], same_ops: bool) -> Difference | None:
        """Across kernels an elementwise op may have a counterpart by chance, with another number for a good reason."""
        if _changes(root) and (same_ops or root.part is not None):
            return self._other_argument(root)
        if same_ops and (changed := next(filter(_changes, given[root.run]), None)) is not None:
            return self._other_argument(changed, root)
        own = self._by_place[root.place]
        for run in (0, 1):
            kernel = next((each for each in own[run] if each.is_activation and _does_work(each)), None)
            if kernel is None or kernel.part is None or kernel.counterpart is not None:
                continue
            if change := argument_that_explains(kernel, [*own[1 - run], *given[1 - run]]):
                return kernel.difference("arguments", _sentence([change]))
        if numbers := [each for each in self._attributes(root) if isinstance(each.first, float)]:
            return root.difference("arguments", _sentence(numbers))
        return None

    def _other_argument(self, value: Value, root: Value | None = None) -> Difference:
        """A module's attribute is what its user wrote. An op may have it in another form, as 1 - p for dropout's p."""
        changes, root = _changes(value), root or value
        if attributes := self._attributes(root):
            is_mode = any(each.name == "training" for each in attributes)
            return root.difference("program" if is_mode else "arguments", _sentence(attributes))
        read = (each.gap or 0 for each in self._traces[0].read_by_python if each.index <= value.index)
        if max(each.relative_change for each in changes) <= 4 * max(read, default=0):
            detail = f"{_sentence(changes)} Python code may have computed that from a result, which rounding had moved."
            return root.difference(
                "arguments", detail, "undecided", fix="Keep that number in a tensor, without item()."
            )
        return root.difference(
            "arguments", _sentence([as_written(each, value) for each in changes]), op=value.record.op
        )

    def _other_program(self, root: Value, given: list[list[Value]]) -> Difference:
        own, other = self._by_place[root.place], root.counterpart
        if other is not None and self._has_same_ops(root) and not any(given):
            if any(trace.rows is not None for trace in self._traces):
                return root.difference(
                    "batch", "Even without rounding, its result for a row depends on the other rows."
                )
            if root.part is not None and root.record.device != other.record.device and "device" in root.part.arguments:
                detail = "PyTorch's kernels for these two devices have different formulas, such as GELU's two forms."
                return root.difference("arithmetic", detail, fix="Run the module without its fused kernel.")
        here = [
            [each for each in dict.fromkeys([*a, *b]) if each.place == root.place]
            for a, b in zip(given, own, strict=True)
        ]
        detail = both_sides(*here)
        if attributes := self._attributes(root):
            detail = f"{_sentence(attributes)} {detail}"
        if root.weight and not all(any(each.weight == root.weight for each in trace.values) for trace in self._traces):
            detail = f"Only the {RUNS[root.run]} run's optimiser makes an update here."
            return root.difference("program", detail, fix=_UPDATE_FIX)
        if root.record.phase == "backward" and any(_is_old_gradient(each, root) for each in root.parents):
            detail = f"The {RUNS[root.run]} run adds to the gradient of an earlier step."
            return root.difference("program", detail, fix="Call optimizer.zero_grad() at the same points in both runs.")
        numbers = [each.stored for own in given for each in own if each.kind == "data" and each.stored.size == 1]
        if self._exact_gap <= max(_FLOAT32_ROUNDOFF, 4 * epsilon(*numbers)):
            detail += " Without rounding they differ so little that a rounded constant could be the reason."
            return root.difference("program", detail, "undecided")
        return root.difference("program", detail)


def blamed(traces: tuple[Trace, Trace], checked: Checked, ends: Ends) -> Iterator[Difference]:
    """The causes of a stage's disagreements. Those that reach no weight or output are looked at only if none does."""
    if failed := _new([*checked.failed, *ends.failed]):
        yield from Blame(traces, failed, checked).differences()
    if checked.failed or ends.failed:
        return
    yield from options_not_yet_felt(traces)
    if doubtful := _new(ends.doubtful):
        for each in Blame(traces, doubtful, checked).differences():
            doubt = replace(each, verdict="undecided", detail=f"{each.detail} No weight or output depends on it.")
            yield doubt if each.cause in ("program", "inputs") else each
    for run in (0, 1):
        lost = ancestors(each for each in ends.extra if each.run == run)
        if extra := [each for each in lost if not each.rejoins and _does_work(each)]:
            detail = f"{both_sides(*(([], extra) if run else (extra, [])))} No weight depends on it."
            yield extra[0].difference("program", detail, "rounding", gap=None, fix="Nothing needs mending.")


def unlike_its_parts(run: int, checked: Checked) -> Iterator[Difference]:
    """Where one run accumulates the gradients of a batch's parts, only the totals have counterparts."""
    if failed := ancestors(checked.failed):
        detail = (
            f"The {RUNS[run]} run takes the batch in parts, and their total is not the whole's even without rounding."
        )
        gap = max((each.gap or 0 for each in checked.given), default=None)
        yield checked.failed[0].difference("batch", detail, module="", gap=gap, fix=_PARTS_FIX)
    for each in failed:
        each.blamed = True


def _new(failed: list[Value]) -> list[Value]:
    """Those that do not merely pass on a difference which an earlier stage has reported."""
    for each in ancestors(failed):
        each.blamed = any(parent.blamed and parent.is_astray for parent in each.parents)
    return [each for each in failed if not each.blamed]


def options_not_yet_felt(traces: tuple[Trace, Trace]) -> Iterator[Difference]:
    """Momentum, for one, makes no difference until the second step."""
    ours, theirs = (trace.options for trace in traces)
    for value in {
        each.weight: each for each in traces[0].values if each.weight in ours and each.weight in theirs
    }.values():
        changes = changed_setting(ours[value.weight][1], theirs[value.weight][1])
        if numbers := [each for each in changes if not isinstance(each.first, bool) and each.relative_change > 1e-7]:
            detail = f"{_sentence(numbers)} That has changed no weight so far."
            yield value.difference("arguments", detail, "undecided", module="", gap=None)


def _exact_gap(value: Value) -> float:
    """Roughly how far its exact values are from its counterpart's, as their fingerprints show."""
    if value.counterpart is None or not (value.fingerprints and value.counterpart.fingerprints):
        return math.inf
    ours, theirs = value.fingerprints[AS_IS], value.counterpart.fingerprints[AS_IS]
    return ours.distance(theirs) / (max(abs(ours.first), abs(ours.second)) or math.ulp(0))


def _does_work(value: Value) -> bool:
    return value.is_computed and value.op not in COPIES


def _changes(value: Value) -> list[Changed]:
    other = value.counterpart
    if other is None or other.op != value.op or not value.is_computed:
        return []
    return changed_setting(*((other.settings, value.settings) if value.run else (value.settings, other.settings)))


def _side_inputs(values: list[Value]) -> list[Value]:
    starts = [each for value in values for each in (value, *value.parents) if not each.is_activation]
    return [each for each in ancestors(starts) if not each.rejoins]


def _is_old_gradient(value: Value, root: Value) -> bool:
    return value.stored.role == "gradient" and value.record.step < root.record.step and root.op == "add"


def _measure_against_counterpart(value: Value) -> None:
    other = value.counterpart
    if value.gap is None and other is not None and other.is_astray and other.stored.size == value.stored.size:
        value.gap = other.gap = nearest(value.stored, other.stored)[0]


def _reads_other_data(root: Value) -> bool:
    """Whether the input that differs most from its counterpart's is data."""
    assert root.counterpart is not None
    gaps = [
        (nearest(a, b)[0] if a.size == b.size else 2.0, not any(each.from_weights for each in makers))
        for (a, makers), (b, _) in zip(root.reads, root.counterpart.reads, strict=False)
        if makers and a.held is None and b.held is None and any(each.varies for each in makers)
    ]
    size, is_data = max(gaps, default=(0, False))
    return bool(size) and is_data


def _unlike_data(root: Value, ours: Value, theirs: Value) -> Difference:
    a, b = ours.stored, theirs.stored
    size = nearest(a, b)[0] if a.size == b.size else None
    how = (
        "has other values" if size is not None else f"has shape {a.shape} in the first run and {b.shape} in the second"
    )
    if a.role:
        what = f"The optimiser's state for {a.name}" if a.role == "state" else a.name
        return ours.difference("weights", f"{what} {how}.", gap=size, module=a.name.rpartition(".")[0])
    return root.difference("inputs", f"A tensor that no captured op made {how}.", gap=size)
