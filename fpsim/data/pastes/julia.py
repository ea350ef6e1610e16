"""Julia's arrays: a heading such as `3-element Vector{Float64}:` over the rows, or `Float32[1.0, 2.0]`."""

from __future__ import annotations

import re

from fpsim.array.intake.sources import Source
from fpsim.data.pastes.common import Line, check_shape, literals, refuse_truncated, stated_format, to_source
from fpsim.data.read_options import ReadOptions
from fpsim.errors import InputError

_HEADING = re.compile(r"\s*(?P<shape>\d{1,9}-element|\d{1,9}(?:[\u00d7x]\d{1,9})+) (?P<container>[\w.]+[{(].*):")
_ELEMENT_TYPE = re.compile(r"(?:.* with eltype |[\w.]+\{)(?:Union\{Missing, ?)?(\w+)")
_ONE_LINE = re.compile(r"\s*(?P<type>B?Float(?:16|32|64))\[(?P<cells>[^\[\]]*)\]")


def _plain(cell: str) -> str:
    """A number without the marks of its type: 1.0f-5, NaN32, Float16(1.5)."""
    cell = re.sub(r"^B?Float16\((.*)\)$", r"\1", cell)
    return re.sub(r"(?<=NaN|Inf)(?:16|32)$", "", re.sub(r"(?<=\d)f(?=-?\d+$)", "e", cell))


def _numbers(text: str, line: Line, options: ReadOptions) -> list[str]:
    return literals([_plain(cell) for cell in text.split()], line, options.missing)


def read(lines: list[Line], options: ReadOptions) -> Source | None:
    first = lines[0]
    body = lines[1:]
    if not body and (compact := _ONE_LINE.fullmatch(first.text)):
        rows = [_numbers(row.replace(", ", " "), first, options) for row in compact["cells"].split(";")]
        return to_source(rows if len(rows) > 1 else rows[0], stated_format(compact["type"], first.number))
    heading = _HEADING.fullmatch(first.text)
    if heading is None:
        return None
    shape = tuple(map(int, re.findall(r"\d+", heading["shape"])))
    element = _ELEMENT_TYPE.match(heading["container"])
    if element is None or len(shape) > 2:
        raise InputError(f"line {first.number}: of Julia's arrays, fpsim reads vectors and matrices; print vec(x)")
    fmt = stated_format(element[1], first.number)
    for line in body:
        refuse_truncated(line.text, f"line {line.number}")
    width = 1 if len(shape) == 1 else shape[1]
    for line in body:
        check_shape((width,), (len(line.text.split()),), line.number)
    check_shape(shape, (len(body), *shape[1:]), first.number)
    rows = [_numbers(line.text, line, options) for line in body]
    return to_source(rows if len(shape) == 2 else [number for row in rows for number in row], fmt)
