"""Checking a call that has one right answer, such as a copy or a comparison, by running it again on this CPU."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

from fpsim.array.containers import chunk_indices
from fpsim.torch.audits.lazy_tensors import Deferred, loaded
from fpsim.torch.audits.loaded_calls import LoadedCall
from fpsim.torch.audits.rerunning import run_exact
from fpsim.torch.lowering.open_answers import Answers, nearest_right
from fpsim.torch.lowering.table import listed_overload
from fpsim.torch.lowering.unrounded import is_elementwise
from fpsim.torch.schemas import FOREACH, base_name, bound, flat, tensors_in

# An elementwise call is run again this many elements at a time.
CHUNK_ELEMENTS = 2**21


@dataclass
class Mismatch:
    """`count` elements are wrong, and `first` describes the first. With no `count`, it describes the whole result."""

    first: str
    count: int = 0

    def describe(self, got: Any) -> str:
        if not self.count:
            return self.first
        return f"it has one right answer, but {self.count:,} of {got.numel():,} elements differ: {self.first}"


def _mismatch(got: Any, right: Any, origin: tuple[int, ...]) -> Mismatch | None:
    """Any NaN equals any other, and -0 equals 0. `origin` is where `got` starts in the whole result."""
    if not isinstance(got, torch.Tensor) or not isinstance(right, torch.Tensor):
        same = got == right or (got != got and right != right)
        return None if same else Mismatch(f"it gave {got}, and not {right}")
    if got.shape != right.shape or got.dtype != right.dtype:
        kinds = (f"{x.dtype} of shape {list(x.shape)}" for x in (got, right))
        return Mismatch("it gave {}, and not {}".format(*kinds))
    if torch.equal(got, right):
        return None
    wrong = (got != right) & ((got == got) | (right == right))
    if not wrong.any():
        return None
    at = tuple(map(int, np.unravel_index(int(wrong.flatten().byte().argmax()), got.shape)))
    in_whole = [i + start for i, start in zip(at, origin + (0,) * len(at), strict=False)]
    return Mismatch(f"at {in_whole} it gave {got[at].item()}, and not {right[at].item()}", int(wrong.sum()))


def _rerun(call: LoadedCall) -> list[Any]:
    """The right value for each of `call.written`."""
    elements = sum(x.numel() for x in tensors_in(call.written))
    after, returned = run_exact(call.op, call.args, call.kwargs, elements)
    return [*flat(returned), *tensors_in([after[name] for name in call.mutated])]


def _nearest_right(call: LoadedCall, ours: list[Any]) -> list[Any]:
    """Where an op has several right answers, the nearest for each of `call.written`. See `open_answers.py`."""
    if FOREACH in call.op:
        return ours
    given, count = bound(listed_overload(call.op)._schema, call.args, call.kwargs), len(flat(call.returned))
    # An in-place or `out=` op returns its results, and then has them again as what it overwrote.
    groups = (Answers(given, call.written[at], ours[at], call.device) for at in (slice(count), slice(count, None)))
    return [right for each in groups if each.got for right in nearest_right(base_name(call.op), each)]


def _wrong(call: LoadedCall, origin: tuple[int, ...]) -> list[Mismatch | None]:
    """How each of `call.written` is wrong, if it is."""

    def against(answers: list[Any]) -> list[Mismatch | None]:
        return [_mismatch(got, right, origin) for got, right in zip(call.written, answers, strict=True)]

    ours = _rerun(call)
    found = against(ours)
    return against(_nearest_right(call, ours)) if any(found) else found


def _items(call: LoadedCall) -> list[LoadedCall]:
    """A `_foreach_` call as one call for each item of its lists, if any tensor is large. Otherwise the call itself."""
    if FOREACH not in call.op or not any(isinstance(x, Deferred) for x in tensors_in([call.args, call.written])):
        return [call]
    return [call.item(i) for i in range(len(call.args[0]))]


def _common_shape(call: LoadedCall) -> tuple[int, ...] | None:
    """The shape of an elementwise call's results, if its arguments broadcast to just that."""
    if not is_elementwise(listed_overload(call.op)):
        return None
    try:
        shape = np.broadcast_shapes(*(x.shape for x in tensors_in([*call.args, *call.kwargs.values()])))
    except ValueError:  # The items of a list need not match, nor need an `out` that the op resizes.
        return None
    return shape if {x.shape for x in tensors_in(call.written)} == {shape} else None


def _chunks(call: LoadedCall) -> Iterator[tuple[LoadedCall, tuple[int, ...]]]:
    """Calls that together do the work of this one, loaded, each with the index at which its results start."""
    shape = _common_shape(call) or ()
    for at in chunk_indices(shape, CHUNK_ELEMENTS):
        cut = call.mapped(lambda x, at=at: loaded(x.expand(shape)[at] if at and x.ndim else x))
        yield cut, tuple(each.start for each in at)


def mismatches(call: LoadedCall) -> Iterator[tuple[int, str]]:
    """Which of `call.written` are not the right answer, and how."""
    for number, item in enumerate(_items(call)):
        found: dict[int, Mismatch] = {}
        for chunk, origin in _chunks(item):
            for output, new in enumerate(_wrong(chunk, origin)):
                if new and found.setdefault(output, new) is not new:
                    found[output].count += new.count
        yield from ((number + output, each.describe(item.written[output])) for output, each in found.items())
