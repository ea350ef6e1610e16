"""Works out the `view` of each tensor in a capture of version 1 or 2, which did not record it.

Most tensors point into bytes that the file already has for their storage. One that an op changes keeps its place. Any
other is sought by value in the storage that its source wrote. A destination that was overwritten names no storage, so
it starts out loose, in one of its own. If a larger tensor then turns out to contain it, it moves there, and that is why
records are held back for a while.
"""

from __future__ import annotations

import itertools
from bisect import bisect_right, insort
from collections import deque
from collections.abc import Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import numpy as np

from fpsim.errors import UnsupportedError
from fpsim.torch.captures import layout
from fpsim.torch.captures.records import Record, StoredTensor, View, tensors_in
from fpsim.torch.captures.value_search import Bits, Search, Strides, bits, is_searchable, window
from fpsim.torch.lowering.table import listed_overload

HELD_BACK = 2**11
# So many runs of bytes, and so many sources, are remembered.
REMEMBERED = 2**16
# How many storages are tried where nothing says which is the right one.
_TRIES = 16
_IMAGES = 4
# Searches may compare this many elements for each one that the records hold, which keeps the time linear.
_CREDIT = 256


@dataclass(eq=False)
class _Storage:
    """`writes` give its contents. A `loose` one may yet turn out to lie in another, and has then `moved` there."""

    number: int
    dtype: str
    weight: str
    born: int
    loose: bool
    size: int = 0
    writes: list[tuple[StoredTensor, _Place]] = field(default_factory=list)
    moved: _Place | None = None


class _Place(NamedTuple):
    storage: _Storage
    byte: int
    strides: Strides

    def settled(self) -> _Place:
        """The place after every move. A move gives the strides of what was last written, which may have been packed."""
        place = self
        while (moved := place.storage.moved) is not None:
            is_all = place.strides == place.storage.writes[-1][1].strides
            place = _Place(moved.storage, moved.byte + place.byte, moved.strides if is_all else place.strides)
        return place


@dataclass
class _Run:
    """The file's bytes from `start` to `stop` are a copy of those at `place`."""

    start: int
    stop: int
    place: _Place
    used: int


def _span(tensor: StoredTensor) -> int:
    return layout.span(tensor.shape, tensor.strides)


def _weight(tensor: StoredTensor) -> str:
    """Gradients and states have names too, but not of their own."""
    return tensor.name if tensor.role in ("parameter", "buffer") else ""


def _changed(record: Record) -> Iterator[tuple[StoredTensor | None, StoredTensor]]:
    """Each tensor that a call changed, before and after."""
    names = ["self"]
    with suppress(UnsupportedError):
        names = [argument.name for argument in listed_overload(record.op)._schema.arguments]
    given = dict(zip(names, record.args, strict=False)) | dict(record.kwargs)
    for name, value in record.mutated.items():
        arguments = tensors_in(given.get(name))
        for after in tensors_in(value):
            before = next(arguments, None)
            yield before if before and (before.shape, before.dtype) == (after.shape, after.dtype) else None, after


class _Inference:
    def __init__(self) -> None:
        self._numbers = itertools.count()
        self._runs: list[_Run] = []
        # What each record wrote, and each weight's storage, with the least recently used first.
        self._known: dict[int | str | None, list[_Storage]] = {}
        self._recent: deque[_Storage] = deque(maxlen=HELD_BACK)
        self._images: dict[_Storage, tuple[Bits, int]] = {}
        self._search = Search(credit=2**28)
        self._now = self._step_began = 0
        self._step: int | None = None

    def places(self, record: Record) -> dict[int, _Place]:
        """By the `id` of each tensor that has elements."""
        self._now += 1
        if record.step != self._step:
            self._step, self._step_began = record.step, self._now
        places = {id(x): self._read(x) for x in record.inputs if x.size and x.role != "overwritten"}
        changed = [(before, after) for before, after in _changed(record) if after.size]
        for before, after in changed:
            place = places.get(id(before)) or self._in_file(after) or self._same_weight(after, self._now)
            places[id(after)] = places[id(before or after)] = self._write(after, place or self._new(after, loose=True))
        outputs = [x for x in tensors_in(record.outputs) if x.size]
        in_place = "_." in record.op or any(x.role == "overwritten" for x in record.inputs)
        returns_changed = in_place and [x.shape for x in outputs] == [after.shape for _, after in changed]
        for i, x in enumerate(outputs):
            same = places[id(changed[i][1])] if returns_changed else None
            places[id(x)] = same or self._write(x, self._in_file(x) or self._new(x))
        written = [*outputs, *(after for _, after in changed)]
        self._remember(record.index, list(dict.fromkeys(places[id(x)].storage for x in written)))
        return places | {id(x): self._new(x) for x in record.inputs if x.size and id(x) not in places}

    def _remember(self, key: int | str | None, storages: list[_Storage] | None = None) -> list[_Storage]:
        """The storages that are known by a key, after setting them if they are given."""
        before = self._known.pop(key, [])
        self._known[key] = before if storages is None else storages
        if len(self._known) > 2 * REMEMBERED:
            self._known = dict(list(self._known.items())[-REMEMBERED:])
        return [_Place(each, 0, ()).settled().storage for each in self._known[key][:HELD_BACK]]

    def _new(self, tensor: StoredTensor, loose: bool = False) -> _Place:
        weight = _weight(tensor)
        storage = _Storage(next(self._numbers), tensor.dtype, weight, self._now, loose or bool(weight))
        self._recent.appendleft(storage)
        if weight:
            self._remember(weight, [storage])
        return _Place(storage, 0, tensor.strides)

    def _in_file(self, tensor: StoredTensor) -> _Place | None:
        if tensor.position is None or tensor.held is not None:
            return None
        self._search.credit += _CREDIT * _span(tensor)
        after = bisect_right(self._runs, tensor.position, key=lambda run: run.start)
        if not after or tensor.position >= (run := self._runs[after - 1]).stop:
            return None
        run.used = self._now
        return _Place(run.place.storage, run.place.byte + tensor.position - run.start, tensor.strides).settled()

    def _note_run(self, tensor: StoredTensor, place: _Place) -> _Place:
        if tensor.position is not None and tensor.held is None and self._in_file(tensor) is None:
            stop = tensor.position + _span(tensor) * layout.ITEM_BYTES[tensor.dtype]
            insort(self._runs, _Run(tensor.position, stop, place, self._now), key=lambda run: run.start)
        if len(self._runs) > 2 * REMEMBERED:
            self._runs = sorted(sorted(self._runs, key=lambda run: run.used)[-REMEMBERED:], key=lambda run: run.start)
        return place

    def _write(self, tensor: StoredTensor, place: _Place) -> _Place:
        place = place.settled()
        storage, span = place.storage, layout.span(tensor.shape, place.strides)
        if tensor.dtype == storage.dtype and tensor.held is None and is_searchable(tensor):
            storage.size = max(storage.size, place.byte // layout.ITEM_BYTES[tensor.dtype] + span)
            if tensor.size >= storage.size == span:
                storage.writes.clear()
                self._images.pop(storage, None)
            if len(storage.writes) < HELD_BACK:
                storage.writes.append((tensor, place))
        return self._note_run(tensor, place)

    def _image(self, storage: _Storage) -> Bits | None:
        """What a storage holds now."""
        image, done = self._images.pop(storage, (np.zeros(0), 0))
        if len(image) != storage.size:
            image, done = np.zeros(0), 0
        cost = sum(max(x.size, _span(x)) for x, _ in storage.writes[done:])
        if not storage.writes or not self._search.afford(storage.size) or cost > self._search.credit:
            return None
        self._search.credit -= cost
        image = image if done else np.zeros(storage.size, f"u{layout.ITEM_BYTES[storage.dtype]}")
        for tensor, place in storage.writes[done:]:
            window(image, tensor.shape, place.byte // image.itemsize, place.strides)[...] = bits(tensor)
        self._images = dict([*self._images.items(), (storage, (image, len(storage.writes)))][-_IMAGES:])
        return image

    def _read(self, tensor: StoredTensor) -> _Place:
        if place := self._in_file(tensor):
            return place
        named = self._remember(tensor.source if tensor.source is not None else _weight(tensor) or None)
        if place := self._by_value(tensor, named):
            return place
        if place := self._gathered(tensor, named) or self._same_weight(tensor, self._step_began - 1):
            return self._write(tensor, place)
        return self._by_value(tensor, self._suspects(tensor, named)) or self._write(tensor, self._new(tensor))

    def _same_weight(self, tensor: StoredTensor, since: int) -> _Place | None:
        """All of a weight that has new values. In the step that first saw it, this may be just another slice."""
        for storage in self._remember(_weight(tensor) or None):
            if (storage.dtype, storage.size) == (tensor.dtype, _span(tensor)) and storage.born <= since:
                return _Place(storage, 0, tensor.strides)
        return None

    def _suspects(self, tensor: StoredTensor, named: list[_Storage]) -> Iterator[_Storage]:
        """Other storages that a tensor may lie in.

        A held part has no source, a loose source may have neighbours, and changing a packed view erases the source.
        """
        anywhere = tensor.held or any(each.loose and not each.weight for each in named)
        for storage in self._recent:
            for last, place in storage.writes[-1:]:
                if anywhere or (not named and last.strides != place.strides):
                    yield storage

    def _by_value(self, tensor: StoredTensor, storages: Iterable[_Storage]) -> _Place | None:
        size = _span(tensor)
        fitting = (each for each in storages if each.dtype == tensor.dtype and each.size >= size and not each.moved)
        for storage in itertools.islice(fitting, _TRIES if is_searchable(tensor) else 0):
            image = self._image(storage)
            if image is not None and (found := self._search.find(tensor, image, storage.writes[0][0])):
                return self._note_run(tensor, _Place(storage, found[0] * image.itemsize, found[1]))
        return None

    def _gathered(self, tensor: StoredTensor, named: list[_Storage]) -> _Place | None:
        """The place of a tensor that has loose ones in it, which move there."""
        size, weight = _span(tensor), _weight(tensor)
        if tensor.held is not None or not is_searchable(tensor) or not all(each.loose for each in named):
            return None
        alike = [x for x in self._recent if (x.dtype, x.weight) == (tensor.dtype, weight) and x.writes and not x.moved]
        loose = [x for x in alike if x.loose and x.size < size and x.born > self._now - HELD_BACK]
        if not loose:
            return None
        image = bits(replace(tensor, shape=(size,), strides=(1,)))
        taken, moves, misses = np.zeros(size, bool), {}, 0
        for storage in loose:
            part, place = storage.writes[-1]
            found = None if place.byte else self._search.find(part, image, tensor, taken)
            misses = 0 if found else misses + 1
            if found:
                moves[storage] = found
                window(taken, part.shape, *found)[...] = True
            elif misses == _TRIES:
                break
        if not moves:
            return None
        # What they do not cover was there before them, in a storage of this size.
        bases = [] if taken.all() else [each for each in alike if each.size == size][:_TRIES]
        base = next((x for x in bases if (old := self._image(x)) is not None and (taken | (old == image)).all()), None)
        if base is None and not taken.all() and not any(each in moves for each in named):
            return None
        home = base or self._new(tensor).storage
        for storage, (offset, strides) in moves.items():
            storage.moved = _Place(home, offset * image.itemsize, strides)
        return _Place(home, 0, tensor.strides)


def _filled(value: Any, places: dict[int, _Place]) -> Any:
    if isinstance(value, StoredTensor) and value.size:
        storage, byte, strides = places[id(value)].settled()
        return replace(value, view=View(storage.number, byte // layout.ITEM_BYTES[value.dtype], strides))
    if isinstance(value, dict):
        return {name: _filled(item, places) for name, item in value.items()}
    return type(value)(_filled(item, places) for item in value) if isinstance(value, list | tuple) else value


def with_views(records: Iterable[Record]) -> Iterator[Record]:
    """The records of an old capture, with a view on each tensor that has elements.

    A tensor that cannot be placed gets a storage of its own, and so may one that overwrites all of a storage.
    """
    inference = _Inference()
    waiting: deque[tuple[Record, dict[int, _Place]]] = deque()
    for record in itertools.chain(records, [None]):
        if record is not None:
            waiting.append((record, inference.places(record)))
        while len(waiting) > (0 if record is None else HELD_BACK):
            old, places = waiting.popleft()
            filled = {name: _filled(getattr(old, name), places) for name in ("args", "kwargs", "outputs", "mutated")}
            yield replace(old, **filled)
