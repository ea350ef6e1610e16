"""Formulas for ops that the lowering table lacks, and for a few whose rule there is slow or reads values."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

import numpy as np
import torch

from fpsim.errors import UnsupportedError
from fpsim.torch.lowering.cuts import except_dim
from fpsim.torch.lowering.reductions import axes
from fpsim.torch.lowering.table import RULES
from fpsim.torch.reproducing import elementary
from fpsim.torch.reproducing.composites import attention
from fpsim.torch.reproducing.primitives import division, sums
from fpsim.torch.reproducing.primitives.floats import FIELDS, Tensor, exponent_of, flush, power_of_two
from fpsim.torch.reproducing.primitives.products import weighted_sum
from fpsim.torch.reproducing.rules.table import elementwise, formula, require


def _function(name: str) -> Callable[[Any], Any]:
    return lambda x: x.apply(getattr(elementary, name), x)


for _name in "log10 tan sinh cosh asin acos atan asinh acosh atanh erfc erfinv lgamma digamma".split():  # noqa: SIM905
    elementwise(_name)(_function(_name))


def _arrays(x: Any, other: Any) -> tuple[Any, Any]:
    """Two operands, of which one may be a number."""
    return (x, x.lift(other)) if hasattr(x, "lift") else (other.lift(x), other)


@elementwise("atan2")
def _atan2(x: Any, other: Any) -> Any:
    return x.apply(elementary.atan2, x, other)


@elementwise("polygamma")
def _polygamma(x: Any, n: int) -> Any:
    if n > 1:
        raise UnsupportedError("there is no rule past the trigamma function")
    return x.apply(elementary.trigamma if n else elementary.digamma, x)


@elementwise("sub")
def _sub(x: Any, other: Any, alpha: Any = 1) -> Any:
    x, other = _arrays(x, other)
    return x - other * alpha


@elementwise("mul")
def _mul(x: Any, other: Any) -> Any:
    return x * other


@elementwise("xlogy")
def _xlogy(x: Any, other: Any) -> Any:
    return RULES["xlogy"].function(*_arrays(x, other))


@elementwise("lerp")
def _lerp(x: Any, end: Any, weight: Any) -> Any:
    """With one weight for all, only the nearer end's formula is worked out."""
    if hasattr(weight, "lift"):
        return RULES["lerp"].function(x, end, weight)
    return x + (end - x) * weight if abs(weight) < 0.5 else end - (end - x) * (1 - weight)


@elementwise("logit")
def _logit(x: Any, eps: float | None) -> Any:
    return RULES["logit"].function(x if eps is None else np.clip(x, eps, 1 - eps))


@elementwise("logit_backward")
def _logit_backward(grad_output: Any, x: Any, eps: float | None) -> Any:
    slope = RULES["logit_backward"].function(grad_output, x)
    return slope if eps is None else np.where((x < eps) | (x > 1 - eps), 0, slope)


@elementwise("hypot")
def hypot(x: Any, other: Any) -> Any:
    """Scaled by a power of two, so that the squares stay in range. An infinity outweighs a NaN."""
    unit = x.apply(_power_near, np.maximum(abs(x), abs(other)))
    a, b = x / unit, other / unit
    return np.where(np.isinf(x) | np.isinf(other), np.inf, np.sqrt(a * a + b * b) * unit)


def _power_near(x: Tensor) -> Tensor:
    reach = FIELDS[x.dtype].bias - 2
    return power_of_two(exponent_of(x).clamp(-reach, reach), x.dtype)


@elementwise("fmod")
def _fmod(x: Any, other: Any) -> Any:
    return x.apply(division.fmod, x, other)


def _wraps(rest: Any, other: Any) -> Any:
    return (rest != 0) & (((rest < 0) & (other > 0)) | ((rest > 0) & (other < 0)))


@elementwise("remainder")
def _remainder(x: Any, other: Any) -> Any:
    x, other = _arrays(x, other)
    rest = _fmod(x, other)
    return np.where(_wraps(rest, other), rest + other, rest)


def _whole(rounding: Callable[[Tensor], Tensor], x: Any) -> Any:
    return x.made(flush(rounding(x.tensor)))


@elementwise("floor_divide")
def _floor_divide(x: Any, other: Any) -> Any:
    """As in Python, the quotient goes with the remainder, so 1 // 0.1 is 9."""
    x, other = _arrays(x, other)
    rest = _fmod(x, other)
    quotient = _whole(torch.round, (x - rest) / other)
    return np.where(other == 0, x / other, np.where(_wraps(rest, other), quotient - 1, quotient))


@elementwise("div")
def _div(x: Any, other: Any, rounding_mode: str | None = None) -> Any:
    if rounding_mode == "floor":
        return _floor_divide(x, other)
    return _whole(torch.trunc, x / other) if rounding_mode else x / other


@elementwise("round")
def _round(x: Any, decimals: int = 0) -> Any:
    scale = float(10 ** abs(decimals))
    if decimals < 0:
        return _whole(torch.round, x / scale) * scale
    return _whole(torch.round, x * scale) / scale if decimals else _whole(torch.round, x)


@elementwise("softshrink")
def _softshrink(x: Any, lambd: float) -> Any:
    return x - np.clip(x, -lambd, lambd)


@formula("prod")
def _prod(x: Any, dim: Any = None, keepdim: bool = False) -> Any:
    return x.reduced(lambda values, axis: sums.halving(values, axis, torch.mul), axes(x, dim), keepdim)


@formula("cumprod", cuts=except_dim)
def _cumprod(x: Any, dim: int) -> Any:
    return x.made(sums.scan(x.tensor, dim, torch.mul)) if x.ndim else x


@formula("logcumsumexp", cuts=except_dim)
def _logcumsumexp(x: Any, dim: int) -> Any:
    def combine(a: Tensor, b: Tensor) -> Tensor:
        return RULES["logaddexp"].function(x.made(a), x.made(b)).tensor

    return x.made(sums.scan(x.tensor, dim, combine)) if x.ndim else x


@formula("_safe_softmax", cuts=except_dim)
def _safe_softmax(x: Any, dim: int) -> Any:
    """A row that is wholly masked gets zeros. Any other has a sum of at least 1."""
    powers = np.exp(x - np.maximum(x.max(axes(x, dim), keepdims=True), torch.finfo(x.dtype).min))
    return powers / np.maximum(powers.sum(axes(x, dim), keepdims=True), 1)


@formula("native_layer_norm", results=(0, 1, 2))
def _layer_norm(x: Any, normalized_shape: Any, weight: Any, bias: Any, eps: float) -> Any:
    """The lowering's steps, with each statistic worked out once."""
    rows = x.reshape(-1, math.prod(normalized_shape))
    mean = rows.mean(-1, keepdims=True)
    centred = rows - mean
    rstd = ((centred * centred).mean(-1, keepdims=True) + eps).rsqrt()
    y = centred * rstd if weight is None else centred * rstd * weight.ravel()
    return y if bias is None else y + bias.ravel(), mean, rstd


@formula("nll_loss_forward nll_loss2d_forward", results=(0, 1))
def _nll_loss(x: Any, target: Any, weight: Any, reduction: int, ignore_index: int) -> Any:
    """A negative class would otherwise count from the end."""
    wrong = target[(target != ignore_index) & ((target < 0) | (target >= x.shape[min(1, x.ndim - 1)]))]
    if wrong.size:
        raise IndexError(f"Target {wrong[0]} is out of bounds.")
    return RULES["nll_loss"].function(x, target.astype(np.int64), weight, reduction, ignore_index)


@formula("binary_cross_entropy")
def _binary_cross_entropy(x: Any, target: Any, weight: Any, reduction: int) -> Any:
    for name, values in (("input", x), ("target", target)):
        require(((values >= 0) & (values <= 1)).all(), f"all elements of {name} should be between 0 and 1")
    return RULES["binary_cross_entropy"].function(x, target, weight, reduction)


@formula("bmm")
def _bmm(x: Any, mat2: Any) -> Any:
    return x.made(weighted_sum(x.held, mat2.held)) if attention.running.weighs_values else x @ mat2
