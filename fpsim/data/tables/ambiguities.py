"""Refuse a table that could be read in two ways, and name the option that settles it.

A last row may be a total, a first row of whole numbers may be column names, and a first column may be row labels.
Taking any of them for data would give a wrong result in silence.
"""

from __future__ import annotations

import math
import re
from itertools import pairwise

from fpsim.array.intake.sources import nearest_double
from fpsim.data.number_spellings import is_number, plain_number
from fpsim.data.read_options import ReadOptions
from fpsim.data.tables import row_labels
from fpsim.data.tables.delimiters import SAMPLE_ROWS
from fpsim.data.tables.headers import Table, short_header
from fpsim.errors import InputError, quoted

SUMMARY_WORDS = r"(?:grand |sub-?)?(?:totals?|sum|mean|average|summe|gesamt)\b"
_SUMMARY = re.compile(rf"{SUMMARY_WORDS}(?P<more>.*\w)?", re.IGNORECASE)
_YEARS = range(1900, 2101)
# A writer that gives 4.0 would not have given a bare 4 above it.
_WHOLE_FLOAT = re.compile(r"-?[0-9]+[.,]0+")
# Above this many floats, a lone whole number is unlikely to be one of them.
_MANY_FLOATS = 10
_OPENS_ARRAY = re.compile(r"[\[({]\s*(?:[-+]?\.?[0-9]|$)")
_WHOLE_ARRAY = re.compile(r"(?:\w*\()?\[+[-+.0-9]")
# A number that a label or a stray mark has stuck to, as in "x: 1.5" or "4.0;".
_STUCK = re.compile(r".*[^\W\d]\s*[:=]\s*[-+]?[0-9.]*[0-9][0-9.eE+-]*|[-+]?[0-9]*\.[0-9]+(?:[eE][-+]?[0-9]+)?[f;,]")
# The same on a lone line, where "<1" or "4)" cannot be one of a column of labels.
_ENCLOSED = re.compile(r"[<\[({]*[-+]?\.?[0-9][0-9.]*(?:[eE][-+]?[0-9]+)?[>\])};]*")


def _value(cell: str, otherwise: str = "nan") -> float:
    return nearest_double(plain_number(cell, ".") or plain_number(cell, ",") or otherwise)


def _check_summaries(table: Table, columns: list[int]) -> None:
    rows = table.rows
    words = [j for j, cell in enumerate(rows[0].cells) if cell and j not in columns]
    sums = [0.0] * len(columns)
    summed = 0
    for i, row in enumerate(rows[1:], 1):
        named = next(filter(None, map(_SUMMARY.match, row.cells)), None)
        unlabelled = i == len(rows) - 1 and i > 1 and words and not any(map(row.cell, words))
        if named is None and not unlabelled:
            continue
        # "Total sales" could be a name, and a blank label an oversight, unless the row repeats the sum above it.
        sums = [sum((_value(above.cell(j), "0") for above in rows[summed:i]), sums[k]) for k, j in enumerate(columns)]
        summed = i
        totals = zip(sums, (_value(row.cell(j), "0") for j in columns), strict=True)
        if (named and not named["more"]) or any(x and math.isclose(x, y, rel_tol=1e-4) for x, y in totals):
            cure = f"--skip-footer {table.lines - row.line + 1}" if len(rows) - i <= 5 else "an editor"
            raise InputError(
                f"line {row.line}: the row {quoted(named.string if named else 'with no label')} looks like a summary; "
                f"leave it out with {cure}, or keep it with --skip-footer 0"
            )


def _evenly_spaced(cells: list[str]) -> bool:
    steps = [b - a for a, b in pairwise(map(_value, cells))]
    return len(steps) > 1 and all(math.isclose(step, steps[0], rel_tol=1e-4) for step in steps)


def _is_year(cell: str) -> bool:
    return len(cell) == 4 and cell.isdecimal() and int(cell) in _YEARS


def may_be_names(first: list[str], rows: list[list[str]]) -> bool:
    """Whether the numbers of a first row could be column names, since they are whole and unlike the rows below.

    pandas names columns 0, 1, 2 by default, and writes every float with a point or an exponent. A table that counts
    on from its first row, or a sorted column, is taken to be data.
    """
    names = [cell for cell in first if is_number(cell)]
    below = [cell for row in rows for cell in row if is_number(cell)]
    if not names or not below or len(set(names)) < len(names) or not all(n.isdecimal() and len(n) < 5 for n in names):
        return False
    if len(names) > 1 and row_labels.are_default_names(names):
        words = len(names) == len(first) and any(cell and not is_number(cell) for cell in rows[0])
        return words or not all(map(row_labels.is_whole, below)) or (len(names) > 2 and not _evenly_spaced(rows[0]))
    if len(names) > 1 and all(map(_is_year, names)) and not any(map(_is_year, below)):
        return True
    if any(row_labels.is_whole(cell) or "/" in cell for cell in below):
        return False
    if any(map(_WHOLE_FLOAT.fullmatch, below)):
        return True
    if names == ["0"]:
        return not _evenly_spaced(names + below)
    values = list(map(_value, names + below))
    in_order = values in (sorted(values), sorted(values, reverse=True))
    return all(map(_is_year, names)) or (len(below) >= _MANY_FLOATS and not in_order)


def _check_numeric_header(table: Table) -> None:
    first, *rest = table.top
    over_labels = rest and not first[0] and first[-1] and all(row[0] for row in rest)
    if not table.names and (over_labels or may_be_names(first, rest)):
        line, names = table.rows[0].line, list(filter(is_number, first))
        what, them = ("column names", "them") if len(names) > 1 else ("a column's name", "it")
        raise InputError(
            f"line {line}: {', '.join(names[:3])} could be {what}, as pandas writes {them}; "
            f"leave {them} out with --skip-rows {line}, or keep {them} with --skip-rows 0"
        )


def check_label_columns(table: Table, columns: list[int]) -> None:
    """Refuse to read, among several columns, one that may hold row labels, to judge by the line above it."""
    if (moved := row_labels.moved_labels(table.names, table.top, columns)) is not None:
        raise InputError(
            f"line {table.rows[0].line}: column {moved} has no name, and could hold the rows' labels; "
            "keep it with --skip-rows 0, or move it to the front"
        )
    if len(columns) < 2 or columns[0]:
        return
    if table.names and row_labels.may_name_labels(table.names, table.top):
        raise InputError(
            f"line {table.rows[0].line}: column {quoted(table.names[0])} could hold the rows' labels; "
            "keep it with --skip-rows 0, or delete its name from the header"
        )
    if (header := short_header(table)) and row_labels.may_be_labels(table.top):
        raise InputError(
            f"line {header.line}: {quoted(' '.join(header.cells))} could be a title, or names that leave out a first "
            'column of row labels; keep that column with --skip-rows 0, or start the line with an empty name ("")'
        )


def check_whole_cells(table: Table) -> None:
    """Refuse an array that the delimiter has cut up, since its first and last numbers would pass for labels."""
    titles = [row for row in table.skipped if any("[" in cell for cell in row.cells)]
    for row in (*titles, *table.rows[:SAMPLE_ROWS]):
        for cell in row.cells:
            unclosed = sum(map(cell.count, "[({")) > sum(map(cell.count, "])}"))
            if (unclosed and _OPENS_ARRAY.search(cell)) or (row is table.rows[0] and _WHOLE_ARRAY.match(cell)):
                raise InputError(
                    f"line {row.line}: {quoted(cell)} opens an array; paste it alone, in square brackets, "
                    "with no text before it"
                )


def check_unread_cells(table: Table, columns: list[int]) -> None:
    """With no header to go by, a column is passed over only if it holds labels, and not cells such as "x: 1.5"."""
    for row in () if table.names else table.rows[:SAMPLE_ROWS]:
        for j, cell in enumerate(row.cells):
            stuck = _STUCK.fullmatch(cell) or (len(table.rows) == 1 and _ENCLOSED.fullmatch(cell))
            if stuck and j not in columns:
                raise InputError(f"line {row.line}: {quoted(cell)} holds a number, with text stuck to it")


def check_ambiguous_rows(table: Table, columns: list[int], options: ReadOptions) -> None:
    """Refuse a table with a row that might be a header, a total or a comment, unless an option has settled that."""
    if options.skip_rows is None:
        _check_numeric_header(table)
    if options.skip_footer != 0:
        _check_summaries(table, columns)
    width = len(table.rows[0].cells)
    for row in table.commented if options.comments is None else ():
        if len(row.cells) == width > 1 and any(is_number(row.cell(j)) for j in columns):
            raise InputError(
                f"line {row.line}: {quoted(row.cells[0])} could start a comment or a row of data; "
                "settle it with --comments skip or --comments none"
            )
