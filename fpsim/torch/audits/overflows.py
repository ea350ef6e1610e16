"""Whether a call made an infinity or a NaN, with the likely cause and a fix.

One that only passes through does not count, whether it is an attention mask's -inf or an earlier overflow.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import NamedTuple

import torch

from fpsim.torch.audits.float_results import FloatResult, Piece

# These have a pole or a limited domain, so a zero or a negative input is the likelier cause.
_POLES = frozenset(("div", "reciprocal", "rsqrt", "log", "log2", "log10", "log1p", "addcdiv", "pow"))
_POLE = "a division by zero, or the log of zero", "add an epsilon that the format can hold, or clamp the input"
_INVALID = (
    "finite inputs gave NaN, as 0/0, the root or log of a negative number, or an overflow on the way does",
    "add an epsilon that the format can hold, clamp the input, or run this module in float32",
)
_GIVEN_NAN = "an input was NaN already, and no captured arithmetic made it", "check the data and the weights"
_GIVEN_INFINITY = (
    "an infinite input met a zero or another infinity, as when a mask hides a whole row",
    "leave one element of each row unmasked, and apply a mask by choosing, not by multiplying",
)


class NonFinite(NamedTuple):
    """How many results are infinite or NaN, the first of them, and what to do. Smaller inputs cure one `of_size`."""

    cause: str
    fix: str
    value: float
    elements: int
    of_size: bool


def _reached(piece: Piece, test: Callable[[torch.Tensor], torch.Tensor]) -> torch.Tensor:
    """The results that may depend on an input element that passes the test."""
    reached = torch.zeros(piece.got.shape, dtype=torch.bool)
    for x in piece.inputs:
        reached = reached | (test(x) if piece.elementwise else test(x).any())
    return reached


def _too_large(result: FloatResult, backward: bool) -> tuple[str, str]:
    dtype = result.tensor.dtype
    cause = f"a value passed {torch.finfo(dtype).max:.6g}, the largest that {result.format} holds"
    if dtype != torch.float16:
        return cause, "run this module in a wider format, or scale its inputs down"
    smaller = "let torch.amp.GradScaler choose the loss scale" if backward else "scale its inputs down"
    return cause, f"run this module in bfloat16 or float32, or {smaller}"


def _made(result: FloatResult, piece: Piece, backward: bool, explained: bool) -> NonFinite | None:
    got = piece.got
    # A mask may hold its format's lowest value, which any negative score takes to -inf.
    infinite = got.isinf() & ~(_reached(piece, lambda x: x == torch.finfo(x.dtype).min) & (got < 0))
    inherited, nan = _reached(piece, lambda x: ~x.isfinite()), got.isnan()
    overflowed, invalid = infinite & ~inherited, nan & ~inherited
    doubtful = not piece.elementwise and infinite.any()
    exact = piece.exact(0) if overflowed.any() or invalid.any() or doubtful else None
    if exact is not None:
        # One row of a product can overflow while another inherits.
        overflowed |= infinite & exact.isfinite() & (exact.abs() > torch.finfo(result.tensor.dtype).max)

    if overflowed.any():
        at_zero = _reached(piece, lambda x: x == 0) & overflowed & (True if exact is None else ~exact.isfinite())
        is_pole = result.name in _POLES and bool(at_zero.any())
        made, advice, of_size = overflowed, _POLE if is_pole else _too_large(result, backward), not is_pole
    elif invalid.any():
        on_the_way = got.dtype == torch.float16 if exact is None else bool(exact[invalid].isfinite().all())
        made, advice, of_size = invalid, _INVALID, on_the_way
    elif nan.any() and not explained:
        made, advice, of_size = nan, _GIVEN_NAN if _reached(piece, torch.isnan).any() else _GIVEN_INFINITY, False
    else:
        return None
    return NonFinite(*advice, float(got[made][0]), int((made | invalid).sum()), of_size)


def overflow_in(result: FloatResult, *, backward: bool, explained: bool) -> NonFinite | None:
    """The new infinities or NaNs in a result. Those among the inputs are `explained` if an overflow made them."""
    if math.isfinite(result.mass):
        return None
    pieces = (piece for piece in result.pieces(True) if not piece.got.isfinite().all())
    found = [made for piece in pieces if (made := _made(result, piece, backward, explained))]
    if not found:
        return None
    return min(found, key=lambda made: made.of_size)._replace(elements=sum(made.elements for made in found))
