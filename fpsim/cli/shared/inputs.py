"""From flags to inputs and formats."""

from __future__ import annotations

import importlib
import os
import sys
from collections.abc import Callable, Sequence
from typing import Any

from fpsim.array.intake.sources import Source, natural_format, value_format
from fpsim.data.generators import Generated
from fpsim.data.read_file import read
from fpsim.data.read_options import Loaded, ReadOptions
from fpsim.errors import InputError, first_line, quoted
from fpsim.ieee.arithmetic import Arithmetic
from fpsim.ieee.formats import BINARY32

OptionValues = dict[str, Any]
_PER_FILE = ("column", "key", "raw")
_SHARED = ("delimiter", "decimal", "missing", "comments", "skip_rows", "skip_footer")


def read_files(paths: Sequence[str], flags: OptionValues, table: bool = False) -> list[Loaded]:
    """The files' numbers. --column, --key and --raw apply to every file, or if repeated, to each in turn."""
    if list(paths).count("-") > 1:
        raise InputError("standard input (-) can be read only once")
    loaded = []
    for i, path in enumerate(paths):
        chosen: dict[str, Any] = {}
        for name in _PER_FILE:
            given = flags[name]
            if len(given) > max(len(paths), 1):
                raise InputError(f"--{name} is given {len(given)} times, for {len(paths)} file(s)")
            chosen[name] = (given[0] if len(given) == 1 else given[i] if i < len(given) else None) or None
        shared = {name: flags[name] for name in _SHARED if flags[name] is not None}
        loaded.append(read(path, ReadOptions(**chosen, **shared, table=table)))
    if loaded and all(each.binary for each in loaded) and (flags["skip_rows"] or flags["skip_footer"]):
        raise InputError(f"{paths[0]}: --skip-rows and --skip-footer are for text, and this is a binary file")
    return loaded


def refuse_unused(flags: OptionValues, names: Sequence[str], reason: str) -> None:
    """A flag that would be ignored is an error, since its user expects something of it."""
    for name in names:
        if flags[name] not in (None, ()):
            raise InputError(f"{'-n' if name == 'n' else '--' + name.replace('_', '-')} {reason}")


def refuse_reading_flags(flags: OptionValues) -> None:
    refuse_unused(flags, (*_PER_FILE, *_SHARED), "says how to read a file, and no file is given")


def describe(path: str, loaded: Loaded) -> str:
    notes = f" ({'; '.join(loaded.notes)})" if loaded.notes else ""
    return ("standard input" if path == "-" else path) + notes


def arithmetic_from(flags: OptionValues, sources: Sequence[Source]) -> Arithmetic:
    """The arithmetic that the flags spell out, with the format that `arithmetic=None` would have by default."""
    default = natural_format(sources, flags["storage"])
    edges = {name: flags[name] for name in ("flush_subnormals", "saturate")}
    return Arithmetic(default if flags["format"] is None else flags["format"], flags["rounding"], **edges)


def generated(flags: OptionValues, shape: tuple[int, ...], offset: int = 0) -> Generated:
    """Data in the storage format. `offset` is added to the data's seed, to tell two inputs apart."""
    fmt = value_format(flags["storage"] or flags["format"] or BINARY32)
    data = "normal" if flags["data"] is None else flags["data"]
    seed = (flags["data_seed"] or 0) + offset
    return Generated(data, shape, fmt, seed, flags["saturate"])


def import_function(target: str) -> Callable[..., Any]:
    """The function that `module:function` names. The module may be a file in the current folder."""
    module, _, attribute = target.partition(":")
    if not module or not attribute:
        raise InputError(f"name a function as module:function, such as numpy:sum, not {quoted(target)}")
    if os.getcwd() not in sys.path:
        sys.path.append(os.getcwd())
    try:
        found: Any = importlib.import_module(module.removesuffix(".py").replace("/", "."))
        for name in attribute.split("."):
            found = getattr(found, name)
    except Exception as error:
        raise InputError(f"cannot load {target}: {first_line(error)}") from None
    if not callable(found):
        raise InputError(f"{target} is not a function")
    function: Callable[..., Any] = found
    return function
