"""The reader of long plain tables must be indistinguishable from the general one."""

import io
import random

import pytest

from fpsim.data import read_file
from fpsim.data.read_options import ReadOptions
from fpsim.data.tables import fast_path
from fpsim.errors import InputError

ROWS = 620
COLUMNS = {
    "float": lambda draw, i: repr(draw.gauss(0, 1)),
    "three places": lambda draw, i: f"{draw.uniform(1, 9):.3f}",
    "exponent": lambda draw, i: f"{draw.gauss(0, 1):.6E}",
    "whole": lambda draw, i: str(draw.randrange(1000)),
    "index": lambda draw, i: str(i),
    "quoted index": lambda draw, i: f'"{i + 1}"',
    "name": lambda draw, i: f"item{i % 7}",
    "quoted name": lambda draw, i: f'"New York {i % 3}"',
    "date": lambda draw, i: f"2024-01-{i % 28 + 1:02}",
}
ODD_CELLS = [
    *("", " ", "NA", "nan", "-inf", "Infinity", "1,5", '"1,500"', "1.234", "1 200", "1_0", "0x1p3", "1/3", "1d3", "$5"),
    *("Total", "total sales", "mean", "# note", "1 # note", "% x", '"', '"open', '""', "\u22121", "...", "7", "x"),
    *("dtype: float32", "[1", "1]", "a\rb", "1\n", "1\n\n2", "1e999", "9" * 500, "1;2", "1\t2", "Columns 1 through 3"),
]
TOPS = ["", "", "", "A title\n\n", "# made by a script\n", "sep=,\n", "x = [\n", "Run, 3\n", "time (s)\n", "   a  b\n"]
OPTIONS = [
    *({}, {}, {"table": True}, {"column": "all"}, {"column": "0"}, {"column": "-1"}, {"column": "c1"}),
    *({"missing": "skip"}, {"missing": "nan"}, {"decimal": "point"}, {"decimal": "comma"}, {"comments": "none"}),
    *({"skip_rows": 1}, {"skip_rows": 70}, {"skip_footer": 1}, {"skip_footer": 0}, {"delimiter": "comma"}),
]


def drawn_text(draw):
    kinds = [*draw.choices(list(COLUMNS), k=draw.randrange(3)), draw.choice(list(COLUMNS)[:4])]
    if draw.random() < 0.3:
        draw.shuffle(kinds)
    rows = [[COLUMNS[kind](draw, i) for kind in kinds] for i in range(ROWS)]
    for _ in range(draw.choice([0, 1, 1, 2])):
        row = rows[draw.choice([0, 1, 30, 63, 64, 200, 319, 330, 340, 350, 364, ROWS - 2, ROWS - 1])]
        place = draw.randrange(len(row) + 1)
        row[place : place + draw.choice([0, 1, 1, 1])] = [draw.choice(ODD_CELLS)]
    if draw.random() < 0.7:
        rows.insert(0, [draw.choice(["", "c0"]), *(f"c{j}" for j in range(1, len(kinds)))])
    delimiter = draw.choice(",,,\t ;|")
    text = draw.choice(TOPS) + "\n".join(map(delimiter.join, rows)) + draw.choice(["", "\n", "\n\n"])
    return text.replace("\n", draw.choice(["\n", "\r\n"]))


def outcome(text, options):
    try:
        source, notes, _ = read_file.read_stream(io.BytesIO(text.encode()), options)
    except InputError as error:
        return str(error)
    literals = None if source.literals is None else source.literals.tolist()
    return source.values.tobytes(), source.layout, source.format, literals, notes


def compare(monkeypatch, seeds):
    """Read drawn files both ways, and count those that the quick way read."""
    quick = []

    def counted(*arguments):
        quick.append(fast_path.read_long_table(*arguments))
        return quick[-1]

    monkeypatch.setattr(fast_path, "_PIECE_CHARACTERS", 100)
    for seed in seeds:
        draw = random.Random(seed)
        text = drawn_text(draw)
        options = ReadOptions(**(draw.choice(OPTIONS[:7]) | draw.choice(OPTIONS)))
        monkeypatch.setattr(read_file, "read_long_table", counted)
        got = outcome(text, options)
        monkeypatch.setattr(read_file, "read_long_table", lambda *_: None)
        assert got == outcome(text, options), seed
    return sum(loaded is not None for loaded in quick)


@pytest.mark.slow
def test_values_notes_and_refusals_are_the_general_readers(monkeypatch):
    assert compare(monkeypatch, range(200)) > 15
