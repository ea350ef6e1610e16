"""From a verdict to a finding: its worst output, the mechanism by name, and what to do."""

from __future__ import annotations

import numpy as np

from fpsim.array.containers import same_bits
from fpsim.array.exact import Exact
from fpsim.diagnosis.bugs.suspects import suspects
from fpsim.diagnosis.findings import Finding, Matches, Stall
from fpsim.diagnosis.fits import MANY_OUTPUTS, Fit, Hypothesis, finite, limits
from fpsim.diagnosis.mechanisms import Cause, Mechanism
from fpsim.diagnosis.subjects.base import Subject
from fpsim.diagnosis.verdicts import Judgement

# Random errors rarely reach this many standard deviations. A larger one may come from a stalled sum, which has grown
# so large that new terms round away.
STALL_DEVIATIONS = 4


def _fix(subject: Subject, judgement: Judgement, stall: Stall | None) -> str:
    verdict, fit = judgement
    mechanism = fit.hypothesis.mechanism
    wider = "binary32 (dtype=float32)" if subject.adds_narrowly(mechanism) else "binary64 (dtype=float64)"
    if verdict == "not-rounding":
        return "look for a bug: check loop bounds, indexing, masks and races, and that both sides get the same inputs"
    if mechanism.cause is Cause.PRINTED_INPUTS:
        return "the inputs look printed with fewer digits than they had: save them as .npy, and diagnose those"
    if mechanism.cause is Cause.POSSIBLE_SPLIT:
        return "rerun it with a binary32 result, or binary32 merges: a split's error will vanish, and a bug's will not"
    if verdict == "undecided" and subject.proves_nothing(fit):
        return (
            f"rounding could do almost anything to this function: diagnose fewer steps at a time, or rerun in {wider}"
        )
    if verdict == "undecided":
        return f"rerun the computation in {wider}: rounding error will all but vanish, and a bug will not"
    if verdict == "lower-precision" and mechanism.is_tf32:
        return (
            'turn TF32 off: torch.set_float32_matmul_precision("highest") and torch.backends.cudnn.allow_tf32 = False, '
            'precision="highest" in JAX, input_precision="ieee" in Triton\'s tl.dot, or NVIDIA_TF32_OVERRIDE=0'
        )
    if verdict == "lower-precision" and mechanism.blocks is not None:
        return f"if that is meant, give the other side the same inputs: quantize both to {mechanism.blocks} along K"
    if mechanism.cause is Cause.FLUSHED_INPUTS:
        return "the matrix cores of AMD's MI200 series do this: scale the inputs up, or use bfloat16"
    if verdict == "lower-precision":
        return "look for autocast or a stray cast, and pass the accumulator's dtype explicitly"
    if np.any(np.isinf(fit.hypothesis.answer) & np.isnan(fit.observation.values)):
        return "a compensated sum subtracts an infinite term from itself, which is NaN: add such data plainly"
    if not np.isfinite(fit.error).all():
        return "the result or a partial sum is beyond its format's range: use a wider format, or scale the inputs down"
    if mechanism.cause is Cause.SPLIT:
        return (
            "have cuBLAS merge in binary32: in PyTorch, set torch.backends.cuda.matmul."
            "allow_bf16_reduced_precision_reduction (or allow_fp16_...) to False"
        )
    if stall is not None:
        return f"accumulate in {wider}, or add pairwise or in blocks, so that no running sum dwarfs its terms"
    return "compare with the tolerance below; for equal bits, fix the order or use a reproducible sum (binned)"


def _suspects(subject: Subject, judgement: Judgement, plain: Fit) -> list[str]:
    verdict, fit = judgement
    if verdict == "not-rounding":
        return suspects(subject, fit)
    # With few outputs a bug can land where a noisier mechanism would, so its suspects are listed too.
    if verdict != "rounding" and fit.outputs < MANY_OUTPUTS and plain.outliers.any():
        return suspects(subject, plain) if np.isfinite(plain.error).all() else []
    return []


def _stall(subject: Subject, fit: Fit, at: tuple[int, ...]) -> Stall | None:
    deviation = np.broadcast_to(fit.hypothesis.deviation, subject.shape)[at]
    return subject.stall(fit, at) if fit.distance[at] > STALL_DEVIATIONS * deviation else None


def _hidden_bug(fit: Fit, stated: Hypothesis) -> float:
    """The largest outer limit, be it the fit's own or one that real orders would have set if it were in doubt."""
    outer = np.maximum(fit.limits[1], limits(stated.deviation, stated.bias, fit.outputs)[1]) + fit.slack
    in_range = np.isfinite(fit.error)
    return float(np.max(outer, where=in_range, initial=0)) if in_range.any() else np.inf


def finding(subject: Subject, stated: Hypothesis, judgement: Judgement) -> Finding:
    """All that a report says about one result. Errors are measured from the `stated` hypothesis's answer."""
    verdict, fit = judgement
    observation, mechanism = fit.observation, fit.hypothesis.mechanism
    plain = Fit(stated, observation)
    explained = verdict in ("rounding", "lower-precision")
    at = fit.worst
    if explained:
        at = tuple(map(int, np.unravel_index(np.argmax(np.abs(plain.error)), subject.shape)))
    value = observation.values[at]
    exact = subject.exact_at(at) or Exact.of(np.reshape(stated.answer[at], 1))
    error, ulps = exact.errors(np.reshape(value, 1), observation.format)

    overflowed = np.isfinite(stated.answer) & ~np.isfinite(observation.values)
    stall = _stall(subject, fit, at) if explained else None
    if stall is not None:
        mechanism = Mechanism(Cause.STAGNATION, subject.accumulator(mechanism))
    elif verdict == "rounding" and not np.isfinite(value) and not same_bits(value, stated.answer[at]):
        mechanism = Mechanism(Cause.OVERFLOW if overflowed[at] else Cause.INFINITE_INPUT, mechanism.format)
    matches = Matches() if verdict == "not-rounding" else subject.matches(fit)
    moved_by_inputs = np.abs(finite(fit.hypothesis.answer[at] - stated.answer[at]))
    return Finding(
        verdict=verdict,
        mechanism=str(mechanism),
        fix=_fix(subject, judgement, stall),
        at=at,
        value=float(value),
        width=float(observation.width[at]),
        exact=exact.floats().item(),
        error=error.item(),
        ulps=ulps.item(),
        limit=float(fit.room[at] + moved_by_inputs),
        hidden_bug=_hidden_bug(fit, stated),
        outliers=int(fit.outliers.sum()) if verdict == "not-rounding" else 0,
        matches=matches.models,
        chance=matches.chance,
        stall=stall,
        suspects=tuple(_suspects(subject, judgement, plain)),
        compared=matches.compared,
        overflowed=int(overflowed.sum()) if explained else 0,
    )
