"""What each of JAX's primitives does to simulated arrays. A rule takes a `Step` and the operands.

To add a primitive, write it in NumPy's style and list it in `ROUNDING`, or in `EXACT` if it cannot round. One that only
moves elements needs no rule: list it in `_MOVES`.
"""

from __future__ import annotations

import math
import operator
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import jax.numpy as jnp
import numpy as np

from fpsim.array.containers import Array
from fpsim.ieee.formats import Format
from fpsim.jax import windows
from fpsim.jax.jaxprs import bind, is_float
from fpsim.jax.scatter_rows import ScatterRows
from fpsim.jax.steps import Step
from fpsim.jax.tracing import is_key

Rule = Callable[..., Any]
_EXPANDED_STEPS = 6


def _values(x: Any) -> Array:
    """A simulated array's numbers, for a choice that rounding has no say in."""
    return np.asarray(x if isinstance(x, np.ndarray | np.generic) else x.parts[0])


# Moving and choosing


def stacked(rows: Sequence[Any]) -> Any:
    return jnp.stack(rows) if is_key(rows[0]) else np.stack(rows)


def where_leading(condition: Array, a: Any, b: Any) -> Any:
    """`where`, for a condition along the first axes."""
    condition = condition.reshape(condition.shape + (1,) * (a.ndim - condition.ndim))
    return (jnp if is_key(a) else np).where(condition, a, b)


def _move(step: Step, *operands: Any) -> Any:
    """Number the floats from 1, let JAX move those numbers, and pick by them. A gather fills with number 0."""
    fill = step.equation.params.get("fill_value")
    pool, numbered = [step.floats(np.array([np.nan if fill is None else fill], np.float64))], []
    for operand, atom in zip(operands, step.equation.invars, strict=True):
        if is_float(atom.aval.dtype):
            first = sum(each.size for each in pool)
            pool.append(operand.ravel())
            operand = np.arange(first, first + operand.size, dtype=np.int32).reshape(operand.shape)
        numbered.append(operand)
    elements = np.concatenate(pool)
    changed = {} if fill is None else {"fill_value": 0}
    results = [elements[np.asarray(numbers)] for numbers in bind(step.equation, numbered, **changed)]
    return results if step.equation.primitive.multiple_results else results[0]


def _broadcast(step: Step, x: Any) -> Any:
    sizes = dict(zip(step["broadcast_dimensions"], x.shape, strict=True))
    return np.broadcast_to(x.reshape([sizes.get(axis, 1) for axis in range(len(step.shape))]), step.shape)


def _reshape(step: Step, x: Any) -> Any:
    axes = step.equation.params.get("dimensions") if step.name == "reshape" else None
    return (x if axes is None else x.transpose(axes)).reshape(step.shape)


def _slice(step: Step, x: Any) -> Any:
    return x[tuple(map(slice, step["start_indices"], step["limit_indices"], step["strides"] or (1,) * x.ndim))]


def _dynamic_slice(step: Step, x: Any, *starts: Array) -> Any:
    first = np.clip(np.array(starts, np.int64), 0, np.subtract(x.shape, step.shape))
    return x[tuple(map(slice, first, first + step.shape))]


def _select(step: Step, which: Array, *cases: Any) -> Any:
    result = cases[0]
    for number, case in enumerate(cases[1:], 1):
        result = np.where(which >= number, case, result)
    return result


def _rows(x: Any, axes: Sequence[int]) -> Any:
    """These axes as one, which comes last."""
    x = np.moveaxis(x, axes, range(x.ndim - len(axes), x.ndim))
    kept = x.shape[: x.ndim - len(axes)]
    return x.reshape(*kept, math.prod(x.shape[len(kept) :]))


def _extreme(step: Step, x: Any) -> Any:
    """By a choice of element, since the gradient then looks for the one that equals the result."""
    rows, largest = _rows(x, step["axes"]), step.name == "reduce_max"
    if not rows.size:
        return step.floats(np.full(step.shape, -np.inf if largest else np.inf))
    return np.take_along_axis(rows, (rows.argmax if largest else rows.argmin)(-1, keepdims=True), -1)[..., 0]


def _sorting_order(keys: Sequence[Any]) -> Array:
    """Along the last axis, with the first key foremost. Neighbours that rounding could swap are a choice."""
    order = np.lexsort([_values(key) for key in reversed(keys)])
    if isinstance(keys[0], np.ndarray) or order.shape[-1] < 2:
        return np.asarray(order)
    ranked = np.take_along_axis(keys[0], order, -1)
    swaps = (ranked[..., :-1] > ranked[..., 1:]) | ~(ranked[..., 1:] >= ranked[..., :-1])
    swaps &= ~np.isnan(ranked[..., 1:])
    swaps[..., 1:] &= ~swaps[..., :-1]
    moves = np.zeros(order.shape, np.intp)
    moves[..., :-1] += swaps
    moves[..., 1:] -= swaps
    return np.take_along_axis(order, np.arange(order.shape[-1]) + moves, -1)


def _sort(step: Step, *operands: Any) -> list[Any]:
    axis = step["dimension"]
    order = _sorting_order([np.moveaxis(key, axis, -1) for key in operands[: step["num_keys"]]])
    return [np.take_along_axis(x, np.moveaxis(order, -1, axis), axis) for x in operands]


def _top_k(step: Step, x: Any) -> list[Any]:
    axis = step.equation.params.get("axis", -1)
    order = np.moveaxis(_sorting_order([-np.moveaxis(x, axis, -1)])[..., : step["k"]], -1, axis)
    return [np.take_along_axis(x, order, axis), order.astype(np.int32)]


def _round(step: Step, x: Any) -> Any:
    nearest, values = np.rint(x), _values(x)
    if step["rounding_method"].name == "TO_NEAREST_EVEN":
        return nearest
    return np.where(np.abs(values) % 1 == 0.5, step.floats(np.trunc(values) + np.sign(values)), nearest)


# Arithmetic


def _function(name: str) -> Rule:
    return lambda step, *operands: step.like.apply(name, *map(step.floats, operands))


def _expanded(name: str) -> Rule:
    """A function that XLA makes of several steps. In a half type it has the noise of so many roundings."""

    def rule(step: Step, x: Any) -> Any:
        result = step.like.apply(name, x)
        for _ in range(_EXPANDED_STEPS):
            result = step.keep(result)
        return result

    return rule


def _convert(step: Step, x: Any) -> Any:
    dtype = step.equation.outvars[0].aval.dtype
    if is_float(dtype):
        return x.copy()
    if dtype == np.bool_:
        return np.asarray(x != 0)
    ends = jnp.iinfo(dtype)
    whole = np.nan_to_num(_values(np.trunc(x)).astype(np.float64))
    return np.where(whole >= ends.max, np.array(ends.max, dtype), np.maximum(whole, ends.min).astype(dtype))


def _reduce_precision(step: Step, x: Any) -> Any:
    own = jnp.finfo(step.equation.outvars[0].aval.dtype)
    return x.kept(Format(min(step["exponent_bits"], own.nexp), min(step["mantissa_bits"], own.nmant)))


def _integer_power(step: Step, x: Any) -> Any:
    """By squaring, as JAX does."""
    exponent, result = abs(step["y"]), None
    while exponent:
        if exponent % 2:
            result = x if result is None else step.keep(result) * x
        exponent //= 2
        x = step.keep(x * x) if exponent else x
    result = step.floats(np.ones(x.shape)) if result is None else result
    return 1 / step.keep(result) if step["y"] < 0 else result


def _polynomial(step: Step, x: Any, *coefficients: Any) -> Any:
    total = coefficients[-1]
    for coefficient in reversed(coefficients[:-1]):
        total = step.keep(total).fma(x, coefficient)
    return total


def _remainder(step: Step, x: Any, y: Any) -> Any:
    quotient = x / y
    whole = np.trunc(quotient)
    rest = (-whole).fma(y, x)
    # A quotient that was rounded up to a whole number takes one y too many.
    over = (_values(whole) == _values(quotient)) & (np.sign(_values(rest)) * np.sign(_values(x)) < 0)
    rest = np.where(over, rest + np.copysign(y, x), rest) if over.any() else rest
    return np.where(np.isinf(y) & np.isfinite(x), x, rest)


def _next_after(step: Step, x: Any, toward: Any) -> Any:
    start, end = (_values(each).astype(step.equation.outvars[0].aval.dtype) for each in (x, toward))
    gap = np.nextafter(start, end).astype(np.float64) - start.astype(np.float64)
    return x + step.floats(np.where(np.isfinite(gap), gap, 0.0))


def _log_add_exp(step: Step, a: Any, b: Any) -> Any:
    rest = step.keep(np.log1p(step.keep(np.exp(-abs(step.keep(a - b))))))
    return np.where(np.isinf(a) & (a == b), a, step.keep(np.maximum(a, b) + rest))


def _exp2(step: Step, x: Any) -> Any:
    """As JAX does it, so the error grows with x."""
    return np.exp(step.keep(step.keep(step.floats(np.float64(math.log(2)))) * x))


def _running(join: Rule | None) -> Rule:
    def rule(step: Step, x: Any) -> Any:
        way = slice(None, None, -1 if step["reverse"] else 1)
        rows = np.moveaxis(x, step["axis"], -1)[..., way]
        rows = step.cumsum(rows) if join is None else step.running(rows, partial(join, step))
        return np.moveaxis(rows[..., way], -1, step["axis"])

    return rule


def _kept_product(step: Step, a: Any, b: Any) -> Any:
    return step.keep(a * b)


def _product(step: Step, x: Any) -> Any:
    rows = _rows(x, step["axes"])
    while (half := rows.shape[-1] // 2) > 0:
        rows = np.concatenate([step.keep(rows[..., :half] * rows[..., half : 2 * half]), rows[..., 2 * half :]], -1)
    return rows[..., 0] if rows.size else step.floats(np.ones(step.shape))


def _dot(step: Step, a: Any, b: Any) -> Any:
    factors = []
    for x, summed, batch in zip((a, b), *step["dimension_numbers"], strict=True):
        free = [axis for axis in range(x.ndim) if axis not in (*summed, *batch)]
        sizes = [math.prod(x.shape[axis] for axis in axes) for axes in (batch, free, summed)]
        factors.append(step.floats(x).transpose([*batch, *free, *summed]).reshape(sizes[not batch :]))
    return (factors[0] @ factors[1].mT).reshape(step.shape)


# Scatters


def _flat_scatter(step: Step, operand: Any, indices: Array, updates: Any) -> tuple[ScatterRows, Any, Array, Any]:
    """A scatter's form, and as flat arrays its table, its terms' places and its terms."""
    form = ScatterRows(step.equation)
    places = form.rows(indices.astype(np.int64), np)[:, None] * form.width + np.arange(form.width)
    return form, form.table(operand).ravel(), places.ravel(), form.terms(updates).ravel()


def _scatter_add(step: Step, *operands: Any) -> Any:
    form, table, places, terms = _flat_scatter(step, *operands)
    return form.restored(step.added_at(table, places, -terms if step.name == "scatter-sub" else terms))


def _scatter_by(join: Callable[[Step, Any, Any], Any]) -> Rule:
    """In each turn, every destination takes its next term."""

    def rule(step: Step, *operands: Any) -> Any:
        form, table, places, terms = _flat_scatter(step, *operands)
        table, waiting = table.copy(), step.arrival_order(len(places))
        waiting = waiting[places[waiting] < table.size]
        waiting = waiting[np.argsort(places[waiting], kind="stable")]
        _, due, counts = np.unique(places[waiting], return_index=True, return_counts=True)
        if step.name == "scatter":  # Only the last term matters.
            due, counts = due + counts - 1, np.ones_like(counts)
        while len(due):
            table[places[waiting[due]]] = join(step, table[places[waiting[due]]], terms[waiting[due]])
            due, counts = due[counts > 1] + 1, counts[counts > 1] - 1
        return form.restored(table)

    return rule


def _compare(compare: Callable[[Any, Any], Any]) -> Rule:
    return lambda step, a, b: np.asarray(compare(a, b))


def _sorts_before(a: Any, b: Any) -> Any:
    return (a < b) | (np.isnan(b) & ~np.isnan(a))


def _simply(function: Callable[..., Any]) -> Rule:
    return lambda step, *operands: function(*operands)


# JAX computes these itself, where they make floats from no float.
FROM_INTEGERS = ("iota", "convert_element_type", "bitcast_convert_type", "empty", "empty2")
_MOVES = ("gather", "dynamic_update_slice", "pad", "split", "stack", "unstack", "tile")
_FUNCTIONS = (
    "add sub mul div pow sqrt rsqrt cbrt exp log log2 log1p sin cos tan atan atan2 "  # noqa: SIM905
    "sinh cosh tanh erf erfc lgamma digamma".split()
)
# One operand's elements, rearranged.
VIEWS: dict[str, Rule] = {
    "broadcast_in_dim": _broadcast,
    "reshape": _reshape,
    "squeeze": _reshape,
    "slice": _slice,
    "transpose": lambda step, x: x.transpose(step["permutation"]),
    "rev": lambda step, x: np.flip(x, step["dimensions"]),
    "neg": _simply(operator.neg),
}
EXACT: dict[str, Rule] = {
    **dict.fromkeys(_MOVES, _move),
    "concatenate": lambda step, *operands: np.concatenate(operands, step["dimension"]),
    "dynamic_slice": _dynamic_slice,
    "select_n": _select,
    **{name: _compare(getattr(operator, name)) for name in ("lt", "le", "gt", "ge", "eq", "ne")},
    "lt_to": _compare(_sorts_before),
    "le_to": _compare(lambda a, b: ~_sorts_before(b, a)),
    "eq_to": _compare(lambda a, b: (a == b) | (np.isnan(a) & np.isnan(b))),
    "tie": lambda step, _, x: x,
    "is_finite": lambda step, x: np.asarray(np.isfinite(x)),
    **{name: _simply(getattr(np, name)) for name in ("abs", "sign", "floor", "ceil")},
    "round": _round,
    "max": _simply(np.maximum),
    "min": _simply(np.minimum),
    "clamp": lambda step, low, x, high: np.minimum(np.maximum(x, low), high),
    "reduce_max": _extreme,
    "reduce_min": _extreme,
    "argmax": lambda step, x: np.asarray(x.argmax(step["axes"][0]), step["index_dtype"]),
    "argmin": lambda step, x: np.asarray(x.argmin(step["axes"][0]), step["index_dtype"]),
    "cummax": _running(_simply(np.maximum)),
    "cummin": _running(_simply(np.minimum)),
    "sort": _sort,
    "top_k": _top_k,
    "reduce_window_max": windows.window_extreme,
    "reduce_window_min": windows.window_extreme,
    "select_and_gather_add": windows.pooled_tangent,
    "scatter": _scatter_by(lambda step, old, new: new),
    "scatter-max": _scatter_by(_simply(np.maximum)),
    "scatter-min": _scatter_by(_simply(np.minimum)),
}
ROUNDING: dict[str, Rule] = {
    **{name: _function(name) for name in _FUNCTIONS},
    **{name: _expanded(name) for name in ("asin", "acos", "asinh", "acosh", "atanh", "expm1")},
    "add_any": _function("add"),
    "exp2": _exp2,
    "erf_inv": _function("erfinv"),
    **dict.fromkeys(("fma", "fmuladd"), _function("fma")),
    "polynomial": _polynomial,
    "one_minus_square": lambda step, x: step.keep(1 + x) * step.keep(1 - x),
    "square": lambda step, x: x * x,
    "logistic": lambda step, x: 1 / step.keep(1 + step.keep(np.exp(-x))),
    "integer_pow": _integer_power,
    "rem": _remainder,
    "nextafter": _next_after,
    "convert_element_type": _convert,
    "reduce_precision": _reduce_precision,
    "reduce_sum": lambda step, x: step.sum(x, tuple(step["axes"])),
    "reduce_prod": _product,
    "cumsum": _running(None),
    "cumprod": _running(_kept_product),
    "cumlogsumexp": _running(_log_add_exp),
    "dot_general": _dot,
    "conv_general_dilated": windows.convolution,
    "reduce_window_sum": windows.window_sum,
    "select_and_scatter_add": windows.pooling_gradient,
    "scatter-add": _scatter_add,
    "scatter-sub": _scatter_add,
    "scatter-mul": _scatter_by(_kept_product),
}
