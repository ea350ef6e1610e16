"""For a result that rounding does not explain, look for a simple bug that would."""

from __future__ import annotations

import numpy as np

from fpsim.array.adders.base import factors_of
from fpsim.array.containers import Array
from fpsim.compute.operations.summation import Summation
from fpsim.diagnosis.bugs.common_factor import common_factor
from fpsim.diagnosis.fits import Fit, finite
from fpsim.diagnosis.subjects.base import Subject
from fpsim.diagnosis.subjects.samples import selected, spread

# A suspect term is checked at this many outliers, and this many terms are tried, alone or as a run at either end.
CHECKED_OUTPUTS = 64
TRIED_TERMS = 200
LONGEST_RUN = 1024
# A factor or an offset that is fitted to the outputs means nothing unless this many of them share it.
FEWEST_SHARING = 4
# A result that is scaled or shifted afterwards is rounded twice, and a fitted number has an error of its own.
FITTED_ROOMS = 2.5


def _few(indices: Array) -> str:
    return ", ".join(map(str, indices[:5].tolist())) + (", ..." if len(indices) > 5 else "")


def _is_multiple(fit: Fit, factor: float, rooms: float = 1.0) -> bool:
    gap = np.abs(fit.observation.values - factor * fit.hypothesis.answer)
    return bool(np.all(gap <= rooms * max(abs(factor), 1) * fit.room))


def _wrong_terms(terms: Array, error: Array, room: Array) -> list[str]:
    """Terms whose loss or repetition accounts for the errors. Each column is an output, and the first the worst."""

    def accounts(change: Array) -> bool:
        return bool(np.all(np.abs(error - change) <= room))

    found = []
    for sign, what in ((-1, "left out"), (1, "counted twice")):
        near = np.flatnonzero(np.abs(error[0] - sign * terms[:, 0]) <= room[0])
        fitting = np.array([k for k in near[:TRIED_TERMS].tolist() if accounts(sign * terms[k])])
        if len(near) and accounts(sign * terms[-1]):
            found.append(f"the last term was {what}" + f" ({len(near) - 1:,} others fit too)" * (len(fitting) > 1))
        elif len(fitting) == 1:
            found.append(f"term {fitting[0]} was {what}")
        elif len(fitting):
            found.append(f"one of terms {_few(fitting)} was {what}")
    for end, ordered in (("last", terms[::-1]), ("first", terms)):
        running = np.cumsum(ordered[:LONGEST_RUN], axis=0)
        lengths = np.flatnonzero(np.all(np.abs(error + running) <= room, axis=1)) + 1
        if len(lengths) and lengths[0] > 1:
            found.append(f"the {end} {lengths[0]} terms were left out")
    return found


def term_suspects(problem: Summation, fit: Fit) -> list[str]:
    """Bugs in a sum that account for the errors of the outputs in doubt."""
    n, doubtful = problem.n, fit.in_doubt
    if not n or not doubtful.size:
        return []
    factors = {}
    if n > 1 and problem.task.averages:
        factors = {"it was divided by n - 1": n / (n - 1), "it is the sum, not the mean": float(n)}
    elif n > 1 and not problem.task.multiplies:
        factors = {"it is the mean, not the sum": 1 / n}
    found = [name for name, factor in factors.items() if _is_multiple(fit, factor)]

    at = doubtful[spread(len(doubtful), CHECKED_OUTPUTS)]
    sums = selected(problem, at)
    error, room = fit.error.flat[at], fit.room.flat[at]
    if sums.start is not None:
        signs = {"c, the bias, was left out": -1, "c, the bias, was counted twice": 1}
        found += [name for name, sign in signs.items() if np.all(np.abs(error - sign * sums.start) <= room)]
    terms = np.prod(factors_of(sums.terms), axis=0, dtype=np.float64) / problem.task.divisor
    return found + _wrong_terms(terms, error, room)


def _scaled(fit: Fit) -> list[str]:
    for name, factor in (("the sign is reversed", -1.0), ("it is doubled", 2.0)):
        if _is_multiple(fit, factor):
            return [name]
    answer = fit.hypothesis.answer
    if np.count_nonzero(answer) < FEWEST_SHARING:
        return []
    if not fit.observation.values.any():
        return ["it is all zeros"]
    weights = finite(answer / fit.room / fit.room)
    factor = float(np.sum(weights * fit.observation.values) / np.sum(weights * answer))
    if _is_multiple(fit, 1.0, FITTED_ROOMS) or not _is_multiple(fit, factor, FITTED_ROOMS):
        return []
    return [f"it is {factor:.6g} times the answer"]


def _shifted(fit: Fit) -> list[str]:
    """An error that is the same everywhere, or down each column, or along each row."""
    width = fit.error.shape[-1] if fit.error.ndim else 1
    error, answer = fit.error.reshape(-1, width), np.reshape(fit.hypothesis.answer, (-1, width))
    room = FITTED_ROOMS * fit.room.reshape(-1, width)
    wordings = {
        None: "every element is off by the same amount",
        0: "each column is off by a constant, as if a bias were added or left out",
        1: "each row is off by a constant, as if a bias were added along the wrong axis",
    }

    def is_constant(values: Array, axis: int | None) -> bool:
        # Differences are small, so their mean is accurate even for binary64 results.
        values = values - values.take([0], axis)
        weights = 1 / np.square(room / room.max())
        middle = np.sum(weights * values, axis, keepdims=True) / np.sum(weights, axis, keepdims=True)
        return bool(np.all(np.abs(values - middle) <= room))

    if np.all(np.abs(error) <= room):
        return []
    for axis, wording in wordings.items():
        sharing = error.size if axis is None else error.shape[axis]
        # Equal outputs have equal errors, whatever their cause.
        if sharing >= FEWEST_SHARING and is_constant(error, axis) and not is_constant(answer, axis):
            return [wording]
    return []


def _transposed(fit: Fit) -> list[str]:
    values = fit.observation.values
    if values.ndim < 2 or values.shape[-1] != values.shape[-2]:
        return []
    gap = np.abs(values - fit.hypothesis.answer.swapaxes(-1, -2))
    return ["the result is transposed"] if np.all(gap <= fit.slack + fit.limits[0].swapaxes(-1, -2)) else []


def _confined(fit: Fit) -> list[str]:
    """The rows or columns that hold every outlier, if they are few."""
    if fit.outliers.ndim < 2 or fit.outliers.sum() < 2:
        return []
    found = []
    for axis, name in ((-2, "row"), (-1, "column")):
        lines = np.unique(np.nonzero(fit.outliers)[axis])
        if len(lines) <= fit.outliers.shape[axis] // 4:
            found.append(f"the wrong elements all lie in {name}{'s' * (len(lines) > 1)} {_few(lines)}")
    return found


def simple_bugs(subject: Subject, fit: Fit) -> list[str]:
    """Bugs that account for the values of the errors, in words."""
    return [*_scaled(fit), *_transposed(fit), *(subject.suspects(fit) or _shifted(fit))]


def suspects(subject: Subject, fit: Fit) -> list[str]:
    """All that can be said of the bug behind a fit's outliers."""
    if not np.isfinite(fit.error[fit.worst]):
        return ["no order of these inputs gives that value: look for uninitialised memory, or a division by zero"]
    found = simple_bugs(subject, fit)
    if not found and (factor := common_factor(fit)) is not None:
        found = [f"on the whole, it is too {'large' if factor > 1 else 'small'} by {100 * abs(factor - 1):.2g}%"]
    return [*found, *_confined(fit)]
