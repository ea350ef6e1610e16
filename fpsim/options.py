"""The `name:key=value,key=value` syntax that formats, orders, devices and generators share."""

from __future__ import annotations

from collections.abc import Collection

from fpsim.errors import InputError, quoted


def parse_options(spec: str, owner: str, keys: Collection[str]) -> dict[str, str]:
    """The text of each option after the first colon: "simd:Lanes = 4" gives {"lanes": "4"}.

    A key is read in any case, with - or _. A value keeps its case, and may hold any character but a comma.
    `owner` is what messages call the thing that takes the options, such as "order simd".
    """
    _, colon, listed = spec.partition(":")
    options: dict[str, str] = {}
    for item in listed.split(",") if colon else ():
        key, _, text = (part.strip() for part in item.partition("="))
        key = key.lower().replace("-", "_")
        if key not in keys:
            takes = f"its options are {', '.join(keys)}" if keys else "it takes none"
            raise InputError(f"{owner} has no option {quoted(key)}; {takes}")
        if key in options:
            raise InputError(f"{owner}: {key} is given twice")
        options[key] = text
    return options
