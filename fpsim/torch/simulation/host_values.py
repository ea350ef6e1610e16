"""`HostValues`: what a CPU would have computed, for a script that may yet turn out to have a GPU of its own.

CPU tensors stand for the GPU's until the first tensor goes to "cuda". But a CUDA script builds its weights and its
tables before that, on the CPU. So a storage that has simulated values has a twin with the CPU's own. At the first use
of "cuda", the twins' values are put back.
"""

from __future__ import annotations

import warnings
import zlib
from collections.abc import Callable
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary

import numpy as np
import torch

from fpsim.torch.raw_bytes import bytes_at
from fpsim.torch.schemas import bound, dispatches_itself, effects, mapped, tensors_in


class _Twin(NamedTuple):
    """`checksum` is of the simulated values. It shows a write that no op made, as through NumPy."""

    storage: Any
    checksum: int


def _memory(storage: Any) -> memoryview:
    return bytes_at(storage, storage.nbytes())


def _are_equal(first: memoryview, second: memoryview) -> bool:
    """Most twins differ early, and comparing a few bytes needs no array."""
    return first[:64] == second[:64] and np.array_equal(first, second)


def _is_plain(x: torch.Tensor) -> bool:
    return x.layout == torch.strided and not (x.is_nested or dispatches_itself(type(x))) and x.is_cpu


def _view(storage: Any, x: torch.Tensor) -> torch.Tensor:
    view = x.new_empty(0).set_(storage, x.storage_offset(), x.shape, x.stride())
    if x.is_conj() or x.is_neg():
        torch._C._set_conj(view, x.is_conj())
        torch._C._set_neg(view, x.is_neg())
    return view


def _layout(x: torch.Tensor) -> Any:
    return x.shape, x.stride(), x.storage_offset(), x.untyped_storage().nbytes()


class HostValues:
    """Twins double the CPU's work and the memory, so they are given up once the script is training: at `give_up`."""

    def __init__(self) -> None:
        self._twins: WeakKeyDictionary[Any, _Twin] = WeakKeyDictionary()
        self._is_following = True
        # Whether a simulated value has got out of reach.
        self._has_escaped = False

    def give_up(self) -> None:
        self._has_escaped |= bool(self._twins)
        self._is_following = False
        self._twins.clear()

    def note_read(self, x: torch.Tensor) -> None:
        """Python has taken a tensor's values with no op, as `tolist` does."""
        self._has_escaped |= bool(self._twins) and _is_plain(x) and x.untyped_storage() in self._twins

    def restore(self) -> bool:
        """Put the CPU's values back, and say whether that undid all of the simulation."""
        for storage in list(self._twins):
            if (twin := self._twin(storage)) is not None:
                _memory(storage)[:] = _memory(twin)
        self._twins.clear()
        if self._has_escaped:
            warnings.warn(
                'CPU tensors had the simulated GPU\'s arithmetic until this first use of "cuda", and some results were '
                'already read or trained on. To keep them the CPU\'s, begin with torch.zeros(1, device="cuda")',
                stacklevel=1,
            )
        return not self._has_escaped

    def follow(self, op: Any, args: Any, kwargs: Any, call: Callable[[], Any], simulated: bool) -> Any:
        """Make the `call` of an op, and run the op on the twins too if it is `simulated` or reads one."""
        if not self._is_following or not (simulated or self._twins) or not effects(op).has_values:
            return call()
        inputs = tensors_in([*args, *kwargs.values()])
        if not all(map(_is_plain, inputs)):
            return call()
        storages = {x.untyped_storage() for x in inputs}
        twins = {storage: twin for storage in storages if (twin := self._twin(storage)) is not None}
        if not (simulated or twins) or effects(op).may_be_view:
            return call()
        written = tensors_in([bound(op._schema, args, kwargs)[name] for name in effects(op).written])
        for storage in {x.untyped_storage() for x in written} - twins.keys():
            twins[storage] = storage.clone()
        try:
            native = self._on_twins(op, args, kwargs, twins)
        except (RuntimeError, IndexError):
            returned = call()  # This raises too, unless the two sets of values have parted ways.
            self.give_up()
            return returned
        returned = call()
        self._keep({x.untyped_storage(): twins[x.untyped_storage()] for x in written}, returned, native, storages)
        return returned

    def _twin(self, storage: Any) -> Any:
        twin = self._twins.get(storage)
        if twin is not None and twin.checksum != zlib.crc32(_memory(storage)):
            del self._twins[storage]
            self._has_escaped = True
            return None
        return twin and twin.storage

    @staticmethod
    def _on_twins(op: Any, args: Any, kwargs: Any, twins: dict[Any, Any]) -> Any:
        def twin_of(x: torch.Tensor) -> torch.Tensor:
            twin = twins.get(x.untyped_storage())
            return x if twin is None else _view(twin, x)

        own_args, own_kwargs = mapped(twin_of, args), {name: mapped(twin_of, value) for name, value in kwargs.items()}
        if torch.Tag.nondeterministic_seeded not in op.tags:
            return op(*own_args, **own_kwargs)
        generator = bound(op._schema, args, kwargs).get("generator") or torch.default_generator
        state = generator.get_state()
        try:
            return op(*own_args, **own_kwargs)
        finally:
            generator.set_state(state)

    def _keep(self, twins: dict[Any, Any], returned: Any, native: Any, inputs: set[Any]) -> None:
        """`twins` are those of the storages that the op wrote. Its new results get theirs."""
        if isinstance(returned, int | float | complex):
            self._has_escaped |= repr(returned) != repr(native)
        for ours, theirs in zip(tensors_in(returned), tensors_in(native), strict=True):
            if _is_plain(ours) and ours.untyped_storage() not in inputs:
                if _layout(ours) == _layout(theirs):
                    twins[ours.untyped_storage()] = theirs.untyped_storage()
                else:
                    self._has_escaped = True
        for storage, twin in twins.items():
            if storage.nbytes() != twin.nbytes():  # An `out=` argument was resized.
                self._twins.pop(storage, None)
                self._has_escaped = True
            elif _are_equal(memory := _memory(storage), _memory(twin)):
                self._twins.pop(storage, None)
            else:
                self._twins[storage] = _Twin(twin, zlib.crc32(memory))
