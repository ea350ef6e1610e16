"""`scatter_add`: the atomics behind index_add, histograms and embedding gradients."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

import numpy as np

from fpsim import limits
from fpsim.array.adapters import as_source, integer_array
from fpsim.array.adders import Adder, Terms
from fpsim.array.calculator import Calculator
from fpsim.array.containers import Array
from fpsim.array.exact import Exact, exact_sums
from fpsim.array.sources import Source
from fpsim.compute.problem import Problem, Progress, sizes_of
from fpsim.compute.result import Result, solve
from fpsim.compute.settings import resolve
from fpsim.errors import InputError, whole_number
from fpsim.gpu.machine.memory import Buffer
from fpsim.gpu.machine.runs import Run
from fpsim.orders import gpu, kernels
from fpsim.orders.base import Context, Task


@dataclass(frozen=True)
class _Scatter(gpu.Atomic):
    """One atomic add an element. Lanes of a warp go to different bins, so no shuffle tree can help."""

    name, flushes = "scatter", True
    ordered: bool = False

    @property
    def seeded(self) -> bool:
        return not self.ordered

    def depth(self, n: int) -> int | None:
        return n


@dataclass(eq=False)
class ScatterProblem(Problem):
    """`terms` has a row for each entry of `index`, and each bin's sum takes its own rows, in order."""

    index: Array = field(kw_only=True)

    def __post_init__(self) -> None:
        self._counts = np.bincount(self.index, minlength=self.shape[0])
        self._members = np.argsort(self.index, kind="stable")
        self._first = np.cumsum(self._counts) - self._counts
        self.task = replace(self.task, n=int(self._counts.max(initial=0)))
        for n in self.lengths or [0]:
            self.settings.order.check(replace(self.task, n=n))

    @property
    def batch(self) -> tuple[int, ...]:
        return self.shape

    @property
    def lengths(self) -> list[int]:
        return list(np.unique(self._counts[self._counts > 0]).tolist())

    def _groups(self) -> Iterator[tuple[Array, Array]]:
        """Bins with the same number of rows, and those rows: (count, bins)."""
        for count in self.lengths:
            bins = np.flatnonzero(self._counts == count)
            yield bins, self._members[np.arange(count)[:, None] + self._first[bins]]

    def factors_at(self, at: tuple[Any, ...]) -> list[Array]:
        return [np.asarray(self.terms)[(self.index == at[0], *at[1:])]]

    def exact_total(self, terms: Terms, start: Array | None, *, absolute: bool = False) -> Exact:
        parts = [(bins, exact_sums(np.asarray(terms)[rows], absolute=absolute)) for bins, rows in self._groups()]
        total = replace(Exact.zeros(self.shape), exponent=min((part.exponent for _, part in parts), default=0))
        for bins, part in parts:
            total.numerators[bins] = part.numerators * 2 ** (part.exponent - total.exponent)
            total.special[bins] = part.special
        return total

    def add_up(
        self, adder: Adder, items: Callable[[Array, int], Array], seed: int, progress: Progress | None = None
    ) -> tuple[Array, list[Run]]:
        order, values = self.settings.order, np.asarray(self.operands(seed)[0])
        terms, out = items(values, 0), adder.zeros(self.shape)
        if isinstance(order, _Scatter) and terms.size:
            width, fmt = math.prod(self.shape[1:]), adder.arithmetic.format
            cells = (self.index[:, None] * width + np.arange(width)).ravel()
            buffers = (Buffer("x", terms.ravel(), fmt), Buffer("index", cells, None), Buffer("out", out.ravel(), fmt))
            context = Context(self.task, seed, recordings=self.recordings if isinstance(adder, Calculator) else None)
            shape = {"grid": order.grid(terms.size), "block": order.threads, "in_launch_order": order.ordered}
            return context.launch(kernels.scatter, *buffers, adder=adder, **shape)[-1].reshape(self.shape), context.runs
        for bins, rows in self._groups() if terms.size else ():
            context = Context(replace(self.task, n=len(rows)), seed, lambda rows=rows: sizes_of(values[rows]))  # type: ignore[misc]
            out[bins] = order.run(terms[rows], adder, context, out[bins] if order.chained else None)
        return out, []


def _storage_error(source: Source, stored: Array, index: Array, shape: tuple[int, ...]) -> Array:
    total = np.zeros(shape)
    with np.errstate(all="ignore"):
        np.add.at(total, index, source.loss(stored))
    return total


def scattering(values: Any, index: Any, *, size: int, **options: Any) -> Problem:
    """The problem behind `scatter_add`."""
    source, bins = as_source(values), integer_array(index)
    size = whole_number("size", size, 0, limits.MATRIX_OUTPUTS)
    if bins is None and np.size(index) == 0:
        bins = np.zeros(0, dtype=np.int64)
    if bins is None or bins.dtype == bool:
        raise InputError("index must hold integers")
    if bins.ndim != 1 or source.values.shape[:1] != bins.shape:
        raise InputError(f"index needs one entry for each row of values: shapes {bins.shape} and {source.values.shape}")
    if len(outside := np.flatnonzero((bins < 0) | (bins >= size))):
        raise InputError(f"index[{outside[0]}] is {bins[outside[0]]}, which is out of range for size={size}")
    shape = (size, *source.values.shape[1:])
    limits.check("outputs in a scatter", math.prod(shape), limits.MATRIX_OUTPUTS)
    settings = resolve([source], **options)
    if isinstance(order := settings.order, gpu.Atomic | gpu.Random | gpu.WarpOrder):
        settings = replace(settings, order=_Scatter(order.threads, order.in_launch_order, text=str(order)))
    source = source.snapshot()
    stored = settings.store(source)
    task = Task("scatter_add", settings.arithmetic, settings.storage, settings.device, 0)
    bins = bins.astype(np.int64)
    loss = partial(_storage_error, source, stored, bins, shape)
    return ScatterProblem(settings, task, stored, None, shape, loss, {"size": size}, index=bins)


def scatter_add(
    values: Any,
    index: Any,
    *,
    size: int,
    arithmetic: Any = None,
    storage: Any = None,
    result_format: Any = None,
    order: Any = "sequential",
    device: Any = "h100",
    seed: int = 0,
) -> Result:
    """`size` bins that start at +0, with out[index[i]] += values[i] for every row i.

    "atomic" and "random" make one atomic add an element, as warps finish, and "warp" makes them in launch
    order. Any other order adds up each bin's own rows; "sequential" is `numpy.add.at`.
    """
    formats = {"arithmetic": arithmetic, "storage": storage, "result_format": result_format}
    return solve(scattering(values, index, size=size, order=order, device=device, **formats), seed)
