"""How a live tensor is stored, as far as its type, shape and strides decide. A run has few forms, and many tensors."""

from __future__ import annotations

import math
from functools import lru_cache
from typing import Any, NamedTuple

import torch

from fpsim.torch.captures import layout
from fpsim.torch.schemas import dispatches_itself

# A strided view such as x[:, :2] keeps its strides in the file, with zeros for the elements that it skips. It is made
# contiguous instead if it spans over _MOST_GAPS times its size, and over _SMALL_SPAN elements.
_MOST_GAPS = 8
_SMALL_SPAN = 2**12
_FORMS_REMEMBERED = 2**12


class Form(NamedTuple):
    """`obstacle` says why such a tensor cannot be stored, if it cannot. The other fields then mean nothing."""

    obstacle: str = ""
    dtype: str = ""
    shape: tuple[int, ...] = ()
    strides: tuple[int, ...] = ()
    device: str = ""
    item_bytes: int = 0
    # The bytes from its first element to its last, inclusive. An empty tensor has none.
    span_bytes: int = 0
    # Whether to store a contiguous copy of it, and not the part of its storage that it spans.
    needs_packing: bool = False
    # Whether any element between its first and its last may not be its own.
    has_gaps: bool = False
    # A lazily negated or conjugated view does not have its storage's values.
    is_lazy_view: bool = False


def short_name(symbol: Any) -> str:
    return str(symbol).removeprefix("torch.")


def form_of(tensor: Any) -> Form:
    kind = type(tensor)
    if kind is not torch.Tensor and (dispatches_itself(kind) or torch.nn.parameter.is_lazy(tensor)):
        return Form(f"a tensor of the class {kind.__name__}")
    if tensor.is_nested:
        return Form("a nested tensor")
    if tensor.layout is not torch.strided:
        return Form(f"a tensor of the layout {short_name(tensor.layout)}")
    if tensor.is_meta or tensor._is_zerotensor() or not torch._C._has_storage(tensor):
        return Form("a tensor with no data")
    return _form(tensor.dtype, tensor.shape, tensor.stride(), tensor.device, tensor.is_conj() or tensor.is_neg())


def obstacle(tensor: Any) -> str:
    """Why a tensor cannot be stored, if it cannot."""
    return form_of(tensor).obstacle


@lru_cache(_FORMS_REMEMBERED)
def _form(dtype: Any, shape: tuple[int, ...], strides: tuple[int, ...], device: Any, is_lazy_view: bool) -> Form:
    name = short_name(dtype)
    if name not in layout.ITEM_BYTES:
        return Form(f"a tensor of {name}")
    item_bytes, size, extent = layout.ITEM_BYTES[name], math.prod(shape), math.prod(each or 1 for each in shape)
    if extent * item_bytes > layout.TENSOR_BYTES or len(shape) > layout.DIMENSIONS:
        return Form("a tensor over the format's limits")
    if not size and extent > layout.BROADCAST_ELEMENTS:
        return Form("an empty tensor over the format's limits")
    span = layout.span(shape, strides)
    thin = span > max(_SMALL_SPAN, _MOST_GAPS * size) or span * item_bytes > layout.TENSOR_BYTES
    packed = thin or size > max(span, layout.BROADCAST_ELEMENTS) or is_lazy_view
    gaps = _has_gaps(shape, strides)
    return Form("", name, tuple(shape), strides, str(device), item_bytes, span * item_bytes, packed, gaps, is_lazy_view)


def _has_gaps(shape: tuple[int, ...], strides: tuple[int, ...]) -> bool:
    covered = 1
    for stride, size in sorted(zip(strides, shape, strict=True)):
        if size > 1 and stride > covered:
            return True
        covered += (size - 1) * stride
    return False
