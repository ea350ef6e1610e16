"""Where a tensor lies in a storage, judging only by its bits."""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from fpsim import rng
from fpsim.array.rounding.random_bits import uniform
from fpsim.torch.captures import layout
from fpsim.torch.captures.records import StoredTensor

Bits = NDArray[Any]
Strides = tuple[int, ...]
LARGEST_SEARCHED = 2**26
_PROBES = 16
_SAMPLE = 2**10
_MOST_PLACES = 2**18
_MOST_GUESSES = 2**12
# Trying one guess at the strides takes about as long as comparing this many elements.
_GUESS_COST = 2**14
# Versions 1 and 2 kept the strides of every view that spanned no more elements than this.
_SMALL_SPAN = 2**12


def is_searchable(tensor: StoredTensor) -> bool:
    size = max(tensor.size, layout.span(tensor.shape, tensor.strides))
    return tensor.position is not None and tensor.dtype != "complex128" and size <= LARGEST_SEARCHED


def bits(tensor: StoredTensor) -> Bits:
    """Its elements as unsigned integers, so that a NaN equals itself."""
    return replace(tensor, dtype=f"uint{8 * layout.ITEM_BYTES[tensor.dtype]}").numpy()


def window(storage: Bits, shape: Sequence[int], offset: int, strides: Strides) -> Bits:
    """A view of a flat array. NumPy refuses one that does not fit."""
    size = storage.itemsize
    return np.ndarray(shape, storage.dtype, storage, offset * size, [stride * size for stride in strides])


def _probes(tensor: StoredTensor, indices: Bits | None, values: Bits) -> tuple[Bits, Bits]:
    """The coordinates and bits of a few elements. The first has a rare value, so that few places match it."""
    draws = uniform(rng.stream(0, rng.Purpose.SAMPLE), min(values.size, _SAMPLE))
    sample = np.append((draws * values.size).astype(np.intp), values.argmax())
    _, firsts, counts = np.unique(values.flat[sample], return_index=True, return_counts=True)
    chosen = np.append(sample[firsts[counts == counts.min()][-1]], sample[:_PROBES])
    coordinates = np.unravel_index(chosen if indices is None else indices[chosen], tensor.shape or (1,))
    return np.stack(coordinates, 1)[:, : len(tensor.shape)], values.flat[chosen]


def _guesses(tensor: StoredTensor, whole: StoredTensor, size: int) -> Iterator[Strides]:
    """Its strides in the file, and then, if it may have been packed, those of the likely slices of `whole`."""
    yield tensor.strides
    shape = tensor.shape
    packed = tuple(layout.packed_strides(shape))
    if tensor.strides == packed and (size > _SMALL_SPAN or tensor.held):
        even = [-(-size // math.prod(shape[: axis + 1])) for axis in range(len(shape))]
        choices = [
            dict.fromkeys((even[axis], packed[axis], *whole.strides, 0) if length > 1 else (packed[axis],))
            for axis, length in enumerate(shape)
        ]
        yield from itertools.islice(itertools.product(*choices), _MOST_GUESSES)


class Search:
    """Each search spends `credit`, counted in elements compared, and none starts without it."""

    def __init__(self, credit: int) -> None:
        self.credit = credit

    def afford(self, elements: int) -> bool:
        if elements > min(self.credit, LARGEST_SEARCHED):
            return False
        self.credit -= elements
        return True

    def find(
        self, tensor: StoredTensor, storage: Bits, whole: StoredTensor, taken: Bits | None = None
    ) -> tuple[int, Strides] | None:
        """An offset and strides at which the storage has the tensor's bits, away from what is `taken`."""
        if not is_searchable(tensor) or tensor.held == 0 or not self.afford(max(len(storage), tensor.size)):
            return None
        indices, held = (None, tensor) if tensor.held is None else tensor.held_part()
        wanted = bits(held)
        coordinates, values = _probes(tensor, indices, wanted)
        places = np.flatnonzero(storage == values[0])
        places = (places if taken is None else places[~taken[places]])[:_MOST_PLACES]
        for strides in _guesses(tensor, whole, len(storage)) if len(places) else ():
            span = layout.span(tensor.shape, strides)
            if not self.afford(_GUESS_COST + 4 * len(places)):
                break
            if span > len(storage) or (strides != tensor.strides and not tensor.held and span <= _SMALL_SPAN):
                continue
            steps = coordinates @ np.array([min(stride, span) for stride in strides], np.int64)
            offsets = places - steps[0]
            offsets = offsets[(offsets >= 0) & (offsets + span <= len(storage))]
            for step, value in zip(steps[1:], values[1:], strict=True):
                offsets = offsets[storage[offsets + step] == value]
            for offset in map(int, offsets):
                if not self.afford(max(wanted.size, _GUESS_COST)):
                    return None
                there = window(storage, tensor.shape, offset, strides)
                if np.array_equal(there if indices is None else there.flat[indices], wanted):
                    return offset, strides
        return None
