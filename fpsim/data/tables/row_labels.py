"""The row labels that pandas and R write down the left of a table. They are not data, even when they are numbers."""

from __future__ import annotations

import re
from itertools import dropwhile, takewhile

from fpsim.data.number_spellings import MISSING, is_number

# No name, or the name that pandas or readr made up when it read a file that had none.
_NO_NAME = re.compile(r"|Unnamed: \d+(?:\.\d+|_level_\d+)?|\.\.\.\d+")
# What R's read.csv and pandas' reset_index call a column that held the labels.
_INDEX_NAMES = ("X", "index", "level_0")
_QUOTED_NUMBER = re.compile(r'\s*"\d+"')

Rows = list[list[str]]


def is_whole(cell: str) -> bool:
    """Whether a cell is written as an integer."""
    return cell.removeprefix("-").isdecimal()


def are_default_names(cells: list[str]) -> bool:
    """Whether these are the names that pandas gives to columns: 0, 1, 2 and so on."""
    return bool(cells) and cells == [str(j) for j in range(len(cells))]


def counts_rows(rows: Rows) -> bool:
    """Whether the first column counts the rows, from 0 or from 1."""
    start = rows[0][0]
    return len(rows) > 1 and start in ("0", "1") and all(row[0] == str(i) for i, row in enumerate(rows, int(start)))


def unnamed_columns(names: list[str]) -> int:
    """How many columns of labels a header shows: those before its first name."""
    count = len(list(takewhile(_NO_NAME.fullmatch, names)))
    return count if count < len(names) else 0


def is_numbered_header(first: list[str], below: Rows) -> bool:
    """Whether a first row that holds numbers is surely a header, since it does not fit the first column below it.

    That is so for pandas' default names, and for whole numbers over floats.
    """
    if len(first) > 1 and are_default_names(first):
        return bool(below) and all(len(row) == len(first) + 1 for row in below)
    words = len(list(takewhile(lambda cell: not is_number(cell), first)))
    names = first[words:]
    if not words or not all(names):
        return False
    if first[0]:  # "a,0" over "b,1" is data.
        over_numbers = bool(below) and all(is_number(row[0]) for row in below)
        return over_numbers and are_default_names(names) and first[0].lower() not in MISSING
    values = [cell for row in below for cell in row[words:]]
    over_floats = all(map(is_whole, filter(is_number, names))) and not any(map(is_whole, values))
    over_labels = all(is_whole(row[0]) or not is_number(row[0]) for row in below)
    return all(row[0] for row in below) and (are_default_names(names) or (over_floats and over_labels))


def quotes_only_labels(line: str, cells: list[str]) -> bool:
    """Whether a line starts with a quoted number and has others that are not quoted, as R writes them."""
    bare = any(is_number(cell) and f'"{cell}"' not in line and "," not in cell for cell in cells[1:])
    return bool(_QUOTED_NUMBER.match(line)) and (bare or len(cells) > 1 == line.count('"') // 2)


def names_all_but_labels(header: list[str], rows: Rows, delimiter: str) -> bool:
    """Whether a line that is one cell short is no title, but a header as R's write.table gives it."""
    labels = [row[0] for row in rows]
    if len(set(labels)) < len(labels) or not all(is_whole(label) or not is_number(label) for label in labels):
        return False
    if header == [f"V{j + 1}" for j in range(len(header))] or (len(header) > 1 and are_default_names(header)):
        return True
    return len(header) > 1 and (delimiter != " " or (len(rows) > 2 and counts_rows(rows)))


def may_be_labels(rows: Rows) -> bool:
    """Whether the first column holds distinct whole numbers, and either counts the rows or stands beside floats."""
    labels = [row[0] for row in rows]
    floats = any(is_number(cell) and not is_whole(cell) for row in rows for cell in row[1:])
    return len(set(labels)) == len(labels) and all(map(str.isdecimal, labels)) and (floats or counts_rows(rows))


def moved_labels(names: list[str], rows: Rows, columns: list[int]) -> int | None:
    """One of these columns that has no name beside others that do, and holds distinct whole numbers."""
    for j in columns if len(columns) > 1 and any(names) else ():
        cells = [row[j] for row in rows if j < len(row)]
        if j < len(names) and _NO_NAME.fullmatch(names[j]) and len(set(filter(is_whole, cells))) == len(cells) > 1:
            return j
    return None


def may_name_labels(names: list[str], rows: Rows) -> bool:
    """Whether a header's first name could be that of an index, over whole numbers.

    Beside it, pandas' default names show that, as do the repeated names of columns with several levels.
    """
    if are_default_names(list(dropwhile(lambda name: not is_number(name), names))) and not is_number(names[0]):
        return all(is_whole(row[0]) for row in rows)
    named = list(filter(None, names))
    suspect = (names[0] in _INDEX_NAMES and "Y" not in names) or (
        len(set(named)) < len(named) and names[0] not in names[1:]
    )
    return suspect and may_be_labels(rows)
