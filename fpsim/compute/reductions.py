"""`reduce` and `trace`."""

from __future__ import annotations

from functools import partial
from typing import Any

import numpy as np

from fpsim import limits, rng
from fpsim.array.adapters import as_source
from fpsim.array.containers import Array, pieces
from fpsim.array.sources import Layout, Source
from fpsim.compute.attribution import tree_of
from fpsim.compute.problem import Problem
from fpsim.compute.result import Result, solve
from fpsim.compute.settings import Settings, resolve
from fpsim.errors import InputError, unknown, whole_number
from fpsim.orders.base import Task
from fpsim.trees.tree import Tree

OPS = ("sum", "mean")


def arranged(values: Array, settings: Settings, layout: Layout, axis: int | None) -> Array:
    """An array of the input's shape, with the terms of each sum along the first axis."""
    if axis is not None:
        return np.moveaxis(values, axis, 0)
    return (values.transpose(layout.memory_axes) if settings.order.follows_memory else values).reshape(-1)


def _storage_error(source: Source, stored: Array, axis: int | None, count: int) -> Array:
    if source.literals is None and np.may_share_memory(stored, source.values):
        return np.zeros(() if axis is None else np.delete(stored.shape, axis))
    with np.errstate(all="ignore"):
        if axis is not None or stored.ndim != 1:
            return np.asarray(source.loss(stored).sum(axis=axis) / count)
        parts = [source.part(piece).loss(stored[piece]).sum() for piece in pieces(len(stored))]
        return np.asarray(np.sum(parts) / count)


def reduction(values: Any, *, op: str = "sum", axis: int | None = None, **options: Any) -> Problem:
    """The problem behind `reduce`."""
    if op not in OPS:
        raise unknown("op", op, OPS)
    source = as_source(values)
    settings, dimensions = resolve([source], **options), source.values.ndim
    if axis is not None:
        if not dimensions:
            raise InputError("a single number has no axis to sum along")
        axis = whole_number(f"axis, for an array of shape {source.values.shape},", axis, -dimensions, dimensions - 1)
    along = None if axis is None else axis % dimensions
    n = source.values.size if along is None else source.values.shape[along]
    converted = source.format != settings.storage
    task = Task(op, settings.arithmetic, settings.storage, settings.device, n, source.layout, along, converted)
    settings.order.check(task)
    source = source.snapshot()
    stored = settings.store(source)
    terms = arranged(stored, settings, source.layout, along)
    loss = partial(_storage_error, source, stored, along, task.divisor)
    return Problem(settings, task, terms, None, terms.shape[1:], loss, {"axis": axis})


def reduce(
    values: Any,
    *,
    op: str = "sum",
    axis: int | None = None,
    arithmetic: Any = None,
    storage: Any = None,
    result_format: Any = None,
    order: Any = "sequential",
    device: Any = "h100",
    seed: int = 0,
) -> Result:
    """The sum or mean of an array, or along one axis, added in `order`.

    Inputs are rounded once into `storage`, each addition rounds in `arithmetic`, and the answer is rounded
    into `result_format`. `seed` picks the GPU schedule, the shuffle and the stochastic roundings.
    """
    formats = {"arithmetic": arithmetic, "storage": storage, "result_format": result_format}
    return solve(reduction(values, op=op, axis=axis, order=order, device=device, **formats), seed)


def trace(
    values: Any,
    *,
    arithmetic: Any = None,
    storage: Any = None,
    result_format: Any = None,
    order: Any = "sequential",
    device: Any = "h100",
    seed: int = 0,
) -> Tree:
    """The tree of additions that `reduce` follows for the same arguments. Leaf i is `values.flat[i]`."""
    source = as_source(values)
    limits.check("terms for a tree", source.values.size, limits.TREE_LEAVES)
    formats = {"arithmetic": arithmetic, "storage": storage, "result_format": result_format}
    problem = reduction(source, order=order, device=device, **formats)
    positions = np.arange(problem.task.n, dtype=np.int32).reshape(source.values.shape)
    return tree_of(problem, rng.check_seed(seed), arranged(positions, problem.settings, source.layout, None))
