import csv
import io
import sys
from pathlib import Path

import numpy as np
import pytest

import fpsim
from fpsim.cli.main import COMMANDS
from tests.oracles import normal, same


def test_the_main_job(cli, cli_json):
    finished = cli("reduce", "--order", "random", "--seed", 3)
    want = fpsim.reduce(fpsim.generate(), order="random", seed=3)
    assert finished.status == 0 and len(finished.out.splitlines()) <= 24
    for part in (f"{want.bits:#010x}", "confirmed by mpmath", "ULPs", "condition", "as they finish", "real NumPy"):
        assert part in finished.out
    document = cli_json("reduce", "--order", "random", "--seed", 3)
    assert document["real"]["numpy"]["value"] == np.sum(fpsim.generate())
    assert (document["real"]["cupy"]["value"] is None) == ("predictions" in finished.out)
    assert max(document["first_warps"]) * 32 < 10_000


def test_a_generated_constant_reports_its_storage_loss(cli_json):
    assert cli_json("reduce", "--data", "const:0.1", "-n", 1000)["storage_error"] == pytest.approx(1.49011612e-6)
    assert cli_json("reduce", "--data", "const:1000", "-n", 1, "--format", "e4m3", "--saturate")["value"] == 448


def test_inputs_that_overflow_or_signal(cli):
    Path("big.txt").write_text("1e40\n-1e40\n")
    assert "beyond the range of binary32" in cli("reduce", "big.txt").out
    Path("s.bin").write_bytes(np.uint32([0x7F800001, 0x3F800000]).tobytes())
    assert "0x7fc00000" in cli("reduce", "s.bin", "--raw", "fp32").out
    assert "overflowed at step" in cli("train", "--steps", 30, "--lr", 100).out


def test_mpmath_is_said_to_be_skipped(cli):
    assert "mpmath skipped" in cli("reduce", "-n", "3e5").out


def test_a_file_keeps_its_dtype_and_layout(cli_json):
    x = np.asfortranarray(normal((300, 40), dtype=np.float64))
    np.save("x.npy", x)
    assert cli_json("reduce", "x.npy", "--order", "numpy", "--axis", 1)["value"] == x.sum(axis=1).tolist()
    assert cli_json("reduce", "x.npy", "--rounding", "up")["settings"]["format"] == "binary64"


@pytest.mark.parametrize(
    ("text", "value"), [("1 2 3\n", 6), ("1\nnan\n", "nan"), ("inf\n-1", "inf"), ("3e38\n3e38", "inf")]
)
@pytest.mark.parametrize("extra", [(), ("--why", "--runs", 3, "--order", "random"), ("--order", "kahan") * 2])
def test_standard_input_and_ieee_answers(cli, cli_json, monkeypatch, text, value, extra):
    for run in (cli_json, cli):
        monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO(text.encode())))
        finished = run("reduce", "-", *extra)
        assert (
            finished.status == 0 if run is cli else finished["value"] in (value, "nan" if "kahan" in extra else value)
        )


def test_runs_name_the_seeds_of_the_extremes(cli, cli_json):
    summary = cli_json("reduce", "--order", "random", "--runs", 200)["ensemble"]
    assert summary["distinct"] == len(summary["results"]) > 5
    assert sum(entry["count"] for entry in summary["results"]) == 200
    for seed, entry in (
        (summary["lowest_seed"], summary["results"][0]),
        (summary["highest_seed"], summary["results"][-1]),
    ):
        assert cli_json("reduce", "--order", "random", "--seed", seed)["bits"] == entry["bits"]
    assert "#####" in cli("reduce", "--order", "random", "--runs", 200).out


def test_the_price_of_determinism(cli, cli_json):
    orders = ("random", "warp", "two-pass", "binned")
    arguments = ["reduce", *(word for order in orders for word in ("--order", order))]
    results = cli_json(*arguments)["results"]
    assert [result["ensemble"]["distinct"] > 1 for result in results] == [True, False, False, False]
    assert all(result["simulated_seconds"] > results[0]["simulated_seconds"] for result in results[1:])
    assert "1/20" in cli(*arguments).out


def test_why(cli, cli_json):
    arguments = ("reduce", "--data", "const:1", "-n", 4096, "--format", "fp16", "--why")
    why = cli_json(*arguments)["why"]
    assert (why["total"], why["absorbed"], why["first_absorbed"][0], why["one_sided"]) == ("-2048", 2048, 2048, True)
    assert "lost whole" in cli(*arguments).out


def test_matmul(cli, cli_json):
    a, b = normal((5, 40)), normal((40, 6), 1)
    np.savez("m.npz", a=a, b=b)
    finished = cli(
        "matmul", "m.npz", "m.npz", "--key", "a", "--key", "b", "--order", "tensor-core", "--output", "c.npy"
    )
    assert "u|A||B|" in finished.out and "of 30 elements are equal" in finished.out
    assert same(np.load("c.npy"), fpsim.matmul(a, b, order="tensor-core").value)
    table = (
        "matmul",
        "--shape",
        "4x64x4",
        "--order",
        "tensor-core",
        "--storage",
        "fp16",
        "--device",
        "v100",
        "--device",
        "h100",
    )
    assert [r["settings"]["device"] for r in cli_json(*table)["results"]] == ["v100", "h100"]
    assert "tensor-core on v100" in cli(*table, "--runs", 2).out
    assert cli_json("matmul", "--shape", "16x64x16", "--order", "split-k", "--runs", 5)["ensemble"]["distinct"] > 1
    assert cli("matmul", "--shape", "0x3x2").status == 0


@pytest.mark.parametrize(
    ("line", "spelled_out"),
    [
        ("reduce -n 50 --op mean", "evaluate mean --shape 50"),
        ("reduce a.npy --axis 1 --order shuffle --runs 3", "evaluate sum a.npy --axis 1 --order shuffle --runs 3"),
        ("matmul --shape 2x40x3 --no-fma", "evaluate matmul --shape 2x40 --shape 40x3 --no-fma"),
        ("matmul a.npy a.npy --order tensor-core", "evaluate matmul a.npy a.npy --order tensor-core"),
    ],
)
def test_reduce_and_matmul_are_cases_of_evaluate(cli, cli_json, line, spelled_out):
    np.save("a.npy", normal((6, 6)).astype(np.float16))
    assert cli_json(*line.split()) == cli_json(*spelled_out.split())
    assert cli(*line.split()) == cli(*spelled_out.split())


def test_diagnose(cli, cli_json):
    x = np.random.default_rng(0).normal(size=10000).astype("float32")
    np.save("x.npy", x)
    finished = cli("diagnose", "sum", "x.npy", "--got", "63.11888", "--got", "tensor(63.11896)")
    assert finished.status == 0 and "could be chance" in finished.out and "sequential" in finished.out
    wrong = cli("diagnose", "sum", "x.npy", "--got", x[:-1].sum())
    assert wrong.status == 1 and "the last term was left out" in wrong.out
    np.save("a.npy", a := normal((8, 100)))
    np.save("b.npy", a.T)
    np.savetxt("c.csv", a @ a.T, delimiter=",", fmt="%.4f")
    assert cli_json("diagnose", "matmul", "a.npy", "b.npy", "--got", "c.csv")["verdict"] == "rounding"


def test_reveal_save_compare_and_replay(cli, cli_json):
    assert "numpy" in cli_json("reveal", "numpy:sum", "-n", 64, "--output", "t.json", "--graphviz", "t.dot")["same_as"]
    assert cli("reveal", "t.json", "--compare", "numpy").status == 0
    different = cli("reveal", "--order", "sequential", "--compare", "t.json")
    assert different.status == 1 and "where the other adds" in different.out
    assert cli_json("reduce", "-n", 64, "--order", "t.json")["value"] == np.sum(fpsim.generate(n=64))
    assert Path("t.dot").read_text().startswith("digraph")
    Path("shuffled.py").write_text("import numpy as np\ndef total(x): return np.random.permutation(x).sum()\n")
    finished = cli("reveal", "shuffled:total")
    assert finished.status == 1 and "no fixed order" in finished.err


def test_sweep_with_a_function_of_ones_own(cli):
    Path("own_order.py").write_text("def backwards(x): return x[::-1].sum()\n")
    finished = cli("sweep", "-n", "10:1000", "--order", "own_order:backwards", "--order", "reverse", "--csv", "out.csv")
    with open("out.csv") as stream:
        rows = list(csv.DictReader(stream))
    assert finished.status == 0 and len(rows) == 10
    assert [row["bits"] for row in rows[::2]] == [row["bits"] for row in rows[1::2]]


def test_train(cli, cli_json):
    assert "synthetic" in cli("train", "--steps", 5).out
    assert cli_json("train", "--steps", 5, "--order", "warp", "--order", "warp")["max_weight_gap"] == 0
    assert cli_json("train", "--steps", 5, "--format", "fp32", "--format", "bf16")["max_weight_gap"] > 1e-4


@pytest.mark.slow
def test_list_and_verify(cli, cli_json):
    assert {"two-pass", "cupy", "tensor-core"} <= {order["name"] for order in cli_json("list")["orders"]}
    assert "rtx4090" in cli("list").out
    # The manual's page on it records and replays.
    assert cli_json("verify")["counts"]["pass"] >= 8


@pytest.mark.parametrize("command", COMMANDS)
def test_help_has_examples(cli, command):
    finished = cli(command, "--help")
    assert finished.status == 0 and f"  fpsim {command}" in finished.out
    # The output of `capture` and `run` is the script's own.
    assert ("--json" in finished.out) == (command not in ("capture", "run"))
    before, _, reading = finished.out.partition("How to read a file:")
    assert "--delimiter" not in before and "--json" not in reading
    assert cli("help", command).out == finished.out


def test_a_listed_default_can_be_typed(cli_json, cli):
    assert "splits=none" in cli("list", "orders").out
    product = ("matmul", "--shape", "2x40x2", "--storage", "fp16", "--order")
    assert cli_json(*product, "tensor-core:splits=none,k=auto")["bits"] == cli_json(*product, "tensor-core")["bits"]


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        ("frobnicate", "unknown command"),
        ("explain", "one thing"),
        ("explain 1 --frmat fp16", "--frmat"),
        ("explain 1+", "at the end"),
        ("explain __import__('os')", "__import__"),
        (f"explain {'(' * 200}1{')' * 200}", "nesting"),
        ("explain --bits 0x1ffffffff", "32 bits"),
        ("explain nan --format e2m1", "no NaN"),
        ("reduce --order fastest", "fastest"),
        ("reduce --format fp33", "fp33"),
        ("reduce --rounding sideways", "sideways"),
        ("reduce --device voodoo", "voodoo"),
        ("reduce --data lottery", "lottery"),
        ("reduce --format fp16 --format bf16", "only one --format"),
        ("matmul --output c.csv", ".npy"),
        ("reduce --colour", "--colour"),
        ("reduce -n 1e15", "1e15"),
        ("reduce -n 1e5x1e5x1e5", "limit"),
        ("reduce -n -3", "-3"),
        ("reduce --seed -1", "seed"),
        ("reduce --runs 0", "runs"),
        ("reduce --runs 1e9", "runs"),
        ("reduce absent.npy", "absent.npy"),
        ("reduce .", "cannot read"),
        ("reduce x.npy -n 5", "-n"),
        ("reduce --column a", "no file"),
        ("reduce --axis 3", "axis"),
        ("reduce --order cupy --format fp64", "binary64"),
        ("reduce --order kahan --why", "kahan"),
        ("reduce --order absent.json", "absent.json"),
        ("reduce --plot picture.bmp", ".png"),
        ("reduce --plot nowhere/p.png", "nowhere"),
        ("reduce --jobs 2 --dask x", "not both"),
        ("matmul --shape 3x4", "MxKxN"),
        ("matmul --shape 1e5x1e5x1e5", "limit"),
        ("matmul one.npy", "two files"),
        ("matmul --order tensor-core --storage bf16 --device v100", "bfloat16"),
        ("diagnose sum absent.npy --got 1", "absent.npy"),
        ("diagnose sum x.npy --got 1,5", "--decimal comma"),
        ("diagnose sum x.npy", "--got"),
        ("reveal nowhere:sum", "nowhere"),
        ("reveal numpy:pi", "not a function"),
        ("reveal numpy:cumsum", "one number"),
        ("reveal numpy:sum -n 1e6", "16,384"),
        ("sweep -n 1e6:1e2", "LOW:HIGH"),
        ("sweep --runs 1e6", "limit"),
        ("sweep --order math:sqrt", "your function"),
        ("train --lr 0", "lr"),
        ("train --seed 1 --seed 2 --seed 3", "one value or two"),
        ("verify --replay absent.json", "absent.json"),
        ("list colours", "colours"),
    ],
)
def test_bad_input_gets_one_line_and_status_2(cli, line, cause):
    finished = cli(*line.split())
    assert (finished.status, finished.out) == (2, "")
    assert finished.err.startswith("fpsim: ") and finished.err.count("\n") == 1 and cause in finished.err
    assert not list(Path().iterdir())
