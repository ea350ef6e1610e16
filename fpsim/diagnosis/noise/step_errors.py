"""One elementwise step of a program: how far it rounds, and how far it passes an operand's error on."""

from __future__ import annotations

import math

import numpy as np

from fpsim.array.containers import Array
from fpsim.compute.programs.double import on_host
from fpsim.ieee.arithmetic import Arithmetic

# A slope is measured over at least this share of the operand, so that float64's own rounding does not spoil it.
LEAST_STEP = 2.0**-40


def underflow_error(arithmetic: Arithmetic) -> float:
    """The most that one rounding errs by near zero, where precision runs out."""
    fmt = arithmetic.format
    return float(fmt.min_normal if arithmetic.flush_subnormals else fmt.min_subnormal)


def rounding_error(values: Array, arithmetic: Arithmetic) -> Array:
    """The most that rounding errs by, or zero for a value that is not finite."""
    error = np.maximum(arithmetic.unit_roundoff * np.abs(values), underflow_error(arithmetic) / 2 * (values != 0))
    return np.asarray(np.where(np.isfinite(error), error, 0.0))


def slope_of(name: str, values: list[Array], which: int, reach: Array, result: Array) -> Array | float:
    """How steeply a step's result follows one operand, as that moves by up to `reach` either way."""
    if name in ("add", "sub") or (name, which) == ("fma", 2):
        return 1.0
    if name in ("mul", "fma"):
        return np.asarray(np.abs(values[1 - which]))
    step = np.maximum(reach, LEAST_STEP * np.abs(values[which]))
    change = np.zeros(result.shape)
    for moved in (values[which] + step, values[which] - step):
        change = np.fmax(change, np.abs(on_host(name, *values[:which], moved, *values[which + 1 :]) - result))
    return np.asarray(change / step)


def is_exact(name: str, values: list[Array], result: Array, arithmetic: Arithmetic) -> Array | None:
    """Where a step cannot round, since it adds zero or scales by a power of two, or None if that is nowhere."""
    if name in ("add", "sub") and not (values[0].all() and values[1].all()):
        return np.asarray((values[0] == 0) | (values[1] == 0))
    if name in ("mul", "div") and not values[1].ndim and abs(math.frexp(values[1])[0]) == 1 / 2:
        return np.asarray(np.abs(result) >= float(arithmetic.format.min_normal))
    return None
