"""A user's function as a sweep's order: which one it is, whether it is a sum, and what it is called."""

import csv
import functools
import os
import subprocess
import sys
import types
import warnings
from dataclasses import dataclass
from xml.etree import ElementTree

import numpy as np
import pytest

import fpsim
from fpsim.orders.registry import ORDERS
from fpsim.report.sweeps import sweep_text
from fpsim.studies.fingerprints import fingerprint
from fpsim.studies.sweep_rows import read_rows
from tests.conftest import ROOT

PRELUDE = """
import functools, dataclasses, operator, numpy as np, fpsim
def blocks(x, k):
    return functools.reduce(operator.add, [x[i : i + k].sum() for i in range(0, len(x), k)])
"""
# Each defines `f` as a sum in blocks of SIZE, and keeps SIZE in another place.
HOLDERS = {
    "closure": "def make(k): return lambda x: blocks(x, k)\nf = make(SIZE)",
    "default": "def f(x, k=SIZE): return blocks(x, k)",
    "keyword default": "def f(x, *, k=SIZE): return blocks(x, k)",
    "global": "K = SIZE\ndef f(x): return blocks(x, K)",
    "global of a nested function": "K = SIZE\ndef f(x): return (lambda: blocks(x, K))()",
    "dict": "C = {'k': [SIZE]}\ndef f(x): return blocks(x, C['k'][0])",
    "array": "A = np.ones(5000, int)\nA[2500] = SIZE\ndef f(x): return blocks(x, int(np.max(A)))",
    "numpy scalar": "K = np.int64(SIZE)\ndef f(x): return blocks(x, int(K))",
    "callee": "def g(x): return blocks(x, SIZE)\ndef f(x): return g(x)",
    "recursion": "def f(x, k=SIZE): return x.sum() if len(x) <= k else x[:k].sum() + f(x[k:])",
    "function attribute": "def f(x): return blocks(x, f.k)\nf.k = SIZE",
    "partial": "f = functools.partial(blocks, k=SIZE)",
    "borrowed name": "@functools.wraps(np.sum)\ndef f(x): return blocks(x, SIZE)",
    "object": "class C:\n def __call__(s, x): return blocks(x, s.k)\nf = C()\nf.k = SIZE",
    "slots": "class C:\n __slots__ = ('k',)\n def __call__(s, x): return blocks(x, s.k)\nf = C()\nf.k = SIZE",
    "base class": "class B: k = SIZE\nclass C(B):\n def __call__(s, x): return blocks(x, s.k)\nf = C()",
    "method": "@dataclasses.dataclass\nclass C:\n k: int\n def run(s, x): return blocks(x, s.k)\nf = C(SIZE).run",
    "module": "own.k = SIZE\ndef f(x): return blocks(x, own.k)",
    "arithmetic": "A = fpsim.Arithmetic('fp32' if SIZE == 4 else 'fp16')\nf = lambda x, a=A: x.astype(a).sum()",
}


def defined(source, size=4):
    namespace = {"__name__": __name__, "own": types.ModuleType("own")}
    exec(PRELUDE + source.replace("SIZE", str(size)), namespace)
    return namespace["f"]


@pytest.mark.slow
@pytest.mark.parametrize("source", HOLDERS.values(), ids=HOLDERS)
def test_functions_are_told_apart_and_recognised(source, tmp_path):
    x = fpsim.asarray(fpsim.generate("normal", 300), arithmetic="fp32")
    expected = [float(defined(source, size)(x)) for size in (4, 64)]
    assert expected[0] != expected[1]
    both = fpsim.sweep(300, order=[defined(source, 4), defined(source, 64)])
    assert [row["value"] for row in both.rows] == expected and len(both.series) == 2
    runs = [fpsim.sweep(300, order=defined(source, size), csv=tmp_path / "rows.csv") for size in (4, 64, 4)]
    assert [(run.resumed, run.rows[0]["value"]) for run in runs] == [
        (0, expected[0]),
        (0, expected[1]),
        (1, expected[0]),
    ]


@pytest.mark.parametrize(
    "source",
    [
        "import os\ndef f(x): return blocks(x, int(os.environ['K']))",
        "from os import getenv\ndef f(x): return blocks(x, int(getenv('K')))",
        "def f(x):\n import settings\n return blocks(x, settings.k)",
        "def f(x): return blocks(x, int(open('k').read()))",
        "from pathlib import Path\ndef f(x, p=Path('k')): return blocks(x, int(p.read_text()))",
        "from numpy import loadtxt as read\ndef f(x): return blocks(x, int(read('k')))",
        "def f(x): return x.sum(order='tree.json')",
        "def f(x): return x[np.random.permutation(len(x))].sum()",
        "from numpy.random import permutation\ndef f(x): return x[permutation(len(x))].sum()",
        "from random import randint\ndef f(x): return blocks(x, randint(1, 9))",
        "from time import time\ndef f(x): return blocks(x, int(time()))",
        "def f(x): return blocks(x, globals()['K'])",
        "def f(x, m=own): return blocks(x, m.k)",
        "class C:\n def __getstate__(s): return {}\n def __call__(s, x): return blocks(x, s.k)\nf = C()",
        "sizes = (k for k in range(1, 99))\ndef f(x): return blocks(x, next(sizes))",
    ],
)
def test_what_cannot_be_inspected_has_no_fingerprint(source):
    assert fingerprint(defined(source)) is None


def test_an_unidentified_function_is_recomputed_and_loses_no_rows(tmp_path, monkeypatch):
    source, path = "import os\ndef f(x): return blocks(x, SIZE * int(os.environ['BLOCK']))", tmp_path / "rows.csv"
    runs = []
    for block in ("1", "3"):
        monkeypatch.setenv("BLOCK", block)
        runs.append(fpsim.sweep(300, order=[defined(source, 4), defined(source, 64)], csv=path))
    known = fpsim.sweep(300, order=[defined(HOLDERS["closure"], size) for size in (4, 64, 12, 192)])
    assert [row["bits"] for row in read_rows(path)] == [row["bits"] for row in known.rows]
    assert runs[1].resumed == 0 and "never reused" in " ".join(sweep_text(runs[1]).split())


def test_a_fingerprint_is_the_same_in_every_process():
    script = PRELUDE + "def f(x, s={'a', 'b', 'c'}): return blocks(x, 4)\n"
    script += "from fpsim.studies.fingerprints import fingerprint\nprint(fingerprint(f))"
    printed = {
        subprocess.check_output([sys.executable, "-c", script], cwd=ROOT, env={**os.environ, "PYTHONHASHSEED": seed})
        for seed in "12"
    }
    assert len(printed) == 1 and b"None" not in printed.pop()


def test_order_objects_that_differ_only_in_options():
    study = fpsim.sweep(2000, order=[ORDERS["block"](threads=threads) for threads in (32, 256)])
    named = fpsim.sweep(2000, order=["block:threads=32", "block:threads=256"])
    assert [row["bits"] for row in study.rows] == [row["bits"] for row in named.rows]


def test_an_ensemble_of_an_unhashable_callable():
    @dataclass
    class Scaled:
        factor: float

        def __call__(self, seed):
            return self.factor * seed

    assert fpsim.ensemble(Scaled(2.0), seeds=3).values.tolist() == [0, 2, 4]


NOT_SUMS = {
    "variance": lambda x: ((x - x.mean()) * (x - x.mean())).mean(),
    "mean": lambda x: x.mean(),
    "max": lambda x: x.max(),
    "norm": lambda x: np.sqrt((x * x).sum()),
    "magnitude": lambda x: abs(x).sum(),
    "half": lambda x: x[::2].sum(),
    "nan": lambda x: float("nan"),
}


@pytest.mark.parametrize("format", ["fp32", "bfloat16"])
@pytest.mark.parametrize("function", NOT_SUMS.values(), ids=NOT_SUMS)
def test_a_function_that_is_not_a_sum_is_called_so(function, format, tmp_path):
    for _ in ("computed", "resumed"):
        with pytest.warns(UserWarning, match="not a sum.*op="):
            study = fpsim.sweep(500, order=function, format=format, csv=tmp_path / "rows.csv")
        assert "(not a sum)" in sweep_text(study)


@pytest.mark.parametrize("format", ["fp16", "bfloat16", "e5m2"])
@pytest.mark.parametrize("op", ["sum", "mean"])
def test_a_poor_sum_is_still_a_sum(format, op):
    sums = [
        np.sum,
        lambda x: x.reshape(8, -1).sum(0).sum(),
        lambda x: x.astype("e5m2").sum(),
        lambda x: (x - x.mean()).sum() + x.mean() * len(x),
        lambda x: fpsim.asarray(0.0, arithmetic=format) + x.sum(),
    ]
    with warnings.catch_warnings(action="error"):
        study = fpsim.sweep(4096, order=sums, format=format, data=["uniform", "const:1"], op=op)
    assert len(study.rows) == 10 and max(row["forward_error"] for row in study.rows) > 0.1


def named(name):
    order = functools.partial(np.sum)
    order.__name__ = name
    return order


@pytest.mark.slow
@pytest.mark.parametrize("name", ["a\r=1+1", "a\n=1+1", "\t=1", " =1", "a\x00\x1b[2J", "a\x85\u2028\ufffe", "a\ud800"])
def test_a_name_stays_text(name, tmp_path):
    path = tmp_path / "rows.csv"
    study = fpsim.sweep(10, order=named(name), csv=path)
    _, line = path.read_bytes().decode().splitlines()
    assert line.isprintable() and not any(cell.lstrip().startswith("=") for cell in next(csv.reader([line])))
    assert fpsim.sweep(10, order=named(name), csv=path).resumed == 1
    assert sweep_text(study).replace("\n", "").isprintable()
    dot = fpsim.Tree(1, (), source=name).to_dot().splitlines()
    assert dot[1].isprintable() and dot[1].endswith('";')
    pytest.importorskip("matplotlib")
    fpsim.plot(study, tmp_path / "picture.svg")
    assert ElementTree.parse(tmp_path / "picture.svg").getroot().tag.endswith("svg")


def test_a_released_file_with_a_bare_carriage_return_opens_whole(tmp_path):
    sample = (ROOT / "tests/samples/sweep-v1.csv").read_bytes()
    (tmp_path / "rows.csv").write_bytes(sample.replace(b"kahan", b"a\r=1"))
    assert [row["order"] for row in read_rows(tmp_path / "rows.csv")] == ["random", r"a\r=1"]
