"""Activations and their gradients."""

from __future__ import annotations

import math
from typing import Any

import numpy as np

from fpsim.torch.lowering.pointwise import sigmoid
from fpsim.torch.lowering.table import Arguments, lowers, lowers_each

# The tanh form of GELU is x (1 + tanh(slope (x + cubic x^3))) / 2.
_GELU_SLOPE = math.sqrt(2 / math.pi)
_GELU_CUBIC = 0.044715
_SELU_ALPHA = 1.6732632423543772
_SELU_SCALE = 1.0507009873554805


def _gelu_tanh(x: Any) -> Any:
    return np.tanh((x + x * x * x * _GELU_CUBIC) * _GELU_SLOPE)


def _gelu_gate(x: Any, approximate: str) -> Any:
    return (1 + (_gelu_tanh(x) if approximate == "tanh" else (x * math.sqrt(0.5)).erf())) * 0.5


def gelu(x: Any, approximate: str = "none") -> Any:
    return x * _gelu_gate(x, approximate)


def fused_gelu(x: Any, device: str) -> Any:
    """GELU after a product in one kernel. CUDA's has the tanh form, which is all that cuBLAS offers."""
    return gelu(x, "tanh" if device == "cuda" else "none")


def _gelu_backward(grad_output: Any, x: Any, approximate: str) -> Any:
    if approximate == "tanh":
        density = (1 - _gelu_tanh(x) ** 2) * (1 + x * x * (3 * _GELU_CUBIC)) * (_GELU_SLOPE / 2)
    else:
        density = np.exp(x * x * -0.5) * (1 / math.sqrt(2 * math.pi))
    return grad_output * (_gelu_gate(x, approximate) + x * density)


def _silu_backward(grad_output: Any, x: Any) -> Any:
    gate = sigmoid(x)
    return grad_output * gate * (1 + x * (1 - gate))


def log1p_exp(x: Any) -> Any:
    """log(1 + exp(x)), without overflow."""
    return np.maximum(x, 0) + np.log1p(np.exp(-abs(x)))


def _mish_backward(grad_output: Any, x: Any) -> Any:
    gate = np.tanh(log1p_exp(x))
    return grad_output * (gate + x * sigmoid(x) * (1 - gate * gate))


def _elu(x: Any, alpha: Any = 1, scale: Any = 1, input_scale: Any = 1) -> Any:
    return np.where(x > 0, x * scale, np.expm1(np.minimum(x, 0) * input_scale) * (alpha * scale))


def _at_nan(arguments: Arguments, result: int) -> Any:
    """Where x is NaN, scalar code passes the gradient on, and the CPU's vector code gives NaN."""
    return arguments.get("x", arguments.get("self_or_result")).isnan()


@lowers("elu_backward", elementwise=True, nan_reach=_at_nan)
def _elu_backward(
    grad_output: Any, alpha: Any, scale: Any, input_scale: Any, is_result: bool, self_or_result: Any
) -> Any:
    x = self_or_result
    below = x + alpha * scale if is_result else np.exp(np.minimum(x, 0) * input_scale) * (alpha * scale)
    return grad_output * np.where(x <= 0, below * input_scale, scale)


def _hardsigmoid(x: Any) -> Any:
    return np.clip(x + 3, 0, 6) / 6


@lowers("hardswish_backward", elementwise=True, nan_reach=_at_nan)
def _hardswish_backward(grad_output: Any, x: Any) -> Any:
    return np.where(x <= -3, 0, grad_output * np.where(x < 3, x / 3 + 0.5, 1))


def _softplus_backward(grad_output: Any, x: Any, beta: Any, threshold: Any) -> Any:
    return np.where(x * beta > threshold, grad_output, grad_output * sigmoid(x * beta))


lowers_each(
    {
        "gelu": gelu,
        "gelu_backward": _gelu_backward,
        "silu": lambda x: x * sigmoid(x),
        "silu_backward": _silu_backward,
        "mish": lambda x: x * np.tanh(log1p_exp(x)),
        "mish_backward": _mish_backward,
        "elu": _elu,
        "selu": lambda x: _elu(x, _SELU_ALPHA, _SELU_SCALE),
        "celu": lambda x, alpha: _elu(x, alpha, 1, 1 / alpha),
        "hardsigmoid": _hardsigmoid,
        "hardsigmoid_backward": lambda grad_output, x: np.where(abs(x) < 3, grad_output / 6, 0),
        "hardswish": lambda x: x * _hardsigmoid(x),
        "softplus": lambda x, beta, threshold: np.where(x * beta > threshold, x, log1p_exp(x * beta) / beta),
        "softplus_backward": _softplus_backward,
        "log_sigmoid log_sigmoid_forward": lambda x: -log1p_exp(-x),
        "_prelu_kernel": lambda x, weight: np.where(x > 0, x, x * weight),
    },
    elementwise=True,
)
lowers_each(
    {
        "sigmoid_backward": lambda grad_output, output: grad_output * (1 - output) * output,
        "tanh_backward": lambda grad_output, output: grad_output * (1 - output * output),
        "leaky_relu": lambda x, negative_slope: np.where(x > 0, x, x * negative_slope),
        "leaky_relu_backward": lambda grad_output, x, negative_slope: grad_output * np.where(x > 0, 1, negative_slope),
        "log_sigmoid_backward": lambda grad_output, x: grad_output * sigmoid(-x),
    },
    elementwise=True,
    rounds_intermediates=True,
    ignores="self_is_result buffer",
)


@lowers("_prelu_kernel_backward", results=(0, 1))
def _prelu_backward(grad_output: Any, x: Any, weight: Any) -> Any:
    return np.where(x > 0, grad_output, grad_output * weight), np.where(x > 0, 0, grad_output * x)


@lowers("glu", rounds_intermediates=True)
def _glu(x: Any, dim: int) -> Any:
    value, gate = np.split(x, 2, dim)
    return value * sigmoid(gate)


@lowers("glu_backward", rounds_intermediates=True)
def _glu_backward(grad_output: Any, x: Any, dim: int) -> Any:
    value, gate = np.split(x, 2, dim)
    gate = sigmoid(gate)
    return np.concatenate([grad_output * gate, grad_output * value * gate * (1 - gate)], dim)


@lowers("prelu")
def _prelu(x: Any, weight: Any) -> Any:
    """The weights are one for each channel, or one in all."""
    return np.where(x > 0, x, x * weight.reshape(-1, *(1,) * (x.ndim - 2)))
