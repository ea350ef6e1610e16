"""A result that a user wants judged, and the interval that it stands for."""

from __future__ import annotations

from dataclasses import dataclass
from decimal import Decimal, InvalidOperation
from typing import Any

import numpy as np

from fpsim.array.adapters import as_source
from fpsim.array.containers import Array, same_bits, spacing
from fpsim.array.dispatch import operate
from fpsim.array.sources import Source
from fpsim.errors import InputError
from fpsim.ieee.arithmetic import Arithmetic
from fpsim.ieee.formats import BINARY16, BINARY32, Format

# Numbers look printed if they stop at this many decimals, or significant digits. With fewer they are more likely
# exact, as prices are, and with more they have lost nothing that binary32 held.
PRINTED_DIGITS = range(3, 8)
# The numbers that are enough to tell.
PRINTED_SAMPLE = 1000


@dataclass(frozen=True)
class Observation:
    """`values` as float64, each known to within `width` either way: zero, unless it was typed in decimal."""

    values: Array
    width: Array
    format: Format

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
        not shape or all(as_source(item).values.shape == shape for item in got)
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


def printed_width(values: Array) -> Array | float:
    """How far each number may be from the one that was printed as it, or zero if they do not look printed."""
    sample = values.flat[:PRINTED_SAMPLE].astype(np.float64)
    sample = sample[np.isfinite(sample) & (sample != 0)]
    if Observation(sample, np.zeros(()), BINARY16).fits(BINARY16):
        return 0.0  # Short binary fractions, such as 0.125, are short in decimal too.
    decimals = _fewest_digits(sample, 0.0)
    if decimals is not None and decimals < PRINTED_DIGITS.start:
        return 0.0
    width: Array | float = 0.0 if decimals is None else 0.5 * 10.0**-decimals
    significant = _fewest_digits(sample, _leading_place(sample))
    if significant is not None and significant in PRINTED_DIGITS:
        width = np.fmax(width, 0.5 * 10.0 ** (_leading_place(np.where(np.isfinite(values), values, 0)) - significant))
    return width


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


def needs_binary64(got: Any) -> bool:
    """Whether some result has more digits than any binary32 value would print with."""
    for item in got if isinstance(got, list | tuple) else [got]:
        source = as_source(item)
        if not observe(source, [source.format or BINARY32], source.values.shape).fits(BINARY32):
            return True
    return False
