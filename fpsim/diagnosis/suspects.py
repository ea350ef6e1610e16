"""For a result that rounding does not explain, look for a simple bug that would."""

from __future__ import annotations

import numpy as np

from fpsim.array.adders import factors_of
from fpsim.array.containers import Array
from fpsim.array.sources import Source
from fpsim.diagnosis.hypotheses import Fit
from fpsim.diagnosis.observations import half_last_digit


def _few(indices: Array) -> str:
    return ", ".join(map(str, indices[:5].tolist())) + (", ..." if len(indices) > 5 else "")


def _term_suspects(fit: Fit, at: tuple[int, ...]) -> list[str]:
    """Terms whose loss or repetition accounts for the error at one output, and at every other outlier."""
    problem, n = fit.hypothesis.problem, fit.hypothesis.problem.task.n
    count = problem.task.divisor
    error, room, wrong = fit.error * count, (fit.limits[0] + fit.slack) * count, fit.outliers
    terms = np.prod([x.astype(np.float64) for x in problem.factors_at(at)], axis=0)

    def everywhere(rows: slice, sign: int) -> bool:
        part = problem.terms[rows]
        total = (
            np.einsum("k...,k...->...", *factors_of(part), dtype=float)
            if problem.task.multiplies
            else np.asarray(part).sum(0, float)
        )
        return bool(np.all((np.abs(error - sign * total) <= room)[wrong]))

    found = []
    for sign, what in ((-1, "left out"), (1, "counted twice")):
        near = np.flatnonzero(np.abs(error[at] - sign * terms) <= room[at])
        fitting = np.array([k for k in near[:200].tolist() if everywhere(slice(k, k + 1), sign)])
        if len(near) and near[-1] == n - 1 and everywhere(slice(n - 1, n), sign):
            found.append(
                f"the last term was {what}" + (f" ({len(near) - 1:,} others fit too)" if len(fitting) > 1 else "")
            )
        elif len(fitting):
            found.append(
                f"term {fitting[0]} was {what}" if len(fitting) == 1 else f"one of terms {_few(fitting)} was {what}"
            )
    for name, running in (("last", np.cumsum(terms[::-1][:1024])), ("first", np.cumsum(terms[:1024]))):
        for length in (np.flatnonzero(np.abs(error[at] + running) <= room[at]) + 1).tolist()[:1]:
            if length > 1 and everywhere(slice(n - length, n) if name == "last" else slice(0, length), -1):
                found.append(f"the {name} {length} terms were left out")
    return found


def suspects(fit: Fit, at: tuple[int, ...]) -> list[str]:
    """Bugs that fit the error, in words. `at` is the worst output."""
    problem, values = fit.hypothesis.problem, fit.observation.values
    exact, room, n = problem.exact.floats(), fit.limits[0] + fit.slack, problem.task.n
    if not np.isfinite(fit.error[at]):
        return ["no order of these inputs gives that value: look for uninitialised memory, or a division by zero"]
    found = []
    with np.errstate(all="ignore"):
        factors = {"the sign is reversed": -1.0, "it is doubled": 2.0}
        if n > 1 and problem.task.averages:
            factors |= {"it was divided by n - 1": n / (n - 1), "it is the sum, not the mean": float(n)}
        elif n > 1 and not problem.task.multiplies:
            factors["it is the mean, not the sum"] = 1 / n
        found += [name for name, k in factors.items() if np.all(np.abs(values - k * exact) <= room * max(abs(k), 1))]
        if values.ndim == 2 and values.shape[0] == values.shape[1] and np.all(np.abs(values.T - exact) <= room):
            found.append("the result is transposed")
        found += _term_suspects(fit, at)
    if values.ndim == 2 and fit.outliers.sum() > 1:
        for axis, name in ((1, "row"), (0, "column")):
            lines = np.flatnonzero(fit.outliers.any(axis=axis))
            if len(lines) <= values.shape[1 - axis] // 4:
                found.append(f"the wrong elements all lie in {name}{'s' * (len(lines) > 1)} {_few(lines)}")
    return found


def printed_inputs(fit: Fit, at: tuple[int, ...], inputs: list[Source]) -> list[str]:
    """A warning, if the inputs are text whose rounding to its digits would account for the error."""
    problem = fit.hypothesis.problem
    factors = [np.abs(x, dtype=np.float64) for x in problem.factors_at(at)]
    spread = 0.0
    for source, other in zip(inputs, factors[::-1] if len(factors) == 2 else [np.ones(problem.task.n)], strict=True):
        if source.literals is not None and source.literals.size:
            width = min(map(half_last_digit, source.literals.flat[:1000].tolist()))
            spread += width * float(np.linalg.norm(other)) if width < 0.005 else 0
    if not abs(fit.error[at]) <= 2.5 * spread / problem.task.divisor:
        return []
    return ["the inputs are text; if they were printed with fewer digits than they had, that alone explains it"]
