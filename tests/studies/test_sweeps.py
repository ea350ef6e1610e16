import csv

import pytest

import fpsim
from fpsim import InputError
from fpsim.studies.sweep_rows import read_rows
from fpsim.studies.sweeps import parse_sizes


def test_sizes():
    assert parse_sizes("1e2:1e4") == [100, 316, 1000, 3162, 10_000]
    assert parse_sizes(["1:1e3:4", "5,7", 1e4]) == [1, 5, 7, 10, 100, 1000, 10_000]


def test_a_row_reruns_alone():
    study = fpsim.sweep(500, order=["random", "kahan"], format=["fp16", "fp32"], rounding="stochastic", runs=2)
    assert len(study.rows) == 8 and len(study.series) == 4
    for row in study.rows:
        x = fpsim.generate(row["data"], row["n"], format=row["storage"], seed=row["data_seed"])
        result = fpsim.reduce(
            x, order=row["order"], arithmetic=fpsim.Arithmetic(row["format"], row["rounding"]), seed=row["seed"]
        )
        assert (int(row["bits"], 16), row["error"], row["bound"]) == (result.bits, result.error, result.bound)
        assert row["forward_error"] == pytest.approx(row["backward_error"] * row["condition"])


@pytest.mark.slow
def test_growth_exponents_are_the_textbook_ones():
    study = fpsim.sweep(
        "1e2:1e5", order=["sequential", "pairwise"], rounding=["nearest-even", "up"], data="uniform", runs=10
    )
    slopes = {fit.label: fit.backward for fit in study.growth}
    assert slopes["sequential, nearest-even"] == pytest.approx(0.5, abs=0.12)
    assert slopes["sequential, up"] == pytest.approx(1, abs=0.1)
    assert slopes["pairwise, nearest-even"] == pytest.approx(0, abs=0.12)


def test_resuming_keeps_other_rows_and_notices_an_edited_function(tmp_path):
    path = tmp_path / "rows.csv"
    first = fpsim.sweep(100, order=["pairwise", lambda x: x.sum()], csv=path)
    second = fpsim.sweep(100, order=["pairwise", lambda x: x[::-1].sum()], csv=path)
    assert second.resumed == 1 and second.rows[0] == first.rows[0] and second.rows[1] != first.rows[1]
    assert len(read_rows(path)) == 3


def test_another_file_is_never_overwritten(tmp_path):
    (tmp_path / "mine.csv").write_text("a,b\n1,2\n")
    with pytest.raises(InputError, match="not a sweep"):
        fpsim.sweep(10, csv=tmp_path / "mine.csv")
    assert (tmp_path / "mine.csv").read_text() == "a,b\n1,2\n"


def test_a_name_stays_text_in_a_spreadsheet(tmp_path):
    def order(x):
        return x.sum()

    order.__name__ = "=1+1"
    fpsim.sweep(10, order=order, csv=tmp_path / "rows.csv")
    with open(tmp_path / "rows.csv") as stream:
        assert next(csv.DictReader(stream))["order"] == "'=1+1"
    assert fpsim.sweep(10, order=order, csv=tmp_path / "rows.csv").resumed == 1
