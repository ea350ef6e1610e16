"""Every kind of Python input gives the same bits."""

import array
from decimal import Decimal
from fractions import Fraction

import ml_dtypes
import numpy as np
import pytest

import fpsim
from fpsim import InputError
from tests.oracles import normal

X = normal(64)
WANT = int(np.add.accumulate(X)[-1].view(np.uint32))


class StandInCuPyArray:
    """A stand-in with the few members of a CuPy array that fpsim touches. It tests plumbing only."""

    __cuda_array_interface__ = None

    def __init__(self, values):
        self.values, self.shape, self.strides, self.itemsize = (values, values.shape, values.strides, values.itemsize)

    def get(self):
        return self.values.copy()


@pytest.mark.parametrize(
    "values",
    [
        X.tolist(),
        tuple(X),
        iter(X.tolist()),
        [repr(float(x)) for x in X],
        [Fraction(float(x)) for x in X],
        [Decimal(float(x)) for x in X],
        array.array("f", X.tolist()),
        X.astype(">f4"),
        np.repeat(X, 2)[::2],
        np.asfortranarray(X.reshape(8, 8)),
        np.frombuffer(b"\0" + X.tobytes(), np.float32, offset=1),
        list(X.reshape(8, 8)),
        StandInCuPyArray(X),
    ],
    ids=lambda values: type(values).__name__,
)
def test_containers_and_layouts(values):
    assert fpsim.reduce(values).bits == WANT


def test_the_default_arithmetic_follows_the_dtype():
    for dtype, name in [(np.float16, "binary16"), (ml_dtypes.bfloat16, "bfloat16"), (np.float64, "binary64")]:
        assert fpsim.reduce(X.astype(dtype)).format.name == name
    for values in (X.astype(ml_dtypes.float8_e4m3fn), np.arange(5), [0.1], [True]):
        assert fpsim.reduce(values).format.name == "binary32"
    assert fpsim.reduce(X, storage="bf16").format.name == "binary32"
    assert fpsim.reduce(X, storage="fp64").format.name == "binary64"


def test_nothing_is_rounded_through_float64():
    tie_and_a_bit = 2**60 + 2**36 + 1
    for values in ([tie_and_a_bit], [tie_and_a_bit, 0.0], np.array([tie_and_a_bit]), [str(tie_and_a_bit)]):
        assert fpsim.reduce(values).exact == 2**60 + 2**37
    assert fpsim.reduce(["1.00000005960464477539062500000001"]).bits == 0x3F800001


def test_halfway_text_is_stored_correctly(reference_data):
    rows = [line.split() for line in (reference_data("parse") / "generated_halfway.txt").read_text().splitlines()]
    for column, name in enumerate(("binary16", "binary32", "binary64")):
        stored = fpsim.reduce([[row[3] for row in rows]], axis=0, arithmetic=name)
        assert stored.bits.tolist() == [int(row[column], 16) for row in rows]


def test_real_tensors():
    torch = pytest.importorskip("torch")
    assert fpsim.reduce(torch.tensor(X, requires_grad=True) * 1).bits == WANT
    half = fpsim.reduce(torch.tensor(X).bfloat16())
    assert (half.format.name, half.bits) == ("bfloat16", fpsim.reduce(X, arithmetic="bf16").bits)
    assert fpsim.scatter_add(torch.ones(3), torch.tensor([0, 1, 1]), size=2).value.tolist() == [1, 2]


def test_real_jax_arrays():
    jnp = pytest.importorskip("jax.numpy")
    assert fpsim.reduce(jnp.asarray(X)).bits == WANT
    assert fpsim.reduce(jnp.asarray(X, dtype="bfloat16")).format.name == "bfloat16"


@pytest.mark.parametrize(
    "values",
    [None, {1: 2}, [[1], [1, 2]], ["one"], [1j], [None], np.ma.masked_equal([1, 2], 1), np.zeros(2, "M8[s]"), object()],
)
def test_what_holds_no_numbers_is_refused(values):
    with pytest.raises(InputError):
        fpsim.reduce(values)
