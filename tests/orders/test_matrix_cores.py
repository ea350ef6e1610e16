"""AMD's matrix cores against recorded hardware, MMA-Sim and their plain specifications."""

from dataclasses import replace

import numpy as np
import pytest

import fpsim
from fpsim import Arithmetic, Device, Format, UnsupportedError
from fpsim.array.containers import from_bits, same_bits
from fpsim.ieee.formats import BINARY32, as_format
from fpsim.verify.checks.inputs import hard_values
from fpsim.verify.checks.matrix_cores import DATA
from fpsim.verify.checks.tensor_inputs import register_format
from tests.orders.tensor_oracle import AMD_GPUS, mmasim_amd_dots

DEVICES = (*AMD_GPUS, "w7900")
UNITS = {(name, core.storage.name): core for name in DEVICES for core in Device(name).tensor_cores}
MFMA_TYPES = {"f16": "binary16", "bf16": "bfloat16", "xf32": "binary32", "fp8": "e4m3fnuz", "bf8": "e5m2fnuz"}


def dot(device, storage, a, b, c=None):
    return fpsim.dot(a, b, c, storage=storage, arithmetic="binary32", order="tensor-core", device=device)


def values(words, fmt=BINARY32):
    return from_bits(np.array([int(word, 16) for word in words]), as_format(fmt))


def edge_cases(storage, rows):
    """The probes of `fpsim verify`, values of every class, and terms spread over the whole range that nearly cancel."""
    fmt = as_format(storage)
    parts = [DATA[kind](fmt, BINARY32) for kind in ("cancelling", "mixed", "floor", "tiny", "special")]
    shape = (rows, parts[0][0].shape[1])
    for a, b, c in (DATA[kind](fmt, BINARY32) for kind in ("apart", "ties")):
        parts.append((np.hstack([a, 0 * a]), np.hstack([b, 0 * b]), c))
    random = np.random.default_rng(7)

    def sparse(x):
        return np.where(random.random(shape) < random.random((rows, 1)), x, np.copysign(0, x))

    def spread(shape, fmt, centre):
        below = random.integers(0, 1 + random.choice([0, 3, 14, 40], (rows, 1)), shape)
        x = np.ldexp(random.choice([-1, 1], shape) * random.choice([1, 1.5, 1.999, 1.37], shape), centre - below)
        return fpsim.quantize(x, arithmetic=Arithmetic(fmt, saturate=True))

    a, b = (sparse(hard_values(rows * shape[1], fmt, part).reshape(shape)) for part in (1, 2))
    parts.append((a, b, hard_values(rows, BINARY32, 3)))
    centre = random.integers(max(fmt.min_exponent, -75), min(fmt.max_exponent, 66) + 1, (rows, 1))
    a, b = sparse(spread(shape, fmt, centre)), spread(shape, fmt, centre)
    c = spread((rows, 1), BINARY32, 2 * centre + random.integers(-28, 12, (rows, 1)))[:, 0]
    cancelling = fpsim.quantize(-(a.astype(float) * b)[:, :2].sum(axis=1), arithmetic="binary32")
    parts += [(a, b, c), (a, b, cancelling)]
    a, b, c = (np.concatenate(x) for x in zip(*parts, strict=True))
    return fpsim.quantize(a, arithmetic=fmt), fpsim.quantize(b, arithmetic=fmt), c


def mixed_bytes(e4m3, e5m2, c):
    """One factor of each 8-bit type. Over 256, e4m3fnuz's subnormals start where e5m2fnuz's do."""
    core = replace(UNITS["mi300x", "e5m2fnuz"], storage=Format(5, 3, bias=16, specials="fnuz"))
    return core.chain(e4m3 / 256, e5m2, np.float64(c) / 256) * 256


def test_every_mi300x_recording(reference_data):
    lines = (reference_data("amd-mi300x") / "cases.txt").read_text().splitlines()
    assert len(lines) == 71
    for line in lines:
        form, *words = line.split()
        *factors, c, d = values(words)
        a, b = np.split(np.array(factors), 2)
        types = [MFMA_TYPES[part] for part in form.split("_") if part in MFMA_TYPES]
        if len(types) == 2:
            assert same_bits(mixed_bytes(*((a, b) if types[0] == "e4m3fnuz" else (b, a)), c), d), line
        else:
            assert same_bits(dot("mi300x", types[0], a, b, c).value, d), line


def test_every_rdna3_recording(reference_data):
    lines = (reference_data("amd-rdna3") / "dot2.txt").read_text().splitlines()
    assert len(lines) == 48
    for line in lines:
        storage, *words = line.split()
        a, b = (values([word[4:], word[:4]], storage) for word in words[:2])
        c, d = values(words[2:])
        assert same_bits(dot("w7900", storage, a, b, c).value, d), line


@pytest.mark.slow
@pytest.mark.parametrize(("device", "storage"), [unit for unit in UNITS if unit[0] in AMD_GPUS])
def test_edge_cases_equal_mmasim(device, storage):
    a, b, c = edge_cases(storage, 2000)
    theirs = mmasim_amd_dots(device, storage, a, b, c)
    ours = dot(device, register_format(as_format(storage)), a, b, c).value
    # With 8-bit inputs, MMA-Sim wrongly drops an infinite or NaN accumulator beside large products.
    if storage.endswith("fnuz"):
        with np.errstate(invalid="ignore"):
            ieee = c + (a.astype(float) * b).sum(axis=1)
        theirs = np.where(np.isfinite(ieee), theirs, ieee)
    assert same_bits(ours, theirs).all()


@pytest.mark.slow
@pytest.mark.parametrize(("device", "storage"), UNITS)
def test_arrays_equal_the_plain_specification(device, storage):
    core = UNITS[device, storage]
    a, b, c = (x[::7] for x in edge_cases(storage, 300))
    # One block and a short one.
    a, b = a[:, : core.k + 1], b[:, : core.k + 1]
    expected = [core.plain_chain(*row) for row in zip(a.tolist(), b.tolist(), c.tolist(), strict=True)]
    assert same_bits(core.chain(a.T, b.T, c), np.array(expected)).all()


@pytest.mark.parametrize(("device", "storage"), UNITS)
def test_the_bound_holds(device, storage):
    a, b, c = (x[::5] for x in edge_cases(storage, 300))
    result = dot(device, storage, a, b, c)
    finite = np.isfinite(result.value)
    assert (np.abs(result.error) <= result.bounds.worst_case.value)[finite].all()


@pytest.mark.parametrize(("device", "storage"), UNITS)
def test_a_matrix_product_is_its_dot_products(device, storage):
    a, b = fpsim.generate("normal", (3, 37)), fpsim.generate("normal", (37, 2), seed=1)
    product = fpsim.matmul(a, b, storage=storage, order="tensor-core", device=device).value
    assert product.tolist() == [[dot(device, storage, row, column).value for column in b.T] for row in a]
    assert fpsim.matmul(a[:0], b, storage=storage, order="tensor-core", device=device).value.shape == (0, 2)


def test_what_sets_each_design_apart():
    assert dot("mi100", "binary16", [2**-12] * 4, [2**-13] * 4, 1).value == 1 + 2**-23
    assert dot("mi100", "bfloat16", [2**-24, 2**-100], [1, 1], 1).value == 1 + 2**-23
    assert dot("mi250x", "binary16", [2**-15], [1024]).value == 0
    assert dot("mi300x", "binary16", [1024], [1], -(2.0**-20)).value == 1024 - 2**-14
    assert dot("mi300x", "binary16", [-1024], [1], 2.0**-20).value == -1024
    assert dot("w7900", "binary16", [1, -1], [1, 1], 1).value == 1 - 2**-24


@pytest.mark.parametrize("storage", ["binary32", "tf32"])
def test_xf32_truncates(storage):
    assert dot("mi300x", storage, [1 + 2**-10 - 2**-20], [1]).value == 1


def test_evidence():
    found = {name: [dot(name, "binary16", [1] * n, [1] * n).evidence for n in (2, 3)] for name in (*DEVICES, "rtx3090")}
    unrecorded = dict.fromkeys(("mi100", "mi250x", "rtx3090"), ["source"] * 2)
    assert found == {**unrecorded, "mi300x": ["hardware"] * 2, "w7900": ["hardware", "source"]}


@pytest.mark.parametrize(
    ("device", "options", "message"),
    [
        ("mi300x", {"storage": "e4m3"}, "mi300x has no tensor core for e4m3 inputs.*e4m3fnuz"),
        ("h100", {"storage": "e4m3fnuz"}, "h100 has no tensor core for e4m3fnuz"),
        ("rtx3090", {"storage": "e5m2"}, "rtx3090 has no tensor core for e5m2"),
        ("mi250x", {"storage": "binary32"}, "mi250x has no tensor core for tf32"),
        ("w7900", {"arithmetic": "binary16"}, "cannot accumulate binary16 products in binary16 on w7900"),
        ("mi100", {"storage": "binary16", "order": "tensor-core:k=8"}, "k can be set for NVIDIA"),
    ],
)
def test_what_a_device_lacks_is_refused_by_name(device, options, message):
    with pytest.raises(UnsupportedError, match=message):
        fpsim.dot([1], [1], device=device, **{"order": "tensor-core", **options})
