"""Numbers as strict JSON, which has no infinity or NaN, for every `to_dict` and `--json`.

Nothing here imports NumPy, which `fpsim explain` starts without.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

from fpsim.ieee.decimals import approximate
from fpsim.ieee.formats import Format

SCHEMA = 1


def json_number(value: Any) -> float | str | None:
    """A number for strict JSON: text where it is not finite or a float cannot reach it."""
    if value is None:
        return None
    try:
        number = float(value)
    except OverflowError:
        return approximate(value, 17)
    if not math.isfinite(number):
        return repr(number)
    underflowed = value and not number
    return approximate(value, 17) if underflowed else number


def json_fields(fields: dict[str, Any]) -> dict[str, Any]:
    """A record with each of its floats as `json_number` gives it."""
    return {name: json_number(x) if isinstance(x, float) else x for name, x in fields.items()}


def json_value(bits: int, fmt: Format) -> float | str | None:
    """The value of a pattern for strict JSON, keeping the sign of zero."""
    return -0.0 if bits == fmt.negative_zero_bits else json_number(fmt.decode(bits))


def nested(values: Any, convert: Callable[[Any], Any] = json_number) -> Any:
    """An array as nested lists, or a lone number as itself, with `convert` applied to each element."""

    def walk(item: Any) -> Any:
        return [walk(part) for part in item] if isinstance(item, list) else convert(item)

    return walk(values.tolist() if hasattr(values, "tolist") else values)
