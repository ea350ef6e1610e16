"""Tell a deliberate `float(x)` or `numpy.asarray(x)` from NumPy copying a simulated array into a plain one.

`plain[i] = x` and `numpy.array([x, y])` look as if they keep simulating, but whatever follows them runs on the host.
NumPy fetches the values through `__float__` and `__array__`, just as a deliberate call does. Only the instruction that
the caller is running shows the difference.
"""

from __future__ import annotations

import dis
from functools import lru_cache
from itertools import takewhile
from types import CodeType, FrameType

from fpsim.errors import UnsupportedError

# These stand among a call's arguments, but may have the source position of the whole call.
_PADDING = ("PRECALL", "KW_NAMES", "LOAD_CONST", "EXTENDED_ARG")
# Python 3.11 builds a list comprehension in a function of its own.
_LIST_BUILDERS = ("BUILD_LIST", "BUILD_TUPLE", "MAKE_FUNCTION")
_VARIABLES = ("LOAD_FAST", "LOAD_FAST_CHECK", "LOAD_FAST_BORROW", "LOAD_DEREF", "LOAD_NAME", "LOAD_GLOBAL")

COPIED = (
    "NumPy would copy simulated arrays into a plain one here, so what follows would not be simulated; "
    "use numpy.stack or numpy.full_like, or read each out with float() or numpy.asarray()"
)


def refuse_store(caller: FrameType) -> None:
    """Raise if the caller is running `plain[index] = x`."""
    if dis.opname[caller.f_code.co_code[caller.f_lasti]] in ("STORE_SUBSCR", "STORE_SLICE"):
        raise UnsupportedError(
            "a store into a plain array leaves the simulated array; make the target with "
            "numpy.zeros_like(x, shape=...), or store float(x) or numpy.asarray(x) to read the values out"
        )


def refuse_list(caller: FrameType) -> None:
    """Raise if the caller is passing a list to a function such as `numpy.array`, or is NumPy's own code for one."""
    listed = caller.f_globals.get("__name__", "").startswith(("numpy._core.", "numpy.core."))
    for each in _first_argument(caller.f_code, caller.f_lasti):
        if each.opname in _VARIABLES:
            names = caller.f_globals if each.opname == "LOAD_GLOBAL" else caller.f_locals
            listed |= isinstance(names.get(each.argval), list | tuple)
        listed |= each.opname in _LIST_BUILDERS
    if listed:
        raise UnsupportedError(COPIED)


@lru_cache
def _first_argument(code: CodeType, offset: int) -> list[dis.Instruction]:
    """The instructions whose source text is the whole first argument of the call at `offset`."""
    *before, call = (each for each in dis.get_instructions(code) if each.offset <= offset)
    if "CALL" not in call.opname:
        return []
    earlier = (each for each in reversed(before) if each.opname not in _PADDING)
    arguments = list(takewhile(lambda each: _span(each)[:2] > _span(call)[:2], earlier))
    return [each for each in arguments if _span(each) == min(map(_span, arguments))]


def _span(instruction: dis.Instruction) -> tuple[int, ...]:
    """Where its source text starts and ends. Of two that start together, the longer sorts first."""
    line, last_line, column, last_column = (place or 0 for place in instruction.positions or (0, 0, 0, 0))
    return line, column, -last_line, -last_column
