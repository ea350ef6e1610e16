"""Every public result prints as its report."""

import importlib
import re
import subprocess
import sys

import numpy as np
import pytest

import fpsim
from fpsim.cli.main import run
from tests.conftest import ROOT

X = fpsim.generate("normal", 300)
A = fpsim.generate("normal", (4, 4))


def total(w, x, out):
    w.atomic_add(out, w.lane * 0, w.load(x, w.lane))


def launched():
    return fpsim.launch(total, X, np.zeros(1, np.float32), grid=3, block=64)


def diagnosed():
    return fpsim.diagnose("sum", X, got=X.sum())


RESULTS = {
    "sum": (lambda: fpsim.reduce(X, order="random"), "sum of 300 terms"),
    "empty sum": (lambda: fpsim.reduce([]), "sum of 0 terms"),
    "infinite sum": (lambda: fpsim.reduce([np.inf, 1]), "inf"),
    "no sums": (lambda: fpsim.reduce(np.zeros((0, 3)), axis=1), "shape (0,)"),
    "dot": (lambda: fpsim.dot(X, X), "confirmed by mpmath"),
    "matmul": (lambda: fpsim.matmul(A, A), "u|A||B| at the median"),
    "scatter": (lambda: fpsim.scatter_add(X, np.arange(300) % 7, size=7), "shape (7,)"),
    "bounds": (lambda: fpsim.reduce(X).bounds, "up to 299 roundings"),
    "array bounds": (lambda: fpsim.matmul(A, A).bounds, "at most"),
    "bound": (lambda: fpsim.reduce(X).bounds.running, "assumes no overflow"),
    "attribution": (lambda: fpsim.reduce(X).why, "worst additions"),
    "ensemble": (lambda: fpsim.ensemble(fpsim.reduce, X, order="shuffle", seeds=5), "5 runs, seeds 0 to 4"),
    "own ensemble": (lambda: fpsim.ensemble(lambda seed: seed % 2, seeds=5), "2 distinct results, from seeds 0, 1"),
    "ensemble of text": (lambda: fpsim.ensemble(lambda seed: "text", seeds=2), "2 runs"),
    "diagnosis": (diagnosed, "verdict: rounding"),
    "finding": (lambda: diagnosed().findings[0], "rounding: explained by"),
    "tolerance": (lambda: diagnosed().tolerance, "atol"),
    "launch": (launched, "3 blocks of 2 warps on a simulated h100"),
    "schedule": (lambda: launched().schedule, "first warps"),
    "stats": (lambda: launched().stats, "at most 192 on one address"),
}


@pytest.mark.parametrize("name", RESULTS)
def test_print_and_the_echo_give_a_report(name):
    make, expected = RESULTS[name]
    result = make()
    assert expected in str(result)
    assert repr(result) == f"{result}" == str(result)


@pytest.mark.parametrize(
    ("command", "make"),
    [
        ("explain 0.1+0.2", lambda: fpsim.explain("0.1+0.2")),
        ("sweep -n 10,100", lambda: fpsim.sweep("10,100")),
        ("train --steps 2", lambda: fpsim.train(steps=2)),
    ],
)
def test_it_is_what_the_command_prints(command, make, capsys):
    run(command.split())
    assert capsys.readouterr().out == f"{make()}\n"


def test_a_result_has_every_line_of_the_command_but_its_title(capsys):
    run(["reduce", "-n", "300"])
    printed = " ".join(capsys.readouterr().out.split())
    assert " ".join(str(fpsim.reduce(X)).partition("\n")[2].split()) in printed


def test_a_notebook_shows_the_report():
    formatters = pytest.importorskip("IPython.core.formatters")
    result = fpsim.reduce(X)
    assert formatters.DisplayFormatter().format(result)[0]["text/plain"] == str(result)


def test_a_tree_prints_as_its_outline_and_echoes_its_report():
    tree = fpsim.trace(X[:8], order="pairwise")
    assert str(tree) == tree.to_text()
    assert str(tree) in repr(tree) and "3 additions" in repr(tree)


def test_a_name_cannot_drive_the_terminal():
    assert "\x1b" not in repr(fpsim.Tree(2, ((0, 1),), source="\x1b[2J"))


def test_every_named_report_exists():
    sources = "".join(path.read_text(encoding="utf-8") for path in (ROOT / "fpsim").rglob("*.py"))
    named = re.findall(r'@prints_as\("([\w.]+)\.(\w+)"\)', sources)
    assert named
    for module, function in named:
        assert callable(getattr(importlib.import_module(f"fpsim.report.{module}"), function))


def test_reports_load_only_when_printed_and_an_explanation_needs_no_numpy():
    code = (
        "import sys, fpsim; e = fpsim.explain('0.1'); assert 'fpsim.report' not in sys.modules; "
        "print(e); assert 'numpy' not in sys.modules"
    )
    assert subprocess.run([sys.executable, "-c", code], capture_output=True, check=False).returncode == 0
