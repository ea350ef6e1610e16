"""Choose which of a table's columns to read, and parse their cells. A cell that is no number is an error."""

from __future__ import annotations

import re

import numpy as np

from fpsim import limits
from fpsim.array.intake.sources import Layout, Source, from_literals
from fpsim.data.number_spellings import FILLS, MISSING, decimal_mark, is_number, plain_number
from fpsim.data.read_options import Loaded, ReadOptions
from fpsim.data.tables.ambiguities import (
    check_ambiguous_rows,
    check_label_columns,
    check_unread_cells,
    check_whole_cells,
    may_be_names,
)
from fpsim.data.tables.headers import TOP_ROWS, Table
from fpsim.data.tables.row_labels import counts_rows
from fpsim.errors import InputError, quoted

# An amount with a currency sign or a per cent, which is no number but is surely a numeric column.
_AMOUNT = re.compile(r"[-+(]?[$\u00a3\u20ac] ?-?[0-9].*|-?[0-9][0-9., ]*[%$\u00a3\u20ac]")
_UNSIGNED = re.compile(r"[0-9][0-9.eE+-]*")


def _name_key(name: str) -> str:
    return re.sub(r"[\s_-]+", "", name).casefold()


def choose_column(names: list[str], width: int, column: str) -> int:
    """The column with this name, in any case and spacing, or else with this number, counted from 0."""
    for key in (str, _name_key):
        matches = [j for j, name in enumerate(names) if key(name) == key(column)]
        if len(matches) > 1:
            raise InputError(
                f"columns {matches[0]} and {matches[1]} are both named {quoted(column)}; give --column a number"
            )
        if matches:
            return matches[0]
    if re.fullmatch(r"-?[0-9]{1,9}", column) and -width <= int(column) < width:
        return int(column) % width
    known = ", ".join(quoted(name) for name in names[:12]) if names else f"numbered 0 to {width - 1}"
    if not names and not column.lstrip("-").isdigit():
        known += "; if there is a title above the header, use --skip-rows"
    raise InputError(f"it has no column {quoted(column)}; its columns are {known}")


def _label(table: Table, j: int) -> str:
    return quoted(table.names[j]) if j < len(table.names) and table.names[j] else str(j)


def _comma_hint(table: Table) -> str:
    cells = table.rows[0].cells
    unclear = table.delimiter == "," and not table.names and all(map(_UNSIGNED.fullmatch, cells[1:]))
    return ", or --decimal comma or --delimiter none if the commas are inside the numbers" if unclear else ""


def _numeric(cell: str) -> bool:
    return is_number(cell) or _AMOUNT.fullmatch(cell) is not None


def chosen_columns(table: Table, options: ReadOptions) -> list[int] | None:
    """The columns to read, or None for every cell in reading order."""
    rows = table.rows
    width = max(len(row.cells) for row in rows)
    everything = options.column is not None and options.column.lower() == "all" and "all" not in table.names
    if options.column is None or everything:
        check_whole_cells(table)
    if not everything or table.names:
        _check_rows(table)
    if options.column is not None and not everything:
        return [choose_column(table.names, width, options.column)]
    numeric = [j for j in range(width) if any(_numeric(row.cell(j)) for row in rows)]
    if everything and not table.names and len({len(row.cells) for row in rows}) > 1:
        if not options.table:
            return None
        _check_rows(table)
    if numeric and numeric[-1] < table.label_columns:
        raise InputError(
            f"line {rows[0].line}: its only numbers are the rows' labels; to read them, give --column {numeric[0]}"
        )
    numeric = [j for j in numeric if j >= table.label_columns]
    if len(numeric) == 1 or everything or options.table:
        check_unread_cells(table, numeric)
        if options.skip_rows is None:
            check_label_columns(table, numeric)
        return numeric
    joined = ",".join(rows[0].cells)
    if len(rows) == 1 and not table.names and not (table.delimiter == "," and is_number(joined)):
        return None
    listed = ", ".join(_label(table, j) for j in numeric[:12])
    every = ", take them all with --column all"
    if numeric[:1] == [0] and counts_rows([row.cells for row in rows]):
        every = " (the first looks like row numbers)"
    raise InputError(
        f"line {rows[0].line}: there are {len(numeric)} numeric columns ({listed}); "
        f"pick one with --column{every}{_comma_hint(table)}"
    )


def _check_rows(table: Table) -> None:
    """A row of another width would put its cells under the wrong columns."""
    width = len(table.names or table.rows[0].cells)
    if table.names and table.delimiter == " ":
        width = len(table.rows[0].cells)
    hint = "check --delimiter and --decimal" + ("" if table.names else ", or read every cell with --column all")
    for row in table.rows:
        if any(row.cells[width:]) or (table.delimiter == " " and len(row.cells) < width):
            raise InputError(f"line {row.line} has {len(row.cells)} cells, not {width}; {hint}")


def clean_column(text: str) -> Source | None:
    """The usual file, one plain number a line, at the speed of `float`."""
    if not text.isascii() or any(character in text for character in "_,"):
        return None
    if (" " in text or "\t" in text) and re.search(r"\S[ \t]+\S", text):
        return None
    if not (cells := text.split()) or max(map(len, cells)) > 400:
        return None
    try:
        values = np.fromiter(map(float, cells), np.float64, len(cells))
    except ValueError:
        return None
    if may_be_names(cells[:1], [[cell] for cell in cells[1:TOP_ROWS]]):
        return None
    return Source(values, None, Layout.of(values), np.array(cells, dtype=object), private=True)


def read_columns(table: Table, options: ReadOptions) -> Loaded:
    """One column, or with `options.table` a matrix. What is ambiguous is an error that names the line."""
    columns = chosen_columns(table, options)
    if columns is None:
        used = [(row.line, cell) for row in table.rows for cell in (row.cells if row.cells[-1] else row.cells[:-1])]
    else:
        check_ambiguous_rows(table, columns, options)
        used = [(row.line, row.cells[j] if j < len(row.cells) else "") for row in table.rows for j in columns]
    limits.check("elements", len(used), limits.ELEMENTS)
    everywhere = ((row.line, cell) for row in table.rows for cell in row.cells)
    stated = {"point": ".", "comma": ","}.get(options.decimal or "")
    mark = stated or decimal_mark(everywhere, used, table.delimiter == ";")
    matrix = columns is not None and (options.column_is_matrix or len(columns) > 1)
    literals = []
    absent = 0
    for position, (line, cell) in enumerate(used):
        literal = plain_number(cell, mark)
        if literal is None:
            where = f"line {line}"
            if columns and len(table.rows[0].cells) > 1:
                where += f", column {_label(table, columns[position % len(columns)])}"
            if cell.lower() not in MISSING:
                # Skipping a line that holds other numbers would lose them.
                first = table.rows[0]
                alone = line == first.line and len(re.findall(r"[0-9][0-9.,]*", " ".join(first.cells))) < 2
                hint = "; if that line is not data, use --skip-rows" if alone else ""
                raise InputError(f"{where}: {quoted(cell)} is not a number{hint}")
            if options.missing is None or (options.missing == "skip" and matrix):
                choices = "zero or nan" if matrix else "skip, zero or nan"
                raise InputError(
                    f"{where}: the cell is {quoted(cell) if cell else 'empty'}; settle it with --missing {choices}"
                )
            absent += 1
            literals += FILLS[options.missing]
        else:
            literals.append(literal)
    notes = []
    if columns and len(columns) < max(sum(map(bool, table.rows[0].cells)), len(table.names)):
        notes.append(f"column{'s' * (len(columns) > 1)} {', '.join(_label(table, j) for j in columns[:6])}")
    if table.skipped:
        last = table.skipped[-1]
        notes.append(f"below {quoted(', '.join(filter(None, last.cells)), 30)} on line {last.line}")
    if mark == ",":
        notes.append("decimal commas")
    if absent:
        notes.append(f"{absent:,} missing: {options.missing}")
    array = np.array(literals, dtype=object)
    return Loaded(from_literals(array.reshape(len(table.rows), -1) if matrix else array), tuple(notes))
