"""The functions that a user gives to a sweep: as its operation, as its data or as an order.

An order is checked to be a sum. Errors are measured from the exact sum, so `order=numpy.max` would otherwise show huge
"rounding errors".
"""

from __future__ import annotations

import inspect
import math
import warnings
from collections.abc import Callable
from contextlib import suppress
from typing import Any, cast

import numpy as np

from fpsim.array.intake.foreign_arrays import as_source
from fpsim.array.intake.sources import Source
from fpsim.compute.operations.base import Shape
from fpsim.compute.operations.registry import operation_class
from fpsim.compute.simulated_array import asarray
from fpsim.data.generators import parse_generator
from fpsim.errors import InputError, first_line
from fpsim.ieee.arithmetic import Arithmetic

NameOrFunction = str | Callable[..., Any]
NOT_A_SUM = "not a sum"
_ADVICE = "An order must return the sum of its terms: to measure any other function, give it as op= (--op)"
# Every partial sum of these is exact even in a 4-bit format, and no maximum, norm, mean or variance equals their sum.
_PROBE_TERMS = (-1.0, -1.0, 0.5)
# Room for a sum that rescales or quantises its terms. Dropping any one of them is still further off.
_PROBE_TOLERANCE = 1 / 8


def _required_arguments(function: Callable[..., Any], options: dict[str, Any]) -> int:
    if isinstance(function, np.ufunc):
        return function.nin
    try:
        parameters = inspect.signature(function).parameters.values()
    except ValueError:  # A compiled function may not say.
        return 1
    positional = [p for p in parameters if p.kind in (p.POSITIONAL_ONLY, p.POSITIONAL_OR_KEYWORD)]
    return max(sum(p.default is p.empty and p.name not in options for p in positional), 1)


def input_shapes(op: NameOrFunction, n: int, options: dict[str, Any]) -> list[Shape]:
    """What an operation takes at size n. A function gets a vector for each argument that has no value yet."""
    if callable(op):
        return [(n,)] * _required_arguments(op, options)
    return operation_class(op).input_shapes(n)


def checked_data(spec: Any) -> NameOrFunction:
    """A generator's name, or a function that can be called as function(n, seed)."""
    if not callable(spec):
        parse_generator(spec)
        return str(spec).strip()
    try:
        with suppress(ValueError):  # A compiled function may not say.
            inspect.signature(spec).bind(0, 0)
    except TypeError as error:
        raise InputError(f"a data function is called as function(n, seed), and yours: {first_line(error)}") from None
    return cast(NameOrFunction, spec)


def own_inputs(function: Callable[..., Any], n: int, seed: int, op: NameOrFunction) -> list[Any]:
    """What a user's data function gives: one input, or a tuple of them."""
    made = function(n, seed)
    inputs = list(made) if isinstance(made, tuple) else [made]
    if isinstance(op, str) and len(inputs) < (needed := len(input_shapes(op, n, {}))):
        raise InputError(f"{op} takes {needed} inputs, so your data function must return a tuple of {needed} arrays")
    return inputs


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
