"""Numbers in brackets: JSON, and arrays pasted from NumPy, PyTorch or JAX. Nothing is evaluated."""

from __future__ import annotations

import json
import re
from dataclasses import replace
from typing import Any

import numpy as np

from fpsim.array.sources import Layout, Source, from_literals
from fpsim.data.binary import choose_key
from fpsim.data.cells import FILLS, MISSING, reading, tidy
from fpsim.data.options import Loaded, ReadOptions
from fpsim.data.tables import choose_column
from fpsim.errors import InputError, quoted
from fpsim.ieee.formats import format_of_dtype

OPENING = re.compile(
    r"\s*(?:\w+\s*=\s*|Out ?\[\d+\]:\s*|Parameter containing:\s*)?"
    r"(?P<call>[\w.]*(?:[aA]rray|tensor|matrix)\s*\(\s*)?(?P<bracket>\[)"
)
_SCALAR_CALL = re.compile(r"(?:(?:np|numpy)\.\w+|tensor)\(([^()\[\],]*)\)")
_TOKEN = re.compile(r"[\[\],]|[^\s\[\],]+")
_DEEPEST = 32


def _line(text: str, position: int) -> int:
    return text.count("\n", 0, position) + 1


def _literal(cell: str, where: str, missing: str | None) -> list[str]:
    """A cell as a list of one literal, or of none if it is missing and may be skipped."""
    literal = reading(tidy(cell), ".") if "," not in cell else None
    if literal is not None:
        return [literal]
    if cell.lower() not in MISSING:
        raise InputError(f"{where}: {quoted(cell)} is not a number")
    if missing is None:
        raise InputError(f"{where}: a value is missing; settle it with --missing skip, zero or nan")
    return FILLS[missing]


def _source(nested: list[Any]) -> Source:
    try:
        array = np.array(nested, dtype=object)
    except ValueError:
        array = np.array([None])
    if not all(isinstance(item, str) for item in array.ravel().tolist()):
        raise InputError("its rows differ in length")
    return from_literals(array)


def read_brackets(text: str, options: ReadOptions) -> Loaded:
    """A nested list, with or without commas and an `array(...)` or `tensor(...)` around it."""
    text = _SCALAR_CALL.sub(r"\1", text)
    opening = OPENING.match(text)
    assert opening is not None
    stack: list[list[Any]] = [[]]
    previous, line, counted = "", 1, 0
    for token in _TOKEN.finditer(text, opening.start("bracket")):
        item = token[0]
        line, counted = line + text.count("\n", counted, token.start()), token.start()
        if item == "[":
            if len(stack) > _DEEPEST:
                raise InputError(f"line {line}: the brackets nest more than {_DEEPEST} deep")
            stack.append([])
        elif item == "]":
            stack[-2].append(stack[-1])
            stack.pop()
            if len(stack) == 1:
                break
        elif "..." in item or "\u2026" in item:
            raise InputError(
                f"line {line}: the array was printed with '...', so it is truncated; save it with numpy.save"
            )
        elif item != "," or previous in (",", "["):
            stack[-1] += _literal(item.strip("\"',"), f"line {line}", options.missing)
        previous = item
    else:
        raise InputError(f"line {line}: a bracket is never closed")
    rest = text[token.end() :]
    if not re.fullmatch(r"\s*(?:,[^\[\]]*)?\)\s*" if opening["call"] else r"\s*", rest):
        raise InputError(
            f"line {_line(text, len(text) - len(rest.lstrip()))}: unexpected {quoted(rest.strip())} after the array"
        )
    source = _source(stack[0][0])
    stated = re.search(r"dtype\s*=\s*(?:dtype\()?['\"]?(?:\w+\.)?(\w+)", rest)
    if stated and (fmt := format_of_dtype(stated[1])) is not None:
        values = source.store(fmt)
        source = Source(values, fmt, Layout.of(values), private=True)
    return Loaded(source)


def _numbers(item: Any, path: str, missing: str | None, depth: int = 0) -> list[Any]:
    if not isinstance(item, list):
        return _literal("" if item is None else item if isinstance(item, str) else json.dumps(item), path, missing)
    if depth > _DEEPEST:
        raise InputError(f"the brackets nest more than {_DEEPEST} deep")
    return [[x for i, part in enumerate(item) for x in _numbers(part, f"{path}[{i}]", missing, depth + 1)]]


def read_json_objects(text: str, options: ReadOptions) -> Loaded:
    """An object of arrays, picked by `key`, or an array of records, picked by `column`."""
    try:
        document = json.loads(text, parse_float=str, parse_int=str, parse_constant=str)
    except json.JSONDecodeError as error:
        raise InputError(f"line {error.lineno}: it is not valid JSON ({error.msg})") from None
    except RecursionError:
        raise InputError(f"the brackets nest more than {_DEEPEST} deep") from None
    path = "item "
    if isinstance(document, dict):
        key = choose_key(
            (name for name, value in document.items() if isinstance(value, list)), options.key or options.column
        )
        document, path = document[key], quoted(key)
        options = replace(options, column=options.column if options.key else None)
    if document and all(isinstance(record, dict) for record in document):
        names = list(dict.fromkeys(name for record in document for name in record))
        if options.column is None and len(names) != 1:
            raise InputError(
                f"its records have the fields {', '.join(map(quoted, names[:12]))}; pick one with --column"
            )
        name = names[choose_column(names, len(names), options.column or "0")]
        document = [record.get(name) for record in document]
    return Loaded(_source(_numbers(document, path, options.missing)[0]))
