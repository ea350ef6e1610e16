"""What the readers of pastes share: numbered lines, cells, stated types and stated shapes."""

from __future__ import annotations

import re
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from fpsim.array.intake.sources import Layout, Source, from_literals
from fpsim.data.number_spellings import FILLS, MISSING, plain_number, tidy
from fpsim.data.read_options import ReadOptions
from fpsim.errors import InputError, quoted
from fpsim.ieee.formats import BINARY64, Format, format_of_dtype

_ELLIPSIS = re.compile(r"\.\.\.|^\.\.$|[\u2026\u22ee\u22ef\u22f1]")
_NULLS = MISSING | {"<na>", "missing"}
_NOT_FLOATING = re.compile(r"u?int\d*|[<>|=]?[iu][1248]|long|short|bool_?|logical|object|any|real")
_SPELLINGS = {"f2": "float16", "f4": "float32", "f8": "float64", "halffloat": "float16"}
_SPELLINGS |= dict.fromkeys(("longdouble", "float128", "bigfloat"), "float64")  # The widest that arrays have.


class Line(NamedTuple):
    number: int
    text: str


def joined(lines: list[Line]) -> str:
    """The lines as one text, in which each keeps its number."""
    texts = {line.number: line.text for line in lines}
    return "\n".join(texts.get(number, "") for number in range(1, lines[-1].number + 1))


def is_value(cell: str) -> bool:
    """Whether a cell is a number, or stands for a missing one."""
    return plain_number(tidy(cell), ".") is not None or cell.lower() in _NULLS


def refuse_truncated(cell: str, where: str) -> None:
    if found := _ELLIPSIS.search(cell):
        raise InputError(
            f"{where}: the array was printed with {quoted(found[0])}, so it is truncated; save it as .npy or CSV"
        )


def literal(cell: str, where: str, missing: str | None) -> list[str]:
    """A cell as a list of one literal, or of none if it is missing and may be skipped."""
    number = plain_number(tidy(cell), ".") if "," not in cell else None
    if number is not None:
        return [number]
    refuse_truncated(cell, where)
    if cell.lower() not in _NULLS:
        raise InputError(f"{where}: {quoted(cell)} is not a number")
    if missing is None:
        raise InputError(f"{where}: a value is missing; settle it with --missing skip, zero or nan")
    return FILLS[missing]


def literals(cells: list[str], line: Line, missing: str | None) -> list[str]:
    return [number for cell in cells for number in literal(cell, f"line {line.number}", missing)]


def stated_format(name: str, line: int) -> Format | None:
    """The format of a type that a paste names, or None for a type such as an integer's, which has none."""
    plain = name.lower().lstrip("<>=")
    fmt = format_of_dtype(_SPELLINGS.get(plain, plain))
    if fmt is None and not _NOT_FLOATING.fullmatch(plain):
        raise InputError(f"line {line}: its type {quoted(name)} is not one that fpsim reads")
    return fmt


def check_shape(stated: tuple[int, ...], found: tuple[int, ...], line: int) -> None:
    """A paste that lost a line, or gained one, no longer has the shape that it states."""
    if stated != found:
        said, held = ("x".join(map(str, shape)) or "1" for shape in (stated, found))
        raise InputError(f"line {line}: it states {said} values, and holds {held}; paste the whole of one array")


def to_source(nested: Any, fmt: Format | None = None) -> Source:
    """Nested lists of literals, as values of the format that they were printed from."""
    try:
        array = np.array(nested, dtype=object)
    except ValueError:
        array = np.array([None])
    if not all(isinstance(item, str) for item in array.ravel().tolist()):
        raise InputError("its rows differ in length")
    source = from_literals(array)
    if fmt is None or fmt == BINARY64:
        # Few printers show all of binary64's digits, so the literals stay, to tell how many there were.
        return replace(source, format=fmt)
    values = source.store(fmt)
    return Source(values, fmt, Layout.of(values), private=True)


def matrix_source(rows: list[list[str]], fmt: Format | None, options: ReadOptions) -> Source:
    """Rows from a language in which a vector is a matrix of one row or one column."""
    one_row = len(rows) == 1 and not options.table
    one_column = all(len(row) <= 1 for row in rows) and not options.column_is_matrix
    if (one_row or one_column) and options.column is None:
        return to_source([number for row in rows for number in row], fmt)
    return to_source(rows, fmt)
