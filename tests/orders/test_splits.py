from functools import partial

import numpy as np
import pytest

import fpsim
from fpsim import InputError, UnsupportedError
from fpsim.gpu.devices import DEVICES
from fpsim.ieee.formats import BINARY32, as_format
from fpsim.matrix_units.split_k import MERGES
from fpsim.matrix_units.tensor_core import plain_chain
from tests.oracles import normal, same
from tests.orders.split_oracle import split_dots
from tests.orders.tensor_oracle import BYTES, GPUS, mmasim_dots

HALVES = {"storage": "bfloat16", "result_format": "bfloat16"}
# Device, storage, output, K, splits and tile depth.
CASES = [
    ("h100", "bfloat16", "bfloat16", 448, 3, 0),
    ("h100", "bfloat16", "bfloat16", 203, 1, 32),
    ("h100", "binary16", "binary16", 403, 3, 64),
    ("h100", "binary16", "binary32", 403, 2, 128),
    ("h100", "e4m3", "bfloat16", 400, 1, 0),
    ("h100", "e5m2", "binary32", 656, 2, 0),
    ("b200", "e4m3", "binary32", 656, 2, 0),
    ("l40s", "e4m3", "binary32", 300, 2, 0),
    ("a100", "bfloat16", "binary32", 384, 4, 128),
    ("a100", "tf32", "binary32", 130, 2, 0),
    ("v100", "binary16", "binary16", 150, 50, 32),
    ("t4", "binary16", "binary16", 5, 4, 0),
]


def stored(shape, storage, seed=0, scale=1.0):
    return fpsim.quantize(normal(shape, seed) * scale, arithmetic=storage).astype(np.float64)


def order(splits, merge, tile_depth=0):
    return f"tensor-core:splits={splits},merge={merge}" + f",tile_depth={tile_depth}" * bool(tile_depth)


def plain(device, storage, a, b, c):
    (core,) = (core for core in DEVICES[device].tensor_cores if core.storage == as_format(storage))
    return [plain_chain(core, *row, BINARY32) for row in zip(a.tolist(), b.tolist(), c.tolist(), strict=True)]


@pytest.mark.slow
@pytest.mark.parametrize("instruction", ["plain", "mmasim"])
@pytest.mark.parametrize(("device", "storage", "output", "depth", "splits", "tile_depth"), CASES)
def test_splits_equal_plain_loops(instruction, device, storage, output, depth, splits, tile_depth):
    a, b = stored((6, depth), storage), stored((6, depth), storage, 1)
    chain = partial(plain, device, storage)
    if instruction == "mmasim":
        chain = partial(mmasim_dots, GPUS[device][0], "native", storage, "binary32")
    kind = {"byte": storage in BYTES, "hopper": device == "h100", "output": output, "tile_depth": tile_depth}
    for merge, c in zip(MERGES * 2, [None, stored(6, output, 2)] * 3, strict=True):
        options = {"order": order(splits, merge, tile_depth), "device": device}
        result = fpsim.dot(a, b, c, storage=storage, result_format=output, **options)
        assert same(result.value, split_dots(chain, a, b, c, splits=splits, merge=merge, **kind))


@pytest.mark.parametrize(("device", "storage", "output", "depth", "splits", "tile_depth"), CASES)
def test_the_bound_holds(device, storage, output, depth, splits, tile_depth):
    tiny = float(as_format(storage).min_normal) ** 0.5
    for scale in (1.0, tiny, tiny / 16):
        a, b = stored((30, depth), storage, 0, scale), stored((30, depth), storage, 1, scale)
        a[:10], b[:10] = np.abs(a[:10]), np.abs(b[:10])
        for merge in MERGES:
            options = {"order": order(splits, merge, tile_depth), "device": device, "result_format": output}
            result = fpsim.dot(a, b, stored(30, output, 2, scale**2), storage=storage, **options)
            assert np.all(np.abs(result.error) <= result.bound) and np.isfinite(result.bound).all()


def test_one_slice_is_the_bare_chain_except_for_hopper_s_bytes():
    a, b = normal((50, 400)), normal((50, 400), 1)
    for device, storage, alike in [("h100", "bf16", True), ("b200", "e4m3", True), ("h100", "e4m3", False)]:
        run = partial(fpsim.dot, a, b, device=device, storage=storage)
        assert same(run(order="tensor-core").value, run(order="tensor-core:splits=1").value) == alike


def test_each_merge_on_a_worked_example():
    # The slices' sums are 257, 1, 1 and 1. bfloat16 holds only even numbers from 256 up.
    a = np.zeros(256)
    a[[0, 1, 64, 128, 192]] = 256, 1, 1, 1, 1
    a[193] = 1.5
    got = {merge: fpsim.dot(a, np.ones(256), order=order(4, merge), **HALVES).value for merge in MERGES}
    assert got == {"wide": 262, "partials": 260, "running": 258}


def test_a_narrow_merge_can_overflow_where_a_wide_one_does_not():
    a = np.repeat([40.0, -40.0], 64)
    run = partial(fpsim.dot, a, np.abs(a), storage="binary16", result_format="binary16")
    assert run(order=order(2, "wide")).value == 0
    assert np.isnan(run(order=order(2, "partials")).value) and run(order=order(2, "running")).value == np.inf


@pytest.mark.parametrize("merge", MERGES)
def test_batches_and_layers_are_the_same_dot_products(merge):
    x, weight, bias = stored((2, 3, 200), "bf16"), stored((4, 200), "bf16", 1), stored(4, "bf16", 2)
    options = {"order": order(3, merge), **HALVES}
    expected = fpsim.dot(x[:, :, None], weight, bias, **options).value
    assert same(fpsim.matmul(x, weight.T, bias, **options).value, expected)
    assert same(fpsim.evaluate("linear", x, weight, bias, **options).value, expected)
    image, kernel = x.transpose(0, 2, 1)[..., None], weight[..., None, None]
    assert same(fpsim.evaluate("conv2d", image, kernel, bias, **options).value[..., 0].transpose(0, 2, 1), expected)
    assert fpsim.matmul(np.zeros((2, 0)), np.zeros((0, 2)), **options).value.tolist() == [[0, 0], [0, 0]]


def test_attention_follows_the_merge():
    q, k, v = stored((4, 16), "bf16"), stored((300, 16), "bf16", 1), stored((300, 8), "bf16", 2)
    results = [fpsim.evaluate("attention", q, k, v, order=order(3, merge), **HALVES) for merge in MERGES]
    assert len({result.value.tobytes() for result in results}) == 3
    assert all(np.abs(result.error).max() < 0.02 for result in results)


@pytest.mark.slow
def test_how_many_outputs_a_split_changes():
    a, b = normal((32, 9728)), normal((9728, 32), 1)
    one_chain = fpsim.matmul(a, b, order="tensor-core", **HALVES).bits
    for splits, merge, low, high in [(5, "partials", 0.35, 0.45), (4, "running", 0.35, 0.48), (3, "wide", 0, 0.015)]:
        assert low < np.mean(fpsim.matmul(a, b, order=order(splits, merge), **HALVES).bits != one_chain) < high


@pytest.mark.parametrize(
    ("device", "storage", "evidence"),
    [("h100", "bf16", "source"), ("h100", "e4m3", "source"), ("l40s", "e4m3", "model"), ("a100", "tf32", "model")],
)
def test_evidence(device, storage, evidence):
    assert fpsim.dot([1], [1], order="tensor-core:splits=2", device=device, storage=storage).evidence == evidence


@pytest.mark.parametrize(
    ("text", "options", "error", "message"),
    [
        ("merge=running", {}, InputError, "need splits"),
        ("tile_depth=32", {}, InputError, "need splits"),
        ("splits=0", {}, InputError, "splits must be"),
        ("splits=2,merge=atomic", {}, InputError, "wide or partials or running"),
        ("splits=2", {"arithmetic": "binary16"}, UnsupportedError, "accumulates in binary32"),
        ("splits=2,instruction=mma", {"storage": "e4m3"}, UnsupportedError, "emulated"),
        ("splits=2", {"storage": "bf16", "device": "mi300x"}, UnsupportedError, "no model for mi300x"),
    ],
)
def test_refusals(text, options, error, message):
    with pytest.raises(error, match=message):
        fpsim.dot([1], [1], order=f"tensor-core:{text}", **options)
