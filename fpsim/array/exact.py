"""Exact sums and matrix products of floats.

Values are cut into digits narrow enough that float64 adds, and multiplies, them with no rounding. The few
resulting totals are then combined as Python integers.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from fractions import Fraction
from functools import cached_property, partial
from typing import Any

import numpy as np

from fpsim import limits
from fpsim.array.compiled.exact_sums import scaled_sum
from fpsim.array.containers import CHUNK, Array, container, is_plain, pieces
from fpsim.array.rounding.operations import operate
from fpsim.ieee.arithmetic import Arithmetic
from fpsim.ieee.formats import BINARY32, BINARY64, Format
from fpsim.ieee.numbers import to_float
from fpsim.ieee.rounding import round_ratio

# float64's least normal exponent. Scaling by a power of two is exact down to there.
_LOWEST_NORMAL = -1022
# A sum takes a few hundred bytes while its digits are combined, so at most this many are worked on at once.
_SLAB_OUTPUTS = 2**19


def _ratio(numerator: int, denominator: int, exponent: int) -> float:
    """numerator / denominator x 2**exponent, as the nearest float."""
    try:
        return (numerator << max(exponent, 0)) / (denominator << max(-exponent, 0))
    except OverflowError:
        return math.inf if numerator > 0 else -math.inf


def _shifted(integers: Array, places: int) -> Array:
    """Python integers x 2**places. Each operation on them makes new objects, so none is done for nothing."""
    return integers << places if places else integers


def _ratios(numerators: Array, denominator: int, exponent: int) -> Array:
    """`_ratio` of each of a row of Python integers."""
    try:
        if denominator == 1 and _LOWEST_NORMAL <= exponent <= 0:
            return numerators.astype(np.float64) * 2.0**exponent
        return (_shifted(numerators, max(exponent, 0)) / (denominator << max(-exponent, 0))).astype(np.float64)
    except OverflowError:
        return np.array([_ratio(numerator, denominator, exponent) for numerator in numerators.tolist()])


@dataclass(frozen=True)
class Exact:
    """An array of numbers numerators / denominator x 2**exponent, with Python ints for numerators.

    `special` is 0 where the number is finite, and otherwise the infinity or NaN that IEEE 754 gives.
    """

    numerators: Array
    exponent: int
    special: Array
    denominator: int = 1

    @classmethod
    def zeros(cls, shape: tuple[int, ...]) -> Exact:
        return cls(np.zeros(shape, dtype=object), 0, np.zeros(shape))

    @classmethod
    def single(cls, numerator: int, exponent: int) -> Exact:
        """The one number numerator x 2**exponent."""
        return cls.zeros(()).plus(np.asarray(numerator, dtype=object), exponent)

    @classmethod
    def of(cls, values: Array) -> Exact:
        """Floats, as they are."""
        values = np.asarray(values)
        if values.size > _SLAB_OUTPUTS:
            return _in_slabs(lambda slab: cls.of(slab[0]), values[None])
        finite = np.isfinite(values)
        fractions, exponents = np.frexp(np.where(finite, values, 0).astype(np.float64).ravel())
        bits = (BINARY32 if values.dtype == np.float32 else BINARY64).precision
        significands = (fractions * 2.0**bits).astype(np.int64)
        low = int(exponents.min(where=significands != 0, initial=bits))
        numerators = significands.astype(object) << np.maximum(exponents - low, 0)
        return cls(numerators.reshape(values.shape), low - bits, np.where(finite, 0.0, values).astype(np.float64))

    @classmethod
    def joined(cls, shape: tuple[int, ...], parts: list[tuple[Any, Exact]]) -> Exact:
        """Zeros, with each part at its index. The list is emptied on the way, to free its memory."""
        exponent = min((part.exponent for _, part in parts), default=0)
        whole = cls(np.zeros(shape, dtype=object), exponent, np.zeros(shape))
        while parts:
            index, part = parts.pop()
            whole.numerators[index] = _shifted(part.numerators, part.exponent - exponent)
            whole.special[index] = part.special
        return whole

    def _part(self, piece: slice) -> Exact:
        """Some of the numbers, as a row. A Python integer takes 40 bytes or more, so long work goes in pieces."""
        return Exact(self.numerators.flat[piece], self.exponent, self.special.flat[piece], self.denominator)

    def plus(self, integers: Array, exponent: int, special: Array | float = 0.0) -> Exact:
        """These numbers plus integers x 2**exponent."""
        low = min(self.exponent, exponent)
        scale = self.denominator << (exponent - low)
        ours, theirs = np.broadcast_arrays(self.numerators, integers)
        total = np.empty(ours.shape, dtype=object)
        for piece in pieces(total.size, CHUNK):
            part = _shifted(ours.flat[piece], self.exponent - low)
            added = theirs.flat[piece]
            if added.any():
                part = part + (added.astype(object) * scale if scale > 1 else added)
            total.reshape(-1)[piece] = part
        with np.errstate(invalid="ignore"):
            return Exact(total, low, np.asarray(self.special + special), self.denominator)

    def plus_floats(self, values: Array) -> Exact:
        other = Exact.of(values)
        return self.plus(other.numerators, other.exponent, other.special)

    def gaps(self, other: Exact) -> Array:
        """These numbers minus others of the same shape, which have no denominator, as the nearest floats."""
        gaps = np.empty(self.special.shape)
        for piece in pieces(gaps.size, CHUNK):
            theirs = other._part(piece)
            gap = self._part(piece).plus(-theirs.numerators, theirs.exponent, -theirs.special)
            gaps.reshape(-1)[piece] = gap.floats()
        return gaps

    def over(self, count: int) -> Exact:
        """These numbers divided by a count. The mean of nothing is NaN."""
        special = self.special if count else np.full(self.special.shape, np.nan)
        return Exact(self.numerators, self.exponent, special, self.denominator * max(count, 1))

    def fractions(self) -> Array:
        """An object array of Fractions, with floats for infinities and NaN."""
        unit = Fraction(2) ** self.exponent / self.denominator
        pairs = zip(self.numerators.ravel().tolist(), self.special.ravel().tolist(), strict=True)
        items = [special or numerator * unit for numerator, special in pairs]
        return np.array(items, dtype=object).reshape(self.special.shape)

    @cached_property
    def _floats(self) -> Array:
        values = np.empty(self.special.shape)
        for piece in pieces(values.size, CHUNK):
            part = self._part(piece)
            finite = _ratios(part.numerators, self.denominator, self.exponent)
            values.reshape(-1)[piece] = np.where(part.special == 0, finite, part.special)
        values.flags.writeable = False
        return values

    def floats(self) -> Array:
        """The nearest float64 to each number, read-only. It is worked out once."""
        return self._floats

    def rounded(self, arithmetic: Arithmetic, random_bits: Array | None = None) -> Array:
        """Each number rounded once."""
        fmt = arithmetic.format
        special = self.special.ravel()
        randoms = [0] * special.size if random_bits is None else random_bits.ravel().tolist()
        finite = [
            to_float(round_ratio(int(n < 0), abs(n), self.denominator, self.exponent, arithmetic, bits).bits, fmt)
            for n, bits in zip(self.numerators.ravel().tolist(), randoms, strict=True)
        ]
        values = np.array(finite, dtype=container(fmt))
        if special.any():
            values = np.where(special == 0, values, operate("convert", (special,), arithmetic, 0))
        return values.reshape(self.special.shape)

    def errors(self, values: Array, fmt: Format) -> tuple[Array, Array]:
        """values minus these numbers: absolutely, and in units of `fmt`'s spacing at the exact number."""
        given = np.asarray(values)
        errors = np.empty((2, given.size))
        for piece in pieces(given.size, CHUNK):
            errors[:, piece] = self._part(piece)._row_errors(given.flat[piece], fmt)
        return errors[0].reshape(given.shape), errors[1].reshape(given.shape)

    def _ulp_exponents(self, fmt: Format) -> Array:
        """For a row of numbers, the exponent of `fmt`'s spacing at each."""
        sizes = self.numerators
        extra_bits = 0
        if self.denominator > 1:
            extra_bits = self.denominator.bit_length()
            sizes = (np.abs(sizes) << extra_bits) // self.denominator
        lengths = np.fromiter(map(int.bit_length, sizes.tolist()), np.int64, len(sizes))
        binades = np.where(lengths > 0, lengths - 1 - extra_bits + self.exponent, fmt.min_exponent)
        return np.asarray(np.maximum(binades, fmt.min_exponent) - fmt.fraction_bits)

    def _row_errors(self, values: Array, fmt: Format) -> tuple[Array, Array]:
        gap = self.plus_floats(-values)
        absolute = 0.0 - gap.floats()
        spacings = self._ulp_exponents(fmt)
        with np.errstate(all="ignore"):
            ulps = np.ldexp(absolute, -spacings)
        # Scaling the rounded error is as good as rounding the scaled one, unless either left the normal range.
        normal = np.isfinite(absolute) & (np.minimum(np.abs(absolute), np.abs(ulps)) > 2.0**_LOWEST_NORMAL)
        doubtful = np.flatnonzero(~normal & (gap.special == 0))
        for i in doubtful[gap.numerators[doubtful] != 0].tolist():
            ulps[i] = _ratio(-gap.numerators[i], gap.denominator, gap.exponent - int(spacings[i]))
        # An infinity or NaN that IEEE 754 calls for is no error.
        agreed = (self.special != 0) & ((values == self.special) | (np.isnan(values) & np.isnan(self.special)))
        return np.where(agreed, 0.0, absolute), np.where(agreed, 0.0, ulps)


def scaled(values: Array, exponent: int) -> Array:
    """values x 2**exponent, for any exponent that two floats can carry between them."""
    if abs(exponent) < 1000:
        return np.asarray(np.multiply(values, 2.0**exponent, dtype=np.float64))
    return scaled(scaled(values, exponent // 2), exponent - exponent // 2)


def digits(values: Array, width: int) -> Iterator[tuple[Array, int]]:
    """Pairs (whole numbers below 2**width, exponent) that add up to the finite `values`."""
    if not values.size:
        return
    sizes = np.abs(values)
    top = float(sizes.max())
    least = float(sizes.min())
    # Every value is a multiple of 2**grain, which usually shows that the second digit is the last.
    grain = math.frexp(least)[1] - np.finfo(values.dtype).nmant - 1 if least else -2200
    rest = values
    unit = 0  # What is still to be cut into digits is rest x 2**unit.
    while top:
        shift = width - math.frexp(top)[1]
        moved = scaled(rest, shift)
        digit = np.trunc(moved)
        yield digit, unit - shift
        if shift < 0:
            # Scaling down may have lost small values, so what is left comes from the unscaled ones.
            rest = rest - scaled(digit, -shift)
        else:
            rest = np.subtract(moved, digit, out=moved)
            unit -= shift
            if 0 < unit - grain <= width:
                yield np.multiply(rest, 2.0 ** (unit - grain), out=rest), grain
                return
        top = max(float(rest.max()), -float(rest.min()))


def _finite_part(values: Array) -> tuple[Array, bool]:
    """`values` with zero for each infinity and NaN, and whether there were any."""
    finite = np.isfinite(values)
    return (values, False) if finite.all() else (np.where(finite, values, 0), True)


def _condensed(parts: Iterable[Array]) -> Iterator[Array]:
    """Arrays with the same total as the 1-D float32 `parts`, and usually far fewer values.

    A float64 has 29 spare bits, so it adds the values that are near enough to the largest with no rounding.
    Only their sum and the small ones are left.
    """
    left: list[Array] = [np.zeros(0)]
    for part in parts:
        sizes = np.abs(part)
        top = float(sizes.max())
        # Values from `near` up are multiples of near / 2**23, and no sum of them passes 2**53 of those.
        near = 2.0 ** (math.frexp(top)[1] + (len(part) - 1).bit_length() + 23 - 53)
        is_small = sizes < near
        if not math.isfinite(top) or np.count_nonzero(is_small) > len(part) // 64:
            yield part
            continue
        small = np.flatnonzero(is_small)
        large = part.astype(np.float64)
        large[small] = 0
        left += [part[small], np.einsum("k->", large)[None]]
    yield np.concatenate(left)


def _in_slabs(sums: Callable[..., Exact], *arrays: Array) -> Exact:
    """`sums` along the first axis of arrays that broadcast, for a part of their longest other axis at a time."""
    shape = np.broadcast_shapes(*(x.shape for x in arrays))[1:]
    limits.check("outputs to compare with exact results", math.prod(shape), limits.EXACT_RESULTS)
    arrays = tuple(x.reshape((1,) * (len(shape) + 1 - x.ndim) + x.shape) for x in arrays)
    axis = shape.index(max(shape))
    parts = []
    for piece in pieces(shape[axis], max(shape[axis] * _SLAB_OUTPUTS // math.prod(shape), 1)):
        index = (slice(None),) * axis + (piece,)
        slabs = (x[:, *index] if x.shape[axis + 1] > 1 else x for x in arrays)
        parts.append((index, sums(*slabs)))
    return Exact.joined(shape, parts)


def exact_sums(values: Array, *, absolute: bool = False) -> Exact:
    """The sums along the first axis, of the values or of their magnitudes."""
    batch = values.shape[1:]
    if math.prod(batch) > _SLAB_OUTPUTS:
        return _in_slabs(partial(exact_sums, absolute=absolute), values)
    if not batch and (found := scaled_sum(values, absolute)) is not None:
        return Exact.single(*found)
    special = np.zeros(batch)
    totals: dict[int, Any] = {}
    rows = max(2 * CHUNK // max(math.prod(batch), 1), 256)
    parts: Iterable[Array] = (
        np.abs(values[piece]) if absolute else values[piece] for piece in pieces(len(values), rows)
    )
    if values.dtype == np.float32 and not batch and len(values) > rows:
        parts = _condensed(parts)
    with np.errstate(invalid="ignore", under="ignore"):
        for given in parts:
            part, has_special = _finite_part(given)
            if has_special:
                special = special + np.where(np.isfinite(given), 0, given).sum(axis=0)
            for digit, exponent in digits(part, 53 - (len(part) - 1).bit_length()):
                # These sums are exact in any order, and einsum's is the fastest.
                whole = np.einsum("k...->...", digit).astype(np.int64)
                totals[exponent] = totals.get(exponent, 0) + (whole.astype(object) if batch else int(whole))
    result = Exact.zeros(batch).plus(np.zeros((), dtype=object), 0, special)
    for exponent, total in totals.items():
        result = result.plus(np.asarray(total, dtype=object), exponent)
    return result


def copy_with_sum(values: Array) -> tuple[Array, Exact] | None:
    """A copy of finite values and the sum of them all, if one pass over memory can give both."""
    if not is_plain(values):
        return None
    copy = np.empty_like(values)
    found = scaled_sum(values.reshape(-1), False, copy.reshape(-1))
    return None if found is None else (copy, Exact.single(*found))


def _contract(a: Array, b: Array) -> Array:
    """The sum over the first axis of a x b, by BLAS when the factors are a matrix product's."""
    if a.ndim == 3 and a.shape[2] == 1 and b.shape[1] == 1:
        return np.asarray(a[:, :, 0].T @ b[:, 0, :])
    return np.asarray(np.einsum("k...,k...->...", a, b))


def exact_dots(a: Array, b: Array) -> Exact:
    """The sums along the first axis of a x b. The other axes broadcast."""
    batch = np.broadcast_shapes(a.shape, b.shape)[1:]
    if math.prod(batch) > _SLAB_OUTPUTS:
        return _in_slabs(exact_dots, a, b)
    result = Exact.zeros(batch)
    with np.errstate(invalid="ignore", under="ignore"):
        for piece in pieces(len(a), 4 * CHUNK):
            left, left_special = _finite_part(a[piece])
            right, right_special = _finite_part(b[piece])
            if left_special or right_special:
                # BLAS may skip zeros, which would hide zero times infinity.
                signs = [np.where(np.isfinite(x), np.sign(x), x).astype(np.float64) for x in (a[piece], b[piece])]
                totals = np.einsum("k...,k...->...", *signs)
                result = result.plus(np.zeros((), dtype=object), 0, np.where(np.isfinite(totals), 0, totals))
            width = (53 - (len(left) - 1).bit_length()) // 2
            right_digits = list(digits(right, width))
            for left_digit, left_exponent in digits(left, width):
                for right_digit, right_exponent in right_digits:
                    whole = _contract(left_digit, right_digit).astype(np.int64)
                    result = result.plus(whole, left_exponent + right_exponent)
    return result
