"""Which of a launch's arrays share memory, such as `z` and `z[4:]`, and so must be one allocation on the GPU.

A kernel sees each array in C order. Contiguous arrays that overlap are then windows on one allocation. Any other
overlap, such as that of `z` and `z.T`, has no model. Those arrays are copied apart, and a kernel may only read them.
"""

from __future__ import annotations

from collections.abc import Hashable, Sequence
from dataclasses import dataclass, field
from itertools import combinations
from types import SimpleNamespace
from typing import Any, NamedTuple

import numpy as np

from fpsim.array.containers import Array

# NumPy's exact test for overlap can take exponential time. Past this much work, arrays are taken to overlap.
_MOST_WORK = 10**6


class _Footprint(NamedTuple):
    """Where an array lies. `outline` has its address, shape and strides, and must never be read.

    `memory` names the address space. `literal` is false if the bytes are not the values as a GPU would hold them.
    """

    outline: Array
    memory: Hashable
    dtype: str
    literal: bool
    # Keeps the address from being used again.
    owner: Any

    @property
    def address(self) -> int:
        return int(self.outline.ctypes.data)

    @property
    def view(self) -> Hashable:
        """The same for two arrays that are one view."""
        return self.address, self.outline.shape, self.outline.strides, self.dtype, self.literal


@dataclass
class Allocation:
    """Arrays that are one memory. `addresses` has the first byte of each, by its position among the launch's arrays.

    `unwritable` is the message for a kernel that writes it, if it is only a copy of memory that is shared.
    `itemsize` is that of the first array's elements, as they lie in the caller's memory.
    """

    itemsize: int
    addresses: dict[int, int] = field(default_factory=dict)
    unwritable: str | None = None


def allocate(arrays: Sequence[tuple[str, Any]], *, typed: bool) -> list[Allocation]:
    """The allocations for some named arrays, in order of first use. In `typed` memory, each holds one type."""
    footprints = [_footprint(array) for _, array in arrays]
    family = list(range(len(arrays)))
    refusals = {
        position: f"the elements of {name} share memory with each other, so a kernel cannot write it: pass a copy"
        for position, ((name, _), each) in enumerate(zip(arrays, footprints, strict=True))
        if each is not None and _overlaps_itself(each.outline)
    }
    for i, j in combinations(range(len(arrays)), 2):
        one, other = footprints[i], footprints[j]
        if arrays[i][1] is not arrays[j][1]:
            if one is None or other is None or one.memory != other.memory or not _shares(one.outline, other.outline):
                continue
            if condition := _missing_condition(one, other, typed):
                both = f"{arrays[i][0]} and {arrays[j][0]}"
                refusals[i] = refusals[j] = f"{both} share memory and the kernel writes it, so they must {condition}"
                continue
        family = [family[i] if number == family[j] else number for number in family]
    allocations: dict[int, Allocation] = {}
    for position, (number, each) in enumerate(zip(family, footprints, strict=True)):
        allocation = allocations.setdefault(number, Allocation(1 if each is None else each.outline.itemsize))
        allocation.addresses[position] = 0 if each is None else each.address
        allocation.unwritable = allocation.unwritable or refusals.get(position)
    return list(allocations.values())


def _missing_condition(one: _Footprint, other: _Footprint, typed: bool) -> str | None:
    """What two arrays that overlap would need in order to be one memory."""
    if one.view == other.view:
        return None
    if not (one.outline.flags.c_contiguous and other.outline.flags.c_contiguous):
        return "both be contiguous"
    if not (one.literal and other.literal):
        return "be neither byte-swapped nor negated views"
    if typed and (one.dtype != other.dtype or (one.address - other.address) % one.outline.itemsize):
        return "have one type, and line up"
    return None


def _shares(one: Array, other: Array) -> bool:
    try:
        return bool(np.shares_memory(one, other, max_work=_MOST_WORK))  # type: ignore[arg-type]
    except np.exceptions.TooHardError:
        return True


def _overlaps_itself(outline: Array) -> bool:
    """As a broadcast array or a sliding window does: along some axis, the first slice meets a later one."""
    while outline.ndim and outline.size and not outline.flags.forc:
        if _shares(outline[:1], outline[1:]):
            return True
        outline = outline[0, ...]
    return False


def _footprint(array: Any) -> _Footprint | None:
    """That of a NumPy, PyTorch or CuPy array, or of anything that NumPy can view. A list has none."""
    if isinstance(array, list):
        return None
    if hasattr(array, "untyped_storage"):
        size, name = array.element_size(), str(array.dtype).removeprefix("torch.")
        outline = _outline(array.data_ptr(), tuple(array.shape), tuple(size * each for each in array.stride()), size)
        return _Footprint(outline, array.device.type, name, not array.is_neg(), array)
    on_gpu = hasattr(array, "__cuda_array_interface__")
    owner: Any = array if on_gpu else np.asarray(array)
    layout = owner.__cuda_array_interface__ if on_gpu else owner.__array_interface__
    dtype = np.dtype(layout["typestr"]) if on_gpu else owner.dtype
    outline = _outline(layout["data"][0], layout["shape"], layout.get("strides"), dtype.itemsize)
    return _Footprint(outline, "cuda" if on_gpu else "cpu", str(dtype), dtype.isnative, owner)


def _outline(address: int, shape: tuple[int, ...], strides: tuple[int, ...] | None, itemsize: int) -> Array:
    if not address:  # An empty tensor has none.
        return np.empty(0)
    layout = {"version": 3, "data": (address, True), "shape": shape, "strides": strides, "typestr": f"|V{itemsize}"}
    return np.asarray(SimpleNamespace(__array_interface__=layout))
