"""Casts, ranges of numbers, and the ops that only compare, which need nothing but flushed inputs."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch.utils._python_dispatch import _disable_current_modes

from fpsim.array.containers import Array
from fpsim.errors import UnsupportedError
from fpsim.torch.reproducing import elementary
from fpsim.torch.reproducing.calls import Call
from fpsim.torch.reproducing.primitives.casts import cast, flushed, from_host, spared, spared_if_0d
from fpsim.torch.reproducing.primitives.floats import FIELDS, Tensor
from fpsim.torch.reproducing.primitives.ways import for_sorting
from fpsim.torch.reproducing.rules.table import tensor_rule
from fpsim.torch.schemas import names, tensors_in

# A device without subnormal numbers takes them as zero here, and each device has its own maximum of -0 and +0.
COMPARING = names("""
    eq ne lt le gt ge equal isin all any count_nonzero nonzero nonzero_static logical_and logical_or logical_xor
    logical_not abs sign sgn floor ceil trunc frac frexp relu threshold threshold_backward hardtanh hardtanh_backward
    hardshrink hardshrink_backward softshrink_backward clamp clamp_min clamp_max maximum minimum fmax fmin amax amin
    aminmax heaviside searchsorted bucketize _unique _unique2 unique_dim unique_consecutive unique_dim_consecutive
    nextafter
""")
# PyTorch's kernels for these differ at NaN or at the bounds, on Apple's GPUs and between a CPU's own loops.
_SPELLED_OUT: dict[str, Callable[..., Tensor]] = {
    "relu": lambda x: x.clamp_min(0),
    "threshold": lambda x, bound, value: torch.where(x <= bound, value, x),
    "threshold_backward": lambda grad, x, bound: torch.where(x <= bound, 0, grad),
    "hardtanh_backward": lambda grad, x, low, high: torch.where((x <= low) | (x >= high), 0, grad),
    **dict.fromkeys(("hardshrink_backward", "softshrink_backward"), lambda g, x, b: torch.where(x.abs() <= b, 0, g)),
    **dict.fromkeys(("sign", "sgn"), lambda x: x.nan_to_num(0.0).sign()),
}


def compare(call: Call) -> Any:
    """A number meets 16-bit data in that format, as it does on a CPU."""
    tensors = tensors_in(list(call.given.values()))
    if any(x.is_complex() for x in tensors) and call.op.name not in ("eq", "ne", "equal"):
        raise UnsupportedError("there is no rule for complex numbers")
    if "unique" in call.op.name and not call.op.outs:
        return tuple(each.to(call.device) for each in call.natively(self=for_sorting(flushed(call.args[0]))))
    dtype = next((x.dtype for x in tensors if x.is_floating_point()), None)
    if dtype is None:
        return call.natively()
    changed = {}
    for name, value in call.given.items():
        if isinstance(value, float):
            number = spared(value, dtype)
            changed[name] = number if dtype in FIELDS else torch.tensor(number, device="cpu").to(dtype).item()
        elif torch.is_tensor(value) and value.is_floating_point() and name not in call.op.outs:
            changed[name] = value.copy_(flushed(value)) if name in call.op.targets else flushed(spared_if_0d(value))
    if (function := _SPELLED_OUT.get(call.op.name)) and all(x.dtype == dtype for x in tensors):
        return call.returning(
            [function(*(x for name, x in (call.given | changed).items() if name not in call.op.outs))]
        )
    return call.natively(**changed)


def to_copy(call: Call) -> Tensor:
    x, dtype = call.args[0], call.given["dtype"]
    if dtype in (None, x.dtype):
        return call.natively()
    converted = _cast_for(x, dtype, call.given["device"] or x.device)
    return converted if call.kwargs.keys() == {"dtype"} else call.natively(self=converted, non_blocking=False)


def copy(call: Call) -> Tensor:
    target, source = call.args[:2]
    if not torch.is_tensor(source) or source.dtype == target.dtype:
        return call.natively()
    return call.natively(src=_cast_for(source, target.dtype, target.device), non_blocking=False)


def _cast_for(x: Tensor, dtype: torch.dtype, device: torch.device) -> Tensor:
    """The device that x is leaving may have no float64. The result is a temporary, so a copy of it must block."""
    x = x.to(device) if dtype in (torch.float64, torch.complex128) else x
    if not dtype.is_complex:
        return cast(x.real if x.is_complex() and dtype != torch.bool else x, dtype)
    if x.is_complex():
        return torch.view_as_complex(cast(torch.view_as_real(x), dtype.to_real()))
    return cast(x, dtype.to_real()).to(dtype)


@tensor_rule("signbit")
def _signbit(x: Tensor) -> Tensor:
    """A NaN's sign is the device's choice, so it counts as positive."""
    return x.signbit() & (x == x)


@tensor_rule("copysign", ignores="x")
def _copysign(other: Any, call: Any = None) -> Tensor:
    return call.natively(other=other.nan_to_num(0.0) if torch.is_tensor(other) else other)


def on_host(function: Callable[..., Tensor], *arrays: Array) -> Array:
    """An elementary function of NumPy's float64 arrays. NumPy's own differ between machines."""
    with _disable_current_modes():
        values = function(*(from_host(each, torch.float64, torch.device("cpu")) for each in arrays))
        return np.asarray(values.numpy())


def _ranged(call: Call, values: Any) -> Tensor:
    """A range is worked out in float64 on the host, as a CPU does it."""
    out = call.given["out"]
    if out.is_complex():
        raise UnsupportedError("there is no rule for complex numbers")
    if not out.is_floating_point():
        return torch.from_numpy(values.astype(np.int64)).to(out.device, out.dtype)
    return from_host(values, out.dtype, out.device).to(out.dtype)


@tensor_rule("arange range")
def _arange(end: Any, start: Any = 0, step: Any = 1, call: Any = None) -> Tensor:
    out = call.natively()
    return (
        _ranged(call, start + np.arange(out.numel()) * float(step)).view(out.shape) if out.is_floating_point() else out
    )


@tensor_rule("linspace logspace")
def _linspace(start: Any, end: Any, steps: int, base: float | None = None, call: Any = None) -> Tensor:
    """Each half counts from its own end. With a base, those numbers are exponents."""
    is_whole = not call.natively().is_floating_point() and base is None
    first, last = (int(each.real) if is_whole else float(each.real) for each in (start, end))
    places = np.arange(steps)
    step = (last - first) / max(steps - 1, 1)
    with np.errstate(all="ignore"):
        values = np.where(places < max(steps // 2, 1), first + step * places, last - step * places[::-1])
        return _ranged(call, values if base is None else on_host(elementary.pow, np.full(steps, base), values))
