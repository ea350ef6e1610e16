"""The verdict on one captured call: by the diagnosis if it rounds, and by running it again if it is exact."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch

from fpsim.array.containers import Array
from fpsim.diagnosis import screen
from fpsim.diagnosis.describing import finding
from fpsim.diagnosis.diagnosing import Op, judge, stated_hypothesis
from fpsim.diagnosis.findings import Finding
from fpsim.diagnosis.fits import Fit, finite
from fpsim.diagnosis.mechanisms import Mechanism
from fpsim.diagnosis.subjects.base import Subject
from fpsim.diagnosis.verdicts import Judgement
from fpsim.errors import FpsimError, UnsupportedError, first_line
from fpsim.ieee.formats import BFLOAT16, BINARY16, BINARY32
from fpsim.torch.audits.chunks import Chunk, around, chunks, sample
from fpsim.torch.audits.exact_calls import mismatches
from fpsim.torch.audits.loaded_calls import CALL_ERRORS, LoadedCall, load
from fpsim.torch.audits.lost_writes import LostWrite, lost_write
from fpsim.torch.captures.records import Record
from fpsim.torch.lowering import Lowering, lower
from fpsim.torch.lowering.calls import Part
from fpsim.torch.lowering.table import RULES
from fpsim.torch.schemas import base_name

# From the least alarming to the most. A call's outcome is that of its most alarming result.
OUTCOMES = ("exact", "random", "rounding", "sampled", "unjudged", "undecided", "lower-precision", "not-rounding")
# An operation that cannot be cut below this work could take over 10 GB to judge.
MOST_WORK = 2**26
# CUDA's scan is run again whole, for up to this many elements.
_LONGEST_SCAN = 2**24
# A 16-bit accumulator vouches for errors of up to this share of the answers, in the norm and at the largest.
_MOST_NARROW_ERROR = 0.25
_HALF_FORMATS = {torch.float16: "binary16", torch.bfloat16: "bfloat16"}
_SCREENED = {torch.float32: BINARY32, torch.float16: BINARY16, torch.bfloat16: BFLOAT16}

Watch = Callable[[LoadedCall, Lowering], None]


@dataclass(frozen=True)
class Outcome:
    """One of `OUTCOMES`, and why. `share` is how much of a sampled result was judged.

    `lost` is set if a wrong result looks like a write that never arrived.
    """

    kind: str
    cause: str = ""
    output: int = 0
    share: float = 0.0
    mechanism: Mechanism | None = None
    detail: Finding | None = None
    lost: LostWrite | None = None


_PASSED = Outcome("rounding", str(screen.MECHANISM))


def _most_alarming(outcomes: Iterable[Outcome], least: str) -> Outcome:
    worst = Outcome(least)
    for outcome in outcomes:
        if not worst.cause or (OUTCOMES.index(outcome.kind), -outcome.share) > (
            OUTCOMES.index(worst.kind),
            -worst.share,
        ):
            worst = outcome
        if worst.kind == OUTCOMES[-1]:
            break
    return worst


def _with_lost_write(outcome: Outcome, call: LoadedCall, got: torch.Tensor) -> Outcome:
    return (
        replace(outcome, lost=lost_write(call, got)) if outcome.kind in ("not-rounding", "lower-precision") else outcome
    )


# Calls that round


def _resembles_answer(fit: Fit) -> bool:
    """Whether a result is still recognisably the answer. A long 16-bit sum has noise enough to excuse even zeros."""
    errors, answers = finite(fit.error), finite(fit.hypothesis.answer)
    whole = np.linalg.norm(errors) <= _MOST_NARROW_ERROR * np.linalg.norm(answers)
    return bool(whole and np.abs(errors).max() <= _MOST_NARROW_ERROR * np.abs(answers).max())


def _question(part: Part, which: int, got: torch.Tensor) -> tuple[Op, Sequence[Any], torch.Tensor, dict[str, Any]]:
    """What the diagnosis is given: an operation, its inputs, the result and the options."""
    if which == 0 and (named := part.named) is not None:
        return named.name, named.inputs, got if named.shape is None else got.reshape(named.shape), named.options
    return part.function(which), part.inputs, got, {}


def _values(tensor: torch.Tensor) -> Array:
    return (tensor if tensor.dtype is torch.float32 else tensor.float()).numpy()  # type: ignore[no-any-return]


def _fits_measured_noise(chunk: Chunk, which: int) -> bool:
    op, inputs, got, options = _question(chunk.part, which, chunk.got)
    _, judgement = judge(op, *inputs, got=got, thorough=True, **options)
    hypothesis = judgement.fit.hypothesis
    return judgement.verdict == "rounding" and hypothesis.measured and hypothesis.mechanism == screen.MECHANISM


def _passes_screen(chunk: Chunk, which: int) -> bool:
    """Measuring noise takes many runs. So that is done on only the rows or heads that need it, if those are few."""
    try:
        op, inputs, got, options = _question(chunk.part, which, chunk.got)
        if got.dtype not in _SCREENED or not all(x is None or x.dtype in _SCREENED for x in inputs):
            return False
        arrays = [None if x is None else _values(x) for x in inputs]
        left = screen.left_to_measure(op, arrays, _values(got), _SCREENED[got.dtype], **options)
        if left is None or not left.size:
            return left is not None
        needed = around(chunk, which, left)
        return needed.got.numel() < chunk.got.numel() and _fits_measured_noise(needed, which)
    except CALL_ERRORS:
        return False  # If the call is at fault, the diagnosis says how.


def _attempts(chunk: Chunk, which: int) -> Iterator[tuple[Subject, Judgement]]:
    """The diagnosis in the tensors' formats, and then with what this op's 16-bit kernels are known to do."""
    part = chunk.part
    op, inputs, got, options = _question(part, which, part.reconciled(which, chunk.got))
    options = {**options, "rounds_intermediates": part.rule.rounds_intermediates}
    yield judge(op, *inputs, got=got, **options)
    if part.arguments.get("device", "cpu") != "cpu":
        # The op's own definition is right on any device, and other versions of PyTorch keep to it.
        yield from _attempts(replace(chunk, part=replace(part, arguments=part.arguments | {"device": "cpu"})), which)
    dtype = part.inputs[0].dtype
    if dtype not in _HALF_FORMATS:
        return
    if part.rule.rounds_intermediates and (which > 0 or part.rule.widens_results) and got.dtype == torch.float32:
        # A result that is saved in float32, such as attention's normaliser, is no better than the steps to it.
        yield judge(op, *inputs, got=got.to(dtype), **options)
    if part.rule.accumulates_narrowly:
        subject, judgement = judge(op, *inputs, got=got, arithmetic=_HALF_FORMATS[dtype], **options)
        if judgement.verdict == "rounding" and not _resembles_answer(judgement.fit):
            judgement = judgement._replace(verdict="undecided")
        yield subject, judgement


@np.errstate(all="ignore")
def judge_chunk(chunk: Chunk, which: int) -> Outcome:
    """The verdict on result number `which`."""
    if chunk.work > MOST_WORK:
        return Outcome("unjudged", "it is too large to judge; capture a smaller batch")
    chunk = chunk.loaded()
    if _passes_screen(chunk, which):
        return _PASSED
    part, failed = chunk.part, []
    for subject, judgement in _attempts(chunk, which):
        if judgement.verdict == "rounding":
            return Outcome("rounding", str(judgement.fit.hypothesis.mechanism))
        failed.append((subject, judgement))
    subject, judgement = next((each for each in failed if each[1].verdict == "undecided"), failed[0])
    mechanism = judgement.fit.hypothesis.mechanism
    detail = finding(subject, stated_hypothesis(subject), judgement)
    at = np.unravel_index(np.ravel_multi_index(detail.at, subject.shape) if detail.at else 0, chunk.got.shape)
    detail = replace(detail, at=chunk.in_whole(tuple(map(int, at))))
    cause = "; or ".join(detail.suspects) if detail.verdict == "not-rounding" and detail.suspects else detail.mechanism
    return Outcome(detail.verdict, cause, part.slots[which].index, mechanism=mechanism, detail=detail)


def _judge_result(part: Part, which: int, got: torch.Tensor, whole: bool) -> Iterator[Outcome]:
    part.check_fits(got)
    for chunk in chunks(part, which, got) if whole else [sample(part, which, got)]:
        yield judge_chunk(chunk, which)
        if not whole and chunk.got.numel() < got.numel():
            yield Outcome("sampled", "it is large, and --sample was asked for", share=chunk.got.numel() / got.numel())


def _results(call: LoadedCall, part: Part) -> list[torch.Tensor]:
    return [slot.find(call.mutated, call.returned) for slot in part.slots]


def _judge_parts(call: LoadedCall, parts: Sequence[Part], whole: bool) -> Iterator[Outcome]:
    for part in parts:
        for which, got in enumerate(_results(call, part)):
            if got is None or not got.numel():
                continue
            try:
                yield _with_lost_write(_most_alarming(_judge_result(part, which, got, whole), "exact"), call, got)
            except CALL_ERRORS as error:
                yield _failed(error)


def _judge_program(call: LoadedCall, parts: Sequence[Part], whole: bool) -> Outcome:
    scan = None
    if (base_name(call.op), call.device) == ("cumprod", "cuda") and 0 < call.written[0].numel() <= _LONGEST_SCAN:
        from fpsim.torch.audits.running_products import scan_verdict  # It loads the simulation.

        scan = scan_verdict(call)
    if scan and scan[0] == "rounding":
        return Outcome(*scan)
    outcome = _most_alarming(_judge_parts(call, parts, whole), "exact")
    return Outcome(*scan) if scan and outcome.kind in OUTCOMES[-2:] else outcome


# Exact calls


def _judge_exact(call: LoadedCall) -> Iterator[Outcome]:
    for output, mismatch in mismatches(call):
        yield _with_lost_write(Outcome("not-rounding", mismatch, output), call, call.written[output])


def _failed(error: Exception) -> Outcome:
    if isinstance(error, FpsimError):
        return Outcome("unjudged", first_line(error))
    return Outcome("unjudged", f"its reference failed with {type(error).__name__}: {first_line(error)}")


def _lowered(record: Record) -> tuple[LoadedCall, Lowering]:
    call = load(record)
    return call, lower(call.op, call.args, call.kwargs, device=call.device, returned=call.returned)


def watch_record(record: Record, watch: Watch) -> Outcome | None:
    """Only the `watch` of `judge_record`, for a call that was judged elsewhere. It has an outcome if that fails."""
    try:
        watch(*_lowered(record))
    except CALL_ERRORS as error:
        return _failed(error)
    return None


def judge_record(record: Record, *, whole: bool, watch: Watch | None = None) -> Outcome | None:
    """What became of one call, or None if it has no values to judge. `watch` is shown the call once it is loaded."""
    try:
        call, lowering = _lowered(record)
        if lowering.kind == "valueless":
            return None
        if watch is not None:
            watch(call, lowering)
        if lowering.kind == "unknown":
            raise UnsupportedError(lowering.reason)
        if lowering.kind == "random" and base_name(call.op) in RULES:
            raise UnsupportedError("it applies dropout inside the kernel, with a mask that no capture holds")
        if lowering.kind == "program":
            outcome = _judge_program(call, lowering.parts, whole)
        else:
            outcome = _most_alarming(_judge_exact(call) if lowering.kind == "exact" else (), lowering.kind)
            if outcome.kind == "exact" and lowering.reason:
                outcome = Outcome("rounding", lowering.reason)
        if outcome.kind in OUTCOMES[-3:] and record.flags.get("reproducible"):
            from fpsim.torch.audits.reproduced_calls import has_reproducible_bits  # It loads the whole mode.

            if has_reproducible_bits(call):
                outcome = Outcome("rounding", "the arithmetic of fpsim's reproducible mode")
    except CALL_ERRORS as error:
        outcome = _failed(error)
    return outcome
