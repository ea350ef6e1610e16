"""Arithmetic and elementary functions, element by element."""

from __future__ import annotations

import math
from functools import partial
from typing import Any

import numpy as np

from fpsim.torch.lowering.table import Arguments, lowers, lowers_each

_ROUNDING: dict[str, Any] = {"elementwise": True, "rounds_intermediates": True}


def sigmoid(x: Any) -> Any:
    return 1 / (1 + np.exp(-x))


def _scaled(x: Any, other: Any, alpha: Any) -> Any:
    """alpha times other. A scalar is multiplied even by 1, to model the CPU's rounding of it to 16 bits."""
    other = x.lift(other)
    return other if other.ndim and alpha == 1 else other * alpha


@lowers("add", **_ROUNDING)
def _add(x: Any, other: Any, alpha: Any = 1) -> Any:
    x = x if hasattr(x, "lift") else other.lift(x)
    return x + _scaled(x, other, alpha)


@lowers("sub subtract", **_ROUNDING)
def _sub(x: Any, other: Any, alpha: Any = 1) -> Any:
    return _add(x, other, -alpha) if alpha != 1 else _add(x, -other)


@lowers("mul multiply", **_ROUNDING)
def _mul(x: Any, other: Any) -> Any:
    return x * _scaled(x, other, 1) if hasattr(x, "lift") else x * other


@lowers("lerp", **_ROUNDING)
def lerp(x: Any, end: Any, weight: Any, double_data: bool = False) -> Any:
    """It starts from whichever end is nearer, as PyTorch does. A scalar is rounded before it is taken from 1."""
    weight = x.lift(float(np.float32(weight)) if isinstance(weight, float) and not double_data else weight)
    gap = end - x
    return np.where(abs(weight) < 0.5, x + weight * gap, end - gap * (1 - weight))


def _root_of_infinity(arguments: Arguments, result: int) -> Any:
    """Most kernels take the powers 0.5 and -0.5 by a square root, which makes NaN of -inf. C's pow does not."""
    exponent = arguments["exponent"]
    return isinstance(exponent, float) and abs(exponent) == 0.5 and arguments["x"] == -math.inf


@lowers("pow", nan_reach=_root_of_infinity, **_ROUNDING)
def _pow(x: Any, exponent: Any, judging: bool = False) -> Any:
    """Whole exponents are products, as in PyTorch. That also keeps a negative base from seeing a nearby exponent."""
    if judging and isinstance(exponent, float) and abs(exponent) == 0.5:
        x = np.where(x == -np.inf, np.inf, x)
    if isinstance(exponent, int | float) and exponent in (3, -2, -0.5):
        return x * x * x if exponent == 3 else 1 / (x * x) if exponent == -2 else x.rsqrt()
    if judging and not hasattr(x, "lift"):  # Kernels round a scalar to the tensor's format.
        return _scaled(exponent, x, 1) ** exponent
    if judging and isinstance(exponent, float) and exponent % 1 and exponent != 0.5:
        return x ** _scaled(x, exponent, 1)
    return x**exponent


def _logaddexp(x: Any, other: Any) -> Any:
    gap = np.where(x == other, 0, abs(x - other))
    return np.maximum(x, other) + np.log1p(np.exp(-gap))


def _hypot(x: Any, other: Any) -> Any:
    """Scaled by a power of two, so that the squares stay in range. An infinity outweighs a NaN."""
    _, exponent = np.frexp(np.fmax(abs(x), abs(other)).parts[0])
    scale = np.ldexp(1.0, -np.clip(exponent, *(np.array([-1, 1]) * (np.finfo(x.parts[0].dtype).maxexp - 2))))
    a, b = x * scale, other * scale
    return np.where(np.isinf(x) | np.isinf(other), np.inf, np.sqrt(a * a + b * b) / scale)


@lowers("native_dropout", draw=("mask", 1), **_ROUNDING)
def _dropout(x: Any, p: float, train: bool | None, mask: Any = None) -> Any:
    return x if train is False else x * mask * (1 / (1 - p) if p < 1 else 0.0)


for _ufunc in (np.sqrt, np.exp, np.exp2, np.expm1, np.log, np.log2, np.log1p, np.sin, np.cos, np.tanh):
    lowers(_ufunc.__name__, elementwise=True)(partial(lambda ufunc, x: ufunc(x), _ufunc))
lowers_each(
    {
        "div divide true_divide": lambda x, other: x / other,
        "square": lambda x: x * x,
        "reciprocal": lambda x: 1 / x,
        "log10": lambda x: np.log(x) / math.log(10),
        "tan": lambda x: np.sin(x) / np.cos(x),
        "sinh": lambda x: (np.expm1(x) - np.expm1(-x)) / 2,
        "cosh": lambda x: (np.exp(x) + np.exp(-x)) / 2,
        "atanh": lambda x: (np.log1p(x) - np.log1p(-x)) / 2,
        "erf": lambda x: x.erf(),
        "erfc": lambda x: 1 - x.erf(),
        "sigmoid": sigmoid,
        "logaddexp": _logaddexp,
        "hypot": _hypot,
    },
    elementwise=True,
)
lowers_each(
    {
        "rsqrt": lambda x: x.rsqrt(),
        "rsub": lambda x, other, alpha=1: _add(x * -alpha, other),
        "addcmul": lambda x, tensor1, tensor2, value=1: x + tensor1 * value * tensor2,
        "addcdiv": lambda x, tensor1, tensor2, value=1: x + tensor1 * value / tensor2,
        "logit": lambda x: np.log(x / (1 - x)),
        "logit_backward": lambda grad_output, x: np.where((x < 0) | (x > 1), np.nan, grad_output / (x * (1 - x))),
        "xlogy": lambda x, other: np.where((x == 0) & ~np.isnan(other), 0, x * np.log(other)),
        "native_dropout_backward": lambda grad_output, mask, scale: grad_output * mask * scale,
    },
    **_ROUNDING,
)
