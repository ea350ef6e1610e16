"""e4m3fnuz and e5m2fnuz, which have one zero, one NaN and no infinity, against ml_dtypes and PyTorch."""

import json
import struct

import numpy as np
import pytest

import fpsim
from fpsim import Arithmetic, Format, ieee
from fpsim.array.containers import from_bits, same_bits, to_bits
from fpsim.array.intake.foreign_arrays import as_source
from fpsim.data.read_file import read
from fpsim.data.read_options import ReadOptions
from fpsim.ieee.arithmetic import ROUNDINGS
from fpsim.ieee.formats import as_format
from fpsim.ieee.numbers import to_float

PATTERNS = np.arange(256, dtype=np.uint8)
NAN = 0x80


@pytest.fixture(params=["e4m3fnuz", "e5m2fnuz"])
def fmt(request):
    return as_format(request.param)


@pytest.fixture
def dtype(fmt):
    return getattr(pytest.importorskip("ml_dtypes"), f"float8_{fmt}")


def has_negative_zero(values):
    values = np.asarray(values)
    return bool((np.signbit(values) & (values == 0)).any())


def ties_and_their_neighbours(fmt):
    values = from_bits(PATTERNS[:128], fmt)
    values = np.append(values, 2 * values[-1] - values[-2])
    ties = (values[:-1] + values[1:]) / 2
    sizes = np.concatenate([values, ties, np.nextafter(ties, 0), np.nextafter(ties, np.inf), np.float32([np.inf])])
    return np.concatenate([sizes, -sizes, np.float32([np.nan])])


def test_every_pattern_reads_as_in_ml_dtypes(fmt, dtype):
    expected = PATTERNS.view(dtype).astype(np.float32)
    assert as_format(dtype) == as_format(np.dtype(dtype)) == fmt
    assert same_bits(from_bits(PATTERNS, fmt), expected).all()
    assert same_bits(np.array([to_float(bits, fmt) for bits in range(256)]), expected).all()
    assert same_bits(np.array([float(fmt.decode(bits)) for bits in range(256)]), expected).all()
    assert (to_bits(expected, fmt) == PATTERNS).all()


def test_every_tie_rounds_as_in_ml_dtypes(fmt, dtype):
    x = ties_and_their_neighbours(fmt)
    expected = x.astype(dtype)
    assert same_bits(fpsim.quantize(x, arithmetic=dtype), expected.astype(np.float32)).all()
    scalar = [ieee.convert(bits, "binary32", arithmetic=fmt).bits for bits in x.view(np.uint32).tolist()]
    assert scalar == expected.view(np.uint8).tolist()


@pytest.mark.parametrize(("op", "theirs"), [("add", np.add), ("sub", np.subtract), ("mul", np.multiply)])
def test_every_pair_gives_what_ml_dtypes_does(dtype, op, theirs):
    a, b = PATTERNS.view(dtype)[:, None], PATTERNS.view(dtype)
    with np.errstate(all="ignore"):
        assert same_bits(getattr(fpsim.array, op)(a, b, arithmetic=dtype), theirs(a, b).astype(np.float32)).all()


def test_a_tensor_brings_its_format(fmt):
    torch = pytest.importorskip("torch")
    x = ties_and_their_neighbours(fmt)
    tensor = torch.tensor(x).to(getattr(torch, f"float8_{fmt}"))
    assert same_bits(fpsim.quantize(x, arithmetic=tensor.dtype), tensor.float().numpy()).all()
    assert as_source(tensor).format == fmt and same_bits(as_source(tensor).values, tensor.float().numpy()).all()


@pytest.mark.parametrize("rounding", ROUNDINGS)
@pytest.mark.parametrize("switches", [False, True])
def test_arrays_equal_the_scalar_model(fmt, rounding, switches):
    options = {"arithmetic": Arithmetic(fmt, rounding, flush_subnormals=switches, saturate=switches), "seed": 1}
    edges = np.array([0, 1, 9, 64, 127, NAN, 129, 137, 192, 255])
    a, b = (x.ravel() for x in np.meshgrid(edges, edges))
    for op, operands in (("add", (a, b)), ("mul", (a, b)), ("div", (a, b)), ("fma", (a, b, a[::-1])), ("tanh", (a,))):
        got = getattr(fpsim.array, op)(*(from_bits(x, fmt) for x in operands), **options)
        rows = enumerate(np.transpose(operands).tolist())
        expected = [getattr(ieee, op)(*row, index=i, **options).bits for i, row in rows]
        assert same_bits(got, from_bits(np.array(expected), fmt)).all(), op


def test_neighbours_step_over_the_nan(fmt):
    ascending = [*range(255, NAN, -1), *range(NAN)]
    assert [fmt.next_up(bits) for bits in ascending] == [*ascending[1:], None]
    assert [fmt.next_down(bits) for bits in ascending] == [None, *ascending[:-1]]
    assert fmt.next_up(NAN) is fmt.next_down(NAN) is None


def test_it_holds_no_format_with_a_negative_zero(fmt):
    assert as_format("binary16").holds(fmt) and not fmt.holds(as_format("e2m1"))
    assert not Format(6, 4, specials="none").holds(fmt)


@pytest.mark.parametrize("order", ["sequential", "pairwise", "kahan", "exact", "warp"])
def test_no_sum_or_product_gives_negative_zero(fmt, order):
    tiny = float(fmt.min_subnormal)
    down = Arithmetic(fmt, "down")
    assert not has_negative_zero(fpsim.reduce([1, 1, -1, -1], arithmetic=down, order=order).value)
    assert not has_negative_zero(fpsim.dot([tiny] * 5, [-tiny] * 5, arithmetic=fmt, order=order).value)
    cumulative = fpsim.evaluate(lambda x: np.copysign(1, np.cumsum(x)), [1, -1, 1, -1], arithmetic=down)
    assert cumulative.value.tolist() == [1] * 4


@pytest.mark.parametrize("zero", [lambda x: -(x - x), lambda x: np.copysign(x - x, -x), lambda x: np.ceil(-x)])
def test_no_exact_step_gives_negative_zero(fmt, zero):
    def sign(x):
        return np.copysign(x, zero(x))

    assert fpsim.evaluate(sign, [0.5], arithmetic=fmt).value.tolist() == [0.5]
    assert np.asarray(sign(fpsim.asarray([0.5], arithmetic=fmt))).tolist() == [0.5]


@pytest.mark.parametrize(("text", "bits"), [("-0", 0), ("-(1 - 1)", 0), ("-1e-9", 0), ("-1e9", NAN), ("-(1/0)", NAN)])
def test_explain(fmt, text, bits):
    explanation = fpsim.explain(text, arithmetic=fmt)
    record = explanation.to_dict()
    assert explanation.bits == bits and record["stored"] != "-0" and json.dumps(record["value"]) != "-0.0"
    assert ("nan (quiet)" if bits else "zero (positive)") in str(explanation)


def test_files(fmt, tmp_path):
    header = json.dumps({"x": {"dtype": f"F8_{fmt.name.upper()}", "shape": [256], "data_offsets": [0, 256]}}).encode()
    (tmp_path / "x.safetensors").write_bytes(struct.pack("<Q", len(header)) + header + PATTERNS.tobytes())
    (tmp_path / "x.bin").write_bytes(PATTERNS.tobytes())
    for name, options in (("x.safetensors", ReadOptions()), ("x.bin", ReadOptions(raw=fmt.name))):
        source = read(str(tmp_path / name), options).source
        assert source.format == fmt and same_bits(source.values, from_bits(PATTERNS, fmt)).all()
