"""Whether many errors, taken together, look like the work of a narrow format.

Such a format's noise is wide enough to hide a bug in any one output. But errors that it really made have its size, and
no pattern of their own.
"""

from __future__ import annotations

from dataclasses import replace
from typing import Any

import numpy as np

from fpsim.diagnosis.bugs.common_factor import common_factor
from fpsim.diagnosis.bugs.one_pass_variance import ONE_PASS
from fpsim.diagnosis.bugs.suspects import scaled, simple_bugs
from fpsim.diagnosis.fits import INNER_BIAS, MANY_OUTPUTS, MOST_OUTPUTS, USUAL_DEVIATIONS, Fit, finite
from fpsim.diagnosis.subjects.base import Subject
from fpsim.ieee.formats import BINARY32

# In deviations, the root mean square of a chain's errors is about 1, and the square root of 3 if its largest terms
# come first and last.
LARGEST_RMS = 2
# Errors are of rank one if one singular value holds this share of their energy. Random ones are not, in a matrix of
# at least the first size, and a corner of the second size is enough to tell.
RANK_ONE_ENERGY = 0.75
RANK_ONE_MIN_SIDE = 8
RANK_ONE_MAX_SIDE = 256
# A simple bug is believed if it accounts for this many different values, each off by this many times its room.
TELLING_VALUES = 8
TELLING_ROOMS = 3
# It beats a narrow format only if the errors are this many times the stated formats' noise, or that is slight.
STABLE = 30


def _too_noisy(fit: Fit) -> bool:
    """Whether the errors are too large as a whole, though none may be alone."""
    scale = np.maximum(fit.hypothesis.deviation, INNER_BIAS * fit.hypothesis.bias)
    scores = finite(fit.distance / scale)
    return bool(np.mean(np.square(scores)) > LARGEST_RMS**2)


def _rank_one(fit: Fit) -> bool:
    """Whether a matrix's errors are nearly an outer product, as one wrong term's are."""
    if fit.error.ndim < 2 or np.any(fit.hypothesis.bias):
        return False
    corner: Any = (*[0] * (fit.error.ndim - 2), slice(RANK_ONE_MAX_SIDE), slice(RANK_ONE_MAX_SIDE))
    scores = finite(fit.error / fit.hypothesis.deviation)[corner]
    if np.linalg.matrix_rank(finite(fit.observation.values[corner])) < RANK_ONE_MIN_SIDE:
        return False  # Repeated rows or columns repeat their rounding errors too.
    energies = np.square(np.linalg.svd(scores, compute_uv=False))
    return bool(energies[0] > RANK_ONE_ENERGY * energies.sum())


def _is_simple_bug(subject: Subject, fit: Fit) -> bool:
    """Whether a simple bug, with additions in binary32, accounts for the errors down to the last rounding."""
    hypothesis = fit.hypothesis
    quieter = hypothesis.deviation * 2.0 ** (subject.accumulator(hypothesis.mechanism).precision - BINARY32.precision)
    sharp = Fit(replace(hypothesis, deviation=quieter, bias=0.0, runs=None), fit.observation)
    return _is_telling(sharp) and bool(simple_bugs(subject, sharp))


def _is_telling(fit: Fit) -> bool:
    """Whether so many outputs are so far off that no bug would fit them by chance."""
    far_off = np.abs(finite(fit.error)) > TELLING_ROOMS * fit.room
    return len(np.unique(fit.observation.values[far_off])) >= TELLING_VALUES


def is_plain_bug(subject: Subject, first: Fit) -> bool:
    """Whether a usual bug gives the result to within the stated formats' own noise, on too many outputs for chance."""
    # An unstable program can land near one place after any small push, be that a bug's or a narrow format's.
    noise, error = np.median(first.limits[0]), np.median(np.abs(finite(first.error)))
    if not _is_telling(first) or (STABLE * noise > error and 4 * noise > np.median(first.slack)):
        return False
    # A variance in one pass only bounds the result, so it is no rival to a mechanism that fits.
    return any(suspect != ONE_PASS for suspect in [*scaled(first), *subject.suspects(first)])


def hides_a_bug(subject: Subject, first: Fit, fit: Fit) -> bool:
    """Whether the noise of narrow intermediate values covers errors that are a bug's.

    A kernel may round only one of its steps, which moves few outputs, or a whole row alike. But then none is moved by
    more than is usual for all the steps.
    """
    if first.outputs < MANY_OUTPUTS or not fit.explains:
        return False
    if spares_the_exposed(first, fit):
        return bool(np.any(fit.distance > np.maximum(USUAL_DEVIATIONS * fit.hypothesis.deviation, fit.hypothesis.bias)))
    return is_plain_bug(subject, first)


def spares_the_exposed(first: Fit, fit: Fit) -> bool:
    """Whether the outputs that a mechanism would move the most are as if it had not been at work."""
    if not first.explains_most:
        return False
    exposure = finite(fit.hypothesis.deviation / first.room).ravel()
    exposed = np.argpartition(-exposure, MANY_OUTPUTS - 1)[:MANY_OUTPUTS]
    return bool(np.mean((first.distance <= first.limits[0]).flat[exposed]) >= MOST_OUTPUTS)


def unlike_rounding(subject: Subject, fit: Fit) -> bool:
    """Whether many outputs, each within a narrow format's limits, together show that it was not the cause."""
    mechanism = fit.hypothesis.mechanism
    if fit.outputs < MANY_OUTPUTS:
        return False
    if subject.adds_narrowly(mechanism):
        return _too_noisy(fit) or _rank_one(fit) or common_factor(fit) is not None or _is_simple_bug(subject, fit)
    return fit.hypothesis.measured and mechanism != subject.stated and _too_noisy(fit)
