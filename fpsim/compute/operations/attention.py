"""Scaled dot-product attention, softmax(q @ k.T x scale + mask) @ v, as PyTorch defines it."""

from __future__ import annotations

import math
from typing import Any

import numpy as np

from fpsim import limits
from fpsim.array.containers import Array
from fpsim.array.elementwise import broadcast_shape
from fpsim.array.intake.foreign_arrays import as_source, integer_array
from fpsim.compute.operations.base import SWEEP_SIDE, Shape
from fpsim.compute.operations.dot_product import check_size
from fpsim.compute.operations.program import Program, row_blocks
from fpsim.compute.operations.softmax import softmax
from fpsim.errors import InputError, quoted, real_number

# In a sweep, a head has the width that is usual in transformers.
_SWEEP_HEAD = 64


def _checked_mask(mask: Any, scores: Shape) -> Array:
    """A private copy of a mask: booleans that are true where a key takes part, or numbers to add to the scores."""
    whole = integer_array(mask)
    if whole is not None and whole.dtype != bool:
        raise InputError("a mask of integers could mean either: give booleans to choose keys, or floats to add")
    values = np.array(as_source(mask).values) if whole is None else whole
    if broadcast_shape(values.shape, scores) != scores:
        raise InputError(f"the mask has shape {values.shape}, which does not fit scores of shape {scores}")
    return values


def _attended(q: Any, k: Any, v: Any, seen: Any, mask: Any, scale: Any) -> Any:
    """The outputs of some queries. `seen` marks the keys that causality lets each of them see."""
    scores = (q @ k.mT) * scale
    if mask is not None and mask.dtype == bool:
        seen = seen & mask
    elif mask is not None:
        seen = seen & (mask != -np.inf)
        scores = scores + np.where(seen, mask, 0)
    if seen.all():
        return softmax(scores, -1) @ v
    # A query that sees no key gets zeros, as in PyTorch.
    sees_any = np.atleast_1d(seen).any(-1, keepdims=True)
    weights = softmax(np.where(seen, scores, -np.inf), -1)
    return np.where(sees_any, weights, 0) @ v


class Attention(Program):
    name = "attention"
    matrix_inputs = (0, 1, 2)

    @staticmethod
    def program(q: Any, k: Any, v: Any, *, mask: Any = None, causal: bool = False, scale: Any = None) -> Any:
        batch, queries, keys = broadcast_shape(q.shape[:-2], k.shape[:-2]), q.shape[-2], k.shape[-2]

        def block(rows: slice) -> Any:
            seen = np.arange(keys) <= np.arange(queries)[rows, None] if causal else np.True_
            own_rows = mask is not None and mask.ndim > 1 and mask.shape[-2] > 1
            return _attended(q[..., rows, :], k, v, seen, mask[..., rows, :] if own_rows else mask, scale)

        return q.in_blocks(block, row_blocks(queries, math.prod(batch) * keys, k.size), axis=-2)

    @classmethod
    def input_shapes(cls, n: int) -> list[Shape]:
        """n keys and values."""
        return [(SWEEP_SIDE, _SWEEP_HEAD), (n, _SWEEP_HEAD), (n, _SWEEP_HEAD)]

    @classmethod
    def check(cls, q: Shape, k: Shape, v: Shape, *, mask: Any, causal: Any, scale: Any) -> dict[str, Any]:
        if min(len(q), len(k), len(v)) < 2 or q[-1] != k[-1] or k[-2] != v[-2] or 0 in k[-2:]:
            wanted = "q of shape (..., L, E), k of shape (..., S, E) and v of shape (..., S, Ev)"
            raise InputError(f"attention takes {wanted}, not {q}, {k} and {v}")
        if not isinstance(causal, bool | np.bool_):
            raise InputError(f"causal must be True or False, not {quoted(causal)}")
        scores = (*broadcast_shape(q[:-2], k[:-2]), q[-2], k[-2])
        return {
            "mask": None if mask is None else _checked_mask(mask, scores),
            "causal": bool(causal),
            "scale": 1 / math.sqrt(q[-1]) if scale is None else real_number("scale", scale),
        }

    @classmethod
    def result_shape(cls, q: Shape, k: Shape, v: Shape, **options: Any) -> Shape:
        shape = (*broadcast_shape(q[:-2], k[:-2], v[:-2]), q[-2], v[-1])
        check_size(math.prod(shape), k[-2])
        scores = math.prod(broadcast_shape(q[:-2], k[:-2])) * q[-2] * k[-2]
        limits.check("multiplications in a product", scores * q[-1], limits.MATRIX_PRODUCTS)
        return shape
