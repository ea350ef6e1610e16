"""Turning a frame's JSON into a record. The file may be untrusted, so each field's type and size is checked."""

from __future__ import annotations

import json
import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import lru_cache
from typing import Any, NamedTuple

from fpsim.errors import quoted
from fpsim.torch.captures import layout
from fpsim.torch.captures.records import PHASES, ROLES, SYMBOL_KINDS, Reader, Record, StoredTensor, Symbol, View

# PyTorch's integers are signed or unsigned, of 64 bits.
_INTEGERS = range(-(2**63), 2**64)
_KINDS = ("tensor", "float", "complex", *SYMBOL_KINDS)


class MalformedError(Exception):
    """A frame breaks the format. The message is a clause, which the reader completes with the file's name."""


def _require(condition: bool, problem: str) -> None:
    if not condition:
        raise MalformedError(problem)


def parse(contents: bytes) -> dict[str, Any]:
    """The JSON object in a frame."""
    try:
        document = json.loads(contents.decode())
    except (ValueError, RecursionError):
        raise MalformedError("a frame is not valid JSON") from None
    return dict(_typed(document, dict, "a frame"))


# The checks below run for every field of every record, so they word a problem only once there is one.


def _typed(value: Any, kind: type, what: str) -> Any:
    if type(value) is not kind:
        raise MalformedError(f"{what} is missing or of the wrong type")
    return value


def _text(value: Any, what: str) -> str:
    if type(value) is str and len(value) <= layout.NAME_LENGTH and value.isprintable():
        return value
    text: str = _typed(value, str, what)
    if len(text) > layout.NAME_LENGTH:
        raise MalformedError(f"{what} is over the limit of {layout.NAME_LENGTH:,} characters")
    raise MalformedError(f"{what} has control characters")


def _choice(value: Any, choices: Any, what: str) -> str:
    if type(value) is not str or value not in choices:
        raise MalformedError(f"{what} is unknown: {quoted(_text(value, what))}")
    return value


def _count(value: Any, what: str) -> int:
    if type(value) is not int or not 0 <= value < 2**63:
        raise MalformedError(f"{what} is not a count")
    return value


def _counts(value: Any, what: str) -> tuple[int, ...]:
    if len(_typed(value, list, what)) > layout.DIMENSIONS:
        raise MalformedError(f"{what} has over {layout.DIMENSIONS} dimensions")
    for item in value:
        if type(item) is not int or not 0 <= item < 2**63:
            raise MalformedError(f"{what} is not a count")
    return tuple(value)


def _table(value: Any, check: Callable[[Any, str], Any], what: str) -> dict[str, Any]:
    return {_text(name, what): check(item, what) for name, item in _typed(value, dict, what).items()}


def _setting(value: Any, what: str) -> bool | int | str:
    if isinstance(value, bool):
        return value
    return _count(value, what) if isinstance(value, int) else _text(value, what)


def flags(document: dict[str, Any]) -> dict[str, Any]:
    """The settings that hold from this frame on."""
    return _table(document, _setting, "a flag")


def summary(document: dict[str, Any]) -> dict[str, Any]:
    """What is known of the whole run, by the names of the reader's attributes."""
    return {
        "versions": _table(document.get("versions"), _text, "the table of versions"),
        "devices": _table(document.get("devices"), _text, "the table of devices"),
        "skipped": _table(document.get("skipped"), _count, "the table of skipped operations"),
        "notes": tuple(_text(note, "a note") for note in _typed(document.get("notes"), list, "the list of notes")),
        "_warm_up": _count(document.get("warm_up", 0), "the number of records before training"),
        "stopped": _text(document.get("stopped"), "the reason for stopping"),
    }


def _view(value: Any, strides: tuple[int, ...]) -> View | None:
    """A storage and an offset, and then the live strides if they are not those in the file."""
    if value is None:
        return None
    _require(len(_typed(value, list, "a view")) in (2, 3), "a view is not a storage, an offset and strides")
    live = _counts(value[2], "a view's stride") if len(value) == 3 else strides
    _require(len(live) == len(strides), "a view's strides do not fit its tensor")
    return View(_count(value[0], "a view's storage"), _count(value[1], "a view's offset"), live)


class _Sizes(NamedTuple):
    """Of a tensor, in elements. Its `extent` takes each empty axis as one long."""

    size: int
    extent: int
    span: int


@lru_cache(2**12)
def _sizes(item_bytes: int, shape: tuple[int, ...], strides: tuple[int, ...]) -> _Sizes:
    _require(len(shape) == len(strides), "a tensor's shape and strides differ in length")
    sizes = _Sizes(math.prod(shape), math.prod(size or 1 for size in shape), layout.span(shape, strides))
    largest = max(sizes.extent * item_bytes, sizes.span * item_bytes, *strides, 0)
    _require(largest <= layout.TENSOR_BYTES, f"a tensor is over the limit of {layout.TENSOR_BYTES:,} bytes")
    return sizes


@dataclass
class RecordDecoder:
    """Decodes record number `index`, whose frame is at `position`. It can refer only to what comes before it."""

    index: int
    position: int
    read: Reader
    version: int

    def __post_init__(self) -> None:
        self._larger_than_file: list[StoredTensor] = []

    def record(self, document: dict[str, Any], settings: Mapping[str, Any]) -> Record:
        """The record that an operation's frame describes."""
        record = Record(
            index=self.index,
            op=_text(document.get("op"), "an operation's name"),
            module=_text(document.get("module"), "a module's name"),
            module_type=_text(document.get("module_type"), "a module's type"),
            phase=_choice(document.get("phase"), PHASES, "a phase"),
            step=_count(document.get("step"), "a step"),
            args=self._values(document.get("args"), "a list of arguments"),
            kwargs=_table(document.get("kwargs"), self._value, "a table of arguments"),
            outputs=self._values(document.get("outputs"), "a list of outputs"),
            mutated=_table(document.get("mutated"), self._value, "a table of changed arguments"),
            flags=settings,
        )
        _require(not (record.is_mark and (record.outputs or record.mutated)), "a mark has outputs")
        for tensor in self._larger_than_file:
            name = record.op.partition(".")[2].partition(".")[0]
            # A data set may be larger than the file, since judging reads no more of it than the operation did.
            at = None if name.endswith("_like") else layout.PARTLY_READ.get(name)
            data_set = record.args[at] if at is not None and at < len(record.args) else None
            _require(tensor is data_set and tensor.held is not None, "a tensor is larger than the file")
        return record

    def _values(self, values: Any, what: str) -> tuple[Any, ...]:
        return tuple([self._value(value, what) for value in _typed(values, list, what)])

    def _value(self, value: Any, what: str, depth: int = 0) -> Any:
        if isinstance(value, dict):
            return self._object(value, what)
        if isinstance(value, list):
            _require(depth < layout.NESTING, f"{what} is nested over {layout.NESTING} deep")
            return [self._value(item, what, depth + 1) for item in value]
        if isinstance(value, str):
            return _text(value, what)
        if isinstance(value, int):
            _require(value in _INTEGERS, f"{what} has an integer of over 64 bits")
        return value

    def _object(self, value: dict[str, Any], what: str) -> Any:
        kind = _choice(value.get("kind"), _KINDS, "a kind of value")
        if kind == "tensor":
            return self._tensor(value)
        name = _text(value.get("name"), what)
        if kind in SYMBOL_KINDS:
            return Symbol(kind, name)
        try:
            return float(name) if kind == "float" else complex(name)
        except ValueError:
            raise MalformedError(f"{quoted(name)} is not a number") from None

    def _tensor(self, fields: dict[str, Any]) -> StoredTensor:
        source = fields.get("source")
        position = fields.get("position")
        held = fields.get("held")
        strides = _counts(fields.get("strides"), "a stride")
        tensor = StoredTensor(
            dtype=_choice(fields.get("dtype"), layout.ITEM_BYTES, "a dtype"),
            shape=_counts(fields.get("shape"), "a shape"),
            strides=strides,
            device=_text(fields.get("device"), "a device"),
            role=_choice(fields.get("role", ""), ROLES, "a tensor's role"),
            name=_text(fields.get("name", ""), "a tensor's name"),
            source=None if source is None else _count(source, "a tensor's source"),
            position=None if position is None else _count(position, "a tensor's position"),
            read=self.read,
            held=None if held is None else _count(held, "a tensor's number of elements"),
            view=_view(fields.get("view"), strides),
        )
        sizes = _sizes(layout.ITEM_BYTES[tensor.dtype], tensor.shape, strides)
        _require(source is None or source <= self.index, "a tensor comes from a later operation")
        self._check_data(tensor, sizes)
        view = tensor.view
        _require((view is not None) == (self.version >= 3 and sizes.size > 0), "a view is missing or out of place")
        if view is not None:
            end = view.offset + (sizes.span if view.strides is strides else layout.span(tensor.shape, view.strides))
            _require(max(end, *view.strides, 0) <= layout.STORAGE_ELEMENTS, "a view lies outside any storage")
        # An empty tensor's other axes count too, since a sum over the empty one has that many results.
        if sizes.extent > layout.BROADCAST_ELEMENTS and sizes.extent > self.position:
            self._larger_than_file.append(tensor)
        return tensor

    def _check_data(self, tensor: StoredTensor, sizes: _Sizes) -> None:
        item_bytes = layout.ITEM_BYTES[tensor.dtype]
        stored_bytes = sizes.span * item_bytes
        if tensor.held is not None:
            _require(tensor.held < sizes.size == sizes.span, "a part is no tensor's")
            stored_bytes = tensor.held * (layout.INDEX_BYTES + item_bytes)
        if tensor.position is None:
            _require(tensor.role == "overwritten" or not sizes.size or tensor.held == 0, "a tensor has no data")
            _require(stored_bytes <= sizes.extent * item_bytes, "a tensor with no data has gaps")
        else:
            _require(tensor.position + stored_bytes <= self.position, "a tensor's data is not before its operation")
