"""Nested lists, bare or in a call, as Python, NumPy, PyTorch, JAX, CuPy and TensorFlow print them."""

from __future__ import annotations

import re
from typing import Any

from fpsim.array.intake.sources import Source, widest
from fpsim.data.number_spellings import is_number
from fpsim.data.pastes.common import Line, check_shape, joined, literal, stated_format, to_source
from fpsim.data.read_options import ReadOptions
from fpsim.errors import InputError, quoted
from fpsim.ieee.formats import BINARY64, Format

DEEPEST = 32
_ARRAY_CALL = r"[\w.]{0,40}(?:[aA]rray|[tT]ensor|matrix|constant|Index)\s*\("
_SCALAR_CALL = r"(?:np|numpy)\.(?P<type>\w+)\("
# TensorFlow's repr, up to the NumPy array or the number inside it.
_TENSORFLOW = re.compile(r"<tf\.\w+:? (?:'[^']*' )?shape=(?P<shape>\([\d, ]*\)),? dtype=(?P<type>\w+), numpy=")
# Words before the array, as in `x:`, `w[0] =` or `grad (before)`. Commas and tabs would be a table's.
_LABEL = r"(?:[^\[\]{}(),;\t\"\n]|(?<=\w)\[\w+\]|\([^\W\d]\w*\)){0,200}?(?:[:=]\s*| )"
_OPENING = re.compile(
    rf"(?:Parameter containing:\s*)?(?P<label>{_LABEL}|)"
    rf"(?P<array>(?P<call>{_ARRAY_CALL}|{_SCALAR_CALL}|<tf\.)\s*(?P<list>\[)?|\[)"
)
_UNIT = re.compile(r"\[[^\W\d][^\]\n]*\].*\n")  # A header such as "[mm]" is no array.
_TOKEN = re.compile(rf"\s*(?P<token>(?P<call>{_ARRAY_CALL}|{_SCALAR_CALL})|[\[\](),>]|[^\s\[\](),>]+)")
_ARGUMENT = re.compile(
    r"\s*,\s*(?:(?P<name>\w+)\s*=\s*)?(?P<value>\([\d, ]*\)|<[\w:. ]*>|'[^']*'|\"[^\"]*\"|[\w.:]+(?:\([^()]*\))?)"
)
# Arguments that say nothing of the values.
_HARMLESS = frozenset(("device", "requires_grad", "grad_fn", "weak_type", "name", "order", "copy"))
# NumPy leaves out the dtype of floats only when it is float64.
_NUMPY_CALL = re.compile(r"(?:(?:np|numpy)\.)?(?:array|matrix)\s*\(")
_FRACTIONAL = re.compile(r"[.eE]")


class _Parser:
    """Reads one array from `position` on. `formats` and `shape` collect what the text states about it."""

    def __init__(self, text: str, position: int, missing: str | None) -> None:
        self.text = text
        self.position = position
        self.missing = missing
        self.line = text.count("\n", 0, position) + 1
        self.formats: set[Format | None] = set()
        self.shape: tuple[int, ...] | None = None

    def take(self, pattern: re.Pattern[str]) -> re.Match[str] | None:
        if found := pattern.match(self.text, self.position):
            self.line += found[0].count("\n")
            self.position = found.end()
        return found

    def token(self) -> re.Match[str]:
        if found := self.take(_TOKEN):
            return found
        raise InputError(f"line {self.line}: a bracket is never closed")

    def expect(self, closing: str) -> None:
        if (found := self.token()["token"]) != closing:
            raise InputError(f"line {self.line}: unexpected {quoted(found)} after the array")

    def value(self, token: re.Match[str], depth: int) -> list[Any]:
        """The list, call or number that starts at `token`, in a list of one; of none, if it is skipped."""
        if depth > DEEPEST:
            raise InputError(f"line {self.line}: the brackets nest more than {DEEPEST} deep")
        if token["call"]:
            return self.call(token, depth)
        if token["token"] != "[":
            return literal(token["token"].strip("\"',"), f"line {self.line}", self.missing)
        items: list[Any] = []
        awaited = True  # A comma where a value is awaited marks a missing one.
        while (token := self.token())["token"] != "]":
            if token["token"] != "," or awaited:
                items += self.value(token, depth + 1)
            awaited = token["token"] == ","
        return [items]

    def call(self, token: re.Match[str], depth: int) -> list[Any]:
        start = self.position
        content = self.value(self.token(), depth + 1)
        dtype = token["type"]
        if _NUMPY_CALL.fullmatch(token["call"]) and _FRACTIONAL.search(self.text, start, self.position):
            dtype = "float64"
        while argument := self.take(_ARGUMENT):
            name = argument["name"] or "dtype"
            value = argument["value"]
            if name == "dtype":
                # Python's float is binary64, and PyTorch's is binary32.
                spelled = re.sub(r"^(?:\w+\.)*dtype\(|[)'\"]", "", value)
                dtype = "float64" if spelled in ("float", "np.float", "np.float_") else spelled.rpartition(".")[2]
            elif name in ("shape", "size"):
                self.shape = _shape(value) if depth == 0 else None
            elif name not in _HARMLESS:
                raise InputError(f"line {self.line}: fpsim does not know what {quoted(name + '=')} does to the array")
        self.expect(")")
        self.formats.add(None if dtype is None else stated_format(dtype, self.line))
        return content

    def array(self) -> Source:
        wrapper = self.take(_TENSORFLOW)
        content = self.value(self.token(), 0)
        if wrapper:
            self.expect(">")
            self.formats = {stated_format(wrapper["type"], self.line)}
            self.shape = _shape(wrapper["shape"])
        if rest := self.text[self.position :].strip():
            self.token()
            raise InputError(f"line {self.line}: unexpected {quoted(rest)} after the array")
        source = to_source(content[0] if content else [], self.format())
        if self.shape is not None and self.missing != "skip" and (source.values.size or 0 not in self.shape):
            check_shape(self.shape, source.values.shape, self.line)
        return source

    def format(self) -> Format | None:
        """The outer call's format. In a list of calls only binary64 counts, since it holds whatever is beside them."""
        stated = [fmt for fmt in self.formats if fmt is not None]
        if self.text.endswith("]") or len(self.formats) > 1:
            return BINARY64 if BINARY64 in stated else None
        return widest(stated) if stated else None


def _shape(text: str) -> tuple[int, ...]:
    return tuple(int(size) for size in re.findall(r"\d{1,18}", text))


def _is_array(opening: re.Match[str], text: str) -> bool:
    """Whether the text is one array, and not a table whose first cell has a bracket or a call."""
    if opening["call"]:
        return bool(opening["list"]) or opening["call"] == "<tf." or ("\n" not in text and text.endswith(")"))
    if _UNIT.match(text, opening.start("array")) and not text.endswith("]"):
        return False
    return not opening["label"] or opening["label"].rstrip().endswith("=") or text.endswith("]")


def read(lines: list[Line], options: ReadOptions) -> Source | None:
    """An array after an optional label, as in `x: tensor([1., 2.], device='cuda:0')`."""
    if not any(character in line.text for line in lines[:2] for character in "[(<"):
        return None
    text = joined(lines)
    opening = _OPENING.match(text, len(text) - len(text.lstrip()))
    if opening is None or not _is_array(opening, text.lstrip("\n") if opening["call"] else text):
        return None
    parser = _Parser(text, opening.start("array"), options.missing)
    if any(map(is_number, re.split(r"[\s:=]+", opening["label"]))):
        raise InputError(f"line {parser.line}: {quoted(opening['label'].strip())} has a number outside the array")
    return parser.array()
