"""A captured tensor that stays in its file until its values are needed, so that an audit loads a chunk at a time."""

from __future__ import annotations

from typing import Any

import torch
from torch.utils._pytree import tree_map_only

from fpsim.torch.captures import layout
from fpsim.torch.captures.records import StoredTensor

# A tensor of up to this many elements is simply loaded.
LARGEST_LOADED = 2**16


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
        return self.stored.view(tuple(self.shape), self.stride(), self.storage_offset())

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
    return tree_map_only(Deferred, Deferred.load, value)
