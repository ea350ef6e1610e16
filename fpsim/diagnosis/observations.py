"""A result that a user wants judged, and the interval that it stands for."""

from __future__ import annotations

from contextlib import suppress
from dataclasses import dataclass, replace
from decimal import MAX_PREC, Context, Decimal, InvalidOperation
from typing import Any

import numpy as np

from fpsim.array.containers import Array, same_bits, spacing
from fpsim.array.intake.foreign_arrays import as_source
from fpsim.array.intake.sources import Source
from fpsim.array.rounding.operations import operate
from fpsim.errors import InputError
from fpsim.ieee.arithmetic import Arithmetic
from fpsim.ieee.formats import BINARY16, BINARY32, BINARY64, Format

# Numbers look printed if they stop at this many decimals, or significant digits. With fewer they are more likely
# exact, as prices are, and with more they have lost nothing that binary32 held.
PRINTED_DIGITS = range(3, 8)
# The numbers that are enough to tell.
PRINTED_SAMPLE = 1000
# The significant digits that tell any two binary32 values apart, and the most that spreadsheets keep of binary64.
BINARY32_DIGITS = 9
BINARY64_PRINTED_DIGITS = 15
_EVERY_DIGIT = Context(prec=MAX_PREC)


@dataclass(frozen=True)
class Observation:
    """`values` as float64, each known to within `width` either way: zero, unless it was typed in decimal.

    If they are only some of a result's outputs and are to have its limits, `among` is how many it has.
    """

    values: Array
    width: Array
    format: Format
    among: int = 0

    def agrees(self, other: Array) -> Array:
        """Where `other` is a value that this observation could stand for."""
        with np.errstate(invalid="ignore"):
            return np.asarray(same_bits(self.values, other) | (np.abs(self.values - other) <= self.width))

    def at(self, indices: Array) -> Observation:
        """The outputs with these flat indices."""
        return Observation(self.values.flat[indices], self.width.flat[indices], self.format)

    def fits(self, fmt: Format) -> bool:
        """Whether every value could be one of `fmt`."""
        return bool(self.agrees(operate("convert", (self.values,), Arithmetic(fmt))).all())


def split_results(got: Any, shape: tuple[int, ...], input_shape: tuple[int, ...]) -> list[Source]:
    """One result or a list of them, each as a source of the computation's shape."""
    several = isinstance(got, list | tuple) and (
        not shape or all(isinstance(item, Source) or as_source(item).values.shape == shape for item in got)
    )
    sources = [as_source(item) for item in (got if several else [got])]
    if not shape and len(sources) == 1 and sources[0].values.ndim == 1 and sources[0].values.size > 1:
        if len(input_shape) == 2 and sources[0].values.size in input_shape:
            axis = int(sources[0].values.size == input_shape[0])
            raise InputError(
                f"the result has {sources[0].values.size} values, like sums along an axis: give --axis {axis}"
            )
        sources = [sources[0].part(slice(i, i + 1)) for i in range(sources[0].values.size)]
    if not sources:
        raise InputError("there is no result to judge")
    for source in sources:
        if [n for n in source.values.shape if n != 1] != [n for n in shape if n != 1]:
            raise InputError(f"the result has shape {source.values.shape}, and the inputs give {shape or 'one number'}")
    return sources


def half_last_digit(text: object) -> float:
    """How far a decimal number may be from the value that it was rounded from."""
    try:
        exponent = Decimal(text).as_tuple().exponent if isinstance(text, str) else None
    except InvalidOperation:
        return 0.0  # A hex float or a fraction is exact.
    return 0.5 * 10.0 ** max(min(exponent, 308), -330) if isinstance(exponent, int) else 0.0


def _fewest_digits(values: Array, leading: Array | float) -> int | None:
    """The fewest digits after the decimal place `leading` that spell all of `values`, as binary32 tells them."""
    for digits in range(PRINTED_DIGITS.stop):
        scale = 10.0 ** (digits - leading)
        if np.array_equal(np.float32(np.round(values * scale) / scale), np.float32(values)):
            return digits
    return None


def _leading_place(values: Array) -> Array:
    """The power of ten just above each value."""
    return np.asarray(np.floor(np.log10(np.abs(values, dtype=np.float64))) + 1)


def _sample(values: Array) -> Array:
    sample = values.flat[:PRINTED_SAMPLE].astype(np.float64)
    return np.asarray(sample[np.isfinite(sample) & (sample != 0)])


def printed_width(values: Array) -> Array | float:
    """How far each number may be from the one that was printed as it, or zero if they do not look printed.

    Binary64 values also lose digits to R, to a spreadsheet and to a format such as "%.12f".
    """
    width = short_printed_width(values)
    if np.any(width) or values.dtype != np.float64:
        return width
    numbers = [Decimal(repr(value)).normalize(_EVERY_DIGIT).as_tuple() for value in _sample(values).tolist()]
    digits = max((len(number.digits) for number in numbers), default=0)
    if not BINARY32_DIGITS < digits <= BINARY64_PRINTED_DIGITS:
        return 0.0
    usable = np.isfinite(values) & (values != 0)
    last_place = np.fmax(_leading_place(np.where(usable, values, 1)) - digits, min(int(n.exponent) for n in numbers))
    return np.where(usable, 0.5 * 10.0**last_place, 0.0)


def short_printed_width(values: Array) -> Array | float:
    """The same, for numbers that were printed with fewer digits than binary32 has."""
    sample = _sample(values)
    if Observation(sample, np.zeros(()), BINARY16).fits(BINARY16):
        return 0.0  # Short binary fractions, such as 0.125, are short in decimal too.
    decimals = _fewest_digits(sample, 0.0)
    if decimals is not None and decimals < PRINTED_DIGITS.start:
        return 0.0
    width: Array | float = 0.0 if decimals is None else 0.5 * 10.0**-decimals
    significant = _fewest_digits(sample, _leading_place(sample))
    if significant is not None and significant in PRINTED_DIGITS:
        width = np.fmax(width, 0.5 * 10.0 ** (_leading_place(np.where(np.isfinite(values), values, 0)) - significant))
    # Far from zero, so few decimals are all that binary32 has.
    return 0.0 if values.dtype == np.float32 and np.all(2 * np.max(width) <= spacing(sample, BINARY32)) else width


def observe(source: Source, formats: list[Format], shape: tuple[int, ...]) -> Observation:
    """What a result says. With no dtype of its own, it is taken to be of the first of `formats` that it fits."""
    values = source.values.astype(np.float64).reshape(shape)
    if source.format is not None and source.literals is None:
        return Observation(values, np.broadcast_to(0.0, shape), formats[0])
    exact = Observation(values, np.zeros(shape), formats[-1])
    if source.literals is None and exact.fits(formats[-1]):
        width = exact.width
    else:
        # Text, or a Python float that no such computation could return, was typed.
        texts = map(repr, values.ravel().tolist()) if source.literals is None else source.literals.ravel().tolist()
        width = np.array([half_last_digit(text) for text in texts]).reshape(shape)
    fmt = next((fmt for fmt in formats if Observation(values, width, fmt).fits(fmt)), formats[-1])
    nearest = operate("convert", (values,), Arithmetic(fmt)).astype(np.float64)
    # Digits enough to single out one value of the format stand for that value.
    with np.errstate(invalid="ignore"):
        single = (width > 0) & (4 * width <= spacing(nearest, fmt)) & (np.abs(nearest - values) <= width)
    return Observation(np.where(single, nearest, values), np.where(single, 0.0, width), fmt)


def _decimals(source: Source, places: Array) -> list[Decimal]:
    """Some of the finite numbers at these flat places, evenly spread, with the digits that they were given in."""
    places = places[:: len(places) // PRINTED_SAMPLE + 1]
    given = (source.values if source.literals is None else source.literals).flat[places].tolist()
    decimals = []
    for item, value in zip(given, source.values.flat[places].tolist(), strict=True):
        if isinstance(item, str) and "x" in item.lower():
            item = value  # A hex float has every digit.
        with suppress(InvalidOperation):  # A fraction has no digits to count.
            decimals.append(Decimal(str(item)).normalize(_EVERY_DIGIT))
    return decimals


def _shows_binary64(source: Source) -> bool:
    """Whether some number is out of binary32's range, or is too long for it and is not one of its values in full."""
    values = source.values.ravel()
    with np.errstate(all="ignore"):
        narrow = values.astype(np.float32)
        places = np.flatnonzero(np.isfinite(values) & (narrow != values))
        values, narrow = values[places], narrow[places]
        if np.any(np.isinf(narrow) | (narrow == 0)):
            return True
        digits = values * 10.0 ** (BINARY32_DIGITS - _leading_place(values))
        long = np.abs(digits - np.round(digits)) > 1e-5
    # A few long numbers may hide among short ones, and numpy.savetxt writes even 0.1 with 19 digits.
    for number in _decimals(source, places[long]) + _decimals(source, places):
        value = float(number)
        if len(number.as_tuple().digits) > BINARY32_DIGITS and (
            abs(float(np.float32(value)) - value) > 2 * half_last_digit(str(number))
        ):
            return True
    return False


def with_shown_format(source: Source) -> Source:
    """Text or a list as binary64, if its digits show that it was. It is then judged as that array would be."""
    return replace(source, format=BINARY64) if source.format is None and _shows_binary64(source) else source


def needs_binary64(got: Any) -> bool:
    """Whether some result has more digits than any binary32 value would print with."""
    for item in got if isinstance(got, list | tuple) else [got]:
        source = as_source(item)
        if not observe(source, [source.format or BINARY32], source.values.shape).fits(BINARY32):
            return True
    return False
