"""JSON that is more than nested arrays: an object of arrays, or an array of records."""

from __future__ import annotations

import json
from dataclasses import replace
from typing import Any

from fpsim.data.binary_files import choose_key
from fpsim.data.pastes.common import literal, to_source
from fpsim.data.pastes.python import DEEPEST
from fpsim.data.read_options import Loaded, ReadOptions
from fpsim.data.tables.columns import choose_column
from fpsim.errors import InputError, quoted


def _numbers(item: Any, path: str, missing: str | None, depth: int = 0) -> list[Any]:
    if not isinstance(item, list):
        return literal("" if item is None else item if isinstance(item, str) else json.dumps(item), path, missing)
    if depth > DEEPEST:
        raise InputError(f"the brackets nest more than {DEEPEST} deep")
    return [[x for i, part in enumerate(item) for x in _numbers(part, f"{path}[{i}]", missing, depth + 1)]]


def read_json_objects(text: str, options: ReadOptions) -> Loaded:
    """An object of arrays, picked by `key`, or an array of records, picked by `column`."""
    try:
        document = json.loads(text, parse_float=str, parse_int=str, parse_constant=str)
    except json.JSONDecodeError as error:
        raise InputError(f"line {error.lineno}: it is not valid JSON ({error.msg})") from None
    except RecursionError:
        raise InputError(f"the brackets nest more than {DEEPEST} deep") from None
    path = "item "
    if isinstance(document, dict):
        key = choose_key(
            (name for name, value in document.items() if isinstance(value, list)), options.key or options.column
        )
        document = document[key]
        path = quoted(key)
        options = replace(options, column=options.column if options.key else None)
    if document and all(isinstance(record, dict) for record in document):
        names = list(dict.fromkeys(name for record in document for name in record))
        if options.column is None and len(names) != 1:
            raise InputError(
                f"its records have the fields {', '.join(map(quoted, names[:12]))}; pick one with --column"
            )
        name = names[choose_column(names, len(names), options.column or "0")]
        document = [record.get(name) for record in document]
    return Loaded(to_source(_numbers(document, path, options.missing)[0]))
