"""The mechanisms that are tried on a result, in the order in which they are tried."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace

import numpy as np

from fpsim.array.containers import spacing
from fpsim.array.rounding.operations import operate
from fpsim.diagnosis.fits import Fit, finite
from fpsim.diagnosis.mechanisms import Cause, Mechanism
from fpsim.diagnosis.observations import Observation, printed_width
from fpsim.diagnosis.subjects.base import Subject
from fpsim.diagnosis.subjects.samples import spread
from fpsim.ieee.arithmetic import Arithmetic
from fpsim.ieee.formats import BFLOAT16, BINARY16, BINARY32, TF32, Format

# Narrower formats that a library may use unasked, and the ways it may round inputs into each.
LOWER_FORMATS = {
    BINARY32: ("nearest-even",),
    TF32: ("nearest-away", "toward-zero", "nearest-even"),
    BINARY16: ("nearest-even",),
    BFLOAT16: ("nearest-even", "toward-zero"),
}
# Narrower inputs are first tried on this many outputs.
SCREENED_OUTPUTS = 32


def fitted(subject: Subject, mechanism: Mechanism, observation: Observation) -> Fit | None:
    """An observation under one mechanism, after a closer look at any outputs that the cheap model leaves in doubt."""
    hypothesis = subject.hypothesis(subject.stated if mechanism.cause is Cause.NARROW_RESULT else mechanism)
    if hypothesis is None:
        return None
    result = mechanism.format if mechanism.narrows_result else observation.format
    slack = hypothesis.slack
    if not subject.operation.settings.arithmetic.mode.nearest:
        slack = slack + spacing(finite(observation.values), result) / 2
    if mechanism.cause is Cause.PRINTED_INPUTS and not observation.width.any():
        slack = slack + printed_width(observation.values)
    fit = Fit(replace(hypothesis, mechanism=mechanism, result=result, slack=slack), observation)
    if mechanism.cause is Cause.SPLIT:
        # It is a hypothesis only if some split gives the very bits.
        with_split = subject.refined(fit.hypothesis, fit)
        return None if with_split is fit.hypothesis else Fit(with_split, observation)
    if fit.explains:
        return fit
    refined = subject.refined(fit.hypothesis, fit)
    return fit if refined is fit.hypothesis else Fit(refined, observation)


def would_move_most(subject: Subject, mechanism: Mechanism, fit: Fit) -> bool:
    """Whether a mechanism's narrower inputs put most of a sample beyond the fit's limits."""
    if mechanism.inputs is None or mechanism.narrows_result:
        return False
    at = spread(fit.outputs, SCREENED_OUTPUTS)
    answers = subject.answers_from(mechanism.inputs, at)
    if answers is None:
        return False
    moved = np.abs(answers - np.asarray(fit.hypothesis.answer).flat[at])
    return bool(np.mean(moved > fit.limits[1].flat[at] + fit.slack.flat[at]) > 1 / 2)


def block_alternatives(subject: Subject, first: Fit) -> Iterator[Mechanism]:
    """The block formats that a sample singles out. A 16-bit accumulator's noise would hide them, so they go first."""
    for blocks in subject.block_formats(first):
        yield Mechanism(Cause.BLOCK_INPUTS, subject.stated.format, blocks=blocks)
        yield Mechanism(Cause.BLOCK_INPUTS_ON_CORES, subject.stated.format, blocks=blocks)


def stated_alternatives(subject: Subject, observation: Observation) -> Iterator[Mechanism]:
    """The mechanisms besides the first that keep to the stated formats, the least noisy first."""
    own = subject.own_format if subject.own_format and observation.fits(subject.own_format) else None
    # NumPy holds bfloat16 in float32 arrays.
    merged_in = observation.format if observation.format.precision < subject.stated.format.precision else own
    yield Mechanism(Cause.TENSOR_CORES, subject.stated.format)
    if merged_in is not None:
        yield Mechanism(Cause.SPLIT, merged_in)
    if own is not None:
        yield Mechanism(Cause.OWN_INTERMEDIATES, own)
        yield Mechanism(Cause.OWN_FORMAT, own)
    if merged_in is not None:
        yield Mechanism(Cause.POSSIBLE_SPLIT, merged_in)
    if subject.input_widths:
        yield Mechanism(Cause.PRINTED_INPUTS, subject.stated.format)


def shows_format(first: Fit, fmt: Format) -> bool:
    """Whether a result is all values of a narrower format, although the right answer is not."""
    observation = first.observation
    if fmt.precision >= observation.format.precision or not observation.fits(fmt):
        return False
    right = operate("convert", (first.hypothesis.answer,), Arithmetic(observation.format))
    return not replace(observation, values=right).fits(fmt)


def lower_alternatives(subject: Subject, first: Fit) -> Iterator[Mechanism]:
    """The mechanisms that use a narrower format than was stated, the least noisy first."""
    observation, storage = first.observation, subject.operation.settings.storage
    lower = [fmt for fmt in LOWER_FORMATS if fmt.precision < subject.stated.format.precision]
    if storage == BINARY16:  # Wider formats' subnormals are too small to be met.
        yield Mechanism(Cause.FLUSHED_INPUTS, storage)
    # binary16 and tf32 round alike, so the one that the result is in is the likelier.
    for fmt in sorted(lower, key=lambda fmt: fmt != observation.format):
        if not fmt.holds(storage):
            for rounding in LOWER_FORMATS[fmt]:
                yield Mechanism(Cause.NARROW_INPUTS, fmt, rounding)
                yield Mechanism(Cause.NARROW_INPUTS_ON_CORES, fmt, rounding)
    # No result and no accumulator is ever tf32.
    storable = [fmt for fmt in reversed(lower) if fmt != TF32]
    for fmt in storable:
        if shows_format(first, fmt):
            yield Mechanism(Cause.NARROW_RESULT, fmt)
            yield Mechanism(Cause.NARROW_INPUTS_AND_RESULT, fmt)
    for fmt in storable:
        if (fmt == subject.own_format and observation.fits(fmt)) or shows_format(first, fmt):
            yield Mechanism(Cause.NARROW_INTERMEDIATES, fmt)
    for fmt in storable:
        if fmt != subject.own_format and observation.fits(fmt):
            yield Mechanism(Cause.NARROW_ACCUMULATOR, fmt)
