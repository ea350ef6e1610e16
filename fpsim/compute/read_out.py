"""Tell a deliberate `float(x)` or `numpy.asarray(x)` from NumPy copying a simulated array into a plain one.

`plain[i] = x` and `numpy.array([x, y])` look as if they keep simulating, but whatever follows them runs on the host.
NumPy fetches the values through `__float__` and `__array__`, just as a deliberate call does. Only the instruction that
the caller is running shows the difference.
"""

from __future__ import annotations

import dis
from functools import lru_cache
from types import CodeType, FrameType

from fpsim.errors import UnsupportedError

# These may stand between a call and the instruction that makes its last argument.
_PADDING = ("PRECALL", "KW_NAMES", "EXTENDED_ARG")
_DISPLAYS = ("BUILD_LIST", "BUILD_TUPLE")
_VARIABLES = ("LOAD_FAST", "LOAD_FAST_CHECK", "LOAD_FAST_BORROW", "LOAD_DEREF", "LOAD_NAME", "LOAD_GLOBAL")

LIST = (
    "NumPy makes a plain array of a list of simulated arrays, so what follows would not be simulated; "
    "join them with numpy.stack, or read each out with float() or numpy.asarray()"
)


def refuse_store(caller: FrameType) -> None:
    """Raise if the caller is running `plain[index] = x`."""
    if dis.opname[caller.f_code.co_code[caller.f_lasti]] in ("STORE_SUBSCR", "STORE_SLICE"):
        raise UnsupportedError(
            "a store into a plain array leaves the simulated array; make the target with "
            "numpy.zeros_like(x, shape=...), or store float(x) or numpy.asarray(x) to read the values out"
        )


def refuse_list(caller: FrameType) -> None:
    """Raise if the caller is passing a list or a tuple to a function such as `numpy.array`."""
    argument = _last_argument(caller.f_code, caller.f_lasti)
    if argument is None:
        return
    names = caller.f_globals if argument.opname == "LOAD_GLOBAL" else caller.f_locals
    if argument.opname in _DISPLAYS or isinstance(names.get(argument.argval), list | tuple):
        raise UnsupportedError(LIST)


@lru_cache
def _last_argument(code: CodeType, offset: int) -> dis.Instruction | None:
    """The instruction that gave the call at `offset` its last argument, if that is a variable or is in brackets."""
    *before, running = (each for each in dis.get_instructions(code) if each.offset <= offset)
    argument = next(each for each in reversed(before) if each.opname not in _PADDING)
    return argument if running.opname in ("PRECALL", "CALL") and argument.opname in _DISPLAYS + _VARIABLES else None
