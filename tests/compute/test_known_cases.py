"""Public bug reports and published results, each with its right value."""

import itertools

import numpy as np
import pytest

import fpsim
from fpsim import Arithmetic, ieee
from tests.oracles import f32, normal, same


@pytest.mark.slow
def test_numpy_22956_column_sums_stall():
    ones = np.broadcast_to(np.float32(1), (20_000_000, 2)).copy()
    assert fpsim.reduce(ones, axis=0, order="numpy").bits.tolist() == [0x4B800000] * 2
    assert fpsim.reduce(ones, op="mean", axis=0, order="numpy").bits.tolist() == [0x3F56BF95] * 2
    assert fpsim.reduce(ones[:, 0], order="exact").bits == 0x4B989680


def test_numpy_30543():
    x = np.full(2_588_317, 2320, np.float32)
    assert [fpsim.reduce(x, order=o).bits for o in ("sequential", "numpy", "exact")] == [0x4FB74FDF, *[0x4FB2F5B7] * 2]


def test_numpy_27883_versions_differ():
    x = np.full(10**7, 0.1, np.float32)
    assert [fpsim.reduce(x, order=f"numpy:version={v}").bits for v in (2.2, 2.3)] == [0x49742357, 0x49742402]


def test_cupy_9029_where_the_rounding_happens():
    assert fpsim.reduce([0.1, 0.2], arithmetic="binary16").bits == 0x34CC
    assert fpsim.reduce([0.1, 0.2], arithmetic="binary64", result_format="binary16").bits == 0x34CD


def test_candle_3718_half_precision_ones():
    ones = np.ones(4096, np.float16)
    assert (fpsim.reduce(ones).value, fpsim.reduce(ones, order="numpy").value) == (2048, 4096)


def test_ml_dtypes_63_400_and_401():
    x = np.random.RandomState(0).uniform(size=10_000)
    assert fpsim.reduce(x, arithmetic="bfloat16").value == 256
    assert fpsim.reduce(x, storage="bfloat16").value == pytest.approx(5000, rel=0.02)
    assert fpsim.reduce([1 + 2**-8 + 2**-40], arithmetic="bfloat16").bits == 0x3F81
    values = [448, 464, 465, 1000]
    assert same(fpsim.quantize(values, arithmetic="e4m3"), [448, 448, np.nan, np.nan])
    assert same(fpsim.quantize(values, arithmetic=Arithmetic("e4m3", saturate=True)), [448] * 4)


def test_pytorch_53635_tf32_ties_go_away():
    assert fpsim.matmul([[1024.5]], [[1]], order="tensor-core", storage="tf32").value == 1025
    assert fpsim.matmul([[1024.5]], [[1]], order="tensor-core").value == 1025
    assert fpsim.matmul([[1024.5]], [[1]], order="tensor-core:tf32=truncate").value == 1024


def test_jax_18507_one_fused_product():
    a, b = [2396747, -2396747], [7, 7]
    assert (fpsim.dot(a, b, fma=False).value, abs(fpsim.dot(a, b).value)) == (0, 1)


@pytest.mark.slow
def test_tensorflow_39751_one_bin():
    x, index = normal(491_520), np.zeros(491_520, dtype=int)
    for order, varies in (("atomic", True), ("binned", False)):
        results = {int(fpsim.scatter_add(x, index, size=1, order=order, seed=seed).bits[0]) for seed in range(4)}
        assert (len(results) > 1) == varies


def test_fma_does_not_round_twice():
    a, b = 1 + 2.0**-23, 2.0**-24 * (1 - 2.0**-23)
    assert fpsim.dot([a], [b], a).bits == 0x3F800001
    assert fpsim.array.fma(a, b, a).view(np.uint32) == 0x3F800001
    assert ieee.fma(*np.float32([a, b, a]).view(np.uint32)).bits == 0x3F800001


def test_the_widely_quoted_example():
    x = np.random.default_rng(0).normal(size=10000).astype("float32")
    assert [fpsim.reduce(x, order=o).bits for o in ("exact", "sequential", "numpy")] == [
        0x427C79BA,
        0x427C79D1,
        0x427C79BC,
    ]
    assert [fpsim.reduce(x[::-1], order=f"numpy:version={v}").bits for v in (2.2, 2.3)] == [0x427C79BB, 0x427C79B6]
    assert fpsim.reduce(x).bound == pytest.approx(4.77, abs=0.005)


@pytest.mark.parametrize(
    ("name", "total", "absorbed"),
    [("bfloat16", 5.0625, 65), ("binary16", 7.0859375, 513), ("binary32", f32(0x4176757C)[0], 2_097_152)],
)
def test_the_harmonic_series_stops(name, total, absorbed):
    x = fpsim.generate("harmonic", absorbed + 100, format=name)
    sums = [fpsim.reduce(x[:n], arithmetic=name).value for n in (absorbed - 2, absorbed - 1, len(x))]
    assert sums[0] < sums[1] == sums[2] == total


def test_nvidias_dot_product():
    a, b = (f32(0x3FF42C76, 0xBF494494, 0x3F92DB19, 0x3F75DCC9), f32(0xBF6F7CEE, 0xBF3106DA, 0x3FDCBB70, 0xBF35B25D))
    assert fpsim.dot(a, b, fma=False).bits == 0x3D653510
    assert fpsim.dot(a, b).bits == 0x3D653501
    assert fpsim.dot(a, b, order="pairwise", fma=False).bits == fpsim.dot(a, b, order="pairwise").bits == 0x3D653500


def test_tensor_cores_are_not_monotonic():
    def run(a, c, device):
        return fpsim.dot(a, a, c, order="tensor-core", storage="binary16", device=device).value

    assert (run([2**-12] * 4, 1 - 2**-24, "v100"), run([2**-12] * 4, 1, "v100")) == (1 + 2**-23, 1)
    assert (run([1], -(1 - 2**-24), "v100"), run([1], -(1 - 2**-24), "a100")) == (2**-23, 2**-24)


def test_eight_numbers_have_275_sums():
    orders = np.array(list(itertools.permutations([1e-10, -1e-10, 1e-5, -1e-5, 1e-2, -1e-2, 1, -1])))
    assert len(np.unique(fpsim.reduce(orders, axis=1).value)) == 275


def test_neumaier_keeps_what_kahan_loses():
    x = np.array([1, 1e100, 1, -1e100])
    assert (fpsim.reduce(x, order="kahan").value, fpsim.reduce(x, order="neumaier").value) == (0, 2)
    assert fpsim.reduce(x).confirmation.agrees


def test_a_million_tenths_break_the_rule_of_thumb():
    result = fpsim.reduce(np.full(10**6, 0.1, np.float32))
    assert result.bits == 0x47C52F2C
    assert "lean one way" in result.bounds.probabilistic.fails


@pytest.mark.slow
def test_stochastic_rounding_is_unbiased_where_nearest_stalls():
    x = np.random.RandomState(0).uniform(size=20_000).astype(np.float16)
    assert fpsim.reduce(x).value == 2048
    stochastic = Arithmetic("binary16", "stochastic")
    sums = np.array([fpsim.reduce(x, arithmetic=stochastic, seed=seed).value for seed in range(100)], dtype=float)
    assert abs(sums.mean() - x.sum(dtype=float)) < 3 * 160 / 10
    assert 120 < sums.std() < 200


@pytest.mark.slow
def test_the_worst_case_bound_is_thousands_of_times_any_shuffles_error():
    x = np.random.default_rng(0).normal(size=10000).astype("float32")
    runs = fpsim.ensemble(fpsim.reduce, x, order="shuffle", seeds=1000)
    worst = np.abs(runs.values.astype(float) - float(runs.first.exact)).max()
    assert 4e-4 < worst < 1.1e-3
    assert runs.first.bound > np.abs(x).max()  # It would hide any dropped element.


@pytest.mark.slow
def test_a_correct_product_tf32_and_a_dropped_term_are_far_apart():
    a, b = normal((32, 4096)), normal((4096, 32), 1)
    correct = fpsim.matmul(a, b)

    def median_error(values):
        return np.median(np.abs(values - a.astype(float) @ b.astype(float)) / correct.magnitude) * 2**24

    assert median_error(correct.value) < 0.3
    assert median_error(fpsim.matmul(a, b, storage="tf32").value) == pytest.approx(81, rel=0.15)
    assert median_error(fpsim.matmul(a[:, :-1], b[:-1]).value) == pytest.approx(2132, rel=0.4)
