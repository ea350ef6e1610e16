"""Which line of the user's source an instruction comes from, going by `.file` and `.loc`."""

from __future__ import annotations

import re

from fpsim.gpu.ptx.syntax import Location
from fpsim.gpu.ptx.tokens import Tokens

# The headers of a CUDA toolkit or of its wheels, NVRTC's own, and Triton's standard library.
_LIBRARY = re.compile(
    r"/(cuda(-[\d.]+)?|CUDA/v[\d.]+|cu\d+|targets/[-\w]+)/include/|/include/(cccl|cub|cuda|thrust|crt)/|^/usr/include/"
    r"|/triton/language/|__nv_nvrtc_builtin_header"
)

_Position = tuple[int, int, int]  # file number, line and column


def is_library(path: str) -> bool:
    return _LIBRARY.search(re.sub(r"\\+", "/", path)) is not None


class Locations:
    """Follows the `.loc` directives of one module. `current` is the innermost line that is the user's own."""

    def __init__(self, tokens: Tokens) -> None:
        self.current: Location | None = None
        self._tokens = tokens
        self._seen: dict[_Position, Location | None] = {}
        self._files: dict[int, str] = {}
        # Compilers list the files after the code that refers to them.
        for index in [index for index, token in enumerate(tokens.texts) if token == ".file"]:
            tokens.position = index + 1
            self.read_file()
        tokens.position = 0
        self._libraries = {number for number, path in self._files.items() if is_library(path)}

    def read_file(self) -> None:
        """`.file 1 "path"`, perhaps with a time and a size."""
        number = self._tokens.count()
        if len(self._tokens.peek()) < 2 or not self._tokens.peek().startswith('"'):
            raise self._tokens.expected("a file name in quotes")
        path = self._tokens.take()[1:-1].replace("\\\\", "\\")
        self._files[number] = "".join(letter if letter.isprintable() else "?" for letter in path)
        while self._tokens.accept(","):
            self._tokens.count()

    def read_loc(self) -> None:
        """`.loc file line column`, perhaps with `function_name label, inlined_at file line column`."""
        # LLVM numbers the lines of inline assembly as if each were a line of the source.
        in_asm = self._tokens.line in self._tokens.inline_asm
        position = self._position()
        caller = None
        while self._tokens.accept(","):
            if self._tokens.accept("inlined_at"):
                site = self._position()
                caller = self._seen.get(site) or self._location(site)
            else:
                self._tokens.expect("function_name")
                self._tokens.take()
                if self._tokens.accept("+"):
                    self._tokens.count()
        if in_asm:
            return
        own = self._location(position)
        found = (caller or own) if position[0] in self._libraries else (own or caller)
        self._seen[position] = found
        self.current = found or self.current

    def _position(self) -> _Position:
        return self._tokens.count(), self._tokens.count(), self._tokens.count()

    def _location(self, position: _Position) -> Location | None:
        """None for line 0, which marks code that the compiler made up."""
        file, line, _ = position
        return Location(self._files[file], line) if line and file in self._files else None
