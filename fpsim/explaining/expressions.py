"""Parse arithmetic expressions into postfix steps. Nothing here evaluates Python."""

from __future__ import annotations

import operator
import re
from typing import NamedTuple

from fpsim import limits
from fpsim.errors import InputError, quoted
from fpsim.ieee import elementary
from fpsim.ieee.literals import DECIMAL, HEXADECIMAL, Literal, as_literal

SYMBOLS = {"add": "+", "sub": "-", "mul": "*", "div": "/"}
_OPERATORS = {symbol: name for name, symbol in SYMBOLS.items()}
COMPARISONS = {
    "==": operator.eq,
    "!=": operator.ne,
    "<": operator.lt,
    "<=": operator.le,
    ">": operator.gt,
    ">=": operator.ge,
}
CONSTANTS = ("pi", "e")
_FUNCTIONS = {"sqrt": 1, "fma": 3, **elementary.FUNCTIONS}
# C's suffix f makes a number binary32. After hexadecimal digits, it is a suffix only if an exponent comes between.
_NUMBER = re.compile(rf"(?P<digits>{HEXADECIMAL}|{DECIMAL}|inf(?:inity)?|nan)(?P<suffix>f?)", re.IGNORECASE | re.ASCII)
_MODULE = re.compile(r"^(?:math|np|numpy)\.")
_TOKEN = re.compile(rf"(?:{HEXADECIMAL}|{DECIMAL})f?|(?:[a-z]+\.)?[a-z_]\w*|\*\*|[=!<>]=|\S", re.IGNORECASE | re.ASCII)
_BIT_PATTERN = re.compile(r"0b[01 ]+|[01][01 ]{7,}|(?=.*\d)(?:[0-9a-f]{2})+", re.IGNORECASE)


class Instruction(NamedTuple):
    """Push a literal or a constant, or apply an operation to the top of the stack.

    A literal's `operation` is "literal", or "binary32" if its suffix asks for that format.
    """

    operation: str
    text: str
    literal: Literal | None = None


class Expression(NamedTuple):
    """The steps of an expression, or those of the two sides of a comparison."""

    left: list[Instruction]
    comparison: str | None = None
    right: list[Instruction] | None = None


class _Parser:
    """Recursive descent: sum = product {+- product}; product = factor {*/ factor}; factor = {+-} atom [** factor]."""

    def __init__(self, text: str) -> None:
        self.text = text
        self.tokens = list(_TOKEN.finditer(text))
        self.position = 0
        self.program: list[Instruction] = []

    def peek(self) -> str:
        if self.position >= len(self.tokens):
            return ""
        token = _MODULE.sub("", self.tokens[self.position][0].lower())
        return {"^": "**", "\N{GREEK SMALL LETTER PI}": "pi"}.get(token, token)

    def take(self) -> str:
        token = self.peek()
        self.position += 1
        return token

    def fail(self, wanted: str) -> InputError:
        if _BIT_PATTERN.fullmatch(self.text.strip()):
            return InputError(f"{quoted(self.text)} is not a number; to read it as a bit pattern, give it to --bits")
        if not self.peek():
            return InputError(f"cannot read {quoted(self.text)}: expected {wanted} at the end")
        token = self.tokens[self.position]
        return InputError(
            f"cannot read {quoted(self.text)}: expected {wanted} at character {token.start() + 1}, "
            f"not {quoted(token[0])}"
        )

    def expect(self, token: str) -> None:
        if self.peek() != token:
            raise self.fail(repr(token))
        self.take()

    def emit(self, operation: str, first: int, literal: Literal | None = None) -> None:
        limits.check("steps in an expression", len(self.program) + 1, limits.EXPRESSION_STEPS)
        span = self.text[self.tokens[first].start() : self.tokens[self.position - 1].end()]
        self.program.append(Instruction(operation, " ".join(span.split()), literal))

    def sum(self, depth: int) -> None:
        first = self.position
        self.product(depth)
        while self.peek() in ("+", "-"):
            operation = _OPERATORS[self.take()]
            self.product(depth)
            self.emit(operation, first)

    def product(self, depth: int) -> None:
        first = self.position
        self.factor(depth)
        while self.peek() in ("*", "/"):
            operation = _OPERATORS[self.take()]
            self.factor(depth)
            self.emit(operation, first)

    def factor(self, depth: int) -> None:
        limits.check("levels of nesting in an expression", depth, limits.EXPRESSION_DEPTH)
        first = self.position
        negative = False
        while self.peek() in ("+", "-"):
            negative ^= self.take() == "-"
        start = self.position
        is_number = _NUMBER.fullmatch(self.peek())
        self.atom(depth)
        if self.peek() == "**":
            self.take()
            self.factor(depth + 1)
            self.emit("pow", start)
        elif is_number:
            # The sign belongs to the literal: under a directed mode, -0.1 is not the negation of 0.1.
            operation, _, literal = self.program.pop()
            assert literal is not None
            self.emit(operation, first, literal._replace(negative=negative))
            return
        if negative:
            self.emit("neg", first)

    def atom(self, depth: int) -> None:
        first = self.position
        if number := _NUMBER.fullmatch(self.peek()):
            self.take()
            self.emit("binary32" if number["suffix"] else "literal", first, as_literal(number["digits"]))
        elif self.peek() in CONSTANTS:
            self.emit(self.take(), first)
        elif self.peek() in _FUNCTIONS:
            self.call(depth)
        elif self.peek() == "(":
            self.take()
            self.sum(depth + 1)
            self.expect(")")
        else:
            raise self.fail(f"a number, '(', pi, e or a function ({' '.join(_FUNCTIONS)})")

    def call(self, depth: int) -> None:
        first = self.position
        name = self.take()
        for argument in range(_FUNCTIONS[name]):
            self.expect("," if argument else "(")
            self.sum(depth + 1)
        self.expect(")")
        self.emit(name, first)


def compile_expression(text: str) -> Expression:
    """The steps of `text`, in the order they are evaluated."""
    limits.check("characters in an expression", len(text), limits.LITERAL_LENGTH)
    parser = _Parser(text.replace("\N{MINUS SIGN}", "-"))
    parser.sum(0)
    if not parser.peek():
        return Expression(parser.program)
    if parser.peek() not in COMPARISONS:
        raise parser.fail("one of + - * / **, or a comparison such as ==,")
    comparison = parser.take()
    split = len(parser.program)
    parser.sum(0)
    if parser.peek():
        raise parser.fail("one of + - * / **")
    return Expression(parser.program[:split], comparison, parser.program[split:])
