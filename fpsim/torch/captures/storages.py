"""Write live tensors and other arguments to a capture, each storage once until it changes.

A storage can change unseen, through NumPy or an operation whose schema does not say so. So a copy in the file is used
again only after comparing its bytes.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary

import numpy as np
import torch

from fpsim.files import plain_text
from fpsim.torch.captures import layout
from fpsim.torch.captures.forms import Form, form_of, obstacle, short_name
from fpsim.torch.captures.writing import UnstorableError, Writer
from fpsim.torch.raw_bytes import bytes_at

# A data set is one storage that gives a new slice at each step, so only the latest copies are remembered.
_COPIES_REMEMBERED = 16
_SYMBOLS = (torch.dtype, torch.layout, torch.memory_format, torch.device)


def storable_text(text: str) -> str:
    """Text that a capture may hold: printable, and not too long."""
    return plain_text(text)[: layout.NAME_LENGTH]


class Label(NamedTuple):
    """A tensor's role in the model, such as "gradient", and the name of its parameter or buffer."""

    role: str = ""
    name: str = ""


_NO_LABEL = Label()
# The bytes from a start to a stop of a storage were written at a position. If they were written for a view with gaps,
# the last item is its shape and strides, and the gaps were written as zeros.
_Copy = tuple[int, int, int, tuple[Any, ...] | None]


class _History:
    """What is known of one storage."""

    # The last record that wrote to it, and how many bytes records have written to it.
    source: int | None = None
    written = 0
    loaded = False
    # Whether an op that was left out of the capture has written to it.
    unrecorded = False

    def __init__(self, number: int) -> None:
        self.number = number
        # The latest comes first.
        self.copies: list[_Copy] = []
        # By offset, because cuDNN keeps all of an RNN's weights in one storage.
        self.labels: dict[int, Label] = {}

    def label(self, offset: int) -> Label:
        """The label of the last tensor that starts at or before an offset."""
        starts = [start for start in self.labels if start <= offset]
        return self.labels[max(starts)] if starts else _NO_LABEL


def _span(tensor: Any, form: Form) -> memoryview:
    """The bytes of the part of its storage that a tensor spans."""
    if not tensor.is_cpu:
        tensor = tensor.as_strided((form.span_bytes // form.item_bytes,), (1,)).cpu()
    elif tensor.storage_offset() * form.item_bytes + form.span_bytes > tensor.untyped_storage().nbytes():
        raise RuntimeError("the storage has shrunk under its tensor")
    return bytes_at(tensor, form.span_bytes)


def _without_gaps(span: memoryview, form: Form) -> memoryview:
    """A copy of the bytes of a tensor's span, with zeros where the storage has others' elements."""
    shape = [length if stride else 1 for length, stride in zip(form.shape, form.strides, strict=True)]
    item, strides = f"V{form.item_bytes}", [stride * form.item_bytes for stride in form.strides]
    cleared = np.zeros(len(span), np.uint8)
    np.ndarray(shape, item, cleared, 0, strides)[...] = np.ndarray(shape, item, span, 0, strides)
    return cleared.data


class Storages:
    """What the file holds of each live storage. It keeps none alive.

    If the capture `sees_every_op` of a program, a tensor that none of them made was loaded, by whatever means.
    """

    def __init__(self, writer: Writer, sees_every_op: bool) -> None:
        self._sees_every_op = sees_every_op
        self._writer = writer
        self._histories: WeakKeyDictionary[Any, _History] = WeakKeyDictionary()
        self._numbers = itertools.count()

    def set_label(self, tensor: Any, label: Label) -> None:
        """Name a tensor, and the views that start where it does."""
        if isinstance(tensor, torch.Tensor) and not obstacle(tensor):
            self._history(tensor).labels[tensor.storage_offset()] = label

    def label(self, tensor: Any) -> Label:
        """The label of the tensor that this is a view of."""
        return _NO_LABEL if obstacle(tensor) else self._history(tensor).label(tensor.storage_offset())

    def mark_loaded(self, tensor: Any) -> None:
        """Note that a tensor's values came from outside PyTorch."""
        if not obstacle(tensor):
            self._history(tensor).loaded = True

    def mark_unrecorded(self, tensors: list[Any]) -> None:
        """Note that these are results, although no record has them, so that they never pass for loaded data."""
        for tensor in tensors:
            if not obstacle(tensor):
                self._history(tensor).unrecorded = True

    def is_loading(self, source: Any, target: Any) -> bool:
        """Whether a copy would only move loaded data. `target` is the tensor that it writes to, or else the source."""
        if not isinstance(source, torch.Tensor) or obstacle(source) or obstacle(target):
            return False
        histories = self._history(source), self._history(target)
        if source is not target and histories[0] is histories[1]:
            return False
        is_data = not any(each.source is not None or each.unrecorded or each.labels for each in histories)
        return is_data and (histories[0].loaded or self._sees_every_op)

    def encode(self, value: Any, written_by: int | None = None) -> Any:
        """An argument or a result as JSON, after writing the data of its tensors."""
        if isinstance(value, torch.Tensor):
            return self._encode_tensor(value, written_by)
        if isinstance(value, list | tuple):
            return [self.encode(item, written_by) for item in value]
        if isinstance(value, float) and not math.isfinite(value):
            return {"kind": "float", "name": repr(float(value))}
        if isinstance(value, complex):
            return {"kind": "complex", "name": repr(complex(value))}
        if isinstance(value, str):
            return storable_text(value)
        if value is None or isinstance(value, int | float):
            return value
        if isinstance(value, _SYMBOLS):
            return {"kind": type(value).__name__, "name": short_name(value)}
        return {"kind": "object", "name": type(value).__name__}

    def encode_destination(self, value: Any) -> Any:
        """An argument that is about to be overwritten. It may be uninitialised memory, which must not be saved."""
        if isinstance(value, list | tuple):
            return [self.encode_destination(item) for item in value]
        if not isinstance(value, torch.Tensor):
            return self.encode(value)
        return self._describe_packed(value) | {"role": "overwritten"}

    def encode_part(self, value: Any, elements_read: Callable[[], Any]) -> Any:
        """An argument that is read only in part. Just that part is written, unless it is a weight or already saved."""
        if not isinstance(value, torch.Tensor) or obstacle(value) or self.label(value).role or self._is_saved(value):
            return self.encode(value)
        read = elements_read()
        if len(read) == value.numel():
            return self.encode(value)
        fields = self._describe_packed(value) | {"held": len(read)}
        if not len(read):
            return fields
        values = value[torch.unravel_index(read, value.shape)].resolve_conj().resolve_neg().cpu()
        contents = torch.cat([read.view(torch.uint8), values.view(torch.uint8)])
        return fields | {"position": self._writer.add_data(bytes_at(contents, contents.nbytes))}

    def is_result(self, tensor: Any) -> bool:
        """Whether a recorded op has written to a tensor's storage."""
        return not obstacle(tensor) and self._history(tensor).source is not None

    def is_known(self, tensor: Any) -> bool:
        """Whether records have read or made a tensor, so that saving it puts no new data in the file."""
        return not obstacle(tensor) and (tensor.nbytes <= self._history(tensor).written or self._is_saved(tensor))

    def _is_saved(self, tensor: Any) -> bool:
        form, history = form_of(tensor), self._history(tensor)
        if not form.span_bytes or form.needs_packing or not history.copies:
            return False
        return self._find(history, tensor.storage_offset() * form.item_bytes, _span(tensor, form)) is not None

    def _history(self, tensor: Any) -> _History:
        storage = tensor.untyped_storage()
        history = self._histories.get(storage)
        if history is None:
            history = self._histories[storage] = _History(next(self._numbers))
        return history

    def _describe(self, form: Form, history: _History, offset: int, strides: tuple[int, ...]) -> dict[str, Any]:
        """`strides` are those of the bytes in the file."""
        fields: dict[str, Any] = {
            "kind": "tensor",
            "dtype": form.dtype,
            "shape": form.shape,
            "strides": strides,
            "device": form.device,
        }
        if form.span_bytes:
            # A view that does not have its storage's values counts as a storage apart.
            number = next(self._numbers) if form.is_lazy_view else history.number
            fields["view"] = (number, offset) if strides == form.strides else (number, offset, form.strides)
        if history.labels and (label := history.label(offset)).role:
            fields["role"], fields["name"] = label
        return fields

    def _describe_packed(self, tensor: Any) -> dict[str, Any]:
        if (form := form_of(tensor)).obstacle:
            raise UnstorableError(form.obstacle)
        strides = tuple(layout.packed_strides(form.shape))
        return self._describe(form, self._history(tensor), tensor.storage_offset(), strides)

    def _encode_tensor(self, tensor: Any, written_by: int | None) -> dict[str, Any]:
        if (form := form_of(tensor)).obstacle:
            raise UnstorableError(form.obstacle)
        history, offset = self._history(tensor), tensor.storage_offset()
        if not form.span_bytes:
            return self._describe(form, history, offset, form.strides)
        if form.needs_packing:
            self._writer.check_room(tensor.nbytes)
            packed = tensor.resolve_conj().resolve_neg().contiguous().cpu()
            fields = self._describe_packed(tensor)
            fields["position"] = self._writer.add_data(bytes_at(packed, packed.nbytes))
        else:
            fields = self._describe(form, history, offset, form.strides)
            fields["position"] = self._store_span(history, offset * form.item_bytes, _span(tensor, form), form)
        if written_by is not None:
            history.source = written_by
            history.written += tensor.nbytes
        fields["source"] = history.source
        return fields

    def _find(self, history: _History, start: int, span: memoryview, view: tuple[Any, ...] | None = None) -> int | None:
        """Where the file has these bytes of a storage, if the latest copy that covers them is still right."""
        for copy in history.copies:
            first, stop, position, own_view = copy
            if first <= start and start + len(span) <= stop and own_view == view:
                if self._writer.holds(position + start - first, span):
                    return position + start - first
                if copy is history.copies[0]:
                    # It has changed since it was last seen, so the last record that wrote it is not its source.
                    history.source = None
                break
        return None

    def _store_span(self, history: _History, start: int, span: memoryview, form: Form) -> int:
        view, position = None, self._find(history, start, span)
        if position is None and form.has_gaps:
            span, view = _without_gaps(span, form), (form.shape, form.strides)
            position = self._find(history, start, span, view)
        if position is None:
            position = self._writer.add_data(span)
            history.copies.insert(0, (start, start + len(span), position, view))
            del history.copies[_COPIES_REMEMBERED:]
        return position
