"""Captured tensors that stay in their file until their values are needed.

An audit slices a large tensor into chunks. Slicing a `Deferred` reads nothing, so memory holds one chunk at a time.
"""

from __future__ import annotations

import math
from dataclasses import replace
from typing import Any

import numpy as np
import torch

from fpsim.array.containers import Array
from fpsim.torch.captures import layout
from fpsim.torch.captures.records import StoredTensor

# A tensor of up to this many elements is simply loaded.
LARGEST_LOADED = 2**16
# A view is copied from at most this much of the file at a time, since what is mapped counts as memory in use.
_MAPPED_BYTES = 2**24


class Deferred(torch.Tensor):  # type: ignore[misc]
    """A view of it, such as a slice, reads nothing. Any other operation loads the elements that the view has."""

    __torch_function__ = torch._C._disabled_torch_function_impl
    stored: StoredTensor

    @classmethod
    def of(cls, stored: StoredTensor, shape: Any, strides: Any, offset: int = 0) -> Deferred:
        dtype = getattr(torch, stored.dtype)
        tensor: Deferred = torch.Tensor._make_wrapper_subclass(cls, shape, strides, offset, dtype=dtype, device="cpu")
        tensor.stored = stored
        return tensor

    def load(self) -> torch.Tensor:
        """A fresh tensor of this view's elements, with its axes in their order but no gaps between them."""
        if not self.numel():
            return torch.empty(self.shape, dtype=self.dtype, device="cpu")
        data, strides = self._packed()
        flat = torch.from_numpy(np.minimum(data, 1) if self.dtype == torch.bool else data).view(self.dtype)
        return flat.as_strided(self.shape, strides)

    def in_memory(self) -> Deferred:
        """The same view, read from the file now. Its own views then load as they would have, and sooner."""
        data, strides = self._packed()

        def read(position: int, count: int, *, mapped: bool = False) -> Array:
            return data[position : position + count] if mapped else data[position : position + count].copy()

        stored = replace(self.stored, shape=tuple(self.shape), strides=strides, position=0, read=read)
        return self.of(stored, self.shape, strides)

    def _packed(self) -> tuple[Array, tuple[int, ...]]:
        """The bytes of its elements, and their strides there."""
        given, size = self.stride(), self.element_size()
        axes = sorted(range(self.ndim), key=lambda axis: -given[axis])
        shape = [self.shape[axis] if given[axis] else 1 for axis in axes]
        steps = dict(zip(axes, layout.packed_strides(shape), strict=True))
        strides = tuple(steps[axis] if given[axis] or length == 1 else 0 for axis, length in enumerate(self.shape))
        if all(steps[axis] == given[axis] or length == 1 for axis, length in zip(axes, shape, strict=True)):
            assert self.stored.position is not None
            start = self.stored.position + self.storage_offset() * size
            return self.stored.read(start, math.prod(shape) * size), strides
        packed = np.empty(shape, f"V{size}")
        self._copy_into(packed, [given[axis] for axis in axes], self.storage_offset())
        return packed.reshape(-1).view(np.uint8), strides

    def _copy_into(self, packed: Array, strides: list[int], offset: int) -> None:
        """`strides` go from the longest to the shortest."""
        assert self.stored.position is not None
        size = packed.itemsize
        count = layout.span(packed.shape, strides) * size
        if count <= _MAPPED_BYTES:
            data = self.stored.read(self.stored.position + offset * size, count, mapped=True)
            packed[...] = np.ndarray(packed.shape, packed.dtype, data, strides=[stride * size for stride in strides])
        elif len(packed) == 1:
            self._copy_into(packed[0], strides[1:], offset)
        else:
            half = len(packed) // 2
            self._copy_into(packed[:half], strides, offset)
            self._copy_into(packed[half:], strides, offset + half * strides[0])

    def _shape_only(self) -> torch.Tensor:
        storage = torch.empty(layout.span(self.stored.shape, self.stored.strides), dtype=self.dtype, device="meta")
        return storage.as_strided(self.shape, self.stride(), self.storage_offset())

    @classmethod
    def __torch_dispatch__(cls, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if op.is_view and isinstance(base := args[0], cls):
            view = op(base._shape_only(), *args[1:], **(kwargs or {}))
            if isinstance(view, torch.Tensor) and view.dtype == base.dtype:
                return cls.of(base.stored, view.shape, view.stride(), view.storage_offset())
        return op(*loaded(args), **loaded(kwargs or {}))


def deferred(stored: StoredTensor) -> torch.Tensor:
    """A captured tensor, loaded at once only if it is small."""
    if stored.size <= LARGEST_LOADED or stored.position is None or stored.held is not None:
        return stored.torch()
    return Deferred.of(stored, stored.shape, stored.strides)


def loaded(value: Any) -> Any:
    """Any nest of arguments, with the deferred tensors in it loaded."""
    if isinstance(value, Deferred):
        return value.load()
    if isinstance(value, dict):
        return {name: loaded(item) for name, item in value.items()}
    return type(value)(map(loaded, value)) if type(value) in (list, tuple) else value
