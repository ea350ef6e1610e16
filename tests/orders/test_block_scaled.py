"""Products whose factors are in a block format, and the tensor cores that take them."""

import numpy as np
import pytest

import fpsim
from fpsim.array.containers import from_bits, same_bits, to_bits
from fpsim.array.rounding.block_formats import Blocks, encode
from fpsim.compute import tiling
from fpsim.ieee.blocks import BLOCK_FORMATS
from fpsim.matrix_units.block_scaled import plain_scaled_chain, scaled_chain
from fpsim.orders.products.block_scaled import unit_for
from tests.conftest import ROOT

B200 = fpsim.Device("b200")
ON_CORES = [name for name in BLOCK_FORMATS if name != "mxint8"]
CORE = {"order": "tensor-core", "device": "b200"}


def matrices(rows=5, depth=150, columns=4, spread=6):
    rng = np.random.default_rng(depth)
    shapes = (rows, depth), (depth, columns), (rows, columns)
    return [(rng.standard_normal(s) * 2.0 ** rng.integers(-spread, spread + 1, s)).astype(np.float32) for s in shapes]


def edge_cases(fmt, count, depth):
    """Rows of elements of every class, scales from all of their range, and accumulators to match."""
    rng = np.random.default_rng(depth)
    sides = []
    for _ in range(2):
        elements = from_bits(rng.integers(0, 2**fmt.element.width, (count, depth)), fmt.element)
        elements[~np.isfinite(elements) & (rng.random((count, 1)) < 0.9)] = 0
        elements[rng.random(elements.shape) < rng.choice([0, 0.5, 0.97], (count, 1))] = 0
        shape = count, depth // fmt.size
        if fmt.scale_format is None:
            centre = rng.choice([0, 0, 0, -66, -72, 58, -127, 127], (count, 1))
            powers = np.clip(centre + rng.integers(-12, 13, shape), -127, 127)
            scales = np.where(rng.random(shape) < 0.005, np.nan, 2.0**powers).astype(np.float32)
        else:
            scales = from_bits(rng.integers(0, 128, shape), fmt.scale_format)
        sides.append(Blocks(elements, scales))
    # A group whose products cancel still takes part in lining up.
    sides[0].elements[::7, :16] = 1
    sides[1].elements[::7, :16] = np.tile([1, -1], 8)
    c = rng.standard_normal(count) * 2.0 ** rng.choice([0, 0, 10, -10, -30, 30, -130, -145, 125], count)
    c = np.where(rng.random(count) < 0.3, rng.choice([0, 0, 0, 0, -0.0, np.inf, -np.inf, np.nan], count), c)
    return *sides, c.astype(np.float32)


def modelled(fmt, a, b, c):
    return scaled_chain(unit_for(B200, fmt), fmt, a.arranged(np.transpose), b.arranged(np.transpose), c)


def by_mmasim(fmt, a, b, c):
    torch = pytest.importorskip("torch")
    sim = pytest.importorskip("mmasim.nv_ptx.sim")
    width, element = fmt.element.width, fmt.element.name
    k, kind = (64, "mxf4nvf4") if width == 4 else (32, "mxf8f6f4")
    scale = "ue8m0" if fmt.scale_format is None else "ue4m3"
    name = f"m128n8k{k}.kind::{kind}.block{fmt.size}.f32.{element}.{element}.{scale}"
    instruction = sim.TCGen05MMABlockScale("Blackwell", name)

    def elements(side, first):
        bits = to_bits(side.elements[:, first : first + k], fmt.element)
        packed = bits[:, ::2] << 4 | bits[:, 1::2] if width == 4 else bits
        return torch.from_numpy(packed).view(instruction.a_type)

    def scales(side, first):
        return torch.from_numpy(side.scales[:, first // fmt.size : (first + k) // fmt.size]).to(instruction.s_type)

    total = torch.from_numpy(c)
    for first in range(0, a.elements.shape[1], k):
        total = instruction.dpa(elements(a, first), elements(b, first), total, scales(a, first), scales(b, first))
    return total.numpy()


@pytest.mark.slow
@pytest.mark.parametrize("name", ON_CORES)
def test_the_unit_equals_mmasim(name):
    fmt = BLOCK_FORMATS[name]
    for depth in (64, 128):
        case = edge_cases(fmt, 2000, depth)
        want = by_mmasim(fmt, *case)
        assert np.isfinite(want).mean() > 0.5
        assert same_bits(modelled(fmt, *case), want).all()


@pytest.mark.parametrize("name", ON_CORES)
def test_the_fast_form_equals_the_plain_one(name):
    fmt = BLOCK_FORMATS[name]
    a, b, c = edge_cases(fmt, 60, 96)
    rows = [[side.arranged(lambda x, i=i: x[i]) for side in (a, b)] for i in range(len(c))]
    plain = [plain_scaled_chain(unit_for(B200, fmt), fmt, *row, float(c[i])) for i, row in enumerate(rows)]
    assert same_bits(modelled(fmt, a, b, c), np.array(plain)).all()


@pytest.mark.parametrize("name", ON_CORES)
def test_a_ragged_matmul_is_the_unit_on_each_row_and_column(name, monkeypatch):
    monkeypatch.setattr(tiling, "TILE_OUTPUTS", 3)
    fmt = BLOCK_FORMATS[name]
    a, b, c = matrices()
    left, right = encode(a, fmt), encode(b.T, fmt)
    result = fpsim.matmul(a, b, c, storage=name, **CORE)
    for i, j in np.ndindex(c.shape):
        row, column = left.arranged(lambda x, i=i: x[i]), right.arranged(lambda x, j=j: x[j])
        if name == "nvfp4":
            total = np.float32(plain_scaled_chain(unit_for(B200, fmt), fmt, row, column, 0.0))
            want = total * (np.float32(left.tensor_scale) * np.float32(right.tensor_scale)) + c[i, j]
        else:
            want = plain_scaled_chain(unit_for(B200, fmt), fmt, row, column, float(c[i, j]))
        assert result.value[i, j] == want
    assert (result.settings["storage"], result.order, result.evidence) == (name, "tensor-core", "source")


@pytest.mark.parametrize("name", ["mxfp8:scale=rceil", "mxfp4:scale=ceil", "mxint8", "nvfp4"])
@pytest.mark.parametrize("order", ["sequential", "pairwise", "kahan", "exact", "tiled", "split-k"])
def test_other_orders_add_the_quantized_values(name, order):
    a, b, c = matrices(depth=40)
    stored = fpsim.quantize(a, arithmetic=name), fpsim.quantize(b.T, arithmetic=name).T
    options = {"order": order, "fma": order != "kahan"}
    result, plain = fpsim.matmul(a, b, c, storage=name, **options), fpsim.matmul(*stored, c, **options)
    assert same_bits(result.value, plain.value).all()
    assert (result.exact == plain.exact).all()
    moved = np.float64(stored[0]) @ stored[1] - np.float64(a) @ b
    np.testing.assert_allclose(result.storage_error, moved, rtol=1e-9, atol=1e-9)


@pytest.mark.parametrize("name", ["mxfp8", "mxfp4:scale=even", "nvfp4"])
@pytest.mark.parametrize("options", [{}, CORE])
def test_dot_linear_and_batches_agree_with_matmul(name, options):
    a, b, c = matrices()
    options = {"storage": name, **options}
    want = fpsim.matmul(a, b, c[0], **options)
    linear = fpsim.evaluate("linear", a, b.T, c[0], **options)
    assert same_bits(linear.value, want.value).all() and linear.evidence == want.evidence
    np.testing.assert_allclose(linear.error, want.error, atol=1e-9)
    assert same_bits(fpsim.dot(a[:, None], b.T, c[0], **options).value, want.value).all()
    assert same_bits(fpsim.matmul(np.stack([a, a]), b, c[0], **options).value[1], want.value).all()
    assert fpsim.matmul(a[0], b[:, 0], **options).value == fpsim.dot(a[0], b[:, 0], **options).value
    assert fpsim.matmul(a[:, :0], b[:0], c, **options).value.tolist() == c.tolist()


@pytest.mark.parametrize("name", ON_CORES)
def test_the_bound_holds(name):
    for spread, size in ((0, 1), (12, 1), (3, 2.0**-62), (3, 2.0**-70), (3, 2.0**40)):
        a, b, _ = (np.abs(x) * np.float32(size) for x in matrices(depth=300, spread=spread))
        result = fpsim.matmul(a, b, storage=name, **CORE)
        assert (np.abs(result.error) <= result.bound).all()
        assert size < 1 or (result.bound < 1e-4 * result.magnitude).all()


def test_a_nan_spoils_its_row_in_mx_and_everything_in_nvfp4():
    a, b, _ = matrices()
    a[1, 7] = np.nan
    for options in ({}, CORE):
        assert np.isnan(fpsim.matmul(a, b, storage="mxfp4", **options).value).sum(axis=1).tolist() == [0, 4, 0, 0, 0]
        assert np.isnan(fpsim.matmul(a, b, storage="nvfp4", **options).value).all()


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"device": "h100"}, "h100 has no tensor core for mxfp4 inputs; use b200"),
        ({"storage": "mxint8"}, "b200 has no tensor core for mxint8"),
        ({"order": "tensor-core:k=4"}, "no model for mxfp4"),
        ({"arithmetic": "binary16"}, "accumulates mxfp4 products in binary32"),
        ({"fma": False}, "no unfused form"),
    ],
)
def test_what_has_no_unit_is_refused(options, message):
    a, b, _ = matrices()
    options = {"storage": "mxfp4", **CORE, **options}
    with pytest.raises(fpsim.UnsupportedError, match=message):
        fpsim.matmul(a, b, **options)
    if "fma" not in options:
        with pytest.raises(fpsim.UnsupportedError, match=message):
            fpsim.evaluate("linear", a, b.T, **options)


def test_only_a_product_takes_a_block_format_and_only_as_its_storage():
    x = np.ones((4, 32), np.float32)
    calls = [
        lambda: fpsim.reduce(x, storage="mxfp4"),
        lambda: fpsim.evaluate("softmax", x, storage="nvfp4"),
        lambda: fpsim.evaluate("attention", x, x, x, storage="mxfp8"),
        lambda: fpsim.evaluate(lambda a: a @ a.T, x, storage="mxfp8"),
        lambda: fpsim.dot(x, x, arithmetic="mxfp4"),
        lambda: fpsim.dot(x, x, result_format="mxfp4"),
        lambda: fpsim.Arithmetic("mxfp4", "stochastic"),
        lambda: fpsim.sweep(32, storage="mxfp4"),
        lambda: fpsim.diagnose("sum", x, got=128.0, storage="mxfp4"),
    ]
    for call in calls:
        with pytest.raises(fpsim.InputError, match=r"^[^\n]*names a block format[^\n]*$"):
            call()


def test_a_sweep_varies_block_formats_and_resumes(tmp_path):
    storages = ["mxfp8", "mxfp4:scale=rceil", "nvfp4", "e4m3"]
    options = {"op": "matmul", "storage": storages, "csv": tmp_path / "rows.csv", **CORE}
    first, again = fpsim.sweep([40, 96], **options), fpsim.sweep([40, 96], **options)
    assert list(first.series) == storages
    assert (first.resumed, again.resumed, again.rows) == (0, 8, first.rows)
    assert all(abs(row["error"]) <= row["bound"] for row in first.rows)
    with pytest.raises(fpsim.UnsupportedError, match="a100 has no tensor core for mxfp8"):
        fpsim.sweep(40, op="dot", storage="mxfp8", order="tensor-core", device="a100")


def test_a_sweep_measures_what_quantizing_cost_and_extends_a_released_file(tmp_path):
    path = tmp_path / "rows.csv"
    path.write_bytes((ROOT / "tests/samples/sweep-v1.csv").read_bytes())
    study = fpsim.sweep(64, op="matmul", storage="mxfp4", csv=path)
    a, b = (np.float64(fpsim.generate("normal", shape, seed=i)) for i, shape in enumerate([(8, 64), (64, 8)]))
    moved = np.float64(fpsim.quantize(a, arithmetic="mxfp4")) @ fpsim.quantize(b.T, arithmetic="mxfp4").T - a @ b
    assert study.rows[0]["quantization_error"] == pytest.approx(abs(moved).max() / abs(a @ b).max())
    assert "quantizing" in str(study)
    assert fpsim.sweep(100, order=["random", "kahan"], csv=path).resumed == 1
    assert fpsim.sweep(64, op="matmul", storage="mxfp4", csv=path).rows == study.rows
