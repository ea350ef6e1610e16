"""The results of a call that could have left their format's range, a piece at a time, beside their exact values."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property, partial
from typing import Any, NamedTuple

import numpy as np
import torch

from fpsim import rng
from fpsim.array.containers import chunk_indices
from fpsim.array.rounding.random_bits import uniform
from fpsim.compute.programs.double import DoubleArray
from fpsim.torch.audits.chunks import Chunk, chunks, sample
from fpsim.torch.audits.lazy_tensors import loaded
from fpsim.torch.audits.loaded_calls import CALL_ERRORS, LoadedCall
from fpsim.torch.lowering import Lowering, Part
from fpsim.torch.schemas import base_name, tensors_in

CHUNK_ELEMENTS = 2**19
# Of the exact ops, only casts can leave the range.
_CASTS = ("_to_copy", "to", "copy", "type_as")
# A piece that cannot be cut below this work goes without its exact values.
_MOST_WORK = 2**24


def _computable(tensor: torch.Tensor) -> torch.Tensor:
    """PyTorch has hardly any arithmetic on 8-bit floats."""
    return tensor.float() if tensor.element_size() == 1 else tensor


def in_chunks(tensor: torch.Tensor) -> Iterator[torch.Tensor]:
    """A floating tensor's values, loaded a chunk at a time."""
    return (
        _computable(loaded(tensor[at] if at else tensor)) for at in chunk_indices(tuple(tensor.shape), CHUNK_ELEMENTS)
    )


def floats_in(values: Sequence[Any]) -> list[torch.Tensor]:
    """The floating tensors among some arguments, unless they are empty."""
    return [x for x in tensors_in(values) if x.is_floating_point() and x.numel()]


def _operands(values: Sequence[Any]) -> list[torch.Tensor]:
    numbers = [torch.tensor(value, dtype=torch.float64) for value in values if isinstance(value, float)]
    return [*map(_computable, floats_in(values)), *numbers]


class Piece(NamedTuple):
    """Part of a result, and the inputs that it came from.

    `exact(noise)` gives its values in float64, if they are known, once each input has moved by up to that share.
    """

    got: torch.Tensor
    inputs: list[torch.Tensor]
    elementwise: bool
    exact: Callable[[float], torch.Tensor | None]


@dataclass
class FloatResult:
    """One result of the op `name`. `pieces(whole)` covers it, or else samples it. It may overwrite an `argument`."""

    name: str
    tensor: torch.Tensor
    pieces: Callable[[bool], Iterator[Piece]]
    argument: str | None = None

    @cached_property
    def mass(self) -> float:
        """The sum of its magnitudes, which is finite only if they all are."""
        arrays = (each.float() if each.element_size() < 4 else each for each in in_chunks(self.tensor))
        with np.errstate(all="ignore"):
            return sum(float(np.abs(each.numpy()).sum(dtype=np.float64)) for each in arrays)

    @property
    def format(self) -> str:
        return str(self.tensor.dtype).removeprefix("torch.")


@np.errstate(all="ignore")
def _reference(chunk: Chunk, which: int, noise: float) -> torch.Tensor | None:
    arrays = [x.double().numpy() for x in chunk.part.inputs]
    if noise:
        draws = (uniform(rng.stream(0, rng.Purpose.SAMPLE, i), x.size).reshape(x.shape) for i, x in enumerate(arrays))
        arrays = [x * (1 + noise * (2 * each - 1)) for x, each in zip(arrays, draws, strict=True)]
    try:
        answer = chunk.part.function(which)(*map(DoubleArray, arrays))
        return torch.from_numpy(np.array(answer.parts[0])).reshape(chunk.got.shape)
    except CALL_ERRORS:
        return None  # The verdict on the call reports it.


def _program_pieces(part: Part, which: int, got: torch.Tensor, whole: bool) -> Iterator[Piece]:
    part.check_fits(got)
    for chunk in chunks(part, which, got) if whole else [sample(part, which, got)]:
        if chunk.work > _MOST_WORK:
            yield from _opaque_pieces(list(chunk.part.arguments.values()), chunk.got, whole)
            continue
        held = chunk.loaded()
        inputs = _operands(list(held.part.arguments.values()))
        yield Piece(_computable(held.got), inputs, part.rule.elementwise, partial(_reference, held, which))


def _cast_pieces(source: torch.Tensor, got: torch.Tensor, _whole: bool) -> Iterator[Piece]:
    for before, after in zip(in_chunks(source.expand(got.shape)), in_chunks(got), strict=True):
        yield Piece(after, _operands([before]), True, partial(lambda x, _noise: x.double(), before))


def _opaque_pieces(arguments: Sequence[Any], got: torch.Tensor, _whole: bool) -> Iterator[Piece]:
    """With no reference, all that matters of the inputs is their extremes."""
    extremes = [torch.stack(torch.aminmax(each)) for x in floats_in(arguments) for each in in_chunks(x)]
    inputs = _operands([*extremes, *(value for value in arguments if isinstance(value, float))])
    return (Piece(each, inputs, False, lambda _noise: None) for each in in_chunks(got))


def float_results(call: LoadedCall, lowering: Lowering) -> Iterator[FloatResult]:
    """Each floating result that the call computed or cast."""
    for part in lowering.parts:
        for which, slot in enumerate(part.slots):
            for got in floats_in([slot.find(call.mutated, call.returned)]):
                yield FloatResult(part.name, got, partial(_program_pieces, part, which, got), slot.argument)
    if lowering.parts:
        return
    written = floats_in(list({id(x): x for x in call.written}.values()))
    if lowering.kind in ("unknown", "random"):
        for got in written:
            yield FloatResult(call.op, got, partial(_opaque_pieces, [*call.args, *call.kwargs.values()], got))
    elif lowering.kind == "exact" and (name := base_name(call.op)) in _CASTS:
        sources = [x for x in tensors_in(call.args[1] if name == "copy" else call.args[0]) if x.numel()]
        for source, got in zip(sources, written, strict=False):
            if source.dtype != got.dtype and not source.is_complex():
                yield FloatResult(name, got, partial(_cast_pieces, source, got))
