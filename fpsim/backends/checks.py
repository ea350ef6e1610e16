"""The kinds of check: how each gets outputs from a backend, and how it judges them against the simulator.

A case is a small JSON object from which the inputs are generated again, so a recording holds only outputs.
The meaning of a case's fields is frozen, because old recordings must keep replaying.
"""

from __future__ import annotations

import itertools
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from fpsim import limits
from fpsim.array import elementwise
from fpsim.array.containers import Array, from_bits, same_bits, spacing, to_bits
from fpsim.backends import (
    approximations,
    aten_checks,
    atomic_checks,
    block_checks,
    cublas_checks,
    matrix_core_checks,
    sample_checks,
    tensor_checks,
    torch_cpu_checks,
)
from fpsim.backends.cuda_kernels import OPERATIONS, CudaKernels
from fpsim.backends.inputs import LARGEST_INPUT, hard_values, plain_values
from fpsim.backends.libraries import DTYPES, CuPyBackend, NumPyBackend, Unavailable, device_of
from fpsim.backends.recording import Measured, whole_message
from fpsim.compute.products import dot, matmul
from fpsim.compute.reductions import reduce, reduction
from fpsim.compute.result import solver
from fpsim.errors import InputError, whole_number
from fpsim.gpu.devices import Device, as_device
from fpsim.gpu.machine.schedule import RECORDED_V100, completion_statistics
from fpsim.ieee.arithmetic import Arithmetic
from fpsim.ieee.formats import BINARY16, BINARY32, TF32, Format, as_format
from fpsim.ieee.numbers import ARITY
from fpsim.orders.registry import as_order

CheckCase = dict[str, Any]
Setup = dict[str, Any]


class Check(NamedTuple):
    """`judge` returns None or a `Remark` for a pass, and otherwise what differs."""

    observe: Callable[[NumPyBackend, CheckCase], Array | Measured]
    judge: Callable[[CheckCase, Array, Setup], str | None]


def _compare(real: Array, simulated: Any, fmt: Format) -> str | None:
    real = np.ravel(real)
    simulated = np.ravel(simulated)
    if real.shape != simulated.shape:
        raise InputError(f"it has {real.size} outputs where its case gives {simulated.size}")
    wrong = np.flatnonzero(~same_bits(real, simulated))
    if not wrong.size:
        return None
    got, want = (fmt.hex(int(to_bits(x[wrong[0]], fmt))) for x in (real, simulated))
    return f"{wrong.size} of {real.size} differ; output {wrong[0]} is really {got}, and simulated as {want}"


def _device(setup: Setup) -> Device:
    return as_device("h100") if setup["gpu"] is None else device_of(setup["gpu"])


def _sum_inputs(case: CheckCase) -> list[Array]:
    fmt = as_format(case["format"])
    count = whole_number("inputs", case["inputs"], 1, 64)
    limits.check("elements in a recorded case", count * int(np.prod(case["shape"], dtype=object)), LARGEST_INPUT)
    arrays = [plain_values(case["shape"], fmt, part, case.get("scale", 0)) for part in range(count)]
    return [np.asfortranarray(x) if case.get("fortran") else x for x in arrays]


def _observe_sum(backend: NumPyBackend, case: CheckCase) -> Array:
    fmt = as_format(case["format"])
    order = case["order"]
    spec: Any = as_order(order)

    def real(x: Array) -> Any:
        if spec.family == "gpu":
            return CudaKernels(backend).sums(x, order)[0]
        if spec.name == "sequential":
            return np.add.accumulate(x.astype(DTYPES[fmt]))[-1]
        if not isinstance(backend, CuPyBackend):
            return backend.reduce(x, case.get("op", "sum"), case.get("axis"), fmt, fmt)
        with backend.accelerator(spec.accelerator):
            # Device allocations are aligned, so a view from the second element is not.
            return backend.download(
                (backend.upload(x) if spec.aligned else backend.upload(np.append(x[:1], x))[1:]).sum()
            )

    return np.array([real(x) for x in _sum_inputs(case)])


def _judge_sum(case: CheckCase, real: Array, setup: Setup) -> str | None:
    name, _, options = case["order"].partition(":")
    if name == setup["name"]:
        version = ".".join(setup["version"].split(".")[:2])
        options = f"version={version},{options}".rstrip(",")
    try:
        order = as_order(f"{name}:{options}".rstrip(":"))
    except InputError as error:
        raise Unavailable(str(error)) from None
    common = {
        "op": case.get("op", "sum"),
        "axis": case.get("axis"),
        "arithmetic": case["format"],
        "device": _device(setup),
    }
    return _compare(
        real, [reduce(x, order=order, **common).value for x in _sum_inputs(case)], as_format(case["format"])
    )


def _operands(case: CheckCase) -> list[Array]:
    fmt = BINARY32 if case.get("op") == "convert" else as_format(case["format"])
    return [hard_values(whole_number("n", case["n"], 1, 2**20), fmt, part) for part in range(3)]


def _observe_arithmetic(backend: NumPyBackend, case: CheckCase) -> Array:
    if "op" not in case:
        return CudaKernels(backend).arithmetic(_operands(case), case["rounding"])
    return backend.elementwise(case["op"], _operands(case)[: ARITY[case["op"]]], as_format(case["format"]))


def _judge_arithmetic(case: CheckCase, real: Array, setup: Setup) -> str | None:
    arithmetic = Arithmetic(case["format"], case.get("rounding", "nearest-even"))
    operands = _operands(case)
    functions = {**{op: getattr(elementwise, op) for op in OPERATIONS}, "convert": elementwise.quantize}
    ops = [case["op"]] if "op" in case else OPERATIONS
    return _compare(
        real, [functions[op](*operands[: ARITY[op]], arithmetic=arithmetic) for op in ops], arithmetic.format
    )


def _run_input(case: CheckCase) -> Array:
    """Sorted values carry the running sum far from zero only if they arrive roughly in launch order.

    So the spread of their sums tells a GPU's schedule from a uniform shuffle, which that of mixed values cannot.
    """
    values = plain_values([case["n"]], BINARY32, 0)
    return np.sort(values) if case.get("sorted") else values


def _simulated_runs(case: CheckCase, setup: Setup) -> Any:
    problem = reduction(_run_input(case), order=case["order"], device=_device(setup))
    run = solver(problem)
    return (run(seed) for seed in range(whole_number("runs", case["runs"], 2, 1000)))


def _observe_runs(backend: NumPyBackend, case: CheckCase) -> tuple[Array, Array]:
    return CudaKernels(backend).sums(_run_input(case), case["order"], case["runs"])


def _judge_distribution(case: CheckCase, real: Array, setup: Setup) -> str | None:
    """The two spreads are within a factor of 4, and the two means within 3 deviations."""
    if len(real) != case["runs"]:
        raise InputError(f"it has {len(real)} outputs where its case gives {case['runs']}")
    simulated = np.array([result.value for result in _simulated_runs(case, setup)], dtype=np.float64)
    ulp = float(spacing(simulated, BINARY32).max())
    with np.errstate(all="ignore"):
        means, spreads = zip(*((x.mean(), x.std()) for x in (real.astype(np.float64), simulated)), strict=True)
    if max(spreads) <= 4 * min(spreads) + ulp / 4 and abs(means[0] - means[1]) <= 3 * max(spreads) + ulp:
        return None
    return (
        f"really {means[0]:.9g} with deviation {spreads[0]:.2g}, and simulated as {means[1]:.9g} with {spreads[1]:.2g}"
    )


def _observe_completion(backend: NumPyBackend, case: CheckCase) -> Measured:
    """Reading clocks slows a block, so the runs that are judged are apart from those that are timed."""
    orders = _observe_runs(backend, case)[1]
    evidence = {"order": orders}
    try:
        evidence |= CudaKernels(backend).timed_blocks(_run_input(case), case["order"], case["runs"])
    except Exception as error:  # The orders stand without their timings.
        evidence["timing_error"] = np.array(whole_message(error))
    # The first run also pays for compiling and for cold caches.
    return Measured(np.array(list(completion_statistics(orders[1:]).values())), lambda: evidence)


def _judge_completion(case: CheckCase, real: Array, setup: Setup) -> str | None:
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


def _observe_atomics(backend: NumPyBackend, case: CheckCase) -> Array:
    operands = atomic_checks.operands(case)
    fmt = as_format(case["format"])
    return CudaKernels(backend).atomics(*operands, fmt, case["space"], atomic_checks.THREADS)


def _judge_atomics(case: CheckCase, real: Array, setup: Setup) -> str | None:
    fmt = as_format(case["format"])
    return _compare(from_bits(real, fmt), atomic_checks.simulated(case), fmt)


def _matrices(case: CheckCase) -> tuple[Array, Array]:
    rows, depth, columns = (whole_number("a size", size, 1, 1024) for size in case["shape"])
    return plain_values([rows, depth], BINARY32, 0), plain_values([depth, columns], BINARY32, 1)


def _judge_matmul(case: CheckCase, real: Array, setup: Setup) -> str | None:
    a, b = _matrices(case)
    spec = as_order(case["order"])
    if not spec.seeded:
        return _compare(real, matmul(a, b, order=spec, fma=case["fma"]).value, BINARY32)
    # Whatever the schedule, each output must be its slices' sums in some order.
    span = -(-len(b) // whole_number("splits", getattr(spec, "splits", 0), 1, 5))
    slices = [matmul(a[:, k : k + span], b[k : k + span], fma=case["fma"]).value for k in range(0, len(b), span)]
    possible = np.array([reduce(np.array(order), axis=0).value.ravel() for order in itertools.permutations(slices)])
    return _compare(real, np.where((possible == real.ravel()).any(axis=0), real.ravel(), possible[0]), BINARY32)


def _tiles(case: CheckCase) -> tuple[Array, Array, Array, Format]:
    """The inputs of version 1's "mma" check: whole tiles for one instruction."""
    storage = as_format(case["storage"])
    tiles = whole_number("tiles", case["tiles"], 1, 1000)
    rows = 16
    columns = 16 if storage == BINARY16 else 8
    depth = 8 if storage == TF32 else 256 // storage.width
    scale = {"ordinary": 1, "tiny": storage.min_exponent // (2 if storage.exponent_bits == 8 else 1) - 1, "special": 1}[
        case["data"]
    ]
    a, b = (plain_values([tiles, size, depth], storage, part, scale) for part, size in enumerate((rows, columns)))
    c = plain_values([tiles, rows, columns], BINARY32, 2, 2 * scale)
    if case["data"] == "special":
        a[:, :, 0], b[:, :, 0] = (
            hard_values(x[:, :, 0].size, storage, 3 + i).reshape(tiles, -1) for i, x in enumerate((a, b))
        )
        a[:, ::4] = -0.0
        c = hard_values(c.size, BINARY32, 5).reshape(c.shape)
    return a, b, c, storage


def _replayed_only(backend: NumPyBackend, case: CheckCase) -> Array:
    raise Unavailable("this check is kept only to replay old recordings")


def _judge_mma(case: CheckCase, real: Array, setup: Setup) -> str | None:
    a, b, c, storage = _tiles(case)
    options: dict[str, Any] = {
        "storage": storage,
        "arithmetic": BINARY32,
        "order": "tensor-core:instruction=mma",
        "device": _device(setup),
    }
    return _compare(real, dot(a[:, :, None], b[:, None], c, **options).value, BINARY32)


def _judge_tensor_core(case: CheckCase, real: Array, setup: Setup) -> str | None:
    return _compare(real, tensor_checks.simulated(case, _device(setup)), as_format(case["output"]))


def _judge_block_scaled(case: CheckCase, real: Array, setup: Setup) -> str | None:
    return _compare(real, block_checks.simulated(case, _device(setup)), BINARY32)


def _judge_matrix_core(case: CheckCase, real: Array, setup: Setup) -> str | None:
    return _compare(real, matrix_core_checks.simulated(case, matrix_core_checks.device_of(setup["gpu"])), BINARY32)


def _judge_cublas(case: CheckCase, real: Array, setup: Setup) -> str | None:
    return _compare(real, tensor_checks.simulated_cublas(case, _device(setup)), BINARY32)


def _judge_aten(case: CheckCase, recorded: Array, setup: Setup) -> str | None:
    tables, real = aten_checks.split(case, recorded)

    def difference(fma: bool) -> str | None:
        simulated = aten_checks.simulated(case, tables, setup["version"], _device(setup), fma)
        return _compare(real, simulated, as_format(real.dtype))

    found = difference(fma=True)
    return f"{found}; torch:fma=false matches" if found and not difference(fma=False) else found


def _judge_torch_cpu(case: CheckCase, real: Array, setup: Setup) -> str | None:
    return _compare(real, torch_cpu_checks.simulated(case, setup["machine"]), as_format(case["format"]))


def _judge_sample(case: CheckCase, real: Array, setup: Setup) -> str | None:
    expected = sample_checks.expected(case, real)
    return _compare(real, expected, as_format(expected.dtype))


CHECKS = {
    "aten": Check(aten_checks.observe, _judge_aten),
    "torch-cpu": Check(torch_cpu_checks.observe, _judge_torch_cpu),
    "sum": Check(_observe_sum, _judge_sum),
    "arithmetic": Check(_observe_arithmetic, _judge_arithmetic),
    "distribution": Check(lambda backend, case: _observe_runs(backend, case)[0], _judge_distribution),
    "completion": Check(_observe_completion, _judge_completion),
    "atomics": Check(_observe_atomics, _judge_atomics),
    "approximation": Check(approximations.observe, approximations.judge),
    "matmul": Check(
        lambda backend, case: CudaKernels(backend).matmul(*_matrices(case), case["order"], case["fma"]), _judge_matmul
    ),
    "tensor-core": Check(tensor_checks.observe, _judge_tensor_core),
    "block-scaled": Check(block_checks.observe, _judge_block_scaled),
    "matrix-core": Check(matrix_core_checks.observe, _judge_matrix_core),
    "cublas-tf32": Check(tensor_checks.observe_cublas, _judge_cublas),
    "cublas-splits": Check(
        cublas_checks.observe, lambda case, real, setup: cublas_checks.judge(case, real, _device(setup))
    ),
    "ptx": Check(sample_checks.observe, _judge_sample),
    "mma": Check(_replayed_only, _judge_mma),
}
