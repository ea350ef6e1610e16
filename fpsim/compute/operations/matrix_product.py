"""a @ b + c, with NumPy's rules for shapes: a dot product for each row of a and column of b."""

from __future__ import annotations

import math

import numpy as np

from fpsim.array.adders.base import Adder, Terms, factors_of, is_fused
from fpsim.array.containers import Array
from fpsim.compute.operations.base import SWEEP_SIDE, Shape
from fpsim.compute.operations.dot_product import Dot, depth_first
from fpsim.errors import InputError
from fpsim.orders.base import Context
from fpsim.orders.products.tiled import Tiled


class Matmul(Dot):
    name = "matmul"
    takes_matrices = True
    matrix_inputs = (0, 1, 2)

    @classmethod
    def input_shapes(cls, n: int) -> list[Shape]:
        return [(SWEEP_SIDE, n), (n, SWEEP_SIDE)]

    @classmethod
    def _shapes(cls, a: Shape, b: Shape) -> tuple[Shape, Shape]:
        depth = b[-2] if len(b) > 1 else b[-1]
        if a[-1] != depth:
            mismatch = f"the first has {a[-1]} columns and the second {depth} rows"
            raise InputError(f"cannot matmul shapes {a} and {b}: {mismatch}")
        leading = cls._leading_axes(a, b, trailing=2)
        rows = a[-2:-1]
        columns = b[-1:] if len(b) > 1 else ()
        # A vector counts as one row or column in the batch, and that axis is left out of the result.
        return leading + (rows or (1,)) + (columns or (1,)), leading + rows + columns

    @classmethod
    def depth_axis(cls, b: Shape) -> int:
        return -2 if len(b) > 1 else -1

    @classmethod
    def factors(cls, a: Array, b: Array, batch: Shape) -> tuple[Array, Array]:
        rows = np.atleast_2d(a)
        columns = b.swapaxes(-1, -2) if b.ndim > 1 else b[None]
        # These stay views: to transpose a layer's weights would take as long as to multiply by them.
        return depth_first(rows[..., :, None, :], batch), depth_first(columns[..., None, :, :], batch)

    @property
    def numpy_name(self) -> str | None:
        return "matmul"

    def run_order(self, terms: Terms, adder: Adder, context: Context, start: Array | None) -> Array:
        order = self.settings.order
        if not isinstance(order, Tiled):
            return super().run_order(terms, adder, context, start)
        rows, columns = factors_of(terms)
        a = np.moveaxis(rows[..., 0], 0, -1)
        b = np.moveaxis(columns[..., 0, :], 0, -2)
        return order.multiply(a, b, is_fused(terms), adder, context, start)

    @property
    def launched_whole(self) -> bool:
        # An order that cannot be divided computes a whole matrix in a launch, and any other a single output.
        launches = self.batch if self.settings.order.divisible else self.batch[:-2]
        return math.prod(launches) == 1
