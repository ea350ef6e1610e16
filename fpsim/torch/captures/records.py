"""What a capture holds: records of operations, and tensors that load on demand."""

from __future__ import annotations

import math
import sys
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field, replace
from functools import cache
from typing import Any, NamedTuple, Protocol

import numpy as np
from numpy.typing import NDArray

from fpsim.errors import InputError
from fpsim.torch.captures import layout
from fpsim.torch.extra import needing_torch

PHASES = ("forward", "backward", "optimizer")
ROLES = ("", "parameter", "buffer", "gradient", "state", "overwritten")
SYMBOL_KINDS = ("dtype", "layout", "memory_format", "device", "object")

# Four kinds of record are not PyTorch's ops. The first three are marks: they compute nothing, and have no outputs.
# A module that was called from outside any module has returned the tensors in `args`.
OUTPUT = "fpsim.output"
# `kwargs` are a module's plain attributes, or the options of the optimiser's group whose parameters `args` names.
SETTINGS = "fpsim.settings"
# The run has ended. `args` are the weights that its ops wrote to, and `kwargs["names"]` those of all its weights.
WEIGHTS = "fpsim.weights"
# Compiled code gave `outputs`, where the same code gave `args` uncompiled. In `kwargs`, `names` says what each one is,
# `spans` has the ranges of indices of the records that computed `args`, and `draws` whether they drew at random.
COMPILED = "fpsim.compiled"

# PyTorch takes NumPy's arrays of these as they are.
_SHARED_DTYPES = ("float32", "float64", "int64") if sys.byteorder == "little" else ()


@cache
def _torch() -> Any:
    with needing_torch():
        import torch
    return torch


@cache
def _little_endian(dtype: str) -> np.dtype[Any]:
    return np.dtype(dtype).newbyteorder("<")


class Reader(Protocol):
    """Gives `count` bytes of the file. If `mapped`, they are read only as they are used."""

    def __call__(self, position: int, count: int, *, mapped: bool = False) -> NDArray[np.uint8]: ...


@dataclass(frozen=True)
class Symbol:
    """An argument that is stored by name, such as the dtype `float32` or the device `cuda:0`."""

    kind: str
    name: str


class View(NamedTuple):
    """Where a live tensor lay. No two storages of a capture have one number. `offset` and `strides` count elements."""

    storage: int
    offset: int
    strides: tuple[int, ...]


@dataclass(frozen=True)
class StoredTensor:
    """A tensor as it was when an operation read or wrote it.

    A parameter, a buffer, a gradient or an optimiser's state has that `role`, and the `name` of its parameter or
    buffer. The role `overwritten` is a destination whose old values do not matter: it has no data, and loads as zeros.
    `source` is the index of the record that last wrote to its storage, if a record did. Two tensors of one file with
    the same `position`, `dtype`, `shape` and `strides` are equal.

    Where the operation read only some elements, `held` is how many. The file has those, and the rest load as zeros.

    `strides` are those of the bytes in the file. From format version 3, each tensor with elements has a `view` too.
    """

    dtype: str
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    device: str
    role: str
    name: str
    source: int | None
    position: int | None
    read: Reader = field(repr=False, compare=False)
    held: int | None = None
    view: View | None = None

    @property
    def size(self) -> int:
        """The number of elements."""
        return math.prod(self.shape)

    @property
    def is_floating(self) -> bool:
        """Whether it holds real floating-point numbers."""
        return "float" in self.dtype

    def numpy(self) -> NDArray[Any]:
        """A fresh array. Formats that NumPy lacks are widened to float32, which is exact."""
        if self.dtype == "bfloat16":
            widened = self._bytes().view("<u2").astype(np.uint32)
            widened <<= 16
            flat: NDArray[Any] = widened.view(np.float32)
        elif self.dtype.startswith("float8"):
            flat = self.torch().as_strided((layout.span(self.shape, self.strides),), (1,)).float().numpy()
        else:
            flat = self._bytes().view(_little_endian(self.dtype))
        strides = [stride * flat.itemsize for stride in self.strides]
        return np.ndarray(self.shape, flat.dtype, flat, strides=strides if self.size else None)

    def torch(self) -> Any:
        """A fresh tensor on the CPU, with the captured dtype and strides."""
        torch = _torch()
        if self.dtype in _SHARED_DTYPES and self.size:
            return torch.from_numpy(self.numpy())
        dtype = getattr(torch, self.dtype)
        if not self.size:
            return torch.empty(self.shape, dtype=dtype, device="cpu")
        return torch.from_numpy(self._bytes()).view(dtype).as_strided(self.shape, self.strides)

    def held_part(self) -> tuple[NDArray[np.int64], StoredTensor]:
        """The flat indices of the `held` elements, and their values."""
        count, position = self.held or 0, self.position or 0
        indices = self.read(position, count * layout.INDEX_BYTES).view("<i8")
        if count and not 0 <= indices.min() <= indices.max() < self.size:
            raise InputError("the capture is damaged: an element lies outside its tensor")
        return indices, replace(
            self, shape=(count,), strides=(1,), position=position + indices.nbytes, held=None, view=None
        )

    def _bytes(self) -> NDArray[np.uint8]:
        count = layout.span(self.shape, self.strides) * layout.ITEM_BYTES[self.dtype]
        if self.position is None:
            return np.zeros(count, np.uint8)
        if self.held is not None:
            indices, values = self.held_part()
            elements = np.zeros((self.size, layout.ITEM_BYTES[self.dtype]), np.uint8)
            elements[indices] = values._bytes().reshape(-1, elements.shape[1])
            return elements.ravel()
        data = self.read(self.position, count)
        if self.dtype == "bool":
            np.minimum(data, 1, out=data)
        return data


@dataclass(frozen=True)
class Record:
    """One call of one operation, such as `aten.addmm.default`.

    `module` is as in `named_modules`. It is empty for the model itself and outside any module, where `module_type` is
    empty too. `args` and `kwargs` are as they were before the call, and `mutated` has the arguments that it changed,
    by name, as they were afterwards. `outputs` is what it returned, flattened, or else what it changed.
    """

    index: int
    op: str
    module: str
    module_type: str
    phase: str
    step: int
    args: tuple[Any, ...]
    kwargs: Mapping[str, Any]
    outputs: tuple[Any, ...]
    mutated: Mapping[str, Any]
    flags: Mapping[str, Any]

    @property
    def is_mark(self) -> bool:
        """Whether it only says something about the run, and computes nothing."""
        return self.op in (OUTPUT, SETTINGS, WEIGHTS)

    @property
    def inputs(self) -> tuple[StoredTensor, ...]:
        """Every tensor among the arguments, in order."""
        return tuple(tensors_in([self.args, self.kwargs]))

    @property
    def device(self) -> str:
        """Where it ran. An operation on a GPU may take some tensors from the CPU."""
        devices = (tensor.device for tensor in tensors_in([self.outputs, self.args, self.kwargs]))
        return next((device for device in devices if device != "cpu"), "cpu")

    @property
    def device_type(self) -> str:
        """Whose formulas it used. A simulated GPU keeps its tensors on the CPU."""
        return "cuda" if self.flags.get("simulated") else self.device.partition(":")[0]


def tensors_in(value: Any) -> Iterator[StoredTensor]:
    """The tensors in any nest of arguments."""
    if isinstance(value, StoredTensor):
        yield value
    elif isinstance(value, list | tuple | dict):
        for item in value.values() if isinstance(value, dict) else value:
            yield from tensors_in(item)
