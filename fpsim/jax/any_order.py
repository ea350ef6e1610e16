"""Forms of the scatters whose results no order of a GPU's threads can change. They need JAX's 64-bit types.

A sum is taken in integers, whose additions do not round. For each destination:

1. Find its largest term, which sets a grid 38 bits below the top of that term's binade.
2. Round each term to the grid, add the integers, and round their sum once to a float.
3. Add that to the destination's present value.

In float64, what the grid missed is added in the same way. This is also the reproducible mode's scatter for PyTorch. A
narrower type counts its present value as a term, and is rounded only once.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import lax

from fpsim.jax.collisions import POOLING, PRODUCT, SET
from fpsim.jax.jaxprs import Equation
from fpsim.jax.scatter_rows import ScatterRows

# A destination's largest term gets this many bits, unless there are so many terms that int64 could overflow.
_GRID_BITS = 38
# Where a term is not finite, the integers count those that could be +infinity in ones, and -infinity in this unit.
_NEGATIVE = 2**32


def _integers_like(x: Any) -> Any:
    return jnp.dtype(f"int{8 * x.dtype.itemsize}")


def _power_of_two(exponent: Any, like: Any) -> Any:
    fields = jnp.finfo(like.dtype)
    return lax.bitcast_convert_type((exponent + (1 - fields.minexp)) << fields.nmant, like.dtype)


def _rounded_to_odd(sums: Any) -> Any:
    """Integers cut to float32's 24 bits, with the last set if any was lost. Rounding that again rounds only once."""
    size = jnp.abs(sums)
    lost = jnp.maximum(64 - 24 - lax.clz(size), 0)
    kept = size >> lost
    return jnp.sign(sums) * ((kept | ((kept << lost) != size)) << lost)


def _sums_on_grid(count: int, rows: Any, terms: Any, to_odd: bool = False) -> tuple[Any, Any]:
    """The sum of each of `count` rows, and what each term lost to the grid. Subnormal terms count as zeros."""
    fields, shape = jnp.finfo(terms.dtype), (count, terms.shape[1])
    bits = min(_GRID_BITS, 62 - len(rows).bit_length())
    exponents = (lax.bitcast_convert_type(jnp.abs(terms), _integers_like(terms)) >> fields.nmant) + (fields.minexp - 1)
    top = jnp.full(shape, fields.minexp, exponents.dtype).at[rows].max(exponents, mode="drop")
    grid, special = jnp.maximum(top + (1 - bits), fields.minexp), top == fields.maxexp
    own_top = top.at[rows].get(mode="clip")
    own_grid, own_special = jnp.maximum(own_top + (1 - bits), fields.minexp), own_top == fields.maxexp
    in_units = jnp.where(jnp.abs(terms) > fields.tiny, terms, 0) * _power_of_two(-own_grid, terms)
    whole = jnp.round(in_units)
    signs = jnp.where(terms < jnp.inf, 0, 1) + jnp.where(terms > -jnp.inf, 0, _NEGATIVE)
    integers = jnp.where(own_special, signs, whole.astype(jnp.int64))
    sums = jnp.zeros(shape, jnp.int64).at[rows].add(integers, mode="drop")
    finite = (_rounded_to_odd(sums) if to_odd else sums).astype(terms.dtype) * _power_of_two(grid, terms)
    infinite = jnp.where(sums < _NEGATIVE, jnp.inf, jnp.where(sums % _NEGATIVE == 0, -jnp.inf, jnp.nan))
    rest = jnp.where(own_special, 0, (in_units - whole) * _power_of_two(own_grid, terms))
    return jnp.where(special, infinite.astype(terms.dtype), finite), rest


def _added(table: Any, rows: Any, terms: Any) -> Any:
    if jnp.iscomplexobj(table):
        return lax.complex(_added(table.real, rows, terms.real), _added(table.imag, rows, terms.imag))
    if table.dtype.itemsize < 4:
        rows, terms = jnp.concatenate([jnp.arange(len(table)), rows]), jnp.concatenate([table, terms])
        total = _sums_on_grid(len(table), rows, terms.astype(jnp.float32), to_odd=True)[0].astype(table.dtype)
        return jnp.where((total == 0) & (table == 0), table, total)
    total, rest = _sums_on_grid(len(table), rows, terms)
    if table.dtype == jnp.float64:
        total = total + _sums_on_grid(len(table), rows, rest)[0]
    return jnp.where(total == 0, table, table + total)


def _multiplied(table: Any, rows: Any, terms: Any) -> Any:
    """Each row's terms are brought together, and multiplied in a fixed tree."""
    rows, order = lax.sort((rows, jnp.arange(len(rows))), num_keys=2)

    def joined(left: Any, right: Any) -> Any:
        return right[0], jnp.where((left[0] == right[0])[:, None], left[1] * right[1], right[1])

    products = lax.associative_scan(joined, (rows, terms[order]))[1]
    is_last = jnp.append(rows[:-1] != rows[1:], True)
    return table.at[jnp.where(is_last, rows, len(table))].multiply(products, mode="drop")


def _last_set(table: Any, rows: Any, terms: Any) -> Any:
    """The last of a row's terms wins, as on a CPU."""
    last = jnp.full(len(table), -1).at[rows].max(jnp.arange(len(rows)), mode="drop")
    return jnp.where((last >= 0)[:, None], terms.at[last].get(mode="clip"), table)


def _on_used_rows(scatter: Callable[..., Any], table: Any, rows: Any, terms: Any) -> Any:
    """A scatter that costs by its terms: where the table is the larger, only the rows that they go to are taken out."""
    if len(table) <= len(rows):
        return scatter(table, rows, terms)
    used = jnp.sort(rows)
    places = jnp.searchsorted(used, rows, method="sort")
    results = scatter(table.at[used].get(mode="clip"), places, terms)
    # A repeated row has its terms in its first place. Each other place gets its own row past the table's end.
    is_first = jnp.append(True, used[1:] != used[:-1]) & (used < len(table))
    targets = jnp.where(is_first, used, len(table) + jnp.arange(len(used)))
    return table.at[targets].set(results, mode="drop", unique_indices=True)


def _pooling_gradient(source: Any, operand: Any, params: dict[str, Any]) -> Any:
    """Each window's gradient goes to its first largest element, or smallest, and the sums are taken as above."""
    sign = 1 if params["select_prim"].name == "ge" else -1
    places = jnp.arange(operand.size, dtype=jnp.int32 if operand.size < 2**31 else jnp.int64).reshape(operand.shape)

    def better(a: Any, b: Any) -> Any:
        first = (a[0] > b[0]) | ((a[0] == b[0]) & (a[1] < b[1]))
        return lax.select(first, a[0], b[0]), lax.select(first, a[1], b[1])

    values = jnp.where(jnp.isnan(operand), jnp.inf, sign * operand)
    worst = np.array(-np.inf, operand.dtype), np.array(operand.size, places.dtype)
    window = params["window_dimensions"], params["window_strides"], params["padding"]
    chosen = lax.reduce_window((values, places), worst, better, *window)[1]
    zeros = jnp.zeros((operand.size, 1), operand.dtype)
    return _added(zeros, chosen.reshape(-1), source.reshape(-1, 1)).reshape(operand.shape)


def in_any_order(equation: Equation, *operands: Any) -> Any:
    """The result of an equation that `can_vary`."""
    name = equation.primitive.name
    if name == POOLING:
        return _pooling_gradient(operands[0], operands[1], equation.params)
    operand, indices, updates = operands[:3]
    form = ScatterRows(equation)
    scatter = {SET: _last_set, PRODUCT: _multiplied}.get(name, _added)
    terms = form.terms(-updates if name == "scatter-sub" else updates)
    return form.restored(_on_used_rows(scatter, form.table(operand), form.rows(indices.astype(jnp.int64), jnp), terms))
