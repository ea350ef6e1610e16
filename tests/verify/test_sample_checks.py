"""The plumbing of the check of interpreted PTX. The stand-in for CuPy computes with the interpreter, and is no GPU."""

import shutil
import subprocess
import sys
import tomllib
from fnmatch import fnmatch
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest

import fpsim
from fpsim.verify import suite
from fpsim.verify.checks import ptx_samples
from fpsim.verify.checks.ptx_samples import SAMPLES
from fpsim.verify.checks.registry import CHECKS
from fpsim.verify.recordings.json_file import write
from fpsim.verify.verification import replay, verify
from tests.conftest import ROOT
from tests.verify import stand_in

ENTRIES = [entry for entry in suite.SUITE["cupy"] if entry.check == "ptx"]


def verified(monkeypatch, capability=90, entries=ENTRIES, rewrite=str):
    """`rewrite` changes the PTX that the stand-in runs."""

    def raw_module(*, path):
        text = rewrite(Path(path).read_text())

        def call(name, grid, block, args, shared_mem):
            assert all(isinstance(arg, np.ndarray | np.generic) for arg in args)
            run = fpsim.launch(fpsim.load_kernel(text, name), *args, grid=grid, block=block, shared=shared_mem, seed=5)
            args[-1][...] = run.outputs[-1]

        return SimpleNamespace(get_function=lambda name: lambda *args, **options: call(name, *args, **options))

    cupy = stand_in.stand_in_cupy(capability=capability)
    cupy.RawModule = raw_module
    monkeypatch.setitem(sys.modules, "cupy", cupy)
    monkeypatch.setattr("fpsim.verify.verification.SUITE", {"cupy": entries})
    monkeypatch.setattr("fpsim.verify.verification.REFERENCE_CHECKS", {})
    return verify()


def judged(name, real):
    return CHECKS["ptx"].judge({"kernel": name}, real, {})


def output_of(name):
    return ptx_samples.interpreted(SAMPLES[name]).outputs[-1].ravel()


@pytest.mark.slow
def test_the_samples_run_on_a_stand_in_and_replay(monkeypatch, tmp_path):
    live = verified(monkeypatch)
    assert [outcome.status for outcome in live.outcomes] == ["pass"] * len(ptx_samples.ENTRIES)
    write(tmp_path / "stand-in.json", live.recording)
    again = replay(tmp_path / "stand-in.json")
    assert again.outcomes == live.outcomes and again.setups[0]["gpu"]["name"] == stand_in.NAME


def test_a_stand_in_that_fuses_nothing_fails(monkeypatch):
    live = verified(monkeypatch, entries=ENTRIES[-1:], rewrite=lambda text: text.replace("mul.f32", "mul.rn.f32"))
    assert live.outcomes[0].status == "fail" and "is really 0x" in live.outcomes[0].detail


def test_an_older_gpu_does_not_run_them(monkeypatch):
    outcomes = verified(monkeypatch, capability=75).outcomes
    assert {outcome.status for outcome in outcomes} == {"not run"} and "sm_80" in outcomes[0].detail


@pytest.mark.slow
@pytest.mark.parametrize(("name", "ulps_allowed"), [("shuffle_sum", 0), ("butterfly_sum", 0), ("layer_norm", 4)])
def test_only_approximate_instructions_get_a_tolerance(name, ulps_allowed):
    real = output_of(name)
    patterns = real.view(f"u{real.itemsize}")
    patterns += ulps_allowed
    assert judged(name, real) is None
    patterns[np.abs(real).argmax()] += 1 + 10 * ulps_allowed
    assert judged(name, real).startswith("1 of")
    assert judged(name, np.full_like(real, np.nan)) is not None


def test_an_atomic_sum_must_be_its_blocks_in_some_order():
    real = output_of("atomic_sum")
    assert judged("atomic_sum", real) is None
    assert judged("atomic_sum", real * np.float32(1 + 2**-18)) is not None


def test_a_damaged_case_is_refused():
    with pytest.raises(fpsim.InputError, match="unknown kernel"):
        judged("../kernels", np.zeros(1, np.float32))
    with pytest.raises(fpsim.InputError, match="3 outputs where its case gives 8"):
        judged("shared_sum", np.zeros(3, np.float32))


def test_the_samples_are_package_data():
    patterns = tomllib.loads((ROOT / "pyproject.toml").read_text())["tool"]["setuptools"]["package-data"]["fpsim"]
    for path in (ROOT / "fpsim/verify/samples").iterdir():
        assert any(fnmatch(f"verify/samples/{path.name}", pattern) for pattern in patterns if "samples" in pattern)


@pytest.mark.slow
@pytest.mark.skipif(not shutil.which("ptxas"), reason="nvcc is not installed")
@pytest.mark.parametrize("file", sorted({sample.file for sample in SAMPLES.values()}))
def test_what_the_driver_gets_assembles(file, tmp_path):
    (tmp_path / "sample.ptx").write_text(ptx_samples.ptx(file))
    assert subprocess.run(["ptxas", "-arch=sm_90", "sample.ptx", "-o", "sample.cubin"], cwd=tmp_path).returncode == 0
