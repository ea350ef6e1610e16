"""What a narrower format must show before it may explain a result.

Its noise is wide, and in a long program it would cover most bugs. So there are three tests besides its limits:

- `worth_trying` leaves it out where the result has too few digits to show it, or a usual bug fits better.
- `could_cause` runs the operation once with that format really in use. The run must move a sample of the outputs about
  as far as the result is off. If it rounds the inputs, it must move them the same way, and so come nearer.
- `only_excuses` refuses a fit that covers a few wrong outputs, although it would have moved the others too.
"""

from __future__ import annotations

import math

import numpy as np

from fpsim.array.containers import Array, spacing
from fpsim.diagnosis.alternatives import lower_alternatives, shows_format
from fpsim.diagnosis.bugs.error_patterns import hides_a_bug, is_plain_bug
from fpsim.diagnosis.bugs.suspects import simple_bugs
from fpsim.diagnosis.fits import MANY_OUTPUTS, Fit, finite, typical_size
from fpsim.diagnosis.mechanisms import Cause, Mechanism
from fpsim.diagnosis.subjects.base import Subject
from fpsim.diagnosis.subjects.samples import spread
from fpsim.ieee.arithmetic import Arithmetic
from fpsim.ieee.formats import BFLOAT16, BINARY32

# A value given as text is vague if its error is under this many times the uncertainty of its last digit.
VAGUE_WIDTHS = 8
# The formats that a library may use unasked differ by at least three bits, so by more than this factor in noise.
FAR_NOISIER = 3
# The sample has this many outputs, or fewer with this many terms in all.
SAMPLE_OUTPUTS = 1024
SAMPLE_TERMS = 2**17
# Errors are compared by their upper quartile. The result's may be this many times larger, or smaller, than the run's.
LARGER, SMALLER = 4, 8
# A kernel may round only one of its steps, and then errs by no more than this many roundings of a typical output.
FEW_ROUNDINGS = 8
# Errors from narrower inputs have the sign of the run's at this share of the outputs, even if only half of a program's
# products were narrowed. On few outputs it takes more: this many standard deviations more than chance gives.
AGREEING_SIGNS = 0.7
CHANCE_DEVIATIONS = 2.6


def worth_trying(subject: Subject, first: Fit) -> list[Mechanism]:
    """The narrower mechanisms that a result could show. `first` is its fit in the stated formats."""
    observation = first.observation
    if is_plain_bug(subject, first) or (np.isnan(first.error[first.worst]) and subject.suspects(first)):
        return []
    mechanisms = list(lower_alternatives(subject, first))
    # A value with so few digits that it fits several hypotheses is evidence for none, unless they are binary32's own.
    if np.any(VAGUE_WIDTHS * observation.width > np.abs(first.error).max()):
        mechanisms = [mechanism for mechanism in mechanisms if mechanism.format == BINARY32]
    # A few round numbers, such as one zero, come out of too many things to show narrower inputs, if a bug fits too.
    is_round = first.outputs < MANY_OUTPUTS and observation.format.holds(BINARY32) and observation.fits(BFLOAT16)
    if is_round and subject.suspects(first):
        mechanisms = [mechanism for mechanism in mechanisms if mechanism.narrows_additions]
    return mechanisms


def _size(errors: Array) -> float:
    return float(np.quantile(np.abs(finite(errors)), 3 / 4))


def _same_way(shift: Array, error: Array) -> bool:
    # Outputs that repeat, or nearly, have the same errors and count once.
    distinct = np.unique(np.round(1024 * np.log2(np.abs(shift))), return_index=True)[1]
    if len(distinct) < MANY_OUTPUTS:
        return True
    agreeing = np.mean((np.sign(shift) == np.sign(error))[distinct])
    if agreeing < max(AGREEING_SIGNS, (1 + CHANCE_DEVIATIONS / math.sqrt(len(distinct))) / 2):
        return False
    return _size(error - shift) < _size(error)


def could_cause(subject: Subject, mechanism: Mechanism, first: Fit, closest: Fit) -> bool:
    """Whether the mechanism is worth fitting. `first` is the fit in the stated formats, and `closest` the best yet."""
    if mechanism.cause is Cause.NARROW_ACCUMULATOR:
        return not closest.explains_most  # It would have moved them all.
    is_split = mechanism.cause is Cause.POSSIBLE_SPLIT
    if first.outputs < MANY_OUTPUTS or not (mechanism.inputs or mechanism.narrows_intermediates or is_split):
        return True
    wanted = SAMPLE_OUTPUTS
    if terms := subject.operation.n:  # Each sum costs its terms, and few show that a fit is already close.
        wanted = 2 * MANY_OUTPUTS if closest.explains_most else min(max(SAMPLE_TERMS // terms, MANY_OUTPUTS), wanted)
    at = np.union1d(spread(first.outputs, wanted), np.ravel_multi_index(first.worst, subject.shape))
    answers = subject.answers_under(mechanism, at)
    if answers is None:
        return False
    right, error = np.asarray(first.hypothesis.answer).flat[at], first.error.flat[at]
    shift = answers - right
    result = mechanism.format if mechanism.narrows_result else first.hypothesis.result
    last_rounding = spacing(finite(answers), result) / 2 + first.observation.width.flat[at]
    usual = last_rounding + first.limits[0].flat[at]
    lost = np.isfinite(right) & ~np.isfinite(answers)
    # One run shows how large errors can be, unless it overflowed, made lucky choices, or had far wider sums.
    bounds_errors = not (lost.any() or subject.makes_choices or mechanism.format == BINARY32)
    if mechanism.lower and np.mean(lost & np.isfinite(error)) > 1 / 4:
        return False
    if is_split:  # It rounds each product many times, where the run does once.
        return not bounds_errors or _size(error) <= LARGER * SMALLER * _size(shift) + _size(usual)
    if bounds_errors and _size(error) > LARGER * _size(shift) + _size(usual):
        return False
    if bounds_errors and np.abs(finite(error)).max() > LARGER * SMALLER * np.max(np.abs(finite(shift)) + usual):
        return mechanism.inputs is not None  # A wrong element is then described beside the narrower inputs.
    if _size(error) < (_size(shift) - _size(usual)) / SMALLER:
        sizes = np.abs(first.hypothesis.answer) + typical_size(finite(right))
        slight = np.abs(first.error) <= FEW_ROUNDINGS * Arithmetic(mechanism.format).unit_roundoff * sizes
        return mechanism.narrows_intermediates and bool(np.all(slight | (first.distance <= first.limits[0])))
    if mechanism.inputs is None:
        return True
    if closest.explains_most and not mechanism.narrows_result:
        moved = np.abs(answers - np.asarray(closest.hypothesis.answer).flat[at])
        if np.mean(moved > closest.limits[1].flat[at] + closest.slack.flat[at]) > 1 / 2:
            return False  # It would move the outputs that are already explained.
    telling = np.abs(shift) > last_rounding
    return _same_way(shift[telling], error[telling])


def only_excuses(subject: Subject, fit: Fit, first: Fit, closest: Fit) -> bool:
    """Whether a fit owes its success to wide noise, with no sign that its mechanism was at work."""
    mechanism, nearest = fit.hypothesis.mechanism, closest.hypothesis.mechanism
    if mechanism.narrows_intermediates and nearest.inputs is not None and nearest.format == mechanism.format:
        # The inputs are known to be narrow, so the steps are judged as they would be had that been stated.
        return hides_a_bug(subject, closest, fit) or bool(simple_bugs(subject, first))
    if (closest.explains_most and _far_noisier(fit, closest)) or _only_noisier(fit, first):
        return True
    if mechanism.narrows_intermediates:
        return hides_a_bug(subject, first, fit) or bool(simple_bugs(subject, first))
    return mechanism.narrows_additions and not _shows_accumulator(first, fit)


def _far_noisier(fit: Fit, other: Fit) -> bool:
    return bool(np.median(fit.hypothesis.deviation) > FAR_NOISIER * np.median(other.hypothesis.deviation))


def _only_noisier(fit: Fit, first: Fit) -> bool:
    """Whether narrower inputs excuse a few wrong outputs by their noise, without moving the answer toward them."""
    mechanism = fit.hypothesis.mechanism
    few = first.explains_most or (first.outputs < MANY_OUTPUTS and fit.hypothesis.runs is None)
    if mechanism.inputs is None or not few or not first.outliers.any():
        return False
    return bool(np.median((fit.distance / first.distance)[first.outliers]) > 1 / 2)


def _shows_accumulator(first: Fit, fit: Fit) -> bool:
    """Whether a result can show an accumulator that is narrower than was stated. One large error cannot."""
    if fit.hypothesis.mechanism.format == BINARY32:
        return True  # Its errors are small, and it is tried only on results that are binary32 values.
    runs = fit.hypothesis.runs
    if runs is not None and fit.observation.at(runs.at).agrees(runs.totals[0]).all():
        return True  # A plain loop in that format gives these bits.
    return fit.outputs >= MANY_OUTPUTS or shows_format(first, fit.hypothesis.mechanism.format)
