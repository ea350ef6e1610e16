"""Every overflow and damaging underflow of a run. Whether one matters can depend on the calls before and after it."""

from __future__ import annotations

import math
from collections.abc import Iterable
from dataclasses import dataclass, field, replace
from typing import NamedTuple

from fpsim.torch.audits.float_results import FloatResult, float_results, in_chunks
from fpsim.torch.audits.lazy_tensors import deferred
from fpsim.torch.audits.loaded_calls import LoadedCall
from fpsim.torch.audits.overflows import overflow_in
from fpsim.torch.audits.results import Overflow, Tally, Underflow, location
from fpsim.torch.audits.underflows import DAMAGING, Loss, lost_epsilon, underflow_in
from fpsim.torch.captures.records import Record, StoredTensor
from fpsim.torch.lowering import Lowering

_UNSCALE = "aten._amp_foreach_non_finite_check_and_unscale_.default"
_UPDATE_SCALE = "aten._amp_update_scale_.default"
_ROUTINE = "the loss scale was too high, so GradScaler skipped the step and lowers the scale"
# So many like calls in one backward pass are taken for the time steps of a recurrence.
_RECURRENT_CALLS = 6


def _is_finite(tensor: StoredTensor) -> bool:
    return not tensor.is_floating or all(each.isfinite().all() for each in in_chunks(deferred(tensor)))


class Sizes(NamedTuple):
    """The shapes of a call's floating results, and the sum of their magnitudes."""

    shapes: tuple[tuple[int, ...], ...]
    mass: float


def _sizes(results: list[FloatResult]) -> Sizes:
    return Sizes(tuple(tuple(each.tensor.shape) for each in results), sum(each.mass for each in results))


def _losses(record: Record, call: LoadedCall, results: list[FloatResult], whole: bool) -> list[Loss]:
    found = [loss for each in results if (loss := underflow_in(each, record.phase, whole))]
    epsilon = record.op.startswith("aten.") and lost_epsilon(call, record.phase)
    return [epsilon] if epsilon else found


def calm_sizes(record: Record, call: LoadedCall, lowering: Lowering, whole: bool) -> Sizes | None:
    """All that `Ranges` needs of a call, if it left no range and is no part of a gradient scaler."""
    results = list(float_results(call, lowering))
    sizes = _sizes(results)
    is_calm = math.isfinite(sizes.mass) and record.op not in (_UNSCALE, _UPDATE_SCALE)
    return sizes if is_calm and not _losses(record, call, results, whole) else None


class Overflows:
    """Follows infinities and NaNs from call to call, and sets aside those that a gradient scaler expects."""

    def __init__(self) -> None:
        self._found: Tally[Overflow] = Tally()
        # The records that may have stored what an overflow made, and the last step that had one.
        self._carriers: set[int | None] = set()
        self._step = -1
        # The overflows that a lower loss scale would cure, until it is known what became of their gradients.
        self._pending: Tally[Overflow] = Tally()
        self._skipped = self._stepped = False

    def watch(self, record: Record, call: LoadedCall | None, results: Iterable[FloatResult]) -> None:
        """A calm call needs only its record."""
        backward = record.phase == "backward"
        if backward and self._stepped:
            self._settle()
        self._stepped |= record.phase == "optimizer"
        explained = self._inherits(record)
        found = [made for each in results if (made := overflow_in(each, backward=backward, explained=explained))]
        if found:
            made, count = min(found, key=lambda made: made.of_size), sum(made.elements for made in found)
            entry = Overflow(**location(record), cause=made.cause, fix=made.fix, value=made.value, count=count)
            scaled = made.of_size and (backward or record.op == _UNSCALE)
            (self._pending if scaled else self._found).add(entry, entry.cause)
            self._carriers.add(record.index)
            self._step = record.step
        if call is not None and record.op == _UNSCALE:
            self._skipped |= bool(call.mutated["found_inf"].any())
        elif call is not None and record.op == _UPDATE_SCALE:
            # Gradients that overflow with no scaling at all are not the scale's doing.
            self._skipped &= bool((call.args[0] > 1).all())
            self._settle()

    def _inherits(self, record: Record) -> bool:
        """Whether an input holds what an earlier overflow made."""
        if not self._carriers:
            return False
        suspects = [x for x in record.inputs if x.source in self._carriers]
        inherits = not all(map(_is_finite, suspects))
        # A write to part of a storage becomes the source of all of it, and one that overwrites names no source.
        overwrites = record.step == self._step and any(x.role == "overwritten" for x in record.inputs)
        if inherits or overwrites or (suspects and record.mutated):
            self._carriers.add(record.index)
        return inherits

    def _settle(self) -> None:
        for each in self._pending.entries():
            entry = replace(each, cause=_ROUTINE, fix="", routine=True) if self._skipped else each
            self._found.add(entry, entry.cause)
        self._pending, self._skipped, self._stepped = Tally(), False, False

    def entries(self) -> tuple[Overflow, ...]:
        self._settle()
        return self._found.entries()


@dataclass
class _LikeCalls:
    """A module's calls of one op in one step's backward pass, with results of one shape."""

    calls: int = 0
    mass: float = 0.0
    lost: float = 0.0
    damaged: Tally[Underflow] = field(default_factory=Tally)


class Underflows:
    """A gradient that fades through a recurrence must underflow in the end, so its time steps are weighed together."""

    def __init__(self) -> None:
        self._found: Tally[Underflow] = Tally()
        self._like: dict[tuple[object, ...], _LikeCalls] = {}
        self._step = -1

    def watch(self, record: Record, sizes: Sizes, found: list[Loss]) -> None:
        if record.step != self._step:
            self._settle()
            self._step = record.step
        tally = self._found
        if record.phase == "backward":
            like = self._like.setdefault((record.module, record.op, *sizes.shapes), _LikeCalls())
            like.calls += 1
            like.mass += sizes.mass
            like.lost += sum(loss.amount for loss in found)
            tally = like.damaged
        if found:
            worst = max(found, key=lambda loss: loss.share)
            tally.add(Underflow(**location(record), cause=worst.cause, fix=worst.fix, share=worst.share), worst.cause)

    def _settle(self) -> None:
        for like in self._like.values():
            if like.calls < _RECURRENT_CALLS or like.lost > DAMAGING * like.mass:
                for entry in like.damaged.entries():
                    self._found.add(entry, entry.cause)
        self._like.clear()

    def entries(self) -> tuple[Underflow, ...]:
        self._settle()
        return self._found.entries()


class Ranges:
    """Show it each call in order, and then ask its `overflows` and `underflows` for their entries."""

    def __init__(self, whole: bool) -> None:
        self.overflows, self.underflows = Overflows(), Underflows()
        self._whole = whole

    def watch(self, record: Record, call: LoadedCall, lowering: Lowering) -> None:
        results = list(float_results(call, lowering))
        self.overflows.watch(record, call, results)
        self.underflows.watch(record, _sizes(results), _losses(record, call, results, self._whole))

    def watch_calm(self, record: Record, sizes: Sizes) -> None:
        """`watch`, for a call that `calm_sizes` has looked at elsewhere."""
        self.overflows.watch(record, None, ())
        self.underflows.watch(record, sizes, [])
