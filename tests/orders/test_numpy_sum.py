"""The numpy order against the NumPy that is installed."""

import numpy as np
import pytest

import fpsim
from tests.oracles import normal, same

ORDER = f"numpy:version={'.'.join(np.__version__.split('.')[:2])}"
DTYPES = [np.float16, np.float32, np.float64]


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
    assert fpsim.dot([1.0], [1.0], order="numpy").evidence == "model"
