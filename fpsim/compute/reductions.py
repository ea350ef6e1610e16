"""The public functions whose outputs are sums: `reduce`, `trace`, `dot`, `matmul` and `scatter_add`.

Each prepares its operation, which is a class in operations/, and solves that under the seed.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np

from fpsim import limits, rng
from fpsim.array.intake.foreign_arrays import as_source
from fpsim.compute.attribution import tree_of
from fpsim.compute.operations.array_sum import Sum, arranged
from fpsim.compute.operations.dot_product import Dot
from fpsim.compute.operations.matrix_product import Matmul
from fpsim.compute.operations.registry import OPERATIONS
from fpsim.compute.operations.scatter import ScatterAdd
from fpsim.compute.result import Result, solve
from fpsim.errors import unknown
from fpsim.trees.tree import Tree

REDUCTIONS = {name: cls for name, cls in OPERATIONS.items() if issubclass(cls, Sum)}


def reduction(values: Any, *, op: str = "sum", **options: Any) -> Sum:
    """The operation behind `reduce`."""
    if not isinstance(op, str) or op not in REDUCTIONS:
        raise unknown("op", op, REDUCTIONS)
    return REDUCTIONS[op].prepare(values, **options)


def reduce(
    values: Any,
    *,
    op: str = "sum",
    axis: int | tuple[int, ...] | None = None,
    arithmetic: Any = None,
    storage: Any = None,
    result_format: Any = None,
    order: Any = "sequential",
    device: Any = "h100",
    seed: int = 0,
) -> Result:
    """The sum or mean of an array, or along some of its axes, added in `order`.

    Inputs are rounded once into `storage`, each addition rounds in `arithmetic`, and the answer is rounded into
    `result_format`. `seed` picks the GPU schedule, the shuffle and the stochastic roundings.

    `values` is a list or any library's array, `op` is "sum" or "mean", and `axis` is None, an int or a tuple. `order`
    is a name such as "random" or "simd:lanes=8", or a Tree. `device` is the simulated GPU, by name or as a Device.

    Returns a Result, with the `value`, the `exact` answer and the `error`. Raises InputError for a bad argument or an
    input past the size limits, and UnsupportedError if the order has no model of this sum.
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
    """The tree of additions that `reduce` follows for the same arguments. Leaf i is `values.flat[i]`.

    `arithmetic`, `storage`, `result_format`, `order`, `device` and `seed` are as for `reduce`.

    Returns a Tree. Raises InputError for an order that has none, such as "kahan", and as `reduce` does.
    """
    source = as_source(values)
    limits.check("terms for a tree", source.values.size, limits.TREE_LEAVES)
    formats = {"arithmetic": arithmetic, "storage": storage, "result_format": result_format}
    operation = reduction(source, order=order, device=device, **formats)
    positions = np.arange(operation.task.n, dtype=np.int32).reshape(source.values.shape)
    return tree_of(operation, rng.check_seed(seed), arranged(positions, operation.settings, source.layout, None))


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

    With `fma`, a product that joins a running sum is not rounded first. c starts a chain, and is added last to a tree.
    `arithmetic`, `storage`, `result_format`, `order`, `device` and `seed` are as for `reduce`.

    Returns a Result. Raises InputError if the shapes of `a`, `b` and `c` do not fit, and as `reduce` does.
    """
    formats = {"arithmetic": arithmetic, "storage": storage, "result_format": result_format}
    return solve(Dot.prepare(a, b, c, fma=fma, order=order, device=device, **formats), seed)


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
    """a @ b + c, with NumPy's rules for shapes and `dot`'s options. `progress` gets the share that is done.

    `fma` and `c` are as for `dot`. `arithmetic`, `storage`, `result_format`, `order`, `device` and `seed` are as for
    `reduce`.

    Returns a Result. Raises InputError if the shapes do not fit, and as `reduce` does.
    """
    formats = {"arithmetic": arithmetic, "storage": storage, "result_format": result_format}
    return solve(Matmul.prepare(a, b, c, fma=fma, order=order, device=device, **formats), seed, progress)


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

    "atomic" and "random" make one atomic add an element, as warps finish, and "warp" makes them in launch order. Any
    other order adds up each bin's own rows; "sequential" is `numpy.add.at`.

    `arithmetic`, `storage`, `result_format`, `order`, `device` and `seed` are as for `reduce`.

    Returns a Result with a row for each bin. Raises InputError for an index outside the bins, and as `reduce` does.
    """
    formats = {"arithmetic": arithmetic, "storage": storage, "result_format": result_format}
    return solve(ScatterAdd.prepare(values, index, size=size, order=order, device=device, **formats), seed)
