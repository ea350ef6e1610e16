"""Checks of the simulator against mpmath, which runs everywhere and so is never recorded."""

from __future__ import annotations

from collections.abc import Callable
from fractions import Fraction
from typing import Any

import numpy as np

from fpsim.array import elementwise
from fpsim.array.containers import to_bits
from fpsim.compute.reductions import matmul, reduce
from fpsim.ieee import operations
from fpsim.ieee.arithmetic import Arithmetic
from fpsim.ieee.formats import BFLOAT16, BINARY16, BINARY32, BINARY64
from fpsim.ieee.numbers import ARITY
from fpsim.verify.checks.inputs import hard_values, plain_values

# mpmath's "d" is toward zero; its "u" would be away from zero, not up.
_MODES = {"nearest-even": "n", "toward-zero": "d", "up": "c", "down": "f"}


def _arithmetic() -> str | None:
    """mpmath has no exponent range, so results outside the normal range are left to the other backends."""
    from mpmath import libmp

    def fma(a: object, b: object, c: object, precision: int, mode: str) -> object:
        return libmp.mpf_add(libmp.mpf_mul(a, b), c, precision, mode)

    functions: dict[str, Any] = {op: getattr(libmp, f"mpf_{op}") for op in ("add", "sub", "mul", "div", "sqrt")}
    functions["fma"] = fma
    for fmt in (BINARY16, BFLOAT16, BINARY32, BINARY64):
        columns = np.array([hard_values(200, fmt, part) for part in range(3)])
        columns = columns[:, (np.isfinite(columns) & (columns != 0)).all(axis=0)]
        for rounding, mode in _MODES.items():
            arithmetic = Arithmetic(fmt, rounding)
            for op, function in functions.items():
                operands = np.abs(columns[:1]) if op == "sqrt" else columns[: ARITY[op]]
                array = to_bits(getattr(elementwise, op)(*operands, arithmetic=arithmetic), fmt).tolist()
                for row, bits in zip(operands.T, array, strict=True):
                    values, patterns = tuple(row.tolist()), tuple(to_bits(row, fmt).tolist())
                    sign, mantissa, exponent, _ = function(*map(libmp.from_float, values), fmt.precision, mode)
                    want = (-1) ** sign * int(mantissa) * Fraction(2) ** int(exponent)
                    scalar = operations.operate(op, patterns, arithmetic, None, 0).bits
                    in_range = fmt.min_normal < abs(want) <= fmt.max_finite
                    if in_range and not fmt.decode(bits) == fmt.decode(scalar) == want:
                        return f"{op}{values} in {arithmetic} should be {float(want)!r}"
    return None


def _exact_results() -> str | None:
    wide = hard_values(5000, BINARY64, 0)
    a, b = plain_values([8, 300], BINARY32, 0), plain_values([300, 8], BINARY32, 1)
    results = reduce(wide[np.isfinite(wide)]), reduce(a, op="mean", axis=1), matmul(a, b, 0.1)
    return None if all(result.confirmation.agrees for result in results) else "an exact result differs"


REFERENCE_CHECKS: dict[str, Callable[[], str | None]] = {
    "arithmetic in four formats and modes": _arithmetic,
    "exact sums and products": _exact_results,
}
