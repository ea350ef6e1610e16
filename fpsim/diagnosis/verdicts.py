"""Is a result that disagrees a bug, or only rounding?

A *mechanism* is one way in which finite precision may have moved a result, such as the order of additions or inputs
rounded to tf32. The operation, seen as a `Subject`, turns a mechanism into a *hypothesis*: the answer that it would
give, and the noise around that. The noise sets two limits for each output. An error inside the inner one is usual,
and one past the outer one is an *outlier*, which rules the hypothesis out. The *stated formats* are those of the
inputs, the accumulator and the result, as the user gave them or as the dtypes imply. The verdict is:

- `rounding`, if a hypothesis in the stated formats keeps every output inside its inner limit, or a known order gives
  the very same bits;
- `undecided`, if none does, but one in the stated formats has no outlier;
- `lower-precision`, if those are all ruled out, one with a narrower format fits, and the result has digits enough to
  show it;
- `not-rounding` otherwise.

Inputs in a block format are `lower-precision` too. Only a very close fit counts (block_inputs.py), so they are tried
as soon as the first hypothesis fails.

A 16-bit accumulator makes so much noise that most bugs fit inside it, so it has to earn its place. It is not tried
once a quieter hypothesis fits most outputs, since it would have moved them all. Many outputs must also look like its
work (patterns.py), and a few must be what a known order gives.
"""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from fpsim.compute.operations.base import Progress
from fpsim.diagnosis.alternatives import (
    block_alternatives,
    fitted,
    lower_alternatives,
    shows_format,
    stated_alternatives,
    would_move_most,
)
from fpsim.diagnosis.bugs.error_patterns import unlike_rounding
from fpsim.diagnosis.bugs.suspects import simple_bugs
from fpsim.diagnosis.fits import MANY_OUTPUTS, MOST_OUTPUTS, Fit, finite
from fpsim.diagnosis.mechanisms import Cause
from fpsim.diagnosis.observations import Observation
from fpsim.diagnosis.subjects.base import Subject
from fpsim.ieee.formats import BINARY32

# A value given as text is vague if its error is under this many times the uncertainty of its last digit.
VAGUE_WIDTHS = 8
# The formats that a library may use unasked differ by at least three bits, so by more than this factor in noise.
FAR_NOISIER = 3
# A few outputs that are off by no more than this many last roundings need no known order to vouch for them.
SMALL_ERROR = 8
# Roughly the share of the whole search that the first hypothesis takes.
STATED_SHARE = 0.25


class Judgement(NamedTuple):
    """A verdict, and the fit that it rests on. A bug is described against the fit that comes closest."""

    verdict: str
    fit: Fit


@np.errstate(all="ignore")
def decide(subject: Subject, observation: Observation, progress: Progress = lambda done: None) -> Judgement:
    """The verdict on one result. Known orders are searched only if nothing else clears it."""
    first = fitted(subject, subject.stated, observation)
    assert first is not None
    if first.explains and not unlike_rounding(subject, first):
        return Judgement("rounding", first)

    progress(STATED_SHARE)
    tried = [first]
    nearest_blocks = first
    for mechanism in block_alternatives(subject, first):
        if fit := fitted(subject, mechanism, observation):
            if fit.explains and not unlike_rounding(subject, fit):
                return Judgement("lower-precision", fit)
            nearest_blocks = _closer(nearest_blocks, fit)
    if nearest_blocks is not first:
        return Judgement("not-rounding", nearest_blocks)

    for mechanism in stated_alternatives(subject, observation):
        if fit := fitted(subject, mechanism, observation):
            if _swallows_outliers(fit, tried) or unlike_rounding(subject, fit):
                if fit.explains and subject.matches(fit).models:
                    return Judgement("rounding", fit)
            elif _is_convincing(fit):
                return Judgement("rounding", fit)
            else:
                tried.append(fit)

    for fit in tried:
        if _may_be_a_known_order(fit) and subject.matches(fit).models:
            return Judgement("rounding", fit)
    for fit in tried:
        if not fit.outliers.any() and not unlike_rounding(subject, fit):
            return Judgement("undecided", fit)

    closest = first
    for fit in tried:
        closest = _closer(closest, fit)
    return _lower_precision_or_bug(subject, first, closest, progress)


def _swallows_outliers(fit: Fit, quieter: list[Fit]) -> bool:
    """Whether 16-bit additions would excuse a few wrong outputs, though they would have moved others too."""
    cause, first = fit.hypothesis.mechanism.cause, quieter[0]
    if cause is Cause.POSSIBLE_SPLIT and first.explains_most:
        # Two slices move little but the outputs whose partial sums cancel.
        exposure = finite(fit.hypothesis.deviation / first.room).ravel()
        exposed = np.argpartition(-exposure, MANY_OUTPUTS - 1)[:MANY_OUTPUTS]
        return bool(np.mean((first.distance <= first.limits[0]).flat[exposed]) >= MOST_OUTPUTS)
    return cause is Cause.OWN_FORMAT and any(each.explains_most for each in quieter)


def _may_be_a_known_order(fit: Fit) -> bool:
    """Whether equal bits would clear a result. In 16 bits they are too easily chance to outweigh an outlier."""
    cause = fit.hypothesis.mechanism.cause
    return cause is Cause.ORDER or (cause is Cause.OWN_FORMAT and not fit.outliers.any())


def _is_convincing(fit: Fit) -> bool:
    """Whether a hypothesis in the stated formats clears a result with no help from a known order."""
    mechanism = fit.hypothesis.mechanism
    if mechanism.cause is Cause.PRINTED_INPUTS:
        return False  # Only the user knows whether digits were lost.
    if mechanism.cause is Cause.POSSIBLE_SPLIT:
        return False  # Its noise could hide a bug, and no bits vouch for it.
    if mechanism.narrows_additions and fit.outputs < MANY_OUTPUTS:
        return fit.explains and bool(np.all(fit.distance <= SMALL_ERROR * fit.slack))
    return fit.explains


def _lower_precision_or_bug(subject: Subject, first: Fit, closest: Fit, progress: Progress) -> Judgement:
    """The verdict once the stated formats are ruled out."""
    observation = first.observation
    mechanisms = list(lower_alternatives(subject, first))
    # A value with so few digits that it fits several hypotheses is evidence for none, unless they are binary32's own.
    if np.any(VAGUE_WIDTHS * observation.width > np.abs(first.error).max()):
        mechanisms = [mechanism for mechanism in mechanisms if mechanism.format == BINARY32]
    for done, mechanism in enumerate(mechanisms):
        progress(STATED_SHARE + (1 - STATED_SHARE) * done / len(mechanisms))
        if mechanism.narrows_additions and closest.explains_most:
            break
        if closest.explains_most and would_move_most(subject, mechanism, closest):
            continue
        fit = fitted(subject, mechanism, observation)
        if fit is None or (mechanism.narrows_additions and not _shows_accumulator(first, fit)):
            continue
        if closest.explains_most and _far_noisier(fit, closest):
            continue  # Its noise would cover the few wrong outputs, but would have moved the others too.
        if mechanism.cause is Cause.NARROW_INTERMEDIATES and simple_bugs(subject, first):
            continue  # Its noise would cover a small mistake that fits far better.
        if fit.explains and not unlike_rounding(subject, fit):
            return Judgement("lower-precision", fit)
        closest = _closer(closest, fit)
        del fit  # It holds several arrays of the result's size, which the next one needs room for.
    return Judgement("not-rounding", closest)


def _far_noisier(fit: Fit, other: Fit) -> bool:
    return bool(np.median(fit.hypothesis.deviation) > FAR_NOISIER * np.median(other.hypothesis.deviation))


def _shows_accumulator(first: Fit, fit: Fit) -> bool:
    """Whether a result can show an accumulator that is narrower than was stated. One large error cannot."""
    if fit.hypothesis.mechanism.format == BINARY32:
        return True  # Its errors are small, and it is tried only on results that are binary32 values.
    runs = fit.hypothesis.runs
    if runs is not None and fit.observation.at(runs.at).agrees(runs.totals[0]).all():
        return True  # A plain loop in that format gives these bits.
    return fit.outputs >= MANY_OUTPUTS or shows_format(first, fit.hypothesis.mechanism.format)


def _closer(closest: Fit, fit: Fit) -> Fit:
    """Of two fits that fail, the one that explains most outputs with fewer outliers, or else the earlier."""
    if not fit.explains_most or not fit.outliers.any():
        return closest
    if closest.explains_most and closest.outliers.sum() <= fit.outliers.sum():
        return closest
    return fit
