"""Read the numbers in a user's file or in standard input. Every command that takes data calls `read`.

A file's first bytes tell whether it is a binary array. Anything else is text, which is tried as one number a line, as
a long plain table, as JSON, as an array pasted from a console, and last as any delimited table.
"""

from __future__ import annotations

import io
import os
import re
import sys
from dataclasses import replace
from typing import IO

from fpsim import files, limits
from fpsim.array.intake.sources import Layout, Source
from fpsim.data import binary_files
from fpsim.data.json_files import read_json_objects
from fpsim.data.pastes import output_lines, read_paste
from fpsim.data.pastes.common import Line, joined
from fpsim.data.pastes.matlab import FACTOR
from fpsim.data.pastes.pandas import frame_table
from fpsim.data.read_options import Loaded, ReadOptions
from fpsim.data.tables.columns import choose_column, clean_column, read_columns
from fpsim.data.tables.fast_path import read_long_table
from fpsim.data.tables.headers import COMMENT, Table, read_table
from fpsim.errors import InputError, quoted

# Every control character but tabs, line and page breaks, and the ^Z that ends a DOS file.
_NOT_IN_TEXT = [chr(code) for code in range(32) if chr(code) not in "\t\n\v\f\r\x1a"]


def _one_column(loaded: Loaded, column: str | None) -> Loaded:
    source = loaded.source
    if column is None or column.lower() == "all":
        return loaded
    if source.values.ndim != 2:
        raise InputError(f"--column needs a table, and this is an array of shape {source.values.shape}")
    j = choose_column([], source.values.shape[1], column)
    values = source.values[:, j]
    literals = None if source.literals is None else source.literals[:, j]
    return Loaded(Source(values, source.format, Layout.of(values), literals, private=True), (f"column {j}",))


def read_stream(stream: IO[bytes], options: ReadOptions, suffix: str = "") -> Loaded:
    """The numbers in a seekable binary stream. There must be some, since a sum of none would pass for a result."""
    loaded = _read_any_kind(stream, options, suffix)
    if not loaded.source.values.size:
        raise InputError("it holds no numbers")
    return loaded


def _read_any_kind(stream: IO[bytes], options: ReadOptions, suffix: str) -> Loaded:
    if not (size := stream.seek(0, io.SEEK_END)):
        raise InputError("it is empty")
    stream.seek(0)
    head = stream.read(16)
    stream.seek(0)
    if head.startswith(b"\x93NUMPY"):
        source = binary_files.read_npy(stream, size, options)
    elif head.startswith(b"PK\x03\x04") or (suffix == ".npz" and head.startswith(b"PK")):
        source = binary_files.read_npz(stream, options)
    elif options.raw is not None:
        source = binary_files.read_raw(stream, size, options.raw)
    elif suffix == ".safetensors" or (head[4:9] == b"\0\0\0\0{" and head[9:10] in b'" }\n'):
        source = binary_files.read_safetensors(stream, size, options)
    elif suffix in (".pkl", ".pickle", ".pt", ".pth") or (head[:1] == b"\x80" and head[1:2] in b"\2\3\4\5"):
        raise InputError(binary_files.PICKLE)
    elif suffix in (".npy", ".npz"):
        raise InputError(f"it is not a {suffix} file: it does not begin as one")
    elif suffix in (".bin", ".raw"):
        raise InputError("name the format of its values, as in --raw binary32")
    else:
        limits.check("bytes of text (save large arrays as .npy)", size, limits.TEXT_BYTES)
        return _read_text(files.decode_text(stream.read()), options)
    return _one_column(Loaded(source), options.column)._replace(binary=True)


def _read_text(text: str, options: ReadOptions) -> Loaded:
    if control := next((character for character in _NOT_IN_TEXT if character in text), None):
        raise InputError(
            f"it is no known array format, and holds the control character {quoted(control)}; "
            "if it is UTF-16 with no BOM or other text, save it as plain UTF-8, and if it is bare values, give --raw"
        )
    if replace(options, key=None) == ReadOptions() and (source := clean_column(text)) is not None:
        return Loaded(source)
    found = read_long_table(text, options, _parse) or _parse(text, options)
    return found if isinstance(found, Loaded) else read_columns(found, options)


def _parse(text: str, options: ReadOptions) -> Table | Loaded:
    """A printed array's numbers, or else the text as a table of cells."""
    count = max(text.count("\n"), text.count("\r"))
    limits.check("lines of text that is not a plain table (save large arrays as .npy)", count, limits.TEXT_LINES)
    raw = re.split(r"\r\n|\r|\n", text.rstrip())
    for number, line in enumerate(raw[: options.skip_rows or 0], 1):
        if FACTOR.fullmatch(line):
            raise InputError(f"line {number}: --skip-rows would drop the factor that scales the numbers below it")
    numbered = enumerate(options.unskipped(raw), 1)
    lines = [Line(number, line.rstrip()) for number, line in numbered if line.strip() and not COMMENT.match(line)]
    if re.match(r"(?:\[\s*)?\{", "".join(line.text for line in lines[:2]).lstrip()):
        return read_json_objects(joined(lines), options)
    lines = output_lines(lines)
    if (paste := read_paste(lines, options)) is not None:
        return _one_column(Loaded(paste), options.column)
    frame = frame_table(lines) if options.delimiter is None else None
    del raw, lines  # They take several times the memory of the text.
    return frame or read_table(text, options)


def read(path: str, options: ReadOptions) -> Loaded:
    """The numbers in a file, or in standard input if `path` is "-". Every error names the file."""
    name = "standard input" if path == "-" else path
    with files.reporting(f"read {name}"):
        try:
            if path == "-":
                if sys.stdin is None:
                    raise InputError("it is closed")
                return read_stream(_buffered(sys.stdin.buffer), options)
            with open(path, "rb") as stream:
                suffix = os.path.splitext(path)[1].lower()
                return read_stream(_buffered(stream) if files.is_special(path) else stream, options, suffix)
        except InputError as error:
            raise InputError(f"{name}: {error}") from None


def _buffered(stream: IO[bytes]) -> IO[bytes]:
    """A pipe's contents, in memory. A pipe has no size to check beforehand, so it has the limit of text."""
    held = io.BytesIO()
    while part := stream.read(2**22):
        held.write(part)
        limits.check("bytes from a pipe (pass large arrays as files)", held.tell(), limits.TEXT_BYTES)
    return held
