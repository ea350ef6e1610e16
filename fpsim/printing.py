"""`prints_as`: let a result print the report that its command prints."""

from __future__ import annotations

import importlib
from collections.abc import Callable
from typing import TypeVar

from fpsim.files import plain_text

Class = TypeVar("Class", bound=type)


def printable(text: str) -> str:
    """Text with its control characters made visible, so that nothing from a file can drive the terminal."""
    return "\n".join(map(plain_text, text.split("\n")))


def prints_as(report: str) -> Callable[[Class], Class]:
    """Make a class's `repr` a report. `print`, the REPL and notebooks all show that, barring a `__str__`.

    `report` is "MODULE.FUNCTION" within `fpsim.report`. It is a name rather than the function because reports
    are a higher layer than results, and are imported only when something is printed.
    """
    module, _, function = report.rpartition(".")

    def text(result: object) -> str:
        write = getattr(importlib.import_module(f"fpsim.report.{module}"), function)
        return printable(write(result))

    def decorate(cls: Class) -> Class:
        setattr(cls, "__repr__", text)  # noqa: B010
        return cls

    return decorate
