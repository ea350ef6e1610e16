"""`Trace`: replay one run a stage at a time, and keep a `Value` for each tensor that it makes or takes in."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Iterable, Mapping
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from fpsim.array.containers import Array
from fpsim.torch.captures.records import OUTPUT, SETTINGS, Record, StoredTensor, tensors_in
from fpsim.torch.comparison.fingerprints import Fingerprint, Measured
from fpsim.torch.comparison.gaps import norm
from fpsim.torch.comparison.layouts import AS_IS, Layout, Rows, in_memory, sliced
from fpsim.torch.comparison.runs import WEIGHT_ROLES, Run, is_named
from fpsim.torch.comparison.values import Kind, Value
from fpsim.torch.replay.memory import Memory, blank, extent, widened
from fpsim.torch.replay.operations import Replayed, Result, inputs_of, replayed, short_name

Reads = list[tuple[StoredTensor, list[Value]]]
# A gradient that should be zero is off by float64's rounding of its terms, even if the real run's is exactly zero.
_CANCELLED = 1e-14


class Options(NamedTuple):
    """The class of a parameter's optimiser, and the options of its group."""

    optimiser: str
    values: Mapping[str, Any]


class Trace:
    """The first run's trace takes its data and draws as they are. `SecondTrace` overrides that.

    `values` are those of the current stage, in order, and `at` finds each by its place. `latest` has the tensors that
    last held each parameter and buffer. `attributes` are each module's, and `options` each parameter's.
    `read_by_python` are the stage's values that became numbers, as with `item`.
    """

    number = 0

    def __init__(self, run: Run) -> None:
        self.run = run
        self.memory: Memory[Value] = Memory()
        self.values: list[Value] = []
        self.at: dict[tuple[str, str, str, int], Value] = {}
        self.latest: dict[tuple[str, str], list[StoredTensor]] = {}
        self.attributes: dict[str, Mapping[str, Any]] = {}
        self.options: dict[str, Options] = {}
        self.read_by_python: list[Value] = []
        # Values of either run that count, though they may reach no weight or output.
        self.must_agree: list[Value] = []
        self.last_record: Record | None = None
        # Set while this run has a batch of which the other has only some rows.
        self.rows: Rows | None = None
        self._counts: Counter[tuple[str, str, str]] = Counter()
        self.operands: dict[Value, list[Fingerprint]] = {}

    def follow(self, records: Iterable[Record], advance: Callable[[], None]) -> None:
        """Replay a stage, and call `advance` after each record."""
        self.values, self.read_by_python, self._counts = [], [], Counter()
        self.at, self.options, self.operands = {}, {}, {}
        for record in records:
            if record.op == SETTINGS:
                self._note_settings(record)
            elif not self.memory.copied_as_bytes(record):
                self._replay(record)
                self._free(record)
                self.last_record = record
            advance()

    def holds(self, value: Value) -> bool:
        """Whether a later stage may read a value."""
        return value.stored.view is not None and value.stored.view.storage in self.memory

    def keep_latest(self, key: tuple[str, str], views: list[StoredTensor]) -> None:
        """A weight stays in memory to be compared at the end, until another storage takes its name."""
        for old in self.latest.get(key, ()):
            if old.view is not None and views[0].view is not None and old.view.storage != views[0].view.storage:
                self.memory.forget(old.view.storage)
        self.latest[key] = views

    def value(self, kind: Kind, record: Record, stored: StoredTensor, **fields: Any) -> Value:
        """A value of this run that is not yet part of the stage."""
        weight = fields.get("weight", "")
        module = weight.rpartition(".")[0] if weight else self.run.module_name(record.module)
        return Value(self.number, kind, short_name(record.op), record, stored, module, self._index(record), **fields)

    # What `SecondTrace` overrides

    def _index(self, record: Record) -> int:
        return record.index

    def _take_place(self, value: Value, key: tuple[str, str, str, int]) -> None:
        self.at[key] = value

    def _data(self, value: Value) -> Array:
        """The exact values to use for data from outside."""
        return widened(value.stored)

    def _uncomputed(self, value: Value) -> Array:
        """The exact values to use for a draw, or for the result of an op that has no model."""
        return widened(value.stored)

    def _measured(self, value: Value, measured: Measured) -> None:
        """The value has its fingerprints."""

    # Replaying

    def _note_settings(self, record: Record) -> None:
        if record.phase != "optimizer":
            self.attributes[self.run.module_name(record.module)] = record.kwargs
            return
        names = (self.run.weight_name(name) for name in record.args if isinstance(name, str))
        self.options |= dict.fromkeys(names, Options(record.module_type, record.kwargs))

    def _replay(self, record: Record) -> None:
        inputs: list[Array] = []
        reads: Reads = []
        for stored, is_read in inputs_of(record):
            exact, makers = self.memory.read(stored, partial(self._outside, record)) if is_read else (blank(stored), [])
            inputs.append(exact)
            reads.append((stored, makers))
        if record.op == OUTPUT:
            for exact, read in zip(inputs, reads, strict=True):
                if read[1] and read[0].held is None:
                    self._measure(self._placed("output", record, read[0], [read]), exact)
            return
        drawn: dict[StoredTensor, Value] = {}
        call = replayed(record, inputs, partial(self._drawn, record, drawn))
        if not call.results:
            self.read_by_python += (maker for _, makers in reads for maker in makers)
        for result in call.results:
            if result.stored in drawn:
                assert result.exact is not None
                value, exact = drawn[result.stored], result.exact
            else:
                own = [reads[position] for position in result.reads] + [(x, [each]) for x, each in drawn.items()]
                value, exact = self._result(record, call, result, own, inputs)
            self._write(value, exact)

    def _drawn(self, record: Record, drawn: dict[StoredTensor, Value], stored: StoredTensor) -> Array:
        """The mask that a fused dropout returns beside its result."""
        value = drawn[stored] = self._placed("random", record, stored, [])
        self._measure(value, exact := self._uncomputed(value))
        return exact

    def _result(
        self, record: Record, call: Replayed, result: Result, reads: Reads, inputs: list[Array]
    ) -> tuple[Value, Array]:
        if result.exact is None and call.kind in ("rounded", "exact"):
            return self.value("workspace", record, result.stored, agrees=True, is_plain=True), widened(result.stored)
        value = self._placed(call.kind, record, result.stored, reads, settings=result.settings)
        exact, floor = result.exact, 0.0
        if exact is None:
            measured = [
                Measured.of(x, stored.numpy()) for x, (stored, makers) in zip(inputs, reads, strict=True) if makers
            ]
            self.operands[value] = [each.fingerprint(each.values) for each in measured]
            exact = self._uncomputed(value)
        elif result.part is not None and not result.part.rule.elementwise:
            if record.phase == "forward":
                value.part = result.part
            elif record.phase == "backward" and result.reads:
                floor = _CANCELLED * norm(inputs[result.reads[0]])
        self._measure(value, exact, floor if np.isfinite(floor) else 0.0)
        return value, exact

    def _outside(self, record: Record, stored: StoredTensor) -> tuple[Array, Value]:
        value = self._placed("data", record, stored, [])
        value.from_weights = bool(stored.role)
        value.from_data = not stored.role and bool(stored.shape)
        exact = self._data(value) if stored.size else widened(stored)
        if stored.size:
            self._measure(value, exact)
        else:
            value.agrees = True
        return exact, value

    def _placed(self, kind: Kind, record: Record, stored: StoredTensor, reads: Reads, **fields: Any) -> Value:
        """A new value of this stage, with all that it inherits."""
        parents = [maker for _, makers in reads for maker in makers]
        if record.phase == "optimizer":
            names = (self.run.weight_name(x.name) for x in (stored, *(x for x, _ in reads)))
            fields["weight"] = next(filter(None, [*names, *(each.weight for each in parents)]), "")
        value = self.value(kind, record, stored, reads=reads, **fields)
        value.from_weights = any(each.from_weights for each in parents)
        # What a script makes outside the model, as with `randn` or `linspace`, is data to the model.
        makes_data = record.phase == "forward" and not record.module_type and not value.from_weights
        value.from_data = makes_data or kind == "random" or any(each.from_data for each in parents)
        value.bridged = frozenset().union(*(each.bridged for each in parents))
        for each in parents:
            each.used = True
        # Each device has its own op for dropout, so draws share one place.
        place = (*value.place, kind if kind == "random" else f"{kind} {value.op}" if kind == "data" else value.op)
        self._counts[place] += 1
        self._take_place(value, (*place, self._counts[place]))
        self.values.append(value)
        return value

    def _measure(self, value: Value, exact: Array, floor: float = 0.0) -> None:
        measured = Measured.of(exact, value.stored.numpy(), floor)
        layouts: list[Layout] = [AS_IS] if value.kind == "output" else [AS_IS, in_memory(value.stored)]
        layouts += () if self.rows is None else sliced(value.stored, self.rows)
        value.fingerprints = {each: measured.fingerprint(each.of(measured.values)) for each in dict.fromkeys(layouts)}
        values = measured.values
        value.is_plain = not value.stored.is_floating or bool(values.min() == (values.max() if values.size > 1 else 0))
        self._measured(value, measured)

    def _write(self, value: Value, exact: Array) -> None:
        stored = value.stored
        self.memory.write(stored, exact, value)
        if is_named(stored):
            key = stored.role, self.run.weight_name(stored.name)
            apart = [x for x in self.latest.get(key, ()) if _lies_apart(x, stored)]
            self.keep_latest(key, [stored, *apart])

    def _free(self, record: Record) -> None:
        for stored in tensors_in([record.args, record.kwargs, record.outputs, record.mutated]):
            is_last = stored.view is not None and self.run.last_use[stored.view.storage] == record.index
            if stored.view is not None and is_last and stored.role not in WEIGHT_ROLES:
                self.memory.forget(stored.view.storage)


def _lies_apart(a: StoredTensor, b: StoredTensor) -> bool:
    """Whether two tensors are separate parts of one storage."""
    assert a.view is not None and b.view is not None
    ours, theirs = extent(a), extent(b)
    return a.view.storage == b.view.storage and (ours.stop <= theirs.start or theirs.stop <= ours.start)
