"""Running an op as a rule of the lowering table, on `DeviceArray`s.

PyTorch's meta kernel gives a call's errors, and the types, shapes and strides of its results, whatever the device. That
is slow, so it is asked once for each kind of call, and the answer is kept as a `_Plan`.
"""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import Any

import torch

from fpsim.errors import UnsupportedError
from fpsim.torch.lowering.calls import RENAMES, forced, taken_arguments
from fpsim.torch.lowering.cuts import tensors_of
from fpsim.torch.lowering.table import Results, Rule
from fpsim.torch.reproducing.calls import Call, Op, store
from fpsim.torch.reproducing.device_array import DeviceArray
from fpsim.torch.reproducing.primitives.floats import Tensor
from fpsim.torch.reproducing.primitives.ways import piece_size
from fpsim.torch.schemas import tensors_in

_MOST_PLANS = 4096


@dataclass(frozen=True)
class _Plan:
    # The rule's parameters that stay the same from call to call, and for each other one, its argument's name.
    constants: dict[str, Any]
    sources: dict[str, str]
    # A meta tensor for each thing that the op returns, and where each value of the rule goes.
    returned: tuple[Tensor | None, ...]
    results: Results
    dtype: torch.dtype


class Program:
    """The handler of one overload."""

    def __init__(self, op: Op, rule: Rule) -> None:
        self.op, self.rule = op, rule
        # The plan is None for a call in which nothing rounds.
        self._plans: dict[Any, _Plan | None] = {}

    def __call__(self, call: Call) -> Any:
        key = (torch.get_default_dtype(), self._kind(call.args), *call.kwargs, self._kind(call.kwargs.values()))
        try:
            plan = self._plans[key]
        except KeyError:
            if len(self._plans) > _MOST_PLANS:
                self._plans.clear()
            plan = self._plans[key] = self._planned(call)
        if plan is None:
            return call.natively()
        given = call.given
        arguments = plan.constants | {parameter: given[name] for parameter, name in plan.sources.items()}
        if len(plan.results) == 1 and (first := plan.returned[0]) is not None:
            values = [self._in_pieces(arguments, plan, first.shape, call.device)]
        else:
            values = self._values(arguments, plan, call.device)
        outputs = {}
        for place, value in zip(plan.results, values, strict=True):
            if isinstance(place, str):
                store(given[place], value)
            elif place is not None:
                outputs[place] = value
        return call.returning([_like(meta, outputs.get(i), call.device) for i, meta in enumerate(plan.returned)])

    def _kind(self, values: Any) -> tuple[Any, ...]:
        """What decides a call's plan: no float does, and in an elementwise op no integer does."""
        kinds: list[Any] = []
        for x in values:
            if isinstance(x, torch.Tensor):
                kinds += x.shape, x.stride(), x.dtype
            elif isinstance(x, list | tuple):
                kinds.append(self._kind(x))
            elif isinstance(x, float) or (self.rule.elementwise and type(x) is int):
                kinds.append(type(x))
            else:
                kinds += x, type(x)
        return tuple(kinds)

    def _planned(self, call: Call) -> _Plan | None:
        given, rule = call.given, self.rule
        tensors = tensors_in(list(given.values()))
        if any(x.is_complex() for x in tensors) or any(isinstance(x, complex) for x in given.values()):
            raise UnsupportedError("there is no rule for complex numbers")
        returned = call.on_meta()
        outputs = tensors_in(returned)
        if not any(x.is_floating_point() for x in outputs):
            if "upsample" in self.op.name:
                raise UnsupportedError("there is no rule for resizing integers, so convert the image to float first")
            return None
        renames = RENAMES | dict(rule.renames)
        taken = taken_arguments(self.op.name, rule, self.op.schema, given, renames)
        sources = {renames.get(name, name): name for name in given if renames.get(name, name) in taken}
        if any(not x.numel() for x in tensors_in([given[name] for name in sources.values()])) or not outputs[0].numel():
            return None
        constants = {name: value for name, value in taken.items() if name not in sources}
        if "half_data" in constants:
            constants["half_data"] = False  # No step is rounded to 16 bits here.
        every = {renames.get(name, name): value for name, value in given.items()} | taken
        results = rule.results(every) if callable(rule.results) else rule.results
        if "output_mask" in given:
            returned = tuple(x if wanted else None for x, wanted in zip(returned, given["output_mask"], strict=True))
        wide = any(x.dtype == torch.float64 for x in (*outputs, *(x for x in tensors if x.ndim)))
        return _Plan(constants, sources, returned, results, torch.float64 if wide else torch.float32)

    def _values(self, arguments: dict[str, Any], plan: _Plan, device: torch.device) -> list[Tensor | None]:
        """A tensor for each of the plan's results."""
        lifted = {}
        for name, x in arguments.items():
            if not isinstance(x, torch.Tensor):
                lifted[name] = x
            elif x.is_floating_point() or self.rule.elementwise or name in ("x", "other"):
                lifted[name] = DeviceArray.of(x, plan.dtype, device)
            else:
                lifted[name] = x.cpu().numpy()
        values = self.rule.function(**lifted)
        pairs = zip(plan.results, values if isinstance(values, tuple) else (values,), strict=False)
        return [None if place is None else forced(value).tensor for place, value in pairs]

    def _in_pieces(self, arguments: dict[str, Any], plan: _Plan, shape: Any, device: torch.device) -> Tensor:
        """The one result. A large call is split where the rule's `cuts` allow, so that its temporaries stay small."""
        size, tensors = piece_size(device), tensors_of(arguments)
        large = {name: x.numel() for name, x in tensors.items() if x.numel() > size}
        if large and self.rule.work is None:  # A product has its own tiles.
            for cut in self.rule.cuts(arguments, 0, len(shape)):
                length = shape[cut.axis]
                axes = {name: axis for name, axis in cut.arguments.items() if name in tensors and tensors[name].ndim}
                axes = {name: axis for name, axis in axes.items() if tensors[name].shape[axis] == length}
                if length > 1 and max(large, key=large.__getitem__) in axes:
                    step = max(length // math.ceil(max(large.values()) / size), 1)
                    result = torch.empty(shape, dtype=plan.dtype, device=device)
                    for number, piece in enumerate(result.split(step, cut.axis)):
                        span = number * step, piece.shape[cut.axis]
                        some = {name: tensors[name].narrow(axis, *span) for name, axis in axes.items()}
                        store(piece, self._in_pieces(arguments | some, plan, piece.shape, device))
                    return result
        return self._values(arguments, plan, device)[0]


def _like(meta: Tensor | None, value: Tensor | None, device: torch.device) -> Tensor | None:
    """A result as PyTorch lays it out, in memory of its own. One that the rule does not compute is zeros."""
    if meta is None:
        return None
    if value is not None and meta.ndim and _layout(value) == _layout(meta):
        return value
    result = torch.empty_strided(meta.shape, meta.stride(), dtype=meta.dtype, device=device)
    return result.zero_() if value is None else store(result, value)


def _layout(x: Tensor) -> tuple[Any, ...]:
    return x.dtype, x.shape, x.stride(), x.untyped_storage().nbytes()
