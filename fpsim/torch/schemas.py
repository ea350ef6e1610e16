"""What an aten op's name and schema say: its arguments by name, and which of them it changes.

Captures, the lowering table and the simulation all read ops through this file. The lists here have what PyTorch's
schemas leave out.
"""

from __future__ import annotations

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cache, lru_cache
from typing import Any, NamedTuple

import torch

from fpsim.errors import InputError, UnsupportedError, quoted

FOREACH = "_foreach_"
HALVES = (torch.float16, torch.bfloat16)
COMPOSITE = torch._C.DispatchKey.CompositeImplicitAutograd
_NAME = re.compile(r"aten(?:\.|::)(\w+)(?:\.(\w+))?", re.ASCII)
_LISTS = (list, tuple)
# An op's name may come from a file, so only so many are remembered.
_NAMES_REMEMBERED = 2**12


def names(text: str) -> frozenset[str]:
    return frozenset(text.split())


# The ops that run a whole recurrent network, each for padded and for packed sequences.
NETWORKS = names("lstm gru rnn_tanh rnn_relu")
NETWORK_OVERLOADS = frozenset(f"{name}.{form}" for name in NETWORKS for form in ("input", "data"))
# These return uninitialised memory, or no tensor at all. As in the lowering table, they go by `base_name`.
VALUELESS = names("""
    empty empty_like empty_strided empty_permuted new_empty new_empty_strided resize resize_as set record_stream
    is_pinned _pin_memory is_same_size _has_compatible_shallow_copy_type _assert_async _assert_scalar
    _reshape_alias _assert_tensor_metadata _fused_sdp_choice sym_size sym_stride sym_numel sym_storage_offset
""")
_UNDECLARED_VIEWS = names("_unsafe_view unsafe_split unsafe_split_with_sizes unsafe_chunk")
# In place, these set all of their first argument, and read none of it.
_FILLS = names("copy fill zero bernoulli cauchy exponential geometric log_normal normal random uniform")
# These return a tensor whose values came from NumPy, a list or a file.
_LOADS = names("lift_fresh set_")
# Copies and casts, with the position of the argument that each one copies.
_COPIES = {"_to_copy": 0, "to": 0, "clone": 0, "contiguous": 0, "reshape": 0, "copy_": 1}
# Batch norm updates these, though its schema says that it does not.
_RUNNING_STATISTICS = ("running_mean", "running_var")


@lru_cache(_NAMES_REMEMBERED)
def split_name(op: Any) -> tuple[str, str]:
    """The op and the overload in a name such as aten.add_.Tensor."""
    match = _NAME.fullmatch(str(op))
    if match is None:
        raise UnsupportedError(f"{quoted(str(op))} is not one of PyTorch's own ops")
    return match[1], match[2] or "default"


@lru_cache(_NAMES_REMEMBERED)
def base_name(op: Any) -> str:
    """The name under which an op is listed: add for aten._foreach_add_.List."""
    name = split_name(op)[0].removeprefix(FOREACH)
    return name if name.endswith("__") else name.removesuffix("_")


class Argument(NamedTuple):
    name: str
    default_value: Any
    is_out: bool
    kwarg_only: bool
    is_written: bool


class Signature(NamedTuple):
    """A schema in plain Python. PyTorch makes new objects each time that it is asked, which is slow."""

    schema: Any
    arguments: tuple[Argument, ...]
    # By name, in the schema's order.
    defaults: dict[str, Any]
    # For each value that the op returns, whether it is a list.
    returns_list: tuple[bool, ...]


# By the id of the schema, which each keeps alive.
_SIGNATURES: dict[int, Signature] = {}


def signature(schema: Any) -> Signature:
    if (known := _SIGNATURES.get(id(schema))) is None:
        arguments = tuple(
            Argument(x.name, x.default_value, x.is_out, x.kwarg_only, bool(x.alias_info and x.alias_info.is_write))
            for x in schema.arguments
        )
        lists = tuple(isinstance(each.type, torch.ListType) for each in schema.returns)
        if len(_SIGNATURES) >= _NAMES_REMEMBERED:
            _SIGNATURES.clear()
        known = _SIGNATURES[id(schema)] = Signature(schema, arguments, {x[0]: x[1] for x in arguments}, lists)
    return known


def bound(schema: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> dict[str, Any]:
    """Every argument by name, in the schema's order, with the defaults filled in."""
    defaults = signature(schema).defaults
    if len(args) > len(defaults) or (kwargs and not kwargs.keys() <= set(list(defaults)[len(args) :])):
        raise InputError(f"the arguments do not fit {schema.name}")
    given = defaults.copy()
    given.update(zip(defaults, args, strict=False), **kwargs)
    return given


def written_arguments(schema: Any) -> list[str]:
    return [argument.name for argument in signature(schema).arguments if argument.is_written]


@dataclass(frozen=True)
class Effects:
    """`names` are all of an op's arguments, `written` those that it changes, and `overwritten` those it does not read.

    `copies` is the position of the argument that it copies or casts, if that is all that it does. `full_name` is as
    in "aten.add.Tensor".
    """

    names: tuple[str, ...]
    written: tuple[str, ...]
    overwritten: tuple[str, ...]
    has_values: bool
    may_be_view: bool
    loads: bool
    copies: int | None
    full_name: str


@cache
def effects(op: Any) -> Effects:
    """The effects of one overload. An extension's op is known only by its schema, whatever its name."""
    name, base = (split_name(op)[0], base_name(op)) if op.namespace == "aten" else ("", "")
    arguments = op._schema.arguments
    written = written_arguments(op._schema)
    if "backward" not in op.name():
        written += [argument.name for argument in arguments if argument.name in _RUNNING_STATISTICS]
    outs = [argument.name for argument in arguments if argument.is_out]
    keeps_books = op.namespace in ("profiler", "prim") or torch.Tag.inplace_view in op.tags
    return Effects(
        names=tuple(argument.name for argument in arguments),
        written=tuple(dict.fromkeys(written)),
        overwritten=(arguments[0].name,) if base in _FILLS and name.endswith("_") else tuple(outs),
        has_values=base not in VALUELESS and not keeps_books,
        may_be_view=op.is_view or name in _UNDECLARED_VIEWS,
        loads=name in _LOADS,
        copies=None if outs else _COPIES.get(name),
        full_name=str(op),
    )


def has_kernel(name: str, key: Any = None) -> bool:
    """Whether this PyTorch has an op such as "aten::add.Tensor", and if a dispatch key is given, a kernel for that."""
    exists = torch._C._dispatch_has_kernel(name)
    return bool(exists and (key is None or torch._C._dispatch_has_kernel_for_dispatch_key(name, key)))


def aten_op(name: str) -> Any:
    """The op of a name in one of fpsim's own lists, such as "add.Tensor" or "dropout"."""
    packet, _, overload = name.partition(".")
    return getattr(getattr(torch.ops.aten, packet), overload or "default")


def taken_apart(op: Any, /, *args: Any, **kwargs: Any) -> Any:
    """Call a composite op as the ops that PyTorch makes it of, past any kernel that stands in for it."""
    return op._op_dk(COMPOSITE, *args, **kwargs)


def dispatches_itself(kind: Any) -> bool:
    """Whether a class of tensors has a `__torch_dispatch__` of its own."""
    return kind.__torch_dispatch__ is not torch.Tensor.__torch_dispatch__


def tensors_in(value: Any) -> list[torch.Tensor]:
    """The tensors in an argument, or in lists of arguments."""
    if not isinstance(value, _LISTS):
        return [value] if isinstance(value, torch.Tensor) else []
    found = []
    for item in value:
        if isinstance(item, torch.Tensor):
            found.append(item)
        elif isinstance(item, _LISTS):
            found += tensors_in(item)
    return found


def mapped(change: Any, value: Any) -> Any:
    """An argument, with `change` applied to each tensor in it."""
    if isinstance(value, _LISTS):
        return [mapped(change, item) for item in value]
    return change(value) if isinstance(value, torch.Tensor) else value


def flat(value: Any) -> list[Any]:
    """The items of nested lists and tuples, in order."""
    if not isinstance(value, _LISTS):
        return [value]
    return [leaf for item in value for leaf in (flat(item) if isinstance(item, _LISTS) else (item,))]
