"""The running sums along an axis."""

from __future__ import annotations

from typing import Any

from fpsim.compute.operations.program import Program


class Cumsum(Program):
    name = "cumsum"
    rounds_intermediates = True
    accumulates_narrowly = True
    takes_matrices = False

    @staticmethod
    def program(x: Any, *, axis: int | None = -1) -> Any:
        return x.cumsum(axis)
