"""Check exact results against mpmath, which shares no code with them."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from fractions import Fraction
from typing import Any

import numpy as np

from fpsim import rng
from fpsim.array.containers import Array
from fpsim.array.exact import Exact
from fpsim.array.rounding.random_bits import sampled

# mpmath takes a microsecond or two a term, so it checks as many outputs as fit in this many terms.
MPMATH_TERMS = 250_000
MPMATH_OUTPUTS = 64


@dataclass(frozen=True)
class Confirmation:
    """mpmath recomputed `checked` of the `outputs` exact results; none, if they are too long for it."""

    checked: int
    outputs: int
    agrees: bool

    def __str__(self) -> str:
        if not self.checked:
            return f"mpmath skipped: over {MPMATH_TERMS:,} terms" if self.outputs else "nothing for mpmath to check"
        sample = f" on {self.checked:,} of {self.outputs:,} outputs" if self.outputs > 1 else ""
        return ("confirmed by mpmath" if self.agrees else "mpmath DISAGREES") + sample


def mpmath_total(factors: list[Array], start: float = 0.0) -> Fraction | float:
    """start plus the sum of the factors' products, at a precision that covers their exponents' span."""
    import mpmath

    span = 0
    for values in (*factors, np.array([start, 1.0])):
        exponents = np.frexp(values[np.isfinite(values) & (values != 0)])[1]
        span += int(exponents.max(initial=0)) - int(exponents.min(initial=0)) + 53
    # A private context leaves the precision of the user's own mpmath alone.
    context = mpmath.mp.clone()
    context.prec = span + 64
    columns = [values.astype(np.float64).tolist() for values in factors]
    total = (context.fsum(columns[0]) if len(columns) == 1 else context.fdot(*columns)) + start
    if not context.isfinite(total):
        return float(total)
    mantissa, exponent = total.man_exp
    return abs(int(mantissa)) * Fraction(2) ** int(exponent) * (-1 if total < 0 else 1)


def confirm_sample(exact: Exact, n: int, recompute: Callable[[tuple[Any, ...]], Fraction | float]) -> Confirmation:
    """Compare a fixed random sample of exact results, of n terms each, with what `recompute` gives at an index."""
    outputs = exact.special.size
    count = min(outputs, MPMATH_OUTPUTS, MPMATH_TERMS // max(n, 1))
    sample = sampled(rng.stream(0, rng.Purpose.SAMPLE), outputs, count)
    unit = Fraction(2) ** exact.exponent / exact.denominator
    agrees = True
    for flat in sample.tolist():
        at = np.unravel_index(flat, exact.special.shape)
        theirs = recompute(at)
        ours = float(exact.special[at]) or exact.numerators[at] * unit
        both_nan = ours != ours and theirs != theirs
        agrees &= ours == theirs or both_nan
    return Confirmation(count, outputs, agrees)
