"""Every operation by name."""

from __future__ import annotations

from typing import Any

from fpsim.compute.operations import array_mean, array_sum, dot_product, matrix_product, scatter
from fpsim.compute.operations.base import Operation
from fpsim.errors import unknown

_CLASSES: tuple[type[Operation], ...] = (
    array_sum.Sum,
    array_mean.Mean,
    dot_product.Dot,
    matrix_product.Matmul,
    scatter.ScatterAdd,
)
OPERATIONS = {cls.name: cls for cls in _CLASSES}


def prepare(op: str, *inputs: Any, **options: Any) -> Operation:
    """The operation of this name, on a caller's inputs."""
    if op not in OPERATIONS:
        raise unknown("op", op, OPERATIONS)
    return OPERATIONS[op].prepare(*inputs, **options)
