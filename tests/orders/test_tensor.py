import json

import numpy as np
import pytest

import fpsim
from fpsim import Arithmetic, Device, TensorCore, UnsupportedError
from fpsim.array.containers import from_bits
from fpsim.gpu.devices import DEVICES
from fpsim.ieee.formats import BINARY16, BINARY32, as_format
from fpsim.matrix_units.tensor_core import plain_chain
from tests.oracles import normal, same
from tests.orders.tensor_oracle import BYTES, GPUS, WIDE, mmasim_dots, outputs


@pytest.mark.slow
def test_recorded_hardware(reference_data):
    folder, total = reference_data("tensor-cores"), 0
    for entry in json.loads((folder / "manifest.json").read_text()):
        with np.load(folder / entry["file"]) as rows:
            storage = as_format(entry["storage"].replace("tf32", "binary32"))
            a, b = from_bits(rows["a"], storage), from_bits(rows["b"], storage)
            c = from_bits(rows["c"], as_format(entry["arithmetic"]))
            options = {key: entry[key] for key in ("device", "storage", "arithmetic", "order")}
            result = fpsim.dot(a, b, c, **options)
            assert np.array_equal(result.bits, rows["d"]), entry
        assert result.evidence == "hardware"
        assert np.all(np.abs(result.error) <= result.bound)
        total += len(c)
    assert total == 150_000


def ragged_dots(storage, output):
    """Chains that end in a short block, with zeros, at ordinary and at tiny sizes."""
    fmt = as_format(storage)
    smallest = float(fmt.min_normal) ** (0.5 if fmt.exponent_bits == 8 else 1)
    scales = np.repeat([1, 2.0**-4, smallest, smallest / 4], 10)[:, None]
    a, b = (
        fpsim.quantize(normal((40, 75), s) * scales * (normal((40, 75), s + 2) > -1), arithmetic=fmt) for s in (0, 1)
    )
    return a, b, fpsim.quantize(normal(40, 5) * scales[:, 0] ** 2, arithmetic=output)


PRODUCTS = [(device, storage, output) for device in GPUS for storage in GPUS[device][2] for output in outputs(storage)]


@pytest.mark.slow
@pytest.mark.parametrize(("device", "storage", "output"), PRODUCTS)
def test_ragged_chains_equal_mmasim(device, storage, output):
    a, b, c = ragged_dots(storage, output)
    for instruction in ("native", "mma"):
        order = f"tensor-core:instruction={instruction}"
        result = fpsim.dot(a, b, c, order=order, device=device, storage=storage, arithmetic=output)
        assert same(result.value, mmasim_dots(GPUS[device][0], instruction, storage, output, a, b, c))


@pytest.mark.slow
@pytest.mark.parametrize(("device", "storage", "output"), PRODUCTS)
def test_the_bound_holds_on_ragged_chains(device, storage, output):
    options = {"device": device, "storage": storage, "arithmetic": output}
    for order in ("tensor-core", "tensor-core:instruction=mma"):
        result = fpsim.dot(*ragged_dots(storage, output), order=order, **options)
        assert np.all(np.abs(result.error) <= result.bound)


@pytest.mark.parametrize("storage", WIDE + BYTES)
def test_a_core_that_no_gpu_has_equals_the_plain_model(storage):
    core = TensorCore(storage, k=5, fraction_bits=17, precision=19, floor=-128, half_floor=-15)
    options = {"order": "tensor-core", "device": Device("mine", sms=1, tensor_cores=[core]), "storage": storage}
    for output in outputs(storage):
        a, b, c = ragged_dots(storage, output)
        rows = zip(a.tolist(), b.tolist(), c.tolist(), strict=True)
        expected = [plain_chain(core, *row, as_format(output)) for row in rows]
        assert same(fpsim.dot(a, b, c, arithmetic=output, **options).value, expected)


def test_nan_infinity_overflow_and_zero():
    def run(a, b, **options):
        return fpsim.dot(a, b, order="tensor-core", **{"storage": "bf16", **options}).bits

    assert run([np.inf, 1], [1, 1]) == run([3e38, 3e38], [1, 1]) == 0x7F800000
    assert run([np.inf, np.inf], [1, -1]) == run([np.inf], [0]) == run([np.nan], [1]) == 0x7FC00000
    assert run([-3e38] * 40, [1] * 20 + [-1] * 20) == 0xFF800000
    assert run([-0.0], [1]) == run([1, -1], [1, 1]) == 0
    assert run([300], [300], storage="fp16", arithmetic="fp16") == 0x7C00


def test_matmul_is_each_dot():
    a, b = normal((5, 70)), normal((70, 6), 1)
    for order, storage in [("tensor-core", "binary32"), ("tensor-core:instruction=mma", "e4m3")]:
        product = fpsim.matmul(a, b, order=order, storage=storage)
        assert same(product.value, fpsim.dot(a[:, None], b.T, order=order, storage=storage).value)


def test_own_parameters():
    a, b = normal((9, 40)), normal((9, 40), 1)
    options = {"storage": "fp16", "order": "tensor-core"}
    volta = fpsim.dot(a, b, device="v100", **options)
    own = fpsim.dot(a, b, device=Device("mine", sms=1, tensor_cores=[TensorCore("fp16", 4, 23)]), **options)
    changed = fpsim.dot(a, b, storage="fp16", order="tensor-core:k=4,fraction_bits=23")
    assert same(own.value, volta.value) and same(changed.value, volta.value)
    assert (volta.evidence, own.evidence, changed.evidence) == ("hardware", "model", "model")
    assert fpsim.dot(a, b, device="t4", **options).evidence == "source"


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"device": "v100", "storage": "bfloat16"}, "v100 has no tensor core for bfloat16"),
        ({"device": "a100", "storage": "e4m3"}, "a100 has no tensor core for e4m3"),
        ({"arithmetic": "bfloat16"}, "cannot accumulate"),
        ({"arithmetic": "binary64"}, "binary64"),
        ({"arithmetic": Arithmetic(rounding="up")}, "fixed rounding"),
        ({"fma": False}, "unfused"),
    ],
)
def test_what_hardware_lacks_is_refused(options, message):
    with pytest.raises(UnsupportedError, match=message):
        fpsim.dot([1], [1], order="tensor-core", **options)


@pytest.mark.slow
@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("order", ["tensor-core", "tensor-core:instruction=mma"])
def test_a_name_decides_neither_bits_nor_evidence(device, order):
    a, b, cores = normal((200, 70)), normal((200, 70), 1), DEVICES[device].tensor_cores
    renamed = [Device(name, sms=1, tensor_cores=cores) for name in ("mine", "h100", "l40s")]
    for core in cores:
        into_half = core.storage.exponent_bits < 8 and isinstance(core, fpsim.TensorCore)
        for output in (BINARY32, BINARY16)[: 1 + into_half]:
            options = {"order": order, "storage": core.storage, "arithmetic": output}
            preset = fpsim.dot(a, b, device=device, **options)
            for other in (fpsim.dot(a, b, device=each, **options) for each in renamed):
                assert same(other.value, preset.value) and other.evidence == preset.evidence


@pytest.mark.parametrize(
    ("depth", "storage", "output", "instruction", "evidence"),
    [
        (4, "tf32", "fp32", "native", "hardware"),
        (5, "tf32", "fp32", "native", "source"),
        (64, "e4m3", "fp32", "native", "hardware"),
        (64, "e4m3", "fp16", "native", "source"),
        (64, "e4m3", "fp16", "mma", "hardware"),
    ],
)
def test_evidence_stops_where_the_recordings_do(depth, storage, output, instruction, evidence):
    order, ones = f"tensor-core:instruction={instruction}", np.ones(depth)
    assert fpsim.dot(ones, ones, storage=storage, arithmetic=output, order=order).evidence == evidence


def test_emulation_needs_8_bit_inputs_and_a_binary16_core():
    with pytest.raises(fpsim.InputError, match="for 8-bit inputs"):
        TensorCore("bf16", 8, 24, emulated_mma=True)
    device = Device("mine", sms=1, tensor_cores=[TensorCore("e4m3", 32, 13, emulated_mma=True)])
    with pytest.raises(UnsupportedError, match="no tensor core for binary16"):
        fpsim.dot([1], [1], storage="e4m3", order="tensor-core:instruction=mma", device=device)
