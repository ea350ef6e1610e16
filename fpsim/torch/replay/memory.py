"""`Memory`: the exact values in each of a run's storages, so that a view of a result reads what a replay made of it.

A capture has no record of a view, nor of a write from outside PyTorch, as through NumPy. So each read is checked
against the captured values last written there. Elements that differ, or were never written, come from outside.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any, Generic, TypeVar

import numpy as np

from fpsim.array.containers import Array
from fpsim.torch.captures import layout
from fpsim.torch.captures.records import Record, StoredTensor, View, tensors_in

# Whatever the caller wants to be told of who wrote the elements that it reads.
Maker = TypeVar("Maker")
Outside = Callable[[StoredTensor], tuple[Array, Maker]]
# A write is forgotten if its storage would then span more than this many elements beyond those that the file backs.
_MOST_UNBACKED = 2**26
_NOBODY = 0


def exact_dtype(stored: StoredTensor) -> Any:
    return np.dtype(np.float64 if stored.is_floating else stored.dtype)


def widened(stored: StoredTensor) -> Array:
    """A tensor's captured values, with floats in float64."""
    return stored.numpy().astype(exact_dtype(stored), copy=False)


def blank(stored: StoredTensor) -> Array:
    """Zeros in place of a tensor. They take no memory until they are written."""
    return np.zeros(stored.shape, exact_dtype(stored))


def extent(stored: StoredTensor) -> range:
    """The offsets in its storage from a tensor's first element to its last."""
    assert stored.view is not None
    return range(stored.view.offset, stored.view.offset + layout.span(stored.shape, stored.view.strides))


def is_dense(stored: StoredTensor) -> bool:
    """Whether a tensor has each element of its extent once."""
    covered = 1
    for stride, size in sorted(zip(stored.view.strides if stored.view else (), stored.shape, strict=False)):
        if size > 1 and stride != covered:
            return False
        covered *= size
    return stored.view is not None


def covers(outer: range, inner: range) -> bool:
    return outer.start <= inner.start and inner.stop <= outer.stop


def _strided(flat: Array, start: int, shape: Sequence[int], view: View) -> Array:
    """A view of the array that holds a storage from offset `start` on."""
    strides = [stride * flat.itemsize for stride in view.strides]
    return np.ndarray(shape, flat.dtype, flat, (view.offset - start) * flat.itemsize, strides)


def _origin(stored: StoredTensor) -> int | None:
    """Where in the file its storage would start. Two tensors that agree on this are views of one saved copy."""
    if stored.view is None or stored.position is None or stored.held is not None:
        return None
    strides = zip(stored.shape, stored.strides, stored.view.strides, strict=True)
    if any(size > 1 and saved != live for size, saved, live in strides):
        return None
    return stored.position - stored.view.offset * layout.ITEM_BYTES[stored.dtype]


class _Whole(Generic[Maker]):
    """A storage that one write has filled, as nearly all are. Its values never change, so reads may share them."""

    def __init__(self, stored: StoredTensor, exact: Array, maker: Maker, from_outside: bool) -> None:
        assert stored.view is not None
        self.stored, self.maker, self.from_outside = stored, maker, from_outside
        self.dtype, self.extent = stored.dtype, extent(stored)
        self.flat = exact.transpose(np.argsort([-stride for stride in stored.view.strides], kind="stable")).ravel()

    def holds(self, stored: StoredTensor) -> bool:
        """Whether the file shows, with no need to load them, that a tensor's values are those written."""
        origin = _origin(stored)
        return origin is not None and origin == _origin(self.stored) and covers(self.extent, extent(stored))

    def values(self, stored: StoredTensor) -> Array:
        assert stored.view is not None
        return _strided(self.flat, self.extent.start, stored.shape, stored.view)


class _Patched(Generic[Maker]):
    """A storage that is written or read in parts. Each element has its exact value, its captured one and its maker."""

    def __init__(self, stored: StoredTensor) -> None:
        self.dtype, self.extent = stored.dtype, extent(stored)
        self._planes = [np.zeros(len(self.extent), dtype) for dtype in (*[exact_dtype(stored)] * 2, np.int32)]
        self._makers: list[Any] = [None]

    def _views(self, stored: StoredTensor) -> list[Array]:
        assert stored.view is not None
        wanted, old = extent(stored), self.extent
        if not covers(old, wanted):
            # Doubling keeps a tensor that is filled row by row from being copied for each row.
            start = old.start if wanted.start >= old.start else max(0, min(wanted.start, old.start - len(old)))
            stop = old.stop if wanted.stop <= old.stop else max(wanted.stop, old.stop + len(old))
            self._planes = [np.pad(plane, (old.start - start, stop - old.stop)) for plane in self._planes]
            self.extent = range(start, stop)
        return [_strided(plane, self.extent.start, stored.shape, stored.view) for plane in self._planes]

    def write(self, stored: StoredTensor, exact: Array, maker: Maker, where: Any = True) -> None:
        self._makers.append(maker)
        written: list[Any] = [exact, widened(stored), len(self._makers) - 1]
        for plane, values in zip(self._views(stored), written, strict=True):
            np.copyto(plane, values, where=where)

    def unknown(self, stored: StoredTensor) -> Array:
        """Which elements of a tensor were never written, or are not those that were."""
        _, written, makers = self._views(stored)
        real = widened(stored)
        unknown = np.asarray((makers == _NOBODY) | ((written != real) & ((written == written) | (real == real))))
        if stored.held is not None:
            unknown &= np.isin(np.arange(stored.size), stored.held_part()[0]).reshape(stored.shape)
        return unknown

    def read(self, stored: StoredTensor) -> tuple[Array, list[Maker]]:
        exact, _, makers = self._views(stored)
        return exact.copy(), [self._makers[number] for number in np.unique(makers) if number != _NOBODY]


class Memory(Generic[Maker]):
    """The storages of one run, by the numbers in its tensors' views. Callers must not change the arrays in it."""

    def __init__(self) -> None:
        self._storages: dict[int, _Whole[Maker] | _Patched[Maker]] = {}

    def __contains__(self, storage: int) -> bool:
        return storage in self._storages

    def forget(self, storage: int) -> None:
        self._storages.pop(storage, None)

    def write(self, stored: StoredTensor, exact: Array, maker: Maker) -> None:
        """Note that the tensor which was captured as `stored` has these exact values."""
        if stored.view is None:
            return
        old = self._storages.get(stored.view.storage)
        if is_dense(stored) and (old is None or covers(extent(stored), old.extent)):
            self._storages[stored.view.storage] = _Whole(stored, exact, maker, from_outside=False)
        elif (patched := self._patched(stored)) is not None:
            patched.write(stored, exact, maker)
        else:
            self.forget(stored.view.storage)

    def copied_as_bytes(self, record: Record) -> bool:
        """If a record copies a whole storage of floats as bytes, as `deepcopy` does, do so with its exact values."""
        if record.op != "aten.copy_.default" or len(record.inputs) != 2:
            return False
        source, targets = record.inputs[1], list(tensors_in(record.outputs))
        old = None if source.view is None else self._storages.get(source.view.storage)
        if not isinstance(old, _Whole) or not old.stored.is_floating or len(targets) != 1 or old.stored.view is None:
            return False
        whole = "uint8", (old.extent.stop * layout.ITEM_BYTES[old.dtype],), 0, (1,)
        if any(x.view is None or (x.dtype, x.shape, *x.view[1:]) != whole for x in (source, *targets)):
            return False
        if old.extent.start or source.position != _origin(old.stored) or targets[0].view is None:
            return False
        view = old.stored.view._replace(storage=targets[0].view.storage)
        self.write(replace(old.stored, position=targets[0].position, view=view), old.values(old.stored), old.maker)
        return True

    def read(self, stored: StoredTensor, outside: Outside[Maker]) -> tuple[Array, list[Maker]]:
        """A tensor's exact values, and who made them. `outside` gives both for a tensor that no write explains."""
        if stored.view is None:
            return widened(stored), []
        old = self._storages.get(stored.view.storage)
        if isinstance(old, _Whole) and old.dtype == stored.dtype and old.holds(stored):
            return old.values(stored), [old.maker]
        # Of a data set, only the batch that was last read is kept.
        is_data = isinstance(old, _Whole) and old.from_outside and not covers(old.extent, extent(stored))
        if old is None or is_data or (patched := self._patched(stored)) is None:
            exact, maker = _from_outside(stored, outside)
            if (old is None or is_data) and stored.held is None and is_dense(stored):
                self._storages[stored.view.storage] = _Whole(stored, exact, maker, from_outside=True)
            return exact, [maker]
        unknown = patched.unknown(stored)
        if unknown.any():
            patched.write(stored, *_from_outside(stored, outside), where=unknown)
        found = patched.read(stored)
        if isinstance(old, _Whole) and not unknown.any():
            self._storages[stored.view.storage] = old
        return found

    def _patched(self, stored: StoredTensor) -> _Patched[Maker] | None:
        """A tensor's storage, ready to be used in part. It is None if that would be too large, or in another dtype."""
        assert stored.view is not None
        old, wanted = self._storages.get(stored.view.storage), extent(stored)
        held = wanted if old is None else old.extent
        spanned = max(wanted.stop, held.stop) - min(wanted.start, held.start)
        backed = (0 if stored.held is not None else stored.size) + (0 if old is None else len(held))
        if spanned > backed + _MOST_UNBACKED or (old is not None and old.dtype != stored.dtype):
            return None
        if isinstance(old, _Patched):
            return old
        patched: _Patched[Maker] = _Patched(stored if old is None else old.stored)
        if old is not None:
            patched.write(old.stored, old.values(old.stored), old.maker)
        self._storages[stored.view.storage] = patched
        return patched


def _from_outside(stored: StoredTensor, outside: Outside[Maker]) -> tuple[Array, Maker]:
    """Of a tensor that is held in part, the caller sees only that part."""
    if stored.held is None:
        return outside(stored)
    indices, part = stored.held_part()
    exact = blank(stored)
    exact.flat[indices], maker = outside(part)
    return exact, maker
