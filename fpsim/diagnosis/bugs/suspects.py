"""The bugs that would give a result which rounding does not explain.

Those that show in any result are here: a factor, an offset, a transposition. The subject adds those of its own kind of
operation. A bug is offered only if it accounts for the errors, in size as well as in place.
"""

from __future__ import annotations

import numpy as np

from fpsim.array.containers import Array
from fpsim.diagnosis.bugs.common_factor import common_factor
from fpsim.diagnosis.fits import Fit, accounts_for, finite
from fpsim.diagnosis.subjects.base import Subject

# A factor or an offset that is fitted to the outputs means nothing unless this many of them share it.
FEWEST_SHARING = 4
# A result that is scaled or shifted afterwards is rounded twice, and a fitted number has an error of its own.
FITTED_ROOMS = 2.5
# Errors are confined to some rows if under this share of the other rows' outputs come near their limit.
STRAYS = 0.02


def few(indices: Array) -> str:
    return ", ".join(map(str, indices[:5].tolist())) + (", ..." if len(indices) > 5 else "")


def is_multiple(fit: Fit, factor: float, rooms: float = 1.0) -> bool:
    """Whether the result is the answer times `factor`."""
    change = (factor - 1) * fit.hypothesis.answer
    return accounts_for(change, fit.observation.values - fit.hypothesis.answer, rooms * max(abs(factor), 1) * fit.room)


def scaled(fit: Fit) -> list[str]:
    """A factor that takes the answer to the result."""
    for name, factor in (("the sign is reversed", -1.0), ("it is doubled", 2.0)):
        if is_multiple(fit, factor):
            return [name]
    answer = fit.hypothesis.answer
    if np.count_nonzero(answer) < FEWEST_SHARING:
        return []
    if not fit.observation.values.any():
        return ["it is all zeros"]
    weights = finite(answer / fit.room / fit.room)
    factor = float(np.sum(weights * fit.observation.values) / np.sum(weights * answer))
    if np.all(np.abs(fit.error) <= FITTED_ROOMS * fit.room) or not is_multiple(fit, factor, FITTED_ROOMS):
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

    def middle(values: Array, axis: int | None) -> Array:
        weights = 1 / np.square(room / room.max())
        # Differences are small, so their mean is accurate even for binary64 results.
        first = values.take([0], axis)
        total = np.sum(weights * (values - first), axis, keepdims=True)
        return np.asarray(first + total / np.sum(weights, axis, keepdims=True))

    def is_constant(values: Array, axis: int | None) -> bool:
        return bool(np.all(np.abs(values - middle(values, axis)) <= room))

    if np.all(np.abs(error) <= room):
        return []
    for axis, wording in wordings.items():
        sharing = error.size if axis is None else error.shape[axis]
        # Equal outputs have equal errors, whatever their cause.
        if sharing < FEWEST_SHARING or is_constant(answer, axis):
            continue
        if is_constant(error, axis) and accounts_for(middle(error, axis), error, room):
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
        elsewhere = np.delete(fit.distance > fit.limits[0] / 2, lines, axis)
        if len(lines) <= fit.outliers.shape[axis] // 4 and elsewhere.mean() < STRAYS:
            found.append(f"the wrong elements all lie in {name}{'s' * (len(lines) > 1)} {few(lines)}")
    return found


def simple_bugs(subject: Subject, fit: Fit) -> list[str]:
    """Bugs that account for the values of the errors, in words."""
    return [*scaled(fit), *_transposed(fit), *(subject.suspects(fit) or _shifted(fit))]


def suspects(subject: Subject, fit: Fit) -> list[str]:
    """All that can be said of the bug behind a fit's outliers."""
    if not np.isfinite(fit.error[fit.worst]):
        return subject.suspects(fit) or [
            "no order of these inputs gives that value: look for uninitialised memory, or a division by zero"
        ]
    found = simple_bugs(subject, fit)
    if not found and (factor := common_factor(fit)) is not None:
        found = [f"on the whole, it is too {'large' if factor > 1 else 'small'} by {100 * abs(factor - 1):.2g}%"]
    return [*found, *_confined(fit)]
