"""What a researcher reaches for: a compensated FABsum, a chosen confidence, dtypes and data frames."""

import math
import pickle

import numpy as np
import pytest

import fpsim
from fpsim.orders.registry import as_order

X = fpsim.generate("uniform", 1003)


def kahan(terms):
    total = excess = terms[0] * 0
    for term in terms:
        y = term - excess
        grown = total + y
        total, excess = grown, (grown - total) - y
    return total


def neumaier(terms):
    total = lost = terms[0] * 0
    for term in terms:
        grown = total + term
        lost += (total - grown) + term if abs(total) >= abs(term) else (term - grown) + total
        total = grown
    return total + lost


@pytest.mark.parametrize("outer", [kahan, neumaier])
@pytest.mark.parametrize("dtype", [np.float16, np.float32, np.float64])
@pytest.mark.parametrize("block", [1, 7, 2000])
def test_a_compensated_fabsum_equals_numpys_own_arithmetic(outer, dtype, block):
    x = X.astype(dtype)
    result = fpsim.reduce(x, order=f"fabsum:block={block},outer={outer.__name__}")
    assert result.value == outer([np.cumsum(x[i : i + block])[-1] for i in range(0, len(x), block)])
    assert abs(result.error) <= result.bound


@pytest.mark.parametrize("rounding", ["up", "stochastic"])
def test_its_bound_holds_for_products_and_does_not_grow_with_n(rounding):
    options = {"order": "fabsum:block=8,outer=kahan", "arithmetic": fpsim.Arithmetic("binary32", rounding)}
    short, long = (fpsim.dot(X[:n], X[:n], 3.0, **options) for n in (100, 1003))
    assert abs(long.error) <= long.bound < 1.1 * short.bound * long.magnitude / short.magnitude
    order = as_order(options["order"])
    assert pickle.loads(pickle.dumps(order)) == order == as_order(long.order)


def test_a_bound_at_any_confidence_is_higham_and_marys():
    result = fpsim.reduce(X)
    u, depth = 2.0**-24, len(X) - 1
    for confidence in (0.5, 0.99, 1 - 1e-9):
        spread = math.sqrt(2 * math.log(2 * len(X) / (1 - confidence)))
        bound = result.bounds.at_confidence(confidence)
        assert bound.value == pytest.approx(spread * math.sqrt(depth) * u * math.fsum(X), rel=1e-3)
        assert bound.confidence == confidence
    assert (result.bounds.probabilistic.confidence, result.bounds.worst_case.confidence) == (0.99, 1)


@pytest.mark.parametrize("confidence", [0, 1, 99, math.nan, "high"])
def test_a_confidence_is_a_probability(confidence):
    with pytest.raises(fpsim.InputError, match="between 0 and 1"):
        fpsim.reduce(X, order="kahan").bounds.at_confidence(confidence)


def test_a_result_has_a_dtype_and_an_item():
    x = X.astype(np.float64)
    assert (fpsim.reduce(X).dtype, fpsim.reduce(x).dtype) == (np.float32, np.float64)
    assert type(item := fpsim.reduce(x).item()) is float and item == np.cumsum(x)[-1]
    with pytest.raises(fpsim.InputError, match="one value"):
        fpsim.reduce(np.ones((2, 2)), axis=0).item()


def test_a_simulated_arrays_dtype_names_its_format():
    half, brain = (fpsim.asarray([0.1, 3], arithmetic=name) for name in ("fp16", "bf16"))
    assert half.dtype == np.float16 and str(brain.dtype) == "bfloat16"
    assert half.astype(brain.dtype)[0].item() == 0.10009765625
    assert np.zeros_like(brain, dtype=brain.dtype).arithmetic == brain.arithmetic
    assert np.sum(half, dtype=half.dtype).item() == np.float16(0.1) + np.float16(3)
    with pytest.raises(fpsim.UnsupportedError):
        np.sum(half, dtype=np.float64)


def test_a_sweep_is_a_data_frame_like_its_csv_file(tmp_path):
    pandas = pytest.importorskip("pandas")
    frame = pandas.DataFrame(fpsim.sweep([10, 20], order=["pairwise", "kahan"], csv=tmp_path / "rows.csv"))
    saved = pandas.read_csv(tmp_path / "rows.csv")
    assert frame.shape == saved.shape and len(frame) == 4
    pandas.testing.assert_frame_equal(frame[["n", "order", "value"]], saved[["n", "order", "value"]])
