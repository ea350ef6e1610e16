"""Devices that do not run CUDA: their waves, what refuses them, and how diagnose finds them."""

import json

import numpy as np
import pytest

import fpsim
from fpsim import Device, InputError, UnsupportedError

AMD = ("mi100", "mi250x", "mi300x", "w7900")
EMPTY_PTX = ".version 8.0\n.target sm_70\n.address_size 64\n.visible .entry nothing()\n{\nret;\n}\n"


@pytest.mark.parametrize("name", [*AMD, "rtx3090"])
def test_a_new_device_is_paced_and_prints_as_its_name(name):
    device = Device(name)
    assert device.scheduler.name == "paced" and device.preset and repr(device) == f"Device({name!r})"
    assert json.loads(json.dumps(device.to_dict()))["capability"] == (86 if name == "rtx3090" else 0)


def test_capability_and_shared_memory_are_fields():
    changed = Device("a100:capability=86,shared_memory=1024")
    assert changed == Device("a100", capability=86, shared_memory=1024) == Device(str(changed))
    assert (Device("mine", sms=2).capability, Device("a100", sms=2).shared_memory) == (90, 163 * 1024)
    with pytest.raises(InputError, match="capability"):
        Device("a100:capability=8.6")


@pytest.mark.parametrize(("name", "lanes"), [("mi100", 64), ("mi250x", 64), ("mi300x", 64), ("w7900", 32)])
@pytest.mark.parametrize("threads", [256, 96])
def test_a_shuffle_tree_spans_a_wave(name, lanes, threads):
    x = fpsim.generate("cancelling", 1000)
    total = np.float32(0)
    for block in np.split(x, range(threads, len(x), threads)):
        for wave in np.split(block, range(lanes, len(block), lanes)):
            wave = np.pad(wave, (0, lanes - len(wave)))
            while len(wave) > 1:
                wave = np.add(*np.split(wave, 2))
            total += wave[0]
    assert fpsim.reduce(x, order=f"warp:threads={threads}", device=name).value == total


@pytest.mark.parametrize("threads", [32, 96, 256])
def test_every_term_is_added_once_in_waves_of_64(threads):
    x = np.arange(1001, dtype=np.float32)
    for order in ("random", "atomic", "block", "two-pass", "binned", "grid-stride"):
        assert fpsim.reduce(x, order=f"{order}:threads={threads}", device="mi300x").value == 500_500, order
    hard = fpsim.generate("cancelling", 1001) * np.float32(2.0) ** (np.arange(1001) % 90)
    assert len({fpsim.reduce(hard, order=f"binned:threads={threads}", device=name).bits for name in AMD}) == 1


def test_a_python_kernel_sees_the_wave():
    def last_lane(w, out):
        w.store(out, 0, w.shfl(w.lane, w.warp_size - 1), mask=w.thread_id == 0)

    found = [fpsim.launch(last_lane, np.zeros(1), grid=1, block=64, device=name).outputs[0][0] for name in AMD]
    assert found == [63, 63, 63, 31]


@pytest.mark.parametrize("name", AMD)
def test_what_is_modelled_on_cuda_refuses(name):
    x = np.ones(8, np.float32)
    for attempt in (
        lambda: fpsim.reduce(x, order="cupy", device=name),
        lambda: fpsim.reduce(x, order="torch", device=name),
        lambda: fpsim.evaluate("softmax", x, order="torch", device=name).value,
        lambda: fpsim.launch(fpsim.load_kernel(EMPTY_PTX), grid=1, block=64, device=name),
        lambda: fpsim.load_kernel("__global__ void nothing() {}", device=name),
        lambda: pytest.importorskip("fpsim.triton").simulate(name).__enter__(),
    ):
        with pytest.raises(UnsupportedError, match=f"has no model for {name}"):
            attempt()


def test_simulating_pytorch_refuses():
    pytest.importorskip("torch")
    with pytest.raises(UnsupportedError, match="has no model for mi300x"):
        pytest.importorskip("fpsim.torch").simulate("mi300x")


def halves(scale=1.0):
    a, b = fpsim.generate("normal", (8, 256)), fpsim.generate("normal", (256, 8), seed=1)
    return (a * scale).astype(np.float16), b.astype(np.float16)


@pytest.mark.parametrize("name", AMD)
def test_diagnose_names_the_device(name):
    a, b = halves()
    got = fpsim.matmul(a, b, storage="binary16", order="tensor-core", device=name).value
    (finding,) = fpsim.diagnose("matmul", a, b, got=got, storage="binary16").findings
    assert finding.verdict == "rounding" and [match.device for match in finding.matches] == [name]


@pytest.mark.parametrize("result_format", ["binary32", "binary16"])
def test_diagnose_finds_flushed_inputs_and_still_finds_a_bug(result_format):
    a, b = halves(1e-4)
    formats = {"storage": "binary16", "result_format": result_format}
    got = fpsim.matmul(a, b, order="tensor-core", device="mi250x", **formats).value
    (finding,) = fpsim.diagnose("matmul", a, b, got=got, **formats).findings
    assert (finding.verdict, finding.mechanism) == ("lower-precision", "subnormal binary16 inputs flushed to zero")
    assert "mi250x" in [match.device for match in finding.matches]
    short = fpsim.matmul(a[:, 1:], b[1:], order="tensor-core", device="mi250x", **formats).value
    assert fpsim.diagnose("matmul", a, b, got=short, **formats).verdict == "not-rounding"
