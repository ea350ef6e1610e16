"""Locks between processes, and text in every encoding."""

import os
import subprocess
import sys

import pytest

import fpsim
from fpsim import files
from fpsim.studies.sweep_rows import read_rows
from tests.conftest import ROOT

ANY = files.Kind("any file", b"")
PRELUDE = "import os, sys\nfrom fpsim import InputError, files\nANY = files.Kind('any file', b'')\n"
COUNT = """
done = 0
while done < 60:
    try:
        with files.reserved("count", ANY):
            files.write_text("count", str(int(files.read_bytes("count", 99)) + 1), ANY)
        done += 1
    except InputError as error:
        assert "another run is writing" in str(error)
"""
FORK = """
with files.reserved("out", ANY):
    if not os.fork():
        {child}
    {parent}
    print("ready", flush=True)
    sys.stdin.read()
"""
needs_fork = pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")


def started(script, folder):
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    environment = {**os.environ, "PYTHONPATH": str(ROOT)}
    return subprocess.Popen([sys.executable, "-c", PRELUDE + script], cwd=folder, env=environment, **pipes)


@pytest.mark.slow
def test_processes_that_update_one_file_lose_nothing_and_leave_no_lock(tmp_path):
    (tmp_path / "count").write_text("0")
    with started(COUNT, tmp_path) as a, started(COUNT, tmp_path) as b, started(COUNT, tmp_path) as c:
        assert [process.wait() for process in (a, b, c)] == [0, 0, 0]
    assert (tmp_path / "count").read_text() == "180" and os.listdir(tmp_path) == ["count"]


@needs_fork
def test_a_forked_child_that_ends_leaves_its_parent_the_lock(tmp_path):
    with started(FORK.format(child="sys.exit()", parent="assert os.wait()[1] == 0"), tmp_path) as parent:
        assert parent.stdout.readline() == b"ready\n"
        with pytest.raises(fpsim.InputError, match="another run"), files.reserved(tmp_path / "out", ANY):
            pass


@needs_fork
def test_a_forked_child_does_not_keep_the_lock_of_a_killed_parent(tmp_path):
    with started(FORK.format(child="pass", parent="pass"), tmp_path) as parent:
        assert parent.stdout.read(12).count(b"ready") == 2
        parent.kill()
        parent.wait()
        with files.reserved(tmp_path / "out", ANY):
            assert os.listdir(tmp_path) == [".out.lock"]
    assert not os.listdir(tmp_path)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "cp1252"])
def test_a_sweep_that_a_spreadsheet_saved_keeps_its_names(encoding, tmp_path):
    path = tmp_path / "rows.csv"
    fpsim.sweep(10, order="pairwise", csv=path)
    path.write_text(path.read_text().replace("pairwise", "na\u00efve"), encoding)
    assert [row["order"] for row in read_rows(path)] == ["na\u00efve"]
