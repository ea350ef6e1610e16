"""A product whose factors were block-quantized is explained as such, and a bug is not."""

import ml_dtypes
import numpy as np
import pytest

import fpsim

RNG = np.random.default_rng(3)
A = RNG.standard_normal((12, 200)).astype(np.float32)
B = (0.02 * RNG.standard_normal((200, 10))).astype(np.float32)
BIAS = RNG.standard_normal(10).astype(np.float32)


def by_numpy(name, a=A, b=B):
    return fpsim.quantize(a, arithmetic=name) @ fpsim.quantize(b.T, arithmetic=name).T


@pytest.mark.slow
@pytest.mark.parametrize(
    "name", ["mxfp8", "mxfp8-e5m2:scale=rceil", "mxfp6-e2m3:scale=ceil", "mxfp4:scale=even", "mxint8", "nvfp4"]
)
def test_the_format_is_named(name):
    (finding,) = fpsim.diagnose("matmul", A, B, got=by_numpy(name)).findings
    assert finding.verdict == "lower-precision"
    named = finding.mechanism.removeprefix("inputs quantized to ")
    # Rules that keep every value clear of the ends of a wide element's range give the same values.
    assert named.partition(":")[0] == name.partition(":")[0]
    np.testing.assert_allclose(by_numpy(named), by_numpy(name), atol=1e-5)


@pytest.mark.parametrize("name", ["mxfp8", "nvfp4"])
def test_the_block_scaled_unit_is_recognised(name):
    a, b = np.abs(np.tile(A, 8)), np.abs(np.tile(B, (8, 1)))
    got = fpsim.matmul(a, b, storage=name, order="tensor-core", device="b200").value
    for options, verdict in (({}, "lower-precision"), ({"storage": name}, "rounding")):
        (finding,) = fpsim.diagnose("matmul", a, b, got=got, **options).findings
        assert finding.verdict == verdict
        assert "tensor-core on b200" in map(str, finding.matches)


@pytest.mark.parametrize("name", ["mxfp8", "nvfp4"])
def test_a_bfloat16_linear_layer(name):
    x, weight, bias = (x.astype(ml_dtypes.bfloat16) for x in (A, B.T, BIAS))
    got = (by_numpy(name, x, weight.T) + bias.astype(np.float32)).astype(ml_dtypes.bfloat16)
    (finding,) = fpsim.diagnose("linear", x, weight, bias, got=got).findings
    assert (finding.verdict, finding.mechanism) == ("lower-precision", f"inputs quantized to {name}")
    assert fpsim.diagnose("linear", x, weight, bias, got=got, storage=name).verdict == "rounding"


def test_one_dot_product():
    got = by_numpy("mxfp4", A[0], B[:, 0])
    assert fpsim.diagnose("dot", A[0], B[:, 0], got=got).findings[0].mechanism == "inputs quantized to mxfp4"


def test_bugs_beside_quantization_are_still_bugs():
    one_wrong = by_numpy("mxfp4")
    one_wrong[3, 4] *= 1.01
    wrong_axis = fpsim.quantize(A, arithmetic="mxfp4") @ fpsim.quantize(B, arithmetic="mxfp4")
    for got in (one_wrong, wrong_axis, by_numpy("mxfp4", A[:, :192], B[:192]), by_numpy("mxfp4") / 2):
        for options in ({}, {"storage": "mxfp4"}):
            assert fpsim.diagnose("matmul", A, B, got=got, **options).verdict == "not-rounding"


@pytest.mark.slow
def test_no_format_is_named_by_chance_for_a_few_coarse_outputs():
    for row in A:
        got = (row @ B[:, :2] * 1.04).astype(ml_dtypes.bfloat16)
        assert "quantized" not in fpsim.diagnose("matmul", row, B[:, :2], got=got).findings[0].mechanism


def test_another_rule_than_the_stated_one_gets_a_hint():
    (finding,) = fpsim.diagnose("matmul", A, B, got=by_numpy("mxfp4:scale=rceil"), storage="mxfp4").findings
    assert any("leave out the storage" in suspect for suspect in finding.suspects)
