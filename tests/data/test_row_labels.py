"""Row labels and numbered headers, as pandas and R write them, are never summed. Nor is a file with no numbers."""

import io

import numpy as np
import pandas as pd
import pytest

from fpsim import InputError
from fpsim.data.read_file import read_stream
from fpsim.data.read_options import ReadOptions

MATRIX = [[1.5, 10], [2.5, 20], [4, 35.5]]
COLUMN = [1.5, 2.5, 4]
FILTERED = [1, 3, 4]
LEVELS = pd.MultiIndex.from_tuples([(1, 7), (1, 8), (2, 7)])


def load(content, **options):
    data = content if isinstance(content, bytes) else content.encode()
    return read_stream(io.BytesIO(data), ReadOptions(**options)).source.values.tolist()


def frame(index=FILTERED, columns=("a", "b"), **options):
    return pd.DataFrame(MATRIX, index, columns).to_csv(**options)


def saved_again(text, **options):
    return pd.read_csv(io.StringIO(text)).to_csv(**options)


@pytest.mark.parametrize("options", [{"table": True}, {"column": "all"}])
@pytest.mark.parametrize(
    "text",
    [
        *(frame(index, names) for index in (None, FILTERED, LEVELS, [0.1, 0.2, 0.3]) for names in (("a", "b"), None)),
        *(frame(columns=names) for names in ((2020, 2021), (5, 7), ("a", 0))),
        frame(columns=pd.MultiIndex.from_tuples([("A", "x"), ("A", "y")])),
        frame(sep=";", decimal=","),
        frame(sep="\t"),
        frame(index_label=False),
        frame(columns=None, sep=" "),
        "A title\n\n" + frame(columns=None),
        saved_again(frame()),
        saved_again(saved_again(frame()), index=False),
        # R's write.csv, write.csv2 and write.table.
        '"","V1","V2"\n"1",1.5,10\n"2",2.5,20\n"3",4,35.5\n',
        '"";"a";"b"\n"2";1,5;10\n"4";2,5;20\n"5";4;35,5\n',
        '"a" "b"\n"2" 1.5 10\n"4" 2.5 20\n"5" 4 35.5\n',
        '"1" 1.5 10\n"2" 2.5 20\n"3" 4 35.5\n',
        "a\tb\n2\t1.5\t10\n4\t2.5\t20\n5\t4\t35.5\n",
        "V1 V2\n1 1.5 10\n2 2.5 20\n3 4 35.5\n",
        # None of these has labels.
        pd.DataFrame(MATRIX, columns=["a", 0]).to_csv(index=False),
        '"1.5","10"\n"2.5","20"\n"4","35.5"\n',
        "Matrix\n1.5 10\n2.5 20\n4 35.5\n",
        ",a,b\n,1.5,10\n,2.5,20\n,4,35.5\n",
    ],
)
def test_labels_are_not_read(text, options):
    assert load(text, **options) == MATRIX


@pytest.mark.parametrize(
    "text",
    [
        *(pd.Series(COLUMN, index, name=name).to_csv() for index in (None, LEVELS) for name in (None, "v", 2020)),
        '"","x"\n"1",1.5\n"2",2.5\n"3",4\n',
        '"x"\n"1" 1.5\n"2" 2.5\n"3" 4\n',
    ],
)
def test_a_labelled_column_needs_no_option(text):
    assert load(text) == COLUMN


def test_labels_stay_out_of_a_long_table_and_when_the_header_is_skipped():
    long = pd.DataFrame(np.arange(3000).reshape(-1, 2) + 0.5, columns=["a", "b"])
    for part in (long, long[long.a % 3 < 1]):
        assert load(part.to_csv(), table=True) == part.to_numpy().tolist()
    assert load(frame(), table=True, skip_rows=1) == load(frame(columns=(0.1, 0.5)), table=True, skip_rows=1) == MATRIX


def test_a_column_is_still_picked_by_name_or_number():
    assert load('"a" "b"\n"2" 1.5 10\n"4" 2.5 20\n"5" 4 35.5\n', column="a") == load(frame(), column="1") == COLUMN
    assert load(frame(), column="0") == FILTERED
    with pytest.raises(InputError, match="only numbers are the rows' labels"):
        load(pd.Series(["x", "y"], name="word").to_csv())


@pytest.mark.parametrize("header", ["a b", "X a b", "index a b", "id 0 1", "level A A"])
def test_a_first_column_that_may_be_labels_is_asked_about(header):
    rows = "\n2 1.5 10\n4 2.5 20\n5 4 35.5\n"
    with pytest.raises(InputError, match=r"labels.*--skip-rows 0"):
        load(header + rows, table=True)
    assert load(header + rows, table=True, skip_rows=0)[0] == [2, 1.5, 10]
    assert load('"" a b' + rows, table=True) == MATRIX


def test_labels_that_were_moved_and_a_missing_first_cell_are_asked_about():
    with pytest.raises(InputError, match="column 2 has no name"):
        load(pd.read_csv(io.StringIO(frame())).iloc[:, ::-1].to_csv(index=False), table=True)
    with pytest.raises(InputError, match="--skip-rows 0"):
        load(",2,3\n4.5,5.5,6.5\n", table=True, missing="zero")
    assert load(",2,3\n4.5,5.5,6.5\n", table=True, missing="zero", skip_rows=0) == [[0, 2, 3], [4.5, 5.5, 6.5]]


NOISE = np.random.default_rng(0).normal(size=700)


@pytest.mark.parametrize(
    "data",
    [
        *(pd.Series(COLUMN, name=name) for name in (None, 3, 2020)),
        *(pd.Series(NOISE, name=name) for name in (None, 3)),
        pd.Series(NOISE[:3], dtype="float32"),
        pd.DataFrame(MATRIX),
        pd.DataFrame(MATRIX, columns=[5, 7]),
        pd.DataFrame([[5, 3, 9], [2, 8, 1]]),
    ],
)
def test_a_header_of_numbers_is_asked_about(data):
    text, options = data.to_csv(index=False), {"table": data.ndim > 1}
    with pytest.raises(InputError, match=r"line 1: .* could be .*name.*--skip-rows 1.*--skip-rows 0"):
        load(text, **options)
    assert np.array_equal(np.array(load(text, skip_rows=1, **options), np.asarray(data).dtype), data)
    assert len(load(text, skip_rows=0, **options)) == len(data) + 1


@pytest.mark.parametrize(
    "text",
    [
        "0\n",
        "0\n1\n2\n7\n",
        "0\n0.5\n1\n2.5\n",
        "0.0\n1.5\n4.0\n",
        "0\n0.1\n0.2\n0.3\n",
        "1\n2.5\n3.25\n",
        "100000000\n1.0\n1.0\n",
        "".join(f"{1 / n:g}\n" for n in range(1, 30)),
        "0 1 2\n3 4 5\n",
        "0 1.5\n1 2.5\n",
        "0 0\n1.5 2.0\n",
    ],
)
def test_ordinary_files_that_start_with_a_whole_number(text):
    assert np.ravel(load(text, table=" " in text)).tolist() == [float(cell) for cell in text.split()]


def saved(save, array):
    save(stream := io.BytesIO(), array)
    return stream.getvalue()


@pytest.mark.parametrize(
    ("content", "options"),
    [
        *(
            (text, {})
            for text in ("", "\n \n", "\ufeff", "# only a comment\n", "[]", "[[], []]", '{"a": []}', ",0,1\n")
        ),
        *(("item,price\n", options) for options in ({}, {"column": "price"}, {"column": "all"}, {"table": True})),
        ("", {"raw": "binary32"}),
        ("array([], dtype=float32)", {}),
        ("v\nNA\n", {"missing": "skip"}),
        ("1\n2\n", {"skip_rows": 2}),
        (pd.DataFrame({"price": []}).to_csv(), {"column": "price"}),
        (saved(np.save, np.zeros((0, 3))), {}),
        (saved(np.savez, np.zeros(0)), {}),
    ],
)
def test_a_file_with_no_numbers_is_refused(content, options):
    with pytest.raises(InputError, match=r"empty|no numbers|no line has one"):
        load(content, **options)
