"""A short digest of tensors, such as `3f9a 61c2 08de`, that two people can compare by eye."""

from __future__ import annotations

import hashlib
from collections.abc import Iterable, Iterator

import torch

from fpsim.torch.schemas import dispatches_itself

_BYTES = 6
_INTEGERS = {1: torch.int8, 2: torch.int16, 4: torch.int32, 8: torch.int64}


def _has_values(tensor: torch.Tensor) -> bool:
    return not (dispatches_itself(type(tensor)) or tensor.is_meta or torch.nn.parameter.is_lazy(tensor))


def _dense_parts(tensor: torch.Tensor) -> Iterator[torch.Tensor]:
    """A tensor's values as ordinary tensors on the CPU. One with none to read, such as a fake one, gives none."""
    if hasattr(tensor, "__tensor_flatten__"):
        for name in tensor.__tensor_flatten__()[0]:
            if isinstance(inner := getattr(tensor, name), torch.Tensor):
                yield from _dense_parts(inner)
    elif tensor.is_nested:
        yield from (part.detach().cpu() for part in tensor.unbind())
    elif _has_values(tensor):
        values = tensor.detach().cpu()
        values = (values.int_repr() if values.is_quantized else values.to_dense()).resolve_conj().resolve_neg()
        yield torch.view_as_real(values) if values.is_complex() else values


class Digest:
    """Takes tensors a few at a time, and `str` gives the digest of all so far.

    It depends on their order, types, shapes and bits, but not on devices, layouts or which NaN a NaN is.
    """

    def __init__(self) -> None:
        self._hash = hashlib.sha256()

    def add(self, tensors: Iterable[torch.Tensor]) -> None:
        """No mode sees this, so it leaves nothing in a capture."""
        tensors = list(tensors)
        with torch._C._DisableTorchDispatch(), torch._C.DisableTorchFunction():
            for values in (part for tensor in tensors for part in _dense_parts(tensor)):
                bits = values.view(_INTEGERS[values.element_size()])
                if values.is_floating_point():
                    bits = bits.masked_fill(values.isnan(), -1)
                self._hash.update(f"{values.dtype}{list(values.shape)}".encode())
                self._hash.update(bits.contiguous().numpy().astype(f"<i{bits.element_size()}", copy=False))

    def __str__(self) -> str:
        return self._hash.digest()[:_BYTES].hex(" ", 2)


def digest(tensors: Iterable[torch.Tensor]) -> str:
    """The digest of these tensors, in this order."""
    whole = Digest()
    whole.add(tensors)
    return str(whole)
