"""Read a long table quickly, when all of its rows have one plain shape.

The general reader, which is slow, is run on a copy of the text with its middle cut out, and decides the delimiter, the
header and the columns. One regular expression then checks that every row in the middle is like the last, and those
rows are split with no further look. The result is what the general reader would give. Any other text is left to it.
"""

from __future__ import annotations

import csv
import re
from collections.abc import Callable, Iterator
from itertools import groupby

import numpy as np

from fpsim.array.intake.sources import from_literals
from fpsim.data.read_options import Loaded, ReadOptions
from fpsim.data.tables.ambiguities import SUMMARY_WORDS
from fpsim.data.tables.columns import chosen_columns, read_columns
from fpsim.data.tables.headers import Table
from fpsim.data.tables.row_labels import counts_rows
from fpsim.errors import InputError
from fpsim.ieee.literals import DECIMAL

# Titles, a header and units may fill this many lines. Every later line must be plain.
_HEADER_LINES = 64
# Plain lines kept at each end, which is more than the general reader ever samples.
_KEPT_LINES = 256
_PIECE_CHARACTERS = 2**20
# On any line: a lone carriage return, or a sign of a printed Series, a MATLAB matrix or a truncated frame.
_NEEDS_GENERAL_READER = ("\r", "dtype: ", "Columns ", "..", "\u2026")
_NUMBER = rf"[+-]?(?:{DECIMAL}|inf|nan)"
# How a label starts: with a word that is neither a number nor a summary's, or as a date or a time of day does.
_LABEL_START = rf"(?!(?:inf|infinity|nan)\b|{SUMMARY_WORDS})[a-z]|[0-9]+[-/:][0-9]+[-/:][0-9]"


def _pieces(text: str, start: int, stop: int) -> Iterator[str]:
    """The lines from `start` to `stop`, about a megabyte of them at a time."""
    while start < stop:
        end = text.find("\n", start + _PIECE_CHARACTERS, stop) + 1 or stop
        yield text[start:end]
        start = end


def _after_lines(text: str, count: int) -> int:
    """Where the first `count` lines end, or 0 if there are fewer."""
    found = re.match(rf"(?:.*\n){{{count}}}", text)
    return found.end() if found else 0


def _before_last_lines(text: str, count: int) -> int:
    position = len(text) - 1
    for _ in range(count):
        position = text.rfind("\n", 0, max(position, 0))
    return position + 1


def _other_line(is_number: list[bool], delimiter: str) -> re.Pattern[str]:
    """Finds a line that is not plain: a number or a label in each column, as given, each perhaps in quotes."""
    mark = re.escape(delimiter)
    label = rf'(?:{_LABEL_START})[^{mark}"#,\t\n]*'
    cells = {True: rf'(?:{_NUMBER}|"{_NUMBER}")', False: rf'(?:{label}|"{label}")'}
    leading = "".join(rf"(?:{cells[kind]}{mark}){{{len(list(run))}}}" for kind, run in groupby(is_number[:-1]))
    short = rf"(?=.{{0,{csv.field_size_limit()}}}\n)"
    return re.compile(rf"\n(?!{short}{leading}{cells[is_number[-1]]}\n|\Z)", re.IGNORECASE)


def _decides_for_all(table: Table, seam: int, options: ReadOptions) -> bool:
    """Whether more plain rows after line `seam` would leave what `read_columns` finds in the table as it is."""
    if len(table.rows) < 2 * _KEPT_LINES or table.rows[-_KEPT_LINES].line != seam + 1:
        return False
    # Only every cell of a file can settle its decimal mark, once a comma or a semicolon has put that in doubt.
    if table.delimiter not in ",\t| \0" or any("," in cell for row in table.rows for cell in row.cells):
        return False
    # Nor can the ends show that the first column counts the rows, which matters unless it is passed over.
    named = options.column is not None and options.column.lower() != "all"
    return named or bool(table.label_columns) or not counts_rows([row.cells for row in table.rows[:_KEPT_LINES]])


def read_long_table(text: str, options: ReadOptions, parse: Callable[..., Table | Loaded]) -> Loaded | None:
    """What the general reader would give or raise, or None if only it can tell. `parse` is its first half."""
    if options.skip_footer or (options.skip_rows or 0) > _HEADER_LINES or options.decimal == "comma":
        return None
    text = text.rstrip().replace("\r\n", "\n") + "\n"
    seam = _HEADER_LINES + _KEPT_LINES
    cut_from = _after_lines(text, seam)
    cut_to = _before_last_lines(text, _KEPT_LINES)
    if not 0 < cut_from < cut_to or any(mark in text for mark in _NEEDS_GENERAL_READER):
        return None
    try:
        table = parse(text[:cut_from] + text[cut_to:], options)
    except InputError:
        return None
    if not isinstance(table, Table) or not _decides_for_all(table, seam, options):
        return None

    is_number = [re.fullmatch(_NUMBER, cell, re.IGNORECASE) is not None for cell in table.rows[-1].cells]
    other_line = _other_line(is_number, table.delimiter)
    if not any(is_number) or other_line.search(text, _after_lines(text, _HEADER_LINES) - 1):
        return None
    ends = read_columns(table, options)
    columns = chosen_columns(table, options)
    if columns is None or not all(j < len(is_number) and is_number[j] for j in columns):
        return None

    literals = ends.source.literals
    assert literals is not None
    parts = [literals[:-_KEPT_LINES]]
    for piece in _pieces(text, cut_from, cut_to):
        cells = piece[:-1].replace('"', "").replace("\n", table.delimiter).split(table.delimiter)
        rows = np.array(cells, dtype=object).reshape(-1, len(is_number))
        parts.append(rows[:, columns].reshape(-1, *literals.shape[1:]))
    return Loaded(from_literals(np.concatenate([*parts, literals[-_KEPT_LINES:]])), ends.notes)
