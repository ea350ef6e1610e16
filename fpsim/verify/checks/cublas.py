"""The check of cuBLAS's products: some way of splitting K and merging the parts must give each one bit for bit.

A case has the inputs' `storage`, the `output` format and the `shape`, as M, K and N. Only a corner is recorded.
"""

from __future__ import annotations

import numpy as np

from fpsim.array.containers import Array, same_bits, spacing
from fpsim.errors import whole_number
from fpsim.ieee.formats import as_format
from fpsim.orders.products.split_search import kernels, reproducing
from fpsim.verify.backends.libraries import NumPyBackend, TorchBackend, Unavailable
from fpsim.verify.checks.cases import CheckCase, Remark, Setup, check_count, recorded_device
from fpsim.verify.checks.inputs import plain_values

CORNER_ROWS = 32
CORNER_COLUMNS = 64
LONGEST_SIDE = 2**14
LISTED_SPLITS = 3
# Inputs lie below 2**SCALE, so that binary16 holds both the sums and their errors.
SCALE = 3
# The least compute capability whose cuBLAS kernels for each input format have been described.
_CAPABILITY = {"binary16": 70, "bfloat16": 80, "e4m3": 90}
# One that fills a GPU, and deep ones that are likely to be split. With up to 16 rows, cuBLAS may use no tensor core.
_ALIGNED = ([1024, 512, 1024], [32, 4096, 256], [32, 9728, 64])
# These go to CUTLASS's kernels, which take a residue first.
_UNALIGNED = ([515, 203, 509], [33, 5003, 67])


def _cases(storage: str, output: str, shapes: tuple[list[int], ...]) -> list[CheckCase]:
    return [{"storage": storage, "output": output, "shape": shape} for shape in shapes]


def _entries(storage: str) -> dict[str, list[CheckCase]]:
    title = f"cuBLAS's splits, {storage}"
    return {title: _cases(storage, storage, _ALIGNED), f"{title}, unaligned": _cases(storage, storage, _UNALIGNED)}


# The cases under each title of the suite.
CUPY_ENTRIES = _entries("binary16")
TORCH_ENTRIES = CUPY_ENTRIES | _entries("bfloat16") | {"cuBLAS's splits, e4m3": _cases("e4m3", "bfloat16", _ALIGNED)}


def matrices(case: CheckCase) -> tuple[Array, Array]:
    """A case's inputs. In every other column, the second half of the products undoes the first, backward.

    Those outputs are nearly all rounding error, so even a 16-bit result shows how its sum was added up in binary32.
    """
    rows, depth, columns = (whole_number("a size", size, 1, LONGEST_SIDE) for size in case["shape"])
    storage = as_format(case["storage"])
    a = np.array(plain_values([rows, depth], storage, 0, SCALE))
    b = np.array(plain_values([depth, columns], storage, 1, SCALE))
    half = depth // 2
    a[:, ::-1][:, :half] = a[:, :half]
    b[::-1][:half, ::2] = -b[:half, ::2]
    b[half : depth - half, ::2] = 0
    return a, b


def observe(backend: NumPyBackend, case: CheckCase) -> Array:
    """A corner of the library's product."""
    backend.require(_CAPABILITY[case["storage"]], f"known tensor-core kernel of cuBLAS for {case['storage']}")
    storage = as_format(case["storage"])
    product: Array | None
    if isinstance(backend, TorchBackend):
        product = backend.matrix_product(*matrices(case), storage, as_format(case["output"]))
    else:
        product = backend.product("matmul", *matrices(case), storage=storage)
    return np.asarray(product)[:CORNER_ROWS, :CORNER_COLUMNS]


def judge(case: CheckCase, real: Array, setup: Setup) -> str:
    """A remark that names the splits that give the real outputs, or else what is wrong."""
    device = recorded_device(setup)
    a, b = matrices(case)
    a, b = a[:CORNER_ROWS].astype(np.float64), b[:, :CORNER_COLUMNS].astype(np.float64)
    exact, real = (a @ b).ravel(), np.ravel(real).astype(np.float64)
    check_count(real, exact.size)
    output = as_format(case["output"])
    tried = kernels([device], as_format(case["storage"]), output, len(b))
    if not tried:
        raise Unavailable(f"there is no model of {device}'s tensor core for {case['storage']}")

    def inputs(at: Array) -> tuple[Array, Array, None]:
        rows, columns = np.divmod(at, b.shape[1])
        return a[rows].T, b[:, columns], None

    # Outputs that are rounded the wrong way tell most, and then those that nearly were.
    ranked = np.argsort(spacing(real, output) / 2 - np.abs(real - exact), kind="stable")
    found, _ = reproducing(tried, output, ranked, inputs, lambda at, values: same_bits(real[at], values))
    if not found:
        return f"none of the {len(tried)} splits and merges that were tried gives these bits"
    named = " or ".join(kernel.order for kernel in found[:LISTED_SPLITS])
    more = f" or {len(found) - LISTED_SPLITS} more" if len(found) > LISTED_SPLITS else ""
    return Remark(f"{'x'.join(map(str, case['shape']))} is {named}{more}")
