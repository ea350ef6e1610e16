"""A few words on each term that `fpsim explain` uses. A report defines only those that it has."""

from __future__ import annotations

import math
import re

from fpsim.ieee.formats import Format
from fpsim.report.formatting import labelled, plural

# Each term, the pattern that finds it in a report, and its meaning.
_TERMS = (
    ("binary32", r"binary32", "the 32-bit format, also called float32 or single precision"),
    ("binary64", r"binary64", "the 64-bit format, also called float64 or double. Python's floats use it"),
    ("ULP", r"ULP", "unit in the last place: the gap between two neighbouring numbers of the format"),
    ("guard, round", r"guard \d", "the first two bits that do not fit, worth a half and a quarter of a ULP"),
    ("sticky", r"sticky \d", "1 if any bit after those two is 1"),
    ("nearest-even", r"nearest-even", "round to the nearest number, and in a tie to the one whose last bit is 0"),
    ("odd", r"\bodd\b", "if bits are lost, take the neighbour whose last bit is 1"),
    ("stochastic", r"stochastic", "take either neighbour at random, the nearer one more often"),
    ("subnormal", r"subnormal", "too small for a hidden 1, so it has fewer digits than a normal number"),
    ("NaN", r"\bnan\b|NaN", "not a number: the result of 0/0 or inf - inf. Using a signalling one raises a flag"),
    ("inexact", r"inexact", "a flag, which the hardware raises when it has to round"),
    ("underflow", r"underflow", "the result is below the smallest normal number, and lost digits"),
    ("overflow", r"overflow", "the result is beyond the largest finite number"),
)


def digits_kept(fmt: Format) -> str:
    """A format's precision in a reader's terms, such as "about 7 digits"."""
    return f"about {plural(max(round(fmt.precision * math.log10(2)), 1), 'digit')}"


def terms_lines(lines: list[str]) -> list[str]:
    """The meanings of the terms in a report's lines."""
    text = "\n".join(lines)
    rows = [(term, meaning) for term, pattern, meaning in _TERMS if re.search(pattern, text)]
    return ["", "Terms", *labelled(rows)] if rows else []
