"""IEEE 754 on Python integers: bit patterns in, a record with `.bits` and `.flags` out."""

from fpsim.ieee.arithmetic import Arithmetic
from fpsim.ieee.formats import Format
from fpsim.ieee.operations import add, convert, div, fma, mul, parse, remainder, round_to_integral, sqrt, sub
from fpsim.ieee.rounding import Flags, Outcome

__all__ = [
    "Arithmetic",
    "Flags",
    "Format",
    "Outcome",
    "add",
    "convert",
    "div",
    "fma",
    "mul",
    "parse",
    "remainder",
    "round_to_integral",
    "sqrt",
    "sub",
]
