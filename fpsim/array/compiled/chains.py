"""Long chains of additions, which cannot be vectorised because each needs the one before.

Without Numba, or for short inputs, the same loops run as plain Python over memoryviews.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from functools import cache
from typing import Any

import numpy as np

from fpsim.array.compiled.loader import compiled
from fpsim.array.compiled.rounding import narrow_add, randoms_for, rule_for
from fpsim.array.containers import CHUNK, Array, pieces
from fpsim.array.dispatch import operate, scalar
from fpsim.array.rounding import SAFE_HIGH, in_safe_range, rounder_for
from fpsim.array.transforms import two_product
from fpsim.ieee.arithmetic import Arithmetic

# What one addition takes in plain Python.
_SECONDS_EACH = 7e-7


def _host_add(a: float, b: float, random: int, rule: Any) -> float:
    return a + b


def _scalar_add(a: float, b: float, random: int, rule: Any) -> float:
    return scalar("add", (a, b), rule, random)


def _array_add(a: Array, b: Array, random: Array | None, rule: Any) -> Array:
    return operate("add", (a, b), rule, random)


@cache
def _loops(add: Callable[..., Any]) -> dict[str, Callable[..., None]]:
    """The loops, around one way to add. `state` carries their running values from one call to the next."""

    def scan(terms: Any, randoms: Any, state: Any, rule: Any) -> None:
        total = state[0]
        for i in range(len(terms)):
            total = terms[i] = add(total, terms[i], randoms[i], rule)
        state[0] = total

    def kahan(terms: Any, randoms: Any, state: Any, rule: Any) -> None:
        total = state[0]
        excess = state[1]  # How much more the last addition gained than it should have.
        for i in range(len(terms)):
            term = add(terms[i], -excess, randoms[4 * i], rule)
            after = add(total, term, randoms[4 * i + 1], rule)
            gained = add(after, -total, randoms[4 * i + 2], rule)
            excess = add(gained, -term, randoms[4 * i + 3], rule)
            total = after
        state[0], state[1] = total, excess

    return {"scan": scan, "kahan": kahan}


def run_chain(name: str, terms: Array, words: Array | None, state: Array, arithmetic: Arithmetic, length: int) -> None:
    """Run the loop `name` over contiguous float64 `terms`, a piece of a chain with `length` additions.

    Operands are already flushed. "scan" overwrites each term with the running sum. `words` has one
    random word for each addition, or is None.
    """
    rounder = rounder_for(arithmetic)
    add: Any = narrow_add if rounder.narrow else _host_add if rounder.native else _scalar_add
    rule: Any = rule_for(arithmetic) if rounder.narrow else 0 if rounder.native else rounder
    if words is None:
        randoms = np.broadcast_to(np.int64(0), 4 * len(terms))
    else:
        randoms = randoms_for(arithmetic, words) if rounder.narrow else words
    loop = _loops(add)[name]
    if add is not _scalar_add and (fast := compiled(loop, length * _SECONDS_EACH)) is not None:
        fast(terms, randoms, state, rule)
    else:
        loop(terms.data, randoms.data, state.data, rule)
    if arithmetic.format.negative_zero_bits is None:
        # The sign of a zero changes no later sum but a zero, so it can be dropped afterwards.
        state += 0.0
        if name == "scan":
            terms += 0.0


def kahan_rows(values: Array, words: Array | None, state: Array, arithmetic: Arithmetic) -> None:
    """Run the "kahan" loop down every column of `values` at once, with a row where it has a number.

    `words` has four random words for each value. `state` has a total and an excess for each column.
    """
    rounder = rounder_for(arithmetic)
    kahan = _loops(_host_add if rounder.native else _array_add)["kahan"]
    dtype = rounder.dtype if rounder.native else values.dtype
    for columns in pieces(values.shape[1], CHUNK):
        terms = values[:, columns].astype(dtype, copy=False)
        running = list(state[columns].T.astype(rounder.dtype, order="C"))
        randoms: Any = [None] * (4 * len(terms))
        if words is not None:
            randoms = [word for row in words[:, columns] for word in row.T]
        with np.errstate(all="ignore"):
            kahan(terms, randoms, running, arithmetic)
        state[columns, 0], state[columns, 1] = running


def fused_scan(a: Array, b: Array, words: Array | None, total: float, arithmetic: Arithmetic) -> Array:
    """The running sums of a chain of fused multiply-adds, where float64 cannot hold the products."""
    rounder = rounder_for(arithmetic)
    out = np.empty(len(a))
    randoms = [0] * len(a) if words is None else words.tolist()
    with np.errstate(all="ignore"):
        high, low = two_product(a, b)
        safe = in_safe_range(a) & in_safe_range(b) & in_safe_range(high)
    rows = zip(high.tolist(), low.tolist(), (safe & rounder.native).tolist(), randoms, strict=True)
    for i, (product, rest, split, word) in enumerate(rows):
        # fsum rounds the exact sum once, to nearest-even, but it knows nothing of signed zero or overflow.
        result = 0.0
        if split and abs(total) < SAFE_HIGH:
            result = math.fsum((total, product, rest))
        if result == 0.0:
            result = scalar("fma", (float(a[i]), float(b[i]), total), rounder, word)
        total = out[i] = result
    return out
