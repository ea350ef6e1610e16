"""Cutting a large operation into small ones of the same kind, which are judged one at a time or sampled.

Along some axes of a result, each element depends only on the matching elements of some arguments: a row of a matrix
product on a row of its first factor. Every n-th index along such an axis is then an operation of its own.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import NamedTuple

import torch

from fpsim.torch.lowering.calls import Part
from fpsim.torch.lowering.schemas import tensors_in

# The work of a piece, counted in results. It takes a few hundredths of a second to judge.
PIECE_WORK = 2**18
# A matrix product's factors go through BLAS, so this many of their elements cost as much as one result.
FACTORS_PER_RESULT = 12
_FACTORS = {"mm": "x mat2", "bmm": "x mat2", "matmul": "x other", "addmm": "mat1 mat2", "baddbmm": "batch1 batch2"}
_ALONG_DIM = ("softmax", "cumsum")
_REDUCTIONS = ("sum", "mean", "var", "std", "var_mean", "std_mean", "linalg_vector_norm")


class Cut(NamedTuple):
    """An axis of the result, and the axis that goes with it in each argument that has one."""

    axis: int
    arguments: dict[str, int]


def _tensors(part: Part) -> dict[str, torch.Tensor]:
    return {name: value for name, value in part.arguments.items() if isinstance(value, torch.Tensor)}


def _broadcast(part: Part, axis: int, leave: str = "") -> Cut:
    """An axis, counted from the end, that every argument but one shares with the result."""
    return Cut(axis, {name: axis for name, x in _tensors(part).items() if x.ndim >= -axis and name != leave})


def _leading(part: Part, axis: int, least_ndim: int) -> Cut:
    """An axis, counted from the start, that the result shares with every argument of so many axes."""
    return Cut(axis, {name: axis for name, x in _tensors(part).items() if x.ndim >= least_ndim})


def _product_cuts(part: Part, ndim: int) -> list[Cut]:
    first, second = _FACTORS[part.name].split()
    if min(part.arguments[first].ndim, part.arguments[second].ndim) < 2:
        return []
    batches = [_broadcast(part, axis) for axis in range(-ndim, -2)]
    return [*batches, _broadcast(part, -2, leave=second), _broadcast(part, -1, leave=first)]


def _convolution_cuts(part: Part, result: int) -> list[Cut]:
    plain = part.arguments.get("groups") == 1 and not part.arguments.get("transposed")
    if result == 0:
        batch = Cut(0, {"x": 0, "grad_output": 0})
        channels = Cut(1, {"x": 1, "weight": 1} if "backward" in part.name else {"weight": 0, "bias": 0})
        return [batch, channels] if plain else [batch]
    output_channels = Cut(0, {"grad_output": 1, "weight": 0})
    input_channels = [Cut(1, {"x": 1, "weight": 1})] if result == 1 else []
    return [output_channels, *input_channels] if plain else []


def _reduction_cuts(part: Part) -> list[Cut]:
    x, dim = part.arguments["x"], part.arguments.get("dim")
    if not isinstance(dim, list | tuple) or not dim or not x.ndim:
        return []
    kept = sorted(set(range(x.ndim)) - {axis % x.ndim for axis in dim})
    return [Cut(axis if part.arguments.get("keepdim") else i, {"x": axis}) for i, axis in enumerate(kept)]


def _cuts(part: Part, result: int, ndim: int) -> list[Cut]:
    name, arguments = part.name, part.arguments
    if part.rule.elementwise:
        return [_broadcast(part, axis) for axis in range(-ndim, 0)]
    if name in _FACTORS:
        return _product_cuts(part, ndim)
    if name in _REDUCTIONS:
        return _reduction_cuts(part)
    if name in ("convolution", "convolution_backward"):
        return _convolution_cuts(part, result)
    if any(word in name for word in _ALONG_DIM) and isinstance(arguments.get("dim"), int):
        return [_broadcast(part, axis) for axis in range(-ndim, 0) if (axis - arguments["dim"]) % ndim]
    if name == "linear" and arguments["weight"].ndim == 2:
        return [*(Cut(axis, {"x": axis}) for axis in range(ndim - 1)), Cut(-1, {"weight": 0, "bias": 0})]
    if name == "embedding_dense_backward":
        return [Cut(-1, {"grad_output": -1})]
    if name == "nll_loss_backward" and ndim == 2:
        return [Cut(0, {"grad_output": 0, "x": 0, "target": 0})]
    if name == "native_layer_norm" or (name == "native_layer_norm_backward" and result == 0):
        rows = ndim - len(arguments["normalized_shape"])
        return [_leading(part, axis, ndim) for axis in range(rows)]
    if "batch_norm" in name and ndim:
        return [Cut(int(ndim > 1), {key: int(x.ndim > 1) for key, x in _tensors(part).items() if x.numel()})]
    if name.startswith("_scaled_dot_product") and ndim > 2 and all(x.ndim != 2 for x in _tensors(part).values()):
        return [_leading(part, axis, 3) for axis in (0, 1)]
    return []


def _usable(cut: Cut, part: Part, length: int) -> Cut | None:
    """The cut without the arguments that are absent or broadcast, or None if their lengths disagree."""
    tensors = _tensors(part)
    lengths = {
        name: tensors[name].shape[axis]
        for name, axis in cut.arguments.items()
        if name in tensors and tensors[name].ndim
    }
    if length not in lengths.values() or not set(lengths.values()) <= {1, length}:
        return None
    return Cut(cut.axis, {name: cut.arguments[name] for name, own in lengths.items() if own == length})


def _sliced(tensor: torch.Tensor, axis: int, start: int, step: int) -> torch.Tensor:
    return tensor[(*[slice(None)] * (axis % tensor.ndim), slice(start, None, step))]


@dataclass(frozen=True)
class Piece:
    """An operation, and what it gave. Its element i along an axis is element `start + i * step` of the whole."""

    part: Part
    got: torch.Tensor
    starts: tuple[int, ...]
    steps: tuple[int, ...]

    @classmethod
    def whole(cls, part: Part, got: torch.Tensor) -> Piece:
        return cls(part, got, (0,) * got.ndim, (1,) * got.ndim)

    @property
    def work(self) -> float:
        inputs = [x.numel() for x in tensors_in(list(self.part.arguments.values()))]
        if self.part.name in (*_FACTORS, "linear"):
            return float(self.got.numel() + sum(inputs) / FACTORS_PER_RESULT)
        return float(max(self.got.numel(), *inputs))

    def along(self, cut: Cut, start: int, step: int) -> Piece:
        arguments = {
            name: _sliced(self.part.arguments[name], axis, start, step) for name, axis in cut.arguments.items()
        }
        starts, steps = list(self.starts), list(self.steps)
        starts[cut.axis] += start * steps[cut.axis]
        steps[cut.axis] *= step
        part = replace(self.part, arguments=self.part.arguments | arguments)
        return Piece(part, _sliced(self.got, cut.axis, start, step), tuple(starts), tuple(steps))

    def in_whole(self, at: tuple[int, ...]) -> tuple[int, ...]:
        return tuple(start + i * step for i, start, step in zip(at, self.starts, self.steps, strict=True))


def _piece(whole: Piece, cuts: list[Cut], steps: list[int], back: tuple[int, ...] | None = None) -> Piece:
    """The piece that ends `back` elements before the end of each cut's axis."""
    piece = whole
    for cut, step, before in zip(cuts, steps, back or [0] * len(cuts), strict=True):
        piece = piece.along(cut, (whole.got.shape[cut.axis] - 1 - before) % step, step)
    return piece


def _steps(whole: Piece, cuts: list[Cut]) -> list[int]:
    """Into how many pieces each axis is cut. They are odd, so as not to keep in step with a kernel's tiles."""
    steps = [1] * len(cuts)
    while _piece(whole, cuts, steps).work > PIECE_WORK:
        finer = [
            [*steps[:i], min(math.ceil(1.5 * steps[i]) | 1, whole.got.shape[cut.axis]), *steps[i + 1 :]]
            for i, cut in enumerate(cuts)
            if steps[i] < whole.got.shape[cut.axis]
        ]
        best = min(finer, key=lambda each: _piece(whole, cuts, each).work, default=None)
        if best is None:
            break
        steps = best
    return steps


def pieces(part: Part, which: int, got: torch.Tensor) -> Iterator[Piece]:
    """Pieces that together make result number `which`. The first spans it evenly, and holds its last element."""
    whole = Piece.whole(part, got)
    cuts = []
    if whole.work > PIECE_WORK:
        possible = _cuts(part, part.places[which].index, got.ndim)
        cuts = [usable for cut in possible if (usable := _usable(cut, part, got.shape[cut.axis]))]
    steps = _steps(whole, cuts)
    for back in itertools.product(*map(range, steps)):
        yield _piece(whole, cuts, steps, back)
