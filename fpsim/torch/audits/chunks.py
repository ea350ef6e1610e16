"""Splitting a large call into chunks, each a small call of the same op, to judge one at a time or to sample.

A 50,000 x 16 by 16 x 768 product becomes 185 products of about 270 rows each, so that an audit's memory does not
grow with the tensors. The op's rule says along which axes that is valid (`lowering/cuts.py`), and this file chooses how
finely to cut each. A sample takes every n-th index along those axes instead of a run of them.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from functools import partial

import numpy as np
import torch

from fpsim.array import containers
from fpsim.torch.audits.lazy_tensors import Deferred, loaded
from fpsim.torch.lowering.calls import Part
from fpsim.torch.lowering.cuts import Cut, tensors_of
from fpsim.torch.schemas import mapped, tensors_in

# The work of a chunk, counted in results. It takes a few hundredths of a second to judge.
CHUNK_WORK = 2**18
# Neighbouring chunks are read together, up to this many elements. Reading a few columns touches every page of a tensor.
SLAB_ELEMENTS = 2**24


def _usable(cut: Cut, part: Part, length: int) -> Cut | None:
    """The cut without the arguments that are absent or broadcast, or None if their lengths disagree."""
    tensors = tensors_of(part.arguments)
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


@dataclass(frozen=True)
class Chunk:
    """A call, or a slice of one, and the result to judge. Its index i is the whole's `start + i * step`."""

    part: Part
    got: torch.Tensor
    starts: tuple[int, ...]
    steps: tuple[int, ...]

    @classmethod
    def whole(cls, part: Part, got: torch.Tensor) -> Chunk:
        return cls(part, got, (0,) * got.ndim, (1,) * got.ndim)

    @property
    def work(self) -> float:
        """Roughly what it costs to judge, in results."""
        if self.part.rule.work is not None:
            return self.part.rule.work(self.part.arguments, self.got.numel())
        return float(max(x.numel() for x in tensors_in([self.got, *self.part.arguments.values()])))

    def along(self, cuts: list[Cut], kept: Iterable[slice]) -> Chunk:
        """The chunk that has these indices along each cut's axis."""
        arguments, got = dict(self.part.arguments), self.got
        starts, steps = list(self.starts), list(self.steps)
        for cut, indices in zip(cuts, kept, strict=True):
            arguments |= {name: _sliced(arguments[name], axis, indices) for name, axis in cut.arguments.items()}
            got = _sliced(got, cut.axis, indices)
            starts[cut.axis], steps[cut.axis] = starts[cut.axis] + indices.start, indices.step or 1
        return Chunk(replace(self.part, arguments=arguments), got, tuple(starts), tuple(steps))

    def loaded(self) -> Chunk:
        """The chunk with its tensors read from the capture."""
        if not self._deferred():
            return self
        return replace(self, part=replace(self.part, arguments=loaded(self.part.arguments)), got=loaded(self.got))

    def in_memory(self) -> Chunk:
        """The chunk with its tensors read, so that smaller chunks of it need not go to the file."""
        read = partial(mapped, lambda x: x.in_memory() if isinstance(x, Deferred) else x)
        arguments = {name: read(value) for name, value in self.part.arguments.items()}
        return replace(self, part=replace(self.part, arguments=arguments), got=read(self.got))

    def _deferred(self) -> list[torch.Tensor]:
        return [x for x in tensors_in([self.got, *self.part.arguments.values()]) if isinstance(x, Deferred)]

    @property
    def unread(self) -> int:
        """How many of its elements are still in the file."""
        return sum(x.numel() for x in self._deferred())

    def in_whole(self, at: tuple[int, ...]) -> tuple[int, ...]:
        return tuple(start + i * step for i, start, step in zip(at, self.starts, self.steps, strict=True))


def _counts(whole: Chunk, cuts: list[Cut]) -> list[int]:
    """Into how many runs each axis is cut. The counts are odd, so that a sample does not align with a kernel's tiles.

    It refines the axis that adds the least total work, until a chunk is small enough. The first wins a tie, since it
    reads faster.
    """
    lengths = [whole.got.shape[cut.axis] for cut in cuts]

    def work(counts: list[int]) -> tuple[float, float]:
        """The work of the first chunk, and the rounded logarithm of the total."""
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


def _cuts(part: Part, which: int, got: torch.Tensor) -> list[Cut]:
    possible = part.rule.cuts(part.arguments, part.slots[which].index, got.ndim)
    return [usable for cut in possible if (usable := _usable(cut, part, got.shape[cut.axis]))]


def _plan(part: Part, which: int, got: torch.Tensor) -> tuple[Chunk, list[Cut], list[int]]:
    whole = Chunk.whole(part, got)
    if whole.work <= CHUNK_WORK:
        return whole, [], []
    if part.rule.shrunk is not None:
        return Chunk.whole(replace(part, arguments=dict(part.rule.shrunk(part.arguments, CHUNK_WORK))), got), [], []
    cuts = _cuts(part, which, got)
    return whole, cuts, _counts(whole, cuts)


def chunks(part: Part, which: int, got: torch.Tensor) -> Iterator[Chunk]:
    """Chunks that together make result number `which`."""
    whole, cuts, counts = _plan(part, which, got)
    if not cuts:
        yield whole
        return
    *outer, last = cuts
    *runs, inner = (
        list(containers.pieces(got.shape[cut.axis], -(-got.shape[cut.axis] // count)))
        for cut, count in zip(cuts, counts, strict=True)
    )
    for kept in itertools.product(*runs):
        yield from _in_slabs(whole.along(outer, kept), last, inner)


def _in_slabs(row: Chunk, cut: Cut, runs: list[slice]) -> Iterator[Chunk]:
    """The chunks along one cut. Where they are columns in the file, several are read at once."""
    tensors = [(row.got, cut.axis), *((row.part.arguments[name], axis) for name, axis in cut.arguments.items())]
    together = 1
    if len(runs) > 1 and any(isinstance(x, Deferred) and x.stride(axis) == 1 and x.ndim > 1 for x, axis in tensors):
        first, both = (row.along([cut], [slice(0, run.stop)]).unread for run in runs[:2])
        together = 1 + max(SLAB_ELEMENTS - first, 0) // max(both - first, 1)
    for group in containers.pieces(len(runs), together):
        start, stop = runs[group][0].start, runs[group][-1].stop
        slab = row.along([cut], [slice(start, stop)])
        if len(runs[group]) == 1:
            yield slab
        else:
            slab = slab.in_memory()
            yield from (slab.along([cut], [slice(run.start - start, run.stop - start)]) for run in runs[group])


def sample(part: Part, which: int, got: torch.Tensor) -> Chunk:
    """One chunk that spans result number `which` evenly, and holds its last element."""
    whole, cuts, steps = _plan(part, which, got)
    ends = [got.shape[cut.axis] - 1 for cut in cuts]
    return whole.along(cuts, (slice(end % step, None, step) for end, step in zip(ends, steps, strict=True)))


def around(chunk: Chunk, which: int, at: containers.Array) -> Chunk:
    """A call of its own that has these flat indices of a loaded chunk's result, and as few others as the cuts allow."""
    arguments, got = dict(chunk.part.arguments), chunk.got
    indices = np.unravel_index(at, tuple(got.shape) or 1)
    for cut in _cuts(chunk.part, which, got):
        kept = torch.from_numpy(np.unique(indices[cut.axis]))
        arguments |= {name: arguments[name].index_select(axis, kept) for name, axis in cut.arguments.items()}
        got = got.index_select(cut.axis, kept)
    return Chunk.whole(replace(chunk.part, arguments=arguments), got)
