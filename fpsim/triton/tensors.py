"""CPU tensors as the simulated GPU's global memory."""

from __future__ import annotations

import ctypes
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

import numpy as np

from fpsim.array.containers import Array
from fpsim.array.intake.foreign_arrays import as_source, integer_array
from fpsim.errors import InputError, quoted

# Triton compiles wider accesses for an address that is a multiple of this, so a copy must keep the remainder.
_ALIGNMENT = 16


@dataclass(eq=False)
class Allocation:
    """The host's bytes from address `start` up to `end`, named after the first argument that points into them."""

    name: str
    start: int
    end: int

    @property
    def origin(self) -> int:
        """The address of the first byte of `copy`."""
        return self.start - self.start % _ALIGNMENT

    def copy(self) -> Array:
        return np.concatenate([np.zeros(self.start - self.origin, np.uint8), self._bytes()])

    def update(self, copy: Array) -> None:
        """Take a copy's bytes. Memory that the kernel left alone is not written, since it may be read-only."""
        final = copy[self.start - self.origin :]
        if not np.array_equal(final, self._bytes()):
            self._bytes()[:] = final

    def _bytes(self) -> Array:
        memory = (ctypes.c_uint8 * (self.end - self.start)).from_address(self.start)
        return np.frombuffer(memoryview(memory), np.uint8)


def host_tensor(name: str, argument: Any) -> Any:
    """The PyTorch tensor behind a pointer argument, which `triton.reinterpret` may have wrapped."""
    tensor = argument if hasattr(argument, "untyped_storage") else getattr(argument, "base", None)
    if tensor is None or not hasattr(tensor, "untyped_storage"):
        raise InputError(f"{name} must be a PyTorch tensor, not {quoted(argument)}")
    if tensor.device.type != "cpu":
        raise InputError(f"{name} is on {tensor.device}, and a simulated kernel takes CPU tensors")
    storage = tensor.untyped_storage()
    if storage.device.type != "cpu" or (storage.nbytes() and not storage.data_ptr()):
        raise InputError(f"{name} is a {type(tensor).__name__} with no memory of its own")
    return tensor


def allocations(tensors: Iterable[tuple[str, Any]]) -> dict[str, Allocation]:
    """Each named tensor's whole storage, as a GPU would let a kernel reach it. Storages that overlap are one."""
    found: dict[str, Allocation] = {}
    last = None
    for name, tensor in sorted(tensors, key=lambda named: named[1].untyped_storage().data_ptr()):
        storage = tensor.untyped_storage()
        start = storage.data_ptr()
        if last is None or start >= last.end:
            last = Allocation(name, start, start)
        last.end = max(last.end, start + storage.nbytes())
        found[name] = last
    return found


def address_of(tensor: Any) -> int:
    """Where a tensor starts. Its own `data_ptr` is 0 if it has no elements."""
    return int(tensor.untyped_storage().data_ptr() + tensor.storage_offset() * tensor.element_size())


def values_of(tensor: Any) -> Array:
    """A copy of a tensor's values. A format that NumPy lacks is widened."""
    whole = integer_array(tensor.detach())
    return np.array(as_source(tensor.detach()).values if whole is None else whole)
