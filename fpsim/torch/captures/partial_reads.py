"""Which elements of an argument an operation reads, where that is not all of them.

`data[batch]` is given the whole data set and reads a few rows, and `data.new_zeros(3)` reads none. A capture is made to
be passed on, so it must not hold the rest.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from torch.utils._pytree import tree_map_only

from fpsim.torch.captures import layout


def elements_read(op: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> torch.Tensor:
    """The sorted flat indices of what an op in `layout.PARTLY_READ` reads from that argument."""
    name = op.overloadpacket.__name__
    if name not in layout.GATHERS:
        return torch.zeros(0, dtype=torch.int64, device="cpu")
    shape = args[0].shape
    options = {key: value for key, value in kwargs.items() if key != "out"}
    indices = tree_map_only(torch.Tensor, torch.Tensor.cpu, list(args[1:]))
    # Gathering each axis's coordinates tells where the results come from. Broadcast, they take no memory.
    flat = torch.zeros((), dtype=torch.int64, device="cpu")
    for axis, size in enumerate(shape):
        coordinates = torch.arange(size, device="cpu").view(size, *[1] * (len(shape) - axis - 1)).expand(shape)
        flat = flat * size + op.overloadpacket(coordinates, *indices, **options)
    return flat.unique()


def is_faithful_copy(result: torch.Tensor, source: torch.Tensor) -> bool:
    """Whether a copy or a cast gave what the CPU's does, and made no infinity. An audit could say no more of it."""
    wanted, got = source.cpu().to(result.dtype), result.cpu()
    wanted = wanted.reshape(got.shape) if wanted.numel() == got.numel() else wanted
    same = (got == wanted) | ((got != got) & (wanted != wanted))
    return bool(same.all()) and int(got.isinf().sum()) == int(source.isinf().sum())
