"""The mechanisms that a verdict tries, in their order, and `fitted`, which tries one."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace

from fpsim.array.containers import Array, spacing
from fpsim.array.rounding.operations import operate
from fpsim.diagnosis.fits import Fit, Hypothesis, finite
from fpsim.diagnosis.mechanisms import Cause, Mechanism
from fpsim.diagnosis.observations import Observation, printed_width
from fpsim.diagnosis.subjects.base import Subject
from fpsim.ieee.arithmetic import Arithmetic
from fpsim.ieee.formats import BFLOAT16, BINARY16, BINARY32, TF32, Format

# Narrower formats that a library may use unasked, and the ways it may round inputs into each.
LOWER_FORMATS = {
    BINARY32: ("nearest-even",),
    TF32: ("nearest-away", "toward-zero", "nearest-even"),
    BINARY16: ("nearest-even",),
    BFLOAT16: ("nearest-even", "toward-zero"),
}


def fitted(subject: Subject, mechanism: Mechanism, observation: Observation) -> Fit | None:
    """A result under one mechanism: by the quick estimate, and then by measurement if that leaves it in doubt."""
    hypothesis = subject.hypothesis(subject.stated if mechanism.cause is Cause.NARROW_RESULT else mechanism)
    if hypothesis is None:
        return None
    slack: Array | float = 0.0
    result = mechanism.format if mechanism.narrows_result else observation.format
    if not subject.operation.settings.arithmetic.mode.nearest:
        slack = spacing(finite(observation.values), result) / 2
    if mechanism.cause is Cause.PRINTED_INPUTS and not observation.width.any():
        slack = slack + printed_width(observation.values)

    def fit_of(hypothesis: Hypothesis) -> Fit:
        return Fit(replace(hypothesis, mechanism=mechanism, result=result, slack=hypothesis.slack + slack), observation)

    fit = fit_of(hypothesis)
    if mechanism.needs_its_bits:
        shown = subject.refined(fit.hypothesis, fit)
        return None if shown is fit.hypothesis else Fit(shown, observation)
    if not subject.doubts(fit):
        return fit
    estimate = replace(fit.hypothesis, slack=hypothesis.slack)
    refined = subject.refined(estimate, fit)
    return fit if refined is estimate else fit_of(refined)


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
    yield Mechanism(Cause.SIGNS_APART, subject.stated.format)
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
            if fmt != TF32:
                yield Mechanism(Cause.NARROW_INPUTS_ON_CORES, fmt, every_input=True)
    # No result and no accumulator is ever tf32.
    storable = [fmt for fmt in reversed(lower) if fmt != TF32]
    for fmt in storable:
        if shows_format(first, fmt):
            yield Mechanism(Cause.NARROW_RESULT, fmt)
            yield Mechanism(Cause.NARROW_INPUTS_AND_RESULT, fmt)
            yield Mechanism(Cause.NARROW_INPUTS_AND_RESULT, fmt, every_input=True)
    for fmt in storable:
        if (fmt in (storage, observation.format) and observation.fits(fmt)) or shows_format(first, fmt):
            yield Mechanism(Cause.NARROW_INTERMEDIATES, fmt)
    for fmt in storable:
        if fmt != subject.own_format and observation.fits(fmt):
            yield Mechanism(Cause.NARROW_ACCUMULATOR, fmt)
