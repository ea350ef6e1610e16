"""Write live tensors and other arguments to a capture, each storage once until it changes.

A storage can change unseen, through NumPy or an operation whose schema does not say so. So a copy in the file is used
again only after comparing its bytes.
"""

from __future__ import annotations

import ctypes
import itertools
import math
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch.utils.weak import WeakIdKeyDictionary

from fpsim.files import plain_text
from fpsim.torch.captures import layout
from fpsim.torch.captures.writing import UnstorableError, Writer
from fpsim.torch.schemas import dispatches_itself

# A strided view such as x[:, :2] keeps its strides in the file, with zeros for the elements that it skips. It is made
# contiguous instead if it spans over _MOST_GAPS times its size, and over _SMALL_SPAN elements.
_MOST_GAPS = 8
_SMALL_SPAN = 2**12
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


class _Copy(NamedTuple):
    """The bytes from `start` to `stop` of a storage were written at `position`.

    If they were written for a view with gaps, `view` is its shape and strides, and the gaps were written as zeros.
    """

    start: int
    stop: int
    position: int
    view: tuple[Any, ...] | None


@dataclass
class _History:
    """What is known of one storage. `source` is the last record that wrote to it."""

    number: int
    copies: deque[_Copy] = field(default_factory=lambda: deque(maxlen=_COPIES_REMEMBERED))
    # By offset, because cuDNN keeps all of an RNN's weights in one storage.
    labels: dict[int, Label] = field(default_factory=dict)
    source: int | None = None
    # How many bytes records have written to it.
    written: int = 0
    loaded: bool = False
    # Whether an op that was left out of the capture has written to it.
    unrecorded: bool = False


def obstacle(tensor: Any) -> str:
    """Why a tensor cannot be stored, if it cannot."""
    if dispatches_itself(type(tensor)) or torch.nn.parameter.is_lazy(tensor):
        return f"a tensor of the class {type(tensor).__name__}"
    if tensor.is_nested:
        return "a nested tensor"
    if tensor.layout != torch.strided:
        return f"a tensor of the layout {_short_name(tensor.layout)}"
    if tensor.is_meta or tensor._is_zerotensor() or not torch._C._has_storage(tensor):
        return "a tensor with no data"
    if _short_name(tensor.dtype) not in layout.ITEM_BYTES:
        return f"a tensor of {_short_name(tensor.dtype)}"
    elements = math.prod(size or 1 for size in tensor.shape)
    if elements * tensor.element_size() > layout.TENSOR_BYTES or tensor.dim() > layout.DIMENSIONS:
        return "a tensor over the format's limits"
    if not tensor.numel() and elements > layout.BROADCAST_ELEMENTS:
        return "an empty tensor over the format's limits"
    return ""


def _short_name(symbol: Any) -> str:
    return str(symbol).removeprefix("torch.")


def _memory(tensor: Any) -> memoryview:
    """The bytes of a contiguous CPU tensor. Going through `numpy()` would forbid resizing its storage for good."""
    return memoryview((ctypes.c_char * tensor.nbytes).from_address(tensor.data_ptr())).cast("B")


def _needs_packing(tensor: Any) -> bool:
    """Whether to store a contiguous copy of a tensor, and not the part of its storage that it spans."""
    span = layout.span(tensor.shape, tensor.stride())
    thin = span > max(_SMALL_SPAN, _MOST_GAPS * tensor.numel()) or span * tensor.element_size() > layout.TENSOR_BYTES
    broadcast = tensor.numel() > max(span, layout.BROADCAST_ELEMENTS)
    return bool(thin or broadcast or tensor.is_conj() or tensor.is_neg())


def _has_gaps(tensor: Any) -> bool:
    """Whether any element between a tensor's first and its last may not be its own."""
    covered = 1
    for stride, size in sorted(zip(tensor.stride(), tensor.shape, strict=True)):
        if size > 1 and stride > covered:
            return True
        covered += (size - 1) * stride
    return False


def _span(tensor: Any) -> Any:
    """The part of its storage that a tensor spans, on the CPU."""
    return tensor.as_strided((layout.span(tensor.shape, tensor.stride()),), (1,)).cpu()


def _without_gaps(tensor: Any, span: Any) -> Any:
    """A copy of the bytes of a tensor's span, with zeros where the storage has others' elements."""
    size = tensor.element_size()
    shape = [length if stride else 1 for length, stride in zip(tensor.shape, tensor.stride(), strict=True)]
    view = (*shape, size), (*(stride * size for stride in tensor.stride()), 1)
    cleared = torch.zeros(span.nbytes, dtype=torch.uint8, device="cpu")
    cleared.as_strided(*view).copy_(span.view(torch.uint8).as_strided(*view))
    return cleared


class Storages:
    """What the file holds of each live storage. It keeps none alive.

    If the capture `sees_every_op` of a program, a tensor that none of them made was loaded, by whatever means.
    """

    def __init__(self, writer: Writer, sees_every_op: bool) -> None:
        self._sees_every_op = sees_every_op
        self._writer = writer
        self._histories = WeakIdKeyDictionary()
        self._numbers = itertools.count()

    def set_label(self, tensor: Any, label: Label) -> None:
        """Name a tensor, and the views that start where it does."""
        if isinstance(tensor, torch.Tensor) and not obstacle(tensor):
            self._history(tensor).labels[tensor.storage_offset()] = label

    def label(self, tensor: Any) -> Label:
        """The label of the tensor that this is a view of."""
        if obstacle(tensor):
            return Label()
        labels = self._history(tensor).labels
        starts = [start for start in labels if start <= tensor.storage_offset()]
        return labels[max(starts)] if starts else Label()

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
            return {"kind": type(value).__name__, "name": _short_name(value)}
        return {"kind": "object", "name": type(value).__name__}

    def encode_destination(self, value: Any) -> Any:
        """An argument that is about to be overwritten. It may be uninitialised memory, which must not be saved."""
        if isinstance(value, list | tuple):
            return [self.encode_destination(item) for item in value]
        if not isinstance(value, torch.Tensor):
            return self.encode(value)
        return self._describe(value, packed=True) | {"role": "overwritten"}

    def encode_part(self, value: Any, elements_read: Callable[[], Any]) -> Any:
        """An argument that is read only in part. Just that part is written, unless it is a weight or already saved."""
        if not isinstance(value, torch.Tensor) or obstacle(value) or self.label(value).role or self._is_saved(value):
            return self.encode(value)
        read = elements_read()
        if len(read) == value.numel():
            return self.encode(value)
        fields = self._describe(value, packed=True) | {"held": len(read)}
        if not len(read):
            return fields
        values = value[torch.unravel_index(read, value.shape)].resolve_conj().resolve_neg().cpu()
        contents = torch.cat([read.view(torch.uint8), values.view(torch.uint8)])
        return fields | {"position": self._writer.add_data(_memory(contents))}

    def is_result(self, tensor: Any) -> bool:
        """Whether a recorded op has written to a tensor's storage."""
        return not obstacle(tensor) and self._history(tensor).source is not None

    def is_known(self, tensor: Any) -> bool:
        """Whether records have read or made a tensor, so that saving it puts no new data in the file."""
        return not obstacle(tensor) and (tensor.nbytes <= self._history(tensor).written or self._is_saved(tensor))

    def _is_saved(self, tensor: Any) -> bool:
        history = self._history(tensor)
        if not tensor.numel() or _needs_packing(tensor) or not history.copies:
            return False
        return self._find(tensor, history, _span(tensor)) is not None

    def _history(self, tensor: Any) -> _History:
        storage = tensor.untyped_storage()
        history: _History | None = self._histories.get(storage)
        if history is None:
            history = self._histories[storage] = _History(next(self._numbers))
        return history

    def _describe(self, tensor: Any, *, packed: bool = False) -> dict[str, Any]:
        if reason := obstacle(tensor):
            raise UnstorableError(reason)
        fields = {
            "kind": "tensor",
            "dtype": _short_name(tensor.dtype),
            "shape": list(tensor.shape),
            "strides": layout.packed_strides(tensor.shape) if packed else list(tensor.stride()),
            "device": str(tensor.device),
        }
        if tensor.numel():
            # A lazily negated or conjugated view does not have its storage's values, so it counts as a storage apart.
            number = next(self._numbers) if tensor.is_conj() or tensor.is_neg() else self._history(tensor).number
            live = list(tensor.stride())
            fields["view"] = [number, tensor.storage_offset(), *([] if live == fields["strides"] else [live])]
        label = self.label(tensor)
        return fields | label._asdict() if label.role else fields

    def _encode_tensor(self, tensor: Any, written_by: int | None) -> dict[str, Any]:
        fields = self._describe(tensor)
        if not tensor.numel():
            return fields
        history = self._history(tensor)
        if _needs_packing(tensor):
            self._writer.check_room(tensor.nbytes)
            packed = tensor.resolve_conj().resolve_neg().contiguous().cpu()
            fields = self._describe(tensor, packed=True)
            fields["position"] = self._writer.add_data(_memory(packed))
        else:
            fields["position"] = self._store_span(tensor, history)
        if written_by is not None:
            history.source = written_by
            history.written += tensor.nbytes
        return fields | {"source": history.source}

    def _find(self, tensor: Any, history: _History, span: Any, view: tuple[Any, ...] | None = None) -> int | None:
        """Where the file has these bytes of a tensor's storage, if the latest copy that covers them is still right."""
        start = tensor.storage_offset() * tensor.element_size()
        for copy in reversed(history.copies):
            if copy.view == view and copy.start <= start and start + span.nbytes <= copy.stop:
                position = copy.position + start - copy.start
                if self._writer.holds(position, _memory(span)):
                    return int(position)
                if copy is history.copies[-1]:
                    # It has changed since it was last seen, so the last record that wrote it is not its source.
                    history.source = None
                break
        return None

    def _store_span(self, tensor: Any, history: _History) -> int:
        span, view = _span(tensor), None
        position = self._find(tensor, history, span)
        if position is None and _has_gaps(tensor):
            span, view = _without_gaps(tensor, span), (tensor.shape, tensor.stride())
            position = self._find(tensor, history, span, view)
        if position is None:
            position = self._writer.add_data(_memory(span))
            start = tensor.storage_offset() * tensor.element_size()
            history.copies.append(_Copy(start, start + span.nbytes, position, view))
        return position
