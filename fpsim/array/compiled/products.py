"""The compiled loops for dot products and matmul. `Calculator.fold` gives the same bits without a compiler."""

from __future__ import annotations

import math
from collections.abc import Callable
from functools import cache
from typing import Any

import numpy as np

from fpsim.array.adders.base import Products
from fpsim.array.compiled.intrinsics import fma, prefer_wide_vectors
from fpsim.array.compiled.loader import Loop, compiled
from fpsim.array.compiled.panels import add_products, aligned
from fpsim.array.compiled.rounding import odd_sum, round_row, rule_for
from fpsim.array.compiled.wide import wide_add, wide_fma
from fpsim.array.containers import Array, with_own_zeros
from fpsim.array.rounding.to_format import rounder_for
from fpsim.ieee.arithmetic import Arithmetic

# What NumPy takes over one product, and at least over one row of them.
_SECONDS_EACH = 8e-9
_SECONDS_A_ROW = 1e-6
# This many rows of b stay in the first level of cache while every row of a meets them.
_DEPTH = 16


def _unfused(x: Any, y: Any, total: Any) -> Any:
    return total + x * y


def _host_block(join: Callable[..., Any]) -> Callable[..., None]:
    """Products x[k] * y[k, j] onto each total row[j], where the host's own arithmetic is the one wanted."""

    def add_block(x: Array, y: Array, row: Array, spare: Array, rule: Any) -> None:
        prefer_wide_vectors()
        fours = len(x) // 4 * 4
        # Four steps for each load and store of a total make the loop twice as fast.
        for k in range(0, fours, 4):
            x0, x1, x2, x3 = x[k], x[k + 1], x[k + 2], x[k + 3]
            y0, y1, y2, y3 = y[k], y[k + 1], y[k + 2], y[k + 3]
            for j in range(len(row)):
                total = join(x0, y0[j], row[j])
                total = join(x1, y1[j], total)
                total = join(x2, y2[j], total)
                row[j] = join(x3, y3[j], total)
        for k in range(fours, len(x)):
            for j in range(len(row)):
                row[j] = join(x[k], y[k, j], row[j])

    return add_block


def _narrow_block(fused: bool) -> Callable[..., None]:
    """The same in a narrow arithmetic, whose products float64 holds exactly."""

    def add_block(x: Array, y: Array, row: Array, products: Array, rule: Any) -> None:
        prefer_wide_vectors()
        for k in range(len(x)):
            factor = x[k]
            for j in range(len(row)):
                products[j] = factor * y[k, j]
            if not fused:
                round_row(products, rule)
            for j in range(len(row)):
                row[j] = odd_sum(row[j], products[j], rule)
            round_row(row, rule)

    return add_block


def _wide_block(fused: bool) -> Callable[..., None]:
    """The same in any other arithmetic, one output at a time."""

    def add_block(x: Array, y: Array, row: Array, spare: Array, rule: Any) -> None:
        for k in range(len(x)):
            for j in range(len(row)):
                if fused:
                    row[j] = wide_fma(x[k], y[k, j], row[j], 0, rule)
                else:
                    # Adding this zero leaves a product as it is, even one that is zero itself.
                    product = wide_fma(x[k], y[k, j], -rule.zero_sign * 0.0, 0, rule)
                    row[j] = wide_add(row[j], product, 0, rule)

    return add_block


@cache
def _loop(native: bool, narrow: bool, fused: bool) -> Loop:
    if native:
        add_block = _host_block(fma if fused else _unfused)
    else:
        add_block = _narrow_block(fused) if narrow else _wide_block(fused)

    def multiply(a: Array, b: Array, totals: Array, spare: Array, rule: Any) -> None:
        matrices, rows, depth = a.shape
        for m in range(matrices):
            for first in range(0, depth, _DEPTH):
                block = b[m, first : first + _DEPTH]
                for i in range(rows):
                    add_block(a[m, i, first : first + _DEPTH], block, totals[m, i], spare, rule)

    return multiply


def chain_loop(rows: Products, arithmetic: Arithmetic) -> Loop | None:
    """The compiled loop for these products, if the arithmetic has one and it is worth loading."""
    rounder = rounder_for(arithmetic)
    count = math.prod(rows.shape)
    if not count or arithmetic.stochastic:
        return None
    loop = _loop(rounder.native, rounder.narrow and not rounder.native, rows.fused)
    return compiled(loop, count * _SECONDS_EACH + len(rows) * _SECONDS_A_ROW)


def fold_products(loop: Loop, rows: Products, start: Array, arithmetic: Arithmetic) -> Array:
    """Add the products onto `start`, from first to last, with their `chain_loop`."""
    rounder = rounder_for(arithmetic)
    dtype, rule = (rounder.dtype, 0) if rounder.native else (np.dtype(np.float64), rule_for(arithmetic))

    def add_panel(left: Array, right: Array, totals: Array) -> None:
        loop(left, right, totals, aligned(totals.shape[-1:], dtype), rule)

    with np.errstate(all="ignore"):
        a, b, start = (rounder.flush(x) for x in (rows.a, rows.b, np.asarray(start, dtype)))
        totals = add_products(add_panel, a, b, start, dtype)
        return with_own_zeros(totals.astype(rounder.dtype, copy=False), arithmetic.format)
