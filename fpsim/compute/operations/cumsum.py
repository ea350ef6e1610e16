"""The running sums along an axis."""

from __future__ import annotations

import math
from typing import Any

from fpsim.compute.operations.program import Program
from fpsim.compute.programs.axes import Shape, one_axis


class Cumsum(Program):
    name = "cumsum"
    takes_matrices = False

    @staticmethod
    def program(x: Any, *, axis: int | None = -1) -> Any:
        return x.cumsum(axis)

    @classmethod
    def result_shape(cls, x: Shape, *, axis: Any) -> Shape:
        if axis is None:
            return (math.prod(x),)
        one_axis(axis, x)
        return x
