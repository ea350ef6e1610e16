"""Tolerances for a test: a limit for each output, and the `atol` and `rtol` that cover those most closely."""

from __future__ import annotations

from collections.abc import Sequence
from decimal import ROUND_CEILING, Context

import numpy as np

from fpsim.array.containers import Array, read_only, spacing
from fpsim.diagnosis.findings import Tolerance
from fpsim.diagnosis.fits import Fit, Hypothesis, finite, limits
from fpsim.diagnosis.subjects.base import Subject
from fpsim.diagnosis.subjects.samples import spread

# The values of rtol that are tried are these quantiles of the outputs' relative limits.
QUANTILES = (0.0, 0.1, 0.25, 0.5, 0.75, 0.9, 1.0)
# From 1 up, an rtol would pass an output of zeros.
LARGEST_RTOL = 0.5
# The outputs on which the choices are compared.
SAMPLE_OUTPUTS = 4096


def rounded_up(value: float) -> float:
    """The next number with two digits, so that what is printed is what was tested."""
    return float(Context(prec=2, rounding=ROUND_CEILING).create_decimal(repr(float(value))))


def _limit(hypothesis: Hypothesis, exact: Array) -> Array:
    """How far from the exact answer each output usually lies under a hypothesis."""
    noise = limits(hypothesis.deviation, hypothesis.bias, exact.size)[0] + hypothesis.slack
    last_rounding = spacing(finite(np.abs(hypothesis.answer) + noise), hypothesis.result) / 2
    return finite(np.abs(finite(hypothesis.answer - exact)) + noise + last_rounding)


def allclose_pair(limit: Array, size: Array) -> tuple[float, float]:
    """The atol and rtol with atol + rtol x size >= limit that leave a typical output the least room."""
    # An exact zero has next to no limit. Counting its room would force atol to zero, and rtol up for all the others.
    counted = np.flatnonzero(size) if size.any() else np.arange(size.size)
    sample = counted[spread(counted.size, SAMPLE_OUTPUTS)]
    relative = finite(limit[sample] / size[sample])
    pairs = []
    for quantile in np.quantile(relative, QUANTILES):
        rtol = rounded_up(min(quantile, LARGEST_RTOL))
        pairs.append((rounded_up(np.max(limit - rtol * size, initial=0)), rtol))
    tiny = np.finfo(np.float64).tiny
    return min(pairs, key=lambda pair: np.log(pair[0] + pair[1] * size[sample] + tiny).mean())


def tolerance(subject: Subject, stated: Hypothesis, explained: Sequence[Fit]) -> Tolerance:
    """The tolerances that pass any order that ignores the values, and the mechanism of each explained result."""
    exact = stated.answer
    guaranteed, probabilistic = subject.bounds()
    elementwise = np.minimum(_limit(stated, exact), guaranteed)
    for fit in explained:
        # A known order may have cleared a result that lies past the usual limit.
        elementwise = np.maximum(elementwise, finite(np.abs(fit.observation.values - exact)))
        if fit.hypothesis.mechanism != stated.mechanism:
            elementwise = np.maximum(elementwise, _limit(fit.hypothesis, exact))
    elementwise = np.asarray(elementwise)
    size = np.abs(finite(exact))
    # An output that overflows passes no tolerance, so it must not widen that of the others.
    in_range = size <= float(stated.result.max_finite)
    counted = in_range if in_range.any() else ~in_range
    atol, rtol = allclose_pair(elementwise[counted], size[counted])
    return Tolerance(guaranteed, probabilistic, float(elementwise[counted].max()), atol, rtol, read_only(elementwise))
