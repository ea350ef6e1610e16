"""Whether a call made an infinity or a NaN, with the likely cause and a fix.

An infinity that only passes through, such as an attention mask's -inf, does not count.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch

from fpsim.array.containers import chunk_indices
from fpsim.torch.audits.loaded_calls import LoadedCall
from fpsim.torch.lowering import Lowering
from fpsim.torch.schemas import base_name, tensors_in

# These have a pole or a limited domain, so a zero or a negative input is the likelier cause.
_POLES = frozenset(("div", "reciprocal", "rsqrt", "log", "log2", "log10", "log1p", "addcdiv", "pow"))
# Of the exact ops, only casts can overflow.
_CASTS = ("_to_copy", "to", "copy", "type_as")
CHUNK_ELEMENTS = 2**21


class NonFinite(NamedTuple):
    """How many results are infinite or NaN, the first of them, and what to do about it."""

    cause: str
    fix: str
    value: float
    elements: int


def _is_finite(tensor: torch.Tensor) -> bool:
    """Unlike `isfinite`, this makes no array of the tensor's size, and loads only a chunk at a time."""
    chunks = (tensor[at] for at in chunk_indices(tuple(tensor.shape), CHUNK_ELEMENTS))
    return not tensor.numel() or all(math.isfinite(end) for each in chunks for end in torch.aminmax(each))


def _floats(values: Sequence[Any]) -> list[torch.Tensor]:
    """The floating tensors and numbers among some arguments."""
    numbers = [torch.tensor(value, dtype=torch.float64) for value in values if isinstance(value, float)]
    tensors = [x for x in tensors_in(values) if x.is_floating_point()]
    return [x.float() if x.element_size() == 1 else x for x in tensors] + numbers


def _from_inputs(inputs: list[torch.Tensor], result: torch.Tensor, elementwise: bool) -> torch.Tensor:
    """Where an infinite result comes of an infinite input, or of a mask that holds its format's lowest value."""
    inherited = torch.zeros(result.shape, dtype=torch.bool)
    for x in inputs:
        infinite, lowest = x.isinf(), x == torch.finfo(x.dtype).min
        if not elementwise:
            infinite, lowest = infinite.any(), lowest.any()
        inherited = inherited | infinite | (lowest & (result < 0))
    return inherited


def _nan_cause(inputs: list[torch.Tensor]) -> tuple[str, str]:
    if any(x.isnan().any() for x in inputs):
        return "an input was NaN already, and no captured arithmetic made it", "check the data and the weights"
    if any(x.isinf().any() for x in inputs):
        cause = "an infinite input met a zero or another infinity, as when a mask hides a whole row"
        return cause, "leave one element of each row unmasked, and apply a mask by choosing, not by multiplying"
    cause = "finite inputs gave NaN, as 0/0, the root or log of a negative number, or an overflow on the way does"
    return cause, "add an epsilon that the format can hold, clamp the input, or run this module in float32"


def _infinity_cause(name: str, inputs: list[torch.Tensor], result: torch.Tensor) -> tuple[str, str]:
    if name in _POLES and any((x == 0).any() for x in inputs):
        return "a division by zero, or the log of zero", "add an epsilon that the format can hold, or clamp the input"
    dtype = str(result.dtype).removeprefix("torch.")
    cause = f"a value passed {torch.finfo(result.dtype).max:.6g}, the largest that {dtype} holds"
    wider = "bfloat16 or float32" if result.dtype == torch.float16 else "a wider format"
    return cause, f"run this module in {wider}, or scale its inputs down"


def non_finite(name: str, arguments: Sequence[Any], results: Sequence[Any], elementwise: bool) -> NonFinite | None:
    """The infinities or NaNs that a call made, if any."""
    for result in _floats(results):
        if _is_finite(result):
            continue
        inputs = _floats(arguments)
        overflowed = result.isinf() & ~_from_inputs(inputs, result, elementwise)
        made = overflowed | result.isnan()
        if made.any():
            cause, fix = _infinity_cause(name, inputs, result) if overflowed.any() else _nan_cause(inputs)
            first = result[overflowed if overflowed.any() else made][0]
            return NonFinite(cause, fix, float(first), int(made.sum()))
    return None


def overflow_in(call: LoadedCall, lowering: Lowering) -> NonFinite | None:
    """The infinities or NaNs that a call made, if any."""
    for part in lowering.parts:
        results = [slot.find(call.mutated, call.returned) for slot in part.slots]
        if found := non_finite(part.name, list(part.arguments.values()), results, part.rule.elementwise):
            return found
    if lowering.kind == "unknown":
        return non_finite(call.op, [*call.args, *call.kwargs.values()], call.written, elementwise=False)
    if lowering.kind == "exact" and base_name(call.op) in _CASTS:
        source = call.args[1] if base_name(call.op) == "copy" else call.args[0]
        narrows = any(x.dtype != y.dtype for x in tensors_in(source) for y in tensors_in(call.written))
        return non_finite(call.op, [source], call.written, elementwise=torch.is_tensor(source)) if narrows else None
    return None
