"""How two runs' real arithmetic differs where their exact values agree: rounding, formats, overflow and faults."""

from __future__ import annotations

import math
from collections.abc import Iterable, Iterator

from fpsim.torch.audits.results import Audit
from fpsim.torch.comparison.causes import both_sides
from fpsim.torch.comparison.differences import Difference
from fpsim.torch.comparison.gaps import epsilon
from fpsim.torch.comparison.tracing import Trace
from fpsim.torch.comparison.values import RUNS, Value, ancestors

_BATCH_FIX = "Use one batch size throughout, or `fpsim run --reproducible`, under which a row equals its batch."


def first_roundings(values: Iterable[Value], has_rows: bool) -> Iterator[Difference]:
    """Where equal inputs give other bits, among the first run's values."""
    for value in values:
        if not value.gap or value.inherited or value.partner is None or not value.varies or value.kind == "output":
            continue
        other = value.partner[0]
        if other.bridged - {bridged for each in other.parents for bridged in each.bridged}:
            continue
        if value.kind in ("data", "random"):
            what = "data" if value.kind == "data" else "random draws"
            yield value.difference("arithmetic", f"The runs' {what} differ in the last bits.", "rounding")
        elif has_rows:
            yield value.difference(
                "batch", "From the same row, another batch gives other bits.", "rounding", fix=_BATCH_FIX
            )
        else:
            ours, theirs = ([*ancestors(each.parents), each] for each in (value, other))
            is_same = {each.op for each in ours} == {each.op for each in theirs}
            detail = "The same inputs give other bits." if is_same else both_sides(ours, theirs)
            if value.stored.dtype != other.stored.dtype:
                detail = f"The result is {value.stored.dtype} in the first run and {other.stored.dtype} in the second."
            yield value.difference("arithmetic", detail, "rounding")


def _narrowest(trace: Trace) -> Value | None:
    """The first value in the narrowest float format that the model or its optimiser uses."""
    floats = (each for each in trace.values if each.varies and each.stored.is_floating and each.stored.shape)
    own = (each for each in floats if each.record.module_type or each.weight or not trace.run.has_modules)
    return max(own, key=lambda each: epsilon(each.stored), default=None)


def other_format(traces: tuple[Trace, Trace]) -> Iterator[Difference]:
    """A replay ignores casts. A kernel may widen what it is given, but the narrowest format must be the same."""
    ours, theirs = map(_narrowest, traces)
    if ours is not None and theirs is not None and epsilon(ours.stored) != epsilon(theirs.stored):
        narrow = max(ours, theirs, key=lambda each: epsilon(each.stored))
        values = traces[narrow.run].values
        gap = next(filter(None, (each.gap for each in values[values.index(narrow) :])), None)
        detail = f"dtype is {ours.stored.dtype} and {theirs.stored.dtype}."
        yield narrow.difference("arguments", detail, "lower-precision", gap=gap)


def kernel_faults(trace: Trace, audit: Audit) -> Iterator[Difference]:
    """What an audit found is a difference, unless the other run has the same bits there."""
    flagged = {each.index: each for each in audit.findings if each.verdict != "rounding"}
    for value in trace.values if flagged else ():
        if (finding := flagged.get(value.record.index)) is not None and value.is_computed and value.gap != 0:
            detail = f"The audit of the {RUNS[trace.number]} run says {finding.verdict}: {finding.cause}."
            yield value.difference("arithmetic", detail, finding.verdict, fix=finding.fix or "Audit that run alone.")


def lone_overflow(ends: Iterable[Value], audits: tuple[Audit, Audit]) -> Iterator[Difference]:
    """An infinity or a NaN that only one run has, in a result that counts, however right the rounding that made it."""
    value = next((each for each in ends if each.agrees and each.gap == math.inf), None)
    if value is None:
        return
    found = value.difference("arithmetic", "Only one run has an infinity or a NaN here.", fix="Audit each run alone.")
    made = [
        (each.step, each.index, run, each)
        for run, (audit, other) in enumerate((audits, audits[::-1]))
        for each in audit.overflows
        if not any((x.module, x.phase, x.step) == (each.module, each.phase, each.step) for x in other.overflows)
    ]
    if made:
        *_, run, first = min(made, key=lambda each: each[:3])
        detail = f"Only the {RUNS[run]} run gets {first.value}: {first.cause}."
        place = first.index, first.step, first.phase, first.module, first.op
        found = Difference(*place, "arithmetic", math.inf, detail, first.fix, "not-rounding")
    yield found
