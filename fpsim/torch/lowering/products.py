"""Matrix products, with and without something added."""

from __future__ import annotations

from typing import Any

import numpy as np

from fpsim.compute.operations.linear import Linear
from fpsim.compute.programs.numpy_composites import product_shapes
from fpsim.torch.lowering.activations import fused_gelu
from fpsim.torch.lowering.cuts import Cut, tensors_of, trailing
from fpsim.torch.lowering.table import Arguments, Named, lowers, lowers_like

# Factors go through BLAS, so this many of their elements cost an audit as much as one result.
_FACTORS_PER_RESULT = 12


def _as_matmul(arguments: Arguments) -> Named | None:
    if arguments["alpha"] != 1 or arguments["beta"] != 1:
        return None
    return Named("matmul", (arguments["mat1"], arguments["mat2"], arguments["x"]), {})


def _as_linear(arguments: Arguments) -> Named:
    return Named("matmul", (arguments["x"], arguments["weight"].t(), arguments["bias"]), {})


def _cuts(arguments: Arguments, result: int, ndim: int) -> list[Cut]:
    """The batch, the first factor's rows and the second's columns."""
    if min(arguments["mat1"].ndim, arguments["mat2"].ndim) < 2:
        return []
    batches = [trailing(arguments, axis) for axis in range(-ndim, -2)]
    return [*batches, trailing(arguments, -2, but="mat2"), trailing(arguments, -1, but="mat1")]


def _linear_cuts(arguments: Arguments, result: int, ndim: int) -> list[Cut]:
    rows = [Cut(axis, {"x": axis}) for axis in range(ndim - 1)]
    return [*rows, Cut(-1, {"weight": 0, "bias": 0})] if arguments["weight"].ndim == 2 else []


def _work(arguments: Arguments, results: int) -> float:
    return float(results + sum(x.numel() for x in tensors_of(arguments).values()) / _FACTORS_PER_RESULT)


def _addmm(mat1: Any, mat2: Any, x: Any = None, beta: Any = 1, alpha: Any = 1) -> Any:
    """beta x + alpha mat1 @ mat2. As in BLAS, what a zero multiplies is not read, and may hold NaN."""
    start = None if beta == 0 else x if beta == 1 else x * beta
    if alpha == 0:
        zeros = np.zeros_like(mat1, shape=product_shapes(mat1.shape, mat2.shape)[1])
        return zeros if start is None else start + zeros
    if alpha == 1:
        return mat1.matmul(mat2, start)
    product = (mat1 @ mat2) * alpha
    return product if start is None else product + start


def _outer_added(x: Any, vec1: Any, vec2: Any, beta: Any, alpha: Any) -> Any:
    """`addr` does not call BLAS, and so multiplies even by an alpha of zero."""
    if alpha == 0:
        vec1, alpha = vec1 * 0, 1
    return _addmm(vec1[:, None], vec2[None], x, beta, alpha)


def _despite_alpha(arguments: Arguments, result: int) -> Any:
    """Some kernels form the product even for an alpha of zero."""
    a, b = arguments["mat1"], arguments["mat2"]
    return arguments["alpha"] == 0 and ((a * 0).float() @ (b * 0).float()).isnan()


def _addmm_activation(x: Any, mat1: Any, mat2: Any, beta: Any, alpha: Any, use_gelu: bool, device: str = "cpu") -> Any:
    total = _addmm(mat1, mat2, x, beta, alpha)
    return fused_gelu(total, device) if use_gelu else np.maximum(total, 0)


# PyTorch keeps cuBLAS from using tf32 in a product with a vector.
_VECTOR: dict[str, Any] = {"tf32_flag": None, "work": None}

lowers("addmm", named=_as_matmul, cuts=_cuts, work=_work, rounds_intermediates=True, nan_reach=_despite_alpha)(_addmm)
lowers_like("addmm", "baddbmm", renames={"batch1": "mat1", "batch2": "mat2"})
lowers_like("addmm", "addmv", renames={"mat": "mat1", "vec": "mat2"}, **_VECTOR)
lowers_like("addmm", "_addmm_activation", function=_addmm_activation, named=None)
lowers_like("addmm", "mm bmm matmul", renames={"self": "mat1", "other": "mat2"}, nan_reach=None)
lowers_like("mm", "mv dot vdot", renames={"self": "mat1", "vec": "mat2", "tensor": "mat2", "other": "mat2"}, **_VECTOR)
lowers("linear", named=_as_linear, cuts=_linear_cuts, work=_work, rounds_intermediates=True)(Linear.program)
lowers("addr", rounds_intermediates=True, **_VECTOR)(_outer_added)
lowers("outer ger", rounds_intermediates=True)(lambda x, vec2: x[:, None] * vec2)
lowers("einsum", rounds_intermediates=True)(lambda equation, tensors: np.einsum(equation, *tensors))
