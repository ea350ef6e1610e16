"""What every reader is given, `ReadOptions`, and what it returns, `Loaded`."""

from __future__ import annotations

from dataclasses import dataclass
from typing import NamedTuple

from fpsim.array.intake.sources import Source


@dataclass(frozen=True)
class ReadOptions:
    """The command line's reading options.

    `table` asks for every column, as a matrix. With `vector` too, a single column of text is a vector instead.
    """

    column: str | None = None
    key: str | None = None
    raw: str | None = None
    delimiter: str | None = None
    decimal: str | None = None
    missing: str | None = None
    comments: str | None = None
    skip_rows: int | None = None
    skip_footer: int | None = None
    table: bool = False
    vector: bool = False

    @property
    def column_is_matrix(self) -> bool:
        return self.table and not self.vector

    def unskipped(self, lines: list[str]) -> list[str]:
        """The lines, with those that are skipped left blank, so that each keeps its number."""
        kept = range(self.skip_rows or 0, len(lines) - (self.skip_footer or 0))
        return [line if i in kept else "" for i, line in enumerate(lines)]


class Loaded(NamedTuple):
    """A file's numbers, and notes on what was chosen or left out to get them."""

    source: Source
    notes: tuple[str, ...] = ()
    binary: bool = False
