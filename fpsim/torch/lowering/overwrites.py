"""Where a scatter that overwrites puts each value. If two values go to one place, either may be the one that stays."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import Any

import torch

from fpsim import limits
from fpsim.torch.lowering.table import Arguments

# The flat index in the result that each value goes to, and the values.
Writes = tuple[torch.Tensor, torch.Tensor]
# Small indices can broadcast to any number of writes.
_MOST_WRITES = 2**27


def as_positions(indices: Sequence[Any]) -> list[Any]:
    """An op's list of indices, with each mask as the positions that it picks."""
    masks = (torch.bool, torch.uint8)
    each = (at.nonzero().unbind(1) if at is not None and at.dtype in masks else [at] for at in indices)
    return [at for group in each for at in group]


def _places(x: torch.Tensor, read: Callable[[torch.Tensor], torch.Tensor]) -> torch.Tensor:
    """The flat indices of the elements that `read` takes from x, found without an array of x's size."""
    shape = x.shape or (1,)
    places = torch.tensor(0)
    for axis, size in enumerate(shape):
        along = torch.arange(size).reshape(-1, *(1,) * (len(shape) - 1 - axis))
        places = places * size + read(along.expand(shape))
    return places


def _scatter(given: Arguments) -> Writes:
    places = _places(given["self"], lambda x: x.gather(given["dim"], torch.atleast_1d(given["index"])))
    if "value" in given:
        return places, given["self"].new_full((), given["value"])
    return places, torch.atleast_1d(given["src"])[tuple(map(slice, places.shape))]


def _index_copy(given: Arguments) -> Writes:
    return _places(given["self"], lambda x: x.index_select(given["dim"], given["index"])), given["source"]


def _index_put(given: Arguments) -> Writes:
    x, indices, values = given["self"], as_positions(given["indices"]), given["values"]
    count = math.prod(torch.broadcast_shapes(*(at.shape for at in indices if at is not None)))
    count *= math.prod(size for axis, size in enumerate(x.shape) if axis >= len(indices) or indices[axis] is None)
    limits.check("elements written", count, max(_MOST_WRITES, x.numel(), values.numel()))
    places = _places(x, lambda each: torch.ops.aten.index(each, indices))
    return places, values.reshape(values.shape[max(values.ndim - places.ndim, 0) :])


def _put(given: Arguments) -> Writes:
    return given["index"].ravel() % max(given["self"].numel(), 1), given["source"].ravel()


def _max_unpool(given: Arguments) -> Writes:
    size = given["output_size"]
    indices = given["indices"].flatten(-len(size)).flatten(0, -2)
    return indices + torch.arange(len(indices))[:, None] * math.prod(size), given["self"].reshape(indices.shape)


OVERWRITES: dict[str, Callable[[Arguments], Writes]] = {
    "scatter": _scatter,
    "index_copy": _index_copy,
    "index_put": _index_put,
    "_index_put_impl": _index_put,
    "put": _put,
    "max_unpool2d": _max_unpool,
    "max_unpool3d": _max_unpool,
}


def writes(name: str, given: Arguments) -> Writes:
    """The places and the values of a call of one of `OVERWRITES`, as two vectors."""
    places, values = OVERWRITES[name](given)
    return places.ravel(), values.expand(places.shape).ravel()
