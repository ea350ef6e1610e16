"""Numbers as people and spreadsheets spell them: `1.234,5`, `1 200`, `1.5D+03`, a Unicode minus.

Each becomes a plain literal, which stays text so that it is rounded only once, straight into the storage format.
"""

from __future__ import annotations

import re
from collections.abc import Iterable

from fpsim.errors import InputError, quoted
from fpsim.ieee.literals import DECIMAL, HEXADECIMAL

MISSING = frozenset(("", "na", "n/a", "#n/a", "null", "none", "-", "--", "?"))
# What each choice of --missing puts in a missing cell's place.
FILLS = {"zero": ["0"], "nan": ["nan"], "skip": []}
_SIGNS = str.maketrans({"\u2212": "-", "\u2013": "-", "\uff0d": "-", "\u00a0": " ", "\u202f": " ", "\u2009": " "})
_SIGNS |= {0xFF00 + code - 0x20: chr(code) for code in b"0123456789.+"}  # Full-width digits.
_PLAIN = re.compile(rf"[+-]?(?:{DECIMAL}|inf|infinity|nan|{HEXADECIMAL}|[0-9]+/0*[1-9][0-9]*)", re.IGNORECASE)
_FORTRAN = re.compile(r"(?<=[0-9.,])[dD](?=[+-]?[0-9]+$)")
_SPACED = re.compile(r"[+-]?[1-9][0-9]{0,2}(?:[ '\u2019][0-9]{3})+(?:[.,][0-9]+)?")
_GROUPED = {
    ".": re.compile(r"[+-]?[1-9][0-9]{0,2}(?:,[0-9]{3})+(?:\.[0-9]*)?"),
    ",": re.compile(r"[+-]?[1-9][0-9]{0,2}(?:\.[0-9]{3})+(?:,[0-9]*)?"),
}


def tidy(cell: str) -> str:
    """A cell without its padding, with an ASCII minus, an E for a D exponent, and no spaces between thousands."""
    if _PLAIN.fullmatch(cell):
        return cell
    cell = cell.translate(_SIGNS).strip().replace("\u221e", "inf")
    if _SPACED.fullmatch(cell):
        return re.sub(r"[ '\u2019]", "", cell)
    return cell if "x" in cell.lower() else _FORTRAN.sub("e", cell)


def plain_number(cell: str, mark: str) -> str | None:
    """A tidy cell as a plain literal, if it is a number when `mark` is the decimal mark."""
    other = "," if mark == "." else "."
    if other in cell:
        if not _GROUPED[mark].fullmatch(cell):
            return None
        cell = cell.replace(other, "")
    cell = cell.replace(",", ".")
    return cell if _PLAIN.fullmatch(cell) else None


def is_number(cell: str) -> bool:
    """Whether a tidy cell is a number under either decimal mark."""
    return plain_number(cell, ".") is not None or plain_number(cell, ",") is not None


def decimal_mark(cells: Iterable[tuple[int, str]], used: list[tuple[int, str]], semicolons: bool) -> str:
    """The decimal mark that a file's (line, cell) pairs show, or an error if the `used` ones could go either way.

    A point is taken for granted, except between `semicolons`, which go with decimal commas.
    """
    shown: dict[str, tuple[int, str]] = {}
    grouping_shown = False
    for line, cell in cells:
        if "," in cell or ("." in cell and "." not in shown):
            marks = [mark for mark in ".," if plain_number(cell, mark) is not None]
            if len(marks) == 1:
                shown.setdefault(marks[0], (line, cell))
                grouping_shown |= "." in cell and "," in cell
    mark = "," if list(shown) == [","] else "."
    settled = len(shown) == 1 and (mark == "." or grouping_shown)
    for line, cell in () if settled else used:
        ambiguous = ("," if mark == "." else ".") in cell or (semicolons and not shown and "." in cell)
        if ambiguous and is_number(cell):
            cause = f"{quoted(cell)} could have a decimal mark or a thousands separator"
            if len(shown) == 2:
                (point_line, point), (line, comma) = shown["."], shown[","]
                cause = f"{quoted(comma)} has a decimal comma, but {quoted(point)} on line {point_line} has a point"
            raise InputError(f"line {line}: {cause}; settle it with --decimal comma or --decimal point")
    return mark
