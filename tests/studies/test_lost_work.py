"""Two writers at once, and workers that die."""

import os
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from unittest import mock

import pytest

import fpsim
from fpsim import files
from fpsim.cli.main import run
from fpsim.cli.shared import executors
from fpsim.studies import parallel
from fpsim.studies.sweep_rows import read_rows
from tests.conftest import ROOT

ENVIRONMENT = {**os.environ, "PYTHONPATH": str(ROOT)}


@pytest.mark.parametrize("name", ["out.bin", "\N{GRINNING FACE}" * 60], ids=["short", "long"])
def test_threads_that_save_to_one_path_leave_one_whole_file(name, tmp_path):
    all_writing = threading.Barrier(4, timeout=60)

    def save(k):
        with files.replacing(tmp_path / name, files.Kind("any file", b"")) as stream:
            stream.write(bytes([k]) * 10_000 * k)
            all_writing.wait()

    with ThreadPoolExecutor(4) as pool:
        list(pool.map(save, range(1, 5)))
    assert (tmp_path / name).read_bytes() in [bytes([k]) * 10_000 * k for k in range(1, 5)]
    assert os.listdir(tmp_path) == [name]


def test_a_second_sweep_in_the_same_process_is_refused(tmp_path):
    def start_another(_):
        with pytest.raises(fpsim.InputError, match="another run is writing"):
            fpsim.sweep(20, csv=tmp_path / ".." / tmp_path.name / "rows.csv")
        assert fpsim.sweep(20, csv=tmp_path / "other.csv").rows

    fpsim.sweep(10, csv=tmp_path / "rows.csv", progress=start_another)
    fpsim.sweep(20, csv=tmp_path / "rows.csv")
    assert [row["n"] for row in read_rows(tmp_path / "rows.csv")] == [10, 20]
    assert sorted(os.listdir(tmp_path)) == ["other.csv", "rows.csv"]


def test_another_process_is_refused_until_the_first_is_killed(tmp_path):
    script = "import fpsim; fpsim.sweep(10, csv='rows.csv', progress=lambda _: input('saved\\n'))"
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen([sys.executable, "-c", script], cwd=tmp_path, env=ENVIRONMENT, **pipes) as first:
        try:
            assert first.stdout.readline().strip() == b"saved"
            with pytest.raises(fpsim.InputError, match="another run is writing"):
                fpsim.sweep(20, csv=tmp_path / "rows.csv")
        finally:
            first.kill()
    assert fpsim.sweep([10, 20], csv=tmp_path / "rows.csv").resumed == 1
    assert os.listdir(tmp_path) == ["rows.csv"]


@pytest.mark.parametrize(("platform", "started"), [("win32", 61), ("linux", 100)])
def test_jobs_are_capped_on_windows(platform, started, monkeypatch):
    monkeypatch.setattr(executors, "sys", mock.Mock(platform=platform))
    with mock.patch.object(executors, "ProcessPoolExecutor") as pool, executors.executor_from(100, None):
        assert pool.call_args.args[0] == started


# It kills its process at the largest size, once the smaller one is saved, unless the file `mended` exists.
FATAL = """
import os, time
def total(x):
    if len(x) > 200_000 and not os.path.exists({folder!r} + "/mended"):
        while not os.path.exists({folder!r} + "/rows.csv"):
            time.sleep(0.01)
        os._exit(1)
    return x.sum()
"""


@pytest.mark.slow
def test_a_dead_process_leaves_a_sweep_that_resumes(tmp_path):
    (tmp_path / "fatal.py").write_text(FATAL.format(folder=str(tmp_path)))
    command = [sys.executable, "-m", "fpsim", "sweep", "-n", "1e5,3e5", "--order", "fatal:total", "--order", "pairwise"]
    options = {"cwd": tmp_path, "env": ENVIRONMENT, "capture_output": True, "text": True, "timeout": 200}
    died = subprocess.run([*command, "--csv", "rows.csv", "--jobs", "2"], check=False, **options)
    assert died.returncode == 2 and "worker died" in died.stderr and died.stderr.count("\n") == 1
    saved = len(list(read_rows(tmp_path / "rows.csv")))  # The other worker may finish more rows before the death.
    assert 1 <= saved < 4 and f"{saved} of 4 rows are in rows.csv" in died.stderr
    (tmp_path / "mended").touch()
    assert subprocess.run([*command, "--csv", "rows.csv"], check=False, **options).returncode == 0
    assert [row["n"] for row in read_rows(tmp_path / "rows.csv") if row["order"] == "pairwise"] == [100_000, 300_000]


@pytest.fixture
def cluster(monkeypatch):
    distributed = pytest.importorskip("distributed")
    monkeypatch.setattr(parallel, "RESTART_SECONDS", 0.5)
    options = {"host": "127.0.0.1", "protocol": "tcp://", "scheduler_port": 0, "dashboard_address": None}
    with distributed.LocalCluster(n_workers=1, threads_per_worker=1, **options) as started:
        yield started


def kill_the_worker(cluster):
    (nanny,) = cluster.workers.values()
    nanny._on_worker_exit_sync = nanny.process.on_exit = lambda _: None  # Or it would start another.
    nanny.process.process._process.kill()


SLOW_SWEEP = {"n": "3e6", "order": "pairwise", "runs": 6}


@pytest.mark.slow
def test_the_last_dask_worker_dies(cluster, tmp_path):
    killed = []

    def kill_once(_):
        if not killed:
            killed.append(kill_the_worker(cluster))

    with cluster.get_client() as client, pytest.raises(fpsim.FpsimError, match=r"last Dask worker died.*resumes"):
        fpsim.sweep(**SLOW_SWEEP, csv=tmp_path / "rows.csv", executor=client, progress=kill_once)
    assert 1 <= fpsim.sweep(**SLOW_SWEEP, csv=tmp_path / "rows.csv").resumed < 6


@pytest.mark.slow
def test_the_command_reports_a_cluster_that_lost_its_workers(cluster, capsys, monkeypatch):
    def lose_the_worker_then_sweep(**options):
        kill_the_worker(cluster)
        return fpsim.sweep(**options)

    monkeypatch.setattr("fpsim.cli.sweep_command.sweep", lose_the_worker_then_sweep)
    assert run(["sweep", "-n", "10", "--dask", cluster.scheduler_address]) == 2
    assert "fpsim: the last Dask worker died" in capsys.readouterr().err


@pytest.mark.slow
def test_a_cluster_that_is_yet_to_start_a_worker_is_awaited(cluster, monkeypatch):
    cluster.scale(0)
    cluster.sync(cluster._correct_state)
    warn = mock.Mock(side_effect=lambda *_, **__: cluster.scale(1))
    monkeypatch.setattr(parallel, "warnings", mock.Mock(warn=warn))
    with cluster.get_client() as client:
        assert fpsim.sweep(10, executor=client).rows == fpsim.sweep(10).rows
    assert "has no workers" in warn.call_args.args[0]


@pytest.mark.slow
def test_the_command_reports_a_lost_scheduler_in_one_line(cluster, tmp_path):
    command = [sys.executable, "-m", "fpsim", "sweep", "-n", "3e6", "--order", "pairwise", "--runs", "100"]
    command += ["--csv", "rows.csv", "--dask", cluster.scheduler_address]
    with subprocess.Popen(command, cwd=tmp_path, env=ENVIRONMENT, stderr=subprocess.PIPE, text=True) as process:
        try:
            while not (tmp_path / "rows.csv").exists() and process.poll() is None:
                time.sleep(0.05)
            cluster.close()
            message = process.communicate(timeout=90)[1]
        finally:
            process.kill()
    assert process.returncode == 2 and message.count("\n") == 1 and "resumes" in message, message
