"""C++ names and parameter types from the mangled symbols in PTX, spelled as CUDA source usually spells them.

`_Z5scaleIfLj256EEvPKT_i` is `scale<float, 256>(const float*, int)`. The `demangle` package does the reading. Unlike
the compiled demanglers, it limits its output, which back-references can double with every few characters of a symbol.
"""

from __future__ import annotations

import re
from typing import NamedTuple

# What a user leaves out when naming a kernel: namespaces with no name, two qualifiers, and the types of constants.
_UNWRITTEN = re.compile(
    r"\(anonymous namespace\)::|\b_INTERNAL_\w+::| (?:volatile|restrict)\b|\((?:(?:un)?signed )?(?:char|short)\)"
)
_SUFFIXED_CONSTANT = re.compile(r"\b(\d+)[ul]+\b")
_CONST_AFTER_WORDS = re.compile(r"(^|[<(]|, )([\w: ]+?) const\b")
_CONST_AFTER_TEMPLATE = re.compile(r"^([\w:]+<.*>[\w:]*) const\b(?!.*[>)])")


class Signature(NamedTuple):
    """A name with its namespaces and template arguments, and the parameter types, or None if it states none."""

    name: str
    parameters: tuple[str, ...] | None = None


def _respelled(text: str) -> str:
    """`const float*` for `float const* restrict`, and `256` for `256u`."""
    text = _SUFFIXED_CONSTANT.sub(r"\1", _UNWRITTEN.sub("", text))
    return _CONST_AFTER_TEMPLATE.sub(r"const \1", _CONST_AFTER_WORDS.sub(r"\1const \2", text))


def demangle(symbol: str) -> Signature:
    """What a symbol says. One that is not mangled, as under `extern "C"`, or cannot be read, comes back as it is."""
    if not symbol.startswith("_Z"):
        return Signature(symbol)
    from demangle import DemanglingError, signature

    try:
        found = signature(symbol, language="itanium")
    except DemanglingError:
        return Signature(symbol)
    parameters = None if found.parameters is None else tuple(map(_respelled, found.parameters))
    return Signature(_respelled(found.qualified_name), parameters)


def parameters_of_argument(symbol: str) -> tuple[str, ...] | None:
    """The parameter types of the function pointer in an instance such as `v<void (*)(float*, int)>`."""
    from demangle import DemanglingError, parse

    try:
        function = next(parse(symbol, language="itanium").find("function"))  # type: ignore[no-untyped-call]
    except DemanglingError:
        return None
    return tuple(_respelled(parameter.spell()) for parameter in function.parameters)


def variable_name(symbol: str) -> str:
    """`tile` for `_ZZ6reducePfE4tile`, which is the `tile` inside `reduce`."""
    return demangle(symbol).name.rpartition("::")[2]
