"""A pandas Series, and a data frame as pandas or R prints it. The labels down the left are not data."""

from __future__ import annotations

import re
from itertools import pairwise

from fpsim.array.intake.sources import Source
from fpsim.data.number_spellings import tidy
from fpsim.data.pastes.common import Line, check_shape, is_value, literals, refuse_truncated, stated_format, to_source
from fpsim.data.read_options import ReadOptions
from fpsim.data.tables.delimiters import TableRow
from fpsim.data.tables.headers import Table
from fpsim.errors import InputError, quoted

_SERIES_FOOTER = re.compile(
    r"\s*(?:Freq: \S+, )?(?:Name: .*?, )?(?:Length: (?P<length>\d{1,12}), )?"
    r"dtype: (?:Sparse\[)?(?P<type>\w+)\S*(?: \S+\])?"
)
_FRAME_FOOTER = re.compile(r"\s*\[(?P<rows>\d{1,12}) rows x (?P<columns>\d{1,12}) columns\]")
_WORD = re.compile(r"\S+")


def _names_index(body: list[Line], typed: bool) -> bool:
    """Whether the first line of a Series has the index's name, and no value."""
    first = body[0]
    words = body[0].text.split()
    if len(words) == 1 or not is_value(words[-1]):
        return len(body) > 1 and len(body[1].text.split()) > 1 and (typed or len(words) == 1)
    widths = {len(line.text) for line in body[1:]}
    if len(body) > 2 and len(widths) == 1 and len(first.text) < min(widths) - len(body[1].text.split()[-1]):
        raise InputError(f"line {first.number}: {quoted(first.text)} could be a row, or the names of the index")
    return False


def read_series(lines: list[Line], options: ReadOptions) -> Source | None:
    """A label and a value on each line, over a line that ends with the dtype."""
    footers = ((i, _SERIES_FOOTER.fullmatch(text)) for i, (_, text) in enumerate(lines) if "dtype: " in text)
    end, footer = next((pair for pair in footers if pair[0] and pair[1]), (0, None))
    if footer is None:
        return None
    fmt = stated_format(footer["type"], lines[end].number)
    body = lines[:end]
    if after := lines[end + 1 :]:
        raise InputError(f"line {after[0].number}: unexpected {quoted(after[0].text)} after the Series")
    for line in body:
        refuse_truncated(line.text.split()[-1], f"line {line.number}")
    if _names_index(body, footer["type"] != "object"):
        body = body[1:]
    if footer["length"]:
        check_shape((int(footer["length"]),), (len(body),), lines[end].number)
    return to_source([x for line in body for x in literals(line.text.split()[-1:], line, options.missing)], fmt)


def _aligned(line: Line, edges: list[int]) -> list[str] | None:
    """The cells that end where the header's names do, if a label stands to their left."""
    words = list(_WORD.finditer(line.text))
    cells = {word.end(): word[0] for word in words}
    if len(words) <= len(edges) or len(line.text) != edges[-1] or not all(edge in cells for edge in edges):
        return None
    strays = [word[0] for word in words if word.end() > edges[0] and word.end() not in edges]
    if any(map(is_value, strays)):
        return None
    return [cells[edge] for edge in edges]


def _column_edges(header: str, row: str) -> list[int]:
    """Where the columns end. A name goes on past a single space, unless a cell of the row ends there too."""
    cell_ends = {word.end() for word in _WORD.finditer(row)}
    ends = [word.end() for word in _WORD.finditer(header)]
    return [end for end in ends if end in cell_ends or not header[end : end + 2].strip()]


def frame_table(lines: list[Line]) -> Table | None:
    """A printed data frame without its labels: the names are indented, and each ends where its column does."""
    if len(lines) < 2 or not lines[0].text.startswith("  ") or "\t" in lines[0].text:
        return None
    header, *body = lines
    if header.text.endswith(" \\") or " ... " in header.text:
        raise InputError(f"line {header.number}: the frame was wrapped or truncated to fit; save it with to_csv")
    footer = _FRAME_FOOTER.fullmatch(body[-1].text)
    body = body[:-1] if footer else body
    indent = len(header.text) - len(header.text.lstrip())
    if len(body) > 1 and len(body[0].text) < indent:
        body = body[1:]  # The name of the index.
    edges = _column_edges(header.text, body[0].text if body else "")
    names = [header.text[start:end].strip() for start, end in pairwise([0, *edges])]
    if any(map(is_value, names)) and not all(name.isdigit() for name in names):
        return None
    if not body or not body[0].text[: indent - 1].strip() or _aligned(body[0], edges) is None:
        return None
    rows = []
    for line in body:
        refuse_truncated(line.text.split()[-1], f"line {line.number}")
        if (cells := _aligned(line, edges)) is None:
            if all(name.isdigit() for name in names):
                return None
            raise InputError(f"line {line.number}: it does not line up with the frame's columns; save the frame as CSV")
        rows.append(TableRow(line.number, ["NA" if cell == "<NA>" else tidy(cell) for cell in cells]))
    if footer:
        check_shape((int(footer["rows"]), int(footer["columns"])), (len(rows), len(names)), lines[-1].number)
    return Table(rows, names, [TableRow(header.number, names)], " ", lines=lines[-1].number)
