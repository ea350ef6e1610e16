"""The sum of an array, or its sums along one axis."""

from __future__ import annotations

from dataclasses import replace
from functools import partial
from typing import Any, ClassVar, Self

import numpy as np

from fpsim.array.adders.base import Terms
from fpsim.array.containers import Array, pieces
from fpsim.array.exact import Exact, copy_with_sum
from fpsim.array.intake.foreign_arrays import as_source
from fpsim.array.intake.sources import Layout, Source
from fpsim.compute.operations.base import Progress
from fpsim.compute.operations.summation import Summation
from fpsim.compute.programs.axes import Axis, Shape, axes_of, count_along, merged, reduced_shape
from fpsim.compute.settings import Settings, resolve
from fpsim.errors import InputError, whole_number
from fpsim.gpu.machine.finished_run import Run
from fpsim.orders.accurate import ExactSum
from fpsim.orders.base import PassCache, Task


def arranged(values: Array, settings: Settings, layout: Layout, axis: Axis) -> Array:
    """An array of the input's shape, with the terms of each sum along the first axis."""
    if isinstance(axis, tuple):
        return np.asarray(np.moveaxis(merged(values, axis), -1, 0))
    if axis is not None:
        return np.moveaxis(values, axis, 0)
    if settings.order.follows_memory:
        values = values.transpose(layout.memory_axes)
    return values.reshape(-1)


def _checked_axis(axis: Any, shape: tuple[int, ...]) -> Axis:
    if axis is None:
        return None
    if isinstance(axis, tuple | list):
        return axes_of(axis, shape)
    if not shape:
        raise InputError("a single number has no axis to sum along")
    return whole_number(f"axis, for an array of shape {shape},", axis, -len(shape), len(shape) - 1)


def _simplest(axis: Axis, ndim: int) -> Axis:
    """The axes counted from the front: an int for one, and None for a tuple of them all."""
    if not isinstance(axis, tuple):
        return None if axis is None else axis % ndim
    if len(axis) == ndim:
        return None
    return axis[0] if len(axis) == 1 else axis


def _storage_error(source: Source, stored: Array, axis: Axis, count: int) -> Array:
    if source.literals is None and np.may_share_memory(stored, source.values):
        return np.zeros(() if axis is None else np.delete(stored.shape, np.array(axis, dtype=int)))
    with np.errstate(all="ignore"):
        if axis is not None or stored.ndim != 1:
            return np.asarray(source.loss(stored).sum(axis=axis) / count)
        parts = [source.part(piece).loss(stored[piece]).sum() for piece in pieces(len(stored))]
        return np.asarray(np.sum(parts) / count)


class Sum(Summation):
    name = "sum"
    averages: ClassVar[bool] = False
    # The terms' exact sum, if the order is `exact` and `prepare` has found it. A changed operation does not inherit it.
    known_total: Exact | None = None

    @classmethod
    def prepare(cls, values: Any, *, axis: Axis = None, **options: Any) -> Self:
        source = as_source(values)
        settings = resolve([source], **options)
        shape = source.values.shape
        axis = _checked_axis(axis, shape)
        along = _simplest(axis, len(shape))
        task = Task(
            cls.name,
            settings.arithmetic,
            settings.storage,
            settings.device,
            n=count_along(axes_of(along, shape), shape),
            layout=source.layout,
            axis=along,
            converted=source.format != settings.storage,
            averages=cls.averages,
        )
        settings.order.check(task)
        # Copying takes longer than an exact sum, so that order's is made on the way.
        sums_now = isinstance(settings.order, ExactSum) and along is None and not (task.converted or source.private)
        if sums_now and (found := copy_with_sum(source.values)) is not None:
            stored, total = found
            source = replace(source, values=stored, private=True)
        else:
            source = source.snapshot()
            stored, total = settings.store(source), None
        terms = arranged(stored, settings, source.layout, along)
        storage_error = partial(_storage_error, source, stored, along, task.divisor)
        operation = cls(settings, terms.shape[1:], {"axis": axis}, storage_error, task, terms)
        operation.known_total = total
        return operation

    def exact_total(self, terms: Terms, start: Array | None, *, absolute: bool = False) -> Exact:
        if self.known_total is not None and terms is self.terms and not absolute:
            return self.known_total
        return super().exact_total(terms, start, absolute=absolute)

    def solve(
        self, seed: int, progress: Progress | None = None, cache: PassCache | None = None
    ) -> tuple[Array, list[Run]]:
        # The sign of a zero, flushing and random bits all depend on more than the total.
        total, working = self.known_total, self.working
        if total is None or not total.numerators.any() or working.flush_subnormals or working.stochastic:
            return super().solve(seed, progress, cache)
        return self.round_result(total.rounded(working), seed), []

    @classmethod
    def result_shape(cls, values: Shape, *, axis: Axis = None, **options: Any) -> Shape:
        return reduced_shape(axis, values)

    @property
    def numpy_name(self) -> str | None:
        return self.name
