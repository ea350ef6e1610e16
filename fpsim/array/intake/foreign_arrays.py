"""`as_source`: read a list, or any library's array. An array is known by its methods, so no library is imported."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from fpsim import limits
from fpsim.array.containers import Array, container
from fpsim.array.intake.metadata import column_formats, refuse_masked
from fpsim.array.intake.sources import Layout, Source, from_literals, widest
from fpsim.errors import InputError, UnsupportedError, first_line, quoted
from fpsim.ieee.formats import BINARY32, BINARY64, Format, format_of_dtype

_USUAL_DTYPES: dict[Any, Format] = {np.dtype(np.float32): BINARY32, np.dtype(np.float64): BINARY64}
_SCALARS = (float, int, str, np.generic)
# NumPy 1 has no more axes than this, and a list that holds itself must end somewhere.
_DEEPEST = 32


def _from_tensor(tensor: Any) -> Source:
    """A PyTorch tensor, by its methods alone."""
    try:
        host = tensor.detach().cpu()
        if host.is_complex():
            raise UnsupportedError("complex numbers are not modelled; pass the real and imaginary parts in turn")
        widen = host.is_floating_point() and host.element_size() < 4
        source = as_source((host.float() if widen else host).resolve_neg().numpy())
        offset = tensor.storage_offset() if getattr(tensor, "is_cuda", False) else None
        layout = Layout(tuple(tensor.shape), tuple(tensor.stride()), offset=offset)
    except UnsupportedError:
        raise
    except (TypeError, RuntimeError, NotImplementedError) as error:
        raise InputError(f"cannot read this tensor: {first_line(error)}") from None
    return Source(source.values, format_of_dtype(tensor.dtype), layout, source.literals, source.private or widen)


def _is_array(item: Any) -> bool:
    if isinstance(item, _SCALARS):
        return False
    return isinstance(item, memoryview) or any(hasattr(item, name) for name in ("__array__", "shape", "typecode"))


def _unpacked(items: Any, formats: set[Format | None], depth: int = 0) -> Any:
    """Nested lists in which every array, at any depth, has become a list too. Their formats are added to `formats`."""
    if _is_array(items):
        part = as_source(items)
        formats.add(part.format)
        return (part.values if part.literals is None else part.literals).tolist()
    if isinstance(items, str | bytes) or not isinstance(items, Sequence):
        return items
    limits.check("elements", len(items), limits.ELEMENTS)
    if depth > _DEEPEST:
        raise InputError(f"the lists nest more than {_DEEPEST} deep")
    kinds = set(map(type, items))
    if kinds and kinds <= {np.float64, np.longdouble}:  # As from list(array). One among plain floats says nothing.
        formats.add(BINARY64)
    if all(issubclass(kind, _SCALARS) for kind in kinds):
        return items
    return [_unpacked(item, formats, depth + 1) for item in items]


def _from_sequence(items: Any) -> Source:
    """A list has no format of its own, but it does not narrow the binary64 arrays that it holds."""
    formats: set[Format | None] = set()
    items = _unpacked(items, formats)
    try:
        array = np.array(items)
        if array.dtype.kind in "US" or (array.dtype.kind == "f" and np.any(np.abs(array) >= 2.0**53)):
            # NumPy would turn floats beside text into text, and huge integers beside floats into floats.
            array = np.array(items, dtype=object)
    except (ValueError, TypeError):
        raise InputError("the values do not form an array: rows differ in length, or hold no numbers") from None
    source = _from_array(array)
    return replace(source, format=BINARY64 if BINARY64 in formats else None, private=True)


def _from_objects(array: Array) -> Source:
    """An object array, whose elements may be tensors or masked."""
    formats: set[Format | None] = set()
    if any(map(_is_array, array.flat)):
        items = np.empty(array.size, dtype=object)
        for i, item in enumerate(array.flat):
            items[i] = _unpacked(item, formats)
        array = items.reshape(array.shape)
    return replace(from_literals(array), format=BINARY64 if BINARY64 in formats else None)


def _from_container(values: Any) -> Source:
    """Anything with `__array__`. A frame of nullable or mixed columns comes out as objects, without its types."""
    array = np.asanyarray(values)
    refuse_masked(array)
    source = _from_array(np.asarray(array))
    declared = column_formats(values) if array.dtype == object else []
    floats = [fmt for fmt in declared if fmt is not None]
    if floats and len(floats) == len(declared):
        fmt = widest(floats)
        return _from_array(source.values.astype(f"f{fmt.width // 8}"))
    return replace(source, format=BINARY64) if BINARY64 in floats else source


def _from_array(array: Array) -> Source:
    limits.check("elements", array.size, limits.ELEMENTS)
    if (usual := _USUAL_DTYPES.get(array.dtype)) is not None:
        return Source(array, usual, Layout.of(array))
    kind = array.dtype.kind
    fmt = format_of_dtype(array.dtype)
    if kind == "c":
        raise UnsupportedError("complex numbers are not modelled; pass the real and imaginary parts in turn")
    huge = kind in "iu" and array.size and max(int(array.max()), -int(array.min())) > 2**53
    if kind == "O":
        return _from_objects(array)
    if kind == "f" and array.itemsize > 8:  # A long double gets the widest format that arrays have.
        return replace(from_literals(array.astype(object)), format=BINARY64)
    if kind in "UST" or huge:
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
    if _is_array(values):
        refuse_masked(values)
    if isinstance(values, np.ndarray | np.generic):
        return _from_array(np.asarray(values))
    if hasattr(values, "detach") and hasattr(values, "stride"):
        return _from_tensor(values)
    if hasattr(values, "__cuda_array_interface__") and hasattr(values, "get"):
        source = _from_array(np.asarray(values.get()))
        strides = tuple(stride // values.itemsize for stride in values.strides)
        return Source(source.values, source.format, Layout(tuple(values.shape), strides), source.literals, True)
    if hasattr(values, "__array__") or isinstance(values, memoryview) or hasattr(values, "typecode"):
        return _from_container(values)
    if values is None or isinstance(values, dict | set | frozenset | bytes):
        raise InputError(f"expected an array or a list of numbers, not {quoted(values)}")
    return _from_sequence(list(values) if isinstance(values, Iterator) else values)


def integer_array(values: Any) -> Array | None:
    """A host copy of an array or list of integers or booleans, or None if it holds anything else."""
    try:
        array = np.asarray(_on_host(values))
    except InputError:
        raise
    except (TypeError, ValueError, RuntimeError):
        return None
    return array.copy() if array.dtype.kind in "iub" else None


def _on_host(values: Any, depth: int = 0) -> Any:
    """An array, or nested lists of them, in a form that NumPy reads faithfully."""
    if isinstance(values, list | tuple):
        if depth > _DEEPEST or all(issubclass(kind, _SCALARS) for kind in set(map(type, values))):
            return values
        return [_on_host(item, depth + 1) for item in values]
    refuse_masked(values)
    host = values.detach().cpu() if hasattr(values, "detach") else values
    return host.get() if hasattr(host, "__cuda_array_interface__") else host
