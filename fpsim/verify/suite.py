"""Everything that `fpsim verify` checks: for each backend, the lines of its report and the cases behind each.

A kind of check with many cases lists them in its own file of `checks/`.
"""

from __future__ import annotations

from collections.abc import Iterable
from enum import IntEnum, auto
from typing import Any, NamedTuple

from fpsim.verify.backends.cuda_kernels import PTX_ROUNDINGS
from fpsim.verify.checks import (
    atomics,
    block_scaled,
    cpu_sums,
    cublas,
    cublas_kernels,
    fitted_tables,
    hopper_samples,
    jax_scatters,
    math_functions,
    matrix_cores,
    ptx_samples,
    tensor_cores,
    torch_cuda,
    torch_draws,
    torch_elementwise,
    trainings,
)
from fpsim.verify.checks.approximations import PUBLISHED, TABLES
from fpsim.verify.checks.cases import CheckCase


class Stage(IntEnum):
    """When an entry is measured. The most valuable go first, so that a run that is cut short has those."""

    # What a GPU's own units and scheduler do, which no source code tells.
    HARDWARE = auto()
    # The kernels of PyTorch, CuPy, cuBLAS and JAX.
    LIBRARIES = auto()
    # These wait for an instruction that runs asynchronously, so they are the likeliest to hang and cost time.
    NATIVE_CORES = auto()
    # Our own kernels, whose results follow from the above, and the bulky timings of blocks.
    OWN_KERNELS = auto()
    # What any machine can measure.
    CPU = auto()


class Entry(NamedTuple):
    """One line of the report: a kind of check, and the cases that must all pass."""

    title: str
    check: str
    cases: list[CheckCase]
    stage: Stage = Stage.CPU


def _entries(stage: Stage, check: str, titled: dict[str, list[CheckCase]]) -> list[Entry]:
    return [Entry(title, check, cases, stage) for title, cases in titled.items()]


def _sums(order: str, sizes: tuple[Any, ...], fmt: str = "binary32", **more: Any) -> list[CheckCase]:
    """Several inputs at each size, because one sum can match by luck."""
    shapes = [list(size) if isinstance(size, tuple) else [size] for size in sizes]
    return [{"order": order, "format": fmt, "shape": s, "inputs": 8 if s[0] < 10**6 else 2, **more} for s in shapes]


def _arithmetic(formats: tuple[str, ...], ops: tuple[str, ...]) -> list[CheckCase]:
    return [{"format": fmt, "op": op, "n": 128} for fmt in formats for op in ops]


def _tables(ops: Iterable[str], inputs: str = "exhaustive") -> list[CheckCase]:
    return [{"op": op, "inputs": inputs} for op in ops]


_NUMPY_FORMATS = ("binary16", "binary32", "binary64")
_GPU_SIZES = (1, 33, 127, 128, 1000, 4096, 8192, 20_011, 300_007, 3_000_017)
# Past the largest grid that CUB or PyTorch launches on any modelled device.
_PAST_THE_CAP = 30_000_001
_CUPY_ROWS = tuple((8, n) for n in (15, 16, 17, 512, 513, 4096, 9001, 70_003))
_SUBNORMAL = -126
_BLOCK_RUNS = {
    threads: {"order": f"block:threads={threads}", "n": n, "runs": 30}
    for threads, n in ((64, 500_000), (128, 1_000_000), (256, 2_000_000), (1024, 4_000_000))
}

_NUMPY_ARITHMETIC = _arithmetic(_NUMPY_FORMATS, ("add", "sub", "mul", "div", "sqrt", "convert"))
_NUMPY_SUMS = {
    "a loop (add.accumulate)": [case for fmt in _NUMPY_FORMATS for case in _sums("sequential", (3000,), fmt)],
    **{f"sum, {fmt}": _sums("numpy", (7, 100, 1000, 8193, 100_003), fmt) for fmt in _NUMPY_FORMATS},
    "sum and mean along an axis": [
        case
        for axis, fortran in ((0, False), (1, False), (0, True), (None, True))
        for op, fmt in (("sum", "binary32"), ("mean", "binary16"))
        for shape in [(3, 9000) if axis == 1 else (9000, 3)]
        for case in _sums("numpy", (shape,), fmt, op=op, axis=axis, fortran=fortran, inputs=2)
    ],
}
_COMPLETIONS = {f"block completion order, {threads} threads": [case] for threads, case in _BLOCK_RUNS.items()}
_APPROXIMATIONS = {
    **{f"{op}.approx, by its published hash": _tables([op]) for op in PUBLISHED},
    **{f"{op}.approx": _tables([op]) for op in TABLES if op not in (*PUBLISHED, "tanh")},
    "approximate instructions, across the format": _tables((op for op in TABLES if op != "tanh"), "sample"),
    "tanh.approx": _tables(["tanh"]) + _tables(["tanh"], "sample"),
}
_CUPY_SUMS = {
    "cupy.sum": _sums("cupy", _GPU_SIZES) + _sums("cupy", (5000,), scale=_SUBNORMAL),
    "cupy.sum past the grid cap": _sums("cupy", (_PAST_THE_CAP,)),
    "cupy.sum, unaligned": _sums("cupy:aligned=false", (8192, 300_007)),
    # A thread, a warp, a block and several blocks for each row, and rows that start off a vector's alignment.
    "cupy.sum of rows": _sums("cupy", _CUPY_ROWS, axis=1, inputs=2)
    + _sums("cupy", ((4099, 5),), axis=0, fortran=True, inputs=2),
    "cupy.sum across rows": _sums("cupy", ((5, 70), (1000, 3), (1000, 12), (1000, 70)), axis=0, inputs=2)
    + _sums("cupy", ((9, 300, 5),), axis=1, inputs=2)
    + _sums("cupy", ((30, 5, 40),), axis=[0, 2], fortran=True, inputs=2)
    + _sums("cupy:accelerator=none", ((5, 1000),), axis=1, inputs=2),
    "cupy.sum, no accelerator": _sums("cupy:accelerator=none", (3, 100, 20_011))
    + _sums("cupy:accelerator=none", (5000,), scale=_SUBNORMAL + 2),
}
_CUDA_ARITHMETIC = [{"format": "binary32", "rounding": mode, "n": 256} for mode in PTX_ROUNDINGS]
_KERNEL_SUMS = {
    "warp, with flushing atomics": _sums("warp", (33, 20_011)) + _sums("warp", (5000,), scale=_SUBNORMAL),
    "two-pass": _sums("two-pass", (33, 300_007)) + _sums("two-pass:threads=96", (20_011,)),
    # The atomics of two blocks give the same sum in either order.
    "grid-stride": _sums("grid-stride:blocks=2,threads=96", (33, 5003))
    + _sums("grid-stride:blocks=70,threads=64,deterministic=true", (20_011,))
    + _sums("grid-stride:deterministic=true", (300_007,)),
}
_DISTRIBUTIONS = {
    f"{order}, by distribution": [{"order": order, "n": 2_000_000, "runs": 100, "sorted": True}]
    for order in ("random", "atomic", "block")
}
_KERNEL_PRODUCTS: dict[str, list[CheckCase]] = {
    "tiled": [{"order": "tiled", "shape": [19, 100, 21], "fma": fma} for fma in (True, False)],
    "split-k": [{"order": f"split-k{end}", "shape": [19, 150, 21], "fma": True} for end in ("", ":deterministic=true")],
}
_TORCH_ARITHMETIC = _arithmetic(("bfloat16", "binary16"), ("add", "sub", "mul", "div", "convert"))

SUITE = {
    "numpy": [Entry("arithmetic and casts", "arithmetic", _NUMPY_ARITHMETIC), *_entries(Stage.CPU, "sum", _NUMPY_SUMS)],
    "cupy": [
        *_entries(Stage.HARDWARE, "tensor-core", tensor_cores.MMA_ENTRIES),
        *_entries(Stage.HARDWARE, "completion", _COMPLETIONS),
        *_entries(Stage.HARDWARE, "atomics", atomics.ENTRIES),
        *_entries(Stage.HARDWARE, "ptx", ptx_samples.ENTRIES),
        *_entries(Stage.HARDWARE, "tables", fitted_tables.ENTRIES),
        *_entries(Stage.HARDWARE, "approximation", _APPROXIMATIONS),
        Entry("cuBLAS's rounding to tf32", "cublas-tf32", [{"n": 512}], Stage.LIBRARIES),
        *_entries(Stage.LIBRARIES, "cublas-splits", cublas.CUPY_ENTRIES),
        *_entries(Stage.LIBRARIES, "sum", _CUPY_SUMS),
        *_entries(Stage.NATIVE_CORES, "tensor-core", tensor_cores.NATIVE_ENTRIES),
        *_entries(Stage.NATIVE_CORES, "hopper", hopper_samples.ENTRIES),
        Entry("arithmetic in four modes", "arithmetic", _CUDA_ARITHMETIC, Stage.OWN_KERNELS),
        *_entries(Stage.OWN_KERNELS, "math", math_functions.ENTRIES),
        *_entries(Stage.OWN_KERNELS, "sum", _KERNEL_SUMS),
        *_entries(Stage.OWN_KERNELS, "distribution", _DISTRIBUTIONS),
        *_entries(Stage.OWN_KERNELS, "matmul", _KERNEL_PRODUCTS),
        Entry("the SMs and clocks of blocks", "timings", list(_BLOCK_RUNS.values()), Stage.OWN_KERNELS),
    ],
    "rocm": _entries(Stage.HARDWARE, "matrix-core", matrix_cores.ENTRIES),
    "torch": [
        Entry("torch.sum on CUDA", "sum", _sums("torch", (*_GPU_SIZES, _PAST_THE_CAP)), Stage.LIBRARIES),
        *_entries(Stage.LIBRARIES, "aten", {f"{title}, on CUDA": cases for title, cases in torch_cuda.ENTRIES.items()}),
        *_entries(Stage.LIBRARIES, "draws", torch_draws.ENTRIES),
        *_entries(Stage.LIBRARIES, "elementwise", torch_elementwise.ENTRIES),
        *_entries(Stage.LIBRARIES, "cublas-splits", cublas.TORCH_ENTRIES),
        *_entries(Stage.LIBRARIES, "cublas-kernels", cublas_kernels.ENTRIES),
        *_entries(Stage.LIBRARIES, "block-scaled", block_scaled.ENTRIES),
        *_entries(Stage.LIBRARIES, "training", trainings.GPU_ENTRIES),
        Entry("CPU arithmetic and casts", "arithmetic", _TORCH_ARITHMETIC),
        *_entries(Stage.CPU, "torch-cpu", cpu_sums.ENTRIES),
        *_entries(Stage.CPU, "training", trainings.CPU_ENTRIES),
    ],
    "jax": [
        *_entries(Stage.LIBRARIES, "jax-scatter", jax_scatters.GPU_ENTRIES),
        *_entries(Stage.LIBRARIES, "jax-timing", jax_scatters.TIMING_ENTRIES),
        *_entries(Stage.CPU, "jax-scatter", jax_scatters.CPU_ENTRIES),
    ],
}
