"""Matrix products, with and without something added."""

from __future__ import annotations

from typing import Any

import numpy as np

from fpsim.compute.operations.linear import Linear
from fpsim.compute.programs.composites import product_shapes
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
    """beta x + alpha a @ b. As in BLAS, what a zero multiplies is not read, and may hold NaN."""
    start = None if beta == 0 else x if beta == 1 else x * beta
    if alpha == 0:
        zeros = np.zeros_like(a, shape=product_shapes(a.shape, b.shape)[1])
        return zeros if start is None else start + zeros
    if alpha == 1:
        return a.matmul(b, start)
    product = (a @ b) * alpha
    return product if start is None else product + start


def _outer_added(x: Any, vec1: Any, vec2: Any, beta: Any, alpha: Any) -> Any:
    """It is no call of BLAS, and multiplies even by an alpha of zero."""
    if alpha == 0:
        vec1, alpha = vec1 * 0, 1
    return _added(x, vec1[:, None], vec2[None], beta, alpha)


def _despite_alpha(arguments: Arguments, result: int) -> Any:
    """Some kernels form the product even for an alpha of zero."""
    a, b = (arguments[name] for name in _FACTORS if name in arguments)
    return arguments["alpha"] == 0 and ((a * 0).float() @ (b * 0).float()).isnan()


def _product(names: str, function: Any, named: Any = _as_matmul, **traits: Any) -> None:
    lowers(names, named=named, rounds_intermediates=True, **traits)(function)


_product("mm bmm", lambda x, mat2: x @ mat2)
_product("mv", lambda x, vec: x @ vec)
_product("dot", lambda x, tensor: x @ tensor)
_product("matmul vdot", lambda x, other: x @ other)
for _name, _function in {
    "addmm": lambda x, mat1, mat2, beta, alpha: _added(x, mat1, mat2, beta, alpha),
    "baddbmm": lambda x, batch1, batch2, beta, alpha: _added(x, batch1, batch2, beta, alpha),
    "addmv": lambda x, mat, vec, beta, alpha: _added(x, mat, vec, beta, alpha),
}.items():
    _product(_name, _function, nan_reach=_despite_alpha)
_product("addr", _outer_added, None)
_product("outer ger", lambda x, vec2: x[:, None] * vec2, None)
_product("einsum", lambda equation, tensors: np.einsum(equation, *tensors), None)
_product("linear", Linear.program, _as_linear)


@lowers("_addmm_activation", rounds_intermediates=True, nan_reach=_despite_alpha)
def _addmm_activation(x: Any, mat1: Any, mat2: Any, beta: Any, alpha: Any, use_gelu: bool) -> Any:
    total = _added(x, mat1, mat2, beta, alpha)
    return gelu(total) if use_gelu else np.maximum(total, 0)
