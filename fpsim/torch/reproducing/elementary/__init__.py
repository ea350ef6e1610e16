"""Elementary functions with the same bits on every device.

Each takes flushed float32 or float64 tensors, leaves them alone, and returns a new flushed tensor of the same type.
They are made of separate additions and multiplications, integer arithmetic, look-ups and `primitives/division.py`.
A step may underflow only where its result is too small to change the sum that it goes into, so it does not matter
whether the device keeps subnormal numbers. No function waits for the device, so every branch is computed everywhere.
"""

from fpsim.torch.reproducing.elementary.exponentials import cosh, exp, exp2, expm1, sinh, tanh
from fpsim.torch.reproducing.elementary.logarithms import acosh, asinh, atanh, log, log1p, log2, log10, pow
from fpsim.torch.reproducing.elementary.special import digamma, erf, erfc, erfinv, lgamma, trigamma
from fpsim.torch.reproducing.elementary.trigonometric import acos, asin, atan, atan2, cos, sin, sin_of_turns, tan

__all__ = [
    "acos",
    "acosh",
    "asin",
    "asinh",
    "atan",
    "atan2",
    "atanh",
    "cos",
    "cosh",
    "digamma",
    "erf",
    "erfc",
    "erfinv",
    "exp",
    "exp2",
    "expm1",
    "lgamma",
    "log",
    "log1p",
    "log2",
    "log10",
    "pow",
    "sin",
    "sin_of_turns",
    "sinh",
    "tan",
    "tanh",
    "trigamma",
]
