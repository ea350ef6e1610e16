"""A linear layer, x @ weight.T + bias, with a row of the weight for each output."""

from __future__ import annotations

from typing import Any

from fpsim.compute.operations.base import SWEEP_SIDE, Operation, Shape
from fpsim.compute.operations.matrix_product import Matmul
from fpsim.compute.operations.program import Program, check_fits
from fpsim.errors import InputError


class Linear(Program):
    name = "linear"
    rounds_intermediates = True

    @staticmethod
    def program(x: Any, weight: Any, bias: Any = None) -> Any:
        return x.matmul(weight.T, bias)

    @classmethod
    def input_shapes(cls, n: int) -> list[Shape]:
        """n input features."""
        return [(SWEEP_SIDE, n), (SWEEP_SIDE, n)]

    def as_sums(self) -> Operation:
        x, weight, bias = self.inputs
        assert weight is not None
        settings = self.settings
        formats: dict[str, Any] = {"storage": settings.storage, "result_format": settings.result_format}
        product = Matmul.prepare(x, weight.T, bias, arithmetic=settings.arithmetic, **formats)
        product.storage_error = lambda: self.storage_error().reshape(product.batch)
        return product

    @classmethod
    def check(cls, x: Shape, weight: Shape, bias: Shape | None) -> dict[str, Any]:
        if not x or len(weight) not in (1, 2) or x[-1] != weight[-1]:
            raise InputError(f"linear takes x of shape (..., in) and a weight of shape (out, in), not {x} and {weight}")
        check_fits(f"for a weight of shape {weight}, the bias", bias, weight[:-1])
        return {}
