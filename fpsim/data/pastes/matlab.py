"""MATLAB's and Octave's matrices: a name, a type, a common factor, then the rows, in blocks of columns if wide.

Each part but the rows may be absent. A matrix that names no type is binary64.
"""

from __future__ import annotations

import re
from decimal import Decimal, InvalidOperation

from fpsim.array.intake.sources import Source
from fpsim.data.pastes.common import Line, check_shape, is_value, literals, matrix_source, stated_format
from fpsim.data.read_options import ReadOptions
from fpsim.errors import InputError, quoted
from fpsim.ieee.formats import BINARY64, Format

_NAME = re.compile(r"\s*[A-Za-z][\w.]* =(?: |$)")
_TYPE = re.compile(
    r"\s*(?:(?P<rows>\d{1,9})[\u00d7x](?P<columns>\d{1,9}))? ?(?:gpuArray ?)?"
    r"(?P<type>single|double|half|u?int\d+|logical)? ?(?:gpuArray ?)?(?:row vector|column vector|matrix|array)?"
)
# Every number below this line is to be multiplied by it.
FACTOR = re.compile(r"\s*(?:1\.0+e(?P<power>[-+]\d{1,3})|[0-9][-+.0-9eE^]*)\s*[*\u00d7]\s*")
_COLUMNS = re.compile(r"\s*Columns? (?P<first>[\d,]{1,11})(?: (?:through|and|to) (?P<last>[\d,]{1,11}))?:?")


def _scaled(number: str, power: int, line: Line) -> str:
    """The literal times 10**power, exactly, and with the digits that it had."""
    try:
        sign, digits, exponent = Decimal(number).as_tuple()
        return str(Decimal((sign, digits, exponent + power))) if isinstance(exponent, int) else number
    except (InvalidOperation, OverflowError):
        raise InputError(f"line {line.number}: {quoted(number)} is not a decimal number") from None


def _rows(lines: list[Line], power: int, options: ReadOptions) -> list[list[str]]:
    rows: list[list[str]] = []
    width = row = 0
    for line in lines:
        if block := _COLUMNS.fullmatch(line.text):
            first, last = (
                int("0" + text.replace(",", "")) for text in (block["first"], block["last"] or block["first"])
            )
            if first != width + 1 or (rows and not width):
                raise InputError(f"line {line.number}: column {width + 1} should come next; paste the whole matrix")
            width = last
            row = 0
            continue
        if FACTOR.fullmatch(line.text) or _NAME.match(line.text):
            raise InputError(f"line {line.number}: {quoted(line.text.strip())} is out of place; paste one matrix alone")
        if row == len(rows):
            rows.append([])
        numbers = literals(line.text.split(), line, options.missing)
        rows[row] += [_scaled(number, power, line) for number in numbers] if power else numbers
        row += 1
    if not rows:
        raise InputError("no numbers follow MATLAB's heading")
    if width and any(len(cells) != width for cells in rows):
        raise InputError(f"line {lines[-1].number}: not every row has the matrix's {width} columns")
    return rows


def _is_matlab(lines: list[Line]) -> bool:
    if any(FACTOR.fullmatch(text) for _, text in lines if "*" in text or "\u00d7" in text):
        return True
    # A lone "Column 1" is as likely the header of a spreadsheet.
    if any((block := _COLUMNS.fullmatch(text)) and block["last"] for _, text in lines if "Columns" in text):
        return True
    name = _NAME.match(lines[0].text)
    if name and FACTOR.fullmatch(lines[0].text, name.end()):
        return True
    if name is None or len(lines) == 1 or not _TYPE.fullmatch(lines[0].text, name.end()):
        return False
    return "," not in lines[1].text and bool(_TYPE.fullmatch(lines[1].text) or is_value(lines[1].text.split()[0]))


def read(lines: list[Line], options: ReadOptions) -> Source | None:
    if not _is_matlab(lines):
        return None
    lines = list(lines)
    if name := _NAME.match(lines[0].text):
        rest = lines[0].text[name.end() :]
        lines[:1] = [Line(lines[0].number, rest)] if rest else []
    fmt: Format | None = BINARY64
    top = lines[0].number
    if stated := _TYPE.fullmatch(lines[0].text):
        fmt = stated_format(stated["type"] or "double", lines.pop(0).number)
    power = 0
    if lines and (factor := FACTOR.fullmatch(lines[0].text)):
        if factor["power"] is None:
            raise InputError(f"line {lines[0].number}: the common factor is unclear; print with format longg")
        power = int(factor["power"])
        lines = lines[1:]
    rows = _rows(lines, power, options)
    if stated and stated["rows"]:
        check_shape((int(stated["rows"]), int(stated["columns"])), (len(rows), len(rows[0])), top)
    return matrix_source(rows, fmt, options)
