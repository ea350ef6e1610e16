"""Running an exact op again on this CPU. The capture may be forged, so the size of the result is checked first."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import torch

from fpsim.errors import InputError, UnsupportedError, first_line
from fpsim.torch.lowering.calls import lower
from fpsim.torch.lowering.open_answers import WITHOUT_CPU_KERNEL
from fpsim.torch.lowering.overwrites import as_positions
from fpsim.torch.lowering.table import listed_overload
from fpsim.torch.lowering.unrounded import BOUNDED_BY_INPUT, is_elementwise
from fpsim.torch.schemas import FOREACH, base_name, bound, mapped, tensors_in


def run_exact(
    op: Any, args: Sequence[Any], kwargs: Mapping[str, Any], most_elements: int
) -> tuple[dict[str, Any], Any]:
    """The arguments by name after an exact call, and what it returns. The caller's tensors are left alone.

    The call is refused if it would make more than `most_elements`, which is what the capture says that it made.
    """
    if lower(op, args, kwargs).kind != "exact":
        raise UnsupportedError(f"{op} is not an exact op")
    overload = listed_overload(op)
    schema = overload._schema
    try:
        if _elements_made(overload, args, kwargs) > most_elements:
            raise InputError(f"{op} would make more than the {most_elements:,} elements that were captured")
        copy = torch.clone if schema.is_mutable else torch.detach
        own_args, own_kwargs = _moved(args, kwargs, copy, "cpu")
        given, stand_in = bound(schema, own_args, own_kwargs), WITHOUT_CPU_KERNEL.get(base_name(op))
        with torch.no_grad():
            return given, overload(*own_args, **own_kwargs) if stand_in is None else stand_in(given)
    except InputError:
        raise
    except (RuntimeError, TypeError, ValueError, IndexError) as error:
        raise InputError(f"{op} fails on its captured arguments: {first_line(error)}") from None


def _moved(args: Sequence[Any], kwargs: Mapping[str, Any], move: Any, device: str) -> tuple[list[Any], dict[str, Any]]:
    def moved(value: Any) -> Any:
        return torch.device(device) if isinstance(value, torch.device) else mapped(move, value)

    own = {key: moved(value) for key, value in kwargs.items() if key != "pin_memory"}
    if "device" in own:
        own["device"] = torch.device(device)
    return [moved(value) for value in args], own


def _elements_made(overload: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> int:
    """How many elements a call allocates beyond the size of its inputs, found without allocating them."""
    name = base_name(overload)
    given = bound(overload._schema, args, kwargs)
    tensors = tensors_in([given[each.name] for each in overload._schema.arguments if not each.is_out])
    if name in BOUNDED_BY_INPUT or overload.is_view or FOREACH in str(overload):
        return 0
    if is_elementwise(overload) or name in ("where", "masked_select"):
        size = math.prod(np.broadcast_shapes(*(x.shape for x in tensors)))
        return size if size > max(x.numel() for x in tensors) else 0
    if name == "one_hot":
        return int(tensors[0].numel() * max(given["num_classes"], int(tensors[0].max()) + 1))
    if name == "repeat_interleave" and torch.is_tensor(repeats := given["repeats"]):
        return _elements_repeated(given.get("self", repeats), repeats, given.get("dim"))
    if name in ("cat", "stack", *WITHOUT_CPU_KERNEL):
        return sum(x.numel() for x in tensors)
    if name == "_pack_padded_sequence":
        return int(given["lengths"].double().sum())
    if name == "index":
        args = [args[0], as_positions(args[1])]
    meta_args, meta_kwargs = _moved(args, kwargs, lambda x: x.to("meta"), "meta")
    if "device" in given and list(given).index("device") >= len(args):
        meta_kwargs["device"] = torch.device("meta")
    return sum(x.numel() for x in tensors_in(overload(*meta_args, **meta_kwargs)))


def _elements_repeated(x: torch.Tensor, repeats: torch.Tensor, dim: int | None) -> int:
    slices = x.numel() if dim is None else x.shape[dim]
    return int(int(repeats.double().expand(slices).sum()) * x.numel() // max(slices, 1))
