"""The check of one atomic addition to each of many cells, in global or in shared memory."""

from __future__ import annotations

import numpy as np

from fpsim.array.containers import Array, from_bits, to_bits
from fpsim.errors import whole_number
from fpsim.gpu.launching import launch
from fpsim.gpu.machine.memory import Buffer
from fpsim.gpu.python.warp import Warp
from fpsim.ieee.formats import as_format
from fpsim.verify.backends.cuda_kernels import CudaKernels
from fpsim.verify.backends.libraries import NumPyBackend
from fpsim.verify.checks.cases import CheckCase, Setup, choice, compare
from fpsim.verify.checks.inputs import hard_values, plain_values

SPACES = ("global", "shared")
# Each kind of input fills whole blocks of this many threads, one cell a thread.
THREADS = 256
ENTRIES = {
    f"{fmt} atomics in {space} memory": [{"format": fmt, "space": space, "blocks": 1}]
    for fmt in ("binary32", "binary16", "bfloat16")
    for space in SPACES
}


def operands(case: CheckCase) -> tuple[Array, Array]:
    """The cells, and what is added to each.

    Values near 1 tell the roundings apart, ties included, and values near the largest show overflow. Those about
    the least normal value give subnormal inputs with normal sums and the reverse, so they tell which are flushed.
    """
    fmt = as_format(case["format"])
    count = THREADS * whole_number("blocks", case["blocks"], 1, 64)

    def column(part: int) -> Array:
        # Random patterns of the sign, the fraction and the lowest bit of the exponent.
        tiny = to_bits(plain_values([count], fmt, part + 2), fmt) & (fmt.sign_bit | 2 ** (fmt.fraction_bits + 1) - 1)
        huge = tiny + ((2**fmt.exponent_bits - 3) << fmt.fraction_bits)
        ends = from_bits(np.concatenate([tiny, huge]), fmt)
        return np.concatenate([plain_values([count], fmt, part, 1), ends, hard_values(count, fmt, part)])

    return column(0), column(1)


def _add_in_global(w: Warp, cells: Buffer, addends: Buffer) -> None:
    w.atomic_add(cells, w.global_id, w.load(addends, w.global_id))


def _add_in_shared(w: Warp, cells: Buffer, addends: Buffer) -> None:
    own = w.shared("own", THREADS)
    w.store(own, w.thread_id, w.load(cells, w.global_id))
    w.atomic_add(own, w.thread_id, w.load(addends, w.global_id))
    w.store(cells, w.global_id, w.load(own, w.thread_id))


def simulated(case: CheckCase) -> Array:
    """The cells after the simulated kernel."""
    kernel = _add_in_shared if choice(case, "space", SPACES) == "shared" else _add_in_global
    cells, addends = operands(case)
    run = launch(kernel, cells, addends, grid=len(cells) // THREADS, block=THREADS, arithmetic=case["format"])
    return np.asarray(run.outputs[0])


def observe(backend: NumPyBackend, case: CheckCase) -> Array:
    fmt = as_format(case["format"])
    return CudaKernels(backend).atomics(*operands(case), fmt, case["space"], THREADS)


def judge(case: CheckCase, real: Array, setup: Setup) -> str | None:
    fmt = as_format(case["format"])
    return compare(from_bits(real, fmt), simulated(case), fmt)
