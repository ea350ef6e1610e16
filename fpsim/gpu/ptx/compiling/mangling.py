"""Reading C++ names and types from their mangled form, as the Itanium ABI defines it.

`_Z5scaleIfLi256EEvPKT_i` is `scale<float, 256>(const float*, int)`. Only what kernels commonly use is read. Anything
else, such as a lambda, is reported as unknown and never guessed.
"""

from __future__ import annotations

import re
from contextlib import suppress
from dataclasses import dataclass, replace

_BUILT_IN = {
    "v": "void", "b": "bool", "c": "char", "a": "signed char", "h": "unsigned char", "s": "short",
    "t": "unsigned short", "i": "int", "j": "unsigned int", "l": "long", "m": "unsigned long", "x": "long long",
    "y": "unsigned long long", "n": "__int128", "o": "unsigned __int128", "f": "float", "d": "double",
}  # fmt: skip
# Back-references can double a name's length with every few characters.
_LONGEST_TEXT = 4096
_MOST_LEVELS = 40


@dataclass(frozen=True)
class Type:
    """A type or a name. `inner` is what a pointer points at, or an array's element.

    `parts` has a function's parameter types, or a template's arguments.
    """

    text: str
    inner: Type | None = None
    pointer: bool = False
    const: bool = False
    parts: tuple[Type, ...] = ()

    def __post_init__(self) -> None:
        if len(self.text) > _LONGEST_TEXT:
            raise _Unreadable


@dataclass(frozen=True)
class Signature:
    """A function's name with its namespaces and template arguments, and its parameter types where they are known."""

    name: str
    parameters: tuple[Type, ...] | None = None


class _Unreadable(Exception):
    pass


def demangle(symbol: str) -> Signature:
    """What `symbol` says of a function. A name that is not mangled, as under `extern "C"`, comes back as it is."""
    signature = Signature(symbol)
    with suppress(_Unreadable):
        reader = _Reader(symbol)
        name = reader.symbol()
        signature = Signature(name.text)
        reader.template_arguments = name.parts
        if name.parts:
            reader.type()  # Only a template's result type is spelled out.
        signature = Signature(name.text, reader.parameters("$"))
    return signature


def template_arguments(symbol: str) -> tuple[Type, ...]:
    """The arguments of the template whose instance is `symbol`, or none if they cannot be read."""
    with suppress(_Unreadable):
        return _Reader(symbol).symbol().parts
    return ()


def _listed(types: tuple[Type, ...]) -> str:
    return ", ".join(item.text for item in types)


class _Reader:
    def __init__(self, text: str) -> None:
        self.template_arguments: tuple[Type, ...] = ()
        self._text = text
        self._position = 0
        self._level = 0
        self._earlier: list[Type] = []  # what `S_`, `S0_`, `S1_` and so on stand for

    def _accept(self, pattern: str) -> re.Match[str] | None:
        found = re.compile(pattern).match(self._text, self._position)
        if found:
            self._position = found.end()
        return found

    def _expect(self, pattern: str) -> re.Match[str]:
        if found := self._accept(pattern):
            return found
        raise _Unreadable

    def _remember(self, item: Type) -> Type:
        self._earlier.append(item)
        return item

    def _reference(self, table: list[Type] | tuple[Type, ...], base: int) -> Type:
        """`_` is the first of `table`, and `0_` the second."""
        digits = self._expect(r"([0-9A-Z]{0,3})_" if base == 36 else r"([0-9]{0,3})_")[1]
        index = int(digits, base) + 1 if digits else 0
        if index >= len(table):
            raise _Unreadable
        return table[index]

    def symbol(self) -> Type:
        self._expect("_Z")
        if len(self._text) > _LONGEST_TEXT:
            raise _Unreadable
        name = self._name()
        # Later text can refer to the prefixes of a function's name, but not to the whole.
        del self._earlier[-1:]
        return name

    def parameters(self, end: str) -> tuple[Type, ...]:
        return tuple(item for item in self._types(end) if item.text != "void")

    def _types(self, end: str) -> tuple[Type, ...]:
        types = []
        while not self._accept(end):
            types.append(self.type())
        return tuple(types)

    def _name(self) -> Type:
        """A nested name `N...E`, or one name and perhaps its template arguments."""
        if self._accept("N"):
            name = self._first_part()
            while not self._accept("E"):
                name = self._instance(name) if self._accept("I") else self._member(name.text)
            return name
        name = self._first_part()
        return self._instance(name) if self._accept("I") else name

    def _first_part(self) -> Type:
        if self._accept("St"):
            return self._member("std")
        if self._accept("S"):
            return self._reference(self._earlier, 36)
        if self._accept("T"):
            return self._remember(self._reference(self.template_arguments, 10))
        return self._member("")

    def _member(self, scope: str) -> Type:
        length = int(self._expect(r"L?([0-9]{1,4})")[1])
        name = self._expect(rf"[\w$]{{{length}}}")[0]
        if name.startswith(("_GLOBAL__N", "_INTERNAL_")):  # namespaces that the source cannot spell
            return self._remember(Type(scope))
        return self._remember(Type(f"{scope}::{name}" if scope else name))

    def _instance(self, template: Type) -> Type:
        arguments = self._types("E")
        return self._remember(Type(f"{template.text}<{_listed(arguments)}>", parts=arguments))

    def type(self) -> Type:
        """A type, or a constant that is a template's argument."""
        self._level += 1
        if self._level > _MOST_LEVELS:
            raise _Unreadable
        if found := self._accept(f"[{''.join(_BUILT_IN)}]"):
            item = Type(_BUILT_IN[found[0]])
        elif self._accept("L"):
            item = self._constant()
        elif found := self._accept(r"[PRF]|[rVK]+|A([0-9]*)_"):
            item = self._remember(self._compound(found))
        else:
            item = self._name()
        self._level -= 1
        return item

    def _constant(self) -> Type:
        kind = self.type().text
        value = self._expect(r"(n?[0-9]+)E")[1].replace("n", "-")
        if kind == "bool":
            return Type("false" if value == "0" else "true")
        return Type(value if kind in _BUILT_IN.values() else f"({kind}){value}")

    def _compound(self, code: re.Match[str]) -> Type:
        inner = self.type()
        if code[0] == "F":
            parameters = self.parameters("E")
            return Type(f"{inner.text}({_listed(parameters)})", parts=parameters)
        if code[0] in ("P", "R"):
            return Type(inner.text + ("*" if code[0] == "P" else "&"), inner, pointer=True)
        if code[0].startswith("A"):
            return Type(f"{inner.text}[{code[1]}]", inner)
        if "K" not in code[0]:
            return inner
        return replace(inner, text=f"{inner.text} const" if inner.pointer else f"const {inner.text}", const=True)
