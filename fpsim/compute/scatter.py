"""`scatter_add`: the atomics behind index_add, histograms and embedding gradients."""

from __future__ import annotations

from typing import Any

from fpsim.compute.operations.scatter import ScatterAdd
from fpsim.compute.result import Result, solve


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
    return solve(ScatterAdd.prepare(values, index, size=size, order=order, device=device, **formats), seed)
