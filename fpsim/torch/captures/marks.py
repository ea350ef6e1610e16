"""What a capture's marks say: the tensors that a model returned, and the settings of modules and optimisers."""

from __future__ import annotations

import dataclasses
from collections.abc import Mapping
from typing import Any

import numpy as np
import torch

from fpsim.torch.captures.storages import storable_text

_LONGEST_TUPLE = 8
_DEEPEST_NEST = 8


def nested_tensors(value: Any, depth: int = 0) -> list[torch.Tensor]:
    """The tensors in a nest of tuples, lists, dicts and dataclasses. A dict's are in the order of its keys."""
    if isinstance(value, torch.Tensor):
        return [value]
    if isinstance(value, Mapping):
        value = [value[key] for key in sorted(value, key=str)]
    elif dataclasses.is_dataclass(value):
        value = [getattr(value, field.name, None) for field in dataclasses.fields(value)]
    if not isinstance(value, list | tuple) or depth == _DEEPEST_NEST:
        return []
    return [tensor for item in value for tensor in nested_tensors(item, depth + 1)]


def _number(value: Any) -> Any:
    return value.item() if isinstance(value, np.generic) else value


def _is_plain(value: Any) -> bool:
    return value is None or isinstance(value, float) or (isinstance(value, int) and value.bit_length() < 64)


def plain_settings(attributes: Mapping[Any, Any]) -> dict[str, Any]:
    """The public numbers, flags and short tuples of those. Text is left out, since it may be a path."""
    settings: dict[str, Any] = {}
    for name, value in attributes.items():
        if not isinstance(name, str) or name.startswith("_"):
            continue
        if _is_plain(_number(value)):
            settings[storable_text(name)] = _number(value)
        elif isinstance(value, tuple) and len(value) <= _LONGEST_TUPLE and all(map(_is_plain, map(_number, value))):
            settings[storable_text(name)] = [_number(item) for item in value]
    return settings


def group_settings(group: Mapping[Any, Any]) -> dict[str, Any]:
    """The options of an optimiser's parameter group. A rate may be a tensor, and `betas` a list."""

    def option(value: Any) -> Any:
        if isinstance(value, list | tuple):
            return tuple(option(item) for item in value)
        return float(value) if isinstance(value, torch.Tensor) and value.numel() == 1 else value

    return plain_settings({name: option(value) for name, value in group.items() if name != "params"})
