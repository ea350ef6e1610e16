"""Variants of a `Summation` to run: with other settings, with narrower inputs, or with only a sample of its outputs."""

from __future__ import annotations

from dataclasses import replace
from functools import partial

import numpy as np

from fpsim.array.adders.base import picked, rearranged
from fpsim.array.containers import Array
from fpsim.array.rounding.operations import operate
from fpsim.compute.operations.dot_product import Dot
from fpsim.compute.operations.summation import Summation
from fpsim.ieee.arithmetic import Arithmetic
from fpsim.orders.products.base import for_blocks
from fpsim.orders.registry import as_order

# Steps of this share of a range visit it evenly, and fall in step with no row length.
GOLDEN_RATIO = 0.6180339887498949


def varied(problem: Summation, *, fma: bool | None = None, **changes: object) -> Summation:
    """The same stored inputs under other settings."""
    if "order" in changes:
        changes["order"] = as_order(changes["order"])
    settings = replace(problem.settings, **changes)  # type: ignore[arg-type]
    if settings.blocks is not None:
        settings = replace(settings, order=for_blocks(settings.order, settings.blocks))
    task = replace(problem.task, arithmetic=settings.arithmetic, storage=settings.storage, device=settings.device)
    task = replace(task, result_format=settings.result_format)
    terms = problem.terms if fma is None or isinstance(problem.terms, np.ndarray) else replace(problem.terms, fused=fma)
    return replace(problem, settings=settings, task=task, terms=terms)


def with_inputs_in(problem: Summation, rounding: Arithmetic) -> Summation:
    """The same computation on inputs that are first rounded to a narrower format."""
    terms = rearranged(problem.terms, lambda x: operate("convert", (x,), rounding))
    return varied(replace(problem, terms=terms), storage=rounding.format, blocks=None)


def spread(count: int, wanted: int) -> Array:
    """About `wanted` indices, spread over range(count)."""
    if count <= wanted:
        return np.arange(count)
    return np.unique((np.arange(wanted) * GOLDEN_RATIO % 1 * count).astype(np.intp))


def selected(problem: Summation, at: Array) -> Summation:
    """Only the sums with these flat indices, side by side."""
    index = np.unravel_index(at, problem.batch) if problem.batch else (None,)
    every_term = (slice(None), *index)
    terms = picked(problem.terms, lambda x: np.broadcast_to(x, (len(x), *problem.batch))[every_term])
    start = None if problem.start is None else np.broadcast_to(problem.start, problem.batch)[index]
    # Scattered outputs of a matrix product are no matrix, but each is still a dot product.
    kind = Dot if problem.task.multiplies else type(problem)
    no_loss = partial(np.zeros, len(at))
    return kind(problem.settings, (len(at),), problem.options, no_loss, problem.task.only(at), terms, start)
