"""What `fpsim verify --record` writes, and that every version of it opens. Only a stand-in for CuPy runs here."""

import hashlib
import json
import os
import re
import shutil
import sys
from pathlib import Path

import numpy as np
import pytest

from fpsim import InputError
from fpsim.cli.main import run
from fpsim.gpu.machine.schedule import completion_statistics
from fpsim.verify import suite
from fpsim.verify.backends import cuda_kernels
from fpsim.verify.backends.libraries import NumPyBackend, Unavailable
from fpsim.verify.checks import approximations, registry
from fpsim.verify.checks.cases import Measured
from fpsim.verify.recordings import evidence_files, json_file
from fpsim.verify.recordings.evidence_files import read_evidence
from fpsim.verify.recordings.recorder import recording_to
from fpsim.verify.suite import SUITE, Entry, Stage
from fpsim.verify.verification import replay, verify
from tests.verify import stand_in

RECORDINGS = Path(__file__).parents[1] / "recordings"
STAND_INS = RECORDINGS / "stand-in"
LOG = "nvrtc: compilation failed\n" + "\n".join(f"kernels.cu({line}): error: expected a ;" for line in range(40))


def observations(path, backend):
    sections = json.loads(path.read_text())["backends"]
    return next(section["observations"] for section in sections if section["setup"]["name"] == backend)


def only(monkeypatch, entries, cupy=None):
    """Make the suite just these entries, on a stand-in."""
    monkeypatch.setitem(sys.modules, "cupy", cupy or stand_in.stand_in_cupy())
    monkeypatch.setattr("fpsim.verify.verification.SUITE", {"cupy": entries})
    monkeypatch.setattr("fpsim.verify.verification.REFERENCE_CHECKS", {})


def made_up(monkeypatch, observe, judge=lambda *_: None):
    monkeypatch.setitem(registry.CHECKS, "made up", registry.Check(observe, judge))
    only(monkeypatch, [Entry(title, "made up", [{"n": n} for n in range(3)]) for title in ("first", "second")])


def whole_suite(monkeypatch, observe):
    """Every case of the real suite is measured by `observe`, and passes."""
    for name in registry.CHECKS:
        monkeypatch.setitem(registry.CHECKS, name, registry.Check(observe, lambda *_: None))
    monkeypatch.setattr(
        "fpsim.verify.worker_process.BACKENDS", {name: type(name, (NumPyBackend,), {"name": name}) for name in SUITE}
    )
    monkeypatch.setattr("fpsim.verify.verification.REFERENCE_CHECKS", {})


def noise(count, seed=0):
    return np.random.default_rng(seed).integers(0, 2**32, count, dtype=np.uint32)


def test_an_earlier_recording_is_kept_with_its_evidence(monkeypatch, tmp_path):
    for seed in range(3):
        made_up(monkeypatch, lambda *_, seed=seed: Measured(np.ones(1), {"raw": noise(5, seed)}))
        verify(record=tmp_path / "r.json")
    for seed, name in enumerate(("r.json.1", "r.json.2", "r.json")):
        assert replay(tmp_path / name).count("pass") == 2
        assert [each.arrays["raw"].tolist() for each in read_evidence(tmp_path / name)] == [noise(5, seed).tolist()] * 6


def test_a_run_that_finishes_meanwhile_under_the_same_name_is_kept(tmp_path):
    with recording_to(tmp_path / "r.json") as first:
        first.recording["unavailable"].append("first")
        with recording_to(tmp_path / "r.json") as second:
            second.recording["unavailable"].append("second")
    saved = [json_file.read(path) for path in tmp_path.iterdir()]
    assert sorted(each["unavailable"] for each in saved if each["finished"]) == [["first"], ["second"]]


def test_another_kind_of_file_is_refused_before_the_work(monkeypatch, tmp_path, capsys):
    made_up(monkeypatch, lambda *_: pytest.fail("it measured"))
    (tmp_path / "model.py").write_text("import torch")
    assert run(["verify", "--record", str(tmp_path / "model.py")]) == 2 and "is not a saved" in capsys.readouterr().err
    assert os.listdir(tmp_path) == ["model.py"] and (tmp_path / "model.py").read_text() == "import torch"


def test_the_gpu_s_own_units_are_measured_first_and_the_cpu_last(monkeypatch):
    measured = []
    whole_suite(monkeypatch, lambda backend, case: measured.append((backend.name, case)) or np.ones(1))
    verify()
    turns = [
        measured.index(turn)
        for turn in (
            ("cupy", {"order": "block:threads=64", "n": 500_000, "runs": 30}),
            ("cupy", {"op": "tanh", "inputs": "exhaustive"}),
            ("torch", {"order": "torch", "format": "binary32", "shape": [33], "inputs": 8}),
            ("cupy", {"instruction": "native", "storage": "e4m3", "output": "binary32", "data": "mixed"}),
            ("cupy", {"order": "tiled", "shape": [19, 100, 21], "fma": True}),
            ("numpy", {"format": "binary32", "op": "add", "n": 128}),
        )
    ]
    assert turns == sorted(turns) and len(measured) == sum(len(e.cases) for each in SUITE.values() for e in each)
    on_cpu = {(name, entry.check) for name in SUITE for entry in SUITE[name] if entry.stage == Stage.CPU}
    in_torch = {("torch", check) for check in ("arithmetic", "torch-cpu", "training")}
    assert on_cpu == {("numpy", "arithmetic"), ("numpy", "sum"), ("jax", "jax-scatter"), *in_torch}


@pytest.mark.parametrize("name", ["r.json", "-my gpu's $(name), `é`.json", "試", "x" * 240])
def test_evidence_that_does_not_compress_is_thinned_or_left_out_and_that_is_said(name, monkeypatch, tmp_path, capsys):
    monkeypatch.setattr(evidence_files, "FILE_BYTES", 15_000)
    sizes = [3000, 9000, 3000, 100, 4_000_000, 3000, 3000, 3000, 3000]
    made_up(monkeypatch, lambda _, case: Measured(np.ones(1), {"raw": noise(case["n"])}))
    only(monkeypatch, [Entry(f"table {index}", "made up", [{"n": n}]) for index, n in enumerate(sizes)])
    assert run(["verify", "--record", str(tmp_path / name)]) == 0
    archives = [path for path in tmp_path.iterdir() if path.name != name]
    assert len(archives) == 3 and all(path.stat().st_size <= 15_000 for path in archives)
    assert all(re.fullmatch(r"[A-Za-z0-9][A-Za-z0-9-]*\.zip", path.name) for path in archives)
    kept = {each.title: each for each in read_evidence(tmp_path / name)}
    assert [kept[f"table {index}"].every for index in range(4)] == [1, 3, 1, 1] and "table 4" not in kept
    assert all(np.array_equal(each.arrays["raw"], noise(each.case["n"])[:: each.every]) for each in kept.values())
    live = capsys.readouterr().out
    assert all(path.name in live for path in archives)
    assert run(["verify", "--replay", str(tmp_path / name)]) == 0
    for text in (live, capsys.readouterr().out):
        assert "table 1 (n=9000): all but 1 in 3 of" in text and "table 4 (n=4000000): all of its evidence" in text
        assert "table 0 (" not in text


@pytest.mark.slow
def test_archives_that_are_filled_to_the_last_byte_stay_within_15_mb(tmp_path):
    archives = evidence_files.Archives(tmp_path / "r.json")
    for size in (10, 7_000_000, 1000):
        archives.add("x" * 300, bytes(size))
    while archives.room > 0:
        archives.add("x" * 300, bytes(archives.room))
    assert [14_990_000 < path.stat().st_size <= 15_000_000 for path in tmp_path.iterdir()] == [True] * 3


@pytest.mark.slow
def test_the_json_stays_within_15_mb_whatever_comes_back(monkeypatch, tmp_path):
    calls = []

    def observe(backend, case):
        calls.append(case)
        if len(calls) <= 20:
            return np.ones(50_000)
        raise (Unavailable if len(calls) % 5 == 0 else RuntimeError)("first " + "\U0001f4a5" * 60_000 + " last")

    whole_suite(monkeypatch, observe)
    verify(record=tmp_path / "r.json")
    assert 10_000_000 < (tmp_path / "r.json").stat().st_size <= 15_000_000
    details = [outcome.detail for outcome in replay(tmp_path / "r.json").outcomes]
    assert any("no room for the outputs" in detail for detail in details)
    assert re.search(r"first .* \[[\d,]+ characters left out\] .* last", details[-1])


@pytest.mark.parametrize("dtype", [np.uint32, np.int32, np.int64])
def test_packing_loses_nothing_even_where_differences_wrap(dtype):
    limits = np.iinfo(dtype)
    values = np.random.default_rng(0).choice(np.array([limits.min, limits.max, 0, 1, limits.max - 1], dtype), (7, 50))
    arrays = {"runs": values, "table": values.ravel(), "strided": values.T}
    unpacked = evidence_files.unpack(evidence_files.pack(arrays, 10**6).data)
    assert all(unpacked[name].dtype == dtype and np.array_equal(unpacked[name], x) for name, x in arrays.items())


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
        assert f'File "verify{os.sep}test_recording.py"' in entry["failures"][0]["traceback"]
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


@pytest.mark.skipif(os.name != "posix", reason="needs a limit on the size of files")
def test_on_a_full_disk_the_outputs_stay_and_the_status_is_2(monkeypatch, tmp_path, capsys):
    import resource

    made_up(monkeypatch, lambda _, case: Measured(np.ones(1), {"raw": noise(600_000 if case["n"] == 1 else 3)}))
    before = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (2_000_000, before[1]))
    try:
        status = run(["verify", "--record", str(tmp_path / "r.json")])
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, before)
    assert status == 2 and re.fullmatch(r"fpsim: cannot write .*\.zip: File too large\n", capsys.readouterr().err)
    again = replay(tmp_path / "r.json")
    assert again.count("pass") == len(again.outcomes) == len(again.left_out) == 2
    assert [each.case["n"] for each in read_evidence(tmp_path / "r.json")] == [0, 2, 0, 2]


def test_why_cupy_did_not_load_is_shown_and_kept(monkeypatch, tmp_path, capsys):
    only(monkeypatch, suite.SUITE["cupy"])
    monkeypatch.delitem(sys.modules, "cupy")
    (tmp_path / "cupy.py").write_text("raise ImportError('Failed to import\\n' * 30) from OSError('no libcudart.so')")
    monkeypatch.syspath_prepend(tmp_path)
    for flag in ("--record", "--replay"):
        assert run(["verify", flag, str(tmp_path / "r.json")]) == 1
        text = capsys.readouterr().out
        assert text.count("Failed to import") >= 30 and "no libcudart.so" in text
    assert "cupy.py" in json.loads((tmp_path / "r.json").read_text())["unavailable"][0]["traceback"]


@pytest.mark.slow
def test_block_orders_are_kept_with_their_sms_and_clocks(monkeypatch, tmp_path, host_kernels):
    entries = [entry for entry in suite.SUITE["cupy"] if entry.check in ("completion", "timings")]
    entries = [entry._replace(cases=[case | {"n": 4096, "runs": 3} for case in entry.cases]) for entry in entries]
    only(monkeypatch, entries, stand_in.stand_in_cupy(host_kernels, 90))
    assert verify(record=tmp_path / "r.json").outcomes[-1].status == "not run"
    saved = [each.arrays for each in read_evidence(tmp_path / "r.json")]
    for index, threads in enumerate((64, 128, 256, 1024)):
        order, timed, in_order = saved[index]["order"], saved[4 + index], [list(range(4096 // threads))] * 3
        assert set(timed) == {"timed_order", *cuda_kernels.TIMINGS}
        assert order.tolist() == timed["timed_order"].tolist() == timed["sm"].tolist() == in_order
        assert (timed["start_cycle"] < timed["end_cycle"]).all() and (timed["end_ns"] == timed["end_cycle"] // 2).all()
        judged = json_file.decode(observations(tmp_path / "r.json", "cupy")[index]["cases"][0])
        assert judged.tolist() == list(completion_statistics(order[1:]).values())


@pytest.mark.slow
def test_a_table_is_restored_from_its_evidence_and_correct_rounding_is_no_gpu(monkeypatch, tmp_path, host_kernels):
    cases = [{"op": "rcp", "inputs": inputs} for inputs in ("exhaustive", "sample")]
    only(
        monkeypatch, [Entry("rcp", "approximation", [case]) for case in cases], stand_in.stand_in_cupy(host_kernels, 90)
    )
    whole, sample = verify(record=tmp_path / "r.json").outcomes
    assert (whole.status, sample.status) == ("fail", "not run") and "no model" in sample.detail
    table, sampled = (approximations.restored("rcp", each.arrays) for each in read_evidence(tmp_path / "r.json"))
    assert hashlib.sha256(table.tobytes()).hexdigest() in whole.detail
    with np.errstate(all="ignore"):
        np.testing.assert_array_equal(table, 1 / approximations.TABLES["rcp"].inputs())
        np.testing.assert_array_equal(sampled, 1 / approximations.sample_inputs())


@pytest.mark.slow
def test_a_gpu_with_no_model_is_measured_in_full_and_not_judged_as_another(monkeypatch, tmp_path, host_kernels):
    titles = ("cupy.sum, unaligned", "block, by distribution", "block completion order, 64 threads", "tiled")
    smaller = {"n": 4096, "runs": 3}
    entries = [entry for entry in suite.SUITE["cupy"] if entry.title in titles]
    entries = [e._replace(cases=[c | smaller if "runs" in c else c for c in e.cases]) for e in entries]
    only(monkeypatch, entries, stand_in.stand_in_cupy(host_kernels, 120))
    live = verify(record=tmp_path / "r.json")
    assert [outcome.status for outcome in live.outcomes] == ["not run"] * 3 + ["pass"]
    assert all("no model of compute capability 12.0" in outcome.detail for outcome in live.outcomes[:3])
    assert [len(e["cases"]) for e in observations(tmp_path / "r.json", "cupy")] == [len(e.cases) for e in entries]
    assert replay(tmp_path / "r.json").outcomes == live.outcomes


@pytest.mark.parametrize("folder", [RECORDINGS, STAND_INS], ids=["real", "stand-in"])
def test_there_is_a_sample_of_each_format_version(folder):
    versions = {json.loads(path.read_text())["version"] for path in folder.glob("*.json")}
    assert versions == set(range(1, json_file.VERSION + 1))


@pytest.mark.parametrize(
    ("version", "statuses"),
    [
        (1, ["fail", "pass", "not run", "not run"]),
        (2, ["fail", "pass", "fail", "not run"]),
        (3, ["fail", "fail", "pass", "not run"]),
    ],
)
def test_a_stand_in_s_recording_replays_in_each_version(version, statuses):
    """Its tiled product is right. It is no GPU, so its blocks finish in order and its tables are the host's."""
    replayed = replay(STAND_INS / f"v{version}.json")
    assert [outcome.status for outcome in replayed.outcomes] == statuses and stand_in.titles(replayed, "pass") == {
        "tiled"
    }
    assert replayed.setups[0]["gpu"]["name"] == stand_in.NAME


@pytest.mark.slow
@pytest.mark.parametrize("name", ["v2.json", "v2.json.1"])
def test_version_2_s_evidence_opens_whole_even_after_the_recording_is_set_aside(name, tmp_path):
    shutil.copytree(STAND_INS / "v2.json.evidence", tmp_path / "v2.json.evidence")
    blocks, table = read_evidence(shutil.copy(STAND_INS / "v2.json", tmp_path / name))
    assert set(blocks.arrays) == {"order", "timed_order", *cuda_kernels.TIMINGS}
    assert blocks.arrays["order"].tolist() == blocks.arrays["sm"].tolist() == [list(range(64))] * 3
    digest = json_file.decode(observations(tmp_path / name, "cupy")[2]["cases"][0]).tobytes()
    assert table.arrays["offsets"].any()
    assert hashlib.sha256(approximations.restored("ex2", table.arrays).tobytes()).digest() == digest


def test_version_3_s_evidence_opens_whole():
    blocks, table, timed = read_evidence(STAND_INS / "v3.json")
    assert blocks.arrays["order"].tolist() == timed.arrays["sm"].tolist() == [list(range(64))] * 3
    inputs = approximations.TABLES["rcp"].inputs()[:: table.every]
    assert table.every > 1 and np.array_equal(approximations.restored("rcp", table.arrays), 1 / inputs)
    assert list(read_evidence(STAND_INS / "v1.json")) == []


@pytest.mark.parametrize("damage", ["absent", "cut short", "elsewhere"])
def test_damaged_evidence_gets_one_line_and_the_recording_still_replays(damage, tmp_path):
    shutil.copytree(STAND_INS, tmp_path, dirs_exist_ok=True)
    path = tmp_path / "v3.json"
    archive = min(tmp_path.glob("v3-*.zip"))
    if damage == "absent":
        archive.unlink()
    elif damage == "cut short":
        archive.write_bytes(archive.read_bytes()[:-100])
    else:
        path.write_text(path.read_text().replace(archive.name, f"../{tmp_path.name}/{archive.name}"))
    with pytest.raises(InputError, match="cannot read the evidence"):
        list(read_evidence(path))
    assert replay(path).count("pass") == 1
