"""Masks, nulls and column types: what pandas, Arrow and masked arrays hold that `numpy.asarray` would drop."""

from __future__ import annotations

from typing import Any

import numpy as np

from fpsim.errors import InputError
from fpsim.ieee.formats import Format, format_of_dtype


def _column_dtypes(values: Any) -> list[Any]:
    """The dtype of each column of a data frame, or the one dtype of a column."""
    if getattr(values, "ndim", None) == 2 and hasattr(values, "dtypes"):
        return list(values.dtypes)
    return [values.dtype] if hasattr(values, "dtype") else []


def _has_nulls(values: Any) -> bool:
    """Whether a pandas, Arrow or Polars column or table has a null, which is a mask and not a NaN."""
    if hasattr(values, "isna"):
        nullable = [str(getattr(dtype, "na_value", "")) == "<NA>" for dtype in _column_dtypes(values)]
        return any(nullable) and bool((np.asarray(values.isna()) & nullable).any())
    if hasattr(values, "column_names") and hasattr(values, "columns"):
        return any(map(_has_nulls, values.columns))
    count = getattr(values, "null_count", 0)
    return bool(np.any(np.asarray(count() if callable(count) else count)))


def refuse_masked(values: Any) -> None:
    """Refuse a container that hides some of its elements, since what lies under a mask is not data."""
    if type(values) is np.ndarray or isinstance(values, np.generic | int | slice):
        return
    if isinstance(values, tuple):  # A subscript, with a part for each axis.
        for part in values:
            refuse_masked(part)
    if isinstance(getattr(values, "_meta", None), np.ma.MaskedArray):  # A Dask array of masked chunks.
        values = values.compute()
    if isinstance(values, np.ndarray) and not values.dtype.names and np.any(getattr(values, "mask", False)):
        raise InputError("the array has masked elements; pass values.compressed() or values.filled(0)")
    if hasattr(values, "get_mask") and hasattr(values, "to_tensor"):
        raise InputError("the tensor is masked; pass values.to_tensor(0)")
    if _has_nulls(values):
        raise InputError("the values have nulls (missing or masked elements); drop them or fill them first")


def column_formats(values: Any) -> list[Format | None]:
    """The format that each column declares, be it plain, nullable, Arrow-backed, sparse or categorical."""
    formats = []
    for dtype in _column_dtypes(values):
        if (categories := getattr(dtype, "categories", None)) is not None:
            dtype = getattr(categories, "dtype", dtype)
        formats.append(format_of_dtype(getattr(dtype, "numpy_dtype", getattr(dtype, "subtype", dtype))))
    return formats
