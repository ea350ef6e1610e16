"""The Euclidean norm: the root of a sum of squares, with no scaling against overflow."""

from __future__ import annotations

from typing import Any

import numpy as np

from fpsim.compute.operations.program import Program
from fpsim.compute.programs.axes import Shape, reduced_shape


class Norm(Program):
    name = "norm"
    takes_matrices = False

    @staticmethod
    def program(x: Any, *, axis: Any = None) -> Any:
        return np.linalg.norm(x, axis=axis)

    @classmethod
    def result_shape(cls, x: Shape, *, axis: Any) -> Shape:
        return reduced_shape(axis, x)
