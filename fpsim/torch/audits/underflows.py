"""Whether a result lost much of its value by being too small for its format.

The loss is weighed against the whole exact result, so a softmax's tail or a few tiny elements do not count. Two things
are weighed element by element, because they are about to be divided by: an optimiser's squares, and an epsilon.
"""

from __future__ import annotations

import math
from typing import NamedTuple

import torch

from fpsim.torch.audits.float_results import FloatResult, Piece, floats_in, in_chunks
from fpsim.torch.audits.loaded_calls import LoadedCall
from fpsim.torch.schemas import base_name

# Float16 values lose this share once they are down to five of their eleven bits.
DAMAGING = 0.01
# An optimiser's step is far coarser anyway, since it is rounded to the last place of a weight.
_DAMAGING_IN_A_STEP = 0.1
_FLOAT16_ROUNDING = 2**-11
_ADDS_EPSILON = ("add", "clamp", "clamp_min")
_KEEP_WEIGHTS_WIDE = "keep the weights, and so the optimiser's state, in float32, and use torch.autocast for speed"


class Loss(NamedTuple):
    """The `share` of a result that underflow took, and what to do about it. `amount` sums the magnitudes lost."""

    cause: str
    fix: str
    share: float
    amount: float = math.inf


def _spacing(dtype: torch.dtype) -> float:
    """The smallest positive value."""
    return float(torch.finfo(dtype).tiny * torch.finfo(dtype).eps)


def _lost(piece: Piece, exact: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
    errors = torch.minimum((piece.got.double() - exact).abs(), exact.abs())
    return torch.where(exact.abs() < torch.finfo(dtype).tiny, errors, 0).nan_to_num(0)


def _fix(result: FloatResult, phase: str) -> str:
    if result.tensor.element_size() == 1:
        return "scale the values up before the cast, or use a wider format"
    if result.tensor.dtype != torch.float16:
        return "scale the values up, work with their logarithms, or use float64"
    if phase == "backward":
        return "scale the loss up, as torch.amp.GradScaler does, or use bfloat16"
    return _KEEP_WEIGHTS_WIDE if phase == "optimizer" else "run this in bfloat16 or float32, or scale the values up"


def _lost_squares(result: FloatResult, whole: bool) -> Loss | None:
    lost, count = 0.0, 0
    for piece in result.pieces(whole):
        if (exact := piece.exact(0)) is not None:
            lost += float((_lost(piece, exact, torch.float16) / exact.abs()).nansum())
            count += int(exact.count_nonzero())
    if lost <= _DAMAGING_IN_A_STEP * count:
        return None
    cause = "the squared gradients are too small for float16, so the steps that divide by their roots are too large"
    return Loss(cause, _KEEP_WEIGHTS_WIDE, lost / count)


def underflow_in(result: FloatResult, phase: str, whole: bool) -> Loss | None:
    """What a result lost, if that is damaging. Its exact values are needed only if it is tiny on average."""
    dtype = result.tensor.dtype
    if phase == "optimizer" and (result.name == "addcmul" or result.argument == "exp_avg_sqs"):
        # In a wider format, the root of what underflows is far below any epsilon.
        return _lost_squares(result, whole) if dtype == torch.float16 else None
    damaging = max(_DAMAGING_IN_A_STEP if phase == "optimizer" else DAMAGING, torch.finfo(dtype).eps)
    if dtype == torch.float64 or not damaging * result.mass < result.tensor.numel() * _spacing(dtype):
        return None
    lost = total = noise = 0.0
    for piece in result.pieces(whole):
        if (exact := piece.exact(0)) is None:
            continue
        here = float(_lost(piece, exact, dtype).sum())
        lost, total = lost + here, total + float(exact.abs().nansum())
        # What is left when terms cancel may be tiny too, but it is no more than the rounding of the inputs.
        if here and (moved := piece.exact(min(torch.finfo(dtype).eps, _FLOAT16_ROUNDING))) is not None:
            noise += float((moved - exact).abs().nansum())
    if lost <= max(damaging * total, noise) or not math.isfinite(total):
        return None
    values = "gradients" if phase == "backward" else "values"
    cause = (
        f"the {values} are too small for {result.format}, which has fewer bits below {torch.finfo(dtype).tiny:.2g}"
        f" and nothing between 0 and {_spacing(dtype):.2g}"
    )
    return Loss(cause, _fix(result, phase), lost / total, lost)


def lost_epsilon(call: LoadedCall, phase: str) -> Loss | None:
    """An epsilon that was to keep results from zero, and did not. The share is that of the results that are zero."""
    epsilon = call.args[1] if len(call.args) > 1 else None
    if not isinstance(epsilon, float) or base_name(call.op) not in _ADDS_EPSILON:
        return None
    results = [x for x in floats_in(call.written) if 0 < epsilon < _spacing(x.dtype)]
    zeros = sum(int((each == 0).sum()) for x in results for each in in_chunks(x))
    if not zeros:
        return None
    dtype = results[0].dtype
    cause = f"the epsilon {epsilon:.3g} is zero in {str(dtype).removeprefix('torch.')}, so it keeps nothing from zero"
    wider = _KEEP_WEIGHTS_WIDE if phase == "optimizer" else "run this in a wider format"
    fix = f"use an epsilon of at least {torch.finfo(dtype).tiny:.1g}, or {wider}"
    return Loss(cause, fix, zeros / sum(x.numel() for x in results))
