"""Usual bugs in a sum: a term left out or counted twice, a wrong divisor, a missing bias."""

from __future__ import annotations

import numpy as np

from fpsim.array.adders.base import factors_of
from fpsim.array.containers import Array
from fpsim.compute.operations.summation import Summation
from fpsim.diagnosis.bugs.suspects import few, is_multiple
from fpsim.diagnosis.fits import Fit, accounts_for
from fpsim.diagnosis.subjects.samples import selected, spread

# A suspect term is checked at this many outliers, and this many terms are tried, alone or as a run at either end.
CHECKED_OUTPUTS = 64
TRIED_TERMS = 200
LONGEST_RUN = 1024


def _wrong_terms(terms: Array, error: Array, room: Array) -> list[str]:
    """Terms whose loss or repetition accounts for the errors. Each column is an output, and the first the worst."""

    def accounts(change: Array) -> bool:
        return accounts_for(change, error, room)

    found = []
    for sign, what in ((-1, "left out"), (1, "counted twice")):
        near = np.flatnonzero(np.abs(error[0] - sign * terms[:, 0]) <= room[0])
        fitting = np.array([k for k in near[:TRIED_TERMS].tolist() if accounts(sign * terms[k])])
        if len(near) and accounts(sign * terms[-1]):
            found.append(f"the last term was {what}" + f" ({len(near) - 1:,} others fit too)" * (len(fitting) > 1))
        elif len(fitting) == 1:
            found.append(f"term {fitting[0]} was {what}")
        elif len(fitting):
            found.append(f"one of terms {few(fitting)} was {what}")
    for end, ordered in (("last", terms[::-1]), ("first", terms)):
        running = np.cumsum(ordered[:LONGEST_RUN], axis=0)
        lengths = np.flatnonzero(np.all(np.abs(error + running) <= room, axis=1)) + 1
        if len(lengths) and lengths[0] > 1 and accounts(-running[lengths[0] - 1]):
            found.append(f"the {end} {lengths[0]} terms were left out")
    return found


def term_suspects(problem: Summation, fit: Fit) -> list[str]:
    """Bugs in a sum that account for the errors of the outputs in doubt."""
    n, doubtful = problem.n, fit.in_doubt
    if not n or not doubtful.size or not np.isfinite(fit.error).all():
        return []
    factors = {}
    if n > 1 and problem.task.averages:
        factors = {"it was divided by n - 1": n / (n - 1), "it is the sum, not the mean": float(n)}
    elif n > 1 and not problem.task.multiplies:
        factors = {"it is the mean, not the sum": 1 / n}
    found = [name for name, factor in factors.items() if is_multiple(fit, factor)]

    at = doubtful[spread(len(doubtful), CHECKED_OUTPUTS)]
    sums = selected(problem, at)
    error, room = fit.error.flat[at], fit.room.flat[at]
    if sums.start is not None:
        signs = {"c, the bias, was left out": -1, "c, the bias, was counted twice": 1}
        found += [name for name, sign in signs.items() if accounts_for(sign * sums.start, error, room)]
    terms = np.prod(factors_of(sums.terms), axis=0, dtype=np.float64) / problem.task.divisor
    return found + _wrong_terms(terms, error, room)
