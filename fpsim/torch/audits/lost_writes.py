"""Telling that a wrong result of an in-place or `out=` op is a write that never arrived.

Kernels that need contiguous memory work on a copy of a strided tensor, and some have forgotten to copy it back.
"""

from __future__ import annotations

from typing import NamedTuple

import torch

from fpsim.torch.audits.lazy_tensors import loaded
from fpsim.torch.audits.loaded_calls import LoadedCall
from fpsim.torch.lowering.table import listed_overload
from fpsim.torch.schemas import bound, effects, tensors_in

_FIX = (
    "make the tensor contiguous before the call, and a parameter before its optimiser is made; "
    "or use the form of the op that returns a new tensor"
)


class LostWrite(NamedTuple):
    """`fix` is empty if there is none but to suspect the kernel. If it is not `likely`, it is one more suspect."""

    cause: str
    fix: str
    likely: bool = True


def _destination(call: LoadedCall, got: torch.Tensor) -> tuple[str, torch.Tensor] | None:
    """The argument that a result was written into, with its name, as it was before the call."""
    given = bound(listed_overload(call.op)._schema, call.args, call.kwargs)
    for name, value in call.mutated.items():
        for before, after in zip(tensors_in(given.get(name)), tensors_in(value), strict=False):
            if after is got:
                return name, before
    return None


def lost_write(call: LoadedCall, got: torch.Tensor) -> LostWrite | None:
    """What to say of `got`, which is wrong, if it looks as though the call left it as it was."""
    if (found := _destination(call, got)) is None:
        return None
    (name, before), values = found, loaded(got)
    layout = "" if got.is_contiguous() else f"strided, with shape {list(got.shape)} and strides {list(got.stride())}"
    if name not in effects(listed_overload(call.op)).overwritten:
        if before.shape != got.shape or not torch.isclose(loaded(before), values, 0, 0, equal_nan=True).all():
            return None
        lost = "the write was lost: the tensor is unchanged"
        return LostWrite(f"{lost}, and is {layout}", _FIX) if layout else LostWrite(lost, "")
    # A capture does not hold the old values of a tensor that is overwritten whole.
    if not layout:
        return None
    if not values.any():
        return LostWrite(f"the write seems lost: the tensor holds only zeros, as if unchanged, and is {layout}", _FIX)
    return LostWrite(f"the write was lost and the tensor is unchanged, as it is {layout}", _FIX, likely=False)
