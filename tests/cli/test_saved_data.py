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


def saved(tmp_path, arrays, writer="savetxt"):
    """The names of the arrays as text files, and as .npy files."""
    for i, array in enumerate(arrays):
        WRITERS[writer](tmp_path / f"{i}.txt", array.astype(np.float32))
        np.save(tmp_path / f"{i}.npy", array.astype(np.float32))
    return ([f"{i}.{suffix}" for i in range(len(arrays))] for suffix in ("txt", "npy"))


COLUMN = X[0][:, None]
WITH_COLUMNS = [
    ("softmax", [X[0]]),
    ("softmax --axis -1", [X[0]]),
    ("softmax --axis 0", [COLUMN]),
    ("log_softmax", [X[0]]),
    ("cumsum --axis -1", [X[0]]),
    ("cumsum --axis 1", [X]),
    ("layer_norm", [X[0], X[1], X[2]]),
    ("layer_norm", [X, X[1], X[2]]),
    ("rms_norm", [X[0], X[1]]),
    ("linear", [X[0], X, X[:, 0]]),
    ("linear", [COLUMN, COLUMN[:3], X[0, :3]]),
    ("matmul", [X, COLUMN]),
    ("matmul", [COLUMN, X[:1]]),
    ("numpy:cumsum --option axis=-1", [X[0]]),
]


@pytest.mark.parametrize("writer", ["savetxt", "to_csv"])
@pytest.mark.parametrize(("op", "arrays"), WITH_COLUMNS)
def test_a_column_is_a_vector_unless_a_matrix_is_needed(cli_json, tmp_path, writer, op, arrays):
    texts, binaries = saved(tmp_path, arrays, writer)
    assert cli_json("evaluate", *op.split(), *texts)["bits"] == cli_json("evaluate", *op.split(), *binaries)["bits"]


@pytest.mark.parametrize("text", ["0\n0\n0\n0\n", "x =\n\n  0\n  0\n  0\n  0\n"])
def test_softmax_of_a_column(cli_json, tmp_path, text):
    (tmp_path / "x.txt").write_text(text)
    assert cli_json("evaluate", "softmax", "x.txt")["value"] == [0.25] * 4


def test_a_stated_shape_is_kept_and_a_weight_may_be_a_row(cli_json, tmp_path):
    (tmp_path / "x.txt").write_text("[[1], [2]]")
    assert cli_json("evaluate", "softmax", "x.txt")["value"] == [[1], [1]]
    (tmp_path / "x.txt").write_text("2\n-2\n")
    (tmp_path / "w.txt").write_text("3 5\n")
    assert cli_json("evaluate", "rms_norm", "x.txt", "w.txt", "--eps", "0")["value"] == [3, -5]


@pytest.mark.parametrize(("op", "arrays"), WITH_COLUMNS)
def test_diagnosing_columns(cli, cli_json, tmp_path, op, arrays):
    texts, binaries = saved(tmp_path, arrays)
    right = np.array(cli_json("evaluate", *op.split(), *binaries)["value"])
    np.savetxt("right.txt", right)
    np.savetxt("wrong.txt", right[::-1])
    diagnose = ("diagnose", *op.split(), *texts, "--got", "right.txt")
    assert cli_json(*diagnose)["verdict"] == "rounding"
    assert cli_json(*diagnose, "--got", "wrong.txt")["verdict"] == "not-rounding"
