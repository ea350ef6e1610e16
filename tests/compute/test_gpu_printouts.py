"""Values that real GPUs printed in public reports, and what the models give for the same input."""

import numpy as np
import pytest

import fpsim


@pytest.mark.slow
def test_a_t4_sums_blocks_of_128_and_then_chains_them():
    x = np.broadcast_to(np.float32(1.23), 10**8)
    assert fpsim.reduce(x, order="block:threads=128", device="t4").value == 123633392


def test_pytorch_23392_the_mean_of_a_linspace():
    # torch.linspace counts up from its start for the first half, and back from its end for the second.
    start, end, n = np.float32(10_000), np.float32(1.7), 10_000
    step = float((end - start) / np.float32(n - 1))
    i = np.arange(n)
    x = np.where(i < n // 2, float(start) + step * i, float(end) - step * (n - 1 - i)).astype(np.float32)
    mean = fpsim.reduce(x, op="mean", order="torch").value
    assert f"{mean:.4f}" == "5000.8501"
    assert mean == fpsim.reduce(x, order="torch").value * np.float32(1 / n)


def test_jax_14157_a_tf32_product_on_an_a100():
    a = np.float32([[1.1111111, 2.2222222], [3.3333333, 4.4444444]])
    printed = np.float32([[6.175251, 13.585552], [13.585552, 30.876255]])
    assert np.array_equal(fpsim.matmul(a, a.T, order="tensor-core", device="a100").value, printed)


def test_pytorch_180156_the_variance_overflows_before_its_root():
    x = fpsim.generate("normal:mean=1e20,std=1e19", 1000)
    result = fpsim.evaluate("std", x, ddof=1, order="torch")
    assert result.value == np.inf
    assert float(result.exact) == pytest.approx(x.astype(float).std(ddof=1))
    assert float(result.exact) == pytest.approx(1e19, rel=0.1)
