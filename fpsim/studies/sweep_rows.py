"""The rows of a sweep: what one specifies, how it is measured, and how they are kept in a CSV file."""

from __future__ import annotations

import csv
import hashlib
import io
import json
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from fpsim import files, limits
from fpsim.array.adapters import as_source
from fpsim.array.containers import Array
from fpsim.array.sources import Layout, Source
from fpsim.compute.reductions import reduction
from fpsim.compute.result import Result, solve
from fpsim.compute.simulated_array import asarray
from fpsim.data.generators import Generated
from fpsim.errors import InputError
from fpsim.gpu.devices import Device
from fpsim.ieee.arithmetic import Arithmetic
from fpsim.ieee.formats import Format
from fpsim.orders.base import Order
from fpsim.orders.replay import TreeOrder

Row = dict[str, Any]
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
_FORMULA_STARTS = ("=", "+", "-", "@", "\t", "\r", "'")


def _code_text(code: Any) -> str:
    constants = [
        _code_text(c) if hasattr(c, "co_code") else repr(sorted(map(repr, c)) if isinstance(c, frozenset) else c)
        for c in code.co_consts
    ]
    return repr((code.co_code, code.co_names, constants))


@dataclass(frozen=True)
class Case:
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

    def _variant(self) -> str:
        """What else sets this run apart, so that a resumed sweep reuses no row of an edited function or tree."""
        parts = str(self.arithmetic).split(", ")[2:]
        unnamed = [] if self.device.preset else [json.dumps(self.device.to_dict())]
        if isinstance(self.order, TreeOrder):
            unnamed.append(json.dumps(self.order.tree.to_dict()))
        elif hasattr(self.order, "__code__"):
            unnamed.append(_code_text(self.order.__code__))
        return " ".join(parts + [f"#{hashlib.sha256(text.encode()).hexdigest()[:8]}" for text in unnamed])

    def key(self) -> tuple[Any, ...]:
        """The row's KEY_COLUMNS."""
        order = (
            str(self.order)
            if isinstance(self.order, Order)
            else getattr(self.order, "__name__", type(self.order).__name__)
        )
        fmt, rounding = self.arithmetic.format.spelling, self.arithmetic.rounding
        rest = self.op, self.storage.spelling, self.device.name, self._variant()
        return self.n, order, self.seed, fmt, rounding, self.data, self.data_seed, *rest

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
        total = as_source(self.order(asarray(source, arithmetic=self.arithmetic, seed=self.seed)))
        if total.values.size != 1:
            raise InputError(f"an order of your own must return one number, not an array of shape {total.values.shape}")
        rounded = total.store(self.arithmetic.format).reshape(())
        return Result._of(problem, self.seed, problem.conclude(rounded, self.seed), [])


def _measure(case: Case, values: Array) -> Row:
    result = case.result(values)
    with np.errstate(all="ignore"):
        forward = float(np.abs(result.error) / np.abs(result._problem.exact.floats())) if result.error else 0.0
    bounds: list[Any] = [None, None, None, "a function of your own has no bound"]
    if isinstance(case.order, Order):
        named = {name: getattr(result.bounds, name) for name in ("worst_case", "running", "probabilistic")}
        bounds = [bound.value for bound in named.values()]
        bounds.append("; ".join(f"{name}: {bound.fails}" for name, bound in named.items() if bound.fails))
    measured = result.format.hex(result.bits), float(result.value), result.error, result.ulps, forward
    fields = *case.key(), *measured, result.backward_error, result.condition, result.magnitude, *bounds
    return dict(zip(COLUMNS, fields, strict=True))


def measure(cases: list[Case]) -> list[Row]:
    """The rows of some cases. Neighbours with the same data share it."""
    rows, made, values = [], None, np.empty(0)
    for case in cases:
        if made != (made := Generated(case.data, (case.n,), case.storage, case.data_seed, case.arithmetic.saturate)):
            values = made.values()
        rows.append(_measure(case, values))
    return rows


def key_of(row: Row) -> tuple[Any, ...]:
    return tuple(row[column] for column in KEY_COLUMNS)


def write_rows(path: files.StrPath, rows: Iterable[Row]) -> None:
    """Replace a CSV file. Text that a spreadsheet would run as a formula gets an apostrophe in front."""
    text = io.StringIO()
    writer = csv.writer(text, lineterminator="\n")
    writer.writerow(COLUMNS)
    for row in rows:
        writer.writerow(f"'{x}" if isinstance(x, str) and x.startswith(_FORMULA_STARTS) else x for x in row.values())
    files.write_text(path, text.getvalue())


def _cell(text: str, kind: Any) -> Any:
    if kind is str:
        return text.removeprefix("'")
    return None if kind is float and not text else kind(text)


def read_rows(path: files.StrPath) -> list[Row]:
    """The rows that an earlier sweep left in a file. Any other file is refused, so that it is not overwritten."""
    if not Path(path).is_file():
        return []
    data = files.read_bytes(path, 4 * limits.TEXT_BYTES)
    try:
        lines = [cells for cells in csv.reader(io.StringIO(data.decode("utf-8-sig"), newline="")) if cells]
        if lines and lines[0] != list(COLUMNS):
            raise ValueError
        if not data.endswith(b"\n") and len(lines[-1:] and lines[-1]) < len(COLUMNS):
            del lines[-1:]  # A copy that was cut off in its last row.
        return [
            {name: _cell(text, COLUMNS[name]) for name, text in zip(COLUMNS, cells, strict=True)} for cells in lines[1:]
        ]
    except (ValueError, csv.Error):
        raise InputError(f"{path} exists and is not a sweep's CSV file; choose another name or remove it") from None
