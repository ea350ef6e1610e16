"""The JSON file that `tables=` names.

It is an object with `"kind": "fpsim-tables"`, `"version": 1`, and a table under each of `rcp`, `rsqrt`, `sqrt`, `ex2`,
`lg2` and `sin`, which serves `cos` too. A table has:

- `index_bits`: how many top bits of the 23-bit fraction pick a row, 7 for `rcp` and else 6. The other bits are x.
- `rows`: `[c0, c1, c2]` for each. `rsqrt` and `sqrt` have 64 more rows, for odd exponents.
- `c0_shift`, `c1_shift`, `c1_sign`, `c2_sign`, `bias` and `weight`: the integers below. `weight` is at most 58.

A row's value is this, cut toward zero to 24 bits:

    ((c0 << c0_shift) + c1_sign * (c1 * x << c1_shift) + c2_sign * c2 * Q(x) + bias) / 2^weight

Q(x) is the square of a 17-bit x without its partial products below bit 19, and `rcp` uses Q(2x) >> 2. A row that is
more than 2^-16 from its function is refused as damaged. A fitted file has each `bias` inside its `c0`.

Where no quadratic gives all of a row's outputs, the row is a string of the raw outputs: the base64 of zlib's
compression of the differences between neighbouring bit patterns, as little-endian 32-bit words, in the order of x. A
raw row of `lg2` has the outputs in [1, 2), and then those in [0.5, 1).

To convert ptx-math, take the rows in its `src/ptxm/tables/`, with each function's shifts and bias. It has a bias as a
64-bit fraction of 2^-23, so `bias` is that number shifted right by 87 - `weight`.
"""

from __future__ import annotations

import base64
import json
import os
import zlib
from collections.abc import Mapping
from typing import Any

import numpy as np

from fpsim import files
from fpsim.array.containers import Array
from fpsim.errors import InputError, first_line, quoted, whole_number
from fpsim.gpu.approximate.tables import LAYOUTS, WEIGHT, Table, Tables, is_plausible

KIND = "fpsim-tables"
VERSION = 1
TABLES_FILE = files.json_kind(KIND)
# Room for a GPU none of whose rows fit.
_MOST_BYTES = 2**29
_LARGEST = 2**62


def as_tables(given: Any) -> Tables | None:
    """None or loaded tables as they are, or the tables in the file at a path."""
    if given is None or isinstance(given, Tables):
        return given
    path = os.fspath(given) if isinstance(given, os.PathLike) else given
    if not isinstance(path, str) or not path or "\0" in path:
        raise InputError(f"tables must be the path of a tables file, not {quoted(given)}")
    try:
        return Tables(_read(path), path)
    except InputError as error:
        raise InputError(files.plain_text(str(error))) from None


def _read(path: str) -> dict[str, Table]:
    data = files.read_bytes(os.path.expanduser(path), _MOST_BYTES)
    try:
        document = json.loads(data)
    except (ValueError, RecursionError) as error:
        raise InputError(f"{path} is not a tables file: it is not valid JSON: {first_line(error)}") from None
    if not isinstance(document, dict):
        raise InputError(f"{path} is not a tables file: it is not a JSON object")
    # The published coefficients come with no kind and no version.
    if document.get("kind", KIND) != KIND:
        raise InputError(f"{path} is not a tables file: its kind is {quoted(document['kind'])}")
    version = document.get("version", None if "kind" in document else VERSION)
    if type(version) is not int or version < 1:
        raise InputError(f"{path} is not a tables file: its format version is {quoted(version)}")
    if version > VERSION:
        raise InputError(
            f"{path} has format version {quoted(version)}, and this fpsim reads up to {VERSION}: upgrade it"
        )
    units = {}
    for name in LAYOUTS:
        if not isinstance(document.get(name), dict):
            raise InputError(f"{path} is not a tables file: it has no table for {name}")
        try:
            units[name] = _table(name, document[name])
        except InputError as error:
            raise InputError(f"{path} has a damaged table for {name}: {error}") from None
    return units


def _number(entry: Mapping[str, Any], key: str, low: int, high: int) -> int:
    if key not in entry:
        raise InputError(f"it has no {key}")
    return whole_number(key, entry[key], low, high)


def _sign(entry: Mapping[str, Any], key: str) -> int:
    if type(entry.get(key)) is not int or abs(entry[key]) != 1:
        raise InputError(f"{key} must be 1 or -1")
    return int(entry[key])


def _table(name: str, entry: Mapping[str, Any]) -> Table:
    layout = LAYOUTS[name]
    if entry.get("index_bits") != layout.index_bits:
        raise InputError(f"index_bits must be {layout.index_bits}")
    finer = WEIGHT - _number(entry, "weight", 0, WEIGHT)
    bias = _number(entry, "bias", -_LARGEST, _LARGEST)
    c0_shift, c1_shift = (_number(entry, key, 0, WEIGHT) for key in ("c0_shift", "c1_shift"))
    c1_sign, c2_sign = _sign(entry, "c1_sign"), _sign(entry, "c2_sign")
    rows = entry.get("rows")
    if not isinstance(rows, list) or len(rows) != layout.rows:
        found = f", not {len(rows)}" if isinstance(rows, list) else ""
        raise InputError(f"it must have a list of {layout.rows} rows{found}")
    coefficients = np.zeros((3, layout.rows), np.int64)
    raw = {}
    for number, row in enumerate(rows):
        if isinstance(row, str):
            raw[number] = _unpacked(row, number, (2 if name == "lg2" else 1) << layout.offset_bits)
            continue
        if not isinstance(row, list) or [type(each) for each in row] != [int] * 3:
            raise InputError(f"row {number} is not three whole numbers")
        terms = (row[0] << c0_shift) + bias, c1_sign * (row[1] << c1_shift), c2_sign * row[2]
        scaled = [term << finer for term in terms]
        if not is_plausible(layout, number, *scaled):
            raise InputError(f"row {number} is far from the function's values")
        coefficients[:, number] = scaled
    return Table(coefficients, raw)


def _packed(outputs: Array) -> str:
    """Neighbouring outputs are close, so it is their differences that are compressed."""
    steps = np.diff(outputs.view(np.uint32), prepend=np.uint32(0))
    return base64.b64encode(zlib.compress(steps.astype("<u4").tobytes())).decode()


def _unpacked(text: str, row: int, count: int) -> Array:
    stream = zlib.decompressobj()
    try:
        data = stream.decompress(base64.b64decode(text, validate=True), 4 * count + 1)
    except (ValueError, zlib.error):
        data = b""
    if len(data) != 4 * count or not stream.eof:
        raise InputError(f"row {row} is neither three whole numbers nor {count:,} raw outputs")
    return np.cumsum(np.frombuffer(data, "<u4"), dtype=np.uint32).view(np.float32)


def write_tables(path: files.StrPath, units: Mapping[str, Table], source: str) -> None:
    """Save tables, with a note of the `source` of their outputs."""
    document: dict[str, Any] = {"kind": KIND, "version": VERSION, "source": source}
    for name, layout in LAYOUTS.items():
        table = units[name]
        rows = table.coefficients.T.tolist()
        for number, outputs in table.raw.items():
            rows[number] = _packed(outputs)
        constants = {"weight": WEIGHT, "c0_shift": 0, "c1_shift": 0, "c1_sign": 1, "c2_sign": 1, "bias": 0}
        document[name] = {"index_bits": layout.index_bits, **constants, "rows": rows}
    files.write_text(path, json.dumps(document, separators=(",", ":")) + "\n", TABLES_FILE)
