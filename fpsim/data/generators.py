"""Seeded test data, for `--data` and `fpsim.generate`. A seed gives the same bits on every machine and NumPy."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from fractions import Fraction
from typing import Any, NamedTuple

import numpy as np

from fpsim import limits, rng
from fpsim.array.containers import CHUNK, Array, container, pieces
from fpsim.array.exact import exact_sums
from fpsim.array.intake.foreign_arrays import as_source
from fpsim.array.intake.sources import Layout, Source, nearest_double
from fpsim.array.rounding.random_bits import as_uniform, bits_at, permutation
from fpsim.data.portable_math import LN2, LOG2_10, cos_turns, exp2, log
from fpsim.errors import InputError, quoted, unknown
from fpsim.ieee.arithmetic import Arithmetic
from fpsim.ieee.formats import Format, as_format
from fpsim.ieee.literals import as_literal
from fpsim.ieee.rounding import round_fraction
from fpsim.options import parse_options


class _Draws(NamedTuple):
    """The random numbers of one data set, as functions of an element's index."""

    seed: int
    n: int

    def uniform(self, index: Array, part: int = 0) -> Array:
        return as_uniform(bits_at(rng.stream(self.seed, rng.Purpose.DATA, part), index))

    def normal(self, index: Array, part: int = 0) -> Array:
        radius = np.sqrt(-2 * log(1 - self.uniform(index, part)))
        return np.asarray(radius * cos_turns(self.uniform(index, part + 1)))


def _cancelling(draws: _Draws, index: Array, scale: float) -> Array:
    side = np.sign(draws.n - 1 - 2 * index)
    return np.asarray(side * scale * draws.normal(np.minimum(index, draws.n - 1 - index)) + draws.normal(index, 2))


def _conditioned(draws: _Draws, condition: float, fmt: Format) -> Array:
    """Ogita, Rump and Oishi's construction, for sums.

    Half the terms have random exponents. Each later term cancels the exact sum so far down to a random number
    whose exponent falls steadily, and the last aims the sum at the wanted condition. Then all are shuffled.
    """
    n = draws.n
    half = (draws.n + 1) // 2
    index = np.arange(draws.n)
    span = float(log(np.array([condition]))[0]) / LN2
    top = min(span / 2, fmt.max_exponent - n.bit_length() / 2 - 2)
    drop = np.where(index < half, draws.uniform(index, 1) * (index > 0), (index - half + 1) / max(n - half, 1))
    targets = (2 * draws.uniform(index) - 1) * exp2(top - span * drop)
    values = as_source(targets).store(fmt, saturate=True).astype(np.float64)
    total = exact_sums(values[:half]).fractions().item()
    nearest = Arithmetic(fmt, saturate=True)
    for i in range(half, n):
        target = Fraction(targets[i])
        if i == n - 1:
            target = (exact_sums(values[:i], absolute=True).fractions().item() + abs(total)) / Fraction(condition)
        term = fmt.decode(round_fraction(target - total, nearest).bits)
        values[i] = float(term)
        total = total + term
    return values[permutation(rng.stream(draws.seed, rng.Purpose.DATA, 2), n)].astype(container(fmt))


def _between(low: float, high: float) -> tuple[float, float]:
    if not low < high:
        raise InputError(f"the generator uniform needs low below high, not low={low:g} and high={high:g}")
    return low, high - low


def _around(mean: float, std: float) -> tuple[float, float]:
    if std < 0:
        raise InputError(f"the generator normal needs a std of 0 or more, not {std:g}")
    return mean, std


class Generator(NamedTuple):
    """A kind of data. `parameter` is the default of the number after its colon, if it takes one.

    One that takes `key=value` there instead has the defaults in `options`, and `placement` turns their values into
    the offset and the scale of its elements.
    """

    summary: str
    parameter: str | None = None
    limits: tuple[float, float] = (0, 0)
    element: Callable[[_Draws, Array, float], Array] | None = None
    options: Mapping[str, float] = {}
    placement: Callable[..., tuple[float, float]] | None = None


GENERATORS = {
    "normal": Generator(
        "mean 0 and deviation 1",
        element=lambda draws, i, _: draws.normal(i),
        options={"mean": 0, "std": 1},
        placement=_around,
    ),
    "uniform": Generator(
        "uniform on [0, 1)",
        element=lambda draws, i, _: draws.uniform(i),
        options={"low": 0, "high": 1},
        placement=_between,
    ),
    "log-uniform": Generator(
        "positive, spread evenly over this many decades around 1",
        "6",
        (0, 600),
        lambda draws, i, decades: exp2((draws.uniform(i) - 0.5) * (decades * LOG2_10)),
    ),
    "const": Generator("copies of one number", "0.1"),
    "harmonic": Generator("1, 1/2, 1/3, ...", element=lambda draws, i, _: 1 / (i + 1.0)),
    "cancelling": Generator("normal values under opposite pairs this much larger", "1000", (0, 1e300), _cancelling),
    "conditioned": Generator("a sum with about this condition number (Ogita, Rump and Oishi)", "1e10", (1, 1e300)),
}
CONDITIONED_TERMS = 10_000_000
# Keeps offset + scale x element finite in float64.
LARGEST_OPTION = 1e300


def as_count(name: str, value: Any, limit: int) -> int:
    """A count that may be written like 1e6 or 10_000."""
    try:
        number = as_literal(value.replace("_", "") if isinstance(value, str) else value).value
    except InputError:
        number = math.nan
    if not (isinstance(number, Fraction) and number.denominator == 1 and 0 <= number <= limit):
        raise InputError(f"{name} must be a whole number from 0 to {limit:,}, not {quoted(value)}")
    return int(number)


def _options(name: str, spec: str) -> dict[str, float]:
    options = dict(GENERATORS[name].options)
    for key, text in parse_options(spec, f"the generator {name}", options).items():
        value = as_literal(text).value
        if not -LARGEST_OPTION <= value <= LARGEST_OPTION:
            raise InputError(f"the generator {name}: {key} must be within {LARGEST_OPTION:g} of 0, not {quoted(text)}")
        options[key] = float(value)
    return options


def parse_generator(data: Any) -> tuple[str, str, tuple[float, float] | None]:
    """`name`, `name:number` or `name:key=value,...`, checked: the name, the number, and any offset and scale."""
    name, colon, parameter = (part.strip() for part in str(data).partition(":"))
    name = name.lower().replace("_", "-")
    if name not in GENERATORS:
        raise unknown("data generator", name, GENERATORS)
    generator = GENERATORS[name]
    if colon and generator.placement is not None:
        return name, "0", generator.placement(**_options(name, str(data)))
    if colon and generator.parameter is None:
        raise InputError(f"the generator {name} takes no parameter")
    parameter = parameter if colon else generator.parameter or "0"
    value = as_literal(parameter).value
    low, high = generator.limits
    if name != "const" and not low <= value <= high:
        raise InputError(f"the parameter of {name} must be from {low:g} to {high:g}, not {quoted(parameter)}")
    return name, parameter, None


@dataclass(frozen=True)
class Generated:
    """A recipe for generated data, accepted wherever an array is. A sweep's workers get this, and not the values."""

    data: str
    shape: tuple[int, ...]
    format: Format
    seed: int
    saturate: bool = False

    def _as_source(self) -> Source:
        name, parameter, placement = parse_generator(self.data)
        fmt = self.format
        draws = _Draws(rng.check_seed(self.seed, "the data's seed"), math.prod(self.shape))
        limits.check("elements", draws.n, limits.ELEMENTS)
        values = np.empty(self.shape, dtype=container(fmt))
        element = GENERATORS[name].element
        if name == "const":
            # It stays a literal, so that the loss from storing it can be reported.
            copies = (np.broadcast_to(x, self.shape) for x in (nearest_double(parameter), np.array(parameter, object)))
            return Source(next(copies), None, Layout.of(values), next(copies), private=True)
        number = float(as_literal(parameter).value)
        flat = values.reshape(-1)
        if element is None:
            limits.check("terms of conditioned data", draws.n, CONDITIONED_TERMS)
            flat[:] = _conditioned(draws, number, fmt)
        else:
            for piece in pieces(draws.n, CHUNK):
                drawn = element(draws, np.arange(piece.start, piece.stop), number)
                if placement is not None:
                    offset, scale = placement
                    drawn = offset + scale * drawn
                flat[piece] = as_source(drawn).store(fmt, saturate=self.saturate)
        return Source(values, fmt, Layout.of(values), private=True)

    def values(self) -> Array:
        """The data, rounded into its format."""
        return self._as_source().store(self.format, saturate=self.saturate)


def generate(data: str = "normal", n: Any = 10_000, *, format: Any = "binary32", seed: int = 0) -> Array:
    """`n` values, or an array of shape `n`, rounded to nearest-even into `format`.

    These are the values behind `--data`, `-n` and `--data-seed`. `fpsim list` shows the generators.

    `data` is a generator such as "uniform:low=-1", and one `seed` gives the same bits on every machine. Returns a
    float32 array if that holds the format, else a float64 one. Raises InputError for an unknown generator or a bad
    size.
    """
    shape = tuple(as_count("n", size, limits.ELEMENTS) for size in (n if isinstance(n, tuple | list) else (n,)))
    return Generated(data, shape, as_format(format), seed).values()


def synthetic_temperatures(days: int) -> Array:
    """Made-up daily highs in degrees Celsius, to a tenth: a yearly cycle, and weather that lasts a few days."""
    index = np.arange(days)
    weather = 3.6 * _Draws(0, days).normal(index, 8)
    for day in range(1, days):
        weather[day] += 0.6 * weather[day - 1]
    return np.asarray(np.rint(10 * (17 - 12 * cos_turns((index - 20) / 365.25) + weather)) / 10)
