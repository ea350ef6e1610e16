"""Long chains of additions, which cannot be vectorised because each needs the one before.

Without Numba, or for short inputs, the same loops run as plain Python over memoryviews.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator
from functools import cache
from typing import Any

import numpy as np

from fpsim.array.compiled.intrinsics import fma
from fpsim.array.compiled.loader import Loop, compiled
from fpsim.array.compiled.rounding import Rule, narrow_add, randoms_for, rule_for
from fpsim.array.compiled.wide import wide_add, wide_fma
from fpsim.array.containers import CHUNK, Array, pieces
from fpsim.array.rounding.error_free import two_product
from fpsim.array.rounding.operations import operate, scalar
from fpsim.array.rounding.to_format import SAFE_HIGH, SAFE_LOW, Rounder, in_safe_range, rounder_for
from fpsim.ieee.arithmetic import Arithmetic
from fpsim.ieee.formats import BINARY64

# A batch narrower than this is quicker one column at a time in plain Python than one row at a time in NumPy.
WIDE_BATCH = 48
# The same, where the columns' loop is compiled, or is NumPy's own running sum.
_WIDE_WHEN_COMPILED = 512
# Scales a product too small for float64 to split into one that is not.
_LIFT = 2.0**600


def _host_add(a: float, b: float, random: int, rule: Any) -> float:
    return a + b


def _host_fma(a: float, b: float, c: float, random: int, rule: Any) -> Any:
    return fma(a, b, c)


def _scalar_add(a: float, b: float, random: int, rule: Any) -> float:
    return scalar("add", (a, b), rule, random)


def _array_add(a: Array, b: Array, random: Array | None, rule: Any) -> Array:
    return operate("add", (a, b), rule, random)


# What a step takes without Numba. Those that are not listed cannot be compiled.
_SECONDS: dict[Any, float] = {_host_add: 1e-7, narrow_add: 7e-7, wide_add: 2e-6, _host_fma: 4e-7, wide_fma: 5e-6}
_STEPS_PER_TERM = {"scan": 1, "fused": 1, "kahan": 4}


@cache
def _loop(name: str, add: Callable[..., Any]) -> Loop:
    """A loop around one way to add.

    `terms` holds chains of one `length`, end to end. `state` has the running values that each starts from.
    """

    def scan(terms: Any, randoms: Any, state: Any, length: int, rule: Any) -> None:
        for chain in range(len(state)):
            total = state[chain]
            for i in range(chain * length, (chain + 1) * length):
                total = terms[i] = add(total, terms[i], randoms[i], rule)

    def fused(terms: Any, factors: Any, randoms: Any, state: Any, length: int, rule: Any) -> None:
        for chain in range(len(state)):
            total = state[chain]
            for i in range(chain * length, (chain + 1) * length):
                total = terms[i] = add(terms[i], factors[i], total, randoms[i], rule)

    def kahan(terms: Any, randoms: Any, state: Any, length: int, rule: Any) -> None:
        for chain in range(len(state) // 2):
            total = state[2 * chain]
            excess = state[2 * chain + 1]  # How much more the last addition gained than it should have.
            for i in range(chain * length, (chain + 1) * length):
                term = add(terms[i], -excess, randoms[4 * i], rule)
                after = add(total, term, randoms[4 * i + 1], rule)
                gained = add(after, -total, randoms[4 * i + 2], rule)
                excess = add(gained, -term, randoms[4 * i + 3], rule)
                total = after
            state[2 * chain], state[2 * chain + 1] = total, excess

    loops: dict[str, Loop] = {"scan": scan, "fused": fused, "kahan": kahan}
    return loops[name]


def _step(name: str, rounder: Rounder) -> Callable[..., Any]:
    """The quickest way to take one step of a loop in the rounder's arithmetic."""
    # A narrow "scan" is also given exact products, which the host's float32 cannot take.
    if rounder.native and (name == "kahan" or not rounder.narrow):
        return _host_fma if name == "fused" else _host_add
    if rounder.narrow:
        return narrow_add
    if rounder.arithmetic.format.min_exponent < BINARY64.min_exponent:  # Its normal numbers are not all float64's.
        return _scalar_add
    return wide_fma if name == "fused" else wide_add


def _compiled(name: str, rounder: Rounder, terms: int) -> Loop | None:
    step = _step(name, rounder)
    if step not in _SECONDS:
        return None
    return compiled(_loop(name, step), terms * _STEPS_PER_TERM[name] * _SECONDS[step])


class _PlainRule:
    """A `Rule` whose fields plain Python reads several times as fast as a named tuple's."""

    __slots__ = Rule._fields

    def __init__(self, rule: Rule) -> None:
        for name, value in rule._asdict().items():
            setattr(self, name, value)


def _randoms(arithmetic: Arithmetic, random_bits: Array | None, count: int) -> Array:
    # Zeros that are only read take no memory, and they have the type of real increments, so one loop serves both.
    return np.zeros(count, dtype=np.int64) if random_bits is None else randoms_for(arithmetic, random_bits.ravel())


def by_columns(name: str, arithmetic: Arithmetic, length: int, width: int) -> bool:
    """Whether a batch of `width` chains is quicker in the loop `name` than a row at a time in NumPy."""
    if not WIDE_BATCH <= width < _WIDE_WHEN_COMPILED:
        return width < WIDE_BATCH
    rounder = rounder_for(arithmetic)
    if rounder.native and name == "scan":
        return True
    # A row in NumPy takes as long as WIDE_BATCH steps in plain Python.
    return _compiled("scan" if name == "fused" and rounder.narrow else name, rounder, length * WIDE_BATCH) is not None


def chain_pieces(length: int, width: int) -> Iterator[slice]:
    """The rows of a batch of chains, a cache's worth at a time."""
    return pieces(length, max(4 * CHUNK // max(width, 1), 1))


def run_chains(
    name: str, terms: Array, random_bits: Array | None, state: Array, arithmetic: Arithmetic, ahead: int
) -> None:
    """Run the loop "scan" or "kahan" along each row of `terms`, which is contiguous float64 and already flushed.

    "scan" overwrites each term with the running sum, and "kahan" updates `state`. `random_bits` has a uint64 for each
    addition, or is None. `ahead` counts the terms that later calls will bring, which helps to decide on compiling.
    """
    rounder = rounder_for(arithmetic)
    step = _step(name, rounder)
    randoms = _randoms(arithmetic, random_bits, terms.size * _STEPS_PER_TERM[name])
    if step is _scalar_add and random_bits is not None:
        randoms = random_bits.ravel()
    dtype = rounder.dtype if step is _host_add else np.float64
    flat = terms.reshape(-1).astype(dtype, copy=False)
    running = state.reshape(-1).astype(dtype)
    if (loop := _compiled(name, rounder, terms.size + ahead)) is not None:
        loop(flat, randoms, running, terms.shape[1], rule_for(arithmetic))
    elif dtype == np.float32:  # NumPy's own scalars add in binary32. A memoryview would give Python's floats.
        with np.errstate(all="ignore"):
            _loop(name, step)(flat, randoms.data, running, terms.shape[1], None)
    else:
        rule = rounder if step is _scalar_add else _PlainRule(rule_for(arithmetic))
        _loop(name, step)(flat.data, randoms.data, running.data, terms.shape[1], rule)
    state[...] = running.reshape(state.shape)
    if arithmetic.format.negative_zero_bits is None:
        # The sign of a zero changes no later sum but a zero, so it can be dropped afterwards.
        state += 0.0
        terms += 0.0


def kahan_rows(values: Array, random_bits: Array | None, state: Array, arithmetic: Arithmetic) -> None:
    """Run the "kahan" loop down every column of `values` at once, with a row where it has a number.

    `random_bits` has four uint64s for each value. `state` has a total and an excess for each column.
    """
    rounder = rounder_for(arithmetic)
    kahan = _loop("kahan", _host_add if rounder.native else _array_add)
    dtype = rounder.dtype if rounder.native else values.dtype
    for columns in pieces(values.shape[1], CHUNK):
        terms = values[:, columns].astype(dtype, copy=False)
        running = list(state[columns].T.astype(rounder.dtype, order="C"))
        randoms: Any = [None] * (4 * len(terms))
        if random_bits is not None:
            randoms = [each for row in random_bits[:, columns] for each in row.T]
        with np.errstate(all="ignore"):
            kahan(terms, randoms, running, len(terms), arithmetic)
        state[columns, 0], state[columns, 1] = running


def fused_scans(
    a: Array, b: Array, random_bits: Array | None, starts: Array, arithmetic: Arithmetic, ahead: int
) -> None:
    """Overwrite each row of `a` with the running sums of a x b, fused, where float64 cannot hold the products."""
    rounder = rounder_for(arithmetic)
    rule = rule_for(arithmetic)
    arrays = a.reshape(-1), b.ravel(), _randoms(arithmetic, random_bits, a.size), starts
    if (loop := _compiled("fused", rounder, a.size + ahead)) is not None:
        loop(*arrays, a.shape[1], rule)
    elif _step("fused", rounder) is wide_fma:
        _loop("fused", wide_fma)(*(array.data for array in arrays), a.shape[1], _PlainRule(rule))
    else:
        for j, start in enumerate(starts.tolist()):
            a[j] = _plain_fused_scan(a[j], b[j], None if random_bits is None else random_bits[j], start, rounder)
    if arithmetic.format.negative_zero_bits is None:
        a += 0.0


def _plain_fused_scan(a: Array, b: Array, random_bits: Array | None, total: float, rounder: Rounder) -> Array:
    """One chain, by `math.fsum` where the host's binary64 is the arithmetic, and else by the scalar model."""
    out = np.empty(len(a))
    randoms = [0] * len(a) if random_bits is None else random_bits.tolist()
    with np.errstate(all="ignore"):
        lifts = np.where((np.abs(a * b) <= SAFE_LOW) & (b != 0), _LIFT, 1.0)
        lifted = a * lifts
        high, low = two_product(lifted, b)
    safe = in_safe_range(lifted) & in_safe_range(b) & in_safe_range(high) & rounder.native
    # A zero factor, an infinity or a NaN leaves nothing to round.
    trivial = ((a == 0) | (b == 0) | ~(np.isfinite(a) & np.isfinite(b))) & rounder.native
    rows = zip(high.tolist(), low.tolist(), lifts.tolist(), safe.tolist(), trivial.tolist(), randoms, strict=True)
    for i, (product, rest, lift, split, exact, random) in enumerate(rows):
        if exact or (split and not math.isfinite(total)):
            total += product
        elif split and abs(total) * lift < SAFE_HIGH:
            # fsum rounds the exact sum once, to nearest-even. A product that cancels gives +0, as it should.
            result = math.fsum((total * lift, product, rest))
            if abs(result) < rounder.min_normal * lift:  # An offset gives it the spacing of the subnormals.
                offset = math.copysign(rounder.min_normal * lift, result)
                result = math.copysign(math.fsum((total * lift, product, rest, offset)) - offset, result)
            total = result / lift
        else:
            total = scalar("fma", (float(a[i]), float(b[i]), total), rounder, random)
        out[i] = total
    return out
