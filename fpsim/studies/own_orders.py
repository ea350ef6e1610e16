"""Run a user's function as a sweep's order, and check that it is a sum.

Errors are measured from the exact sum, so `order=numpy.max` would show huge "rounding errors". The check catches that.
"""

from __future__ import annotations

import math
import warnings
from collections.abc import Callable
from typing import Any

import numpy as np

from fpsim.array.intake.foreign_arrays import as_source
from fpsim.array.intake.sources import Source
from fpsim.compute.simulated_array import asarray
from fpsim.errors import InputError
from fpsim.ieee.arithmetic import Arithmetic

NOT_A_SUM = "not a sum"
_ADVICE = "An order must return the sum of its terms: to measure any other function, give it as op= (--op)"
# Every partial sum of these is exact even in a 4-bit format, and no maximum, norm, mean or variance equals their sum.
_PROBE_TERMS = (-1.0, -1.0, 0.5)
# Room for a sum that rescales or quantises its terms. Dropping any one of them is still further off.
_PROBE_TOLERANCE = 1 / 8


def total_of(function: Callable[..., Any], values: Any, arithmetic: Arithmetic, seed: int) -> Source:
    """The one number that a function returns for a SimulatedArray of `values`."""
    total = as_source(function(asarray(values, arithmetic=arithmetic, seed=seed)))
    if total.values.size != 1:
        raise InputError(f"an order of your own must return one number, not an array of shape {total.values.shape}")
    return total


def why_not_a_sum(function: Callable[..., Any], n: int, arithmetic: Arithmetic) -> str | None:
    """Why a function is not a sum of `n` terms, or None if it adds up some that leave nothing to round."""
    probe = np.zeros(n)
    if n:
        probe[[0, n // 2, n - 1]] = _PROBE_TERMS
    wanted = float(probe.sum())
    outcome = "fails"
    # A poor sum may need binary64 to get this right, and one with constants of its own may run only as it was meant to.
    for each in (Arithmetic("binary64"), arithmetic):
        try:
            with warnings.catch_warnings(action="ignore"):
                got = float(total_of(function, probe, each, 0).values.item())
        except Exception:
            continue
        if math.isclose(got, wanted, rel_tol=_PROBE_TOLERANCE):
            return None
        outcome = f"gives {got:.3g}"
    return (
        f"{NOT_A_SUM}: it {outcome} for terms that add up to {wanted:g}, so its errors, "
        f"which are measured from the exact sum, are not rounding errors. {_ADVICE}"
    )
