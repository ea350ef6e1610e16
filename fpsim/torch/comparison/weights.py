"""`Weights`: where two runs must meet. Before a stage, the weights and gradients that both read are compared by name.

Their exact values must agree, since the last stage started from the same numbers. Then both replays are given the first
run's captured values. So each stage of the second run is applied to the first run's inputs, and a gap that the runs
have built up, however large, is never mistaken for a new difference and never hides one.
"""

from __future__ import annotations

import math
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field, replace

from fpsim.array.containers import Array
from fpsim.torch.captures import layout
from fpsim.torch.captures.records import Record, StoredTensor
from fpsim.torch.comparison.differences import Difference
from fpsim.torch.comparison.fingerprints import Measured
from fpsim.torch.comparison.gaps import array_gap, differ_in_last_bits, nearest, norm
from fpsim.torch.comparison.layouts import Layout
from fpsim.torch.comparison.runs import WEIGHT_ROLES, Run, is_named
from fpsim.torch.comparison.tracing import Trace
from fpsim.torch.comparison.values import Value, ancestors
from fpsim.torch.replay.memory import covers, exact_dtype, extent, is_dense, widened
from fpsim.torch.replay.operations import inputs_of, written_by

Key = tuple[str, str]
Views = dict[Key, list[StoredTensor]]
# A gradient that should be zero, such as that of a bias before a batch norm, may be this share of the largest.
_ZERO_GRADIENT = 1e-13


@dataclass
class Checked:
    """`failed` values should have agreed, and `exact_gap` is the largest gap between their exact values.

    `given` has the first run's values that stand for the weights from here on.
    """

    given: list[Value] = field(default_factory=list)
    differences: list[Difference] = field(default_factory=list)
    failed: list[Value] = field(default_factory=list)
    exact_gap: float = 0.0


def read_on_entry(trace: Trace, records: Iterable[Record]) -> tuple[Views, dict[Key, Record]]:
    """By role and name, the views of each weight and gradient that a stage reads as it found them, and who does."""
    views: Views = {}
    readers: dict[Key, Record] = {}
    written: set[int] = set()
    for record in records:
        for stored, is_read in inputs_of(record):
            is_wanted = is_read and is_named(stored, (*WEIGHT_ROLES, "gradient"))
            if is_wanted and stored.view is not None and stored.view.storage not in written:
                key = stored.role, trace.run.weight_name(stored.name)
                readers.setdefault(key, record)
                views[key] = _with(views.get(key, []), stored)
        written.update(stored.view.storage for stored in written_by(record) if stored.view is not None)
    return views, readers


def _with(views: list[StoredTensor], new: StoredTensor) -> list[StoredTensor]:
    """The fewest of these views that have all their elements."""

    def has(outer: StoredTensor, inner: StoredTensor) -> bool:
        is_same = (outer.shape, outer.view) == (inner.shape, inner.view)
        return is_same or (is_dense(outer) and covers(extent(outer), extent(inner)))

    if any(has(each, new) for each in views):
        return views
    return [*(each for each in views if not has(new, each)), new]


def _part(whole: StoredTensor, start: int, like: StoredTensor) -> StoredTensor:
    """The view of a dense tensor that starts so far in, and is shaped like another."""
    assert whole.view is not None and whole.position is not None and like.view is not None
    return replace(
        whole,
        shape=like.shape,
        strides=like.view.strides,
        position=whole.position + start * layout.ITEM_BYTES[whole.dtype],
        view=whole.view._replace(offset=whole.view.offset + start, strides=like.view.strides),
    )


def _pairs(ours: list[StoredTensor], theirs: list[StoredTensor]) -> list[tuple[StoredTensor, StoredTensor]]:
    """Each view with the other run's. One kernel may take a weight whole that another takes in chunks."""
    ours, theirs = (sorted(views, key=lambda stored: extent(stored).start) for views in (ours, theirs))
    if [x.size for x in ours] == [x.size for x in theirs]:
        return list(zip(ours, theirs, strict=True))
    (whole, *more), chunks = sorted((ours, theirs), key=len)
    first, last = extent(chunks[0]).start, max(extent(each).stop for each in chunks)
    is_saved_whole = is_dense(whole) and whole.view is not None and whole.strides == whole.view.strides
    if more or not is_saved_whole or last - first != whole.size or whole.position is None:
        return []
    parts = [_part(whole, extent(each).start - first, each) for each in chunks]
    return list(zip(*((parts, chunks) if chunks is theirs else (chunks, parts)), strict=True))


def _is_learned(value: Value) -> bool:
    """Whether it was computed from weights, as an update or a statistic is and a first value is not."""
    return value.is_computed and value.from_weights


def _names_at_end(run: Run) -> set[str]:
    names = run.ending.kwargs.get("names") if run.ending else None
    return {run.weight_name(name) for name in names if isinstance(name, str)} if isinstance(names, list) else set()


class Weights:
    """`given` has the values that stand for each parameter in the first run, with its gap and its norm."""

    def __init__(self, traces: tuple[Trace, Trace]) -> None:
        self._traces = traces
        self._seen: set[Key] = set()
        self.given: dict[str, list[tuple[Value, float]]] = {}
        # Whether any result of the two runs has differed yet, or may have before the first step that is compared.
        self.may_have_parted = False

    def gap(self) -> float:
        """The gap between all the parameters together."""
        parts = [((value.gap or 0) * size, size) for each in self.given.values() for value, size in each]
        return math.hypot(*(apart for apart, _ in parts)) / (math.hypot(*(size for _, size in parts)) or 1)

    def meet(self, views: tuple[Views, Views], readers: tuple[dict[Key, Record], dict[Key, Record]]) -> Checked:
        """Compare what both runs are about to read, and give both the first run's values."""
        checked = Checked()
        shared = [key for key in views[0] if key in views[1]]
        gradients = (norm(x.numpy()) for key in shared if key[0] == "gradient" for x in views[0][key])
        floor = _ZERO_GRADIENT * max(filter(math.isfinite, gradients), default=0.0)
        for key in shared:
            given = [
                self._meet(key, pair, (readers[0][key], readers[1][key]), floor * (key[0] == "gradient"), checked)
                for pair in _pairs(views[0][key], views[1][key])
            ]
            if given:
                self._seen.add(key)
            if key[0] == "parameter" and None not in given and given:
                self.given[key[1]] = [each for each in given if each is not None]
        for trace, own in zip(self._traces, views, strict=True):
            for key in (key for key in own if key[0] in WEIGHT_ROLES):
                trace.keep_latest(key, own[key])
        return checked

    def meet_at_end(self, runs_are_over: bool) -> Checked:
        """Compare the weights as the last stage left them. If the `runs_are_over`, their last marks name them all."""
        endings = [trace.run.ending if runs_are_over else None for trace in self._traces]
        for trace, ending in zip(self._traces, endings, strict=True):
            for stored in filter(is_named, ending.inputs if ending else ()):
                trace.keep_latest((stored.role, trace.run.weight_name(stored.name)), [stored])
        ours, theirs = ({key: each.last_record for key in each.latest if each.last_record} for each in self._traces)
        views = [
            {key: trace.latest[key] for key in own} for trace, own in zip(self._traces, (ours, theirs), strict=True)
        ]
        checked = self.meet((views[0], views[1]), (ours, theirs))
        for trace, other, readers in zip(self._traces, self._traces[::-1], (ours, theirs), strict=True):
            names = _names_at_end(other.run) if runs_are_over else set()
            for key in (key for key in readers if key not in other.latest and key[1] in names):
                makers = self._read(trace, trace.latest[key][0], readers[key])[1]
                if lone := [each for each in makers if _is_learned(each) and not each.agrees]:
                    checked.failed += lone
                    checked.exact_gap = math.inf
        return checked

    def _read(self, trace: Trace, stored: StoredTensor, reader: Record) -> tuple[Array, list[Value]]:
        def outside(part: StoredTensor) -> tuple[Array, Value]:
            return widened(part), trace.value("data", reader, part, agrees=True)

        return trace.memory.read(stored, outside)

    def _meet(
        self, key: Key, pair: tuple[StoredTensor, ...], readers: tuple[Record, Record], floor: float, checked: Checked
    ) -> tuple[Value, float] | None:
        """It returns None if nothing has written the weight since the runs last met."""
        exact, makers = zip(*map(self._read, self._traces, pair, readers), strict=True)
        if all(each.kind == "weight" for own in makers for each in own):
            return None
        size, *layouts = nearest(*pair)
        given = [
            trace.value("weight", reader, stored, weight=key[1], from_weights=True, agrees=True, gap=size)
            for trace, reader, stored in zip(self._traces, readers, pair, strict=True)
        ]
        measured = [Measured.of(x, stored.numpy(), floor) for x, stored in zip(exact, pair, strict=True)]
        listed = [each.of(x.values) for each, x in zip(layouts, measured, strict=True)]
        agree = measured[0].fingerprint(listed[0]).agrees(measured[1].fingerprint(listed[1]))
        every_maker = [each for own in makers for each in own]
        for each in every_maker:
            each.used = True
        is_new = key not in self._seen and key[0] != "gradient"
        if (is_new or any(each.kind == "data" for each in every_maker)) and not any(map(_is_learned, every_maker)):
            is_proved = agree and not any(each.bridged for each in every_maker)
            checked.differences += self._from_elsewhere(key, given[0], pair[1], layouts, is_proved)
            for each in ancestors(every_maker):
                each.rejoins = True
        else:
            checked.differences += (bridged for each in every_maker for bridged in each.bridged)
            for each in every_maker:
                each.agrees |= agree
            if not agree and not any(each.blamed for each in every_maker):
                lone = [each for each in every_maker if not each.agrees]
                checked.failed += lone or [replace(given[0], agrees=False)]
                checked.exact_gap = max(checked.exact_gap, array_gap(*listed))
        given[0].reads = [(pair[0], makers[0])]
        values = widened(pair[0])
        theirs = layouts[1].undone(layouts[0].of(values), pair[1].shape).astype(exact_dtype(pair[1]), copy=False)
        for trace, stored, each, value in zip(self._traces, pair, (values, theirs), given, strict=True):
            trace.memory.write(stored, each, value)
        checked.given.append(given[0])
        return given[0], norm(values)

    def _from_elsewhere(
        self, key: Key, ours: Value, theirs: StoredTensor, layouts: list[Layout], is_proved: bool
    ) -> Iterator[Difference]:
        """The difference, if any, in a weight that is read for the first time or was changed out of sight."""
        role, name = key
        what = f"The gradient of {name}" if role == "gradient" else name
        if not ours.gap:
            return
        if is_proved or differ_in_last_bits(ours.stored, theirs, (layouts[0], layouts[1])):
            yield ours.difference("arithmetic", f"{what} differs in its last bits when it is first read.", "rounding")
        elif not self.may_have_parted or (key not in self._seen and ours.record.step == 0 and role != "gradient"):
            how = "is given other values outside PyTorch" if key in self._seen else "has other values when first read"
            yield ours.difference("weights", f"{what} {how}.")
        else:
            detail = f"{what} differs, through steps or changes that were not captured, so the cause cannot be seen."
            fix = "Capture every step and module of both runs, or start both from one checkpoint, and load none later."
            yield ours.difference("weights", detail, "undecided", fix=fix)
