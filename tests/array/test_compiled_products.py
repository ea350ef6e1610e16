"""The compiled products against NumPy's, which other tests hold to the scalar model and to recorded hardware."""

import os
import threading
from unittest import mock

import numpy as np
import pytest

import fpsim
from fpsim import Arithmetic
from fpsim.array.compiled import panels, threads
from fpsim.array.compiled.loader import forced
from fpsim.array.containers import from_bits, same_bits
from fpsim.compute import tiling
from fpsim.gpu.devices import _PRESETS
from fpsim.ieee.formats import BINARY16, BINARY32, as_format
from fpsim.matrix_units.tensor_core import TensorCore, plain_chain

pytest.importorskip("numba")
pytestmark = pytest.mark.slow

CORES = {core: name for name in _PRESETS for core in fpsim.Device(name).tensor_cores if isinstance(core, TensorCore)}
UNUSUAL_CORES = [TensorCore("binary32", 3, 40), TensorCore("bfloat16", 1024, 1, precision=2), TensorCore("e5m2", 1, 9)]


def awkward(shape, fmt, seed):
    """Values of a format. Each row has a kind: ordinary, sparse, tiny, huge, any pattern, or with a few not finite."""
    fmt, random = as_format(fmt), np.random.default_rng(seed)
    normal = random.normal(size=shape)
    patterns = from_bits(random.integers(0, 2 * fmt.sign_bit, shape, dtype=np.uint64), fmt).astype(np.float64)
    ends = [np.inf, -np.inf, np.nan] if fmt.infinity_bits else [float(fmt.max_finite)]
    tiny, huge = float(fmt.min_normal), float(fmt.max_finite)
    kinds = [
        normal,
        normal * (random.random(shape) < 0.1),
        normal * tiny,
        normal * tiny**0.5 / 8,
        normal * huge**0.5 / 2,
        np.where(np.isfinite(patterns), patterns, -0.0),
        np.where(random.random(shape) < 0.03, random.choice(ends, shape), normal),
        np.rint(normal),
    ]
    values = np.choose(np.arange(shape[-2])[:, None] % len(kinds), kinds)
    return fpsim.quantize(np.where(np.isinf(values), values, np.clip(values, -huge, huge)), arithmetic=fmt)


def operands(storage, output, rows=16, depth=43, columns=77):
    a, b = awkward((rows, depth), storage, 0), awkward((columns, depth), storage, 1).T
    return a, b, awkward((columns, rows), output, 2).T


def both_ways(work):
    results = []
    for compiling in (False, True):
        with forced(compiling):
            results.append(work())
    return results


def assert_same_both_ways(*inputs, op=fpsim.matmul, **options):
    plain, fast = both_ways(lambda: op(*inputs, **options).value)
    assert (plain.shape, plain.dtype) == (fast.shape, fast.dtype)
    assert same_bits(plain, fast).all()


@pytest.mark.parametrize("core", [*CORES, *UNUSUAL_CORES], ids=lambda core: f"{core.storage}-{core.k}")
@pytest.mark.parametrize("output", [BINARY32, BINARY16], ids=str)
def test_every_nvidia_unit_on_awkward_values(core, output):
    a, b, c = operands(core.storage, output)
    plain, fast = both_ways(lambda: core.chain(a.T[:, :, None], b[:, None, :], c, output))
    assert same_bits(plain, fast).all()
    specified = [plain_chain(core, a[i].tolist(), b[:, i].tolist(), float(c[i, i]), output) for i in range(8)]
    assert same_bits(np.diagonal(fast)[:8], np.array(specified)).all()


@pytest.mark.parametrize(
    ("storage", "options"),
    [
        ("binary32", ""),
        ("binary32", ":tf32=truncate"),
        ("e4m3", ":instruction=mma"),
        ("e5m2", ":splits=2"),
        ("bfloat16", ":splits=3,tile_depth=32,merge=running"),
    ],
)
def test_the_tensor_core_order_s_options(storage, options):
    with mock.patch.object(tiling, "TILE_OUTPUTS", 500):  # Only a product of several tiles is rounded as it is read.
        assert_same_both_ways(*operands(storage, "binary32", depth=300), storage=storage, order="tensor-core" + options)


@pytest.mark.parametrize("fma", [True, False])
@pytest.mark.parametrize(
    "arithmetic",
    [
        *map(Arithmetic, ("binary32", "binary64", "binary16", "bfloat16", "e4m3", "e5m2fnuz")),
        *(Arithmetic("binary32", mode) for mode in ("toward-zero", "down", "up", "nearest-away")),
        Arithmetic("binary32", flush_subnormals=True),
        Arithmetic("e4m3fnuz", "down", flush_subnormals=True, saturate=True),
        Arithmetic("binary16", saturate=True),
        Arithmetic("binary64", "down"),
        Arithmetic(fpsim.Format(6, 40), flush_subnormals=True, saturate=True),
    ],
    ids=str,
)
def test_chains_on_awkward_values(arithmetic, fma):
    a, b, c = operands(arithmetic.format, arithmetic.format, depth=19)
    assert_same_both_ways(a, b, c, arithmetic=arithmetic, fma=fma)
    assert_same_both_ways(a[:, :2], b[:2], arithmetic=arithmetic, fma=fma, order="reverse")


SHAPES = [
    ((70,), (70,)),
    ((70,), (70, 9)),
    ((9, 70), (70, 1)),
    ((9, 1), (1, 9)),
    ((3, 0), (0, 4)),
    ((0, 3), (3, 4)),
    ((3, 11, 40), (40, 5)),
    ((2, 1, 3, 40), (5, 40, 11)),
    ((7, 2, 5), (7, 5, 2)),
]


@pytest.mark.parametrize("order", ["sequential", "simd", "tensor-core"])
@pytest.mark.parametrize(("left", "right"), SHAPES)
def test_shapes_across_the_edges_of_panels(left, right, order):
    random = np.random.default_rng(0)
    a, b = (random.normal(size=shape).astype(np.float32) for shape in (left, right))
    with mock.patch.multiple(panels, ROWS=4, COLUMNS=8, PANEL_ELEMENTS=100):
        assert_same_both_ways(a, b, order=order)
        assert_same_both_ways(a, a[..., ::-1], 1.0, op=fpsim.dot, order=order)


def test_threads_give_the_same_bits_and_end_with_the_call(monkeypatch):
    monkeypatch.setenv("NUMBA_NUM_THREADS", "3")
    alive = threading.active_count()
    with mock.patch.multiple(panels, ROWS=4, COLUMNS=8, PRODUCTS_PER_THREAD=1):
        for order in ("sequential", "tensor-core"):
            assert_same_both_ways(*operands("binary32", "binary32"), order=order)
    assert threading.active_count() == alive


def test_an_error_in_a_thread_reaches_the_caller(monkeypatch):
    monkeypatch.setenv("NUMBA_NUM_THREADS", "2")
    with pytest.raises(ZeroDivisionError):
        threads.run_each(lambda item: 1 / item, [1, 0, 2], most_threads=2)


@pytest.mark.parametrize(
    ("numba", "openmp", "count"), [("3", "5", 3), ("", "5", 5), ("0", "4,2", 4), ("many", "-1", 1), ("", "", 1)]
)
def test_the_thread_count_in_another_pool_s_thread(numba, openmp, count):
    counts = []
    with mock.patch.dict(os.environ, NUMBA_NUM_THREADS=numba, OMP_NUM_THREADS=openmp):
        worker = threading.Thread(target=lambda: counts.append(threads.thread_count()))
        worker.start()
        worker.join()
    assert counts == [count]
