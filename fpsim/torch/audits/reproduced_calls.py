"""Calls that were captured under `reproducible`, which have one right answer: the bits that the mode gives here.

Its products round on a grid for each row, so a small output can err by more than any order of additions would.
"""

from __future__ import annotations

from functools import cache

import torch

from fpsim.torch.audits.loaded_calls import LoadedCall
from fpsim.torch.lowering.table import listed_overload
from fpsim.torch.reproducing.composites.attention import weighing_values
from fpsim.torch.reproducing.digests import digest
from fpsim.torch.reproducing.mode import reproducible
from fpsim.torch.schemas import bound, flat, mapped, tensors_in


def has_reproducible_bits(call: LoadedCall) -> bool:
    """A `bmm` may have been attention's, which has a form of its own."""
    captured = digest([x.clone() for x in tensors_in(call.written)])
    if _run_again(call) == captured:
        return True
    with weighing_values():
        return call.op == "aten.bmm.default" and _run_again(call) == captured


def _run_again(call: LoadedCall) -> str:
    overload, copy = listed_overload(call.op), cache(torch.clone)
    args, kwargs = mapped(copy, call.args), {name: mapped(copy, value) for name, value in call.kwargs.items()}
    with torch.no_grad(), reproducible():
        returned = overload(*args, **kwargs)
    given = bound(overload._schema, args, kwargs)
    return digest(tensors_in([flat(returned), [given[name] for name in call.mutated]]))
