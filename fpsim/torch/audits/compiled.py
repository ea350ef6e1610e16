"""The verdict on compiled code: is it as near to the exact results as its own ops are when they run uncompiled?

The exact results come from a replay of those ops in float64, from the inputs of this one call. The uncompiled results
show how large rounding errors are. One run can be lucky, so before compiled code is blamed, the replay is repeated with
random errors of the size of each op's rounding.
"""

from __future__ import annotations

import math
from collections import deque
from collections.abc import Iterable, Sequence
from itertools import count

import numpy as np
import torch

from fpsim import rng
from fpsim.array.containers import Array
from fpsim.array.rounding.random_bits import uniform
from fpsim.torch.audits.one_call import OUTCOMES, Outcome
from fpsim.torch.captures.records import Record, StoredTensor, tensors_in
from fpsim.torch.lowering.table import RULES
from fpsim.torch.replay.memory import Memory, blank, widened
from fpsim.torch.replay.operations import inputs_of, replayed, short_name
from fpsim.torch.schemas import FOREACH

COMPILED_FIX = (
    "suspect the compiler: run this module without torch.compile, or compile smaller parts of it to narrow this down. "
    "If backend='aot_eager' passes, the fault is in the backend that you used"
)
# An error of up to the first of these multiples of the rounding error is rounding, and one above the second is not.
_ROUNDING, _WRONG = 4, 12
_NOISY_REPLAYS = 8
# Compilers add 16-bit numbers in float32.
_ACCUMULATOR = 2.0**-24
# An error above this share of a result is never put down to rounding unless the uncompiled ops show the like.
_LARGE = 0.25
# Elements that agree, and are this many times as large as 1 and as any that differ, are a mask, and excuse nothing.
_MASK = 2**10


def _unit(stored: StoredTensor) -> float:
    """The largest relative error of rounding to a tensor's format."""
    return torch.finfo(getattr(torch, stored.dtype)).eps / 2 if stored.is_floating else 0.0


def _summing_error(record: Record) -> float:
    """The relative error of a plain loop over an op's terms. PyTorch's own kernels often do better."""
    results = [x for x in tensors_in(record.outputs) if x.size and x.is_floating]
    if not results or short_name(record.op) not in RULES or FOREACH in record.op:
        return 0.0
    terms = max((x.size for x in record.inputs), default=0) / min(x.size for x in results)
    return min(_unit(results[0]), _ACCUMULATOR) * math.sqrt(terms) if terms > 1 else 0.0


class _Replay:
    """`values` are what `records` give for `wanted`. With `noise`, each rounding makes a random error."""

    def __init__(self, records: Sequence[Record], wanted: Sequence[StoredTensor], noise: int | None = None) -> None:
        self._noise, self._draws = noise, count()
        self.unknown = ""
        memory: Memory[None] = Memory()
        for record in records:
            inputs = [memory.read(x, self._outside)[0] if is_read else blank(x) for x, is_read in inputs_of(record)]
            summing = _summing_error(record)
            if summing:
                inputs = [self._blurred(x, summing) for x in inputs]
            kind, results = replayed(record, inputs)
            self.unknown = self.unknown or (record.op if kind == "unknown" else "")
            least = min((_unit(x) for x in record.inputs if x.is_floating), default=0.0)
            for stored, exact, *_ in results:
                if exact is not None and (kind == "rounded" or _unit(stored) > least):
                    exact = self._blurred(exact, _unit(stored) + summing)
                memory.write(stored, widened(stored) if exact is None else exact, None)
        self.values = [memory.read(x, lambda stored: (widened(stored), None))[0] for x in wanted]

    def _outside(self, stored: StoredTensor) -> tuple[Array, None]:
        """Errors in the inputs stand for those inside an op, which another formula would make."""
        return self._blurred(widened(stored), _unit(stored)), None

    def _blurred(self, values: Array, error: float) -> Array:
        if self._noise is None or values.dtype != np.float64:
            return values
        draws = uniform(rng.stream(self._noise, rng.Purpose.SAMPLE, next(self._draws)), values.size)
        noisy = values * (1 + error * (2 * draws.reshape(values.shape) - 1))
        # Whole numbers are left alone, since they may be a mask or an index.
        return np.where(values == np.rint(values), values, noisy)


def _same(a: Array, b: Array) -> Array:
    return np.asarray((a == b) | ((a != a) & (b != b)))


def _sizes(values: Array) -> Array:
    """The norm, which shows a small error in many elements, and the largest, which shows a large one in few."""
    return np.array([np.linalg.norm(values), values.max(initial=0)])


class _Result:
    """One tensor, compiled and uncompiled. `noise` is the size of its rounding error, and grows as more are seen."""

    def __init__(self, uncompiled: StoredTensor, compiled: StoredTensor, exact: Array) -> None:
        wanted, self._got, self._exact = widened(uncompiled), widened(compiled), exact
        self._is_floating = compiled.is_floating
        self._differs = np.asarray(~_same(self._got, wanted) & ~_same(self._got, exact))
        # After an overflow on the way, an infinity is as good as a NaN.
        self._differs &= np.isfinite(self._got) | np.isfinite(wanted) | ~np.isfinite(exact)
        magnitudes = np.nan_to_num(np.abs(exact * 1.0), nan=0, posinf=0)
        self._kept = magnitudes <= _MASK * magnitudes[self._differs].max(initial=1)
        self.size = _sizes(magnitudes[self._kept])
        self.error = _sizes(np.nan_to_num(self._distance(self._got)[self._differs], nan=np.inf, posinf=np.inf))
        tiniest = torch.finfo(getattr(torch, compiled.dtype)).tiny if self._is_floating else 0.0
        self.noise = _unit(compiled) * _sizes(np.maximum(magnitudes[self._kept], tiniest))
        self.add_noise(wanted)
        self._own_noise = self.noise

    def _distance(self, values: Array) -> Array:
        return np.asarray(np.abs(values * 1.0 - self._exact))

    def add_noise(self, values: Array) -> None:
        if self._is_floating:
            errors = np.nan_to_num(self._distance(values)[self._kept], nan=0, posinf=0)
            self.noise = np.maximum(self.noise, _sizes(errors))
        else:
            self._differs &= self._got != values

    @property
    def ratio(self) -> float:
        return float(np.max(self.error / self.noise)) if self._differs.any() else 0.0

    @property
    def verdict(self) -> str:
        if not self._differs.any():
            return "rounding"
        if not self._is_floating:
            # A few indices may differ because values tie.
            return "not-rounding" if self._differs.mean() > _LARGE else "undecided"
        if self.ratio > _WRONG:
            return "not-rounding"
        is_large = self.error[0] > max(_LARGE * self.size[0], _WRONG**2 * self._own_noise[0])
        return "rounding" if self.ratio <= _ROUNDING and not is_large else "undecided"

    def described(self) -> str:
        if not self._is_floating:
            return f"differs from the uncompiled one in {self._differs.sum():,} of {self._differs.size:,} elements"
        if not np.isfinite(self.error[0]):
            return "is not finite where the uncompiled one is, or the other way round"
        share = f" by {self.error[0] / self.size[0]:.2g} of its size" if self.size[0] else ""
        return f"is off{share}, which is {self.ratio:.3g} times the rounding error of the uncompiled ops"


class CompiledJudge:
    """Judges the COMPILED records of one capture, in order. It reads the capture again for the records before them."""

    def __init__(self, capture: Iterable[Record]) -> None:
        self._records = iter(capture)
        self._recent: deque[Record] = deque()

    def _spanned(self, record: Record) -> list[Record] | None:
        """The uncompiled ops. A backward pass is in the step of its forward pass, or in the next."""
        for earlier in self._records:
            self._recent.append(earlier)
            while self._recent[0].step < earlier.step - 1:
                self._recent.popleft()
            if earlier.index == record.index:
                break
        try:
            spans = [range(*span) for span in record.kwargs["spans"]]
        except (KeyError, TypeError, ValueError):
            return None
        if not spans or spans[0].start < self._recent[0].index:
            return None
        return [each for each in self._recent if not each.is_mark and any(each.index in span for span in spans)]

    @np.errstate(all="ignore")
    def judge(self, record: Record) -> Outcome:
        uncompiled, compiled = list(record.inputs), list(tensors_in(record.outputs))
        if [(x.shape, x.dtype) for x in uncompiled] != [(x.shape, x.dtype) for x in compiled]:
            return Outcome("not-rounding", "the compiled code's results have other shapes or types than uncompiled")
        differing = [i for i, x in enumerate(compiled) if not _same(x.numpy(), uncompiled[i].numpy()).all()]
        if not differing:
            return Outcome("rounding", "the compiled code gives the same bits as its own ops")
        if (records := self._spanned(record)) is None:
            return Outcome("unjudged", "its uncompiled operations are not in this step of the capture or the last")
        wanted = [uncompiled[i] for i in differing]
        replay = _Replay(records, wanted)
        results = [_Result(uncompiled[i], compiled[i], x) for i, x in zip(differing, replay.values, strict=True)]
        for seed in range(_NOISY_REPLAYS):
            if all(result.verdict == "rounding" for result in results):
                break
            for result, values in zip(results, _Replay(records, wanted, seed).values, strict=True):
                result.add_noise(values)
        at, worst = max(zip(differing, results, strict=True), key=lambda x: (OUTCOMES.index(x[1].verdict), x[1].ratio))
        if worst.verdict == "rounding":
            return Outcome("rounding", "the compiled code's errors are of the size of its own ops' rounding")
        if record.kwargs.get("draws"):
            return Outcome("unjudged", "the compiled code draws its own random numbers; set dropout to 0 to judge it")
        if replay.unknown:
            return Outcome(
                "unjudged", f"its results differ from the uncompiled ones, and {replay.unknown} has no model"
            )
        names = record.kwargs.get("names")
        name = names[at] if isinstance(names, list) and at < len(names) else f"result {at}"
        return Outcome(worst.verdict, f"in compiled code, {name} {worst.described()}", at)
