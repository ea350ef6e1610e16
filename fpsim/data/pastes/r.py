"""R's vectors, whose lines start with the place of their first value, and its matrices. R's floats are binary64."""

from __future__ import annotations

import re

from fpsim.array.intake.sources import Source
from fpsim.data.pastes.common import Line, literals, to_source
from fpsim.data.read_options import ReadOptions
from fpsim.errors import InputError, quoted
from fpsim.ieee.formats import BINARY64

_VECTOR_LINE = re.compile(r"\s*\[(?P<place>\d{1,9})\]\s+(?P<cells>\S.*)")
_COLUMN_LABELS = re.compile(r"(?:\s*\[,\d{1,9}\])+")
_MATRIX_LINE = re.compile(r"\s*\[(?P<place>\d{1,9}),\]\s+(?P<cells>\S.*)")


def _cells(line: Line, pattern: re.Pattern[str], place: int) -> list[str]:
    """The cells of a line, which must carry on from the line above."""
    found = pattern.fullmatch(line.text)
    if found is None or int(found["place"]) != place:
        raise InputError(
            f"line {line.number}: {quoted(line.text.strip())} does not go on from place {place} of R's output; "
            "paste the whole of one array"
        )
    return found["cells"].split()


def _vector(lines: list[Line], options: ReadOptions) -> list[str]:
    numbers = []
    count = 0
    for line in lines:
        cells = _cells(line, _VECTOR_LINE, count + 1)
        numbers += literals(cells, line, options.missing)
        count += len(cells)
    return numbers


def _matrix(lines: list[Line], options: ReadOptions) -> list[list[str]]:
    """A wide matrix comes in blocks of columns, each under its own labels."""
    rows: list[list[str]] = []
    width = row = 0
    for line in lines:
        if _COLUMN_LABELS.fullmatch(line.text):
            labels = [int(label) for label in re.findall(r"\d+", line.text)]
            if labels != list(range(width + 1, width + 1 + len(labels))):
                raise InputError(f"line {line.number}: column {width + 1} should come next; paste the whole matrix")
            width = labels[-1]
            row = 0
            continue
        if row == len(rows):
            rows.append([])
        rows[row] += literals(_cells(line, _MATRIX_LINE, row + 1), line, options.missing)
        row += 1
    if not rows or any(len(cells) != width for cells in rows):
        raise InputError(f"line {lines[-1].number}: not every row has the matrix's {width} columns")
    return rows


def read(lines: list[Line], options: ReadOptions) -> Source | None:
    if _COLUMN_LABELS.fullmatch(lines[0].text):
        return to_source(_matrix(lines, options), BINARY64)
    return to_source(_vector(lines, options), BINARY64) if _VECTOR_LINE.fullmatch(lines[0].text) else None
