"""The calls of a capture that a comparison looks at. Copies and casts are skipped, since each device has its own."""

from __future__ import annotations

import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import groupby
from typing import Any

import torch

from fpsim.array.containers import Array
from fpsim.errors import InputError
from fpsim.torch.captures.records import Record, StoredTensor, Symbol, tensors_in
from fpsim.torch.lowering.table import listed_overload
from fpsim.torch.lowering.unrounded import DROPOUTS, RANDOM, applies_dropout
from fpsim.torch.schemas import bound, split_name

WEIGHT_ROLES = ("parameter", "buffer")
# Each device moves and packs data in its own way. Such a call's result stands for the argument at this position.
_COPIES = {"_to_copy": 0, "to": 0, "clone": 0, "contiguous": 0, "reshape": 0, "lift_fresh_copy": 0, "copy": 1}
_BOOKKEEPING = ("_local_scalar_dense", "item", "_cudnn_rnn_flatten_weight", "_cudnn_init_dropout_state")
# PyTorch chooses these by device, where another device runs several plain ops or a kernel of its own.
_KERNEL = re.compile(r"cudnn|mps|mkldnn|miopen|fused|foreach|scaled_dot_product|native_|_transformer|^linear")
_FUSED_DROPOUTS = ("native_dropout", "_fused_dropout")
# These say where a result is kept or how a kernel is chosen, and not what is computed.
_INCIDENTAL = ("device", "layout", "pin_memory", "memory_format", "generator", "benchmark", "deterministic")


@dataclass(eq=False)
class ComparedCall:
    """A record whose `inputs` have the name and source of what they are copies of."""

    record: Record
    inputs: list[StoredTensor]

    @cached_property
    def op(self) -> str:
        return _short_name(self.record.op)

    @cached_property
    def outputs(self) -> list[StoredTensor]:
        return list(tensors_in(self.record.outputs))

    @cached_property
    def settings(self) -> dict[str, Any]:
        """The arguments by name, with a tensor's dtype in its place."""
        record = self.record
        try:
            given = bound(_schema(record.op), record.args, record.kwargs)
        except InputError:
            given = {f"argument {i + 1}": value for i, value in enumerate(record.args)} | dict(record.kwargs)
        return {name: _setting(value) for name, value in given.items() if name not in _INCIDENTAL}

    @property
    def is_kernel(self) -> bool:
        return bool(_KERNEL.search(self.op))

    @property
    def draws(self) -> bool:
        """Whether its result is a random draw."""
        return self.op in RANDOM or (self.op in DROPOUTS and self.draws_inside)

    @property
    def draws_inside(self) -> bool:
        """Whether it applies a dropout mask that it does not show."""
        return applies_dropout(self.settings)

    def drawn(self) -> Array:
        """What it drew. One device's dropout returns a mask of booleans beside its result, another's of floats."""
        values = self.outputs[-1 if self.op in _FUSED_DROPOUTS else 0].numpy()
        return values == 0 if self.op in DROPOUTS else values


def _short_name(op: str) -> str:
    """add, for aten.add_.Tensor."""
    return op.removeprefix("aten.").rpartition(".")[0].removesuffix("_") or op


def _schema(op: str) -> Any:
    """Only listed names are looked up, since the file may be a stranger's."""
    if _short_name(op) not in RANDOM:
        return listed_overload(op)._schema
    name, overload = split_name(op)
    packet: Any = getattr(torch.ops.aten, name, None)
    if packet is None or overload not in packet.overloads():
        raise InputError(f"this PyTorch has no {op}")
    return getattr(packet, overload)._schema


def _setting(value: Any) -> Any:
    if isinstance(value, list | tuple):
        return [_setting(item) for item in value]
    if isinstance(value, StoredTensor):
        return f"a tensor of {value.dtype}"
    return value.name if isinstance(value, Symbol) else value


def _calls(records: Iterable[Record]) -> Iterator[ComparedCall]:
    originals: dict[int | None, StoredTensor] = {}

    def traced(tensor: StoredTensor) -> StoredTensor:
        original = originals.get(tensor.source)
        if original is None:
            return tensor
        labelled = tensor if tensor.role else original
        return replace(tensor, role=labelled.role, name=labelled.name, source=original.source)

    for record in records:
        op = _short_name(record.op)
        inputs = [traced(tensor) for tensor in record.inputs]
        if op in _COPIES and _COPIES[op] < len(inputs):
            originals[record.index] = inputs[_COPIES[op]]
        elif op not in _BOOKKEEPING and any(tensors_in(record.outputs)):
            yield ComparedCall(record, [tensor for tensor in inputs if tensor.role != "overwritten"])


def steps(records: Iterable[Record]) -> Iterator[tuple[int, list[ComparedCall]]]:
    """Each step's number and calls."""
    for step, group in groupby((each for each in records if not each.is_mark), key=lambda record: record.step):
        yield step, list(_calls(group))
