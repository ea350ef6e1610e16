"""The adder that computes values.

Under stochastic rounding each value carries a 64-bit tag. An operation derives its result's tag from its
operands' tags, and its random bits from that tag, so a result depends on the seed and on how it was
computed, never on the order of evaluation. A sum's tag is the sum of its operands' tags, which lets a whole
chain's random bits be computed at once. A zero that stands for no term has tag 0, so masked lanes change nothing.
"""

from __future__ import annotations

import math
from functools import reduce
from typing import Any

import numpy as np

from fpsim import rng
from fpsim.array.adders.base import Adder, Products, Terms, factors_of, is_fused, rearranged
from fpsim.array.compiled.chains import by_columns, chain_pieces, fused_scans, run_chains
from fpsim.array.compiled.products import chain_loop, fold_products
from fpsim.array.containers import Array, container, with_own_zeros
from fpsim.array.exact import exact_dots, exact_sums
from fpsim.array.rounding.operations import operate
from fpsim.array.rounding.random_bits import bits_at, consecutive_bits, mix
from fpsim.array.rounding.to_format import rounder_for
from fpsim.ieee.arithmetic import Arithmetic
from fpsim.ieee.elementary import FUNCTIONS

TAGGED = np.dtype([("value", np.float64), ("tag", np.uint64)])
_SALTS = {name: np.uint64(rng.word(0, i)) for i, name in enumerate(("mul", "div", "sqrt", "convert", *FUNCTIONS))}


def values_of(items: Array) -> Array:
    """The numbers in a calculator's items."""
    return items["value"] if items.dtype == TAGGED else items


def with_values(items: Array, values: Array) -> Array:
    """Other numbers under the same tags, for results that need no rounding."""
    return _tagged(values, items["tag"]) if items.dtype == TAGGED else np.asarray(values)


def _tagged(values: Array, tags: Array) -> Array:
    items = np.empty(np.broadcast(values, tags).shape, dtype=TAGGED)
    items["value"], items["tag"] = values, tags
    return items


def _mixed(tags: Any) -> Array:
    return mix(np.array(tags, dtype=np.uint64))


def _result_tag(name: str, tags: list[Array]) -> Array:
    with np.errstate(over="ignore"):
        match name:
            case "convert":
                return tags[0]
            case "add":
                return np.asarray(tags[0] + tags[1])
            case "sub":
                return np.asarray(tags[0] + _mixed(tags[1]))
            case "mul":
                return np.asarray(_mixed(tags[0] + tags[1] + _SALTS[name]) * ((tags[0] != 0) & (tags[1] != 0)))
            case "fma":
                return np.asarray(_result_tag("mul", tags[:2]) + tags[2])
            case _:
                return _mixed(tags[0] + _mixed(tags[-1] + _SALTS[name]))


def _term_tags(rows: Terms) -> Array:
    return _result_tag("mul", [rows.a["tag"], rows.b["tag"]]) if isinstance(rows, Products) else rows["tag"]


class Calculator(Adder):
    """Items are values of the arithmetic's format, tagged when the rounding is stochastic."""

    def __init__(self, arithmetic: Arithmetic, seed: int = 0) -> None:
        super().__init__(arithmetic)
        self.seed = seed

    @property
    def dtype(self) -> np.dtype[Any]:
        return TAGGED if self.arithmetic.stochastic else container(self.arithmetic.format)

    def zeros(self, shape: tuple[int, ...]) -> Array:
        return np.zeros(shape, dtype=self.dtype)

    def ones(self, shape: tuple[int, ...]) -> Array:
        return self.constants(np.ones(shape), 0)

    def leaves(self, values: Array, part: int = 0) -> Array:
        """Items for an input, each tagged by its position. `part` tells one input from another."""
        if not self.arithmetic.stochastic:
            return values
        tags = consecutive_bits(rng.stream(self.seed, rng.Purpose.TAG, part), values.size)
        return _tagged(values, tags.reshape(values.shape))

    def constants(self, values: Array, position: Array | int) -> Array:
        """Items for values of the format that a program supplies, tagged by value and position."""
        if not self.arithmetic.stochastic:
            return np.asarray(values, dtype=self.dtype)
        place = bits_at(rng.stream(self.seed, rng.Purpose.CONSTANT), np.asarray(position))
        tags = _mixed(np.asarray(values, dtype=np.float64).view(np.uint64) ^ place)
        return _tagged(values, tags * (values != 0))

    def apply(self, name: str, *operands: Array) -> Array:
        if not self.arithmetic.stochastic:
            return operate(name, operands, self.arithmetic)
        tag = _result_tag(name, [x["tag"] for x in operands])
        random_bits = _mixed(tag ^ _SALTS[name] if name == "convert" else tag)
        return _tagged(operate(name, tuple(x["value"] for x in operands), self.arithmetic, random_bits), tag)

    def fold(self, rows: Terms, start: Array | None = None) -> Array:
        total, rows = self._begin(rows, start)
        if isinstance(rows, Products) and (loop := chain_loop(rows, self.arithmetic)) is not None:
            return fold_products(loop, rows, total, self.arithmetic)
        if len(rows) < 3 or not self._by_columns(rows):
            for i in range(len(rows)):
                total = self.join(total, rows[i, ...])
            return total
        for piece in chain_pieces(len(rows), total.size):
            total = self.scan(rows[piece], total, 0 if piece.start else len(rows) - piece.stop)[-1, ...]
        return total

    def _by_columns(self, rows: Terms) -> bool:
        return by_columns("fused" if is_fused(rows) else "scan", self.arithmetic, len(rows), math.prod(rows.shape[1:]))

    def folds_compiled(self, rows: Terms) -> bool:
        return isinstance(rows, Products) and chain_loop(rows, self.arithmetic) is not None

    def fuse(self, rows: Terms) -> Array:
        rows = self.unless_fused(rows)
        values = rearranged(rows, lambda items: rounder_for(self.arithmetic).flush(values_of(items)))
        exact = exact_dots(values.a, values.b) if isinstance(values, Products) else exact_sums(values)
        tags = np.asarray(_term_tags(rows).sum(axis=0, dtype=np.uint64)) if self.arithmetic.stochastic else None
        total = exact.rounded(self.arithmetic, None if tags is None else _mixed(tags))
        zero = np.asarray((exact.numerators == 0) & (exact.special == 0))
        if zero.any():
            # IEEE 754's rule for the sign of an exact zero, extended to many terms.
            signs = reduce(np.logical_xor, map(np.signbit, factors_of(values)))
            minus = signs.any(axis=0) if self.arithmetic.mode.downward else signs.all(axis=0)
            total = with_own_zeros(np.where(zero & minus, -total, total), self.arithmetic.format)
        return total if tags is None else _tagged(total, tags)

    def scan(self, rows: Terms, start: Array, ahead: int = 0) -> Array:
        """Every running total of `fold(rows, start)`. `ahead` counts the rows that later calls will bring."""
        start = np.broadcast_to(start, rows.shape[1:])
        rows = self.unless_fused(rows)
        if not self._by_columns(rows):
            out = np.empty(rows.shape, dtype=self.dtype)
            for i in range(len(rows)):
                start = out[i] = self.join(start, rows[i, ...])
            return out
        if isinstance(rows, np.ndarray) and (accumulated := self._host_scan(rows, start)) is not None:
            return accumulated
        if not self.arithmetic.stochastic:
            return self._chains(rows, start, None, ahead).astype(self.dtype)
        tags = np.cumsum(_term_tags(rows), axis=0, dtype=np.uint64) + start["tag"]
        return _tagged(self._chains(rows, start, _mixed(tags), ahead), tags)

    def _host_scan(self, rows: Array, start: Array) -> Array | None:
        """The chain by the host's own additions, if they are this arithmetic's on these values."""
        arithmetic = self.arithmetic
        rounder = rounder_for(arithmetic.replace(flush_subnormals=False) if arithmetic.flush_subnormals else arithmetic)
        if not rounder.native:
            return None
        with np.errstate(all="ignore"):
            chain = np.concatenate([start[None], rows], dtype=rounder.dtype)
            totals: Array = np.add.accumulate(chain, axis=0)
            if arithmetic.flush_subnormals:
                for x in (chain, totals):
                    small = np.abs(x) < rounder.min_normal
                    if small.any() and x[small].any():
                        return None
        return totals[1:]

    def _chains(self, rows: Terms, start: Array, random_bits: Array | None, ahead: int) -> Array:
        """The running totals, one column of the batch after another."""
        rounder = rounder_for(self.arithmetic)
        count = len(rows)
        width = math.prod(rows.shape[1:])

        def columns(items: Array) -> Array:
            values = np.broadcast_to(rounder.flush(values_of(items)), rows.shape).reshape(count, width)
            return np.array(values.T, dtype=np.float64, order="C")

        if random_bits is not None:
            random_bits = random_bits.reshape(count, width).T
        with np.errstate(all="ignore"):
            state = np.array(rounder.flush(values_of(start)), dtype=np.float64).reshape(width)
            out, *others = map(columns, factors_of(rows))
            if others and not rounder.narrow:
                fused_scans(out, others[0], random_bits, state, self.arithmetic, ahead * width)
            else:
                if others:
                    out *= others[0]
                run_chains("scan", out, random_bits, state, self.arithmetic, ahead * width)
        return out.T.reshape(rows.shape)
