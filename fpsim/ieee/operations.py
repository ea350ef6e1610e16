"""The public scalar operations: bit patterns in, a pattern and its flags out."""

from __future__ import annotations

from typing import Any

from fpsim import rng
from fpsim.errors import InputError, quoted
from fpsim.ieee import elementary, numbers
from fpsim.ieee.arithmetic import Arithmetic, as_arithmetic
from fpsim.ieee.formats import as_format, check_bits
from fpsim.ieee.literals import as_literal, round_literal
from fpsim.ieee.rounding import NO_FLAGS, Flags, Outcome, round_exact, shift_and_round

# How many operands each operation and each elementary function takes.
ARITY = numbers.ARITY | elementary.FUNCTIONS


def rounding_stream(seed: int | None) -> int:
    """The stream that stochastic rounding draws from. There is no default seed, which would repeat."""
    if seed is None:
        raise InputError("stochastic rounding needs a seed: pass seed=")
    return rng.stream(rng.check_seed(seed), rng.Purpose.ROUNDING)


def random_bits_for(arithmetic: Arithmetic, seed: int | None, index: int) -> int:
    """The random bits for rounding element `index`, or 0 where the mode uses none."""
    return rng.word(rounding_stream(seed), rng.check_seed(index, "index")) if arithmetic.stochastic else 0


def check_arity(name: str, count: int) -> None:
    """Refuse the wrong number of operands."""
    if count != ARITY[name]:
        raise InputError(f"{name} takes {ARITY[name]} operand(s), not {count}")


def operate(name: str, operands: tuple[int, ...], spec: Any, seed: int | None, index: int) -> Outcome:
    """The operation called `name` on patterns of the arithmetic's format."""
    check_arity(name, len(operands))
    arithmetic = as_arithmetic(spec)
    fmt = arithmetic.format
    unpacked = [numbers.unpack(check_bits(bits, fmt), fmt, arithmetic.flush_subnormals) for bits in operands]
    random_bits = random_bits_for(arithmetic, seed, index)
    if name in elementary.FUNCTIONS:
        return elementary.evaluate(name, unpacked, arithmetic, random_bits)
    return numbers.OPERATIONS[name](*unpacked, arithmetic, random_bits)


def add(*operands: int, arithmetic: Any = "binary32", seed: int | None = None, index: int = 0) -> Outcome:
    """a + b, correctly rounded."""
    return operate("add", operands, arithmetic, seed, index)


def sub(*operands: int, arithmetic: Any = "binary32", seed: int | None = None, index: int = 0) -> Outcome:
    """a - b, correctly rounded."""
    return operate("sub", operands, arithmetic, seed, index)


def mul(*operands: int, arithmetic: Any = "binary32", seed: int | None = None, index: int = 0) -> Outcome:
    """a x b, correctly rounded."""
    return operate("mul", operands, arithmetic, seed, index)


def div(*operands: int, arithmetic: Any = "binary32", seed: int | None = None, index: int = 0) -> Outcome:
    """a / b, correctly rounded."""
    return operate("div", operands, arithmetic, seed, index)


def sqrt(*operands: int, arithmetic: Any = "binary32", seed: int | None = None, index: int = 0) -> Outcome:
    """The square root, correctly rounded."""
    return operate("sqrt", operands, arithmetic, seed, index)


def fma(*operands: int, arithmetic: Any = "binary32", seed: int | None = None, index: int = 0) -> Outcome:
    """a x b + c with one rounding. Zero times infinity raises INVALID even when c is a quiet NaN."""
    return operate("fma", operands, arithmetic, seed, index)


def remainder(*operands: int, arithmetic: Any = "binary32", seed: int | None = None, index: int = 0) -> Outcome:
    """a - b x n, where n is a / b rounded to the nearest even integer. It is always exact."""
    return operate("remainder", operands, arithmetic, seed, index)


def exp(*operands: int, arithmetic: Any = "binary32", seed: int | None = None, index: int = 0) -> Outcome:
    """e**x, correctly rounded."""
    return operate("exp", operands, arithmetic, seed, index)


def exp2(*operands: int, arithmetic: Any = "binary32", seed: int | None = None, index: int = 0) -> Outcome:
    """2**x, correctly rounded."""
    return operate("exp2", operands, arithmetic, seed, index)


def expm1(*operands: int, arithmetic: Any = "binary32", seed: int | None = None, index: int = 0) -> Outcome:
    """e**x - 1, correctly rounded."""
    return operate("expm1", operands, arithmetic, seed, index)


def log(*operands: int, arithmetic: Any = "binary32", seed: int | None = None, index: int = 0) -> Outcome:
    """The natural logarithm, correctly rounded."""
    return operate("log", operands, arithmetic, seed, index)


def log2(*operands: int, arithmetic: Any = "binary32", seed: int | None = None, index: int = 0) -> Outcome:
    """The logarithm to base 2, correctly rounded."""
    return operate("log2", operands, arithmetic, seed, index)


def log1p(*operands: int, arithmetic: Any = "binary32", seed: int | None = None, index: int = 0) -> Outcome:
    """log(1 + x), correctly rounded."""
    return operate("log1p", operands, arithmetic, seed, index)


def tanh(*operands: int, arithmetic: Any = "binary32", seed: int | None = None, index: int = 0) -> Outcome:
    """The hyperbolic tangent, correctly rounded."""
    return operate("tanh", operands, arithmetic, seed, index)


def erf(*operands: int, arithmetic: Any = "binary32", seed: int | None = None, index: int = 0) -> Outcome:
    """The error function, correctly rounded."""
    return operate("erf", operands, arithmetic, seed, index)


def sin(*operands: int, arithmetic: Any = "binary32", seed: int | None = None, index: int = 0) -> Outcome:
    """The sine of x radians, correctly rounded."""
    return operate("sin", operands, arithmetic, seed, index)


def cos(*operands: int, arithmetic: Any = "binary32", seed: int | None = None, index: int = 0) -> Outcome:
    """The cosine of x radians, correctly rounded."""
    return operate("cos", operands, arithmetic, seed, index)


def rsqrt(*operands: int, arithmetic: Any = "binary32", seed: int | None = None, index: int = 0) -> Outcome:
    """1 / sqrt(x), correctly rounded."""
    return operate("rsqrt", operands, arithmetic, seed, index)


def pow(*operands: int, arithmetic: Any = "binary32", seed: int | None = None, index: int = 0) -> Outcome:
    """x**y, correctly rounded."""
    return operate("pow", operands, arithmetic, seed, index)


def round_to_integral(
    bits: int, *, arithmetic: Any = "binary32", exact: bool = False, seed: int | None = None, index: int = 0
) -> Outcome:
    """A whole number in the same format. Only `exact=True` raises INEXACT."""
    resolved = as_arithmetic(arithmetic)
    fmt = resolved.format
    random_bits = random_bits_for(resolved, seed, index)
    x = numbers.unpack(check_bits(bits, fmt), fmt, resolved.flush_subnormals)
    if x.kind != numbers.FINITE or x.exponent >= 0:
        return numbers.pack(x, resolved, random_bits)
    whole = shift_and_round(x.significand, -x.exponent, resolved.rounding, x.negative, random_bits)
    outcome = round_exact(x.negative, whole, 0, resolved, random_bits)
    changed = exact and whole << -x.exponent != x.significand
    return Outcome(outcome.bits, outcome.flags | (Flags.INEXACT if changed else NO_FLAGS))


def convert(
    bits: int, source_format: Any, *, arithmetic: Any = "binary32", seed: int | None = None, index: int = 0
) -> Outcome:
    """A pattern of `source_format`, rounded into the arithmetic's format."""
    resolved = as_arithmetic(arithmetic)
    source = as_format(source_format)
    x = numbers.unpack(check_bits(bits, source), source, resolved.flush_subnormals)
    return numbers.pack(x, resolved, random_bits_for(resolved, seed, index))


def parse(text: str, *, arithmetic: Any = "binary32", seed: int | None = None, index: int = 0) -> Outcome:
    """Decimal, hex-float or fraction text, rounded once."""
    if not isinstance(text, str):
        raise InputError(f"parse takes text, not {quoted(text)}")
    resolved = as_arithmetic(arithmetic)
    return round_literal(as_literal(text), resolved, random_bits_for(resolved, seed, index))
