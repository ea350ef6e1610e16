"""The check of the orders `tiled` and `split-k` against their CUDA kernels."""

from __future__ import annotations

import itertools

import numpy as np

from fpsim.array.containers import Array
from fpsim.compute.reductions import matmul, reduce
from fpsim.errors import whole_number
from fpsim.ieee.formats import BINARY32
from fpsim.orders.registry import as_order
from fpsim.verify.backends.cuda_kernels import CudaKernels
from fpsim.verify.backends.libraries import NumPyBackend
from fpsim.verify.checks.cases import CheckCase, Setup, compare
from fpsim.verify.checks.inputs import plain_values


def _matrices(case: CheckCase) -> tuple[Array, Array]:
    rows, depth, columns = (whole_number("a size", size, 1, 1024) for size in case["shape"])
    return plain_values([rows, depth], BINARY32, 0), plain_values([depth, columns], BINARY32, 1)


def observe(backend: NumPyBackend, case: CheckCase) -> Array:
    return CudaKernels(backend).matmul(*_matrices(case), case["order"], case["fma"])


def judge(case: CheckCase, real: Array, setup: Setup) -> str | None:
    a, b = _matrices(case)
    spec = as_order(case["order"])
    if not spec.seeded:
        return compare(real, matmul(a, b, order=spec, fma=case["fma"]).value, BINARY32)
    # Whatever the schedule, each output must be its slices' sums in some order.
    span = -(-len(b) // whole_number("splits", getattr(spec, "splits", 0), 1, 5))
    slices = [matmul(a[:, k : k + span], b[k : k + span], fma=case["fma"]).value for k in range(0, len(b), span)]
    possible = np.array([reduce(np.array(order), axis=0).value.ravel() for order in itertools.permutations(slices)])
    return compare(real, np.where((possible == real.ravel()).any(axis=0), real.ravel(), possible[0]), BINARY32)
