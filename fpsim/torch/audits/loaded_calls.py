"""A capture's record as a call that PyTorch could make, with real tensors, dtypes and lists."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import cache, partial
from typing import Any

import torch

from fpsim.errors import FpsimError, InputError, UnsupportedError, quoted
from fpsim.torch.audits.lazy_tensors import deferred
from fpsim.torch.captures.records import Record, StoredTensor, Symbol
from fpsim.torch.lowering.table import listed_overload
from fpsim.torch.schemas import flat, mapped, signature, tensors_in

# An op that returns two lists gives an LSTM's hidden and cell state in the first.
_STATES = 2
# What fpsim raises on a call that it cannot run, and what a program or PyTorch raises on arguments no real call had.
CALL_ERRORS = (FpsimError, ArithmeticError, AttributeError, LookupError, RuntimeError, TypeError, ValueError)


@dataclass(frozen=True)
class LoadedCall:
    """An op with its arguments as they were before it ran. `mutated` has those that it changed, as they were after.

    `device` is the type of device that ran it, such as "cuda".
    """

    op: str
    args: Sequence[Any]
    kwargs: Mapping[str, Any]
    mutated: Mapping[str, Any]
    returned: list[Any]
    device: str = "cpu"

    @property
    def written(self) -> list[Any]:
        """What it returned, and then the tensors that it overwrote."""
        return [*flat(self.returned), *tensors_in(list(self.mutated.values()))]

    def mapped(self, change: Callable[..., torch.Tensor]) -> LoadedCall:
        """The call with each tensor changed, and only once if it is there twice."""
        return self._with(partial(mapped, cache(change)))

    def item(self, position: int) -> LoadedCall:
        """The share of a `_foreach_` call that concerns one item of its lists."""
        return self._with(lambda value: value[position : position + 1] if isinstance(value, list | tuple) else value)

    def _with(self, change: Callable[[Any], Any]) -> LoadedCall:
        kwargs, mutated = ({name: change(x) for name, x in each.items()} for each in (self.kwargs, self.mutated))
        return LoadedCall(
            self.op, [*map(change, self.args)], kwargs, mutated, [*map(change, self.returned)], self.device
        )


def _nested(outputs: list[Any], returns_list: tuple[bool, ...]) -> list[Any]:
    """A flat list of outputs, with the lists among them put back."""
    lists = [i for i, is_list in enumerate(returns_list) if is_list]
    nested = list(outputs)
    for i in lists:
        length = len(nested) - len(returns_list) + 1 if i == lists[-1] else _STATES
        nested[i : i + length] = [nested[i : i + length]]
    return nested


def _to_torch(value: Any, tensor: Callable[[StoredTensor], torch.Tensor] = deferred) -> Any:
    """An argument as PyTorch takes it. Every device becomes the CPU, and an object such as a generator None."""
    if isinstance(value, StoredTensor):
        return tensor(value)
    if not isinstance(value, Symbol):
        return [_to_torch(item, tensor) for item in value] if isinstance(value, list | tuple) else value
    if value.kind in ("object", "device"):
        return torch.device("cpu") if value.kind == "device" else None
    # Not getattr, which would let a file choose one of PyTorch's lazy modules to import.
    found = vars(torch).get(value.name)
    if not isinstance(found, getattr(torch, value.kind)):
        raise InputError(f"this PyTorch has no {value.kind} {quoted(value.name)}")
    return found


def load(record: Record) -> LoadedCall:
    """The call, on the CPU. A tensor that is both returned and overwritten is loaded once."""
    results: dict[StoredTensor, torch.Tensor] = {}

    def once(stored: StoredTensor) -> torch.Tensor:
        if (tensor := results.get(stored)) is None:
            tensor = results[stored] = deferred(stored)
        return tensor

    kwargs = {name: _to_torch(value) for name, value in record.kwargs.items()}
    mutated = {name: _to_torch(value, once) for name, value in record.mutated.items()}
    returned = _to_torch(flat(record.outputs), once)
    with suppress(UnsupportedError):
        returns_list = signature(listed_overload(record.op)._schema).returns_list
        returned = _nested(returned, returns_list) if returns_list else [None]
    return LoadedCall(record.op, _to_torch(record.args), kwargs, mutated, returned, record.device_type)
