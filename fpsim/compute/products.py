"""`dot` and `matmul`: sums whose terms are products."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from fpsim.compute.operations.dot_product import Dot
from fpsim.compute.operations.matrix_product import Matmul
from fpsim.compute.result import Result, solve


def dot(
    a: Any,
    b: Any,
    c: Any = None,
    *,
    fma: bool = True,
    arithmetic: Any = None,
    storage: Any = None,
    result_format: Any = None,
    order: Any = "sequential",
    device: Any = "h100",
    seed: int = 0,
) -> Result:
    """The dot product over the last axis, plus c. The other axes are a batch, and broadcast.

    With `fma`, a product that joins a running sum is not rounded first. c starts a chain, and is added
    last to a tree. The other options are `reduce`'s.
    """
    formats = {"arithmetic": arithmetic, "storage": storage, "result_format": result_format}
    return solve(Dot.prepare(a, b, c, fma=fma, order=order, device=device, **formats), seed)


def matmul(
    a: Any,
    b: Any,
    c: Any = None,
    *,
    fma: bool = True,
    arithmetic: Any = None,
    storage: Any = None,
    result_format: Any = None,
    order: Any = "sequential",
    device: Any = "h100",
    seed: int = 0,
    progress: Callable[[float], None] | None = None,
) -> Result:
    """a @ b + c, with NumPy's rules for shapes and `dot`'s options. `progress` gets the share that is done."""
    formats = {"arithmetic": arithmetic, "storage": storage, "result_format": result_format}
    return solve(Matmul.prepare(a, b, c, fma=fma, order=order, device=device, **formats), seed, progress)
