"""The numpy order against the NumPy that is installed."""

import numpy as np
import pytest

import fpsim
from tests.layouts import random_layout
from tests.oracles import normal, same

ORDER = f"numpy:version={'.'.join(np.__version__.split('.')[:2])}"
DTYPES = [np.float16, np.float32, np.float64]


@pytest.mark.slow
@pytest.mark.parametrize("dtype", DTYPES)
def test_one_dimension(dtype):
    x = normal(10**7, dtype=dtype)
    for n in [*range(20), 127, 128, 129, 255, 1000, 8191, 8192, 8193, 20_001, 131_073, 10**7]:
        assert same(fpsim.reduce(x[:n], order=ORDER).value, np.sum(x[:n])), n


LAYOUTS = {
    "c": lambda x: x,
    "fortran": np.asfortranarray,
    "reversed": lambda x: x[::-1],
    "sliced": lambda x: x[:, 1:],
    "stepped": lambda x: x[:, ::2],
    "swapped": lambda x: x.astype(x.dtype.newbyteorder()),
    "unaligned": lambda x: np.frombuffer(b"\0" + x.tobytes(), x.dtype, offset=1).reshape(x.shape),
    "broadcast": lambda x: np.broadcast_to(x[:1], x.shape),
}


@pytest.mark.slow
@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("layout", LAYOUTS)
def test_matrices_in_every_layout(dtype, layout):
    for shape in [(3, 20_000), (20_000, 3), (100, 301), (9000, 2), (1, 9000), (5, 5001)]:
        x = LAYOUTS[layout](normal(shape, dtype=dtype))
        for axis in (None, 0, 1):
            assert same(fpsim.reduce(x, axis=axis, order=ORDER).value, np.sum(x, axis=axis)), (shape, axis)
            assert same(fpsim.reduce(x, op="mean", axis=axis, order=ORDER).value, np.mean(x, axis=axis)), (shape, axis)


def test_three_dimensions_and_casts():
    x = normal((40, 50, 60)).transpose(1, 2, 0)
    for axis in (None, 0, 1, 2):
        assert same(fpsim.reduce(x, axis=axis, order=ORDER).value, x.sum(axis=axis))
    half = normal(50_000, dtype=np.float16)
    assert fpsim.reduce(half, storage="binary16", order=ORDER).value == half.sum(dtype=np.float32)


def test_evidence_is_hardware_only_for_what_numpy_runs():
    assert fpsim.reduce([1.0], order="numpy").evidence == "hardware"
    assert fpsim.reduce([1.0], order="numpy", arithmetic="bfloat16").evidence == "model"
    assert fpsim.dot([1.0], [1.0], order="numpy", fma=False).evidence == "model"


@pytest.mark.slow
@pytest.mark.parametrize("dtype", DTYPES)
def test_random_layouts(dtype):
    random = np.random.default_rng(11)
    for _ in range(250):
        x = random_layout(random, dtype)
        for axis in (None, int(random.integers(x.ndim))):
            op = ("sum", "mean")[random.integers(2)]
            result = fpsim.reduce(x, op=op, axis=axis, order=ORDER)
            assert same(result.value, getattr(np, op)(x, axis=axis)), (op, x.shape, x.strides, axis)
            assert result.evidence == "hardware"


def test_a_broadcast_column():
    x = np.broadcast_to(fpsim.generate("normal", (100, 1)), (100, 50))
    assert fpsim.reduce(x, order="numpy").value == x.sum() == np.float32(-319.0564)


def test_a_half_precision_mean_is_not_rounded_twice():
    # The quotient is just over a tie of binary16, and binary32 would round it onto the tie.
    x = np.ones(16_387, dtype=np.float16)
    x[:2] = 9, 1 + 2.0**-9
    assert fpsim.reduce(x, op="mean", order=ORDER).value == x.mean()
    assert same(fpsim.reduce(x[None], op="mean", axis=1, order=ORDER).value, x[None].mean(axis=1))


def test_the_label_weakens_where_numpy_is_unknown():
    x = normal((4, 6), dtype=np.float64)
    labels = [fpsim.reduce(x, order=f"numpy:version={v}").evidence for v in ("1.25", "2.5", "2.6", "3.0")]
    assert labels == ["model", "hardware", "model", "model"]
    assert fpsim.reduce(x.T, order="numpy", arithmetic="binary32").evidence == "hardware"
    assert fpsim.reduce(x[:, 1:], order="numpy", arithmetic="binary32").evidence == "model"
    assert fpsim.reduce(x, op="mean", order="numpy", arithmetic="binary16", storage="binary64").evidence == "model"
