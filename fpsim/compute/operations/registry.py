"""Every operation by name."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from fpsim.compute.operations import (
    array_mean,
    array_sum,
    attention,
    convolution,
    cumsum,
    dot_product,
    layer_norm,
    linear,
    matrix_product,
    norm,
    scatter,
    softmax,
    variance,
)
from fpsim.compute.operations.arguments import bound_arguments
from fpsim.compute.operations.base import Operation, Shape
from fpsim.compute.operations.function import Function
from fpsim.compute.operations.jax_function import JaxFunction, traced_instead
from fpsim.compute.operations.program import Program
from fpsim.errors import unknown

_CLASSES: tuple[type[Operation], ...] = (
    array_sum.Sum,
    array_mean.Mean,
    dot_product.Dot,
    matrix_product.Matmul,
    scatter.ScatterAdd,
    norm.Norm,
    variance.Variance,
    variance.StandardDeviation,
    cumsum.Cumsum,
    softmax.Softmax,
    softmax.LogSoftmax,
    layer_norm.LayerNorm,
    layer_norm.RmsNorm,
    linear.Linear,
    convolution.Conv2d,
    attention.Attention,
)
OPERATIONS = {cls.name: cls for cls in _CLASSES}


def operation_class(op: str | Callable[..., Any]) -> type[Operation]:
    """The operation of this name, or the one that runs a caller's own function."""
    if callable(op):
        return Function
    if not isinstance(op, str) or op not in OPERATIONS:
        raise unknown("op", op, OPERATIONS)
    return OPERATIONS[op]


def prepare(op: str | Callable[..., Any], /, *inputs: Any, **options: Any) -> Operation:
    """The operation of this name, or the caller's own function, on a caller's inputs."""
    if callable(op):
        try:
            return Function.prepare(op, *inputs, **options)
        except Exception as error:
            traced = traced_instead(op, inputs, options, error)
        return JaxFunction.of(op, traced, options)
    kind = operation_class(op)
    inputs, options = bound_arguments(kind.name, kind.signature(), inputs, options)
    return kind.prepare(*inputs, **options)


def result_shape(op: str | Callable[..., Any], /, *shapes: Shape, **options: Any) -> Shape | None:
    """The shape that `prepare` would give for inputs of these shapes, after the same checks of sizes and options.

    It is None for a caller's own function.
    """
    if callable(op):
        return None
    kind = operation_class(op)
    given, options = bound_arguments(kind.name, kind.signature(), shapes, options)
    return kind.result_shape(*given, **(kind.check(*given, **options) if issubclass(kind, Program) else options))
