"""CPU tensors as the simulated GPU's global memory."""

from __future__ import annotations

import ctypes
from typing import Any

import numpy as np

from fpsim.array.containers import Array
from fpsim.array.intake.foreign_arrays import as_source, integer_array
from fpsim.errors import InputError, quoted
from fpsim.gpu.ptx.running.arguments import Pointer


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


def pointer_to(name: str, tensor: Any) -> Pointer:
    """A tensor's address within its whole storage, all of which a GPU would let a kernel reach. Nothing is copied."""
    storage = tensor.untyped_storage()
    memory = np.frombuffer(memoryview((ctypes.c_uint8 * storage.nbytes()).from_address(storage.data_ptr())), np.uint8)
    # Triton compiles wider accesses for an aligned address.
    return Pointer(memory, tensor.storage_offset() * tensor.element_size(), name, keeps_alignment=True)


def values_of(tensor: Any) -> Array:
    """A copy of a tensor's values. A format that NumPy lacks is widened."""
    whole = integer_array(tensor.detach())
    return np.array(as_source(tensor.detach()).values if whole is None else whole)
