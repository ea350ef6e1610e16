"""Diagnosis as a test assertion."""

from __future__ import annotations

import warnings
from collections.abc import Callable
from typing import Any

from fpsim.diagnosis.diagnosing import diagnose
from fpsim.report.diagnoses import diagnosis_text, overflow_text

__all__ = ["assert_rounding_only"]


def assert_rounding_only(
    op: str | Callable[..., Any],
    *inputs: Any,
    got: Any,
    axis: int | tuple[int, ...] | None = None,
    arithmetic: Any = None,
    storage: Any = None,
    result_format: Any = None,
    **options: Any,
) -> None:
    """Fail, with the diagnosis as the message, unless rounding alone explains `got`. See `fpsim.diagnose`.

    An overflow that correct code would also meet passes, with a RuntimeWarning.

    `op`, `inputs`, `axis`, `arithmetic`, `storage`, `result_format` and `options` are as for `diagnose`. Returns None.
    Raises AssertionError for any verdict but "rounding", and InputError as `diagnose` does.
    """
    __tracebackhide__ = True
    formats = {"arithmetic": arithmetic, "storage": storage, "result_format": result_format}
    diagnosis = diagnose(op, *inputs, got=got, axis=axis, **formats, **options)
    if diagnosis.verdict != "rounding":
        raise AssertionError(diagnosis_text(diagnosis))
    if overflow := overflow_text(diagnosis):
        warnings.warn(overflow, RuntimeWarning, stacklevel=2)
