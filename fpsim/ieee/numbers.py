"""Unpacked numbers, and the IEEE 754 operations on them.

Each operation handles NaN, infinity and signed zero, computes its exact result with integers, and hands
it to `rounding.round_exact`.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import NamedTuple

from fpsim.ieee.arithmetic import Arithmetic
from fpsim.ieee.formats import Format
from fpsim.ieee.modes import Mode
from fpsim.ieee.rounding import EXTRA_BITS, Flags, Outcome, infinity, nan, round_exact, round_ratio

FINITE, INFINITE, QUIET_NAN, SIGNALLING_NAN = range(4)


class Number(NamedTuple):
    """±significand x 2**exponent when `kind` is FINITE."""

    kind: int
    negative: int
    significand: int = 0
    exponent: int = 0

    @property
    def zero(self) -> bool:
        return self.kind == FINITE and not self.significand

    def __neg__(self) -> Number:
        return Number(self.kind, self.negative ^ 1, self.significand, self.exponent)


def unpack(bits: int, fmt: Format, flush: bool = False) -> Number:
    """The number that a pattern holds. With `flush`, a subnormal reads as zero."""
    if bits == fmt.nan_bits:
        return Number(QUIET_NAN, 0)
    negative, magnitude = divmod(bits, fmt.sign_bit)
    biased, fraction = divmod(magnitude, 1 << fmt.fraction_bits)
    if magnitude > fmt.max_finite_bits:
        if magnitude == fmt.infinity_bits:
            return Number(INFINITE, negative)
        return Number(QUIET_NAN if fraction >> (fmt.fraction_bits - 1) else SIGNALLING_NAN, negative)
    if biased:
        return Number(FINITE, negative, fraction | 1 << fmt.fraction_bits, biased - fmt.bias - fmt.fraction_bits)
    if flush and fmt.negative_zero_bits is None:
        negative = 0
    return Number(FINITE, negative, 0 if flush else fraction, fmt.min_exponent - fmt.fraction_bits)


def from_float(value: float) -> Number:
    """A host float, exactly."""
    negative = int(math.copysign(1.0, value) < 0)
    if not math.isfinite(value):
        return Number(QUIET_NAN if math.isnan(value) else INFINITE, negative)
    mantissa, exponent = math.frexp(abs(value))
    return Number(FINITE, negative, int(mantissa * 2**53), exponent - 53)


def to_float(bits: int, fmt: Format) -> float:
    """A pattern of a format that binary64 holds, as a host float."""
    kind, negative, significand, exponent = unpack(bits, fmt)
    if kind >= QUIET_NAN:
        return math.nan
    magnitude = math.inf if kind == INFINITE else math.ldexp(significand, exponent)
    return -magnitude if negative else magnitude


def _propagate_nan(arithmetic: Arithmetic, *operands: Number) -> Outcome:
    return nan(arithmetic.format, any(x.kind == SIGNALLING_NAN for x in operands))


def exact_sum(a: Number, b: Number, mode: Mode) -> Number:
    """a + b for finite operands, with IEEE's sign for a zero."""
    exponent = min(a.exponent, b.exponent)
    left = a.significand << (a.exponent - exponent)
    right = b.significand << (b.exponent - exponent)
    if a.negative == b.negative:
        return Number(FINITE, a.negative, left + right, exponent)
    if left == right:
        return Number(FINITE, int(mode.downward))
    return Number(FINITE, a.negative if left > right else b.negative, abs(left - right), exponent)


def exact_product(a: Number, b: Number) -> Number:
    """a x b. Zero times infinity is a signalling NaN, so that whatever consumes it raises INVALID."""
    kind = max(a.kind, b.kind)
    if kind == INFINITE and (a.zero or b.zero):
        kind = SIGNALLING_NAN
    return Number(kind, a.negative ^ b.negative, a.significand * b.significand, a.exponent + b.exponent)


def pack(a: Number, arithmetic: Arithmetic, random_bits: int) -> Outcome:
    """Round a number into the arithmetic's format."""
    if a.kind == FINITE:
        return round_exact(a.negative, a.significand, a.exponent, arithmetic, random_bits)
    return infinity(a.negative, arithmetic) if a.kind == INFINITE else _propagate_nan(arithmetic, a)


def add(a: Number, b: Number, arithmetic: Arithmetic, random_bits: int) -> Outcome:
    if a.kind == b.kind == FINITE:
        return pack(exact_sum(a, b, arithmetic.mode), arithmetic, random_bits)
    if max(a.kind, b.kind) >= QUIET_NAN:
        return _propagate_nan(arithmetic, a, b)
    if a.kind == b.kind and a.negative != b.negative:
        return nan(arithmetic.format, invalid=True)
    return infinity(a.negative if a.kind == INFINITE else b.negative, arithmetic)


def sub(a: Number, b: Number, arithmetic: Arithmetic, random_bits: int) -> Outcome:
    return add(a, -b, arithmetic, random_bits)


def mul(a: Number, b: Number, arithmetic: Arithmetic, random_bits: int) -> Outcome:
    return pack(exact_product(a, b), arithmetic, random_bits)


def fma(a: Number, b: Number, c: Number, arithmetic: Arithmetic, random_bits: int) -> Outcome:
    return add(exact_product(a, b), c, arithmetic, random_bits)


def div(a: Number, b: Number, arithmetic: Arithmetic, random_bits: int) -> Outcome:
    negative = a.negative ^ b.negative
    if max(a.kind, b.kind) >= QUIET_NAN:
        return _propagate_nan(arithmetic, a, b)
    if a.kind == b.kind == INFINITE or (a.zero and b.zero):
        return nan(arithmetic.format, invalid=True)
    if a.kind == INFINITE:
        return infinity(negative, arithmetic)
    if b.kind == INFINITE:
        return round_exact(negative, 0, 0, arithmetic)
    if b.zero:
        return infinity(negative, arithmetic, Flags.DIVIDE_BY_ZERO)
    return round_ratio(negative, a.significand, b.significand, a.exponent - b.exponent, arithmetic, random_bits)


def sqrt(a: Number, arithmetic: Arithmetic, random_bits: int) -> Outcome:
    if a.negative and a.kind < QUIET_NAN and not a.zero:
        return nan(arithmetic.format, invalid=True)
    if a.kind != FINITE or a.zero:
        return pack(a, arithmetic, random_bits)
    # The shift leaves an even exponent, which can be halved.
    shift = 2 * (arithmetic.format.precision + EXTRA_BITS) + (a.exponent & 1)
    square = a.significand << shift
    root = math.isqrt(square)
    sticky = root * root != square
    return round_exact(0, root | sticky, (a.exponent - shift) // 2, arithmetic, random_bits)


def remainder(a: Number, b: Number, arithmetic: Arithmetic, random_bits: int) -> Outcome:
    if max(a.kind, b.kind) >= QUIET_NAN:
        return _propagate_nan(arithmetic, a, b)
    if a.kind == INFINITE or b.zero:
        return nan(arithmetic.format, invalid=True)
    if b.kind == INFINITE:
        return pack(a, arithmetic, random_bits)
    exponent = min(a.exponent, b.exponent)
    divisor = b.significand << (b.exponent - exponent)
    quotient, rest = divmod(a.significand << (a.exponent - exponent), divisor)
    if 2 * rest + (quotient & 1) > divisor:  # The quotient rounds up, a tie going to the even one.
        return round_exact(a.negative ^ 1, divisor - rest, exponent, arithmetic, random_bits)
    return round_exact(a.negative, rest, exponent, arithmetic, random_bits)


OPERATIONS: dict[str, Callable[..., Outcome]] = {
    "add": add,
    "sub": sub,
    "mul": mul,
    "div": div,
    "sqrt": sqrt,
    "fma": fma,
    "remainder": remainder,
    "convert": pack,
}
ARITY = {"add": 2, "sub": 2, "mul": 2, "div": 2, "sqrt": 1, "fma": 3, "remainder": 2, "convert": 1}
