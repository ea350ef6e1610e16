"""One simulated run of a program: its settings, and where each of its steps gets its random bits."""

from __future__ import annotations

import copy
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from fpsim import rng
from fpsim.array.containers import Array
from fpsim.array.rounding.operations import operate
from fpsim.compute.operations.base import Operation, Progress
from fpsim.compute.operations.summation import rounding_key
from fpsim.compute.settings import Settings
from fpsim.gpu.machine.finished_run import Run
from fpsim.ieee.formats import Format

# The random streams below this one are a sum's own.
FIRST_STREAM = 16


@dataclass(eq=False, slots=True)
class Counter:
    """Counts the elementwise steps and the sums of a run. Each one's random bits come from `seed` and its number."""

    seed: int
    steps: int = 0
    sums: int = 0
    merged_into: Counter | None = None


@dataclass
class Simulation:
    """What all the arrays of a run share. `runs` has the launches of its first sum."""

    settings: Settings
    seed: int = 0
    progress: Progress | None = None
    runs: list[Run] = field(default_factory=list)
    # Whether arrays must lie in memory as NumPy's would, even if the order in `settings` does not care.
    keeps_layouts: bool = False
    # The seed that the caller named for a sum, if any.
    schedule: int | None = None

    def __post_init__(self) -> None:
        self._counter = Counter(self.seed)
        self.keeps_layouts |= self.settings.order.follows_memory

    @property
    def counter(self) -> Counter:
        while self._counter.merged_into is not None:
            self._counter = self._counter.merged_into
        return self._counter

    def merge(self, other: Simulation) -> None:
        """Share one counter with another run from here on, so that neither repeats bits that the other has drawn."""
        kept, dropped = self.counter, other.counter
        if kept is dropped:
            return
        if kept.steps < dropped.steps:
            kept, dropped = dropped, kept
        kept.seed = kept.seed if kept.seed == dropped.seed else rng.word(kept.seed, dropped.seed)
        kept.steps += dropped.steps
        kept.sums += dropped.sums
        dropped.merged_into = kept

    def changed(self, schedule: int | None = None, **settings: Any) -> Simulation:
        """A simulation with other settings, which goes on with this one's random bits."""
        changed = copy.copy(self)
        changed.settings, changed.schedule = replace(self.settings, **settings), schedule
        return changed

    def operate(self, name: str, *operands: Array, fmt: Format | None = None) -> Array:
        """One elementwise step, rounded into `fmt` if that is given."""
        arithmetic = self.settings.arithmetic if fmt is None else self.settings.arithmetic.replace(format=fmt)
        counter = self.counter
        counter.steps += 1
        return operate(name, operands, arithmetic, rounding_key(arithmetic, counter.seed, FIRST_STREAM + counter.steps))

    def converted(self, values: Array, source: Format, target: Format) -> Array:
        """Values of one format rounded into another. That is no step if none of them can change."""
        return values if target.holds(source) else self.operate("convert", values, fmt=target)

    def next_seed(self) -> int:
        """The seed of the next sum. The first has the run's own, and so the bits that `reduce` or `matmul` gives."""
        counter = self.counter
        counter.sums += 1
        seed = counter.seed if counter.sums == 1 else rng.stream(counter.seed, rng.Purpose.STEP, counter.sums)
        if self.schedule is None:
            return seed
        return rng.word(seed, self.schedule) if self.settings.arithmetic.stochastic else self.schedule

    def add_up(self, kind: type[Operation], *inputs: Any, **options: Any) -> Array:
        """The values of an operation whose outputs are sums. `options` include the order."""
        operation = kind.prepare(*inputs, arithmetic=self.settings.arithmetic, device=self.settings.device, **options)
        values, runs = operation.solve(self.next_seed(), self.progress)
        self.runs = self.runs or runs
        return np.array(values)
