"""Softmax and its logarithm. Taking the maximum away first keeps exp from overflowing."""

from __future__ import annotations

from typing import Any

import numpy as np

from fpsim.compute.operations.program import Program
from fpsim.compute.programs.axes import Shape, axes_of, count_along
from fpsim.errors import InputError


def softmax(x: Any, axis: Any) -> Any:
    powers = np.exp(x - x.max(axis, keepdims=True))
    return powers / powers.sum(axis, keepdims=True)


class Softmax(Program):
    name = "softmax"

    @staticmethod
    def program(x: Any, *, axis: Any = -1) -> Any:
        return softmax(x, axis)

    @classmethod
    def result_shape(cls, x: Shape, *, axis: Any) -> Shape:
        if not count_along(axes_of(axis, x), x):
            raise InputError(f"{cls.name} needs at least one element along its axis, and the shape is {x}")
        return x


class LogSoftmax(Softmax):
    name = "log_softmax"

    @staticmethod
    def program(x: Any, *, axis: Any = -1) -> Any:
        shifted = x - x.max(axis, keepdims=True)
        return shifted - np.log(np.exp(shifted).sum(axis, keepdims=True))

    def reference_program(self, *arrays: Any) -> Any:
        """A sum that is barely over 1 loses its small terms at any precision, so the 1 is kept out of it."""
        (x,) = arrays
        axis = self.options["axis"]
        shifted = x - x.max(axis, keepdims=True)
        top = shifted == 0
        rest = np.where(top, 0, np.exp(shifted)).sum(axis, keepdims=True)
        ties = np.sum(top, axis, keepdims=True) - 1
        return shifted - np.log1p(rest + ties)
