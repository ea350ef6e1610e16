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
from fpsim.ieee.formats import BINARY32, Format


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


def observe(source: Source, formats: list[Format], shape: tuple[int, ...]) -> Observation:
    """What a result says. With no dtype of its own, it is taken to be of the first of `formats` that it fits."""
    values = source.values.astype(np.float64).reshape(shape)
    if source.format is not None and source.literals is None:
        return Observation(values, np.zeros(shape), formats[0])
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
