"""Cutting a large operation into small ones of the same kind, which are judged one at a time or sampled.

Along some axes of a result, each element depends only on the matching elements of some arguments: a row of a matrix
product on a row of its first factor. A run of indices along such an axis, or every n-th, is then an operation of its
own.
"""

from __future__ import annotations

import itertools
import math
import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from typing import NamedTuple

import torch

from fpsim.array import containers
from fpsim.torch.audits.lazy_tensors import loaded
from fpsim.torch.lowering.calls import Part
from fpsim.torch.schemas import tensors_in

# The work of a chunk, counted in results. It takes a few hundredths of a second to judge.
CHUNK_WORK = 2**18
# A matrix product's factors go through BLAS, so this many of their elements cost as much as one result.
FACTORS_PER_RESULT = 12
_FACTORS = {"mm": "x mat2", "bmm": "x mat2", "matmul": "x other", "addmm": "mat1 mat2", "baddbmm": "batch1 batch2"}
_ALONG_DIM = ("softmax", "cumsum", "cumprod")
_REDUCTIONS = ("sum", "nansum", "mean", "var", "std", "var_mean", "std_mean", "linalg_vector_norm", "norm", "logsumexp")
_ROW_NORMS = ("layer_norm", "rms_norm")
# Pooling, resampling and padding treat each plane alone. The digit is the number of a plane's axes.
_BY_PLANE = re.compile(r"(?:pool|pad|upsample\D*)(\d)d")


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


def _row_norm_cuts(part: Part, result: int, ndim: int) -> list[Cut]:
    """Rows are normalised alone, and the gradients of the weight and the bias are sums down columns."""
    normalised = len(part.arguments["normalized_shape"])
    if result and "backward" in part.name:
        return [Cut(axis, dict.fromkeys(("grad_out", "x", "weight"), axis)) for axis in range(-normalised, 0)]
    return [_leading(part, axis, ndim) for axis in range(ndim - normalised)]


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
    if name in ("nll_loss_backward", "nll_loss2d_backward") and ndim > 1:
        return [Cut(0, {"grad_output": 0, "x": 0, "target": 0})]
    if any(word in name for word in _ROW_NORMS):
        return _row_norm_cuts(part, result, ndim)
    if "group_norm" in name and (result == 0 or "backward" not in name):
        return [_leading(part, 0, 2)]
    if plane := _BY_PLANE.search(name):
        return [_leading(part, axis, ndim) for axis in range(ndim - int(plane[1]))]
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


def _sliced(tensor: torch.Tensor, axis: int, kept: slice) -> torch.Tensor:
    return tensor[(*[slice(None)] * (axis % tensor.ndim), kept)]


def _without_other_classes(part: Part) -> Part:
    """A negative log-likelihood of only the targets' scores. It reads no others, and a vocabulary makes them many."""
    x, target = part.arguments["x"], loaded(part.arguments["target"])
    counted = target != part.arguments["ignore_index"]
    classes = (target * counted).unsqueeze(1)
    rows = containers.pieces(len(x), max(CHUNK_WORK * len(x) // x.numel(), 1))
    scores = torch.cat([x[each].gather(1, classes[each]) for each in rows])
    return replace(part, arguments=part.arguments | {"x": scores, "target": counted.long() - 1, "ignore_index": -1})


@dataclass(frozen=True)
class Chunk:
    """An operation, and what it gave. Its element i along an axis is element `start + i * step` of the whole."""

    part: Part
    got: torch.Tensor
    starts: tuple[int, ...]
    steps: tuple[int, ...]

    @classmethod
    def whole(cls, part: Part, got: torch.Tensor) -> Chunk:
        return cls(part, got, (0,) * got.ndim, (1,) * got.ndim)

    @property
    def work(self) -> float:
        inputs = [x.numel() for x in tensors_in(list(self.part.arguments.values()))]
        if self.part.name in (*_FACTORS, "linear"):
            return float(self.got.numel() + sum(inputs) / FACTORS_PER_RESULT)
        if "scaled_dot_product" in self.part.name:
            query, key = self.part.arguments["query"], self.part.arguments["key"]
            inputs.append(math.prod(query.shape[:-1]) * key.shape[-2])  # The scores.
        return float(max(self.got.numel(), *inputs))

    def along(self, cuts: list[Cut], kept: Iterable[slice]) -> Chunk:
        """The part of the whole that has these indices along each cut's axis."""
        arguments, got = dict(self.part.arguments), self.got
        starts, steps = list(self.starts), list(self.steps)
        for cut, indices in zip(cuts, kept, strict=True):
            arguments |= {name: _sliced(arguments[name], axis, indices) for name, axis in cut.arguments.items()}
            got = _sliced(got, cut.axis, indices)
            starts[cut.axis], steps[cut.axis] = indices.start, indices.step or 1
        return Chunk(replace(self.part, arguments=arguments), got, tuple(starts), tuple(steps))

    def loaded(self) -> Chunk:
        """The chunk with its tensors read from the capture."""
        return replace(self, part=replace(self.part, arguments=loaded(self.part.arguments)), got=loaded(self.got))

    def in_whole(self, at: tuple[int, ...]) -> tuple[int, ...]:
        return tuple(start + i * step for i, start, step in zip(at, self.starts, self.steps, strict=True))


def _runs(whole: Chunk, cuts: list[Cut], counts: list[int]) -> list[list[slice]]:
    """For each cut, its axis in about so many runs."""
    lengths = [whole.got.shape[cut.axis] for cut in cuts]
    return [list(containers.pieces(n, -(-n // count))) for n, count in zip(lengths, counts, strict=True)]


def _counts(whole: Chunk, cuts: list[Cut]) -> list[int]:
    """Into how many runs each axis is cut. They are odd, so that a sample does not keep in step with a kernel's tiles.

    Each turn cuts where that adds the least to the work in all. Of equals it takes the first, which reads faster.
    """
    lengths = [whole.got.shape[cut.axis] for cut in cuts]

    def work(counts: list[int]) -> tuple[float, float]:
        """That of the first chunk, and roughly that of them all."""
        runs = [-(-length // count) for length, count in zip(lengths, counts, strict=True)]
        first = whole.along(cuts, (slice(0, run) for run in runs)).work
        return first, round(math.log(first * math.prod(lengths) / math.prod(runs)), 3)

    counts = [1] * len(cuts)
    while counts != lengths and work(counts)[0] > CHUNK_WORK:
        finer = [
            [*counts[:i], min(math.ceil(1.5 * counts[i]) | 1, length), *counts[i + 1 :]]
            for i, length in enumerate(lengths)
            if counts[i] < length
        ]
        counts = min(finer, key=lambda each: work(each)[1])
    return counts


def _plan(part: Part, which: int, got: torch.Tensor) -> tuple[Chunk, list[Cut], list[int]]:
    whole = Chunk.whole(part, got)
    if whole.work <= CHUNK_WORK:
        return whole, [], []
    is_loss = part.name.startswith("nll_loss") and "backward" not in part.name
    if is_loss and part.arguments["x"].ndim > 1 and part.arguments["weight"] is None:
        return Chunk.whole(_without_other_classes(part), got), [], []
    possible = _cuts(part, part.slots[which].index, got.ndim)
    cuts = [usable for cut in possible if (usable := _usable(cut, part, got.shape[cut.axis]))]
    return whole, cuts, _counts(whole, cuts)


def chunks(part: Part, which: int, got: torch.Tensor) -> Iterator[Chunk]:
    """Chunks that together make result number `which`."""
    whole, cuts, counts = _plan(part, which, got)
    return (whole.along(cuts, kept) for kept in itertools.product(*_runs(whole, cuts, counts)))


def sample(part: Part, which: int, got: torch.Tensor) -> Chunk:
    """One chunk that spans result number `which` evenly, and holds its last element."""
    whole, cuts, steps = _plan(part, which, got)
    ends = [got.shape[cut.axis] - 1 for cut in cuts]
    return whole.along(cuts, (slice(end % step, None, step) for end, step in zip(ends, steps, strict=True)))
