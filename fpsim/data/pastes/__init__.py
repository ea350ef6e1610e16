"""Arrays copied from a console, such as `tensor([1., 2.])`. Each language has a reader, and nothing is evaluated.

A reader returns None for text that its language did not print. Otherwise it must understand every line, or refuse.
"""

from __future__ import annotations

import re

from fpsim.array.intake.sources import Source
from fpsim.data.pastes import julia, matlab, pandas, python, r
from fpsim.data.pastes.common import Line
from fpsim.data.read_options import ReadOptions
from fpsim.errors import InputError

_READERS = (julia.read, r.read, pandas.read_series, matlab.read, python.read)
# A line that was typed: at Python, IPython, Julia, MATLAB, Octave or R.
_PROMPT = re.compile(r"(?:>>>|In ?\[\d+\]:|julia>|>>|octave:\d+>|>)(?:\s|$)")
_OUTPUT_LABEL = re.compile(r"Out ?\[\d+\]:")
# Printers with no reader, whose row numbers and types would pass for cells of a table.
_UNREAD = re.compile(r"shape: \([\d_, ]+\)$|<(?:pyarrow|xarray)\.|<(?:dbl|num)>|masked_array\(|MaskedTensor\(")


def output_lines(lines: list[Line]) -> list[Line]:
    """The lines without the prompts before and after them."""
    start = 0
    stop = len(lines)
    while start < stop and _PROMPT.match(lines[start].text):
        start += 1
    while start < stop and _PROMPT.fullmatch(lines[stop - 1].text):
        stop -= 1
    lines = lines[start:stop]
    if lines and (label := _OUTPUT_LABEL.match(lines[0].text)):
        rest = lines[0].text[label.end() :].strip()
        lines[:1] = [Line(lines[0].number, rest)] if rest else []
    return lines


def read_paste(lines: list[Line], options: ReadOptions) -> Source | None:
    """The array in these lines, none of them blank, or None if no known printer wrote them."""
    for line in lines[:3]:
        if found := _UNREAD.match(line.text.lstrip()):
            raise InputError(f"line {line.number}: fpsim cannot read a printed {found[0]!r}; save it as .npy or CSV")
    for reader in _READERS if lines else ():
        if (source := reader(lines, options)) is not None:
            return source
    return None
