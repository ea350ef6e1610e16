"""`evaluate`: any operation by name, or the user's own function."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from fpsim.compute.operations.registry import prepare
from fpsim.compute.pytrees import solve_as_given
from fpsim.compute.result import Result


def evaluate(
    op: str | Callable[..., Any],
    *inputs: Any,
    arithmetic: Any = None,
    storage: Any = None,
    result_format: Any = None,
    order: Any = "sequential",
    device: Any = "h100",
    seed: int = 0,
    **options: Any,
) -> Result:
    """An operation such as "softmax" or "attention", or a function in NumPy's style or in JAX, simulated.

    Inputs are rounded once into `storage`, every step rounds in `arithmetic`, every sum follows `order`, and the answer
    is rounded once into `result_format`. `options` are the operation's own, or the function's keywords. A JAX function
    may take and return pytrees, and its scatters follow the seed.

    `op` is the name or the function, and `inputs` are its arrays. `device` and `seed` are as for `reduce`. Returns a
    Result. Raises InputError for an unknown name or inputs that do not fit it, and UnsupportedError for a step that
    fpsim or the order has no model of.
    """
    formats = {"arithmetic": arithmetic, "storage": storage, "result_format": result_format}
    return solve_as_given(prepare(op, *inputs, order=order, device=device, **formats, **options), seed)
