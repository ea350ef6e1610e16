"""Diagnosis as a test assertion."""

from __future__ import annotations

from typing import Any

from fpsim.diagnosis.verdicts import diagnose
from fpsim.report.diagnoses import diagnosis_text

__all__ = ["assert_rounding_only"]


def assert_rounding_only(
    op: str,
    *inputs: Any,
    got: Any,
    axis: int | None = None,
    arithmetic: Any = None,
    storage: Any = None,
    result_format: Any = None,
) -> None:
    """Fail, with the diagnosis as the message, unless rounding alone explains `got`. See `fpsim.diagnose`."""
    __tracebackhide__ = True
    diagnosis = diagnose(
        op, *inputs, got=got, axis=axis, arithmetic=arithmetic, storage=storage, result_format=result_format
    )
    if diagnosis.verdict != "rounding":
        raise AssertionError(diagnosis_text(diagnosis))
