"""`fpsim verify` as a command, with its real worker processes. Only stand-ins for CuPy and a CUDA device run here."""

import json
import os
import signal
import subprocess
import sys
from pathlib import Path

import pytest

from fpsim.verify import suite
from fpsim.verify.recordings import json_file
from fpsim.verify.verification import replay
from tests.verify import stand_in

ROOT = Path(__file__).parents[2]
pytestmark = pytest.mark.slow
# A worker imports the main script too, so a test's statements take effect there as well.
SCRIPT = """
import os, sys, time
sys.path.insert(0, {root!r})
{statements}
if __name__ == "__main__":
    from fpsim.cli.main import main
    main()
"""
# The third sum never returns. Two cases of its entry, and the whole entry before that, have been measured by then.
HANG = """
import signal
# A shell that runs the tests in the background has them ignore SIGINT.
signal.signal(signal.SIGINT, signal.default_int_handler)
from fpsim.verify import suite
from fpsim.verify.checks.registry import CHECKS
for name in ("cupy", "rocm", "torch", "jax"):
    del suite.SUITE[name]
sums, calls = CHECKS["sum"], []
def observe(backend, case):
    calls.append(case)
    if len(calls) == 3:
        while open("r.json").read().count("sequential") < 2:
            time.sleep(0.05)
        print("hung", file=sys.stderr, flush=True)
        time.sleep(600)
    return sums.observe(backend, case)
CHECKS["sum"] = sums._replace(observe=observe)
"""
# As in CUDA, a fault makes every later call of its process fail.
FAULTS = """
import numpy as np
from fpsim.verify import verification, worker_process
from fpsim.verify.checks import registry as checks
from fpsim.verify.suite import Entry
from tests.verify import stand_in
if os.path.exists("gone"):
    sys.modules["cupy"] = None
else:
    sys.modules["cupy"] = cupy = stand_in.stand_in_cupy()
faults = []
def synchronize():
    if faults:
        raise RuntimeError("an illegal memory access was encountered")
def observe(backend, case):
    print("a library's chatter", flush=True)
    synchronize()
    match case["does"]:
        case "fault": faults.append(case); synchronize()
        case "fault late": faults.append(case)
        case "raise": raise RuntimeError("it does not compile")
        case "crash": os._exit(7)
        case "hang": time.sleep(600)
        case "lose the device": open("gone", "w").close(); os._exit(7)
    return np.array([os.getpid()])
if sys.modules["cupy"]:
    cupy.cuda.runtime.deviceSynchronize = synchronize
checks.CHECKS["made up"] = checks.Check(observe, lambda *_: None)
worker_process.CASE_SECONDS = 2
verification.REFERENCE_CHECKS = {{}}
verification.SUITE = {{
    "cupy": [Entry(does, "made up", [{{"does": does}}, {{"does": "work"}}]) for does in {doings!r}]
}}
"""
# The smallest case of every entry, with kernels.cu on the CPU, other kernels that do nothing, and PyTorch on the CPU.
GPU_MACHINE = """
class Absent:
    def find_spec(self, name, *_):
        if name in {absent!r}:
            raise ModuleNotFoundError(f"No module named {{name!r}}", name=name)
sys.meta_path.insert(0, Absent())
import ctypes, math
from types import SimpleNamespace
from fpsim.verify import suite
from fpsim.verify.backends import libraries
from tests.verify import stand_in
sys.modules["cupy"] = cupy = stand_in.stand_in_cupy(ctypes.CDLL({library!r}), 90)
on_host, nothing = cupy.RawKernel, lambda *_, **__: None
cupy.RawKernel = lambda code, name: nothing if name.startswith("mma_") else on_host(code, name)
cupy.RawModule = lambda path: SimpleNamespace(get_function=lambda name: nothing)
class Compiler:
    getVersion, getCUBIN = lambda: (13, 0), lambda _: b""
    createProgram = compileProgram = destroyProgram = nothing
cupy.cuda.nvrtc = Compiler
cupy._core.get_compute_type = cupy._core.set_compute_type = nothing
cupy._core._routines_linalg = SimpleNamespace(COMPUTE_TYPE_TF32=7)
class Torch(libraries.TorchBackend):
    device, synchronize = "cpu", nothing
    def __init__(self):
        super().__init__()
        self.gpu = {{"name": stand_in.NAME, "capability": 90, "sms": 132, "threads_per_sm": 2048}}
        self.xp.Tensor.cuda = lambda tensor: tensor
libraries.BACKENDS["torch"] = Torch
def small(entry):
    case = min(entry.cases, key=lambda case: math.prod(case.get("shape", [])))
    smaller = {{
        "approximation": {{"inputs": "sample"}},
        "cublas-splits": {{"shape": [16, 64, 16]}},
        "sum": {{"shape": [33, 2] if "axis" in case else [33]}},
    }}
    case = case | ({{"n": 2048, "runs": 3}} if "runs" in case else smaller.get(entry.check, {{}}))
    return entry._replace(cases=[case])
for entries in suite.SUITE.values():
    # This stand-in has no CUDA generator.
    entries[:] = (small(entry) for entry in entries if entry.check != "draws")
"""
OPTIONAL = (
    "greenlet",
    "demangle",
    "gmpy2",
    "mpmath",
    "numba",
    "ml_dtypes",
    "matplotlib",
    "pandas",
    "safetensors",
    "ftfy",
    "filelock",
    "triton",
    "cuda",
)


def command(folder, statements, *arguments):
    (folder / "script.py").write_text(SCRIPT.format(root=str(ROOT), statements=statements))
    return [sys.executable, "script.py", "verify", *arguments]


def checked(folder, statements, *arguments):
    """The exit status, and the checks that --json lists."""
    done = subprocess.run(command(folder, statements, "--json", *arguments), cwd=folder, capture_output=True, text=True)
    assert "Traceback" not in done.stderr
    return done.returncode, json.loads(done.stdout)["checks"]


def observations(folder):
    return json.loads((folder / "r.json").read_text())["backends"][0]["observations"]


@pytest.mark.skipif(os.name != "posix", reason="needs POSIX signals")
@pytest.mark.parametrize(("name", "status"), [("SIGTERM", 130), ("SIGINT", 130), ("SIGKILL", -9)])
def test_a_signal_loses_nothing_and_leaves_no_worker(tmp_path, name, status):
    arguments = command(tmp_path, HANG, "--record", "r.json")
    with subprocess.Popen(arguments, cwd=tmp_path, stderr=subprocess.PIPE, text=True) as process:
        assert process.stderr.readline() == "hung\n"
        process.send_signal(getattr(signal, name))
        # The pipe stays open for as long as any worker lives.
        assert "Traceback" not in process.communicate(timeout=60)[1] and process.returncode == status
    assert [len(entry["cases"]) for entry in observations(tmp_path)][:3] == [len(suite.SUITE["numpy"][0].cases), 2, 0]
    first, *rest = replay(tmp_path / "r.json").outcomes
    assert first.status == "pass" and {outcome.status for outcome in rest} == {"not run"}
    assert "stopped before" in rest[0].detail and "cut short" in rest[-1].detail


def test_a_kernel_that_faults_crashes_or_hangs_costs_only_its_own_check(tmp_path):
    doings = ["raise", "work", "fault", "work", "fault late", "work", "crash", "work", "hang", "work"]
    status, checks = checked(tmp_path, FAULTS.format(doings=doings), "--record", "r.json")
    assert status == 1 and [check["status"] for check in checks] == ["fail", "pass"] * 5
    causes = ("does not compile", "illegal memory access", "illegal memory access", "status 7", "no answer in 2 s")
    assert all(cause in check["detail"] for cause, check in zip(causes, checks[::2], strict=True))
    # An error that leaves the device working costs neither the entry's other case nor the process.
    processes = [[json_file.decode(case).item() for case in entry["cases"]] for entry in observations(tmp_path)]
    assert processes[0] == processes[1][:1] and len({each[0] for each in processes[1::2]}) == 5


def test_a_device_that_does_not_come_back_leaves_its_checks_not_run(tmp_path):
    _, checks = checked(tmp_path, FAULTS.format(doings=["work", "lose the device", "work", "work"]))
    assert [check["status"] for check in checks] == ["pass", "fail", "not run", "not run"]
    assert "did not load again" in checks[-1]["detail"]


@pytest.mark.parametrize("absent", [("greenlet", "gmpy2"), (*OPTIONAL, "torch")], ids=["greenlet", "all"])
def test_measuring_needs_no_other_library_and_what_cannot_be_judged_is_not_run(absent, tmp_path, host_kernels):
    if "torch" not in absent:
        pytest.importorskip("torch")
    machine = GPU_MACHINE.format(absent=absent, library=host_kernels._name)
    _, checks = checked(tmp_path, machine, "--record", "r.json")
    assert [check for check in checks if "raised" in check["detail"] or "backend failed" in check["detail"]] == []
    unjudged = {check["check"] for check in checks if "greenlet" in check["detail"]}
    assert {f"{fmt} atomics in shared memory" for fmt in ("binary32", "binary16", "bfloat16")} <= unjudged
    assert {check["status"] for check in checks if check["check"] in unjudged} == {"not run"}
    assert {check["status"] for check in checks if check["backend"] == "mpmath"} == {
        "not run" if "mpmath" in absent else "pass"
    }
    # Here, where every library is, the recording gets the verdicts that it could not get there, and keeps the others.
    there = {(check["backend"], check["check"]): check["status"] for check in checks}
    # The stand-in launches no sample kernel, so those fail wherever they can be judged.
    there |= {("cupy", check["check"]): "fail" for check in checks if "demangle" in check["detail"]}
    for outcome in replay(tmp_path / "r.json").outcomes:
        expected = "pass" if outcome.check in unjudged else there.get((outcome.backend, outcome.check), "not run")
        assert outcome.status == expected, outcome


def test_a_replay_without_greenlet_is_not_run_too(tmp_path):
    case = {"case": {"format": "binary32", "space": "shared", "blocks": 1}, "dtype": "<u4", "base64": "AAAAAA=="}
    setup = {"name": "cupy", "version": "14.2", "gpu": {"name": stand_in.NAME}}
    section = {"setup": setup, "observations": [{"title": "atomics", "check": "atomics", "cases": [case]}]}
    json_file.write(tmp_path / "r.json", {"kind": json_file.KIND, "version": 2, "backends": [section]})
    status, (check,) = checked(tmp_path, "sys.modules['greenlet'] = None", "--replay", "r.json")
    assert (status, check["status"]) == (1, "not run") and "needs greenlet" in check["detail"]


def test_a_worker_imports_nothing_from_the_current_folder(tmp_path):
    (tmp_path / "work").mkdir()
    (tmp_path / "work" / "signal.py").write_text("raise SystemExit('imported')")
    status, (check,) = checked(tmp_path, FAULTS.format(doings=["work"]) + "if __name__ == '__main__': os.chdir('work')")
    assert (status, check["status"]) == (0, "pass")


@pytest.mark.skipif(not os.path.exists("/dev/stdout"), reason="needs /dev/stdout")
def test_a_pipe_gets_one_document(tmp_path):
    arguments = command(tmp_path, FAULTS.format(doings=["work"]), "--record", "/dev/stdout")
    done = subprocess.run(arguments, cwd=tmp_path, capture_output=True, text=True, check=True)
    assert done.stdout.count(json_file.KIND) == 1 and json.loads(done.stdout.splitlines()[0])["finished"]
