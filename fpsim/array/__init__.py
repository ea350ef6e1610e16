"""The arithmetic of `fpsim.ieee` on arrays: values in, a float32 or float64 array out, bit for bit the same.

elementwise.py   the public functions. Open it first, then rounding/operations.py
containers.py    how a format's values sit in NumPy arrays
exact.py         exact sums and matrix products, which errors are measured from
operands.py      Python's operators on simulated values
intake/          reading a user's lists, arrays and tensors
rounding/        rounding, and the basic operations
elementary/      exp, log, sin and the like
adders/          what a summation order adds with
compiled/        loops that Numba may compile
"""

from fpsim.array.elementwise import (
    add,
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
    pow,
    rsqrt,
    sin,
    sqrt,
    sub,
    tanh,
)

__all__ = [
    "add",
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
    "pow",
    "rsqrt",
    "sin",
    "sqrt",
    "sub",
    "tanh",
]
