"""Block formats against torchao and gfloat, and the rules that neither of those covers."""

import ml_dtypes
import numpy as np
import pytest

import fpsim
from fpsim.array.containers import same_bits
from fpsim.array.rounding.block_formats import encode
from fpsim.ieee.blocks import BLOCK_FORMATS, SCALE_RULES, block_format

MX = [name for name in BLOCK_FORMATS if name.startswith("mx")]
MX_FLOATS = [name for name in MX if name != "mxint8"]
SHAPE = (24, 64)


def samples():
    """Rows of 64 float32 values, by kind."""
    rng = np.random.default_rng(5)
    normal = rng.standard_normal(SHAPE)
    few_bits = rng.integers(-64, 65, SHAPE) * 2.0 ** rng.integers(-6, 3, SHAPE)
    edges = normal / 8
    # Largest magnitudes at which some rule changes its mind, and their neighbours.
    marks = np.float32([1, 1.5, 1.75, 1.875, 1.9375, 1.96875, 1.984375, 1.9921875])
    edges[:, 0] = np.concatenate([marks, np.nextafter(marks, np.float32(0)), np.nextafter(marks, np.float32(2))])
    special = normal.copy()
    special[0::3, 3], special[1::3, 40], special[2::3, 7] = np.nan, np.inf, -np.inf
    found = {
        "weights": 0.02 * normal,
        "outliers": normal * np.where(rng.random(SHAPE) < 0.02, 300, 1),
        "relu": np.maximum(normal, 0),
        "bfloat16": normal.astype(ml_dtypes.bfloat16),
        "sorted": np.sort(normal),
        "constant": np.full(SHAPE, -0.1),
        "ties": few_bits,
        "edges": edges,
        "zeros": np.where(np.arange(64) < 32, np.copysign(0, normal), normal),
        "wide": normal * 2.0 ** rng.integers(-100, 120, (24, 1)),
        "huge": rng.uniform(-1, 1, SHAPE) * np.finfo(np.float32).max,
        "tiny": normal * 2.0 ** np.linspace(-149, -105, 24)[:, None],
        "special": special,
    }
    return {kind: x.astype(np.float32) for kind, x in found.items()}


SAMPLES = samples()


def by_torchao(x, name, rule):
    torch = pytest.importorskip("torch")
    mx = pytest.importorskip("torchao.prototype.mx_formats.mx_tensor")
    element = {
        "mxfp8": torch.float8_e4m3fn,
        "mxfp8-e5m2": torch.float8_e5m2,
        "mxfp6": "fp6_e3m2",
        "mxfp6-e2m3": "fp6_e2m3",
        "mxfp4": torch.float4_e2m1fn_x2,
    }[name]
    scales, elements = mx.to_mx(torch.from_numpy(x), element, 32, mx.ScaleCalculationMode(rule))
    values = mx.to_dtype(elements, scales, element, 32, torch.float32)
    return values.numpy(), scales.float().numpy()


@pytest.mark.slow
@pytest.mark.parametrize("rule", SCALE_RULES)
@pytest.mark.parametrize("name", MX_FLOATS)
def test_mx_equals_torchao(name, rule):
    fmt = block_format(f"{name}:scale={rule}")
    for kind, x in SAMPLES.items():
        values, scales = by_torchao(x, name, rule)
        compared = np.ones(scales.shape, bool)
        if rule == "rceil":
            # On a CPU torchao takes a rounded logarithm, which misses a ratio just above a power of two.
            ratio = np.abs(x).reshape(24, 2, 32).max(axis=-1) / np.float32(fmt.largest)
            fraction = np.frexp(ratio)[0]
            compared = ~((fraction > 0.5) & (fraction < 0.5 + 2.0**-17))
        assert same_bits(encode(x, fmt).scales, scales)[compared].all(), kind
        # Under the least scale, torchao divides by another number than it later multiplies by. gfloat covers those.
        compared &= (scales != 2.0**-127) | (kind == "zeros")
        assert compared.mean() > 0.85 or kind == "tiny"
        same = same_bits(fpsim.quantize(x, arithmetic=str(fmt)), values)
        assert same[np.repeat(compared, 32, axis=1)].all(), kind


@pytest.mark.slow
@pytest.mark.parametrize("name", MX)
def test_mx_equals_gfloat(name):
    gfloat = pytest.importorskip("gfloat")
    formats = pytest.importorskip("gfloat.formats")
    fmt = BLOCK_FORMATS[name]
    info = getattr(formats, "format_info_" + ("mxint8" if fmt.integers else f"{name[:5]}_{fmt.element}"))
    doubles = np.random.default_rng(1).standard_normal((3, 64))
    # Each would round the other way if it went through binary32 first.
    doubles[0, :4] = 7.9, 2.5 + 1e-12, 2.125 + 1e-12, 2.03125 + 1e-12
    infinite = SAMPLES["special"][1:3]
    for x in [doubles, infinite, SAMPLES["tiny"][::2], *(x[::8] for kind, x in SAMPLES.items() if kind != "special")]:
        rows = x.astype(np.float64).reshape(-1, 32)
        with np.errstate(all="ignore"):
            want = np.float32([gfloat.quantize_block(info, row, gfloat.compute_scale_amax) for row in rows])
        assert same_bits(fpsim.quantize(x, arithmetic=name).reshape(-1, 32), want).all()


@pytest.mark.slow
def test_nvfp4_equals_torchao():
    torch = pytest.importorskip("torch")
    nv = pytest.importorskip("torchao.prototype.mx_formats.nvfp4_tensor")
    special = SAMPLES["special"]
    more = {"infinite": special[1:2], "very tiny": SAMPLES["weights"] * np.float32(2.0**-112)}
    for kind, x in (SAMPLES | more).items():
        tensor = torch.from_numpy(x)
        scale = nv.per_tensor_amax_to_scale(tensor.abs().max())
        want = nv.NVFP4Tensor.to_nvfp4(tensor, per_tensor_scale=scale).dequantize(torch.float32).numpy()
        assert same_bits(fpsim.quantize(x, arithmetic="nvfp4"), want).all(), kind


def test_a_large_value_coarsens_only_its_own_block():
    x = np.float32([100, 20, 3, *[0] * 29, 3])
    assert fpsim.quantize(x, arithmetic="mxfp4")[[0, 1, 2, 32]].tolist() == [96, 16, 0, 3]


def test_rceil_is_exact_just_above_a_power_of_two():
    top = np.float32(448 * 1024)
    scales = [encode(np.float32([x]), block_format("mxfp8:scale=rceil")).scales[0] for x in (top, top + top / 2**23)]
    assert scales == [1024, 2048]


@pytest.mark.parametrize("name", BLOCK_FORMATS)
def test_a_ragged_block_is_as_if_padded_with_zeros(name):
    for length in (1, 17, 33, 63):
        x = SAMPLES["outliers"][:, :length]
        padded = np.pad(x, [(0, 0), (0, 64 - length)])
        assert same_bits(fpsim.quantize(x, arithmetic=name), fpsim.quantize(padded, arithmetic=name)[:, :length]).all()


@pytest.mark.parametrize("name", BLOCK_FORMATS)
def test_shapes_layouts_and_zeros(name):
    for shape in ((), (0,), (3, 0), (0, 5), (2, 3, 40)):
        zeros = fpsim.quantize(np.zeros(shape), arithmetic=name)
        assert (zeros.shape, zeros.dtype, zeros.any()) == (shape, np.float32, False)
    x = SAMPLES["weights"].astype(np.float16)
    want = fpsim.quantize(x.astype(np.float32), arithmetic=name)
    for same in (x, np.asfortranarray(x), x.astype(">f8"), x.tolist()):
        assert same_bits(fpsim.quantize(same, arithmetic=name), want).all()


def test_text_is_rounded_once():
    texts = ["4", "2.5", "2.50000000000000000000001", "-3.49999999999999999999999"]
    assert fpsim.quantize(texts, arithmetic="mxfp4").tolist() == [4, 2, 3, -3]


@pytest.mark.parametrize(
    ("spec", "message"),
    [
        ("mxfp5", "unknown block format"),
        ("mxfp4:scale=up", "unknown scale"),
        ("mxfp4:size=16", "its options are scale"),
        ("mxfp4:", "its options are scale"),
        ("nvfp4:scale=ceil", "it takes none"),
    ],
)
def test_a_bad_name_is_refused(spec, message):
    with pytest.raises(fpsim.InputError, match=message):
        fpsim.quantize([1.0], arithmetic=spec)
