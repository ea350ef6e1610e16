"""Tell what separates a table's cells, and cut its lines into rows of them. The delimiter "\\0" means none."""

from __future__ import annotations

import csv
import re
from typing import NamedTuple

from fpsim.data.number_spellings import is_number, tidy
from fpsim.data.read_options import ReadOptions
from fpsim.errors import InputError

DELIMITERS = {"comma": ",", "semicolon": ";", "tab": "\t", "pipe": "|", "space": " ", "none": "\0"}
_QUOTED = re.compile(r'"[^"]*"')
_DECIMAL_COMMA = re.compile(
    r"\s*[-+\u2212]?[0-9][0-9. \u00a0\u202f]*(?:,[0-9]+(?:\.[0-9]+)?)*(?:[eEdD][-+]?[0-9]+)?\s*"
)
# Rows enough to show how a text was written.
SAMPLE_ROWS = 200


class TableRow(NamedTuple):
    line: int
    cells: list[str]

    def cell(self, column: int) -> str:
        """A cell, which is empty if the row stops short of it."""
        return self.cells[column] if column < len(self.cells) else ""


def guess_delimiter(lines: list[str], options: ReadOptions) -> str:
    """The delimiter of the last lines, which are the likeliest to be data. Quoted text is not counted."""
    filled = list(filter(str.strip, lines))
    top = [_QUOTED.sub("q", line) for line in filled[:20]]
    last = filled[-SAMPLE_ROWS:]
    sample = [_QUOTED.sub("q", line) for line in last[len(last) // 2 :]]
    for candidate in "\t;|":
        if 2 * sum(candidate in line for line in sample) > len(sample):
            return candidate
    wordy = [line for line in top if re.search(r"[^\W\d]{2}|^[^\W\d]", line) and not is_number(tidy(line))]
    # A header with no comma over numbers that have one means a single column.
    one_column = not options.table and options.column != "all"
    headed = one_column and wordy and "," not in wordy[-1] and wordy[-1] not in sample
    numbers = all(_DECIMAL_COMMA.fullmatch(line) and is_number(tidy(line)) for line in sample)
    if numbers and (options.decimal == "comma" or (headed and not any(re.search(r"\d \d|,.*,", s) for s in sample))):
        return "\0"
    if any("," in line for line in sample) and (options.decimal != "comma" or any("q" in line for line in sample)):
        return ","
    spaced = sum(len(re.split(r"[ \t]+", line.strip())) > 1 for line in sample)
    return " " if 2 * spaced >= len(sample) or options.column == "all" else "\0"


def split_rows(lines: list[str], delimiter: str) -> list[TableRow]:
    if delimiter == " ":
        lines = [line.replace("\t", " ").strip() for line in lines]
    reader = csv.reader((line + "\n" for line in lines), delimiter=delimiter.replace("\0", "\1"), skipinitialspace=True)
    rows = []
    line = 1
    try:
        for cells in reader:
            if len(cells) == 1 and reader.line_num > line + 20:
                raise csv.Error
            rows.append(TableRow(line, list(map(tidy, cells))))
            line = reader.line_num + 1
    except csv.Error:
        raise InputError(f"line {line}: a quote is never closed, or a cell is far too long") from None
    for row in filter(lambda row: '"' in lines[row.line - 1], rows):
        if any("\n" in cell and any(is_number(part) for part in re.split(r"[\n,;\t]", cell)[1:]) for cell in row.cells):
            raise InputError(f"line {row.line}: a quote is left open, and takes in numbers from the lines below")
    # A lone "" is how a CSV writer marks an empty cell in a single column, as against a blank line.
    return [row for row in rows if any(row.cells) or lines[row.line - 1].strip() == '""']
