"""Whether a product's factors were quantized to a block format, and to which.

There are 25 formats and scale rules, and each moves the answer by up to several per cent. Trying them all on a whole
product would be slow, and on a few coarse outputs one of them would often fit a bug. So each is first tried on a
sample, where it has to come much nearer to the result than chance would bring it.
"""

from __future__ import annotations

import math
from collections.abc import Iterator
from dataclasses import replace

import numpy as np

from fpsim.array.adders.base import Products, factors_of
from fpsim.array.containers import Array
from fpsim.array.rounding.block_formats import encode_along
from fpsim.compute.operations.summation import Summation
from fpsim.diagnosis.fits import Fit
from fpsim.diagnosis.subjects.samples import selected, spread, varied
from fpsim.ieee.blocks import BLOCK_FORMATS, BlockFormat
from fpsim.ieee.formats import BINARY32

CANDIDATES = [each for fmt in BLOCK_FORMATS.values() for each in fmt.under_each_rule()]
# The sample has this many outputs, or fewer where that keeps it to this many terms.
SAMPLE_OUTPUTS = 8
SAMPLE_TERMS = 2**16
# No model has a K near this, and quantizing longer factors 25 times would take most of a diagnosis's time.
LONGEST = 2**18
# The most that may be the chance of an unrelated result's coming as near to some candidate.
CHANCE = 1e-3


def with_inputs_in_blocks(problem: Summation, fmt: BlockFormat) -> Summation:
    """The same product of factors that are first quantized along K."""
    assert isinstance(problem.terms, Products)
    (left, a), (right, b) = (encode_along(x, fmt, 0) for x in factors_of(problem.terms))
    terms = Products(a, b, problem.terms.fused, (left, right))
    return varied(replace(problem, terms=terms), storage=BINARY32, blocks=fmt)


def _totals(sample: Summation, fmt: BlockFormat, peaks: list[float]) -> Array:
    """Some outputs of a product whose whole factors have these largest magnitudes."""
    a, b = (encode_along(x, fmt, 0, peak)[1] for x, peak in zip(factors_of(sample.terms), peaks, strict=True))
    totals = np.multiply(a, b, dtype=np.float64).sum(axis=0)
    return np.asarray(totals if sample.start is None else totals + sample.start)


def likely_block_formats(problem: Summation, stated: Fit, core_noise: float) -> Iterator[BlockFormat]:
    """The formats that a sample of the outputs points to. Tensor cores may err by `core_noise` times the limit."""
    if not problem.task.multiplies or problem.settings.blocks is not None or not 0 < problem.n <= LONGEST:
        return
    doubtful = stated.in_doubt
    doubtful = doubtful[np.isfinite(stated.error.flat[doubtful])]
    if not doubtful.size or stated.explains_most:
        return
    at = doubtful[spread(len(doubtful), min(SAMPLE_OUTPUTS, max(SAMPLE_TERMS // problem.n, 2)))]
    got, error = stated.observation.values.flat[at], np.abs(stated.error.flat[at])
    usual, slack = stated.limits[0].flat[at], stated.slack.flat[at]
    # Equal outputs, as of constant data, are one piece of evidence.
    distinct = np.unique(got, return_index=True)[1]

    def is_telling(gap: Array) -> bool:
        nearness = np.minimum(np.maximum(gap, slack) / error, 1)
        return bool(len(CANDIDATES) * math.prod(nearness[distinct]) < CHANCE)

    if not is_telling(np.zeros(len(at))):
        return
    sample = selected(problem, at)
    peaks = [float(np.abs(x).max()) for x in factors_of(problem.terms)]
    for fmt in CANDIDATES:
        gap = np.abs(got - _totals(sample, fmt, peaks))
        if np.all(gap <= core_noise * usual + slack) and is_telling(gap):
            yield fmt
