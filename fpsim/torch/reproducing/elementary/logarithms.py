"""Logarithms, powers and inverse hyperbolic functions."""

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
from fpsim.torch.reproducing.elementary.exponentials import exp2_of_pair, ln2_parts, log2_of_e
from fpsim.torch.reproducing.elementary.pairs import Pair, exact_product, exact_sum, times, truncated
from fpsim.torch.reproducing.primitives.division import divide, sqrt
from fpsim.torch.reproducing.primitives.floats import FIELDS, Fields, Tensor, constant, flush

# The leading _INDEX_BITS of a fraction choose its interval. From _FIRST_HALVED on, which starts at about the root of
# 2, the significand is halved, so that the logarithm of a number just under 1 does not come from a difference.
_INDEX_BITS = 10
_INTERVALS = 2**_INDEX_BITS
_FIRST_HALVED = 424
# Beyond this, 1 is lost in rounding beside x^2, in both types.
_LARGE = 2.0**28


@tabulated
def _intervals(mp: Context, fields: Fields) -> tuple[list[float], ...]:
    """For each interval, a short c near the inverse of its middle, and -log c in parts like those of ln 2."""
    middles = [(1 + (i + 0.5) / _INTERVALS) / (1 + (i >= _FIRST_HALVED)) for i in range(_INTERVALS)]
    inverses = [round(_INTERVALS / 2 / middle) * 2 / _INTERVALS for middle in middles]
    logs = {c: split(mp, -mp.log(c), fields.fraction_bits - fields.bias.bit_length()) for c in set(inverses)}
    return inverses, [logs[c][0] for c in inverses], [logs[c][1] for c in inverses]


@tabulated
def _special_logs(mp: Context, fields: Fields) -> tuple[list[float]]:
    """What to add to a logarithm, by the sign and exponent of its argument."""
    return ([-math.inf, *[0.0] * (2 * fields.bias), math.inf, *[math.nan] * (2 * fields.bias + 2)],)


@tabulated
def _log10_of_e(mp: Context, fields: Fields) -> tuple[float, float]:
    return split(mp, 1 / mp.ln10, fields.fraction_bits)


@fitted(-2 / _INTERVALS, 2 / _INTERVALS, extra_bits=11)
def _log1p_tail(mp: Context, r: Real) -> Sample:
    return r, (mp.log1p(r) - r) / r**2, r


def log_as_pair(x: Tensor) -> Pair:
    """log x = e ln 2 - log c + log(1 + r), where x = 2^e m and r = m c - 1 is exact.

    Where x is not positive and finite, the parts are finite and mean nothing. The low part may overlap the high one.
    """
    fields = FIELDS[x.dtype]
    fraction_bits, dropped = fields.fraction_bits, fields.fraction_bits - _INDEX_BITS
    bits = x.view(fields.integers)
    index = (bits >> constant(dropped, bits)).bitwise_and_(constant(_INTERVALS - 1, bits))
    c, head, tail = (look_up(table, index) for table in _intervals(x))
    least = constant(((fields.bias - 1) << fraction_bits) + (_FIRST_HALVED << dropped), bits)
    above = bits - least
    e = (above >> constant(fraction_bits, bits)).to(x.dtype)
    m = above.bitwise_and_(constant(2**fraction_bits - 1, bits)).add_(least).view(x.dtype)
    leading = truncated(m, dropped)
    r = m.sub_(leading).mul_(c).add_(leading.mul_(c).sub_(constant(1, x)))
    ln2_high, ln2_low = ln2_parts(x)
    high, low = exact_sum(head.add_(e * ln2_high), r)
    return high, low.add_(_log1p_tail(r).mul_(r).mul_(r)).add_(tail.add_(e.mul_(ln2_low)))


def _rounded(logarithm: Pair, x: Tensor) -> Tensor:
    """The sum of the parts, or the logarithm of a special x. The minimum is there only to pass on a NaN."""
    fields = FIELDS[x.dtype]
    bits = x.view(fields.integers)
    index = (bits >> constant(fields.fraction_bits, bits)).bitwise_and_(constant(4 * fields.bias + 3, bits))
    return torch.minimum(look_up(_special_logs(x)[0], index).add_(logarithm[0]).add_(logarithm[1]), x)


def _log2_as_pair(x: Tensor) -> Pair:
    return times(exact_sum(*log_as_pair(x)), log2_of_e(x))


@in_pieces
def log(x: Tensor) -> Tensor:
    return _rounded(log_as_pair(x), x)


@in_pieces
def log2(x: Tensor) -> Tensor:
    return _rounded(_log2_as_pair(x), x)


@in_pieces
def log10(x: Tensor) -> Tensor:
    return _rounded(times(exact_sum(*log_as_pair(x)), _log10_of_e(x)), x)


@in_pieces
def log1p(x: Tensor) -> Tensor:
    """What 1 + x loses in rounding is put back through the derivative, wherever that is finite and matters."""
    one = constant(1, x)
    total = x + one
    high, low = log_as_pair(total)
    bounded, lost = exact_sum(one, x.clamp(-0.5, 2.0 ** FIELDS[x.dtype].fraction_bits))
    return _rounded((high, low.add_(divide(lost, bounded))), total)


@in_pieces
def pow(x: Tensor, y: Tensor) -> Tensor:
    """x^y, with the special cases of C."""
    size, infinity, one = x.abs(), constant(math.inf, x), constant(1, x)
    # With a larger exponent than this, every base but 1 overflows or underflows.
    limit = 2.0 ** (FIELDS[x.dtype].fraction_bits + 13)
    bounded = y.clamp(-limit, limit)
    high, low = _log2_as_pair(size)
    product, error = exact_product(high, bounded)
    power = exp2_of_pair((product, error.add_(low.mul_(bounded))))
    extreme = torch.where((size > 1) == (y > 0), infinity, constant(0, x))
    power = torch.where((size == 0) | (size == infinity), extreme, power)
    whole, half = y.floor() == y, y * constant(0.5, x)
    power = torch.where(whole & (half.floor() != half), power.copysign(x), power)
    undefined = x.isnan() | y.isnan() | ((x < 0) & (size < infinity) & ~whole)
    return flush(torch.where((x == 1) | (y == 0), one, torch.where(undefined, constant(math.nan, x), power)))


def _log1p_unless_large(near: Tensor, x: Tensor) -> Tensor:
    """log(1 + near), or log 2x where x is too large to square."""
    large = x > _LARGE
    return log1p(torch.where(large, x - constant(1, x), near)).add_(large * torch.add(*ln2_parts(x)))


@in_pieces
def asinh(x: Tensor) -> Tensor:
    size, square, one = x.abs(), flush(x * x), constant(1, x)
    return _log1p_unless_large(divide(square, sqrt(square + one).add_(one)).add_(size), size).copysign_(x)


@in_pieces
def acosh(x: Tensor) -> Tensor:
    excess = x.clamp(min=0) - constant(1, x)
    return _log1p_unless_large(sqrt((excess * excess).add_(excess + excess)).add_(excess), x)


@in_pieces
def atanh(x: Tensor) -> Tensor:
    size = x.abs()
    return log1p(divide(size + size, constant(1, x) - size)).mul_(constant(0.5, x)).copysign_(x)
