"""Every kind of check, by the name that the suite and recordings use for it."""

from __future__ import annotations

from collections.abc import Callable
from typing import NamedTuple

from fpsim.array.containers import Array
from fpsim.verify.backends.libraries import NumPyBackend
from fpsim.verify.checks import (
    approximations,
    arithmetic,
    atomics,
    block_scaled,
    cpu_sums,
    cublas,
    cublas_kernels,
    fitted_tables,
    hopper_samples,
    jax_scatters,
    math_functions,
    matmul_kernels,
    matrix_cores,
    ptx_samples,
    schedules,
    sums,
    tensor_cores,
    tensor_cores_v1,
    torch_cuda,
    torch_draws,
    torch_elementwise,
    trainings,
)
from fpsim.verify.checks.cases import CheckCase, Measured, Setup


class Check(NamedTuple):
    """`observe` gets a case's real outputs. `judge` returns None or a `Remark` if they pass, or else what differs."""

    observe: Callable[[NumPyBackend, CheckCase], Array | Measured]
    judge: Callable[[CheckCase, Array, Setup], str | None]


CHECKS = {
    "aten": Check(torch_cuda.observe, torch_cuda.judge),
    "draws": Check(torch_draws.observe, torch_draws.judge),
    "elementwise": Check(torch_elementwise.observe, torch_elementwise.judge),
    "torch-cpu": Check(cpu_sums.observe, cpu_sums.judge),
    "sum": Check(sums.observe, sums.judge),
    "arithmetic": Check(arithmetic.observe, arithmetic.judge),
    "distribution": Check(schedules.observe_distribution, schedules.judge_distribution),
    "completion": Check(schedules.observe_completion, schedules.judge_completion),
    "timings": Check(schedules.observe_timings, schedules.judge_timings),
    "atomics": Check(atomics.observe, atomics.judge),
    "approximation": Check(approximations.observe, approximations.judge),
    "tables": Check(fitted_tables.observe, fitted_tables.judge),
    "matmul": Check(matmul_kernels.observe, matmul_kernels.judge),
    "tensor-core": Check(tensor_cores.observe, tensor_cores.judge),
    "block-scaled": Check(block_scaled.observe, block_scaled.judge),
    "matrix-core": Check(matrix_cores.observe, matrix_cores.judge),
    "cublas-tf32": Check(tensor_cores.observe_cublas, tensor_cores.judge_cublas),
    "cublas-splits": Check(cublas.observe, cublas.judge),
    "cublas-kernels": Check(cublas_kernels.observe, cublas_kernels.judge),
    "ptx": Check(ptx_samples.observe, ptx_samples.judge),
    "hopper": Check(hopper_samples.observe, hopper_samples.judge),
    "math": Check(math_functions.observe, math_functions.judge),
    "training": Check(trainings.observe, trainings.judge),
    "jax-scatter": Check(jax_scatters.observe, jax_scatters.judge),
    "jax-timing": Check(jax_scatters.observe_timings, jax_scatters.judge_timings),
    "mma": Check(tensor_cores_v1.observe, tensor_cores_v1.judge),
}
