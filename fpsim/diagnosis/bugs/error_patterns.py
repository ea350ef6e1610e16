"""Whether errors look like a narrow accumulator's own. Its noise is large enough to hide a bug, but not a pattern."""

from __future__ import annotations

from dataclasses import replace
from typing import Any

import numpy as np

from fpsim.diagnosis.bugs.common_factor import common_factor
from fpsim.diagnosis.bugs.suspects import simple_bugs
from fpsim.diagnosis.fits import INNER_BIAS, MANY_OUTPUTS, Fit, finite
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
    telling = fit.observation.values[np.abs(finite(sharp.error)) > TELLING_ROOMS * sharp.room]
    return len(np.unique(telling)) >= TELLING_VALUES and bool(simple_bugs(subject, sharp))


def unlike_rounding(subject: Subject, fit: Fit) -> bool:
    """Whether many outputs, each within a narrow accumulator's limits, together show that it was not the cause."""
    if not subject.adds_narrowly(fit.hypothesis.mechanism) or fit.outputs < MANY_OUTPUTS:
        return False
    return _too_noisy(fit) or _rank_one(fit) or common_factor(fit) is not None or _is_simple_bug(subject, fit)
