"""No command replaces a file of another kind, or one of its own inputs."""

import os
from pathlib import Path

import numpy as np
import pytest

import fpsim
from fpsim import InputError
from fpsim.cli.main import run

WRITERS = {
    "out": "matmul --shape 2x2x2 --output",
    "out.npy": "evaluate softmax --shape 4 --output",
    "tree.json": "reveal numpy:sum -n 4 --output",
    "tree.dot": "reveal numpy:sum -n 4 --graphviz",
    "rows.csv": "sweep -n 10 --csv",
    "plot.png": "explain 0.1 --plot",
    "plot.svg": "reduce -n 10 --plot",
    "plot.pdf": "train --steps 1 --plot",
}


@pytest.fixture(autouse=True)
def _in_a_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def refused(capsys, command, reason):
    assert run(command.split()) == 2
    out, err = capsys.readouterr()
    assert not out and reason in err and err.count("\n") == 1


@pytest.mark.parametrize("name", WRITERS)
@pytest.mark.parametrize("contents", ["import torch\n", '{"kind": "package"}\n', "n,order\n1,a\n"])
def test_another_kind_of_file_is_left_alone(name, contents, capsys):
    Path(name).write_text(contents)
    refused(capsys, f"{WRITERS[name]} {name}", f"{name} exists and is not")
    assert Path(name).read_text() == contents and os.listdir() == [name]


@pytest.mark.slow
@pytest.mark.parametrize("name", WRITERS)
def test_an_empty_file_and_an_earlier_output_are_replaced(name):
    if "--plot" in WRITERS[name]:
        pytest.importorskip("matplotlib")
    Path(name).touch()
    for _ in range(2):
        assert run([*WRITERS[name].split(), name]) == 0 and Path(name).stat().st_size


def test_a_link_is_judged_by_what_it_leads_to(capsys):
    Path("model.py").write_text("import torch\n")
    Path("out.npy").symlink_to("model.py")
    refused(capsys, "matmul --output out.npy", "is not a .npy file")
    assert Path("model.py").read_text() == "import torch\n"


def test_an_input_is_never_the_output(capsys):
    np.save("a.npy", a := np.arange(4.0).reshape(2, 2))
    os.link("a.npy", "same.npy")
    refused(capsys, "matmul a.npy a.npy --output ./a.npy", "also an input")
    refused(capsys, "evaluate softmax a.npy --output same.npy", "also an input")
    np.save("b.npy", a)
    refused(capsys, "evaluate attention b.npy b.npy b.npy --add-mask a.npy --output a.npy", "also an input")
    assert np.array_equal(np.load("a.npy"), a)
    fpsim.trace(np.ones(4)).save("there.json")
    refused(capsys, "reveal numpy:sum -n 4 --compare there.json --output there.json", "also an input")
    refused(capsys, "reveal numpy:sum -n 4 --output t --graphviz ./t", "both name t")


def test_python_refuses_too():
    Path("model.py").write_text("import torch\n")
    with pytest.raises(InputError, match="is not a saved fpsim-tree"):
        fpsim.trace(np.ones(4)).save("model.py")
    assert Path("model.py").read_text() == "import torch\n"


def test_a_read_only_file_is_not_replaced(capsys, monkeypatch):
    np.save("out.npy", [1.0])
    # Permissions do not bind an administrator, so the system's answer is stood in for.
    monkeypatch.setattr(os, "access", lambda path, mode: not str(path).endswith("out.npy"))
    refused(capsys, "matmul --output out.npy", "it is read-only")
    assert np.load("out.npy").tolist() == [1.0]
