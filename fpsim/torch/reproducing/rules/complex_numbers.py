"""The complex arithmetic of rotary embeddings and their gradients, on the real and imaginary parts."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np
import torch

from fpsim.errors import UnsupportedError
from fpsim.torch.lowering.reductions import axes
from fpsim.torch.reproducing.calls import Call
from fpsim.torch.reproducing.device_array import DeviceArray
from fpsim.torch.reproducing.primitives.floats import FIELDS, Tensor
from fpsim.torch.reproducing.rules.formulas import hypot
from fpsim.torch.schemas import tensors_in

Parts = tuple[Any, ...]


def _times(x: Parts, y: Parts) -> Parts:
    return x[0] * y[0] - x[1] * y[1], x[0] * y[1] + x[1] * y[0]


def _added(sign: int, x: Parts, other: Parts, alpha: Parts) -> Parts:
    scaled = other if alpha[0] == 1 and alpha[1] == 0 else _times(other, alpha)
    return tuple(a + b * sign for a, b in zip(x, scaled, strict=True))


def _direction(x: Parts) -> Parts:
    size = hypot(*x)
    return tuple(np.where(size == 0, 0, part / size) for part in x)


# Each takes the parts of `self`, `other` and `alpha`, as far as the op has them, and then its other arguments by name.
IN_PARTS: dict[str, Callable[..., Parts]] = {
    "mul": lambda x, other, **_: _times(x, other),
    "add": lambda *operands, **_: _added(1, *operands),
    "sub": lambda *operands, **_: _added(-1, *operands),
    "sum": lambda x, dim=None, keepdim=False, **_: tuple(part.sum(axes(part, dim), keepdims=keepdim) for part in x),
    "abs": lambda x, **_: (hypot(*x),),
    "sgn": lambda x, **_: _direction(x),
}


def or_in_parts(run: Callable[[Call], Tensor], call: Call) -> Tensor:
    """The op's own rule goes first, so that real numbers pay for no test."""
    try:
        return run(call)
    except UnsupportedError:
        given = list(call.given.values())
        if not any(x.is_complex() for x in tensors_in(given)) and not any(isinstance(x, complex) for x in given):
            raise
    (meta,) = tensors_in(call.on_meta())
    if (dtype := meta.dtype.to_real()) not in FIELDS:
        raise UnsupportedError("there is no rule for complex numbers of 16-bit parts")
    options = dict(call.given)
    operands = [options.pop(name) for name in ("self", "other", "alpha") if name in options]
    if not all(x.numel() for x in tensors_in(operands)):
        return call.natively()
    parts = IN_PARTS[call.op.name](*(_parts(x, dtype, call.device) for x in operands), **options)
    values = parts[0].tensor if len(parts) == 1 else torch.complex(*(part.tensor for part in parts))
    return call.returning([torch.empty_like(meta, device=call.device).copy_(values)])


def _parts(x: Any, dtype: torch.dtype, device: torch.device) -> Parts:
    if not torch.is_tensor(x):
        pair = [torch.tensor(part, dtype=dtype, device="cpu") for part in (x.real, x.imag)]
    else:
        pair = [x.real, x.imag] if x.is_complex() else [x, torch.zeros_like(x)]
    return tuple(DeviceArray.of(part, dtype, device) for part in pair)
