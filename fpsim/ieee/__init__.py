"""IEEE 754 on Python integers: bit patterns in, a record with `.bits` and `.flags` out.

This is the specification that the array code is tested against. Open rounding.py first, then formats.py and numbers.py.
operations.py has the public functions. elementary.py, reals.py and series.py compute exp, log and the like.
"""

from fpsim.ieee.arithmetic import Arithmetic
from fpsim.ieee.formats import Format
from fpsim.ieee.operations import (
    add,
    convert,
    cos,
    div,
    erf,
    exp,
    exp2,
    expm1,
    fma,
    log,
    log1p,
    log2,
    mul,
    parse,
    pow,
    remainder,
    round_to_integral,
    rsqrt,
    sin,
    sqrt,
    sub,
    tanh,
)
from fpsim.ieee.rounding import Flags, Outcome

__all__ = [
    "Arithmetic",
    "Flags",
    "Format",
    "Outcome",
    "add",
    "convert",
    "cos",
    "div",
    "erf",
    "exp",
    "exp2",
    "expm1",
    "fma",
    "log",
    "log1p",
    "log2",
    "mul",
    "parse",
    "pow",
    "remainder",
    "round_to_integral",
    "rsqrt",
    "sin",
    "sqrt",
    "sub",
    "tanh",
]
