"""A linear layer, x @ weight.T + bias, with a row of the weight for each output."""

from __future__ import annotations

from typing import Any

from fpsim.array.containers import Array
from fpsim.array.intake.foreign_arrays import as_source
from fpsim.array.intake.sources import Source
from fpsim.compute.operations.base import SWEEP_SIDE, Operation, Progress, Shape
from fpsim.compute.operations.matrix_product import Matmul
from fpsim.compute.operations.program import Program, check_fits
from fpsim.compute.settings import Settings
from fpsim.errors import InputError
from fpsim.gpu.machine.finished_run import Run
from fpsim.orders.base import PassCache
from fpsim.orders.products.block_scaled import BlockScaledOrder


class Linear(Program):
    name = "linear"
    matrix_inputs, vector_inputs = (1,), (2,)
    takes_blocks = True

    @staticmethod
    def program(x: Any, weight: Any, bias: Any = None) -> Any:
        return x.matmul(weight.T, bias)

    @classmethod
    def input_shapes(cls, n: int) -> list[Shape]:
        """n input features."""
        return [(SWEEP_SIDE, n), (SWEEP_SIDE, n)]

    @classmethod
    def store(cls, sources: tuple[Source | None, ...], settings: Settings) -> tuple[Array | None, ...]:
        x, weight, bias = sources
        assert x is not None and weight is not None
        factors = settings.store_factor(x, -1), settings.store_factor(weight, -1)
        return (*factors, None if bias is None else settings.store(bias))

    def _product(self, **options: Any) -> Matmul:
        settings = self.settings
        # Rounding into a block format can change values that it has rounded before, so it starts from the sources.
        x, weight, _ = self.sources if settings.blocks else self.inputs
        formats: dict[str, Any] = {"storage": settings.input_format, "result_format": settings.result_format}
        columns = as_source(weight).transposed()
        return Matmul.prepare(x, columns, self.inputs[2], arithmetic=settings.arithmetic, **formats, **options)

    def as_sums(self) -> Operation:
        product = self._product()
        product.storage_error = lambda: self.storage_error().reshape(product.batch)
        return product

    def _scaled_product(self) -> Matmul | None:
        """The whole layer as one product, if the order reads the inputs' scales, which a program's arrays lack."""
        order = self.settings.order
        return self._product(order=order, device=self.settings.device) if isinstance(order, BlockScaledOrder) else None

    @property
    def evidence(self) -> str:
        product = self._scaled_product()
        return super().evidence if product is None else product.evidence

    def solve(
        self, seed: int, progress: Progress | None = None, cache: PassCache | None = None
    ) -> tuple[Array, list[Run]]:
        product = self._scaled_product()
        return super().solve(seed, progress, cache) if product is None else product.solve(seed, progress, cache)

    @classmethod
    def check(cls, x: Shape, weight: Shape, bias: Shape | None) -> dict[str, Any]:
        if not x or len(weight) not in (1, 2) or x[-1] != weight[-1]:
            raise InputError(f"linear takes x of shape (..., in) and a weight of shape (out, in), not {x} and {weight}")
        check_fits(f"for a weight of shape {weight}, the bias", bias, weight[:-1])
        return {}

    @classmethod
    def result_shape(cls, x: Shape, weight: Shape, bias: Shape | None) -> Shape:
        return Matmul.result_shape(x, weight[::-1])
