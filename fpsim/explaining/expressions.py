"""Parse arithmetic expressions into postfix steps. Nothing here evaluates Python."""

from __future__ import annotations

import re
from typing import NamedTuple

from fpsim import limits
from fpsim.errors import InputError, quoted
from fpsim.ieee.literals import DECIMAL, HEXADECIMAL, Literal, as_literal

SYMBOLS = {"add": "+", "sub": "-", "mul": "*", "div": "/"}
_OPERATORS = {symbol: name for name, symbol in SYMBOLS.items()}
_FUNCTIONS = {"sqrt": 1, "fma": 3}
_NUMBER = re.compile(rf"{HEXADECIMAL}|{DECIMAL}|inf(?:inity)?|nan", re.IGNORECASE | re.ASCII)
_TOKEN = re.compile(rf"{HEXADECIMAL}|{DECIMAL}|[a-z_]\w*|\S", re.IGNORECASE | re.ASCII)


class Instruction(NamedTuple):
    """Push a literal (when `operation` is "literal"), or apply an operation to the top of the stack."""

    operation: str
    text: str
    literal: Literal | None = None


class _Parser:
    """Recursive descent: sum = product {+- product}; product = factor {*/ factor}."""

    def __init__(self, text: str) -> None:
        self.text = text
        self.tokens = list(_TOKEN.finditer(text))
        self.position = 0
        self.program: list[Instruction] = []

    def peek(self) -> str:
        return self.tokens[self.position][0].lower() if self.position < len(self.tokens) else ""

    def take(self) -> str:
        token = self.peek()
        self.position += 1
        return token

    def fail(self, wanted: str) -> InputError:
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
        if _NUMBER.fullmatch(self.peek()):
            # The sign belongs to the literal: under a directed mode, -0.1 is not the negation of 0.1.
            literal = as_literal(self.take())._replace(negative=negative)
            self.emit("literal", first, literal)
            return
        if self.peek() in _FUNCTIONS:
            self.call(depth)
        elif self.peek() == "(":
            self.take()
            self.sum(depth + 1)
            self.expect(")")
        else:
            raise self.fail("a number, '(', sqrt or fma")
        if negative:
            self.emit("neg", first)

    def call(self, depth: int) -> None:
        first = self.position
        name = self.take()
        for argument in range(_FUNCTIONS[name]):
            self.expect("," if argument else "(")
            self.sum(depth + 1)
        self.expect(")")
        self.emit(name, first)


def compile_expression(text: str) -> list[Instruction]:
    """The steps of `text`, in the order they are evaluated."""
    limits.check("characters in an expression", len(text), limits.LITERAL_LENGTH)
    parser = _Parser(text.replace("\N{MINUS SIGN}", "-"))
    parser.sum(0)
    if parser.peek():
        raise parser.fail("one of + - * /")
    return parser.program
