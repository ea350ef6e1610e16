"""What every report is built from: numbers, wrapped paragraphs, labelled lines and tables."""

from __future__ import annotations

import math
import textwrap
from collections.abc import Iterable, Sequence
from fractions import Fraction
from typing import Any

from fpsim.ieee.decimals import approximate

WIDTH = 100


def number(value: Any, digits: int = 3, signed: bool = False) -> str:
    """A number to a few significant digits, or "-" for None."""
    if value is None:
        return "-"
    if isinstance(value, Fraction) and value and not 1e-300 < abs(value) < 1e300:
        return ("+" if signed and value > 0 else "") + approximate(value, digits)
    value, sign = float(value), "+" if signed and value and value == value else ""
    if 10**digits - 0.5 <= abs(value) < 10 ** max(digits, 6):
        return f"{value:{sign},.0f}"
    return f"{value + 0.0:{sign}.{digits}g}"


def plural(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


def listed(items: Sequence[str]) -> str:
    """Such as "a, b and c"."""
    return " and ".join(filter(None, (", ".join(items[:-1]), *items[-1:])))


def extents(sizes: Iterable[int]) -> str:
    return " x ".join(f"{size:,}" for size in sizes) or "1"


def duration(seconds: float | None) -> str:
    if seconds is None:
        return "-"
    power = min(max(math.floor(math.log10(seconds) / 3), -2), 0)
    return f"{number(seconds / 1000**power)} {('s', 'ms', 'us')[-power]}"


def elided(text: str, width: int) -> str:
    """Long text with its middle cut out."""
    return text if len(text) <= width else f"{text[: width - 18]}...{text[-15:]}"


def labelled(rows: Iterable[tuple[str, str]]) -> list[str]:
    """Lines with their labels in one column, wrapped to the report's width."""
    rows = list(rows)
    width = max((len(label) for label, _ in rows), default=0) + 2
    lines = []
    for label, text in rows:
        first, rest = "  " + label.ljust(width), " " * (width + 2)
        lines += textwrap.wrap(text, WIDTH, initial_indent=first, subsequent_indent=rest, break_on_hyphens=False)
    return lines


def table(rows: Sequence[Sequence[str]], align: str = "", indent: str = "  ") -> list[str]:
    """Aligned columns. `align` has "r" for each column that is set to the right."""
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    pads = [str.rjust if side == "r" else str.ljust for side in align.ljust(len(widths))]
    padded = ((pad(cell, width) for cell, pad, width in zip(row, pads, widths, strict=True)) for row in rows)
    return [(indent + "  ".join(cells)).rstrip() for cells in padded]


def first_rows(rows: Sequence[Sequence[str]], most: int, where: str = ", which --json lists") -> list[str]:
    """A table that stops after `most` rows, and says `where` the rest are."""
    more = [f"  and {len(rows) - most:,} more{where}"] if len(rows) > most else []
    return [*table(rows[:most]), *more]


def paragraph(text: str, indent: str = "") -> list[str]:
    return textwrap.wrap(text, WIDTH, initial_indent=indent, subsequent_indent=indent, break_on_hyphens=False)


def combined_json(documents: Sequence[dict[str, Any]]) -> dict[str, Any]:
    """The first result's JSON, with every result's under "results" when there are several."""
    return documents[0] if len(documents) == 1 else {**documents[0], "results": documents}
