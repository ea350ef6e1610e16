"""The checks of the scheduler, over many runs of one kernel: how its sums spread, and how its blocks finish."""

from __future__ import annotations

import itertools
from functools import partial
from typing import Any

import numpy as np

from fpsim.array.containers import Array, spacing
from fpsim.compute.reductions import reduction
from fpsim.compute.result import solve
from fpsim.errors import whole_number
from fpsim.gpu.machine.schedule import RECORDED_V100, completion_statistics
from fpsim.ieee.formats import BINARY32
from fpsim.verify.backends.cuda_kernels import CudaKernels
from fpsim.verify.backends.libraries import NumPyBackend, Unavailable
from fpsim.verify.checks.cases import CheckCase, Measured, Setup, check_count, recorded_device
from fpsim.verify.checks.inputs import LARGEST_INPUT, plain_values


def run_input(case: CheckCase) -> Array:
    """Sorted values carry the running sum far from zero only if they arrive roughly in launch order.

    So the spread of their sums tells a GPU's schedule from a uniform shuffle, which that of mixed values cannot.
    """
    values = plain_values([case["n"]], BINARY32, 0)
    return np.sort(values) if case.get("sorted") else values


def _simulated_runs(case: CheckCase, setup: Setup) -> Any:
    problem = reduction(run_input(case), order=case["order"], device=recorded_device(setup))
    run = partial(solve, problem, cache={})
    return (run(seed) for seed in range(whole_number("runs", case["runs"], 2, 1000)))


def _observe_runs(backend: NumPyBackend, case: CheckCase) -> tuple[Array, Array]:
    return CudaKernels(backend).sums(run_input(case), case["order"], case["runs"])


def observe_distribution(backend: NumPyBackend, case: CheckCase) -> Array:
    return _observe_runs(backend, case)[0]


def judge_distribution(case: CheckCase, real: Array, setup: Setup) -> str | None:
    """The two spreads are within a factor of 4, and the two means within 3 deviations."""
    check_count(real, case["runs"])
    simulated = np.array([result.value for result in _simulated_runs(case, setup)], dtype=np.float64)
    ulp = float(spacing(simulated, BINARY32).max())
    with np.errstate(all="ignore"):
        means, spreads = zip(*((x.mean(), x.std()) for x in (real.astype(np.float64), simulated)), strict=True)
    if max(spreads) <= 4 * min(spreads) + ulp / 4 and abs(means[0] - means[1]) <= 3 * max(spreads) + ulp:
        return None
    return (
        f"really {means[0]:.9g} with deviation {spreads[0]:.2g}, and simulated as {means[1]:.9g} with {spreads[1]:.2g}"
    )


def _statistics(orders: Array) -> Array:
    """The first run is left out, because it also pays for cold caches."""
    return np.array(list(completion_statistics(orders[1:]).values()))


def observe_completion(backend: NumPyBackend, case: CheckCase) -> Measured:
    orders = _observe_runs(backend, case)[1]
    return Measured(_statistics(orders), {"order": orders})


def judge_completion(case: CheckCase, real: Array, setup: Setup) -> str | None:
    """Each statistic is within 20% of the real one, and the correlation within 0.005."""
    whole_number("n", case["n"], 2048, LARGEST_INPUT)
    runs = itertools.islice(_simulated_runs(case, setup), 10)
    simulated = completion_statistics(np.array([result.schedule.block_order for result in runs]))
    misses = [
        f"{name} is really {value:.4g}, and simulated as {simulated[name]:.4g}"
        for name, value in zip(RECORDED_V100, real.tolist(), strict=True)
        if not abs(simulated[name] - value) <= (0.005 if name == "correlation" else 0.2 * value)
    ]
    return "; ".join(misses) or None


def observe_timings(backend: NumPyBackend, case: CheckCase) -> Measured:
    """Further runs, in which each block also reads its SM and its clocks."""
    timed = CudaKernels(backend).timed_blocks(run_input(case), case["order"], case["runs"])
    return Measured(_statistics(timed["timed_order"]), timed)


def judge_timings(case: CheckCase, real: Array, setup: Setup) -> str | None:
    raise Unavailable("measured only as evidence, because reading the clocks slows a block")
