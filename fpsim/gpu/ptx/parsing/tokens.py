"""PTX text as a stream of tokens, and the constants written in it."""

from __future__ import annotations

import operator
import re
import struct
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import TypeVar

from fpsim import limits
from fpsim.errors import InputError, quoted
from fpsim.files import plain_text
from fpsim.gpu.ptx.parsing.syntax import WARP_SIZE, Float, Integer

T = TypeVar("T")

END = ""
_TOKEN = re.compile(
    r"""
      //[^\n]* | /\*.*?(?:\*/|\Z) | \n                  # comments and line ends, which are dropped
    | [A-Za-z_$%][\w$]*(?:(?:\.|::)[\w$]+)*             # names, and opcodes with their modifiers
    | \.[A-Za-z_][\w$]*(?:::\w+)*                       # directives
    | \d++\.?\d*+[eE][+-]\d+ | \d[\w.]*                 # numbers
    | "(?:[^"\\\n]|\\[^\n])*+"?                         # strings, with C's escapes
    | << | >> | \S
    """,
    re.VERBOSE | re.DOTALL | re.ASCII,
)
_NAME = re.compile(r"[A-Za-z][\w$.:]*|[_$%][\w$.:]+", re.ASCII)
_INTEGER = re.compile(r"(0[xX][0-9a-fA-F]+|0[bB][01]+|0[0-7]*|[1-9][0-9]*)U?")
_ENCODED_FLOAT = re.compile(r"0[fF][0-9a-fA-F]{8}|0[dD][0-9a-fA-F]{16}")
_DECIMAL_FLOAT = re.compile(r"[0-9]+(\.[0-9]*([eE][+-]?[0-9]+)?|[eE][+-]?[0-9]+)")
_ASM_MARKS = {"// begin inline asm": True, "// end inline asm": False}
_LONGEST_NUMBER = 100


def _quotient(a: int, b: int) -> int:
    """Division as in C, towards zero."""
    size = abs(a) // abs(b)
    return size if (a < 0) == (b < 0) else -size


# Each operator of a constant expression, with C's precedence.
_OPERATORS: dict[str, tuple[int, Callable[[int, int], int]]] = {
    "|": (1, operator.or_),
    "^": (2, operator.xor),
    "&": (3, operator.and_),
    "<<": (4, lambda a, b: a << (b % 64)),
    ">>": (4, lambda a, b: a >> (b % 64)),
    "+": (5, operator.add),
    "-": (5, operator.sub),
    "*": (6, operator.mul),
    "/": (6, _quotient),
}


def is_name(token: str) -> bool:
    return token != "WARP_SZ" and _NAME.fullmatch(token) is not None


def _wrapped(value: int) -> Integer:
    """Constant expressions have 64 bits."""
    return Integer(value if -(2**63) <= value < 2**64 else value % 2**64)


class Tokens:
    """A cursor over the tokens of the file that messages call `name`."""

    def __init__(self, text: str, name: str) -> None:
        self.file = plain_text(name)
        self.texts: list[str] = []
        self.lines: list[int] = []
        self.position = 0
        self._depth = 0
        self.inline_asm: set[int] = set()  # the lines that a compiler marks as inline assembly
        in_asm = False
        line = 1
        for token in _TOKEN.findall(text):
            if token == "\n" or token.startswith(("//", "/*")):
                line += token.count("\n")
                in_asm = _ASM_MARKS.get(token, in_asm)
                if in_asm:
                    self.inline_asm.add(line)
            else:
                self.texts.append(token)
                self.lines.append(line)

    @property
    def line(self) -> int:
        return self.lines[min(self.position, len(self.lines) - 1)] if self.lines else 1

    def error(self, message: str, line: int | None = None) -> InputError:
        return InputError(f"{self.file}:{line or self.line}: {message}")

    def expected(self, what: str) -> InputError:
        found = quoted(self.peek()) if self.peek() != END else "the end of the file"
        return self.error(f"expected {what}, not {found}")

    def peek(self, ahead: int = 0) -> str:
        index = self.position + ahead
        return self.texts[index] if index < len(self.texts) else END

    def take(self) -> str:
        token = self.peek()
        if token == END:
            raise self.error("the file ends in the middle of a statement")
        self.position += 1
        return token

    def accept(self, token: str) -> bool:
        """Take `token` if it is next."""
        found = self.peek() == token
        self.position += found
        return found

    def expect(self, token: str) -> None:
        if not self.accept(token):
            raise self.expected(repr(token))

    def name(self) -> str:
        if not is_name(self.peek()):
            raise self.expected("a name")
        return self.take()

    def skip_past(self, token: str) -> None:
        while self.take() != token:
            pass

    def separated(self, item: Callable[[], T]) -> tuple[T, ...]:
        """One item or more, with commas between them."""
        items = [item()]
        while self.accept(","):
            items.append(item())
        return tuple(items)

    def enclosed(self, opening: str, item: Callable[[], T], closing: str) -> tuple[T, ...]:
        """Any number of items in brackets."""
        self.expect(opening)
        with self.nested():
            items = () if self.peek() == closing else self.separated(item)
        self.expect(closing)
        return items

    @contextmanager
    def nested(self) -> Iterator[None]:
        self._depth += 1
        if self._depth > limits.PTX_NESTING:
            raise self.error(f"nested too deeply: the limit is {limits.PTX_NESTING} levels")
        yield
        self._depth -= 1

    def count(self) -> int:
        """A size, an index or a line number: one literal with no sign."""
        if not _INTEGER.fullmatch(self.peek()):
            raise self.expected("a whole number")
        return self._whole(self._literal())

    def integer(self) -> int:
        return self._whole(self.constant())

    def constant(self, precedence: int = 0) -> Integer | Float:
        """A constant expression, as far as its operators bind tighter than `precedence`."""
        value = self._signed()
        while self.peek() in _OPERATORS and _OPERATORS[self.peek()][0] > precedence:
            binding, apply = _OPERATORS[self.take()]
            left, right = self._whole(value), self._whole(self.constant(binding))
            try:
                value = _wrapped(apply(left, right))
            except ZeroDivisionError:
                raise self.error("a constant is divided by zero") from None
        return value

    def _whole(self, value: Integer | Float) -> int:
        if isinstance(value, Float):
            raise self.error("expected an integer, not a floating-point constant")
        return value.value

    def _signed(self) -> Integer | Float:
        if self.peek() not in ("-", "+", "~", "("):
            return self._literal()
        sign = self.take()
        with self.nested():
            value = self.constant() if sign == "(" else self._signed()
        if sign == "(":
            self.expect(")")
        if sign == "~":
            return _wrapped(~self._whole(value))
        if sign == "-" and isinstance(value, Float):
            return Float(value.bits ^ (1 << (value.width - 1)), value.width)
        return _wrapped(-self._whole(value)) if sign == "-" else value

    def _literal(self) -> Integer | Float:
        token = self.peek()
        value: Integer | Float
        if token == "WARP_SZ":
            value = Integer(WARP_SIZE)
        elif len(token) > _LONGEST_NUMBER:
            raise self.expected("a shorter number")
        elif _INTEGER.fullmatch(token):
            digits = token.removesuffix("U")
            value = Integer(int(digits, 8 if digits.isdigit() and digits[0] == "0" else 0))
            if value.value >= 2**64:
                raise self.expected("a number that fits in 64 bits")
        elif _ENCODED_FLOAT.fullmatch(token):
            value = Float(int(token[2:], 16), 4 * len(token[2:]))
        elif _DECIMAL_FLOAT.fullmatch(token):
            value = Float(int.from_bytes(struct.pack("<d", float(token)), "little"), 64)
        else:
            raise self.expected("a number or a name")
        self.position += 1
        return value
