"""Find where a table's data start, below any titles, column names and units, and which line has the names."""

from __future__ import annotations

import re
from contextlib import suppress
from statistics import median_high
from typing import NamedTuple

from fpsim.data.number_spellings import MISSING, is_number, tidy
from fpsim.data.read_options import ReadOptions
from fpsim.data.tables import row_labels
from fpsim.data.tables.delimiters import DELIMITERS, SAMPLE_ROWS, TableRow, guess_delimiter, split_rows
from fpsim.errors import InputError, quoted

COMMENT = re.compile(r"\s*(?:#(?!N/A|DIV/0|VALUE!|REF!|NUM!|NAME\?|NULL!|#+\s*(?:$|[,;\t]))|%|//|```)")
_TRAILING_COMMENT = re.compile(r"(?<=[0-9.])\s+#\s[^\"]*$")
_LOOKS_NUMERIC = re.compile(r"#|[-+$(<>~\u00a3\u20ac]*\.?[0-9](?!.*[\s_-][^\W\d]{3})")
_NO_LABEL = re.compile(r"-?|[\[(].*[\])]")
TOP_ROWS = 50


class Table(NamedTuple):
    """Delimited text cut into cells. `rows` are the data, and `skipped` the titles and header above them.

    `names` is the header's cells, if there is one. `commented` has the comment lines among the data, cut into cells.
    `lines` is the number of lines in the whole text. The first `label_columns` columns hold the rows' labels.
    """

    rows: list[TableRow]
    names: list[str]
    skipped: list[TableRow]
    delimiter: str
    commented: tuple[TableRow, ...] = ()
    lines: int = 0
    label_columns: int = 0

    @property
    def top(self) -> list[list[str]]:
        """The cells of enough rows to show how the table was written."""
        return [row.cells for row in self.rows[:TOP_ROWS]]


def _filled(row: TableRow) -> int:
    return sum(map(bool, row.cells))


def _has_digit(cell: str) -> bool:
    return any(map(str.isdigit, cell))


def _data_start(rows: list[TableRow]) -> int:
    """The first row of data. Above it may stand units, a header and titles.

    An ambiguous row counts as data, where a bad cell is an error, rather than being passed over in silence.
    """
    tail = rows[-SAMPLE_ROWS:][len(rows[-SAMPLE_ROWS:]) // 2 :]
    width = median_high([_filled(row) for row in tail if any(map(is_number, row.cells))] or [1])
    numeric = {j for row in tail for j, cell in enumerate(row.cells) if is_number(cell)}
    dated = any(_has_digit(cell) for j, cell in enumerate(tail[-1].cells) if j not in numeric)

    def header_like(row: TableRow) -> bool:
        return _filled(row) >= width and not any(is_number(c) or (c and c.lower() in MISSING) for c in row.cells)

    header_line = None
    for i, row in enumerate(rows):
        values = [row.cells[j] for j in numeric if j < len(row.cells)]
        words = [cell for j, cell in enumerate(row.cells) if j not in numeric and not _NO_LABEL.fullmatch(cell)]
        if any(map(is_number, row.cells)):
            top = [below.cells for below in rows[i + 1 : i + TOP_ROWS]]
            if not header_line and row_labels.is_numbered_header(row.cells, top):
                return i + 1
            # A title may hold a number ("Run, 3"), which its shape and a header below give away.
            below = rows[i + 1 : i + 6]
            apart = _filled(row) != width or 0 in numeric or (below and below[0].line > row.line + 1)
            data = header_line or is_number(row.cells[0]) or not (apart and any(map(header_like, below)))
        elif values and all(cell.lower() in MISSING for cell in values):
            data = header_line or any(values) or not any(row.cells)
        elif header_line and width > 1 and words:
            data = any(map(_has_digit, words)) if dated else row.line == header_line + 1
        else:
            # Right under a header and over the data, "about 10.5" is a bad value and no title.
            between = 0 < i < len(rows) - 1 and rows[i - 1].line == row.line - 1 and is_number(rows[i + 1].cells[0])
            numbered = between and any(is_number(word) for cell in values for word in cell.split())
            data = numbered or (bool(values) and all(_LOOKS_NUMERIC.match(cell) for cell in values))
        if data:
            return i
        header_line = row.line if header_like(row) and width > 1 else header_line
    return len(rows)


def read_table(text: str, options: ReadOptions) -> Table:
    """The rows of data in a text, without its comments, blank rows, titles and header."""
    lines = re.split(r"\r\n|\r|\n", text.rstrip().removesuffix("\x1a"))
    last_skipped = lines[: options.skip_rows or 0][-1:]
    lines = options.unskipped(lines)
    comments = {i: line for i, line in enumerate(lines) if options.comments != "none" and COMMENT.match(line)}
    if options.comments != "none" and (comments or "#" in text):
        lines = ["" if i in comments else _TRAILING_COMMENT.sub("", line) for i, line in enumerate(lines)]
    delimiter = DELIMITERS.get(options.delimiter or "", options.delimiter)
    if lines and re.fullmatch(r"sep=[,;\t|]", lines[0]):
        delimiter = delimiter or lines[0][4]
        lines[0] = ""
    delimiter = delimiter or guess_delimiter(lines, options)
    rows = split_rows(lines, delimiter)
    if not rows:
        raise InputError("it holds no numbers")
    if delimiter == "\0" and options.delimiter is None and options.decimal != "comma":
        # With no other delimiter in sight, "1 200" is as likely two numbers as one.
        rows = [TableRow(r.line, [lines[r.line - 1]]) if re.search(r"\d +\d", lines[r.line - 1]) else r for r in rows]
    start = _data_start(rows)
    if start == len(rows) and options.column not in rows[-1].cells and not any(map(is_number, rows[-1].cells)):
        cell = next(filter(None, reversed(rows[-1].cells)), "")
        raise InputError(f"line {rows[-1].line}: {quoted(cell)} is not a number, and no line has one")
    if start == 0 and len(rows) > 1 and options.column in rows[0].cells[1:] and len(options.column or "") > 3:
        start = 1  # A header of years, one of which is the column asked for.
    cut = (TableRow(i + 1, [tidy(cell) for cell in line.split(delimiter)]) for i, line in comments.items())
    commented = () if delimiter in " \0" else tuple(row for row in cut if row.line > rows[0].line)
    if start == len(rows):
        if commented and options.comments is None:
            raise InputError(f"line {commented[0].line}: every row starts as a comment does; see --comments none")
        raise InputError("it holds no numbers")
    above = rows[:start]
    width = len(rows[start].cells)
    # Under the names there may be a row of units.
    headers = [
        row.cells
        for row in above
        if len(row.cells) >= _filled(rows[start])
        and 2 * _filled(row) >= _filled(rows[start]) - (row_labels.unnamed_columns(row.cells) if row.cells[-1] else 0)
    ]
    names = headers[-1] if headers else []
    if len(headers) > 1 and width > 1 and _filled(TableRow(0, headers[-2])) >= _filled(rows[start]):
        names = headers[-2]
    if not above and (comment := comments.get(rows[0].line - 2)):
        # numpy.savetxt writes its header as a comment.
        found = split_rows([comment.strip().lstrip("#%/ ")], delimiter)
        names = found[0].cells if found and len(found[0].cells) == width else []
    table = Table(rows[start:], names, above, delimiter, commented, len(lines))
    return _with_labels(table, lines[rows[start].line - 1], last_skipped)


def short_header(table: Table) -> TableRow | None:
    """The line right above the data, if it has one cell fewer than they have."""
    if table.names or not table.skipped:
        return None
    above, first = table.skipped[-1], table.rows[0]
    return above if above.line == first.line - 1 and _filled(above) == len(first.cells) - 1 else None


def _with_labels(table: Table, first_line: str, last_skipped: list[str]) -> Table:
    """The table, with its columns of row labels counted. A header that --skip-rows left out still shows them."""
    width = len(table.rows[0].cells)
    quoted_labels = row_labels.quotes_only_labels(first_line, table.rows[0].cells)
    header = short_header(table)
    if header and (quoted_labels or row_labels.names_all_but_labels(header.cells, table.top, table.delimiter)):
        return table._replace(names=["", *header.cells], label_columns=1)
    if table.names:
        return table._replace(label_columns=row_labels.unnamed_columns(table.names))
    count = int(quoted_labels)
    with suppress(InputError):
        for skipped in split_rows(last_skipped, table.delimiter):
            if len(skipped.cells) == width and skipped.cells[-1]:
                count = max(count, row_labels.unnamed_columns(skipped.cells))
    return table._replace(label_columns=count)
