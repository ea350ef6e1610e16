"""The base of sum, mean, dot, matmul and scatter_add: the operations whose every output is one sum.

`add_up` gives the terms and an adder to the order. `solve` does that with the adder that computes values, while
sum_bounds.py and attribution.py do it with others. The reference is an exact sum in integers.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable
from dataclasses import dataclass
from fractions import Fraction
from functools import cached_property, partial
from typing import Any

import numpy as np

from fpsim import rng
from fpsim.array.adders.base import Adder, Terms, factors_of, rearranged
from fpsim.array.adders.calculator import Calculator, values_of
from fpsim.array.containers import Array, finish
from fpsim.array.exact import Exact, exact_sums
from fpsim.array.rounding.operations import operate
from fpsim.array.rounding.to_format import rounder_for
from fpsim.compute.confirmation import Confirmation, confirm_sample, mpmath_total
from fpsim.compute.operations.base import Operation, Progress, Shape
from fpsim.compute.tiling import Tile, cut_terms, cut_tile, outputs_per_tile, tiles
from fpsim.gpu.machine.finished_run import Run
from fpsim.ieee.arithmetic import Arithmetic
from fpsim.orders.base import Context, PassCache, Task
from fpsim.orders.libraries.base import LibraryOrder
from fpsim.orders.products.block_scaled import BlockScaledOrder
from fpsim.orders.products.tensor_core import TensorCoreOrder

# Turns an input's values into an adder's items. It is also told which input they are: 0, 1, or START.
ToItems = Callable[[Array, int], Array]
START = 2
# Each rounding outside the additions draws from its own random stream.
READING_STREAMS = (1, 2)
DIVISION_STREAM = 3
RESULT_STREAMS = (4, 5)


def rounding_key(arithmetic: Arithmetic, seed: int, stream: int) -> int | None:
    """The key of a rounding's random bits, if it needs any."""
    return rng.stream(seed, rng.Purpose.ROUNDING, stream) if arithmetic.stochastic else None


@dataclass(eq=False)
class Summation(Operation):
    """`terms` holds the stored inputs, with each sum along the first axis. `start`, if any, joins every sum."""

    scale_name = "sum of |x|"

    task: Task
    terms: Terms
    start: Array | None = None

    def __post_init__(self) -> None:
        self.settings.order.check(self.task)

    @property
    def evidence(self) -> str:
        return self.settings.order.evidence(self.task)

    @property
    def n(self) -> int:
        return self.task.n

    @property
    def batch(self) -> Shape:
        """The shape of the sums."""
        return self.terms.shape[1:]

    @property
    def lengths(self) -> list[int]:
        """The different numbers of terms that the sums have."""
        return [self.task.n]

    @cached_property
    def working(self) -> Arithmetic:
        """What the order adds in."""
        order = self.settings.order
        return order.working_arithmetic(self.task) if isinstance(order, LibraryOrder) else self.task.arithmetic

    @property
    def mean_factor(self) -> float | None:
        """What a library multiplies a mean's sum by, if it does not divide."""
        order = self.settings.order
        return order.mean_factor(self.task) if isinstance(order, LibraryOrder) else None

    # The inputs

    def factors_at(self, at: tuple[Any, ...]) -> list[Array]:
        """One sum's terms, or their two factors."""
        return [np.broadcast_to(x, self.terms.shape)[(slice(None), *at)] for x in factors_of(self.terms)]

    def sizes(self, terms: Terms) -> Array:
        """The magnitudes of terms like this operation's."""
        return np.asarray(np.abs(np.asarray(terms)))

    def terms_like(self, items: Array) -> Terms:
        """Terms like this operation's, with `items` for every factor."""
        return rearranged(self.terms, lambda _: items)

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
        keys = (rounding_key(target, seed, stream) for stream in READING_STREAMS)
        terms = rearranged(self.terms, lambda x: operate("convert", (x,), target, next(keys)))
        start = None if self.start is None else rounder_for(self.working).flush(self.start)
        return terms, start

    # The reference

    def exact_total(self, terms: Terms, start: Array | None, *, absolute: bool = False) -> Exact:
        """The exact sums of terms like this operation's and `start`, or of their magnitudes."""
        return exact_sums(np.asarray(terms), absolute=absolute)

    @cached_property
    def exact(self) -> Exact:
        return self.exact_total(self.terms, self.start)

    @cached_property
    def magnitude(self) -> Array:
        """The sum of the terms' magnitudes."""
        return self.exact_total(self.terms, self.start, absolute=True).floats()

    def error_scale(self) -> Array:
        return self.magnitude / self.task.divisor

    def mpmath_value(self, at: tuple[Any, ...]) -> Fraction | float:
        """One output, as mpmath computes it."""
        start = 0.0 if self.start is None else float(np.broadcast_to(self.start, self.batch)[at])
        return mpmath_total(self.factors_at(at), start)

    def confirm(self) -> Confirmation:
        return confirm_sample(self.exact, self.task.n, self.mpmath_value)

    # The simulation

    def solve(
        self, seed: int, progress: Progress | None = None, cache: PassCache | None = None
    ) -> tuple[Array, list[Run]]:
        calculator = Calculator(self.working, seed)
        total, runs = self.add_up(calculator, calculator.leaves, seed, progress, cache)
        return self.round_result(values_of(total), seed), runs

    def add_up(
        self, adder: Adder, items: ToItems, seed: int, progress: Progress | None = None, cache: PassCache | None = None
    ) -> tuple[Array, list[Run]]:
        """Run the order over any adder, a tile of the batch at a time. The launches are the first tile's."""
        order = self.settings.order
        outputs, n = math.prod(self.batch), len(self.terms)
        compiled = outputs > outputs_per_tile(n) and order.runs_compiled(self.terms, adder, self.task)
        unrounded = compiled and isinstance(order, TensorCoreOrder) and not order.splits
        values, start = (self.terms, self.start) if unrounded else self.operands(seed)
        inputs = itertools.count()
        reads_scales = isinstance(order, BlockScaledOrder)
        terms = values if reads_scales else rearranged(values, lambda x: items(x, next(inputs)))
        start = None if start is None else items(start, START)
        batch = terms.shape[1:]
        budget = outputs_per_tile(n, compiled) if order.divisible else math.prod(batch)
        parts = list(tiles(batch, budget))

        def sizes_in(tile: Tile) -> Array:
            return self.sizes(cut_terms(values, tile))

        out = adder.zeros(batch)
        runs: list[Run] = []
        for done, tile in enumerate(parts, 1):
            context = Context(self.task, seed, sizes=partial(sizes_in, tile), unrounded=unrounded)
            if len(parts) == 1:
                context.cache = cache
                context.progress = progress
            tile_start = None if start is None else cut_tile(start, tile)
            out[tile] = self.run_order(cut_terms(terms, tile), adder, context, tile_start)
            runs = runs or context.runs
            if progress is not None:
                progress(done / len(parts))
        return out, runs

    def run_order(self, terms: Terms, adder: Adder, context: Context, start: Array | None) -> Array:
        """The sums of one tile."""
        return self.settings.order.run(terms, adder, context, start)

    def round_result(self, total: Array, seed: int) -> Array:
        """From the sums to the answer."""
        return self.round_from(self.working, total, seed)

    def round_from(self, source: Arithmetic, values: Array, seed: int) -> Array:
        """Values made in `source`, rounded into the arithmetic's format and then the result's."""
        targets = (self.settings.arithmetic.format, self.settings.result_format)
        for target, stream in zip(targets, RESULT_STREAMS, strict=True):
            narrowed = source.replace(format=target)
            if not target.holds(source.format):
                values = operate("convert", (values,), narrowed, rounding_key(self.working, seed, stream))
            source = narrowed
        return finish(values, self.settings.result_format).reshape(self.shape)

    def warps_with_data(self, warps: Array) -> Array:
        thread_a_term = self.settings.order.divisible
        return warps[warps * self.task.device.warp_size < self.task.n] if thread_a_term else warps

    @property
    def launched_whole(self) -> bool:
        return math.prod(self.batch) == 1
