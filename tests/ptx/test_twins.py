"""The CUDA versions of the GPU orders, interpreted, against the Python kernels that they mirror.

The code that launches them on a real GPU launches them here, through a stand-in for CuPy that is the interpreter.
"""

from functools import cache
from itertools import permutations
from types import SimpleNamespace

import numpy as np
import pytest

import fpsim
from fpsim.array.containers import from_bits, same_bits
from fpsim.ieee.formats import BINARY32, as_format
from fpsim.orders import gpu_kernels
from fpsim.verify.backends.cuda_kernels import PTX_ROUNDINGS, CudaKernels
from fpsim.verify.backends.libraries import NumPyBackend
from fpsim.verify.checks import atomics
from fpsim.verify.checks.inputs import plain_values
from fpsim.verify.checks.registry import CHECKS
from tests.ptx import sample_ptx

SEEDS = range(8)


@cache
def twin(name, origin="stored"):
    if origin == "stored":
        return fpsim.load_kernel(sample_ptx.TWINS, name)
    pytest.importorskip("cuda.bindings.nvrtc")
    return fpsim.load_kernel(sample_ptx.STORED[sample_ptx.TWINS], name)


def stand_in(origin="stored", **options):
    def raw_kernel(code, name):
        def call(grid, block, args):
            run = fpsim.launch(twin(name, origin), *args, grid=grid, block=block, **options)
            assert not run.stats.races and not run.approximate
            for array, output in zip((x for x in args if isinstance(x, np.ndarray)), run.outputs, strict=True):
                array[...] = output

        return call

    backend = NumPyBackend()
    backend.xp = SimpleNamespace(RawKernel=raw_kernel, zeros=np.zeros)
    backend.upload, backend.gpu = np.array, {"name": "stand-in (no GPU)", "capability": 80}
    return backend


@pytest.mark.parametrize(
    ("origin", "device"),
    [
        *(("stored", device) for device in ("h100", "a100", "a100:sms=2")),
        pytest.param("compiled", "h100", marks=pytest.mark.slow),
    ],
)
@pytest.mark.parametrize("name", ["warp_sum", "atomic_sum"])
def test_atomic_twins_give_the_same_bits_on_every_seed(name, device, origin):
    x, out = fpsim.generate("cancelling", 20_011), np.zeros(1, np.float32)
    shape = {"grid": 79, "block": 256, "device": device, "seeds": SEEDS}
    python = fpsim.ensemble(fpsim.launch, getattr(gpu_kernels, name), x, out, **shape)
    cuda = fpsim.ensemble(fpsim.launch, twin(name, origin), x, len(x), out, **shape)
    assert [outputs[-1].tobytes() for outputs in cuda.values] == [outputs[-1].tobytes() for outputs in python.values]
    assert python.distinct > 1


@pytest.mark.slow
@pytest.mark.parametrize("engine", ["lockstep", "stepped"])
@pytest.mark.parametrize("order", ["random", "atomic", "warp", "two-pass", "two-pass:threads=96"])
@pytest.mark.parametrize(("n", "scale"), [(33, 0), (600, 0), (300, -126)])
def test_sums(order, n, scale, engine):
    x = plain_values([n], BINARY32, 0, scale)
    for seed in SEEDS[:2]:
        total = CudaKernels(stand_in(engine=engine, seed=seed)).sums(x, order)[0][0]
        assert same_bits(total, fpsim.reduce(x, order=order, seed=seed).value)


@pytest.mark.parametrize("seed", SEEDS[:3])
def test_block_sum_adds_the_same_totals(seed):
    """This twin also logs its blocks with a second atomic, so its schedule is not the Python kernel's."""
    x = fpsim.generate("normal", 256)
    out, finished = np.zeros(1, np.float32), np.zeros(5, np.int32)
    run = fpsim.launch(twin("block_sum"), x, len(x), out, finished, grid=4, block=64, seed=seed)
    totals = fpsim.launch(gpu_kernels.block_partials, x, np.zeros(4, np.float32), grid=4, block=64).outputs[1]
    count, *order = run.outputs[2]
    assert count == 4 and sorted(order) == [0, 1, 2, 3]
    assert run.outputs[1][0] in np.add.accumulate(np.array(list(permutations(totals))), axis=1)[:, -1]


@pytest.mark.parametrize("fma", [True, False])
@pytest.mark.parametrize("order", ["tiled:tile=8", "split-k:tile=8,deterministic=true", "split-k:tile=8"])
def test_products(order, fma):
    a, b = plain_values([9, 50], BINARY32, 0), plain_values([50, 11], BINARY32, 1)
    for seed in SEEDS[:3]:
        product = CudaKernels(stand_in(seed=seed)).matmul(a, b, order, fma)
        assert product.tobytes() == fpsim.matmul(a, b, order=order, fma=fma, seed=seed).value.tobytes()


@pytest.mark.parametrize("rounding", PTX_ROUNDINGS)
def test_arithmetic(rounding):
    case = {"format": "binary32", "rounding": rounding, "n": 256}
    check = CHECKS["arithmetic"]
    assert check.judge(case, check.observe(stand_in(), case), {}) is None


@pytest.mark.parametrize("space", atomics.SPACES)
@pytest.mark.parametrize("name", ["binary32", "binary16"])
def test_single_atomics(name, space):
    case = {"format": name, "space": space, "blocks": 1}
    cells = from_bits(CHECKS["atomics"].observe(stand_in(), case), as_format(name))
    assert same_bits(cells, atomics.simulated(case)).all()
