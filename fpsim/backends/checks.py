"""The kinds of check, by the names that recordings use. Each gets outputs from a backend, and judges them."""

from __future__ import annotations

from collections.abc import Callable
from typing import NamedTuple

from fpsim.array.containers import Array
from fpsim.backends import (
    approximations,
    arithmetic_checks,
    aten_checks,
    atomic_checks,
    block_checks,
    cublas_checks,
    matmul_checks,
    matrix_core_checks,
    mma_checks,
    sample_checks,
    schedule_checks,
    sum_checks,
    tensor_checks,
    torch_cpu_checks,
)
from fpsim.backends.cases import CheckCase, Setup
from fpsim.backends.libraries import NumPyBackend
from fpsim.backends.recording import Measured


class Check(NamedTuple):
    """`judge` returns None or a `Remark` for a pass, and otherwise what differs."""

    observe: Callable[[NumPyBackend, CheckCase], Array | Measured]
    judge: Callable[[CheckCase, Array, Setup], str | None]


CHECKS = {
    "aten": Check(aten_checks.observe, aten_checks.judge),
    "torch-cpu": Check(torch_cpu_checks.observe, torch_cpu_checks.judge),
    "sum": Check(sum_checks.observe, sum_checks.judge),
    "arithmetic": Check(arithmetic_checks.observe, arithmetic_checks.judge),
    "distribution": Check(schedule_checks.observe_distribution, schedule_checks.judge_distribution),
    "completion": Check(schedule_checks.observe_completion, schedule_checks.judge_completion),
    "timings": Check(schedule_checks.observe_timings, schedule_checks.judge_timings),
    "atomics": Check(atomic_checks.observe, atomic_checks.judge),
    "approximation": Check(approximations.observe, approximations.judge),
    "matmul": Check(matmul_checks.observe, matmul_checks.judge),
    "tensor-core": Check(tensor_checks.observe, tensor_checks.judge),
    "block-scaled": Check(block_checks.observe, block_checks.judge),
    "matrix-core": Check(matrix_core_checks.observe, matrix_core_checks.judge),
    "cublas-tf32": Check(tensor_checks.observe_cublas, tensor_checks.judge_cublas),
    "cublas-splits": Check(cublas_checks.observe, cublas_checks.judge),
    "ptx": Check(sample_checks.observe, sample_checks.judge),
    "mma": Check(mma_checks.observe, mma_checks.judge),
}
