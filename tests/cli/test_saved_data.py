"""Data as NumPy, pandas and R save it gives each command the result that the array itself would."""

import json

import numpy as np
import pandas as pd
import pytest

import fpsim

X = np.random.default_rng(0).normal(size=(8, 64))
WRITERS = {
    "savetxt": lambda path, x: np.savetxt(path, x),
    "twelve places": lambda path, x: np.savetxt(path, x, "%.12f"),
    "to_csv": lambda path, x: pd.DataFrame(x).to_csv(path),
    "json": lambda path, x: path.write_text(json.dumps(x.tolist())),
    "repr": lambda path, x: path.write_text("\n".join(" ".join(map(str, np.atleast_1d(row))) for row in x)),
    "hex": lambda path, x: np.savetxt(path, np.vectorize(float.hex)(x.astype(float)), "%s"),
}


@pytest.mark.parametrize(("dtype", "verdict"), [(np.float64, "lower-precision"), (np.float32, "rounding")])
@pytest.mark.parametrize("writer", WRITERS)
def test_a_float32_total_of_saved_data(cli_json, tmp_path, writer, dtype, verdict):
    x = X.ravel().astype(dtype)
    np.save("x.npy", x)
    WRITERS[writer](tmp_path / "x.txt", x)
    total = str(x.astype(np.float32).cumsum()[-1])
    assert [cli_json("diagnose", "sum", file, "--got", total)["verdict"] for file in ("x.npy", "x.txt")] == [
        verdict
    ] * 2


@pytest.mark.parametrize("dtype", [np.float64, np.float32])
@pytest.mark.parametrize(
    ("op", "function", "others"),
    [
        ("mean", np.mean, ()),
        ("matmul", np.matmul, (np.float32(X.T),)),
        ("softmax", lambda x: np.exp(x) / np.exp(x).sum(-1, keepdims=True), ()),
        (np.tanh, np.tanh, ()),
    ],
)
def test_a_list_is_judged_as_its_array(op, function, others, dtype):
    x = X.astype(dtype)
    for got in (function(x, *others), function(np.float32(x), *others).astype(dtype)):
        listed, array = (fpsim.diagnose(op, each, *others, got=got) for each in (x.tolist(), x))
        assert (listed.verdict, listed.settings) == (array.verdict, array.settings)
    assert listed.verdict == ("rounding" if dtype == np.float32 else "lower-precision")


@pytest.mark.parametrize(
    ("values", "storage"),
    [
        ([0.1, 0.2, 19.99, 1234567.89], "binary32"),
        ([1e11, 1, -1e11, 16777217], "binary32"),
        (["0.100000000000000", "1/3", "nan"], "binary32"),
        ([0.1] * 5000 + [1 / 3] + [0.1] * 5000, "binary64"),
        (["1.000000000000000056e-01"] * 3, "binary64"),
        ([1e-60, 2e-60], "binary64"),
    ],
)
def test_which_digits_show_binary64(values, storage):
    assert fpsim.diagnose("sum", values, got=1.0).settings["storage"] == storage


@pytest.mark.parametrize("seed", range(4))
def test_a_float32_total_of_float64_data_is_no_bug_however_it_is_given(seed):
    x = np.random.default_rng(seed).normal(size=2000)
    total, short = np.float32(x).cumsum()[-1], np.float32(x).cumsum()[-2]
    for form in (str, float, np.float32):
        verdicts = [fpsim.diagnose("sum", x.tolist(), got=form(got)).verdict for got in (total, short)]
        assert verdicts == ["lower-precision", "not-rounding"]


def test_digits_that_a_text_dropped_are_no_bug(cli_json):
    x = X.ravel()
    np.savetxt("x.txt", x, "%.12f")
    verdicts = [cli_json("diagnose", "sum", "x.txt", "--got", got)["verdict"] for got in (x.sum(), x[1:].sum())]
    assert verdicts == ["undecided", "not-rounding"]


def test_labels_and_headers_in_each_command(cli, cli_json):
    a = pd.DataFrame([[1.5, 2.0], [9.0, 9.0], [3.0, 4.0]]).iloc[[0, 2]]
    a.to_csv("a.csv")
    a.to_csv("plain.csv", index=False)
    np.save("a.npy", a.to_numpy())
    a.sum().to_csv("sums.csv", index=False)
    assert cli_json("reduce", "a.csv", "--axis", "0")["value"] == [4.5, 6]
    assert cli_json("evaluate", "sum", "a.csv", "--column", "all")["value"] == 10.5
    for files in (("a.csv", "a.csv"), ("a.npy", "plain.csv", "--skip-rows", "1")):
        assert cli_json("matmul", *files)["value"] == [[8.25, 11], [16.5, 22]]
    assert "--skip-rows and --skip-footer are for text" in cli("reduce", "a.npy", "--skip-rows", "1").err
    diagnose = ("diagnose", "sum", "a.csv", "--axis", "0", "--got", "sums.csv")
    assert "--got-skip-rows 1" in cli(*diagnose).err
    assert cli_json(*diagnose, "--got-skip-rows", "1")["verdict"] == "rounding"


@pytest.mark.parametrize("text", ["", "item,price\n"])
@pytest.mark.parametrize(
    "command",
    ["reduce x.csv", "matmul x.csv x.csv", "evaluate norm x.csv", "diagnose sum x.csv --got 0", "train x.csv"],
)
def test_no_command_takes_a_file_with_no_numbers(cli, tmp_path, command, text):
    (tmp_path / "x.csv").write_text(text)
    finished = cli(*command.split(), "--column", "price")
    assert (finished.status, finished.out) == (2, "")
    assert ("x.csv: it holds no numbers" if text else "x.csv: it is empty") in finished.err
