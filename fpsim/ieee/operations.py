"""The public scalar operations: bit patterns in, a pattern and its flags out."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any, Protocol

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
    return _on_numbers(name, unpacked, arithmetic, random_bits_for(arithmetic, seed, index))


def on_floats(name: str, operands: Iterable[float], arithmetic: Arithmetic, random_bits: int = 0) -> float:
    """The same on host floats, which are taken exactly. The array code leaves its hard cases to this."""
    outcome = _on_numbers(name, list(map(numbers.from_float, operands)), arithmetic, random_bits)
    return numbers.to_float(outcome.bits, arithmetic.format)


def _on_numbers(name: str, operands: list[numbers.Number], arithmetic: Arithmetic, random_bits: int) -> Outcome:
    if name in elementary.FUNCTIONS:
        return elementary.evaluate(name, operands, arithmetic, random_bits)
    return numbers.OPERATIONS[name](*operands, arithmetic, random_bits)


class ScalarOperation(Protocol):
    def __call__(self, *operands: int, arithmetic: Any = ..., seed: int | None = ..., index: int = ...) -> Outcome: ...


def _public(name: str, summary: str) -> ScalarOperation:
    def operation(*operands: int, arithmetic: Any = "binary32", seed: int | None = None, index: int = 0) -> Outcome:
        return operate(name, operands, arithmetic, seed, index)

    operation.__name__ = operation.__qualname__ = name
    operation.__doc__ = f"""{summary}

    `operands` are bit patterns of the format of `arithmetic`. Stochastic rounding takes draw number `index` of `seed`.
    Returns an Outcome, with `bits` and `flags`. Raises InputError for operands that are no such patterns.
    """
    return operation


add = _public("add", "a + b, correctly rounded.")
sub = _public("sub", "a - b, correctly rounded.")
mul = _public("mul", "a x b, correctly rounded.")
div = _public("div", "a / b, correctly rounded.")
sqrt = _public("sqrt", "The square root, correctly rounded.")
fma = _public("fma", "a x b + c with one rounding. Zero times infinity raises INVALID even when c is a quiet NaN.")
remainder = _public("remainder", "a - b x n, where n is a / b rounded to the nearest even integer. It is always exact.")
exp = _public("exp", "e**x, correctly rounded.")
exp2 = _public("exp2", "2**x, correctly rounded.")
expm1 = _public("expm1", "e**x - 1, correctly rounded.")
log = _public("log", "The natural logarithm, correctly rounded.")
log2 = _public("log2", "The logarithm to base 2, correctly rounded.")
log1p = _public("log1p", "log(1 + x), correctly rounded.")
tanh = _public("tanh", "The hyperbolic tangent, correctly rounded.")
erf = _public("erf", "The error function, correctly rounded.")
sin = _public("sin", "The sine of x radians, correctly rounded.")
cos = _public("cos", "The cosine of x radians, correctly rounded.")
rsqrt = _public("rsqrt", "1 / sqrt(x), correctly rounded.")
pow = _public("pow", "x**y, correctly rounded.")


def round_to_integral(
    bits: int, *, arithmetic: Any = "binary32", exact: bool = False, seed: int | None = None, index: int = 0
) -> Outcome:
    """A whole number in the same format. Only `exact=True` raises INEXACT.

    `arithmetic`, `seed` and `index` are as for `add`. Returns an Outcome. Raises InputError if `bits` is no pattern of
    the format.
    """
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
    """A pattern of `source_format`, rounded into the arithmetic's format.

    `arithmetic`, `seed` and `index` are as for `add`. Returns an Outcome. Raises InputError if `bits` is no pattern of
    that format.
    """
    resolved = as_arithmetic(arithmetic)
    source = as_format(source_format)
    x = numbers.unpack(check_bits(bits, source), source, resolved.flush_subnormals)
    return numbers.pack(x, resolved, random_bits_for(resolved, seed, index))


def parse(text: str, *, arithmetic: Any = "binary32", seed: int | None = None, index: int = 0) -> Outcome:
    """Decimal, hex-float or fraction text, rounded once.

    `arithmetic`, `seed` and `index` are as for `add`. Returns an Outcome. Raises InputError if `text` is not a number.
    """
    if not isinstance(text, str):
        raise InputError(f"parse takes text, not {quoted(text)}")
    resolved = as_arithmetic(arithmetic)
    return round_literal(as_literal(text), resolved, random_bits_for(resolved, seed, index))
