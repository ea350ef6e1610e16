"""The fixed suite that `fpsim verify` runs on each backend, and the order in which it is measured."""

from __future__ import annotations

from collections.abc import Iterable
from enum import IntEnum, auto
from typing import Any, NamedTuple

from fpsim.verify.backends.cuda_kernels import PTX_ROUNDINGS
from fpsim.verify.checks.approximations import PUBLISHED, TABLES
from fpsim.verify.checks.aten import ENTRIES as ATEN_ENTRIES
from fpsim.verify.checks.atomics import SPACES
from fpsim.verify.checks.block_scaled import ENTRIES as BLOCK_ENTRIES
from fpsim.verify.checks.cases import CheckCase
from fpsim.verify.checks.cpu_sums import ENTRIES as TORCH_CPU_ENTRIES
from fpsim.verify.checks.cublas import CUPY_ENTRIES as CUPY_SPLITS
from fpsim.verify.checks.cublas import TORCH_ENTRIES as TORCH_SPLITS
from fpsim.verify.checks.matrix_cores import ENTRIES as MATRIX_CORE_ENTRIES
from fpsim.verify.checks.ptx_samples import ENTRIES as SAMPLE_ENTRIES
from fpsim.verify.checks.tensor_cores import MMA_ENTRIES, NATIVE_ENTRIES


class Stage(IntEnum):
    """When an entry is measured. The most valuable go first, so that a run that is cut short has those."""

    # What a GPU's own units and scheduler do, which no source code tells.
    HARDWARE = auto()
    # The kernels of PyTorch, CuPy and cuBLAS.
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


def _staged(stage: Stage, *entries: Entry) -> list[Entry]:
    return [entry._replace(stage=stage) for entry in entries]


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
_SUBNORMAL = -126
_BLOCK_RUNS = {
    threads: {"order": f"block:threads={threads}", "n": n, "runs": 30}
    for threads, n in ((64, 500_000), (128, 1_000_000), (256, 2_000_000), (1024, 4_000_000))
}


SUITE = {
    "numpy": [
        Entry(
            "arithmetic and casts",
            "arithmetic",
            _arithmetic(_NUMPY_FORMATS, ("add", "sub", "mul", "div", "sqrt", "convert")),
        ),
        Entry(
            "a loop (add.accumulate)", "sum", [c for fmt in _NUMPY_FORMATS for c in _sums("sequential", (3000,), fmt)]
        ),
        *(Entry(f"sum, {fmt}", "sum", _sums("numpy", (7, 100, 1000, 8193, 100_003), fmt)) for fmt in _NUMPY_FORMATS),
        Entry(
            "sum and mean along an axis",
            "sum",
            [
                case
                for axis, fortran in ((0, False), (1, False), (0, True), (None, True))
                for op, fmt in (("sum", "binary32"), ("mean", "binary16"))
                for case in _sums(
                    "numpy", ((3, 9000) if axis == 1 else (9000, 3),), fmt, op=op, axis=axis, fortran=fortran, inputs=2
                )
            ],
        ),
    ],
    "cupy": [
        *_staged(
            Stage.HARDWARE,
            *(Entry(title, "tensor-core", cases) for title, cases in MMA_ENTRIES.items()),
            *(
                Entry(f"block completion order, {threads} threads", "completion", [case])
                for threads, case in _BLOCK_RUNS.items()
            ),
            *(
                Entry(f"{fmt} atomics in {space} memory", "atomics", [{"format": fmt, "space": space, "blocks": 1}])
                for fmt in ("binary32", "binary16", "bfloat16")
                for space in SPACES
            ),
            *(
                Entry(f"interpreted PTX: {title}", "ptx", [{"kernel": name} for name in names])
                for title, names in SAMPLE_ENTRIES.items()
            ),
            *(Entry(f"{op}.approx, by its published hash", "approximation", _tables([op])) for op in PUBLISHED),
            *(Entry(f"{op}.approx", "approximation", _tables([op])) for op in TABLES if op not in PUBLISHED),
            Entry("approximate instructions, across the format", "approximation", _tables(TABLES, "sample")),
        ),
        *_staged(
            Stage.LIBRARIES,
            Entry("cuBLAS's rounding to tf32", "cublas-tf32", [{"n": 512}]),
            *(Entry(title, "cublas-splits", cases) for title, cases in CUPY_SPLITS.items()),
            Entry("cupy.sum", "sum", _sums("cupy", _GPU_SIZES) + _sums("cupy", (5000,), scale=_SUBNORMAL)),
            Entry("cupy.sum past the grid cap", "sum", _sums("cupy", (_PAST_THE_CAP,))),
            Entry("cupy.sum, unaligned", "sum", _sums("cupy:aligned=false", (8192, 300_007))),
            Entry(
                "cupy.sum, no accelerator",
                "sum",
                _sums("cupy:accelerator=none", (3, 100, 20_011))
                + _sums("cupy:accelerator=none", (5000,), scale=_SUBNORMAL + 2),
            ),
        ),
        *(Entry(title, "tensor-core", cases, Stage.NATIVE_CORES) for title, cases in NATIVE_ENTRIES.items()),
        *_staged(
            Stage.OWN_KERNELS,
            Entry(
                "arithmetic in four modes",
                "arithmetic",
                [{"format": "binary32", "rounding": mode, "n": 256} for mode in PTX_ROUNDINGS],
            ),
            Entry(
                "warp, with flushing atomics",
                "sum",
                _sums("warp", (33, 20_011)) + _sums("warp", (5000,), scale=_SUBNORMAL),
            ),
            Entry("two-pass", "sum", _sums("two-pass", (33, 300_007)) + _sums("two-pass:threads=96", (20_011,))),
            Entry(
                "grid-stride",
                "sum",
                # The atomics of two blocks give the same sum in either order.
                _sums("grid-stride:blocks=2,threads=96", (33, 5003))
                + _sums("grid-stride:blocks=70,threads=64,deterministic=true", (20_011,))
                + _sums("grid-stride:deterministic=true", (300_007,)),
            ),
            *(
                Entry(
                    f"{order}, by distribution", "distribution", [{"order": order, "n": n, "runs": 100, "sorted": True}]
                )
                for order, n in (("random", 2_000_000), ("atomic", 2_000_000), ("block", 2_000_000))
            ),
            Entry("tiled", "matmul", [{"order": "tiled", "shape": [19, 100, 21], "fma": fma} for fma in (True, False)]),
            Entry(
                "split-k",
                "matmul",
                [
                    {"order": order, "shape": [19, 150, 21], "fma": True}
                    for order in ("split-k", "split-k:deterministic=true")
                ],
            ),
            Entry("the SMs and clocks of blocks", "timings", list(_BLOCK_RUNS.values())),
        ),
    ],
    "rocm": [Entry(title, "matrix-core", cases, Stage.HARDWARE) for title, cases in MATRIX_CORE_ENTRIES.items()],
    "torch": [
        *_staged(
            Stage.LIBRARIES,
            Entry("torch.sum on CUDA", "sum", _sums("torch", (*_GPU_SIZES, _PAST_THE_CAP))),
            *(Entry(f"{title}, on CUDA", "aten", cases) for title, cases in ATEN_ENTRIES.items()),
            *(Entry(title, "cublas-splits", cases) for title, cases in TORCH_SPLITS.items()),
            *(Entry(title, "block-scaled", cases) for title, cases in BLOCK_ENTRIES.items()),
        ),
        Entry(
            "CPU arithmetic and casts",
            "arithmetic",
            _arithmetic(("bfloat16", "binary16"), ("add", "sub", "mul", "div", "convert")),
        ),
        *(Entry(title, "torch-cpu", cases) for title, cases in TORCH_CPU_ENTRIES.items()),
    ],
}
