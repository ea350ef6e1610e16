"""The order grid-stride against plain loops, and against its CUDA twin in the PTX interpreter."""

import numpy as np
import pytest

import fpsim
from fpsim.verify.backends import cuda_kernels
from tests.oracles import normal, same
from tests.orders.test_orders import ZERO, groups, halving, loop


def block_sums(x, blocks, threads, warp):
    totals = [loop([ZERO, *x[thread :: blocks * threads]]) for thread in range(blocks * threads)]
    return [halving([halving(lanes, warp) for lanes in groups(own, warp)], warp) for own in groups(totals, threads)]


@pytest.mark.parametrize(("device", "warp"), [("h100", 32), ("mi300x", 64)])
@pytest.mark.parametrize(("n", "blocks", "threads"), [(1, 2, 64), (700, 1, 192), (5003, 7, 128), (9000, 70, 64)])
def test_plain_loops_at_the_device_s_warp_size(device, warp, n, blocks, threads):
    x = fpsim.generate("cancelling", n) if n > 1 else normal(1)
    order = f"grid-stride:blocks={blocks},threads={threads}"
    partials = block_sums(x, blocks, threads, warp)
    result = fpsim.reduce(x, order=order, device=device, seed=3)
    assert result.value == loop(partials[block] for block in result.schedule.block_order)
    fixed = fpsim.reduce(x, order=f"{order},deterministic=true", device=device)
    assert fixed.value == block_sums(partials, 1, threads, warp)[0]


def test_every_thread_starts_from_zero():
    zeros = np.full(1024 * 1024, -0.0, np.float32)
    assert fpsim.reduce(zeros, order="grid-stride:blocks=1024,threads=1024,deterministic=true").bits == 0


@pytest.mark.slow
def test_the_cuda_twin():
    pytest.importorskip("cuda.bindings.nvrtc")
    atomic, stored = (fpsim.load_kernel(cuda_kernels.source(), f"grid_stride_{end}") for end in ("sum", "partials"))

    def launched(kernel, x, blocks, threads, cells):
        return fpsim.launch(kernel, x, len(x), np.zeros(cells, np.float32), grid=blocks, block=threads).outputs[-1]

    for n, blocks, threads in ((5, 3, 32), (5003, 2, 96), (20_011, 70, 64), (40_000, 5, 1024)):
        for x in (normal(n, n), np.sort(normal(n)), normal(n) * np.float32(1e-39)):
            partials = launched(stored, x, blocks, threads, blocks)
            fixed = fpsim.reduce(x, order=f"grid-stride:blocks={blocks},threads={threads},deterministic=true")
            assert same(launched(stored, partials, 1, threads, 1)[0], fixed.value)
            # The atomics of two blocks give the same sum in either order.
            pair = fpsim.reduce(x, order=f"grid-stride:blocks=2,threads={threads}")
            assert same(launched(atomic, x, 2, threads, 1)[0], pair.value)


def test_diagnose_names_the_grid():
    x = fpsim.generate("cancelling", 100_000)
    order = "grid-stride:blocks=128,threads=256,deterministic=true"
    (finding,) = fpsim.diagnose("sum", x, got=fpsim.reduce(x, order=order).value).findings
    assert order in [match.order for match in finding.matches]
