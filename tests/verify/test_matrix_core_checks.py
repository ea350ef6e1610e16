"""The suite's checks of AMD's matrix cores, on a stand-in for CuPy. It is no GPU, and tests only the plumbing."""

import shutil
import subprocess
import sys
from dataclasses import fields, replace

import numpy as np
import pytest

import fpsim
from fpsim import Device
from fpsim.array.containers import from_bits, same_bits
from fpsim.ieee.formats import as_format
from fpsim.verify import suite
from fpsim.verify.backends.libraries import TorchBackend
from fpsim.verify.checks import matrix_cores
from fpsim.verify.checks.matrix_cores import ARCHITECTURES, ENTRIES
from fpsim.verify.checks.tensor_inputs import register_format
from fpsim.verify.recordings.json_file import write
from fpsim.verify.verification import replay, verify
from tests.verify import stand_in
from tests.verify.stand_in import titles

DEVICES = {"mi100": "gfx908", "mi250x": "gfx90a", "mi300x": "gfx942", "w7900": "gfx1100"}


def stand_in_rocm(architecture, device):
    """It calls itself `architecture`, with an H100's compute capability, and computes as `device`."""

    def kernel(code, name, options):
        register = register_format(as_format(name.removeprefix("matrix_")))

        def launch(grid, block, args):
            assert block == (32 if architecture.startswith("gfx11") else 64,)
            a, b = (from_bits(x.view(f"u{register.width // 8}"), register) for x in args[:2])
            total = args[2].view(np.float32)
            total[:] = fpsim.dot(a, b, total, storage=register, order="tensor-core", device=device).value

        return launch

    cupy = stand_in.stand_in_cupy(capability=90)
    cupy.cuda.runtime.is_hip, cupy.RawKernel = True, kernel
    cupy.cuda.runtime.getDeviceProperties(0)["gcnArchName"] = f"{architecture}:sramecc+:xnack-".encode()
    return cupy


@pytest.fixture
def run(monkeypatch):
    def verified(cupy, backends=("cupy", "rocm")):
        monkeypatch.setitem(sys.modules, "cupy", cupy)
        monkeypatch.setattr("fpsim.verify.verification.SUITE", {name: suite.SUITE[name] for name in backends})
        monkeypatch.setattr("fpsim.verify.verification.REFERENCE_CHECKS", {})
        return verify()

    return verified


@pytest.mark.slow
@pytest.mark.parametrize("name", DEVICES)
def test_the_true_model_passes_and_nothing_of_nvidia_s_runs(name, run, tmp_path):
    verification = run(stand_in_rocm(DEVICES[name], name))
    expected = {f"matrix core, {core.storage}" for core in Device(name).tensor_cores}
    assert titles(verification, "pass") == expected and not titles(verification, "fail")
    assert all("built for ROCm" in each.detail for each in verification.outcomes if each.backend == "cupy")
    write(tmp_path / "stand-in.json", verification.recording)
    assert titles(replay(tmp_path / "stand-in.json"), "pass") == expected


@pytest.mark.parametrize("other", ["mi100", "mi300x", "w7900", "a100"])
def test_another_design_fails(other, run):
    assert titles(run(stand_in_rocm("gfx90a", other)), "fail") == {"matrix core, binary16", "matrix core, bfloat16"}


def test_a_gpu_with_no_model_is_not_judged(run):
    for cupy, reason in ((stand_in_rocm("gfx1201", "w7900"), "gfx1201"), (stand_in.stand_in_cupy(), "built for CUDA")):
        assert all(each.status == "not run" and reason in each.detail for each in run(cupy, ["rocm"]).outcomes)


def test_pytorch_on_rocm_is_not_taken_for_cuda(monkeypatch):
    torch = pytest.importorskip("torch")
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.version, "cuda", None)
    assert TorchBackend().gpu is None


def neighbours(core):
    """Each core that is one step away in one parameter."""
    yield from (replace(core, k=k) for k in (core.k // 2, core.k * 2))
    if core.design.endswith(("dna2", "rdna3")):
        yield replace(core, flushes_inputs=not core.flushes_inputs)
    for name in (field.name for field in fields(core) if field.name.endswith("_bits")):
        yield from (replace(core, **{name: getattr(core, name) + step}) for step in (-1, 1))
    if core.design == "cdna3":
        yield replace(core, groups=3 - core.groups)
        yield from (replace(core, accumulator_reach=reach) for reach in {24, 25, 26} - {core.accumulator_reach})


@pytest.mark.slow
@pytest.mark.parametrize("name", DEVICES)
def test_the_inputs_tell_every_parameter_from_its_neighbours(name):
    unseen = []
    for core in Device(name).tensor_cores:
        cases = [case for case in ENTRIES[f"matrix core, {core.storage}"][::-1] if case["data"] != "unrounded"]
        inputs = [(a.T, b.T, c) for a, b, c in map(matrix_cores.dots, cases)]
        true = [core.chain(*each) for each in inputs]
        for other in neighbours(core):
            if all(same_bits(other.chain(*each), outputs).all() for each, outputs in zip(inputs, true, strict=True)):
                unseen.append(other)
    # No input can show a 33rd bit of the products' sum, because the total is then floored more coarsely.
    assert [other for other in unseen if getattr(other, "sum_bits", None) != 33] == []


@pytest.mark.slow
@pytest.mark.skipif(not shutil.which("hipcc"), reason="hipcc is not installed")
@pytest.mark.parametrize("architecture", ARCHITECTURES)
def test_every_kernel_compiles(architecture, tmp_path):
    (tmp_path / "probes.hip").write_text(matrix_cores.source(matrix_cores.PROBES))
    command = ["hipcc", "-S", "--cuda-device-only", f"--offload-arch={architecture}", "probes.hip", "-o", "probes.s"]
    subprocess.run(command, cwd=tmp_path, check=True)
    assembly = (tmp_path / "probes.s").read_text()
    assert all(f"matrix_{core.storage}" in assembly for core in Device(ARCHITECTURES[architecture]).tensor_cores)
