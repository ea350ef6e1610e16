"""A record of a capture as the call that it was, with PyTorch's tensors in place of the stored ones."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch

from fpsim.errors import UnsupportedError
from fpsim.torch.audits.lazy_tensors import deferred
from fpsim.torch.captures.records import Record, to_torch
from fpsim.torch.lowering.table import listed_overload
from fpsim.torch.schemas import flat, mapped, tensors_in

# An op that returns two lists gives an LSTM's hidden and cell state in the first.
_STATES = 2


@dataclass(frozen=True)
class LoadedCall:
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

    def mapped(self, change: Callable[..., torch.Tensor]) -> LoadedCall:
        """The call with each tensor changed once, so that an argument that it left alone stays one tensor."""
        changed: dict[int, torch.Tensor] = {}

        def once(tensor: torch.Tensor) -> torch.Tensor:
            if id(tensor) not in changed:
                changed[id(tensor)] = change(tensor)
            return changed[id(tensor)]

        return self._with(lambda value: mapped(once, value))

    def item(self, position: int) -> LoadedCall:
        """The share of a `_foreach_` call that concerns one position in its lists."""
        return self._with(lambda value: value[position : position + 1] if isinstance(value, list | tuple) else value)

    def _with(self, change: Callable[[Any], Any]) -> LoadedCall:
        args, args_after, returned = ([*map(change, each)] for each in (self.args, self.args_after, self.returned))
        kwargs, kwargs_after = ({k: change(x) for k, x in each.items()} for each in (self.kwargs, self.kwargs_after))
        return LoadedCall(self.op, args, kwargs, args_after, kwargs_after, returned)


def _nested(outputs: list[Any], schema: Any) -> list[Any]:
    """A flat list of outputs, with the lists among them put back."""
    lists = [i for i, each in enumerate(schema.returns) if isinstance(each.type, torch.ListType)]
    nested = list(outputs)
    for i in lists:
        length = len(nested) - len(schema.returns) + 1 if i == lists[-1] else _STATES
        nested[i : i + length] = [nested[i : i + length]]
    return nested


def load(record: Record) -> LoadedCall:
    """The call, on the CPU. A tensor that is both returned and overwritten is loaded once."""
    args, kwargs, mutated = to_torch((record.args, dict(record.kwargs), dict(record.mutated)), deferred)
    loaded = dict(zip(flat(list(record.mutated.values())), flat(list(mutated.values())), strict=True))
    outputs = [loaded[output] if output in loaded else to_torch(output, deferred) for output in flat(record.outputs)]
    try:
        schema = listed_overload(record.op)._schema
    except UnsupportedError:
        return LoadedCall(record.op, args, kwargs, args, kwargs, outputs)
    args_after = [mutated.get(argument.name, value) for argument, value in zip(schema.arguments, args, strict=False)]
    kwargs_after = {name: mutated.get(name, value) for name, value in kwargs.items()}
    return LoadedCall(
        record.op, args, kwargs, args_after, kwargs_after, _nested(outputs, schema) if schema.returns else [None]
    )
