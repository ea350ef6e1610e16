"""A record of a capture as the call that it was, with its tensors loaded."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch

from fpsim.errors import UnsupportedError
from fpsim.torch.captures.records import Record, to_torch
from fpsim.torch.lowering.schemas import listed_overload, tensors_in

# An op that returns two lists gives an LSTM's hidden and cell state in the first.
_STATES = 2


@dataclass(frozen=True)
class Call:
    """An op with its arguments before and after it ran, and what it returned."""

    op: str
    args: Sequence[Any]
    kwargs: Mapping[str, Any]
    args_after: Sequence[Any]
    kwargs_after: Mapping[str, Any]
    returned: list[Any]

    @property
    def written(self) -> list[Any]:
        """What it returned, and then the tensors that it overwrote."""
        before = tensors_in([*self.args, *self.kwargs.values()])
        after = tensors_in([*self.args_after, *self.kwargs_after.values()])
        return [*flat(self.returned), *(new for old, new in zip(before, after, strict=True) if new is not old)]


def flat(value: Any) -> list[Any]:
    return [leaf for item in value for leaf in flat(item)] if isinstance(value, list | tuple) else [value]


def _nested(outputs: list[Any], schema: Any) -> list[Any]:
    """A flat list of outputs, with the lists among them put back."""
    lists = [i for i, each in enumerate(schema.returns) if isinstance(each.type, torch.ListType)]
    nested = list(outputs)
    for i in lists:
        length = len(nested) - len(schema.returns) + 1 if i == lists[-1] else _STATES
        nested[i : i + length] = [nested[i : i + length]]
    return nested


def load(record: Record) -> Call:
    """The call, on the CPU. A tensor that is both returned and overwritten is loaded once."""
    args, kwargs = to_torch(record.args), to_torch(dict(record.kwargs))
    mutated = to_torch(dict(record.mutated))
    loaded = dict(zip(flat(list(record.mutated.values())), flat(list(mutated.values())), strict=True))
    outputs = [loaded[output] if output in loaded else to_torch(output) for output in flat(record.outputs)]
    try:
        schema = listed_overload(record.op)._schema
    except UnsupportedError:
        return Call(record.op, args, kwargs, args, kwargs, outputs)
    args_after = [mutated.get(argument.name, value) for argument, value in zip(schema.arguments, args, strict=False)]
    kwargs_after = {name: mutated.get(name, value) for name, value in kwargs.items()}
    return Call(
        record.op, args, kwargs, args_after, kwargs_after, _nested(outputs, schema) if schema.returns else [None]
    )
