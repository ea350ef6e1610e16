"""Matrix products, with and without something added."""

from __future__ import annotations

from typing import Any

import numpy as np

from fpsim.compute.operations.linear import Linear
from fpsim.torch.lowering.activations import gelu
from fpsim.torch.lowering.table import Arguments, Named, lowers

_FACTORS = ("mat1", "batch1", "mat", "mat2", "batch2", "vec", "other", "tensor")


def _as_matmul(arguments: Arguments) -> Named | None:
    if arguments.get("alpha", 1) != 1 or arguments.get("beta", 1) != 1:
        return None
    factors = [arguments[name] for name in _FACTORS if name in arguments]
    inputs = (*factors, arguments["x"]) if len(factors) == 2 else (arguments["x"], *factors)
    return Named("matmul", inputs, {})


def _as_linear(arguments: Arguments) -> Named:
    return Named("matmul", (arguments["x"], arguments["weight"].t(), arguments["bias"]), {})


def _added(x: Any, a: Any, b: Any, beta: Any, alpha: Any) -> Any:
    """beta x + alpha a @ b. With beta zero, x is not read, and may hold NaN."""
    start = None if beta == 0 else x if beta == 1 else x * beta
    if alpha == 1:
        return a.matmul(b, start)
    product = (a @ b) * alpha
    return product if start is None else product + start


def _product(names: str, function: Any, named: Any = _as_matmul) -> None:
    lowers(names, named=named, rounds_intermediates=True)(function)


_product("mm bmm", lambda x, mat2: x @ mat2)
_product("mv", lambda x, vec: x @ vec)
_product("dot", lambda x, tensor: x @ tensor)
_product("matmul vdot", lambda x, other: x @ other)
_product("addmm", lambda x, mat1, mat2, beta, alpha: _added(x, mat1, mat2, beta, alpha))
_product("baddbmm", lambda x, batch1, batch2, beta, alpha: _added(x, batch1, batch2, beta, alpha))
_product("addmv", lambda x, mat, vec, beta, alpha: _added(x, mat, vec, beta, alpha))
_product("addr", lambda x, vec1, vec2, beta, alpha: _added(x, vec1[:, None], vec2[None], beta, alpha), None)
_product("outer ger", lambda x, vec2: x[:, None] * vec2, None)
_product("einsum", lambda equation, tensors: np.einsum(equation, *tensors), None)
_product("linear", Linear.program, _as_linear)


@lowers("_addmm_activation", rounds_intermediates=True)
def _addmm_activation(x: Any, mat1: Any, mat2: Any, beta: Any, alpha: Any, use_gelu: bool) -> Any:
    total = _added(x, mat1, mat2, beta, alpha)
    return gelu(total) if use_gelu else np.maximum(total, 0)
