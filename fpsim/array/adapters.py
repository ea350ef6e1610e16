"""Take in arrays from any library by their methods alone, so that none has to be imported."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from fpsim import limits
from fpsim.array.containers import Array, container
from fpsim.array.sources import Layout, Source, from_literals
from fpsim.errors import InputError, UnsupportedError, first_line, quoted
from fpsim.ieee.formats import BINARY32, BINARY64, Format, format_of_dtype

_USUAL_DTYPES: dict[Any, Format] = {np.dtype(np.float32): BINARY32, np.dtype(np.float64): BINARY64}


def _from_tensor(tensor: Any) -> Source:
    """A PyTorch tensor, by its methods alone."""
    try:
        host = tensor.detach().cpu()
        if host.is_complex():
            raise UnsupportedError("complex numbers are not modelled; pass the real and imaginary parts in turn")
        widen = host.is_floating_point() and host.element_size() < 4
        source = as_source((host.float() if widen else host).resolve_neg().numpy())
        layout = Layout(tuple(tensor.shape), tuple(tensor.stride()))
    except UnsupportedError:
        raise
    except (TypeError, RuntimeError, NotImplementedError) as error:
        raise InputError(f"cannot read this tensor: {first_line(error)}") from None
    return Source(source.values, format_of_dtype(tensor.dtype), layout, source.literals, source.private or widen)


def _from_sequence(items: Any) -> Source:
    if isinstance(items, Sequence):
        limits.check("elements", len(items), limits.ELEMENTS)
        if len(items) and hasattr(items[0], "shape") and not isinstance(items[0], np.generic):
            parts = [as_source(item) for item in items]
            items = [(part.values if part.literals is None else part.literals).tolist() for part in parts]
    try:
        array = np.array(items)
        if array.dtype.kind in "US" or (array.dtype.kind == "f" and np.any(np.abs(array) >= 2.0**53)):
            # NumPy would turn floats beside text into text, and huge integers beside floats into floats.
            array = np.array(items, dtype=object)
    except (ValueError, TypeError):
        raise InputError("the values do not form an array: rows differ in length, or hold no numbers") from None
    source = _from_array(array)
    return Source(source.values, None, source.layout, source.literals, private=True)


def _from_array(array: Array) -> Source:
    limits.check("elements", array.size, limits.ELEMENTS)
    if (usual := _USUAL_DTYPES.get(array.dtype)) is not None:
        return Source(array, usual, Layout.of(array))
    kind, fmt = array.dtype.kind, format_of_dtype(array.dtype)
    if kind == "c":
        raise UnsupportedError("complex numbers are not modelled; pass the real and imaginary parts in turn")
    huge = kind in "iu" and array.size and max(int(array.max()), -int(array.min())) > 2**53
    if kind in "OUST" or huge or (kind == "f" and array.itemsize > 8):
        return from_literals((array.astype(str) if kind == "S" else array).astype(object))
    if kind in "mM" or not np.can_cast(array.dtype, np.float64):
        raise InputError(f"an array of {array.dtype} does not hold numbers")
    with np.errstate(invalid="ignore"):
        values = np.asarray(array, dtype=np.float64 if fmt is None else container(fmt))
    return Source(values, fmt, Layout.of(array), private=not np.may_share_memory(values, array))


def as_source(values: Any) -> Source:
    """Numbers from a list, text, or a NumPy, ml_dtypes, PyTorch, JAX or CuPy array. None is imported."""
    if isinstance(values, Source):
        return values
    if hasattr(values, "_as_source"):
        return as_source(values._as_source())
    if isinstance(values, np.ma.MaskedArray) and np.ma.is_masked(values):
        raise InputError("the array has masked elements; pass values.compressed() or values.filled(0)")
    if isinstance(values, np.ndarray | np.generic):
        return _from_array(np.asarray(values))
    if hasattr(values, "detach") and hasattr(values, "stride"):
        return _from_tensor(values)
    if hasattr(values, "__cuda_array_interface__") and hasattr(values, "get"):
        source = _from_array(np.asarray(values.get()))
        strides = tuple(stride // values.itemsize for stride in values.strides)
        return Source(source.values, source.format, Layout(tuple(values.shape), strides), source.literals, True)
    if hasattr(values, "__array__") or isinstance(values, memoryview) or hasattr(values, "typecode"):
        return _from_array(np.asarray(values))
    if values is None or isinstance(values, dict | set | frozenset | bytes):
        raise InputError(f"expected an array or a list of numbers, not {quoted(values)}")
    return _from_sequence(list(values) if isinstance(values, Iterator) else values)


def integer_array(values: Any) -> Array | None:
    """A host copy of an array or list of integers or booleans, or None if it holds anything else."""
    host = values.detach().cpu() if hasattr(values, "detach") else values
    try:
        array = np.asarray(host.get() if hasattr(host, "__cuda_array_interface__") else host)
    except (TypeError, ValueError):
        return None
    return array.copy() if array.dtype.kind in "iub" else None
