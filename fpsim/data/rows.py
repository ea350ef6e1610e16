"""Cut delimited text into rows of cells, and find where its data starts."""

from __future__ import annotations

import csv
import re
from collections import Counter
from typing import NamedTuple

from fpsim.data.cells import MISSING, is_number, tidy
from fpsim.data.options import ReadOptions
from fpsim.errors import InputError, quoted

DELIMITERS = {"comma": ",", "semicolon": ";", "tab": "\t", "pipe": "|", "space": " ", "none": "\0"}
_COMMENT = re.compile(r"\s*(?:#(?!N/A|DIV/0|VALUE!|REF!|NUM!|NAME\?|NULL!|#+\s*(?:$|[,;\t]))|%|//)")
_TRAILING_COMMENT = re.compile(r"(?<=[0-9.])\s+#\s[^\"]*$")
_QUOTED = re.compile(r'"[^"]*"')
_LOOKS_NUMERIC = re.compile(r"[-+$(\u00a3\u20ac]*\.?[0-9](?!.*[^\W\d]{3})")
_DECIMAL_COMMA = re.compile(
    r"\s*[-+\u2212]?[0-9][0-9. \u00a0\u202f]*(?:,[0-9]+(?:\.[0-9]+)?)*(?:[eEdD][-+]?[0-9]+)?\s*"
)
_SAMPLE = 200


class Row(NamedTuple):
    line: int
    cells: list[str]


class Table(NamedTuple):
    """`names` is the header's cells, if there is one. `skipped` lists the lines above the data."""

    rows: list[Row]
    names: list[str]
    skipped: list[int]
    delimiter: str


def _delimiter(lines: list[str], options: ReadOptions) -> str:
    sample = [_QUOTED.sub("q", line) for line in lines if line.strip()]
    top, sample = sample[:20], sample[-_SAMPLE:][len(sample[-_SAMPLE:]) // 2 :]
    for candidate in "\t;|":
        if 2 * sum(candidate in line for line in sample) > len(sample):
            return candidate
    wordy = [line for line in top if re.search(r"[^\W\d]{2}|^[^\W\d]", line) and not is_number(tidy(line))]
    # A header with no comma over numbers that have one means a single column.
    single = options.decimal == "comma" or (wordy and "," not in wordy[-1] and wordy[-1] not in sample)
    if single and all(_DECIMAL_COMMA.fullmatch(line) and is_number(tidy(line)) for line in sample):
        return "\0"
    if any("," in line for line in sample) and (options.decimal != "comma" or any("q" in line for line in sample)):
        return ","
    spaced = sum(len(re.split(r"[ \t]+", line.strip())) > 1 for line in sample)
    return " " if 2 * spaced >= len(sample) else "\0"


def _split(lines: list[str], delimiter: str) -> list[Row]:
    if delimiter == " ":
        lines = [line.replace("\t", " ").strip() for line in lines]
    reader = csv.reader((line + "\n" for line in lines), delimiter=delimiter.replace("\0", "\1"), skipinitialspace=True)
    rows, line = [], 1
    try:
        for cells in reader:
            if len(cells) == 1 and reader.line_num > line + 20:
                raise csv.Error
            rows.append(Row(line, [tidy(cell) for cell in cells]))
            line = reader.line_num + 1
    except csv.Error:
        raise InputError(f"line {line}: a quote is never closed, or a cell is far too long") from None
    for row in rows:
        if any("\n" in cell and any(is_number(part) for part in re.split(r"[\n,;\t]", cell)[1:]) for cell in row.cells):
            raise InputError(f"line {row.line}: a quote is left open, and takes in numbers from the lines below")
    return [row for row in rows if any(row.cells)]


def _filled(row: Row) -> int:
    return sum(map(bool, row.cells))


def _data_start(rows: list[Row]) -> int:
    """The first row of data. Above it may stand a header, and above that, titles."""
    tail = rows[-_SAMPLE:][len(rows[-_SAMPLE:]) // 2 :]
    width = Counter(map(_filled, tail)).most_common(1)[0][0]
    numeric = {j for row in tail for j, cell in enumerate(row.cells) if is_number(cell)}
    start = 0
    for i, row in enumerate(rows):
        cells = [row.cells[j] for j in numeric if j < len(row.cells)]
        if i == 0 and len(row.cells) > 1 and row.cells == ["", *map(str, range(len(row.cells) - 1))]:
            return 1  # The header that pandas writes for unnamed columns.
        if (
            cells
            and all(cell.lower() in MISSING for cell in cells)
            and _filled(row) >= max(width - len(cells), 1)
            and (start or width == 1)
        ):
            return i
        if not any(map(is_number, cells)):
            start = i + 1
            continue
        # A title may hold a number ("Run 3"), which a header below it gives away.
        header_below = any(_filled(r) >= width and not any(map(is_number, r.cells)) for r in rows[i + 1 : i + 6])
        titled = not is_number(row.cells[0]) and (_filled(row) != width or 0 in numeric)
        if not (
            titled
            and (header_below or 0 in numeric)
            and not _LOOKS_NUMERIC.match(row.cells[0])
            and row.cells[0].lower() not in MISSING
        ):
            return i
        start = i + 1
    return start


def read_table(text: str, options: ReadOptions) -> Table:
    """The rows of data in a text, without its comments, blank rows, titles and header."""
    lines = re.split(r"\r\n|\r|\n", text.rstrip().removesuffix("\x1a"))
    kept = range(options.skip_rows, len(lines) - options.skip_footer)
    comments = {i: line for i, line in enumerate(lines) if _COMMENT.match(line)}
    lines = ["" if i not in kept or i in comments else _TRAILING_COMMENT.sub("", line) for i, line in enumerate(lines)]
    delimiter = DELIMITERS[options.delimiter] if options.delimiter else None
    if lines and re.fullmatch(r"sep=[,;\t|]", lines[0]):
        delimiter, lines[0] = delimiter or lines[0][4], ""
    delimiter = delimiter or _delimiter(lines, options)
    rows = _split(lines, delimiter)
    if not rows:
        return Table([], [], [], delimiter)
    start = _data_start(rows)
    if start == len(rows):
        raise InputError(
            f"line {rows[-1].line}: {quoted(' '.join(rows[-1].cells))} is not a number, and no line has one"
        )
    for row in rows[:start]:
        if all(_LOOKS_NUMERIC.match(cell) for cell in row.cells if cell) and row.cells[0]:
            raise InputError(
                f"line {row.line}: {quoted(row.cells[0])} is not a number; if it is a title, use --skip-rows"
            )
    above, width = rows[:start], len(rows[start].cells)
    # Under the names there may be a row of units.
    headers = [
        row.cells
        for row in above
        if len(row.cells) >= _filled(rows[start]) and 2 * _filled(row) >= _filled(rows[start])
    ]
    names = headers[-1] if headers else []
    if len(headers) > 1 and width > 1 and _filled(Row(0, headers[-2])) >= _filled(rows[start]):
        names = headers[-2]
    if not above and (commented := comments.get(rows[0].line - 2)):
        # numpy.savetxt writes its header as a comment.
        found = _split([commented.strip().lstrip("#%/ ")], delimiter)
        names = found[0].cells if found and len(found[0].cells) == width else []
    return Table(rows[start:], names, [row.line for row in above], delimiter)
