"""When loops are compiled, and that the cache of them never goes stale."""

import os
import subprocess
import sys
from collections import defaultdict

import pytest

from fpsim.array.compiled import loader

LOOP = """
from helper import scaled
from fpsim.array.compiled.loader import compiled

def loop(x):
    return scaled(x)

fast = compiled(loop, saving=10.0)
print(fast(1), sum(fast.stats.cache_hits.values()))
"""


def python(*arguments, **environment):
    environment = {**os.environ, "PYTHONDONTWRITEBYTECODE": "1", **environment}
    done = subprocess.run([sys.executable, *arguments], capture_output=True, text=True, env=environment)
    assert done.returncode == 0, done.stderr
    return done.stdout.split()


def test_savings_add_up_to_loading_and_later_loops_come_cheaply(monkeypatch):
    monkeypatch.setattr(loader, "_loaded", {})
    monkeypatch.setattr(loader, "_missed", defaultdict(float))
    monkeypatch.setattr(loader, "_compile", lambda loop: loop)
    medium = loader.FIRST_LOAD_SECONDS / 2.5
    assert [loader.compiled(min, medium) for _ in range(3)] == [None, None, min]
    assert loader.compiled(min, 0.0) is min
    assert loader.compiled(max, loader.NEXT_LOAD_SECONDS / 2) is None
    assert loader.compiled(max, loader.NEXT_LOAD_SECONDS) is max
    with loader.forced(False):
        assert loader.compiled(min, 1e9) is None
    with loader.forced(True):
        assert loader.compiled(abs, 0.0) is abs


@pytest.mark.slow
def test_small_jobs_do_not_import_numba():
    script = """
import sys, fpsim
x = fpsim.generate("normal", 10_000)
for order in ("sequential", "kahan", "exact", "random"):
    fpsim.reduce(x, order=order, arithmetic="bfloat16").exact
fpsim.dot(x, x)
print("numba" in sys.modules)
"""
    assert python("-c", script) == ["False"]


@pytest.mark.slow
def test_the_cache_follows_helpers_and_constants_in_other_files(tmp_path):
    pytest.importorskip("numba")
    (tmp_path / "main.py").write_text(LOOP)

    def run(factor, sign, **environment):
        (tmp_path / "constants.py").write_text(f"FACTOR = {factor}\n")
        (tmp_path / "helper.py").write_text(f"from constants import FACTOR\ndef scaled(x): return {sign}x * FACTOR\n")
        return python(str(tmp_path / "main.py"), **environment)

    assert run(2, "+") == ["2", "0"]
    assert run(2, "+") == ["2", "1"]
    assert run(2, "-") == ["-2", "0"]
    assert run(3, "-") == ["-3", "0"]


@pytest.mark.slow
def test_a_loop_compiles_where_no_folder_can_hold_a_cache(tmp_path):
    pytest.importorskip("numba")
    (tmp_path / "main.py").write_text(LOOP)
    (tmp_path / "helper.py").write_text("def scaled(x): return 2 * x\n")
    # A file in each folder's place stops even root from writing there.
    blocked = tmp_path / "__pycache__"
    blocked.touch()
    folders = dict.fromkeys(("HOME", "XDG_CACHE_HOME", "NUMBA_CACHE_DIR"), str(blocked))
    assert python(str(tmp_path / "main.py"), **folders) == ["2", "0"]


FAULTS = """
import resource, sys
from pathlib import Path
from fpsim.array.compiled import loader

def loop(x):
    return 2 * x

def run():
    fast = loader._compile(loop)
    print(f"{fast(3)},{fast(0.25)},{sum(fast.stats.cache_hits.values())}")

def files(pattern):
    return sorted(Path(sys.argv[1]).rglob(pattern))

def damage(pattern, change):
    for file in files(pattern):
        file.write_bytes(change(file.read_bytes()))

def zero_machine_code(data):
    start = data.index(b"\\x7fELF") + 64 if b"\\x7fELF" in data else len(data) // 8
    return data[:start] + bytes(400) + data[start + 400 :]

run()
for fault in (
    lambda: damage("*.nbi", lambda data: data[: len(data) // 2]),
    lambda: damage("*.nbi", lambda data: b""),
    lambda: damage("*.nbc", lambda data: data[: len(data) // 2]),
    lambda: damage("*.nbc", zero_machine_code),
    lambda: files("*.nbc")[0].write_bytes(files("*.nbc")[1].read_bytes()),
):
    fault()
    run()
    run()
# Every write now fails, as on a full disk.
damage("*.nbi", lambda data: data[:20])
resource.setrlimit(resource.RLIMIT_FSIZE, (0, 0))
run()
"""


@pytest.mark.slow
def test_a_damaged_cache_is_replaced_and_a_full_disk_is_passed_over(tmp_path):
    pytest.importorskip("numba")
    pytest.importorskip("resource")
    (tmp_path / "main.py").write_text(FAULTS)
    lines = python(str(tmp_path / "main.py"), str(tmp_path), NUMBA_CACHE_DIR=str(tmp_path / "cache"))
    assert lines == [f"6,0.5,{hits}" for hits in (0, 0, 2, 0, 2, 0, 2, 0, 2, 1, 2, 0)]
