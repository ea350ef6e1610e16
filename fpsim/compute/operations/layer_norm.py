"""Layer normalisation and RMS normalisation, over the last axis."""

from __future__ import annotations

from typing import Any

from fpsim.compute.operations.base import Shape
from fpsim.compute.operations.program import Program, check_fits
from fpsim.errors import InputError, real_number


def _normalised(x: Any, weight: Any, bias: Any, eps: float) -> Any:
    """x over its root mean square, scaled and shifted."""
    y = x * ((x * x).mean(-1, keepdims=True) + eps).rsqrt()
    if weight is not None:
        y = y * weight
    return y if bias is None else y + bias


class LayerNorm(Program):
    name = "layer_norm"
    vector_inputs = (1, 2)

    @staticmethod
    def program(x: Any, weight: Any = None, bias: Any = None, *, eps: float = 1e-5) -> Any:
        return _normalised(x - x.mean(-1, keepdims=True), weight, bias, eps)

    @classmethod
    def check(cls, x: Shape, weight: Shape | None, bias: Shape | None, *, eps: Any) -> dict[str, Any]:
        if not x:
            raise InputError(f"{cls.name} needs an array, not a single number")
        check_fits(f"for x of shape {x}, the weight", weight, x[-1:])
        check_fits(f"for x of shape {x}, the bias", bias, x[-1:])
        return {"eps": real_number("eps", eps, low=0)}

    @classmethod
    def result_shape(cls, x: Shape, weight: Shape | None, bias: Shape | None, *, eps: float) -> Shape:
        return x


class RmsNorm(LayerNorm):
    name = "rms_norm"

    @staticmethod
    def program(x: Any, weight: Any = None, bias: Any = None, *, eps: float = 1e-5) -> Any:
        return _normalised(x, weight, bias, eps)
