"""The dot product over the last axis, plus c: a sum whose terms are products."""

from __future__ import annotations

import math
from dataclasses import replace
from functools import partial
from typing import Any, Self

import numpy as np

from fpsim import limits
from fpsim.array.adders.base import Products, Terms, factors_of
from fpsim.array.containers import Array
from fpsim.array.exact import Exact, exact_dots
from fpsim.array.intake.foreign_arrays import as_source
from fpsim.array.intake.sources import Source
from fpsim.array.rounding.block_formats import Blocks, encode_along, values_to_encode
from fpsim.compute.operations.base import Shape
from fpsim.compute.operations.summation import Summation
from fpsim.compute.settings import resolve
from fpsim.errors import InputError, UnsupportedError, quoted
from fpsim.ieee.arithmetic import Arithmetic
from fpsim.ieee.blocks import BlockFormat
from fpsim.orders.base import Task
from fpsim.orders.libraries.base import check_operation
from fpsim.orders.products.base import MatrixUnitOrder
from fpsim.orders.registry import as_order


def check_size(outputs: int, depth: int) -> None:
    """Refuse a product that is too large to simulate."""
    limits.check("outputs in a product", outputs, limits.MATRIX_OUTPUTS)
    limits.check("multiplications in a product", outputs * depth, limits.MATRIX_PRODUCTS)


def _start(c: Source, arithmetic: Arithmetic, shape: Shape, batch: Shape) -> tuple[Array, Array]:
    """c in the arithmetic's format and spread over the batch, and what rounding it added."""
    rounded = c.store(arithmetic.format, saturate=arithmetic.saturate)
    try:
        start, loss = (np.broadcast_to(x, shape).reshape(batch) for x in (rounded, c.loss(rounded)))
    except ValueError:
        raise InputError(f"c has shape {rounded.shape}, which does not fit a result of shape {shape}") from None
    return start, loss


def depth_first(x: Array, batch: Shape) -> Array:
    """A view of an input with its last axis first, and the others lined up to broadcast over the batch."""
    missing = len(batch) + 1 - x.ndim
    padded = x.reshape((1,) * missing + x.shape)
    return padded.transpose(-1, *range(len(batch)))


class Dot(Summation):
    name = "dot"
    scale_name = "|A||B|"
    takes_blocks = True

    @classmethod
    def prepare(cls, a: Any, b: Any, c: Any = None, *, fma: bool = True, **options: Any) -> Self:
        if fma not in (True, False):
            raise InputError(f"fma must be True or False, not {quoted(fma)}")
        left, right = as_source(a), as_source(b)
        addend = None if c is None else as_source(c)
        batch, shape = cls.checked_shapes(left.values.shape, right.values.shape)
        # c has no say in the format if it is a single number, or if it goes into a tensor core's own accumulator.
        on_unit = isinstance(as_order(options.get("order", "sequential")), MatrixUnitOrder)
        typed = [left, right] if addend is None or not addend.values.ndim or on_unit else [left, right, addend]
        settings = resolve(typed, cls.takes_blocks, **options)
        if on_unit and not fma:
            raise UnsupportedError("a tensor core never rounds its products, so it has no unfused form")
        depth = left.values.shape[-1]
        task = Task(cls.name, settings.arithmetic, settings.storage, settings.device, depth, multiplies=True)
        task = replace(task, result_format=settings.result_format)
        settings.order.check(task)
        check_operation(settings.order, cls.name, settings.arithmetic.format, {"fma": fma})

        given = left.snapshot(), right.snapshot()
        blocks = None
        if settings.blocks is None:
            stored = settings.store(given[0]), settings.store(given[1])
        else:
            stored, blocks = cls._encoded(given, settings.blocks, batch)
        terms = Products(*cls.factors(*stored, batch), bool(fma), blocks)
        start, start_loss = None, np.zeros(())
        if addend is not None:
            start, start_loss = _start(addend.snapshot(), settings.arithmetic, shape, batch)
        storage_error = partial(cls._storage_error, given, stored, batch, start_loss)
        return cls(settings, shape, {"fma": bool(fma)}, storage_error, task, terms, start)

    @classmethod
    def depth_axis(cls, b: Shape) -> int:
        """The axis of the second input that the products run along. It is the last one of the first input."""
        return -1

    @classmethod
    def _encoded(
        cls, given: tuple[Source, Source], fmt: BlockFormat, batch: Shape
    ) -> tuple[tuple[Array, Array], tuple[Blocks, Blocks]]:
        """Both inputs in blocks along K: their values, and their elements and scales laid out as `factors`."""
        a, b = (values_to_encode(source, fmt) for source in given)
        left, stored_a = encode_along(a, fmt, -1)
        right, stored_b = encode_along(b, fmt, cls.depth_axis(b.shape))
        elements = cls.factors(left.elements, right.elements, batch)
        scales = cls.factors(left.scales, right.scales, batch)
        left = Blocks(elements[0], scales[0], left.tensor_scale)
        right = Blocks(elements[1], scales[1], right.tensor_scale)
        return (stored_a, stored_b), (left, right)

    @classmethod
    def input_shapes(cls, n: int) -> list[Shape]:
        return [(n,), (n,)]

    @classmethod
    def result_shape(cls, a: Shape, b: Shape, c: Shape | None = None, **options: Any) -> Shape:
        return cls.checked_shapes(a, b)[1]

    @classmethod
    def checked_shapes(cls, a: Shape, b: Shape) -> tuple[Shape, Shape]:
        """The batch of sums that two inputs make, and the shape of the result."""
        if not a or not b:
            raise InputError(f"{cls.name} needs arrays, not single numbers")
        batch, shape = cls._shapes(a, b)
        check_size(math.prod(batch), a[-1])
        return batch, shape

    @classmethod
    def _shapes(cls, a: Shape, b: Shape) -> tuple[Shape, Shape]:
        if a[-1] != b[-1]:
            raise InputError(f"cannot dot shapes {a} and {b}: their last axes have {a[-1]} and {b[-1]}")
        batch = cls._leading_axes(a, b, trailing=1)
        return batch, batch

    @classmethod
    def _leading_axes(cls, a: Shape, b: Shape, trailing: int) -> Shape:
        try:
            return np.broadcast_shapes(a[:-trailing], b[:-trailing])
        except ValueError:
            raise InputError(f"cannot {cls.name} shapes {a} and {b}: their leading axes do not broadcast") from None

    @classmethod
    def factors(cls, a: Array, b: Array, batch: Shape) -> tuple[Array, Array]:
        """Both inputs with K first. Stochastic rounding numbers their elements in this layout."""
        return np.ascontiguousarray(depth_first(a, batch)), np.ascontiguousarray(depth_first(b, batch))

    @classmethod
    def _storage_error(
        cls, given: tuple[Source, Source], stored: tuple[Array, Array], batch: Shape, of_c: Array
    ) -> Array:
        # (a + da)(b + db) - ab = da x stored b + a x db
        da, db = given[0].loss(stored[0]), given[1].loss(stored[1])
        with np.errstate(all="ignore"):
            error = np.zeros(batch) + of_c
            if da.any() or db.any():
                error = error + exact_dots(*cls.factors(da, stored[1], batch)).floats()
                error = error + exact_dots(*cls.factors(given[0].values, db, batch)).floats()
        return error

    @property
    def numpy_name(self) -> str | None:
        return None if self.batch else "dot"  # numpy.dot means something else for a batch.

    def sizes(self, terms: Terms) -> Array:
        a, b = factors_of(terms)
        with np.errstate(all="ignore"):
            return np.abs(np.multiply(a, b, dtype=np.float64))

    def exact_total(self, terms: Terms, start: Array | None, *, absolute: bool = False) -> Exact:
        a, b = factors_of(terms)
        if absolute:
            a, b = np.abs(a), np.abs(b)
        total = exact_dots(a, b)
        if start is None:
            return total
        return total.plus_floats(np.broadcast_to(np.abs(start) if absolute else start, self.batch))
