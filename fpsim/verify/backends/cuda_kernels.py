"""Launch the CUDA kernels in kernels.cu through `cupy.RawKernel`, and load code that is compiled already."""

from __future__ import annotations

import tempfile
from importlib import resources
from pathlib import Path
from typing import Any

import numpy as np

from fpsim.array.containers import Array, to_bits
from fpsim.gpu.devices import WARP
from fpsim.ieee.formats import Format
from fpsim.orders.registry import as_order
from fpsim.verify.backends.libraries import NumPyBackend

PTX_ROUNDINGS = {"nearest-even": "rn", "toward-zero": "rz", "up": "rp", "down": "rm"}
OPERATIONS = ("add", "sub", "mul", "div", "sqrt", "fma")
# Cycles are counted by each SM for itself. Nanoseconds are common to all, but advance in coarse steps.
TIMINGS = ("sm", "start_cycle", "end_cycle", "start_ns", "end_ns")
_TWO_PASSES = {"two-pass": ("block_partials", "final_sum"), "grid-stride": ("grid_stride_partials",) * 2}
_LEAST_CAPABILITY = {"binary16 atomic": 70, "bfloat16 atomic": 90, "tanh.approx": 75}


def source(file: str = "kernels/kernels.cu") -> str:
    """The text of a file in the folder kernels/ or samples/ of this package."""
    return resources.files("fpsim.verify").joinpath(file).read_text()


def compiled_kernel(backend: NumPyBackend, name: str, code: bytes, suffix: str) -> Any:
    """A kernel in the contents of a ".cubin" or ".ptx" file. CuPy takes only a path, and reads it in `get_function`."""
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, f"module{suffix}")
        path.write_bytes(code)
        return backend.xp.RawModule(path=str(path)).get_function(name)


class CudaKernels:
    """The kernels of kernels.cu on a CuPy backend. Host arrays go in and come out."""

    def __init__(self, backend: NumPyBackend) -> None:
        self.backend = backend
        self.source = source()

    def _launch(self, name: str, grid: int, block: int, *args: Any) -> None:
        # RawKernel passes a Python int as a long long, and the kernels take int.
        typed = tuple(np.int32(arg) if isinstance(arg, int) else arg for arg in args)
        self.backend.xp.RawKernel(self.source, name)((grid,), (block,), typed)

    def _upload(self, values: Array) -> Any:
        return self.backend.upload(np.ascontiguousarray(values))

    def _zeros(self, count: int, dtype: Any = np.float32) -> Any:
        return self.backend.xp.zeros(count, dtype=dtype)

    def arithmetic(self, operands: list[Array], rounding: str) -> Array:
        """A row of results for each of OPERATIONS."""
        n = len(operands[0])
        out = self._zeros(len(OPERATIONS) * n)
        self._launch(f"arithmetic_{PTX_ROUNDINGS[rounding]}", -(-n // 256), 256, *map(self._upload, operands), n, out)
        return self.backend.download(out).reshape(-1, n)

    def sums(self, values: Array, order: str, runs: int = 1) -> tuple[Array, Array]:
        """The results of several runs of a GPU order, and for "block" each run's block ids as they finished."""
        spec: Any = as_order(order)
        x = self._upload(values)
        n = len(values)
        threads = spec.threads
        grid = spec.grid(len(values))
        results = []
        orders = []
        for _ in range(runs):
            out = self._zeros(1)
            if spec.name == "block":
                finished = self._zeros(grid + 1, np.int32)
                self._launch("block_sum", grid, threads, x, n, out, finished)
                orders.append(self.backend.download(finished)[1:])
            elif spec.name in ("random", "atomic"):
                self._launch("warp_sum" if spec.name == "random" else "atomic_sum", grid, threads, x, n, out)
            elif spec.name == "grid-stride" and not spec.deterministic:
                self._launch("grid_stride_sum", grid, threads, x, n, out)
            elif spec.name == "warp":
                partials = self._zeros(-(-n // WARP))
                self._launch("warp_partials", grid, threads, x, n, partials)
                self._launch("atomics_in_order", 1, 1, partials, -(-n // WARP), out)
            else:
                partials = self._zeros(grid)
                first, second = _TWO_PASSES[spec.name]
                self._launch(first, grid, threads, x, n, partials)
                self._launch(second, 1, threads, partials, grid, out)
            results.append(self.backend.download(out)[0])
        return np.array(results), np.array(orders)

    def timed_blocks(self, values: Array, order: str, runs: int) -> dict[str, Array]:
        """For several runs of "block": the block ids as they finished, and each of TIMINGS by block id."""
        spec: Any = as_order(order)
        x = self._upload(values)
        n = len(values)
        grid = spec.grid(len(values))
        orders = []
        timings = []
        for _ in range(runs):
            finished = self._zeros(grid + 1, np.int32)
            rows = self._zeros(len(TIMINGS) * grid, np.int64)
            self._launch("timed_block_sum", grid, spec.threads, x, n, self._zeros(1), finished, rows)
            orders.append(self.backend.download(finished)[1:])
            timings.append(self.backend.download(rows).reshape(grid, -1).T)
        return {"timed_order": np.array(orders), **dict(zip(TIMINGS, np.stack(timings, axis=1), strict=True))}

    def _need(self, instruction: str) -> None:
        self.backend.require(_LEAST_CAPABILITY.get(instruction, 0), f"{instruction} instruction")

    def atomics(self, cells: Array, addends: Array, fmt: Format, space: str, threads: int) -> Array:
        """The pattern in each cell after one atomic addition in "global" or "shared" memory."""
        self._need(f"{fmt} atomic")
        out, right = (self._upload(to_bits(x, fmt)) for x in (cells, addends))
        self._launch(f"atomic_{space}_{fmt}", len(cells) // threads, threads, out, right)
        return self.backend.download(out)

    def approximate(self, op: str, values: Array) -> Array:
        """The results of an instruction such as rcp.approx.f32."""
        self._need(f"{op}.approx")
        n = len(values)
        out = self._zeros(len(values))
        self._launch(f"approximate_{op}", -(-n // 256), 256, self._upload(values), n, out)
        return self.backend.download(out)

    def matmul(self, a: Array, b: Array, order: str, fma: bool) -> Array:
        """A product by "tiled" or "split-k"."""
        spec: Any = as_order(order)
        rows, depth = a.shape
        columns = b.shape[1]
        splits = getattr(spec, "splits", 1)
        grid = -(-rows // spec.tile) * -(-columns // spec.tile) * splits
        out = self._zeros(rows * columns)
        planes = getattr(spec, "deterministic", False)
        target = self._zeros(splits * rows * columns) if planes else out
        shape = rows, depth, columns, spec.tile, splits, int(fma), int(spec.seeded)
        self._launch("tile_product", grid, spec.tile**2, self._upload(a), self._upload(b), target, *shape)
        if planes:
            self._launch("add_planes", -(-rows * columns // 256), 256, target, rows * columns, splits, out)
        return self.backend.download(out).reshape(rows, columns)
