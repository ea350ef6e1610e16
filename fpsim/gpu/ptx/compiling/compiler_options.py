"""Tell the compiler options that carry a path or a macro from those that are only switches."""

from __future__ import annotations

import os
import re
from collections.abc import Iterable
from typing import NamedTuple

from fpsim.errors import InputError

_SHORT_NAMES = {
    "--define-macro": "-D",
    "--undefine-macro": "-U",
    "--include-path": "-I",
    "--system-include": "-isystem",
    "--pre-include": "-include",
    "--compiler-bindir": "-ccbin",
}
_WITH_TEXT = re.compile(rf"({'|'.join([*_SHORT_NAMES, *_SHORT_NAMES.values()])})[= ]?(.*)", re.DOTALL)
# The word after one of these, as in `-Xcompiler -DNAME`, is for another program.
_PASSES_ON = re.compile(r"-X[a-z]+|--[a-z]+-options")


def as_path_argument(path: str) -> str:
    """The same path, with no dash, space or other sign in front that a compiler would read a meaning into."""
    return path if re.match(r"[\w./\\]", path) else os.path.join(os.curdir, path)


class TextOption(NamedTuple):
    """An option by its short name, such as `-I`, and its one path or macro. A comma in that is only a comma."""

    name: str
    text: str

    @property
    def words(self) -> list[str]:
        """As a compiler's arguments. A folder that ends in a space gets a slash, or NVRTC would trim it."""
        if self.name in ("-D", "-U"):
            return [self.name + self.text]
        path = as_path_argument(self.text)
        if self.name == "-I":
            return [self.name + (os.path.join(path, "") if path[-1].isspace() else path)]
        return [self.name, path]


def split_options(options: Iterable[str]) -> tuple[list[TextOption], list[str]]:
    """Those with a path or a macro, in any of their spellings, and the words of the rest."""
    with_text, switches = [], []
    words = iter(options)
    for word in words:
        if found := _WITH_TEXT.fullmatch(word):
            text = found[2] or next(words, "")
            if not text:
                raise InputError(f"the compiler option {found[1]} needs a value")
            with_text.append(TextOption(_SHORT_NAMES.get(found[1], found[1]), text))
        else:
            switches += [word, next(words, "")] if _PASSES_ON.fullmatch(word) else [word]
    return with_text, switches
