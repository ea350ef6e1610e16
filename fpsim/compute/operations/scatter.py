"""out[index[i]] += values[i]: the atomics behind index_add, histograms and embedding gradients."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field, replace
from functools import partial
from itertools import groupby
from typing import Any, Self

import numpy as np

from fpsim import limits
from fpsim.array.adders.base import Adder, Terms
from fpsim.array.containers import Array, pieces
from fpsim.array.exact import Exact, exact_sums
from fpsim.array.intake.foreign_arrays import as_source, integer_array
from fpsim.array.intake.sources import Source
from fpsim.compute.operations.base import Progress, Shape
from fpsim.compute.operations.summation import Summation, ToItems
from fpsim.compute.settings import resolve
from fpsim.compute.tiling import outputs_per_tile
from fpsim.errors import InputError, UnsupportedError, whole_number
from fpsim.gpu.machine.finished_run import Run
from fpsim.orders.base import Context, PassCache, Task
from fpsim.orders.scatters import ScatterOrder


def _checked_index(bins: Array | None, values: Shape, size: int) -> Array:
    if bins is None or bins.dtype == bool:
        raise InputError("index must hold integers")
    if bins.ndim != 1 or values[:1] != bins.shape:
        raise InputError(f"index needs one entry for each row of values: shapes {bins.shape} and {values}")
    outside = np.flatnonzero((bins < 0) | (bins >= size))
    if len(outside):
        raise InputError(f"index[{outside[0]}] is {bins[outside[0]]}, which is out of range for size={size}")
    return bins.astype(np.int64)


def _storage_error(source: Source, stored: Array, index: Array, shape: Shape) -> Array:
    total = np.zeros(shape)
    with np.errstate(all="ignore"):
        np.add.at(total, index, source.loss(stored))
    return total


@dataclass(eq=False)
class ScatterAdd(Summation):
    """`terms` has a row for each entry of `index`, and each bin's sum takes its own rows, in order."""

    name = "scatter_add"

    index: Array = field(kw_only=True)

    @classmethod
    def input_shapes(cls, n: int) -> list[Shape]:
        raise UnsupportedError(f"a sweep has no index to give {cls.name}; each of its bins is a sum, so sweep that")

    @classmethod
    def prepare(cls, values: Any, index: Any, *, size: int, **options: Any) -> Self:
        source = as_source(values)
        bins = integer_array(index)
        size = whole_number("size", size, 0, limits.MATRIX_OUTPUTS)
        if bins is None and np.size(index) == 0:
            bins = np.zeros(0, dtype=np.int64)
        bins = _checked_index(bins, source.values.shape, size)
        shape = (size, *source.values.shape[1:])
        limits.check("outputs in a scatter", math.prod(shape), limits.MATRIX_OUTPUTS)
        settings = resolve([source], **options)
        if isinstance(settings.order, ScatterOrder):
            settings = replace(settings, order=settings.order.for_scatter())
        source = source.snapshot()
        stored = settings.store(source)
        longest = int(np.bincount(bins).max(initial=0))
        task = Task(cls.name, settings.arithmetic, settings.storage, settings.device, longest)
        storage_error = partial(_storage_error, source, stored, bins, shape)
        return cls(settings, shape, {"size": size}, storage_error, task, stored, index=bins)

    def __post_init__(self) -> None:
        self._counts = np.bincount(self.index, minlength=self.shape[0])
        self._rows_by_bin = np.argsort(self.index, kind="stable")
        self._first_row = np.cumsum(self._counts) - self._counts
        for n in self.lengths or [0]:
            self.settings.order.check(replace(self.task, n=n))

    @property
    def batch(self) -> Shape:
        return self.shape

    @property
    def lengths(self) -> list[int]:
        return list(np.unique(self._counts[self._counts > 0]).tolist())

    def _groups(self, padded_length: Callable[[int], int] = int) -> Iterator[tuple[Array, Array, Array]]:
        """Bins whose numbers of rows are padded alike, their rows as (count, bins), and which of those are real."""
        filled = np.flatnonzero(self._counts)
        filled = filled[np.argsort(self._counts[filled], kind="stable")]
        counts = self._counts[filled]
        for padded, alike in groupby(self.lengths, padded_length):
            lengths = list(alike)
            bins = filled[np.searchsorted(counts, lengths[0]) : np.searchsorted(counts, lengths[-1], "right")]
            divisible = self.settings.order.divisible
            step = outputs_per_tile(padded * math.prod(self.shape[1:])) if divisible else len(bins)
            for piece in pieces(len(bins), step):
                some = bins[piece]
                places = np.arange(lengths[-1])[:, None]
                present = places < self._counts[some]
                yield some, self._rows_by_bin[np.where(present, places, 0) + self._first_row[some]], present

    def factors_at(self, at: tuple[Any, ...]) -> list[Array]:
        return [np.asarray(self.terms)[(self.index == at[0], *at[1:])]]

    def exact_total(self, terms: Terms, start: Array | None, *, absolute: bool = False) -> Exact:
        parts = [(bins, exact_sums(np.asarray(terms)[rows], absolute=absolute)) for bins, rows, _ in self._groups()]
        return Exact.joined(self.shape, parts)

    def add_up(
        self, adder: Adder, items: ToItems, seed: int, progress: Progress | None = None, cache: PassCache | None = None
    ) -> tuple[Array, list[Run]]:
        order = self.settings.order
        values = np.asarray(self.operands(seed)[0])
        terms = items(values, 0)
        out = adder.zeros(self.shape)
        if not terms.size:
            return out, []
        groups = self._groups()
        if isinstance(order, ScatterOrder):
            context = Context(self.task, seed, cache=cache)
            if (scattered := order.scatter(terms, self.index, out, adder, context)) is not None:
                return scattered, context.runs
            groups = self._groups(partial(order.padded_length, device=self.task.device))

        def sizes_of(rows: Array) -> Array:
            return self.sizes(values[rows])

        for bins, rows, present in groups:
            padded = terms[rows]
            padded[~present] = adder.zeros(())
            context = Context(replace(self.task, n=len(rows)), seed, partial(sizes_of, rows))
            own = order.for_bins(len(rows), adder.arithmetic) if isinstance(order, ScatterOrder) else order
            out[bins] = own.run(padded, adder, context, out[bins] if order.chained else None)
        return out, []

    def warps_with_data(self, warps: Array) -> Array:
        return warps

    @property
    def launched_whole(self) -> bool:
        return True
