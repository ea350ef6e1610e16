"""Correctly rounded quotients and square roots, and exact remainders, of flushed tensors."""

from __future__ import annotations

import math

import torch

from fpsim.torch.reproducing.primitives.floats import (
    FIELDS,
    Tensor,
    exponent_of,
    flush,
    nearest,
    scaled,
    significand_of,
)
from fpsim.torch.reproducing.primitives.ways import way_of

# A float32 quotient is worked out to this many bits after the point, which leaves room for a sticky bit.
_QUOTIENT_BITS = 27


def _is_ordinary(x: Tensor) -> Tensor:
    return (x != 0) & (x.abs() < math.inf)


def divide(a: Tensor, b: Tensor) -> Tensor:
    """a / b, for tensors on one device. Metal's own division may be approximate, so it gives only the special cases."""
    if way_of(b.device).float64 or b.dtype == torch.float64:
        return flush(a / b)
    dividend, divisor = significand_of(a) << _QUOTIENT_BITS, significand_of(b)
    quotient = dividend // divisor
    quotient |= quotient * divisor != dividend
    size = scaled(nearest(quotient, b.dtype) * 2.0**-_QUOTIENT_BITS, exponent_of(a) - exponent_of(b))
    special = torch.where(_is_ordinary(a), a.sign(), a) / torch.where(_is_ordinary(b), b.sign(), b)
    return flush(torch.where(_is_ordinary(a) & _is_ordinary(b), size * a.sign() * b.sign(), special))


def sqrt(x: Tensor) -> Tensor:
    """No library's root is trusted to the last bit: MKL's is wrong there on a sixth of all inputs."""
    if x.dtype == torch.float32 and way_of(x.device).float64:
        # The root of a float32 is never within 2^-51 of a tie, and these two steps err by less.
        return x.double().rsqrt().reciprocal().float()
    bits = FIELDS[x.dtype].fraction_bits
    exponent = exponent_of(x)
    significand = significand_of(x) << (exponent & 1)
    root = (significand.to(x.dtype) * 2.0**bits).sqrt().long()
    # In float64 the squares wrap around, but their difference is small and so comes out right.
    square = significand << bits
    root += (square - root * root + root) // (2 * root)
    rest = square - root * root
    root += (rest > root).long() - (rest <= -root).long()
    special = torch.where(x < 0, math.nan, x)
    return torch.where(_is_ordinary(special), scaled(root.to(x.dtype), (exponent >> 1) - bits), special)


def fmod(a: Tensor, b: Tensor) -> Tensor:
    """The remainder with the sign of a, by long division of the significands."""
    bits = FIELDS[a.dtype].fraction_bits
    divides = _is_ordinary(a) & _is_ordinary(b) & (a.abs() >= b.abs())
    places = (exponent_of(a) - exponent_of(b)).long() * divides
    divisor = significand_of(b)
    rest = significand_of(a) % divisor
    while places.any():
        step = places.clamp(max=61 - bits)
        rest = (rest << step) % divisor
        places = places - step
    size = scaled(rest.to(a.dtype), exponent_of(b) - bits)
    return flush(torch.where(divides, size * a.sign(), torch.where(a.abs() < b.abs(), a, math.nan)))
