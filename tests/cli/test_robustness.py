"""Real processes under Ctrl-C, closed pipes, full disks, dead workers and odd terminals."""

import os
import signal
import subprocess
import sys
import time
from pathlib import Path

import pytest

from tests.conftest import ROOT

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="uses Linux's signals, limits and /dev/full")
SWEEP = ["sweep", "-n", "1e3:3e5", "--order", "random", "--order", "sequential", "--runs", "10", "--csv"]


def allow_ctrl_c():
    """A test run in the background inherits an ignored SIGINT, and would pass that on."""
    signal.signal(signal.SIGINT, signal.SIG_DFL)


def start(arguments, folder, environment=(), **options):
    options = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "preexec_fn": allow_ctrl_c, **options}
    env = {**os.environ, "PYTHONPATH": str(ROOT), **dict(environment)}
    return subprocess.Popen([sys.executable, "-m", "fpsim", *arguments], cwd=folder, env=env, text=True, **options)


def finish(process):
    out, err = process.communicate(timeout=200)
    assert "Traceback" not in (err or "")
    return process.returncode, out, err


def wait_for(path, process):
    while not path.exists():
        assert process.poll() is None
        time.sleep(0.01)


@pytest.fixture(scope="module")
def serial_rows(tmp_path_factory):
    folder = tmp_path_factory.mktemp("serial")
    assert finish(start([*SWEEP, "rows.csv"], folder))[0] == 0
    return (folder / "rows.csv").read_text()


@pytest.mark.slow
@pytest.mark.parametrize("stop", [signal.SIGINT, signal.SIGKILL])
def test_a_stopped_sweep_keeps_its_rows_and_resumes_on_processes(stop, serial_rows, tmp_path):
    process = start([*SWEEP, "rows.csv"], tmp_path)
    wait_for(tmp_path / "rows.csv", process)
    process.send_signal(stop)
    assert finish(process)[0] == (130 if stop == signal.SIGINT else -9)
    kept = (tmp_path / "rows.csv").read_text()
    assert 1 < kept.count("\n") < serial_rows.count("\n") and serial_rows.startswith(kept)
    status, out, _ = finish(start([*SWEEP, "rows.csv", "--jobs", "2"], tmp_path))
    assert status == 0 and "resumed" in out
    assert (tmp_path / "rows.csv").read_text() == serial_rows


@pytest.mark.slow
def test_a_dask_cluster_writes_the_same_rows(serial_rows, tmp_path):
    distributed = pytest.importorskip("distributed")
    options = {"n_workers": 2, "threads_per_worker": 1, "host": "127.0.0.1", "dashboard_address": None}
    with distributed.LocalCluster(**options) as cluster:
        assert finish(start([*SWEEP, "rows.csv", "--dask", cluster.scheduler_address], tmp_path))[0] == 0
        runs = ["reduce", "--order", "random", "--runs", "50", "--json"]
        assert finish(start([*runs, "--dask", cluster.scheduler_address], tmp_path)) == finish(start(runs, tmp_path))
    assert (tmp_path / "rows.csv").read_text() == serial_rows


@pytest.mark.slow
def test_a_dead_worker(tmp_path):
    (tmp_path / "fatal.py").write_text("import os\ndef total(x): os._exit(1)\n")
    status, _, err = finish(start(["sweep", "--order", "fatal:total", "--jobs", "2", "--csv", "r.csv"], tmp_path))
    assert status == 2 and "worker died" in err and not (tmp_path / "r.csv").exists()


@pytest.mark.slow
def test_a_closed_pipe(tmp_path):
    process = start(["matmul", "--json"], tmp_path)
    process.stdout.close()
    assert (process.wait(), process.stderr.read()) == (141, "")
    process.stderr.close()


@pytest.mark.slow
def test_a_full_disk(tmp_path):
    with open("/dev/full", "w") as full:
        status, _, err = finish(start(["explain", "0.1"], tmp_path, stdout=full))
    assert status == 2 and err.count("\n") == 1 and "No space" in err

    def small_files():
        import resource

        resource.setrlimit(resource.RLIMIT_FSIZE, (1000, 1000))

    (tmp_path / "c.npy").write_text("earlier")
    status, _, err = finish(start(["matmul", "--output", "c.npy"], tmp_path, preexec_fn=small_files))
    assert status == 2 and err.count("\n") == 1 and "c.npy" in err
    assert [(path.name, path.read_text()) for path in tmp_path.iterdir()] == [("c.npy", "earlier")]


@pytest.mark.slow
def test_an_ascii_terminal_and_no_color(tmp_path):
    Path(tmp_path / "t.csv").write_text("day,\u6e29\u5ea6\x07\nmon,1\ntue,2\n".replace("\x07", ""))
    status, out, _ = finish(start(["reduce", "t.csv"], tmp_path, {"PYTHONIOENCODING": "ascii", "NO_COLOR": "1"}))
    assert status == 0 and out.isascii() and "\x1b" not in out and "0x40400000" in out


@pytest.mark.slow
def test_progress_shows_on_a_terminal_and_is_erased(tmp_path):
    import pty
    import termios

    reader, terminal = pty.openpty()
    termios.tcsetwinsize(terminal, (24, 80))
    process = start(["train", "--steps", "500"], tmp_path, stderr=terminal)
    # A read then fails once the command has ended, instead of waiting for ever.
    os.close(terminal)
    seen = b""
    while seen.count(b"%") < 2:
        seen += os.read(reader, 1000)
    process.send_signal(signal.SIGINT)
    while b"interrupted" not in seen:
        seen += os.read(reader, 1000)
    assert finish(process)[0] == 130 and b"train [" in seen and b"  \rfpsim: interrupted" in seen
    os.close(reader)


@pytest.mark.slow
def test_no_progress_goes_into_a_pipe(tmp_path):
    status, out, err = finish(start(["train", "--steps", "500"], tmp_path))
    assert (status, err) == (0, "") and "%" not in out
