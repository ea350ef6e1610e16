"""Rows that hold numbers, but may not be data. Each ambiguity is an error that names the option that settles it."""

from __future__ import annotations

import math
import re

from fpsim.array.sources import nearest_double
from fpsim.data.cells import is_number, reading
from fpsim.data.options import ReadOptions
from fpsim.data.rows import Table, TableRow
from fpsim.errors import InputError, quoted

SUMMARY_WORDS = r"(?:grand |sub-?)?(?:totals?|sum|mean|average|summe|gesamt)\b"
_SUMMARY = re.compile(rf"{SUMMARY_WORDS}(?P<more>.*\w)?", re.IGNORECASE)
# Rows enough to show how a text was written.
_SAMPLE = 200
_YEARS = range(1900, 2101)
_OPENS_ARRAY = re.compile(r"[\[({]\s*(?:[-+]?\.?[0-9]|$)")
_WHOLE_ARRAY = re.compile(r"(?:\w*\()?\[+[-+.0-9]")
# A number that a label or a stray mark has stuck to, as in "x: 1.5" or "4.0;".
_STUCK = re.compile(r".*[^\W\d]\s*[:=]\s*[-+]?[0-9.]*[0-9][0-9.eE+-]*|[-+]?[0-9]*\.[0-9]+(?:[eE][-+]?[0-9]+)?[f;,]")
# The same on a lone line, where "<1" or "4)" cannot be one of a column of labels.
_ENCLOSED = re.compile(r"[<\[({]*[-+]?\.?[0-9][0-9.]*(?:[eE][-+]?[0-9]+)?[>\])};]*")


def _value(row: TableRow, column: int) -> float:
    cell = row.cells[column] if column < len(row.cells) else ""
    return nearest_double(reading(cell, ".") or reading(cell, ",") or "0")


def _check_summaries(table: Table, columns: list[int]) -> None:
    rows = table.rows
    labels = [j for j, cell in enumerate(rows[0].cells) if cell and j not in columns]
    sums = [0.0] * len(columns)
    summed = 0
    for i, row in enumerate(rows[1:], 1):
        named = next(filter(None, map(_SUMMARY.match, row.cells)), None)
        unlabelled = i == len(rows) - 1 and i > 1 and labels and not any(row.cells[j : j + 1] > [""] for j in labels)
        if named is None and not unlabelled:
            continue
        # "Total sales" could be a name, and a blank label an oversight, unless the row repeats the sum above it.
        sums = [
            sum((_value(above, j) for above in rows[summed:i]), total) for j, total in zip(columns, sums, strict=True)
        ]
        summed = i
        totals = zip(sums, (_value(row, j) for j in columns), strict=True)
        if (named and not named["more"]) or any(x and math.isclose(x, y, rel_tol=1e-4) for x, y in totals):
            cure = f"--skip-footer {table.lines - row.line + 1}" if len(rows) - i <= 5 else "an editor"
            raise InputError(
                f"line {row.line}: the row {quoted(named.string if named else 'with no label')} looks like a summary; "
                f"leave it out with {cure}, or keep it with --skip-footer 0"
            )


def _check_numeric_header(table: Table) -> None:
    """A first row of 0, 1, 2 or of consecutive years, unlike the rows below it."""
    first, *rest = ([cell for cell in row.cells if is_number(cell)] for row in table.rows[:50])
    if table.names or len(first) < 2 or not rest or not all(cell.isdigit() and len(cell) < 5 for cell in first):
        return
    start = int(first[0])
    below = [cell for cells in rest for cell in cells]
    counts = start == 0 and not all(cell.lstrip("-").isdigit() for cell in below)
    years = start in _YEARS and not any(cell.isdigit() and len(cell) == 4 and int(cell) in _YEARS for cell in below)
    if (counts or years) and list(map(int, first)) == list(range(start, start + len(first))):
        line = table.rows[0].line
        raise InputError(
            f"line {line}: {', '.join(first[:3])} could be column names; "
            f"leave them out with --skip-rows {line}, or keep them with --skip-rows 0"
        )


def has_row_numbers(table: Table) -> bool:
    """Whether the first column counts the rows, from 0 or from 1."""
    start = table.rows[0].cells[0]
    counts = start in ("0", "1") and all(row.cells[0] == str(i) for i, row in enumerate(table.rows, int(start)))
    return counts and len(table.rows) > 1


def check_whole_cells(table: Table) -> None:
    """Refuse an array that the delimiter has cut up, since its first and last numbers would pass for labels."""
    titles = [row for row in table.skipped if any("[" in cell for cell in row.cells)]
    for row in (*titles, *table.rows[:_SAMPLE]):
        for cell in row.cells:
            unclosed = sum(map(cell.count, "[({")) > sum(map(cell.count, "])}"))
            if (unclosed and _OPENS_ARRAY.search(cell)) or (row is table.rows[0] and _WHOLE_ARRAY.match(cell)):
                raise InputError(
                    f"line {row.line}: {quoted(cell)} opens an array; paste it alone, in square brackets, "
                    "with no text before it"
                )


def check_unread_cells(table: Table, columns: list[int]) -> None:
    """With no header to go by, a column is passed over only if it holds labels, and not numbers in disguise."""
    for row in () if table.names else table.rows[:_SAMPLE]:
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
        if len(row.cells) == width > 1 and any(is_number(row.cells[j]) for j in columns if j < width):
            raise InputError(
                f"line {row.line}: {quoted(row.cells[0])} could start a comment or a row of data; "
                "settle it with --comments skip or --comments none"
            )
