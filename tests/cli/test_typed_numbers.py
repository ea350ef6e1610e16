"""Numbers on the command line, negative ones among them."""

import json
from pathlib import Path

import numpy as np
import pytest


@pytest.mark.parametrize(
    "words",
    [
        "1e8 1 -1e8",
        "-1e8 1e8 1",
        "-.5 -0.25",
        "-3",
        "0 1.5 2.5",
        "1e8, 1, -1e8",
        "-1e8,1e8,1",
        "[0.1, -0.2, 0.3]",
        "-inf 1",
        "-- -1 -2",
    ],
)
def test_typed_numbers_are_summed_as_a_loop_sums_them(cli, words):
    total = np.float32(0)
    for word in words.removeprefix("--").strip("[]").replace(",", " ").split():
        total += np.float32(word)

    assert float(json.loads(cli("reduce", "--json", *words.split()).out)["value"]) == total


def test_flags_may_stand_among_the_numbers(cli_json):
    document = cli_json("reduce", "-1", "--format", "fp64", "1e8", "--op", "mean", "-1e8", "-3")
    assert (document["value"], document["input"]) == (-1, "4 values from the command line")
    assert cli_json("reduce", "[[1, -2], [3, 4]]", "--axis", "-1")["value"] == [-1, 7]


def test_every_command_that_takes_data_takes_them(cli, cli_json):
    assert cli_json("evaluate", "norm", "-3", "-4")["value"] == 5
    assert cli_json("evaluate", "dot", "-1,2", "3,-4")["value"] == -11
    assert cli_json("matmul", "[[1, -2], [3, 4]]", "[[-1, 0], [0, 1]]")["value"] == [[-1, -2], [-3, 4]]
    assert cli("diagnose", "sum", "-1.5", "-2", "--got", "-3.5").status == 0
    assert cli("diagnose", "sum", "-1.5", "-2", "--got", "3.5").status == 1
    assert cli_json("explain", "-pi", "*", "-e")["value"] == pytest.approx(np.pi * np.e)


def test_a_file_named_as_a_number_is_still_read(cli_json):
    Path("2024").write_text("1\n2\n")
    assert cli_json("reduce", "2024")["value"] == 3


@pytest.mark.parametrize(
    ("words", "cause"),
    [
        ("reduce 1 2 thre", "'thre' is neither a number nor a file"),
        ("reduce 1 + 2", "only spaces between numbers"),
        ("reduce 1 2 3,4", "'3,4' is not one number"),
        ("reduce 1,500", "one number or several"),
        ("reduce a.npy b.npy", "one file or one list"),
        ("reduce 1 -2 -x", "No such option"),
        ("reduce 1 -2 --order", "--order"),
        ("reduce 1 -2 -n 5", "-n is for generated data"),
        ("explain 1 --formt fp16", "No such option"),
    ],
)
def test_mistakes_get_one_line(cli, words, cause):
    status, out, err = cli(*words.split())
    assert (status, out, err.count("\n")) == (2, "", 1) and cause in err
