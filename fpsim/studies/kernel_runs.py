"""One launch of a loaded kernel under many seeds, keeping only what differs between them."""

from __future__ import annotations

import hashlib
import warnings
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from fpsim.array.containers import Array, from_bits
from fpsim.array.intake.sources import Layout, Source
from fpsim.errors import KernelError, RaceWarning
from fpsim.gpu.launching import Launch, LaunchPlan
from fpsim.gpu.machine.races.detector import Race
from fpsim.gpu.ptx.kernel import Approximation, Kernel
from fpsim.gpu.ptx.running.arguments import Pointer
from fpsim.ieee.formats import format_of_dtype
from fpsim.strict_json import json_number, nested


@dataclass(frozen=True)
class KernelArgument:
    """What a parameter is given: a number, an array, or None for a null pointer. `origin` says where it came from.

    `dtype` is named as in NumPy and ml_dtypes. An array of a format that NumPy lacks holds its bit patterns.
    `blank` marks an array of zeros, which is there to be written.
    """

    name: str
    dtype: str | None
    origin: str
    value: Any
    blank: bool = False

    @property
    def is_array(self) -> bool:
        return isinstance(self.value, np.ndarray)

    def numbers(self, contents: Array) -> Array:
        """The values that an array of this argument's type stands for."""
        fmt = format_of_dtype(self.dtype)
        return from_bits(contents, fmt) if fmt is not None and contents.dtype.kind == "u" else contents

    def source(self, contents: Array) -> Source:
        """The same, as an input or a result of an operation."""
        numbers = self.numbers(contents)
        values = numbers.astype(np.promote_types(numbers.dtype, np.float32))
        return Source(values, format_of_dtype(self.dtype), Layout.of(values), private=True)


class Output:
    """An array argument after the first run, and how it varied over all of them."""

    def __init__(self, argument: KernelArgument, first: Array) -> None:
        self.argument = argument
        self.first = first
        self.numbers = argument.numbers(first)
        self._lowest = self._highest = self.numbers
        self._given = _digest(argument.value)
        self._digests: set[bytes] = set()

    def include(self, contents: Array) -> bytes:
        """Take in one run's array, and return its digest."""
        digest = _digest(contents)
        if digest not in self._digests:
            self._digests.add(digest)
            numbers = self.argument.numbers(contents)
            self._lowest = np.fmin(self._lowest, numbers)
            self._highest = np.fmax(self._highest, numbers)
        return digest

    @property
    def changed(self) -> bool:
        """Whether any run left it other than it was given."""
        return self._digests != {self._given}

    @property
    def distinct(self) -> int:
        return len(self._digests)

    @property
    def spread(self) -> float:
        """The largest gap between two runs' values of one element."""
        differ = self._highest > self._lowest
        with np.errstate(over="ignore"):
            return float(np.subtract(self._highest[differ], self._lowest[differ], dtype=np.float64).max(initial=0))

    def to_dict(self) -> dict[str, Any]:
        fmt = format_of_dtype(self.argument.dtype)
        shown = self.changed or self.argument.blank
        values = bits = None
        if shown and fmt is None:
            values = self.numbers.tolist()
        elif shown and fmt is not None:
            values = nested(self.numbers)
            bits = nested(self.first.view(f"u{self.first.itemsize}"), fmt.hex)
        return {
            "name": self.argument.name,
            "dtype": self.argument.dtype,
            "shape": list(self.first.shape),
            "changed": self.changed,
            "value": values,
            "bits": bits,
            "distinct": self.distinct,
            "spread": json_number(self.spread),
        }


def _digest(contents: Array) -> bytes:
    return hashlib.sha256(contents.tobytes()).digest()


@dataclass
class KernelRuns:
    """`first` is the first seed's launch. The rest covers every seed.

    `groups` gathers the seeds that gave the same bits. `races` has one race for each pair of lines, with its seed.
    """

    kernel: Kernel
    arguments: Sequence[KernelArgument]
    first: Launch
    outputs: list[Output]
    groups: dict[bytes, list[int]] = field(default_factory=dict)
    races: dict[tuple[str, ...], tuple[int, Race]] = field(default_factory=dict)
    approximate: list[Approximation] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)

    def include(self, seed: int, launch: Launch) -> None:
        digests = [output.include(contents) for output, contents in zip(self.outputs, launch.outputs, strict=True)]
        self.groups.setdefault(b"".join(digests), []).append(seed)
        for race in launch.stats.races:
            self.races.setdefault((race.buffer, *sorted(race.lines)), (seed, race))
        self.approximate += [each for each in launch.approximate if each not in self.approximate]
        self.notes += [note for note in launch.notes if note not in self.notes]

    @property
    def count(self) -> int:
        return sum(map(len, self.groups.values()))

    @property
    def spread(self) -> float:
        return max((output.spread for output in self.outputs), default=0.0)


def run_kernel(
    kernel: Kernel,
    arguments: Sequence[KernelArgument],
    seeds: range,
    options: dict[str, Any],
    progress: Callable[[float], None] | None = None,
) -> KernelRuns:
    """Launch with each seed. `options` are those of `launch`. Races are gathered, and not warned of."""
    values = [Pointer(each.value, name=each.name) if each.is_array else each.value for each in arguments]
    plan = LaunchPlan(kernel, *values, **options)

    def run(seed: int) -> Launch:
        try:
            with warnings.catch_warnings():
                warnings.simplefilter("ignore", RaceWarning)
                return plan.run(seed)
        except KernelError as error:
            if seed == seeds[0]:
                raise
            raise KernelError(f"with seed {seed}: {error}") from None

    first = run(seeds[0])
    arrays = [argument for argument in arguments if argument.is_array]
    runs = KernelRuns(kernel, arguments, first, [Output(*pair) for pair in zip(arrays, first.outputs, strict=True)])
    runs.include(seeds[0], first)
    for done, seed in enumerate(seeds[1:], 2):
        runs.include(seed, run(seed))
        if progress is not None:
            progress(done / len(seeds))
    return runs
