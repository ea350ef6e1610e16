import tracemalloc

import numpy as np
import pytest

import fpsim
from fpsim import Arithmetic, InputError
from tests.oracles import MPFR_MODES, exact_sum, mpfr, normal, same
from tests.orders.test_orders import GENERAL


@pytest.mark.parametrize("name", ["binary16", "binary32", "binary64"])
@pytest.mark.parametrize("mode", MPFR_MODES)
def test_chains_equal_mpfr(name, mode):
    arithmetic = Arithmetic(name, mode)
    a, b = fpsim.quantize(normal((2, 60), dtype=np.float64), arithmetic=name)
    fused = unfused = 0.25
    for x, y in zip(a, b, strict=True):
        fused = mpfr("fma", [x, y, fused], arithmetic.format, mode)
        unfused = mpfr("add", [mpfr("mul", [x, y], arithmetic.format, mode), unfused], arithmetic.format, mode)
    for order in ("sequential", "tiled"):
        assert fpsim.dot(a, b, 0.25, arithmetic=arithmetic, order=order).value == fused
        assert fpsim.dot(a, b, 0.25, arithmetic=arithmetic, order=order, fma=False).value == unfused


@pytest.mark.parametrize("order", GENERAL)
def test_a_matmul_is_its_dots_and_an_unfused_dot_is_a_sum(order):
    a, b, c = normal((3, 150)), normal((150, 4), 1), normal(4, 2)
    options = {"order": order, "seed": 2, "fma": order != "numpy"}
    product = fpsim.matmul(a, b, c, **options)
    assert same(product.value, [[fpsim.dot(r, b[:, j], c[j], **options).value for j in range(4)] for r in a])
    assert product.exact[1, 2] == exact_sum([*a[1].astype(float) * b[:, 2], c[2]])
    assert fpsim.dot(a[0], a[1], order=order, fma=False).bits == fpsim.reduce(a[0] * a[1], order=order).bits


def test_c_is_added_last_to_a_tree_and_rounded_to_the_arithmetic():
    a, b = normal(50), normal(50, 1)
    tree = fpsim.dot(a, b, order="pairwise", storage="bf16").value
    assert fpsim.dot(a, b, 0.1, order="pairwise", storage="bf16").value == tree + np.float32(0.1)


@pytest.mark.parametrize(
    "arithmetic", ["binary32", Arithmetic("bf16", "stochastic"), Arithmetic("fp64", "up")], ids=str
)
@pytest.mark.parametrize("order", ["tiled", "tiled:tile=5"])
def test_tiled_equals_sequential(arithmetic, order):
    a, b = normal((19, 37)), normal((37, 21), 1)
    assert same(
        fpsim.matmul(a, b, order=order, arithmetic=arithmetic).value, fpsim.matmul(a, b, arithmetic=arithmetic).value
    )


def test_split_k_adds_its_slices_as_their_blocks_finish():
    a, b = normal((4, 50)), normal((50, 4), 1)
    slices = [fpsim.matmul(a[:, k : k + 13], b[k : k + 13]).value for k in range(0, 50, 13)]
    outcomes = set()
    for seed in range(10):
        result = fpsim.matmul(a, b, order="split-k:tile=4", seed=seed)
        assert same(result.value, sum(slices[block] for block in result.schedule.block_order))
        assert same(fpsim.matmul(a, b, order="split-k:deterministic=true", seed=seed).value, sum(slices))
        outcomes.add(result.value.tobytes())
    assert len(outcomes) > 3


@pytest.mark.parametrize("order", ["sequential", "tiled", "split-k", "sliced", "gemv", "tensor-core", "random"])
@pytest.mark.parametrize(
    ("a", "b"),
    [((4,), (4,)), ((4,), (4, 3)), ((2, 4), (4,)), ((5, 1, 2, 4), (3, 4, 2)), ((2, 0), (0, 3)), ((0, 4), (4, 3))],
)
def test_shapes_follow_numpy(order, a, b):
    left, right = np.rint(4 * normal(a)), np.rint(4 * normal(b, 1))
    result = fpsim.matmul(left, right, order=order)
    assert np.array_equal(result.value, left @ right)
    assert np.shape(result.bound) == np.shape(result.ulps) == np.shape(left @ right)
    assert result.to_dict()["value"] == (left @ right).tolist()


def test_products_are_never_all_held():
    a = normal((256, 512))
    tracemalloc.start()
    done = []
    fpsim.matmul(a, a.T, order="pairwise", progress=done.append)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 256 * 256 * 512 * 4 / 3
    assert done == sorted(done) and done[-1] == 1 and len(done) > 1


def test_scatter_add():
    x, index = normal((3000, 2)), np.random.RandomState(0).zipf(1.5, 3000) % 40
    want = np.zeros((50, 2), np.float32)
    np.add.at(want, index, x)
    result = fpsim.scatter_add(x, index, size=50)
    assert same(result.value, want) and same(fpsim.scatter_add(x, index, size=50, order="warp").value, want)
    assert result.exact[3, 1] == exact_sum(x[index == 3, 1])
    scheduled = fpsim.scatter_add(x[:, 0], index, size=50, order="atomic", seed=4)
    arrival = (scheduled.schedule.warp_order[:, None] * 32 + np.arange(32)).ravel()
    arrival, want = arrival[arrival < 3000], np.zeros(50, np.float32)
    np.add.at(want, index[arrival], x[arrival, 0])
    assert same(scheduled.value, want)
    assert fpsim.scatter_add([], [], size=2, order="atomic").to_dict()["value"] == [0, 0]


@pytest.mark.slow
@pytest.mark.parametrize("device", ["h100", "mi300x"])
@pytest.mark.parametrize("order", ["block:threads=96", "two-pass:threads=32", "grid-stride:blocks=3,threads=64"])
def test_bins_that_share_a_launch_are_each_their_own_sum(order, device):
    counts = [1, 2, 31, 33, 96, 97, 120, 128, 129, 300, 310]
    index = np.random.RandomState(0).permutation(np.repeat(np.arange(len(counts)), counts))
    x = np.where(index == 0, np.float32(1e-40), normal(len(index)))
    options = {"order": order, "device": device, "seed": 5}
    result = fpsim.scatter_add(x, index, size=len(counts), **options)
    alone = [fpsim.reduce(x[index == i], **options) for i in range(len(counts))]
    assert same(result.value, np.array([each.value for each in alone]))
    assert result.exact.tolist() == [each.exact for each in alone]
    assert result.bounds.depth == max(each.bounds.depth for each in alone)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: fpsim.matmul(np.ones((2, 3)), np.ones((4, 2))), "3 columns and the second 4 rows"),
        (lambda: fpsim.dot([1, 2], [1, 2, 3]), "2 and 3"),
        (lambda: fpsim.dot(np.ones((2, 3)), np.ones((4, 3))), "broadcast"),
        (lambda: fpsim.dot(1, 2), "arrays"),
        (lambda: fpsim.dot([1], [1], [1, 2]), "c has shape"),
        (lambda: fpsim.dot([1], [1], order="cupy"), "no model for dot"),
        (lambda: fpsim.matmul(np.ones((10**5, 1)), np.ones((1, 10**5))), "limit"),
        (lambda: fpsim.scatter_add([1, 2], [0, 5], size=5), r"index\[1\] is 5"),
        (lambda: fpsim.scatter_add([1], [-1], size=5), "out of range"),
        (lambda: fpsim.scatter_add([1], [0.5], size=5), "integers"),
        (lambda: fpsim.scatter_add([1, 2], [0], size=5), "one entry"),
    ],
)
def test_refusals(call, message):
    with pytest.raises(InputError, match=message):
        call()


@pytest.mark.parametrize("order", ["grid-stride:blocks=5,threads=64", "grid-stride:blocks=5,deterministic=true"])
@pytest.mark.parametrize("rounding", ["nearest-even", "down"])
@pytest.mark.parametrize("flush", [False, True])
def test_a_short_bin_has_the_bits_of_the_whole_grid(order, rounding, flush):
    tiny = np.float32(1e-40)
    bins = [[-0.0], [1, -1], [-tiny], [tiny, 2 * tiny], normal(64), normal(65, 1), normal(7, 2)]
    index = np.repeat(np.arange(len(bins)), [len(each) for each in bins])
    options = {"order": order, "arithmetic": fpsim.Arithmetic("binary32", rounding, flush_subnormals=flush), "seed": 3}
    result = fpsim.scatter_add(np.concatenate(bins, dtype=np.float32), index, size=len(bins), **options)
    assert result.bits.tolist() == [fpsim.reduce(np.float32(each), **options).bits for each in bins]
