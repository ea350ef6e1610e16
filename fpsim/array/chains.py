"""Long chains of additions, which cannot be vectorised because each needs the one before.

The loops are plain Python over memoryviews. With the `fast` extra, Numba compiles these same functions
for inputs long enough to repay it. They take their rounding from `ieee.rounding.increment`, as a table.

`_narrow_add` handles subnormals and overflow itself, from the constants of a `Rounder`. Numba can compile
neither `round_exact`'s unbounded integers nor the rounder's array calls, and leaving the loop for them would
cost a hundred additions each time, in formats where a sum can stay subnormal or saturated throughout.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from functools import cache
from typing import Any, NamedTuple

import numpy as np

from fpsim.array.containers import CHUNK, Array, pieces
from fpsim.array.dispatch import operate, scalar
from fpsim.array.rounding import SAFE_HIGH, Rounder, in_safe_range, rounder_for
from fpsim.array.transforms import two_product
from fpsim.ieee.arithmetic import Arithmetic
from fpsim.ieee.rounding import increment

# Loading Numba takes about as long as the plain loop does over this many additions.
COMPILE_FROM = 750_000
# The loops allocate nothing, and counting references to their arrays would take most of their time.
_COMPILER_OPTIONS = {"_nrt": False, "forceinline": True}


class _Rule(NamedTuple):
    """A narrow arithmetic, in the plain numbers that a compiled loop can take."""

    dropped: int
    keep: int
    # The table is all zeros. Each addition waits on the one before, so skipping the lookup saves a quarter.
    truncates: bool
    min_normal: float
    max_finite: float
    overflowed_up: float
    overflowed_down: float
    infinite: float
    flush: bool
    # -1.0 if x + -x is -0, and 1.0 if it is +0.
    zero_sign: float


def _narrow_add(a: float, b: float, random: int, rule: Any, table: Any, real: Any, whole: Any) -> float:
    """a + b, rounded as `Rounder.round` does. `real` and `whole` are two views of one float64."""
    dropped, keep, truncates, min_normal, max_finite, overflowed_up, overflowed_down, infinite, flush, zero_sign = rule
    total = real[0] = a + b
    bits = whole[0]
    size = abs(total)
    # TwoSum: `low` is what the float64 addition lost.
    b_part = total - a
    low = (a - (total - b_part)) + (b - b_part)
    # The table holds the increments of a positive number and then of a negative one, each for a last bit of 0 and 1.
    sign = (bits >> 62) & 2

    # Nearly always the sum is exact and normal.
    if low == 0.0 and min_normal <= size <= max_finite:
        if not truncates:
            bits += table[sign + ((bits >> dropped) & 1)]
        whole[0] = (bits + random) & keep
        return float(real[0])
    if size == 0.0:
        return float(zero_sign * (zero_sign * a + zero_sign * b))
    if not size < math.inf:
        return math.copysign(infinite, total) if size == math.inf else total

    if low != 0.0:  # Round to odd, which makes the lowest bit a sticky bit.
        inward = (low < 0.0) != (total < 0.0)
        bits = whole[0] = (bits - inward) | 1
    subnormal = size < min_normal
    if subnormal:  # The spacing is fixed here, so round a fixed-point number.
        scaled = abs(real[0]) / min_normal * 2.0**52
        bits = int(scaled)
        bits |= bits != scaled
    bits += table[sign + ((bits >> dropped) & 1)]
    bits = (bits + random) & keep
    if subnormal:
        size = bits * 2.0**-52 * min_normal
        if flush and size < min_normal:
            size = 0.0
    else:
        whole[0] = bits
        size = abs(real[0])
        if size > max_finite:
            size = overflowed_down if sign else overflowed_up
    return math.copysign(size, total)


def _host_add(a: float, b: float, random: int, rule: Any, table: Any, real: Any, whole: Any) -> float:
    return a + b


def _scalar_add(a: float, b: float, random: int, rule: Any, table: Any, real: Any, whole: Any) -> float:
    return scalar("add", (a, b), rule, random)


def _array_add(a: Array, b: Array, random: Array | None, rule: Any, table: Any, real: Any, whole: Any) -> Array:
    return operate("add", (a, b), rule, random)


def _as_integers(real: Any) -> Any:
    """The same memory as 64-bit integers. Taken inside a compiled loop, it lets the bits stay in a register."""
    return real.cast("B").cast("q")


def _loops(add: Callable[..., Any]) -> dict[str, Callable[..., None]]:
    """The loops, around one way to add. `state` carries their running values from one call to the next."""

    def scan(terms: Any, randoms: Any, state: Any, rule: Any, table: Any, real: Any) -> None:
        whole = _as_integers(real)
        total = state[0]
        for i in range(len(terms)):
            total = terms[i] = add(total, terms[i], randoms[i], rule, table, real, whole)
        state[0] = total

    def kahan(terms: Any, randoms: Any, state: Any, rule: Any, table: Any, real: Any) -> None:
        whole = _as_integers(real)
        total = state[0]
        excess = state[1]  # How much more the last addition gained than it should have.
        for i in range(len(terms)):
            term = add(terms[i], -excess, randoms[4 * i], rule, table, real, whole)
            after = add(total, term, randoms[4 * i + 1], rule, table, real, whole)
            gained = add(after, -total, randoms[4 * i + 2], rule, table, real, whole)
            excess = add(gained, -term, randoms[4 * i + 3], rule, table, real, whole)
            total = after
        state[0], state[1] = total, excess

    return {"scan": scan, "kahan": kahan}


@cache
def _numba() -> Any:
    """Numba, taught `_as_integers`, or None if it is not installed."""
    try:
        import numba.extending
    except ImportError:
        return None
    compiled_as = numba.extending.overload(_as_integers, inline="always", jit_options={"_nrt": True})
    compiled_as(lambda real: lambda real: real.view(np.int64))
    return numba


@cache
def _compiled(add: Callable[..., float]) -> dict[str, Callable[..., None]] | None:
    if (numba := _numba()) is None:
        return None
    loops = _loops(numba.extending.register_jitable(**_COMPILER_OPTIONS)(add))
    try:
        return {name: numba.njit(**_COMPILER_OPTIONS, cache=True)(loop) for name, loop in loops.items()}
    except RuntimeError:  # No folder can hold the cache.
        return {name: numba.njit(**_COMPILER_OPTIONS)(loop) for name, loop in loops.items()}


def _rule(rounder: Rounder, table: Array) -> tuple[Any, ...]:
    arithmetic = rounder.arithmetic
    rule = _Rule(
        rounder.dropped,
        -(1 << rounder.dropped),
        not table.any(),
        rounder.min_normal,
        rounder.max_finite,
        rounder.overflowed[0],
        rounder.overflowed[1],
        rounder.infinite,
        arithmetic.flush_subnormals,
        -1.0 if arithmetic.mode.downward else 1.0,
    )
    return tuple(rule)


def _addition_for(rounder: Rounder) -> Callable[..., float]:
    """The quickest way to add two floats in the rounder's arithmetic."""
    if rounder.narrow:
        return _narrow_add
    return _host_add if rounder.native else _scalar_add


def run_chain(name: str, terms: Array, words: Array | None, state: Array, arithmetic: Arithmetic, length: int) -> None:
    """Run the loop `name` over contiguous float64 `terms`, a piece of a chain with `length` additions.

    Operands are already flushed. "scan" overwrites each term with the running sum. `words` has one
    random word for each addition, or is None.
    """
    rounder = rounder_for(arithmetic)
    add = _addition_for(rounder)
    table = np.zeros(4, dtype=np.int64)
    if words is None:
        randoms = np.broadcast_to(np.int64(0), 4 * len(terms))
    elif rounder.narrow:
        randoms = increment(arithmetic.rounding, 0, rounder.dropped, 0, words).view(np.int64)
    else:
        randoms = words
    if rounder.narrow:
        cases = [(odd << rounder.dropped, negative) for negative in (0, 1) for odd in (0, 1)]
        table[:] = [increment(arithmetic.rounding, bits, rounder.dropped, sign, 0) for bits, sign in cases]
    real = np.zeros(1)
    rule = rounder if add is _scalar_add else _rule(rounder, table)
    compiled = _compiled(add) if length >= COMPILE_FROM and add is not _scalar_add else None
    if compiled is not None:
        compiled[name](terms, randoms, state, rule, table, real)
    else:
        views = terms.data, randoms.data, state.data
        _loops(add)[name](*views, rule, table.tolist(), real.data)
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
            kahan(terms, randoms, running, arithmetic, None, np.zeros(1).data)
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
