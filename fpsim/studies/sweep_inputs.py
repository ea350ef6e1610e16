"""The inputs of one run of a sweep: their shapes at size n, and their values."""

from __future__ import annotations

import inspect
from collections.abc import Callable
from typing import Any

import numpy as np

from fpsim.array.intake.sources import Layout, Source
from fpsim.compute.operations.base import Shape
from fpsim.compute.operations.registry import operation_class
from fpsim.data.generators import Generated
from fpsim.errors import InputError, first_line
from fpsim.ieee.formats import Format

NameOrFunction = str | Callable[..., Any]


def _required_arguments(function: Callable[..., Any], options: dict[str, Any]) -> int:
    if isinstance(function, np.ufunc):
        return function.nin
    try:
        parameters = inspect.signature(function).parameters.values()
    except ValueError:  # A compiled function may not say.
        return 1
    positional = [p for p in parameters if p.kind in (p.POSITIONAL_ONLY, p.POSITIONAL_OR_KEYWORD)]
    return max(sum(p.default is p.empty and p.name not in options for p in positional), 1)


def input_shapes(op: NameOrFunction, n: int, options: dict[str, Any]) -> list[Shape]:
    """What an operation takes at size n. A function gets a vector for each argument that has no value yet."""
    if callable(op):
        return [(n,)] * _required_arguments(op, options)
    return operation_class(op).input_shapes(n)


def generated_inputs(data: str, shapes: list[Shape], storage: Format, seed: int, saturate: bool) -> list[Any]:
    """An input for each shape. As in `fpsim matmul`, each takes the seed after the one before."""
    arrays = [Generated(data, shape, storage, seed + i, saturate).values() for i, shape in enumerate(shapes)]
    return [Source(values, storage, Layout.of(values), private=True) for values in arrays]


def check_data_function(function: Callable[..., Any]) -> None:
    try:
        inspect.signature(function).bind(0, 0)
    except ValueError:  # A compiled function may not say.
        return
    except TypeError as error:
        raise InputError(f"a data function is called as function(n, seed), and yours: {first_line(error)}") from None


def own_inputs(function: Callable[..., Any], n: int, seed: int, op: NameOrFunction) -> list[Any]:
    """What a user's data function gives: one input, or a tuple of them."""
    made = function(n, seed)
    inputs = list(made) if isinstance(made, tuple) else [made]
    if isinstance(op, str) and len(inputs) < (needed := len(input_shapes(op, n, {}))):
        raise InputError(f"{op} takes {needed} inputs, so your data function must return a tuple of {needed} arrays")
    return inputs
