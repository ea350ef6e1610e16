"""Exponentials and hyperbolic functions."""

from __future__ import annotations

import math

import torch

from fpsim.torch.reproducing.elementary.evaluation import (
    Context,
    Real,
    Sample,
    fitted,
    in_pieces,
    look_up,
    split,
    tabulated,
)
from fpsim.torch.reproducing.elementary.pairs import Pair, exact_product, times
from fpsim.torch.reproducing.primitives.division import divide
from fpsim.torch.reproducing.primitives.floats import FIELDS, Fields, Tensor, constant, flush, scaled

_LN2 = math.log(2)
# The table of powers of two has 2^_STEP_BITS entries from one to the next.
_STEP_BITS = 6
# Beyond this, 1 - tanh x and exp(-2x) are lost in rounding beside 1, in both types.
_SATURATED = 20.0


@tabulated
def ln2_parts(mp: Context, fields: Fields) -> tuple[float, float]:
    """The high part is so short that its product with any exponent is exact."""
    return split(mp, mp.ln2, fields.fraction_bits - fields.bias.bit_length())


@tabulated
def log2_of_e(mp: Context, fields: Fields) -> tuple[float, float]:
    return split(mp, 1 / mp.ln2, fields.fraction_bits)


@tabulated
def _reduction(mp: Context, fields: Fields) -> tuple[float, float]:
    """1 / ln 2, and the addend that rounds a float to an integer and leaves that, biased, in its low bits."""
    return float(1 / mp.ln2), 1.5 * 2**fields.fraction_bits + fields.bias


@tabulated
def _powers_of_two(mp: Context, fields: Fields) -> tuple[tuple[float, ...], ...]:
    powers = (2 ** mp.ldexp(step, -_STEP_BITS) for step in range(2**_STEP_BITS))
    return tuple(zip(*(split(mp, power, fields.fraction_bits) for power in powers), strict=True))


@fitted(-0.3467, 0.3467, extra_bits=2)
def _expm1_tail(mp: Context, r: Real) -> Sample:
    return r, (mp.expm1(r) - r) / r**2, r**2 / mp.expm1(r)


@fitted(-0.51 / 2**_STEP_BITS, 0.51 / 2**_STEP_BITS, extra_bits=7)
def _exp2_slope(mp: Context, r: Real) -> Sample:
    return r, (2**r - 1) / r, r


@fitted(0, 1)
def _sinh_tail(mp: Context, x: Real) -> Sample:
    return x**2, (mp.sinh(x) - x) / x**3, x**3 / mp.sinh(x)


def _reduced(x: Tensor) -> tuple[Tensor, Tensor]:
    """2^k and e^r - 1, where x = k ln 2 + r. It overwrites x. One past the exponents' range, 2^k is 0 or infinite."""
    fields = FIELDS[x.dtype]
    (inverse, rounder), (high, low) = _reduction(x), ln2_parts(x)
    power = (x * inverse).add_(rounder)
    k = power - rounder
    r = x.sub_(k * high).sub_(k.mul_(low))
    bits = power.view(fields.integers)
    bits.bitwise_left_shift_(constant(fields.fraction_bits, bits))
    return power, _expm1_tail(r).mul_(r).mul_(r).add_(r)


def _reduced_in_range(x: Tensor) -> tuple[Tensor, Tensor]:
    """The largest float stands in for the power of two above it, which costs up to an ULP in the top half binade."""
    bias = FIELDS[x.dtype].bias
    power, rest = _reduced(x.clamp(-bias * _LN2, (bias + 1.25) * _LN2))
    return power.clamp_(max=torch.finfo(x.dtype).max), rest


def _less_one(power: Tensor, rest: Tensor) -> Tensor:
    return rest.mul_(power).add_(power.sub_(constant(1, power)))


def bounded_expm1(x: Tensor) -> Tensor:
    """e^x - 1 where e^x is known to be a normal number. It overwrites x."""
    return _less_one(*_reduced(x))


@in_pieces
def exp(x: Tensor) -> Tensor:
    power, rest = _reduced_in_range(x)
    return flush(rest.add_(constant(1, x)).mul_(power))


@in_pieces
def expm1(x: Tensor) -> Tensor:
    return _less_one(*_reduced_in_range(x))


@in_pieces
def tanh(x: Tensor) -> Tensor:
    two = constant(2, x)
    grown = bounded_expm1(x.abs().clamp_(max=_SATURATED).mul_(two))
    return divide(grown, grown + two).copysign_(x)


def exp2_of_pair(x: Pair, *, halvings: int = 0) -> Tensor:
    """2^(x - halvings), nearly correctly rounded, so that a result that is a float comes out exactly."""
    fields = FIELDS[x[0].dtype]
    high, low = x[0].clamp(-2 * fields.bias, 2 * fields.bias), x[1].clamp(-(2.0**-10), 2.0**-10)
    rounder = constant(1.5 * 2 ** (fields.fraction_bits - _STEP_BITS), high)
    rounded = high + rounder
    steps = rounded.view(fields.integers) - rounder.view(fields.integers)
    r = high.sub_(rounded.sub_(rounder)).add_(low)
    head, tail = (look_up(table, steps & (2**_STEP_BITS - 1)) for table in _powers_of_two(r))
    return scaled(_exp2_slope(r).mul_(r).mul_(head).add_(tail).add_(head), (steps >> _STEP_BITS) - halvings)


@in_pieces
def exp2(x: Tensor) -> Tensor:
    return exp2_of_pair((x, constant(0, x)))


def exp_of_minus_square(x: Tensor) -> Tensor:
    return exp2_of_pair(times(exact_product(x, -x), log2_of_e(x)))


def _half_exponentials(x: Tensor) -> tuple[Tensor, Tensor]:
    """e^|x| / 2 and e^-|x| / 2. The first is finite wherever cosh x is."""
    size = x.abs().clamp_(max=FIELDS[x.dtype].bias)
    larger = exp2_of_pair(times((size, constant(0, x)), log2_of_e(x)), halvings=1)
    return larger, divide(constant(0.25, x), larger)


@in_pieces
def sinh(x: Tensor) -> Tensor:
    larger, smaller = _half_exponentials(x)
    square = x * x
    return torch.where(square < 1, _sinh_tail(square).mul_(square).mul_(x).add_(x), larger.sub_(smaller).copysign_(x))


@in_pieces
def cosh(x: Tensor) -> Tensor:
    larger, smaller = _half_exponentials(x)
    return larger.add_(smaller)
