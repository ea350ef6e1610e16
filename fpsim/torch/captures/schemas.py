"""What an operation does to its arguments, from its schema and the few cases that the schema leaves out."""

from __future__ import annotations

from dataclasses import dataclass
from functools import cache
from typing import Any

import torch

# These return uninitialised memory, or only keep books.
_NO_VALUES = frozenset(
    {"empty", "empty_like", "empty_strided", "empty_permuted", "new_empty", "new_empty_strided"}
    | {"resize_", "resize_as_", "set_", "record_stream", "is_pinned", "is_same_size"}
    | {"_has_compatible_shallow_copy_type"}
)
_UNDECLARED_VIEWS = frozenset({"_unsafe_view", "unsafe_split", "unsafe_split_with_sizes", "unsafe_chunk"})
# These set all of their first argument, and read none of it.
_FILLS = frozenset(
    {"copy_", "fill_", "zero_", "_foreach_copy_", "_foreach_zero_"}
    | {"bernoulli_", "cauchy_", "exponential_", "geometric_", "log_normal_", "normal_", "random_", "uniform_"}
)
# These return a tensor whose values came from NumPy, a list or a file.
_LOADS = frozenset({"lift_fresh", "set_"})
_COPIES = frozenset({"_to_copy", "to", "clone", "contiguous", "reshape", "copy_"})
# Batch norm updates these, though its schema says that it does not.
_RUNNING_STATISTICS = ("running_mean", "running_var")


@dataclass(frozen=True)
class Effects:
    """`names` are all of an operation's arguments, `written` those that it changes, `overwritten` without reading."""

    names: tuple[str, ...]
    written: tuple[str, ...]
    overwritten: tuple[str, ...]
    has_values: bool
    may_be_view: bool
    loads: bool
    copies: bool


@cache
def effects(op: Any) -> Effects:
    """The effects of one overload."""
    name = op.overloadpacket.__name__
    arguments = op._schema.arguments
    written = [argument.name for argument in arguments if argument.alias_info and argument.alias_info.is_write]
    if "backward" not in name:
        written += [argument.name for argument in arguments if argument.name in _RUNNING_STATISTICS]
    overwritten = [argument.name for argument in arguments if argument.is_out]
    if name in _FILLS:
        overwritten.append(arguments[0].name)
    keeps_books = op.namespace in ("profiler", "prim") or torch.Tag.inplace_view in op.tags
    return Effects(
        names=tuple(argument.name for argument in arguments),
        written=tuple(dict.fromkeys(written)),
        overwritten=tuple(overwritten),
        has_values=name not in _NO_VALUES and not keeps_books,
        may_be_view=op.is_view or name in _UNDECLARED_VIEWS,
        loads=name in _LOADS,
        copies=name in _COPIES and not any(argument.is_out for argument in arguments),
    )
