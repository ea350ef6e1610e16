"""A computation with everything fixed but the seed: stored terms, an order, and the way from one to a value."""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import numpy as np

from fpsim import rng
from fpsim.array.adders import Adder, Products, Terms, rearranged
from fpsim.array.calculator import Calculator, values_of
from fpsim.array.containers import Array, finish
from fpsim.array.dispatch import operate
from fpsim.array.exact import Exact, exact_dots, exact_sums
from fpsim.array.rounding import rounder_for
from fpsim.array.words import word_range
from fpsim.compute.settings import Settings
from fpsim.gpu.machine.lockstep import Recording
from fpsim.gpu.machine.runs import Run
from fpsim.ieee.arithmetic import Arithmetic
from fpsim.orders.base import Context, Task

# A batch runs in tiles of at most this many outputs and terms, so that no product is ever held whole.
TILE_OUTPUTS = 16_384
TILE_TERMS = 2**22
Progress = Callable[[float], None]


def tiles(shape: tuple[int, ...], budget: int) -> Iterator[tuple[slice, ...]]:
    """Blocks of at most `budget` elements that cover `shape`."""
    steps = []
    for size in reversed(shape):
        steps.append(max(min(size, budget), 1))
        budget //= steps[-1]
    axes = ([slice(i, i + step) for i in range(0, size, step)] for size, step in zip(shape, steps[::-1], strict=True))
    return itertools.product(*axes)


def cut_tile(x: Array, tile: tuple[slice, ...]) -> Array:
    """A tile of an array whose last axes broadcast against the batch."""
    lengths = x.shape[x.ndim - len(tile) :]
    index: Any = (..., *(part if length > 1 else slice(None) for part, length in zip(tile, lengths, strict=True)))
    return np.asarray(x[index])


def sizes_of(terms: Terms) -> Array:
    with np.errstate(all="ignore"):
        return np.abs(np.multiply(terms.a, terms.b, dtype=np.float64) if isinstance(terms, Products) else terms)


@dataclass(eq=False)
class Problem:
    """`terms` holds the stored inputs with the sums along the first axis, and `start` a product's c.

    `shape` is the result's. `storage_error` works out how far storing the inputs moved the exact answer.
    """

    settings: Settings
    task: Task
    terms: Terms
    start: Array | None
    shape: tuple[int, ...]
    storage_error: Callable[[], Array]
    options: dict[str, Any] = field(default_factory=dict)
    # Set by an ensemble, so that its members share lockstep passes.
    recordings: dict[int, Recording] | None = None

    def __post_init__(self) -> None:
        self.settings.order.check(self.task)

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "recordings": None}

    @property
    def seeded(self) -> bool:
        """Whether the seed can change the result."""
        return self.settings.order.seeded or self.settings.arithmetic.stochastic

    @property
    def evidence(self) -> str:
        return self.settings.order.evidence(self.task)

    @cached_property
    def working(self) -> Arithmetic:
        return self.settings.order.working_arithmetic(self.task)

    @property
    def batch(self) -> tuple[int, ...]:
        """The shape of the sums."""
        return self.terms.shape[1:]

    @property
    def lengths(self) -> list[int]:
        """The different numbers of terms that the sums have."""
        return [self.task.n]

    def factors_at(self, at: tuple[Any, ...]) -> list[Array]:
        """One sum's terms, or their two factors."""
        terms = self.terms
        arrays = (terms.a, terms.b) if isinstance(terms, Products) else (terms,)
        return [np.broadcast_to(x, terms.shape)[(slice(None), *at)] for x in arrays]

    def exact_total(self, terms: Terms, start: Array | None, *, absolute: bool = False) -> Exact:
        """The exact sums of terms like this problem's and `start`, or of their magnitudes."""
        size: Any = np.abs if absolute else np.asarray
        if isinstance(terms, Products):
            total = exact_dots(size(terms.a), size(terms.b))
        else:
            total = exact_sums(terms, absolute=absolute)
        return total if start is None else total.plus_floats(np.broadcast_to(size(start), self.batch))

    @cached_property
    def exact(self) -> Exact:
        total = self.exact_total(self.terms, self.start)
        return total.over(self.task.n) if self.task.op == "mean" else total

    @cached_property
    def magnitude(self) -> Array:
        """The sum of the terms' magnitudes."""
        return self.exact_total(self.terms, self.start, absolute=True).floats()

    @cached_property
    def converts(self) -> bool:
        """Whether reading an input can change it."""
        target = self.settings.order.operand_arithmetic(self.task)
        return target is not None and (target.flush_subnormals or not target.format.holds(self.settings.storage))

    def operands(self, seed: int) -> tuple[Terms, Array | None]:
        """The terms and `start` as the order reads them."""
        target = self.settings.order.operand_arithmetic(self.task)
        if target is None or not self.converts:
            return self.terms, self.start
        keys = (rng.stream(seed, rng.Purpose.ROUNDING, part) if target.stochastic else None for part in (1, 2))
        start = None if self.start is None else rounder_for(self.working).flush(self.start)
        return rearranged(self.terms, lambda x: operate("convert", (x,), target, next(keys))), start

    def add_up(
        self, adder: Adder, items: Callable[[Array, int], Array], seed: int, progress: Progress | None = None
    ) -> tuple[Array, list[Run]]:
        """Run the order on `items(values, which input)`, a tile of the batch at a time."""
        order, (values, start) = self.settings.order, self.operands(seed)
        parts = itertools.count()
        terms = rearranged(values, lambda x: items(x, next(parts)))
        start = None if start is None else items(start, 2)
        batch = terms.shape[1:]
        budget = max(min(TILE_OUTPUTS, TILE_TERMS // max(len(terms), 256)), 1)
        cuts = list(tiles(batch, budget if order.divisible else math.prod(batch)))
        out = adder.zeros(batch)
        runs: list[Run] = []
        for done, tile in enumerate(cuts, 1):

            def cut(x: Array, tile: tuple[slice, ...] = tile) -> Array:
                return cut_tile(x, tile)

            alone = len(cuts) == 1
            context = Context(
                self.task,
                seed,
                sizes=lambda cut=cut: sizes_of(rearranged(values, cut)),  # type: ignore[misc]
                recordings=self.recordings if alone and isinstance(adder, Calculator) else None,
                progress=progress if alone else None,
            )
            out[tile] = order.run(rearranged(terms, cut), adder, context, None if start is None else cut(start))
            runs = runs or context.runs
            if progress is not None:
                progress(done / len(cuts))
        return out, runs

    def solve(self, seed: int, progress: Progress | None = None) -> tuple[Array, list[Run]]:
        """The result's values, and the launches of its first tile."""
        calculator = Calculator(self.working, seed)
        total, runs = self.add_up(calculator, calculator.leaves, seed, progress)
        return self.conclude(values_of(total), seed), runs

    def conclude(self, total: Array, seed: int) -> Array:
        """From sums to the answer: a mean's division, then the rounding into the result's format."""
        settings, working, n = self.settings, self.working, self.task.n
        keys = [rng.stream(seed, rng.Purpose.ROUNDING, part) if working.stochastic else None for part in (3, 4, 5)]
        if self.task.op == "mean":
            working = settings.order.dividing_arithmetic(self.task)
            # The divisor is n itself, which the format may be unable to hold. Every array tier holds 2**24.
            if n <= 2**24:
                total = operate("div", (total, np.array(n, dtype=np.float64)), working, keys[0])
            else:
                words = None if keys[0] is None else word_range(keys[0], total.size)
                total = np.where(total == 0, total, Exact.of(total).over(n).rounded(working, words))
        for target, key in zip((settings.arithmetic.format, settings.result_format), keys[1:], strict=True):
            if not target.holds(working.format):
                total = operate("convert", (total,), working.replace(format=target), key)
            working = working.replace(format=target)
        return finish(total, settings.result_format).reshape(self.shape)
