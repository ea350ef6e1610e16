"""var and std: the reduction kernel, carrying Welford's moments."""

from __future__ import annotations

import numpy as np

from fpsim.array.adders.calculator import values_of
from fpsim.array.containers import Array
from fpsim.orders.libraries.aten.context import KernelContext
from fpsim.orders.libraries.aten.iteration import Axes, Iteration, reduced_axes
from fpsim.orders.libraries.aten.moments import Welford, unpacked
from fpsim.orders.libraries.aten.reduction import Tuning, plan_for, reduce_items

# Moments take more registers than sums do, so a thread keeps fewer.
TUNING = Tuning(accumulators=2, vector=2)


def _variances(launch: KernelContext, x: Array, axis: Axes, ddof: float) -> Array:
    iteration = Iteration(launch.layout(x), reduced_axes(axis, x.ndim), launch.offset)
    iteration.check(launch.call.storage)
    shape = [x.shape[kept] for kept in iteration.kept_axes]
    if not x.size:
        return launch.constant(np.full(shape, np.nan))
    items = launch.load(x).transpose(*iteration.reading_order, *iteration.kept_axes).reshape(iteration.terms, -1)
    plan = plan_for(iteration, TUNING, launch.call.device)
    moments = unpacked(reduce_items(Welford(launch), items, iteration, plan))
    freedom = launch.apply("sub", moments.n, launch.constant(ddof))
    divisor = np.where(values_of(freedom) > 0, freedom, launch.constant(0))
    return launch.apply("div", moments.squares, divisor).reshape(shape)


def var(launch: KernelContext, x: Array, axis: Axes = None, ddof: float = 0) -> Array:
    return launch.store(_variances(launch, x, axis, ddof))


def std(launch: KernelContext, x: Array, axis: Axes = None, ddof: float = 0) -> Array:
    return launch.store(launch.apply("sqrt", _variances(launch, x, axis, ddof)))
