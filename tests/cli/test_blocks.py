"""Block formats on the command line."""

import numpy as np
import pytest

import fpsim
from fpsim.cli.main import run


def test_explain_shows_what_a_shared_scale_costs(cli, cli_json):
    words = ("explain", "100", "20", "3", "-0.5", "--format", "mxfp4")
    rows = [line.split() for line in cli(*words).out.splitlines()]
    assert ["3", "0.1875", "0", "0", "-100%", "0", "lost"] in rows
    assert ["100", "6.25", "6", "96", "-4%", "-4%", "clipped"] in rows
    document = cli_json(*words)
    assert (document["value"], document["scales"], document["alone"]) == ([96, 16, 0, 0], [16], [96, 16, 3, -0.5])


@pytest.mark.parametrize("numbers", ["0", "nan 1", "inf 1", "[1e-50, 1e50]", "1/3 0x1p-3", " ".join(["0.1"] * 40)])
def test_explain_takes_any_numbers(cli, numbers):
    assert cli("explain", numbers, "--format", "mxint8", "--format", "nvfp4").out.count("share a scale") == 2


@pytest.mark.parametrize(
    "words",
    [
        "explain --format mxfp4",
        "explain 1 + 2 --format mxfp4",
        "explain 1 --format mxfp4 --format fp16",
        "explain 1 --format mxfp4 --rounding up",
        "reduce -n 64 --storage mxfp4",
        "matmul --format mxfp4",
        "matmul --storage mxfp4 --order tensor-core",
        "sweep -n 64 --format nvfp4",
    ],
)
def test_a_refusal_is_one_line(words, capsys):
    assert run(words.split()) == 2
    assert len(capsys.readouterr().err.splitlines()) == 1


def test_matmul_and_diagnose_take_a_block_format(cli, cli_json, tmp_path):
    a, b = fpsim.generate("normal", (6, 70)), fpsim.generate("normal", (70, 5), seed=1)
    paths = [str(tmp_path / f"{name}.npy") for name in "abc"]
    np.save(paths[0], a)
    np.save(paths[1], b)
    assert "inputs in mxfp4" in cli("matmul", *paths[:2], "--storage", "mxfp4", "--output", paths[2]).out
    want = fpsim.quantize(a, arithmetic="mxfp4") @ fpsim.quantize(b.T, arithmetic="mxfp4").T
    assert np.array_equal(np.load(paths[2]), want)
    assert cli_json("diagnose", "matmul", *paths[:2], "--got", paths[2], "--storage", "mxfp4")["verdict"] == "rounding"


def test_list_names_them(cli_json):
    entries = {entry["name"]: entry for entry in cli_json("list", "blocks")["blocks"]}
    assert (entries["nvfp4"]["bits_per_value"], entries["nvfp4"]["devices"]) == (4.5, ["b200"])
    assert entries["mxint8"]["devices"] == []
