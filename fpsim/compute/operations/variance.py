"""The variance and its square root, in two passes: the mean, and then the squared distances from it."""

from __future__ import annotations

from typing import Any

from fpsim.compute.operations.base import Shape
from fpsim.compute.operations.program import Program
from fpsim.compute.programs.axes import reduced_shape
from fpsim.errors import real_number


class Variance(Program):
    name = "var"
    takes_matrices = False

    @staticmethod
    def program(x: Any, *, axis: Any = None, ddof: float = 0) -> Any:
        return x.var(axis, ddof=ddof)

    @classmethod
    def check(cls, x: Shape, *, axis: Any, ddof: Any) -> dict[str, Any]:
        return {"axis": axis, "ddof": real_number("ddof", ddof, low=0)}

    @classmethod
    def result_shape(cls, x: Shape, *, axis: Any, ddof: float) -> Shape:
        return reduced_shape(axis, x)


class StandardDeviation(Variance):
    name = "std"

    @staticmethod
    def program(x: Any, *, axis: Any = None, ddof: float = 0) -> Any:
        return x.std(axis, ddof=ddof)
