"""Turn a command's arguments into inputs: files, generated data, the arithmetic, and the user's own functions."""

from __future__ import annotations

import importlib
import io
import os
import sys
from collections.abc import Callable, Sequence
from typing import Any, cast

import numpy as np

from fpsim import limits
from fpsim.array.intake.sources import Source, natural_format, value_format
from fpsim.cli.shared.typed_numbers import TypedNumbers
from fpsim.compute.operations.linear import Linear
from fpsim.compute.operations.registry import operation_class
from fpsim.data.generators import Generated, as_count
from fpsim.data.read_file import read, read_stream
from fpsim.data.read_options import Loaded, ReadOptions
from fpsim.errors import InputError, first_line, quoted
from fpsim.ieee.arithmetic import Arithmetic
from fpsim.ieee.formats import BINARY32

# Each flag's value, by the flag's name, as click passes them to a command.
OptionValues = dict[str, Any]
_PER_FILE = ("column", "key", "raw")
_SHARED = ("delimiter", "decimal", "missing", "comments", "skip_rows", "skip_footer")


def _read(path: str, options: ReadOptions) -> Loaded:
    return read_stream(io.BytesIO(path.encode()), options) if isinstance(path, TypedNumbers) else read(path, options)


def read_files(paths: Sequence[str], given: OptionValues, shaping: Sequence[OptionValues] = ()) -> list[Loaded]:
    """The files' numbers. --column, --key and --raw apply to every file, or if repeated, to each in turn.

    `shaping` has each file's `table` and `vector`, as in ReadOptions. Without it, a text is read as a vector.
    """
    if list(paths).count("-") > 1:
        raise InputError("standard input (-) can be read only once")
    loaded = []
    for i, path in enumerate(paths):
        chosen = dict(shaping[i]) if shaping else {}
        for name in _PER_FILE:
            names = given[name]
            if len(names) > max(len(paths), 1):
                raise InputError(f"--{name} is given {len(names)} times, for {len(paths)} file(s)")
            chosen[name] = (names[0] if len(names) == 1 else names[i] if i < len(names) else None) or None
        shared = {name: given[name] for name in _SHARED if given[name] is not None}
        loaded.append(_read(path, ReadOptions(**chosen, **shared)))
    if loaded and all(each.binary for each in loaded) and (given["skip_rows"] or given["skip_footer"]):
        raise InputError(f"{paths[0]}: --skip-rows and --skip-footer are for text, and this is a binary file")
    return loaded


def _shaping(op: Any, position: int, axis: Any) -> OptionValues:
    """How one input of an operation takes text, whose rows and columns do not say how many axes were meant."""
    kind = operation_class(op)
    if position in kind.vector_inputs:
        return {}
    needs_matrix = position in kind.matrix_inputs or axis not in (None, -1)
    return {"table": kind.takes_matrices or callable(op) or axis is not None, "vector": not needs_matrix}


def read_operands(op: Any, paths: Sequence[str], given: OptionValues, axis: Any) -> list[Loaded]:
    """An operation's inputs. A single column of text is a vector, wherever no matrix is needed."""
    loaded = read_files(paths, given, [_shaping(op, position, axis) for position in range(len(paths))])
    if operation_class(op) is Linear and len(loaded) > 1 and not loaded[0].binary:
        x, weight = loaded[0].source, loaded[1].source
        if x.values.ndim == 1 and weight.values.shape[-1:] == (1,):
            # The layer has one feature, so the column is a batch.
            loaded[0] = loaded[0]._replace(source=x.part(cast(slice, np.s_[:, None])))
    return loaded


def refuse_unused(given: OptionValues, names: Sequence[str], reason: str) -> None:
    """A flag that would be ignored is an error, since its user expects something of it."""
    for name in names:
        if given.get(name) not in (None, ()):
            raise InputError(f"{'-n' if name == 'n' else '--' + name.replace('_', '-')} {reason}")


def refuse_reading_flags(given: OptionValues) -> None:
    refuse_unused(given, (*_PER_FILE, *_SHARED), "says how to read a file, and no file is given")


def describe(path: str, loaded: Loaded) -> str:
    notes = f" ({'; '.join(loaded.notes)})" if loaded.notes else ""
    if isinstance(path, TypedNumbers):
        return "the command line" + notes
    return ("standard input" if path == "-" else path) + notes


def arithmetic_from(given: OptionValues, sources: Sequence[Source]) -> Arithmetic:
    """The arithmetic that the flags spell out, with the format that `arithmetic=None` would have by default."""
    default = natural_format(sources, given["storage"])
    edges = {name: given[name] for name in ("flush_subnormals", "saturate")}
    return Arithmetic(default if given["format"] is None else given["format"], given["rounding"], **edges)


def parse_shape(subject: str, text: str, limit: int = limits.ELEMENTS) -> tuple[int, ...]:
    """Sizes such as 64x768 or 1e6. `subject` is what an error calls one of them."""
    return tuple(as_count(subject, size, limit) for size in text.lower().split("x"))


def generated(given: OptionValues, shape: tuple[int, ...], offset: int = 0) -> Generated:
    """Data in the storage format. `offset` is added to the data's seed, to tell two inputs apart."""
    fmt = value_format(given["storage"] or given["format"] or BINARY32)
    data = "normal" if given["data"] is None else given["data"]
    seed = (given["data_seed"] or 0) + offset
    return Generated(data, shape, fmt, seed, given["saturate"])


def operation_named(op: str) -> Any:
    """An operation's name, checked, or the function that `module:function` names."""
    if ":" in op:
        return import_function(op)
    operation_class(op)
    return op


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
