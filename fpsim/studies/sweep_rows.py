"""The rows of a sweep: what one specifies, how it is measured, and how they are kept in a CSV file."""

from __future__ import annotations

import csv
import hashlib
import io
import itertools
import json
import re
from collections.abc import Callable, Iterable
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from fpsim import files, limits
from fpsim.array.containers import Array
from fpsim.array.sources import Layout, Source
from fpsim.compute.reductions import reduction
from fpsim.compute.result import Result, operation_of, result_of, solve
from fpsim.data.generators import Generated
from fpsim.errors import InputError
from fpsim.gpu.devices import WARP, Device
from fpsim.ieee.arithmetic import Arithmetic
from fpsim.ieee.formats import Format
from fpsim.orders.base import Order
from fpsim.orders.registry import as_order
from fpsim.studies.fingerprints import fingerprint
from fpsim.studies.own_orders import NOT_A_SUM, total_of, why_not_a_sum
from fpsim.trees.tree import Tree

SweepRow = dict[str, Any]
# The columns that say which run a row is, and then those that it measured.
KEY_COLUMNS: dict[str, Any] = {
    "n": int,
    "order": str,
    "seed": int,
    "format": str,
    "rounding": str,
    "data": str,
    "data_seed": int,
    "op": str,
    "storage": str,
    "device": str,
    "variant": str,
}
COLUMNS: dict[str, Any] = {
    **KEY_COLUMNS,
    "bits": str,
    "value": float,
    "error": float,
    "ulps": float,
    "forward_error": float,
    "backward_error": float,
    "condition": float,
    "magnitude": float,
    "bound": float,
    "running_bound": float,
    "probabilistic_bound": float,
    "bound_notes": str,
}
# Starts the mark of a function that has no fingerprint. A number follows, which no earlier sweep in the file used.
UNIDENTIFIED = "#unidentified-"
_FORMULA_STARTS = ("=", "+", "-", "@", "'")
# Far below the size of a cell that `csv` refuses to read back.
_LONGEST_NAME = 1000
# A function whose relative error is smaller has shown that it is a sum, and is not called again to check.
_SUSPICIOUS_ERROR = 1e-3


def _hashed(document: dict[str, Any]) -> str:
    return f"#{hashlib.sha256(json.dumps(document).encode()).hexdigest()[:8]}"


def _mark(order: Any) -> str | None:
    """What an order's name leaves unsaid: nothing, a hash, or None if that cannot be known."""
    if isinstance(order, Order) and isinstance(order.spec, Tree):
        return _hashed(order.spec.to_dict())
    with suppress(InputError):
        if isinstance(order, Order) and as_order(str(order)) == order:
            return ""
    found = fingerprint(order)
    return None if found is None else f"#{found}"


def marks_of(orders: list[Any], saved: list[SweepRow]) -> dict[int, str]:
    """By its id, the mark that sets each order apart from others of its name, here and in the `saved` rows."""
    taken = {word for row in saved for word in row["variant"].split()}
    unused = (mark for k in itertools.count(1) if (mark := f"{UNIDENTIFIED}{k}") not in taken)
    found = {id(order): _mark(order) for order in orders}
    return {key: next(unused) if mark is None else mark for key, mark in found.items()}


def not_a_sum_note(rows: list[SweepRow]) -> str | None:
    """The note that the function behind a series is not a sum, if any of its rows has one."""
    return next((row["bound_notes"] for row in rows if row["bound_notes"].startswith(NOT_A_SUM)), None)


@dataclass(frozen=True)
class SweepCase:
    """One run, as a specification small enough to send anywhere."""

    n: int
    order: Order | Callable[..., Any]
    seed: int
    arithmetic: Arithmetic
    data: str
    data_seed: int
    op: str
    storage: Format
    device: Device
    mark: str = ""

    def _variant(self) -> str:
        """What else sets this run apart, so that a resumed sweep reuses no row of an edited function or tree."""
        parts = str(self.arithmetic).split(", ")[2:]
        if not self.device.preset:
            fields = self.device.to_dict()
            # Saved sweeps identify a device with the default warps by its other fields alone.
            if fields["warp_size"] == WARP:
                del fields["warp_size"]
            parts.append(_hashed(fields))
        return " ".join([*parts, self.mark] if self.mark else parts)

    def _name(self) -> str:
        if isinstance(self.order, Order):
            return str(self.order)
        return str(getattr(self.order, "__name__", type(self.order).__name__))[:_LONGEST_NAME]

    def key(self) -> tuple[Any, ...]:
        """The row's KEY_COLUMNS."""
        fmt = self.arithmetic.format.spelling
        rounding = self.arithmetic.rounding
        rest = self.op, self.storage.spelling, str(self.device), self._variant()
        cells = self.n, self._name(), self.seed, fmt, rounding, self.data, self.data_seed, *rest
        return tuple(files.plain_text(cell) if isinstance(cell, str) else cell for cell in cells)

    def result(self, values: Array) -> Result:
        source = Source(values, self.storage, Layout.of(values), private=True)
        options: dict[str, Any] = {
            "op": self.op,
            "arithmetic": self.arithmetic,
            "storage": self.storage,
            "device": self.device,
        }
        if isinstance(self.order, Order):
            return solve(reduction(source, order=self.order, **options), self.seed)
        problem = reduction(source, **options)
        total = total_of(self.order, source, self.arithmetic, self.seed)
        rounded = total.store(self.arithmetic.format).reshape(())
        return result_of(problem, self.seed, problem.round_result(rounded, self.seed), [])


def _note_on_function(case: SweepCase, forward_error: float, checked: dict[Any, str | None]) -> str:
    """`checked` remembers the functions already checked, each at a size and in an arithmetic."""
    note = None
    if callable(case.order) and not forward_error < _SUSPICIOUS_ERROR:
        key = id(case.order), case.n, case.arithmetic
        if key not in checked:
            checked[key] = why_not_a_sum(case.order, case.n, case.arithmetic)
        note = checked[key]
    return note or "a function of your own has no bound"


def _measure(case: SweepCase, values: Array, checked: dict[Any, str | None]) -> SweepRow:
    result = case.result(values)
    with np.errstate(all="ignore"):
        forward = float(np.abs(result.error) / np.abs(operation_of(result).exact.floats())) if result.error else 0.0
    bounds: list[Any]
    if isinstance(case.order, Order):
        named = {name: getattr(result.bounds, name) for name in ("worst_case", "running", "probabilistic")}
        bounds = [bound.value for bound in named.values()]
        bounds.append("; ".join(f"{name}: {bound.fails}" for name, bound in named.items() if bound.fails))
    else:
        bounds = [None, None, None, _note_on_function(case, forward, checked)]
    measured = result.format.hex(result.bits), float(result.value), result.error, result.ulps, forward
    fields = *case.key(), *measured, result.backward_error, result.condition, result.magnitude, *bounds
    return dict(zip(COLUMNS, fields, strict=True))


def measure(cases: list[SweepCase]) -> list[SweepRow]:
    """The rows of some cases. Neighbours with the same data share it."""
    rows = []
    made = None
    values = np.empty(0)
    checked: dict[Any, str | None] = {}
    for case in cases:
        if made != (made := Generated(case.data, (case.n,), case.storage, case.data_seed, case.arithmetic.saturate)):
            values = made.values()
        rows.append(_measure(case, values, checked))
    return rows


def key_of(row: SweepRow) -> tuple[Any, ...]:
    return tuple(row[column] for column in KEY_COLUMNS)


def _inert(text: str) -> str:
    plain = files.plain_text(text)
    return f"'{plain}" if plain.lstrip().startswith(_FORMULA_STARTS) else plain


def write_rows(path: files.StrPath, rows: Iterable[SweepRow]) -> None:
    """Replace a CSV file. Text that a spreadsheet would run as a formula gets an apostrophe in front."""
    text = io.StringIO()
    writer = csv.writer(text, lineterminator="\n")
    writer.writerow(COLUMNS)
    for row in rows:
        writer.writerow(_inert(x) if isinstance(x, str) else x for x in row.values())
    files.write_text(path, text.getvalue())


def _cell(text: str, kind: Any) -> Any:
    if kind is str:
        return files.plain_text(text.removeprefix("'"))
    return None if kind is float and not text else kind(text)


def read_rows(path: files.StrPath) -> list[SweepRow]:
    """The rows that an earlier sweep left in a file. Any other file is refused, so that it is not overwritten."""
    if not Path(path).is_file():
        return []
    data = files.read_bytes(path, 4 * limits.TEXT_BYTES)
    try:
        contents = data.decode("utf-8-sig")
        if contents.startswith(",".join(COLUMNS) + "\n"):
            # Lines end in a line feed, so a lone carriage return is part of a name that version 0.1.0 left unquoted.
            contents = re.sub(r"\r(?!\n)", r"\\r", contents)
        lines = [cells for cells in csv.reader(io.StringIO(contents, newline="")) if cells]
        if lines and lines[0] != list(COLUMNS):
            raise ValueError
        if not data.endswith(b"\n") and len(lines[-1:] and lines[-1]) < len(COLUMNS):
            del lines[-1:]  # A copy that was cut off in its last row.
        return [
            {name: _cell(text, COLUMNS[name]) for name, text in zip(COLUMNS, cells, strict=True)} for cells in lines[1:]
        ]
    except (ValueError, csv.Error):
        raise InputError(f"{path} exists and is not a sweep's CSV file; choose another name or remove it") from None
