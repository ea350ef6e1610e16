"""Whatever stops `fpsim verify --record`, what it had measured is on disk. Only a stand-in for CuPy runs here."""

import hashlib
import json
import os
import signal
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

from fpsim.backends import approximations, battery, checks, cuda_kernels, recording
from fpsim.backends.battery import Entry
from fpsim.backends.recording import Measured
from fpsim.backends.verification import replay, verify
from fpsim.cli.main import run
from fpsim.gpu.machine.schedule import completion_statistics
from tests.backends import stand_in

ROOT = Path(__file__).parents[2]
NUMPY_ENTRIES = len(battery.BATTERY["numpy"])
LOG = "nvrtc: compilation failed\n" + "\n".join(f"kernels.cu({line}): error: expected a ;" for line in range(40))
# The command, with no GPU library, after the statements of a test.
PROGRAM = """
import sys, time
sys.modules["cupy"] = sys.modules["torch"] = None
{}
from fpsim.cli.main import main
main()
"""
# The third sum never returns. Two cases of its entry, and the whole entry before that, have been measured by then.
HANG = """
from fpsim.backends.checks import CHECKS
sums, calls = CHECKS["sum"], []
def observe(backend, case):
    calls.append(case)
    if len(calls) == 3:
        print("hung", flush=True)
        time.sleep(600)
    return sums.observe(backend, case)
CHECKS["sum"] = sums._replace(observe=observe)
"""


def command(statements, path):
    return [sys.executable, "-c", PROGRAM.format(statements), "verify", "--record", str(path)]


def observations(path, backend):
    sections = json.loads(path.read_text())["backends"]
    return next(section["observations"] for section in sections if section["setup"]["name"] == backend)


def only(monkeypatch, entries, cupy=None):
    """Make the battery just these entries, on a stand-in."""
    monkeypatch.setitem(sys.modules, "cupy", cupy or stand_in.stand_in_cupy())
    monkeypatch.setattr("fpsim.backends.verification.BATTERY", {"cupy": entries})
    monkeypatch.setattr("fpsim.backends.verification.REFERENCE_CHECKS", {})


def made_up(monkeypatch, observe, judge=lambda *_: None):
    monkeypatch.setitem(checks.CHECKS, "made up", checks.Check(observe, judge))
    only(monkeypatch, [Entry(title, "made up", [{"n": n} for n in range(3)]) for title in ("first", "second")])


@pytest.mark.slow
@pytest.mark.skipif(os.name != "posix", reason="needs POSIX signals")
@pytest.mark.parametrize(("name", "status"), [("SIGTERM", 130), ("SIGINT", 130), ("SIGKILL", -9)])
def test_a_signal_loses_nothing_not_even_an_earlier_recording(tmp_path, name, status):
    path = tmp_path / "r.json"
    path.write_text("an earlier recording")
    # A shell that runs the tests in the background has them ignore SIGINT.
    statements = "import signal; signal.signal(signal.SIGINT, signal.default_int_handler)" + HANG
    with subprocess.Popen(command(statements, path), cwd=ROOT, stdout=subprocess.PIPE, text=True) as process:
        assert process.stdout.readline() == "hung\n"
        process.send_signal(getattr(signal, name))
        assert process.wait(60) == status
    kept = [len(entry["cases"]) for entry in observations(path, "numpy")]
    assert kept[:3] == [len(battery.BATTERY["numpy"][0].cases), 2, 0]
    first, *rest = replay(path).outcomes
    assert first.status == "pass" and {outcome.status for outcome in rest} == {"not run"}
    assert "stopped before" in rest[0].detail and "cut short" in rest[-1].detail
    assert (tmp_path / "r.json.1").read_text() == "an earlier recording"


def test_a_finished_recording_replaces_an_earlier_one(monkeypatch, tmp_path):
    made_up(monkeypatch, lambda *_: np.ones(1))
    (tmp_path / "r.json").write_text("an earlier recording")
    verify(record=tmp_path / "r.json")
    assert os.listdir(tmp_path) == ["r.json"] and replay(tmp_path / "r.json").count("pass") == 2


@pytest.mark.slow
def test_without_mpmath_everything_is_still_measured_and_saved(tmp_path):
    done = subprocess.run(
        command('sys.modules["mpmath"] = None', tmp_path / "r.json"), cwd=ROOT, capture_output=True, text=True
    )
    assert (done.returncode, done.stderr) == (0, "") and "mpmath is not installed" in done.stdout
    assert replay(tmp_path / "r.json").count("pass") == NUMPY_ENTRIES


@pytest.mark.slow
@pytest.mark.skipif(not os.path.exists("/dev/stdout"), reason="needs /dev/stdout")
def test_a_pipe_gets_one_document():
    done = subprocess.run(command("", "/dev/stdout"), cwd=ROOT, capture_output=True, text=True, check=True)
    assert done.stdout.count(recording.KIND) == 1 and json.loads(done.stdout.splitlines()[0])["finished"]


def test_a_case_that_raises_costs_no_other_and_keeps_its_whole_message(monkeypatch, tmp_path):
    def observe(backend, case):
        if case["n"] == 1:
            raise RuntimeError(LOG)
        return np.ones(1)

    made_up(monkeypatch, observe)
    live = verify(record=tmp_path / "r.json")
    assert live.count("fail") == 2 and LOG in live.outcomes[0].detail
    for entry in observations(tmp_path / "r.json", "cupy"):
        assert [case["case"]["n"] for case in entry["cases"]] == [0, 2]
        assert entry["error"] == LOG and "in observe" in entry["failures"][0]["traceback"]
    assert replay(tmp_path / "r.json").count("not run") == 2


def test_nothing_is_judged_until_all_is_saved_and_a_judge_that_raises_is_one_failure(monkeypatch, tmp_path):
    seen = []

    def judge(*_):
        seen.append(sum(len(entry["cases"]) for entry in observations(tmp_path / "r.json", "cupy")))
        if len(seen) == 1:
            raise ZeroDivisionError("a fault in the model")

    made_up(monkeypatch, lambda *_: np.ones(1), judge)
    first, second = verify(record=tmp_path / "r.json").outcomes
    assert seen[0] == 6 and (first.status, second.status) == ("fail", "pass")
    assert "a fault in the model" in first.detail


def test_evidence_that_was_being_saved_at_an_interrupt_is_saved(monkeypatch, tmp_path):
    interrupts = [KeyboardInterrupt()]

    def evidence():
        if interrupts:
            raise interrupts.pop()
        return {"raw": np.arange(3)}

    made_up(monkeypatch, lambda *_: Measured(np.ones(1), evidence))
    with pytest.raises(KeyboardInterrupt):
        verify(record=tmp_path / "r.json")
    assert evidence_of(tmp_path / "r.json", 0)["raw"].tolist() == [0, 1, 2]


def test_evidence_that_cannot_be_saved_is_a_failure_and_the_outputs_stay(monkeypatch, tmp_path):
    made_up(monkeypatch, lambda *_: Measured(np.ones(1), lambda: {"raw": np.arange(3)}))
    (tmp_path / "r.json.evidence").write_text("a file is in the way")
    live = verify(record=tmp_path / "r.json")
    assert live.count("fail") == 2 and "evidence was not saved" in live.outcomes[0].detail
    assert [len(entry["cases"]) for entry in observations(tmp_path / "r.json", "cupy")] == [3, 3]


def test_why_cupy_did_not_load_is_shown_and_kept(monkeypatch, tmp_path, capsys):
    only(monkeypatch, battery.BATTERY["cupy"])
    monkeypatch.delitem(sys.modules, "cupy")
    (tmp_path / "cupy.py").write_text("raise ImportError('Failed to import\\n' * 30) from OSError('no libcudart.so')")
    monkeypatch.syspath_prepend(tmp_path)
    for flag in ("--record", "--replay"):
        assert run(["verify", flag, str(tmp_path / "r.json")]) == 1
        text = capsys.readouterr().out
        assert text.count("Failed to import") >= 30 and "no libcudart.so" in text
    assert "cupy.py" in json.loads((tmp_path / "r.json").read_text())["unavailable"][0]["traceback"]


def evidence_of(path, entry):
    with np.load(recording.evidence_folder(path) / observations(path, "cupy")[entry]["cases"][0]["evidence"]) as saved:
        return dict(saved)


@pytest.mark.slow
def test_block_orders_are_kept_with_their_sms_and_clocks(monkeypatch, tmp_path, host_kernels, capsys):
    entries = [entry for entry in battery.BATTERY["cupy"] if entry.check == "completion"]
    entries = [entry._replace(cases=[entry.cases[0] | {"n": 4096, "runs": 3}]) for entry in entries]
    only(monkeypatch, entries, stand_in.stand_in_cupy(host_kernels, 90))
    assert run(["verify", "--record", str(tmp_path / "r.json")]) == 1
    assert "r.json.evidence (4 files)" in capsys.readouterr().out
    for index, threads in enumerate((64, 128, 256, 1024)):
        saved, in_order = evidence_of(tmp_path / "r.json", index), [list(range(4096 // threads))] * 3
        assert set(saved) == {"order", "timed_order", *cuda_kernels.TIMINGS}
        assert saved["order"].tolist() == saved["timed_order"].tolist() == saved["sm"].tolist() == in_order
        assert (saved["start_cycle"] < saved["end_cycle"]).all() and (saved["end_ns"] == saved["end_cycle"] // 2).all()
        judged = recording.decode(observations(tmp_path / "r.json", "cupy")[index]["cases"][0])
        assert judged.tolist() == list(completion_statistics(saved["order"][1:]).values())


@pytest.mark.slow
def test_a_table_is_restored_from_its_evidence_and_correct_rounding_is_no_gpu(monkeypatch, tmp_path, host_kernels):
    cases = [{"op": op, "inputs": inputs} for op, inputs in (("rcp", "exhaustive"), ("sin", "sample"))]
    entries = [Entry(case["op"], "approximation", [case]) for case in cases]
    only(monkeypatch, entries, stand_in.stand_in_cupy(host_kernels, 90))
    rcp, sin = verify(record=tmp_path / "r.json").outcomes
    assert (rcp.status, sin.status) == ("fail", "not run") and "no model" in sin.detail
    saved = evidence_of(tmp_path / "r.json", 0)
    assert saved["offsets"].dtype == np.int8 and len(saved["offsets"]) == 2**23 and not saved["offsets"].any()
    assert hashlib.sha256(approximations.restored("rcp", saved).tobytes()).hexdigest() in rcp.detail
    assert evidence_of(tmp_path / "r.json", 1)["results"].shape == approximations.sample_inputs().shape


@pytest.mark.slow
def test_a_gpu_with_no_model_is_measured_in_full_and_not_judged_as_another(monkeypatch, tmp_path, host_kernels):
    titles = ("cupy.sum, unaligned", "block, by distribution", "block completion order, 64 threads", "tiled")
    smaller = {"n": 4096, "runs": 3}
    entries = [entry for entry in battery.BATTERY["cupy"] if entry.title in titles]
    entries = [e._replace(cases=[c | smaller if "runs" in c else c for c in e.cases]) for e in entries]
    only(monkeypatch, entries, stand_in.stand_in_cupy(host_kernels, 120))
    live = verify(record=tmp_path / "r.json")
    assert [outcome.status for outcome in live.outcomes] == ["not run"] * 3 + ["pass"]
    assert all("no model of compute capability 12.0" in outcome.detail for outcome in live.outcomes[:3])
    assert [len(e["cases"]) for e in observations(tmp_path / "r.json", "cupy")] == [len(e.cases) for e in entries]
    assert replay(tmp_path / "r.json").outcomes == live.outcomes


def test_there_is_a_sample_of_each_format_version():
    versions = {json.loads(path.read_text())["version"] for path in (ROOT / "tests/recordings").glob("*.json")}
    assert versions == set(range(1, recording.VERSION + 1))
