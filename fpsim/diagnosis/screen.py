"""A quick test that passes most correct results, and leaves all others to verdicts.py.

It passes a result only if the first step of a verdict would: every output is inside its inner limit, and no error is so
large that the noise would have to be measured. Its limits come from a floor under the noise (noise/least_noise.py), so
it never passes more than that step does. If a few errors are that large, it says which. An audit asks it first, since
nearly all of a run's results are right.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from functools import cache
from typing import Any

import numpy as np

from fpsim.array.containers import Array, spacing
from fpsim.compute.operations.program import Program
from fpsim.compute.operations.registry import operation_class, prepare
from fpsim.compute.operations.summation import Summation
from fpsim.diagnosis.alternatives import fitted
from fpsim.diagnosis.fits import INNER_DEVIATIONS, INNER_GROWTH, finite, typical_size
from fpsim.diagnosis.mechanisms import Cause, Mechanism
from fpsim.diagnosis.noise.least_noise import QuietArray
from fpsim.diagnosis.observations import Observation
from fpsim.diagnosis.subjects.one_sum import could_spell_a_sum
from fpsim.diagnosis.subjects.programs import NOTABLE_ROUNDOFFS
from fpsim.diagnosis.subjects.samples import selected
from fpsim.diagnosis.subjects.sums import TRIAL_OUTPUTS, SumSubject
from fpsim.ieee.formats import BINARY32, Format

# What explains a result that passes.
MECHANISM = Mechanism(Cause.ORDER, BINARY32)
# The limits are this much tighter still, since the two tests round their float64 arithmetic differently.
_MARGIN = 0.99
_NOTABLE = _MARGIN * NOTABLE_ROUNDOFFS * 2.0**-BINARY32.precision
_NONE = np.arange(0)
_SUMS: dict[Any, Callable[..., Any]] = {"sum": QuietArray.sum, "mean": QuietArray.mean, "matmul": QuietArray.matmul}


@cache
def _program(name: str) -> Callable[..., Any] | None:
    kind = operation_class(name)
    is_program = issubclass(kind, Program) and kind.as_sums is Program.as_sums
    return getattr(kind, "program") if is_program else _SUMS.get(name)  # noqa: B009


def _variance(result: QuietArray) -> Array | None:
    """The floor, or None if the steps may be judged as one sum, whose estimate has nothing for the steps around it."""
    names = tuple("sum" if name == "scatter" else name for name, _ in result.steps)
    is_lone = len(names) == 1 and result.steps[0][0] != "scatter"
    if not result.is_noisy or (not is_lone and could_spell_a_sum(names) and result.steps[-1][1] == result.size):
        return None
    variance = result.parts[1]
    return variance if math.isfinite(variance.max()) else finite(variance)


def _beyond_last_rounding(got: Array, answer: Array, fmt: Format) -> Array:
    """What the result's own rounding does not cover of each error. An infinity is right only if it is exact."""
    errors = np.where(got == answer, 0.0, np.abs(got - answer))
    return np.asarray(errors - spacing(finite(got), fmt) / 2)


@np.errstate(all="ignore")
def left_to_measure(
    op: str | Callable[..., Any], inputs: Sequence[Array | None], got: Array, fmt: Format, **options: Any
) -> Array | None:
    """None unless `got`, whose format is `fmt`, fits the result of `op` but for rounding in binary32.

    If it does, these are the flat indices of the outputs whose noise must still be measured. With none, it has passed.
    `op` and `options` are as for `diagnose`. Binary32 must hold the inputs and the result. A step that cannot be
    screened raises UnsupportedError.
    """
    if (function := op if callable(op) else _program(op)) is None:
        return None
    steps: list[tuple[str, int]] = []
    # A product widens its factors a piece at a time.
    factors = 2 if function is QuietArray.matmul else 0
    arrays = [x if x is None or i < factors else x.astype(np.float64) for i, x in enumerate(inputs)]
    result = function(*[None if x is None else QuietArray(steps, x) for x in arrays], **options)
    if type(result) is not QuietArray or not got.size:
        return None
    if (answer := result.parts[0]).shape != got.shape:
        if answer.squeeze().shape != got.squeeze().shape:
            return None
        got = got.reshape(answer.shape)
    if (answer.astype(np.float32) == got).all():
        return _NONE if math.isfinite(got.sum()) or np.all(np.isfinite(got) | (got == answer)) else None

    squares = np.asarray(got - answer)
    squares *= squares
    notable = _NONE if op in _SUMS else _notable(squares, got, answer, fmt)
    variance = _variance(result)
    allowed = (_MARGIN * (INNER_DEVIATIONS + INNER_GROWTH * math.log(got.size))) ** 2
    squares *= 1 / allowed
    if (inside := squares <= (0.0 if variance is None else variance)).all():
        return notable
    at = np.flatnonzero(~inside)
    limits = 0.0 if variance is None else np.sqrt(allowed * variance.flat[at])
    at = at[~(_beyond_last_rounding(got.flat[at], answer.flat[at], fmt) <= limits)]
    if not at.size or op not in _SUMS or at.size > TRIAL_OUTPUTS:
        return None if at.size else notable
    sums = prepare(op, *inputs, arithmetic=BINARY32, storage=BINARY32, result_format=fmt, **options)
    assert isinstance(sums, Summation)
    observation = Observation(got.flat[at].astype(float), np.zeros(at.size), fmt, got.size)
    return _NONE if _explained(selected(sums, at), observation) else None


def _explained(sums: Summation, observation: Observation) -> bool:
    """The verdict's own first step, on the few sums that need it. Each sum's limits depend on no other's terms."""
    subject = SumSubject(sums, stores_inexactly=False)
    fit = fitted(subject, subject.stated, observation)
    return fit is not None and fit.explains


def _notable(squares: Array, got: Array, answer: Array, fmt: Format) -> Array:
    """Which errors of a program are notable, given their squares. See `ProgramSubject.doubts`."""
    sizes = np.abs(answer)
    sizes += typical_size(answer if math.isfinite(sizes.max()) else finite(answer))
    sizes *= _NOTABLE
    if (slight := squares <= sizes * sizes).all():
        return _NONE
    at = np.flatnonzero(~slight)
    return np.asarray(at[~(_beyond_last_rounding(got.flat[at], answer.flat[at], fmt) <= sizes.flat[at])])
