"""What a capture holds: records of operations, and tensors that load on demand."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from typing import Any, Protocol

import numpy as np
from numpy.typing import NDArray

from fpsim.errors import InputError, quoted
from fpsim.torch.captures import layout
from fpsim.torch.extra import needing_torch

PHASES = ("forward", "backward", "optimizer")
ROLES = ("", "parameter", "buffer", "gradient", "state", "overwritten")
SYMBOL_KINDS = ("dtype", "layout", "memory_format", "device", "object")
# A view is copied from at most this much of the file at a time, since what is mapped counts as memory in use.
_MAPPED_BYTES = 2**24


class Reader(Protocol):
    """Gives `count` bytes of the file. If `mapped`, they are read only as they are used."""

    def __call__(self, position: int, count: int, *, mapped: bool = False) -> NDArray[np.uint8]: ...


@dataclass(frozen=True)
class Symbol:
    """An argument that is stored by name, such as the dtype `float32` or the device `cuda:0`."""

    kind: str
    name: str


@dataclass(frozen=True)
class StoredTensor:
    """A tensor as it was when an operation read or wrote it.

    A parameter, a buffer, a gradient or an optimiser's state has that `role`, and the `name` of its parameter or
    buffer. The role `overwritten` is a destination whose old values do not matter: it has no data, and loads as zeros.
    `source` is the index of the record that last wrote to its storage, if a record did. Two tensors of one file with
    the same `position`, `dtype`, `shape` and `strides` are equal.

    Where the operation read only some elements, `held` is how many. The file has those, and the rest load as zeros.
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
        data = self._bytes()
        if self.dtype == "bfloat16":
            widened = data.view("<u2").astype(np.uint32)
            widened <<= 16
            flat: NDArray[Any] = widened.view(np.float32)
        elif self.dtype.startswith("float8"):
            with needing_torch():
                import torch
            every_value = torch.arange(256, dtype=torch.uint8).view(getattr(torch, self.dtype)).float().numpy()
            flat = every_value[data]
        else:
            flat = data.view(np.dtype(self.dtype).newbyteorder("<"))
        strides = [stride * flat.itemsize for stride in self.strides]
        return np.ndarray(self.shape, flat.dtype, flat, strides=strides if self.size else None)

    def torch(self) -> Any:
        """A fresh tensor on the CPU, with the captured dtype and strides."""
        with needing_torch():
            import torch
        dtype = getattr(torch, self.dtype)
        if not self.size:
            return torch.empty(self.shape, dtype=dtype, device="cpu")
        return torch.from_numpy(self._bytes()).view(dtype).as_strided(self.shape, self.strides)

    def view(self, shape: tuple[int, ...], strides: tuple[int, ...], offset: int) -> Any:
        """A fresh tensor of some of the stored elements, with its axes in their order but no gaps between them."""
        with needing_torch():
            import torch
        dtype = getattr(torch, self.dtype)
        distinct = [size if stride else min(size, 1) for size, stride in zip(shape, strides, strict=True)]
        axes = sorted(range(len(shape)), key=lambda axis: -strides[axis])
        packed = np.empty([distinct[axis] for axis in axes], f"V{layout.ITEM_BYTES[self.dtype]}")
        if not packed.size:
            return torch.empty(shape, dtype=dtype, device="cpu")
        self._copy_into(packed, [strides[axis] for axis in axes], offset)
        data = packed.reshape(-1).view(np.uint8)
        flat = torch.from_numpy(np.minimum(data, 1) if self.dtype == "bool" else data).view(dtype)
        return flat.view(packed.shape).permute(np.argsort(axes).tolist()).expand(shape)

    def _copy_into(self, packed: NDArray[Any], strides: list[int], offset: int) -> None:
        """`strides` go from the longest to the shortest."""
        assert self.position is not None
        size = packed.itemsize
        count = layout.span(packed.shape, strides) * size
        if count <= _MAPPED_BYTES:
            data = self.read(self.position + offset * size, count, mapped=True)
            packed[...] = np.ndarray(packed.shape, packed.dtype, data, strides=[stride * size for stride in strides])
        elif len(packed) == 1:
            self._copy_into(packed[0], strides[1:], offset)
        else:
            half = len(packed) // 2
            self._copy_into(packed[:half], strides, offset)
            self._copy_into(packed[half:], strides, offset + half * strides[0])

    def held_part(self) -> tuple[NDArray[np.int64], StoredTensor]:
        """The flat indices of the `held` elements, and their values."""
        count, position = self.held or 0, self.position or 0
        indices = self.read(position, count * layout.INDEX_BYTES).view("<i8")
        if count and not 0 <= indices.min() <= indices.max() < self.size:
            raise InputError("the capture is damaged: an element lies outside its tensor")
        return indices, replace(self, shape=(count,), strides=(1,), position=position + indices.nbytes, held=None)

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
    def inputs(self) -> tuple[StoredTensor, ...]:
        """Every tensor among the arguments, in order."""
        return tuple(tensors_in([self.args, self.kwargs]))

    @property
    def device(self) -> str:
        """Where it ran. An operation on a GPU may take some tensors from the CPU."""
        devices = (tensor.device for tensor in tensors_in([self.outputs, self.args, self.kwargs]))
        return next((device for device in devices if device != "cpu"), "cpu")


def tensors_in(value: Any) -> Iterator[StoredTensor]:
    """The tensors in any nest of arguments."""
    if isinstance(value, StoredTensor):
        yield value
    elif isinstance(value, list | tuple | dict):
        for item in value.values() if isinstance(value, dict) else value:
            yield from tensors_in(item)


def to_torch(value: Any, load: Callable[[StoredTensor], Any] = StoredTensor.torch) -> Any:
    """A nest of arguments as PyTorch takes them, on the CPU. An object such as a generator becomes None."""
    if isinstance(value, StoredTensor):
        return load(value)
    if isinstance(value, Symbol):
        return _torch_symbol(value)
    if isinstance(value, list | tuple):
        return type(value)(to_torch(item, load) for item in value)
    if isinstance(value, dict):
        return {name: to_torch(item, load) for name, item in value.items()}
    return value


def _torch_symbol(symbol: Symbol) -> Any:
    with needing_torch():
        import torch
    if symbol.kind == "object":
        return None
    if symbol.kind == "device":
        return torch.device("cpu")
    # Not getattr, which would let a file choose one of PyTorch's lazy modules to import.
    found = vars(torch).get(symbol.name)
    if not isinstance(found, getattr(torch, symbol.kind)):
        raise InputError(f"this PyTorch has no {symbol.kind} {quoted(symbol.name)}")
    return found
