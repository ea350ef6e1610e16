"""From an op's name and a call's arguments to the listed op and its arguments by name."""

from __future__ import annotations

import re
from collections.abc import Mapping, Sequence
from typing import Any

import torch

from fpsim.errors import InputError, UnsupportedError, quoted

FOREACH = "_foreach_"
_NAME = re.compile(r"aten(?:\.|::)(\w+)(?:\.(\w+))?", re.ASCII)


def split_name(op: Any) -> tuple[str, str]:
    """The op and the overload in a name such as aten.add_.Tensor."""
    match = _NAME.fullmatch(str(op))
    if match is None:
        raise UnsupportedError(f"{quoted(str(op))} is not one of PyTorch's own ops")
    return match[1], match[2] or "default"


def base_name(op: Any) -> str:
    """The name under which an op is listed: add for aten._foreach_add_.List."""
    name = split_name(op)[0].removeprefix(FOREACH)
    return name if name.endswith("__") else name.removesuffix("_")


def bound(schema: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> dict[str, Any]:
    """Every argument by name, in the schema's order, with the defaults filled in."""
    names = [argument.name for argument in schema.arguments]
    if len(args) > len(names) or not kwargs.keys() <= set(names[len(args) :]):
        raise InputError(f"the arguments do not fit {schema.name}")
    given = dict(zip(names, args, strict=False)) | dict(kwargs)
    return {argument.name: given.get(argument.name, argument.default_value) for argument in schema.arguments}


def tensors_in(value: Any) -> list[torch.Tensor]:
    """The tensors in an argument, or in lists of arguments."""
    if isinstance(value, list | tuple):
        return [tensor for item in value for tensor in tensors_in(item)]
    return [value] if isinstance(value, torch.Tensor) else []


def mapped(change: Any, value: Any) -> Any:
    """An argument, with `change` applied to each tensor in it."""
    if isinstance(value, list | tuple):
        return [mapped(change, item) for item in value]
    return change(value) if isinstance(value, torch.Tensor) else value


def flat(value: Any) -> list[Any]:
    """The items of nested lists and tuples, in order."""
    return [leaf for item in value for leaf in flat(item)] if isinstance(value, list | tuple) else [value]
