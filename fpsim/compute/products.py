"""`dot` and `matmul`: sums whose terms are products."""

from __future__ import annotations

import math
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np

from fpsim import limits
from fpsim.array.adapters import as_source
from fpsim.array.adders import Products
from fpsim.array.containers import Array
from fpsim.array.exact import exact_dots
from fpsim.array.sources import Source
from fpsim.compute.problem import Problem
from fpsim.compute.result import Result, solve
from fpsim.compute.settings import resolve
from fpsim.errors import InputError, UnsupportedError, quoted
from fpsim.orders.base import Task
from fpsim.orders.tensor import warn_of_half_accumulator

Shape = tuple[int, ...]


def result_shapes(op: str, a: Shape, b: Shape) -> tuple[Shape, Shape]:
    """The batch of sums that two inputs make, and the shape of the result."""
    if not a or not b:
        raise InputError(f"{op} needs arrays, not single numbers")
    depth = b[-2] if op == "matmul" and len(b) > 1 else b[-1]
    if a[-1] != depth:
        axes = "the first has {} columns and the second {} rows" if op == "matmul" else "their last axes have {} and {}"
        raise InputError(f"cannot {op} shapes {a} and {b}: {axes.format(a[-1], depth)}")
    try:
        outer = np.broadcast_shapes(*((a[:-2], b[:-2]) if op == "matmul" else (a[:-1], b[:-1])))
    except ValueError:
        raise InputError(f"cannot {op} shapes {a} and {b}: their leading axes do not broadcast") from None
    if op == "dot":
        return outer, outer
    rows, columns = a[-2:-1], b[-1:] if len(b) > 1 else ()
    return outer + (rows or (1,)) + (columns or (1,)), outer + rows + columns


def check_size(outputs: int, depth: int) -> None:
    """Refuse a product that is too large to simulate."""
    limits.check("outputs in a product", outputs, limits.MATRIX_OUTPUTS)
    limits.check("multiplications in a product", outputs * depth, limits.MATRIX_PRODUCTS)


def factors(op: str, a: Array, b: Array, batch: Shape) -> tuple[Array, Array]:
    """Both inputs with K first, and the other axes lined up to broadcast over the batch."""
    if op == "matmul":
        a = np.atleast_2d(a)[..., :, None, :]
        b = (b if b.ndim > 1 else b[:, None]).swapaxes(-1, -2)[..., None, :, :]
    first, second = (np.moveaxis(x.reshape((1,) * (len(batch) + 1 - x.ndim) + x.shape), -1, 0) for x in (a, b))
    return np.ascontiguousarray(first), np.ascontiguousarray(second)


def product(op: str, a: Any, b: Any, c: Any = None, *, fma: bool = True, **options: Any) -> Problem:
    """The problem behind `dot` and `matmul`."""
    if fma not in (True, False):
        raise InputError(f"fma must be True or False, not {quoted(fma)}")
    left, right, addend = as_source(a), as_source(b), None if c is None else as_source(c)
    batch, shape = result_shapes(op, left.values.shape, right.values.shape)
    check_size(math.prod(batch), left.values.shape[-1])
    settings = resolve([left, right] if addend is None or not addend.values.ndim else [left, right, addend], **options)
    if not fma and settings.order.name == "tensor-core":
        raise UnsupportedError("a tensor core never rounds its products, so it has no unfused form")
    task = Task(op, settings.arithmetic, settings.storage, settings.device, left.values.shape[-1])
    settings.order.check(task)
    if options.get("arithmetic") is None:
        warn_of_half_accumulator(settings.order, settings.arithmetic.format)
    left, right = left.snapshot(), right.snapshot()
    stored = settings.store(left), settings.store(right)
    terms = Products(*factors(op, *stored, batch), fused=bool(fma))
    start, start_loss = None, np.zeros(())
    if addend is not None:
        start, start_loss = _start(addend.snapshot(), settings.arithmetic, shape, batch)
    storage_error = partial(_storage_error, op, (left, right), stored, batch, start_loss)
    return Problem(settings, task, terms, start, shape, storage_error, {"fma": bool(fma)})


def _storage_error(
    op: str, given: tuple[Source, Source], stored: tuple[Array, Array], batch: Shape, of_c: Array
) -> Array:
    # (a + da)(b + db) - ab = da x stored b + a x db
    da, db = given[0].loss(stored[0]), given[1].loss(stored[1])
    pairs = ((da, stored[1]), (given[0].values, db)) if da.any() or db.any() else ()
    with np.errstate(all="ignore"):
        return sum((exact_dots(*factors(op, *pair, batch)).floats() for pair in pairs), np.zeros(batch) + of_c)


def _start(c: Source, arithmetic: Any, shape: Shape, batch: Shape) -> tuple[Array, Array]:
    """c in the arithmetic's format and spread over the batch, and what rounding it added."""
    rounded = c.store(arithmetic.format, saturate=arithmetic.saturate)
    try:
        start, loss = (np.broadcast_to(x, shape).reshape(batch) for x in (rounded, c.loss(rounded)))
    except ValueError:
        raise InputError(f"c has shape {rounded.shape}, which does not fit a result of shape {shape}") from None
    return start, loss


def dot(
    a: Any,
    b: Any,
    c: Any = None,
    *,
    fma: bool = True,
    arithmetic: Any = None,
    storage: Any = None,
    result_format: Any = None,
    order: Any = "sequential",
    device: Any = "h100",
    seed: int = 0,
) -> Result:
    """The dot product over the last axis, plus c. The other axes are a batch, and broadcast.

    With `fma`, a product that joins a running sum is not rounded first. c starts a chain, and is added
    last to a tree. The other options are `reduce`'s.
    """
    formats = {"arithmetic": arithmetic, "storage": storage, "result_format": result_format}
    return solve(product("dot", a, b, c, fma=fma, order=order, device=device, **formats), seed)


def matmul(
    a: Any,
    b: Any,
    c: Any = None,
    *,
    fma: bool = True,
    arithmetic: Any = None,
    storage: Any = None,
    result_format: Any = None,
    order: Any = "sequential",
    device: Any = "h100",
    seed: int = 0,
    progress: Callable[[float], None] | None = None,
) -> Result:
    """a @ b + c, with NumPy's rules for shapes and `dot`'s options. `progress` gets the share that is done."""
    formats = {"arithmetic": arithmetic, "storage": storage, "result_format": result_format}
    return solve(product("matmul", a, b, c, fma=fma, order=order, device=device, **formats), seed, progress)
