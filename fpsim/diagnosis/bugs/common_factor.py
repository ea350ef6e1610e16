"""A wrong factor that is within each output's noise, but shows in many outputs together.

Rounding errors are about as large for a sum that cancels as for one that does not, and a wrong factor's grow with the
answer. Errors that merely lean toward zero or away from it are no evidence, since rounding's do on terms of one sign.
"""

from __future__ import annotations

import math

import numpy as np

from fpsim.array.containers import Array
from fpsim.diagnosis.fits import Fit, Hypothesis, finite
from fpsim.diagnosis.subjects.samples import spread

SAMPLE_OUTPUTS = 4096
# Errors grow with the answers if the two correlate by this much, and by this many times what chance gives.
LEAST_CORRELATION = 0.5
CHANCE_CORRELATIONS = 5
# A chain that loses its small terms shrinks its large sums most. A factor must do this many times as much.
BEYOND_REAL_ORDERS = 2


def _excess(answer: Array, error: Array, deviation: Array) -> Array:
    """The best e for error = e x answer, along the last axis."""
    weights = finite(answer / deviation / deviation)
    return finite(finite(error) @ weights / (finite(answer) @ weights))


def _real_orders_do_so(hypothesis: Hypothesis, excess: float) -> bool:
    if (runs := hypothesis.runs) is None:
        return False
    answer, deviation = (np.asarray(x).flat[runs.at] for x in (hypothesis.answer, hypothesis.deviation))
    usual = np.median(_excess(answer, runs.totals - answer, deviation))
    return bool(BEYOND_REAL_ORDERS * usual / excess > 1)


def common_factor(fit: Fit) -> float | None:
    """The factor that scales the outputs, if one stands out from their noise."""
    hypothesis = fit.hypothesis
    at = spread(fit.outputs, SAMPLE_OUTPUTS)
    # Equal outputs have equal errors, and count once.
    at = at[np.unique(np.asarray(hypothesis.answer).flat[at], return_index=True)[1]]
    parts = (hypothesis.answer, fit.error, hypothesis.deviation, hypothesis.bias)
    answer, error, deviation, bias = (np.broadcast_to(x, fit.error.shape).flat[at] for x in parts)
    random = (deviation > bias) & np.isfinite(answer + error)
    answer, error, deviation = answer[random], error[random], deviation[random]
    if len(answer) <= CHANCE_CORRELATIONS**2:
        return None

    size = np.abs(answer) / deviation
    outward = np.sign(answer) * error / deviation
    correlation = np.mean((size - size.mean()) * outward) / (size.std() * outward.std())
    # What a sum loses is part of its answer, so rounding alone correlates the two by up to this much.
    natural = outward.std() / size.std()
    telling = abs(correlation) > natural + max(LEAST_CORRELATION, CHANCE_CORRELATIONS / math.sqrt(len(answer)))
    excess = float(_excess(answer, error, deviation))
    return 1 + excess if telling and not _real_orders_do_so(hypothesis, excess) else None
