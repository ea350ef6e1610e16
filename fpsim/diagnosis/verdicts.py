"""Is a result that disagrees a bug, or only rounding?

A *mechanism* is one way in which finite precision may have moved a result, such as the order of additions or inputs
rounded to tf32. The operation, wrapped as a `Subject`, turns a mechanism into a *hypothesis*: the answer that it would
give, and the noise around that. The noise is estimated, and then measured if the verdict could depend on it. It sets an
inner limit for each output, at about five standard deviations, and an outer one at about eight. Both grow with the
number of outputs, and widen where errors fall one way, as a stalled sum's do. A `Fit` compares a result with a
hypothesis. It *explains* the result if every output is inside its inner limit, and an output past the outer one is an
*outlier*. It *explains most* if nine outputs in ten are near the answer, so that the rest look like a bug.

The *stated formats* are those of the inputs, the accumulator and the result, as the user gave them or as the dtypes
imply. A *known order* is one that fpsim models, such as a plain loop's or NumPy's. Mechanisms are tried from the least
noisy to the most, and the first step that applies gives the verdict:

1. The stated formats, added in any order, explain it: `rounding`.
2. A sample of the outputs singles out a block format for the inputs, such as MXFP8. If that explains the result it is
   `lower-precision`, and if it leaves a few outliers, `not-rounding`. This goes early since 16-bit noise would hide it.
3. Tensor cores' truncation explains it, or 16-bit data was added (`OWN_FORMAT`) or kept between steps
   (`OWN_INTERMEDIATES`) in its own format, or a known order gives the very same bits: `rounding`.
4. A hypothesis from step 1 or 3 has no outlier, though it does not clear the result: `undecided`.
5. A narrower format than was stated explains it: `lower-precision`. Otherwise it is `not-rounding`.

Wide noise would cover most bugs. So a real run in a narrow format must move the outputs about as far as they are off
(narrow_formats.py), and the errors must have no pattern (bugs/error_patterns.py). In a function of many steps the noise
can be as large as the answer. Fitting inside it then proves nothing, and `rounding` becomes `undecided` unless a known
order gives the bits.

Take a binary32 matrix product that is off by about 0.005 everywhere. Its noise is 0.00001, so steps 1 to 4 fail. With
its inputs rounded to tf32 the answer moves to within 0.00001 of the result, and the verdict is `lower-precision`. Had a
term been left out, no mechanism would come near, and bugs/suspects.py would name the term.
"""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from fpsim.compute.operations.base import Progress
from fpsim.diagnosis.alternatives import block_alternatives, fitted, stated_alternatives
from fpsim.diagnosis.bugs.error_patterns import hides_a_bug, spares_the_exposed, unlike_rounding
from fpsim.diagnosis.fits import MANY_OUTPUTS, Fit
from fpsim.diagnosis.mechanisms import Cause
from fpsim.diagnosis.narrow_formats import could_cause, only_excuses, worth_trying
from fpsim.diagnosis.observations import Observation
from fpsim.diagnosis.subjects.base import Subject

# A few outputs that are off by no more than this many half-ULPs of the result need no known order to vouch for them.
SMALL_ERROR = 8
# Roughly the share of the whole search that the first hypothesis takes.
STATED_SHARE = 0.25


class Judgement(NamedTuple):
    """A verdict, and the fit that it rests on. A bug is described against the fit that comes closest."""

    verdict: str
    fit: Fit


@np.errstate(all="ignore")
def decide(subject: Subject, observation: Observation, progress: Progress = lambda done: None) -> Judgement:
    """The verdict on one result."""
    verdict, fit = _search(subject, observation, progress)
    if verdict == "rounding" and subject.proves_nothing(fit) and not subject.matches(fit).models:
        verdict = "undecided"
    return Judgement(verdict, fit)


def _search(subject: Subject, observation: Observation, progress: Progress) -> Judgement:
    """The five steps, in turn. Known orders take long to run, so they are searched only if nothing else serves."""
    # Step 1
    first = fitted(subject, subject.stated, observation)
    assert first is not None
    if first.explains and not unlike_rounding(subject, first):
        return Judgement("rounding", first)

    # Step 2
    progress(STATED_SHARE)
    nearest_blocks = first
    for mechanism in block_alternatives(subject, first):
        if fit := fitted(subject, mechanism, observation):
            if fit.explains and not unlike_rounding(subject, fit):
                return Judgement("lower-precision", fit)
            nearest_blocks = _closer(nearest_blocks, fit)
    if nearest_blocks is not first:
        return Judgement("not-rounding", nearest_blocks)

    # Step 3
    tried = [first]
    for mechanism in stated_alternatives(subject, observation):
        if not subject.rounds_intermediates and not could_cause(subject, mechanism, first, first):
            continue
        if fit := fitted(subject, mechanism, observation):
            if _swallows_outliers(subject, fit, tried) or unlike_rounding(subject, fit):
                if fit.explains and subject.matches(fit).models:
                    return Judgement("rounding", fit)
            elif _is_convincing(fit):
                return Judgement("rounding", fit)
            else:
                tried.append(fit)

    for fit in tried:
        if _may_be_a_known_order(fit) and subject.matches(fit).models:
            return Judgement("rounding", fit)

    # Step 4
    for fit in tried:
        if not fit.outliers.any() and not unlike_rounding(subject, fit):
            return Judgement("undecided", fit)

    # Step 5
    closest = first
    for fit in tried:
        closest = _closer(closest, fit)
    return _lower_precision_or_bug(subject, first, closest, progress)


def _swallows_outliers(subject: Subject, fit: Fit, quieter: list[Fit]) -> bool:
    """Whether a noisy mechanism would excuse a few wrong outputs, while the rest show no trace of it."""
    cause, first = fit.hypothesis.mechanism.cause, quieter[0]
    if cause is Cause.POSSIBLE_SPLIT:
        return spares_the_exposed(first, fit)  # Splitting K in two mainly moves the outputs whose halves cancel.
    if cause is Cause.OWN_INTERMEDIATES:
        return not subject.rounds_intermediates and hides_a_bug(subject, first, fit)
    return cause is Cause.OWN_FORMAT and any(each.explains_most for each in quieter)


def _may_be_a_known_order(fit: Fit) -> bool:
    """Whether equal bits would clear a result. In 16 bits they are too easily chance to outweigh an outlier."""
    cause = fit.hypothesis.mechanism.cause
    return cause is Cause.ORDER or (cause is Cause.OWN_FORMAT and not fit.outliers.any())


def _is_convincing(fit: Fit) -> bool:
    """Whether a hypothesis in the stated formats clears a result with no help from a known order."""
    mechanism = fit.hypothesis.mechanism
    if mechanism.cause is Cause.PRINTED_INPUTS:
        return False  # Pasted inputs may be exact or shortened, and we cannot tell.
    if mechanism.cause is Cause.POSSIBLE_SPLIT:
        return False  # Its noise could hide a bug, and no bits vouch for it.
    if mechanism.cause is Cause.SIGNS_APART and fit.outputs < MANY_OUTPUTS:
        return False  # That order leaves the low bits zero, but a few outputs may have those by chance.
    if mechanism.narrows_additions and fit.outputs < MANY_OUTPUTS:
        return fit.explains and bool(np.all(fit.distance <= SMALL_ERROR * fit.slack))
    return fit.explains


def _lower_precision_or_bug(subject: Subject, first: Fit, closest: Fit, progress: Progress) -> Judgement:
    """The verdict once the stated formats are ruled out. `closest` is the best of the fits that failed."""
    mechanisms = worth_trying(subject, first)
    for done, mechanism in enumerate(mechanisms):
        progress(STATED_SHARE + (1 - STATED_SHARE) * done / len(mechanisms))
        fit = fitted(subject, mechanism, first.observation) if could_cause(subject, mechanism, first, closest) else None
        if fit is None or only_excuses(subject, fit, first, closest):
            continue
        if fit.explains and not unlike_rounding(subject, fit) and not subject.proves_nothing(fit):
            return Judgement("lower-precision", fit)
        closest = _closer(closest, fit)
        del fit  # It holds several arrays of the result's size, which the next one needs room for.
    return Judgement("not-rounding", closest)


def _closer(closest: Fit, fit: Fit) -> Fit:
    """Of two fits that fail, the one that explains most outputs with fewer outliers, or else the earlier."""
    if not fit.explains_most or not fit.outliers.any():
        return closest
    if closest.explains_most and closest.outliers.sum() <= fit.outliers.sum():
        return closest
    return fit
