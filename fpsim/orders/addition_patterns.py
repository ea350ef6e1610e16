"""Patterns of addition that many orders are built from: pairwise trees, halving trees and a sum in each lane."""

from __future__ import annotations

import numpy as np

from fpsim.array.adders.base import Adder, Terms, in_rows
from fpsim.array.containers import Array


def adjacent_tree(adder: Adder, terms: Terms) -> Array:
    """Add items (0, 1), (2, 3) and so on, carry an odd last item up, and repeat."""
    level = adder.round_products(terms)
    while len(level) > 1:
        paired = len(level) // 2 * 2
        sums = adder.add(level[0:paired:2], level[1:paired:2])
        level = sums if paired == len(level) else np.concatenate([sums, level[paired:]])
    return level[0, ...]


def adjacent_tree_prefixes(adder: Adder, items: Array) -> Array:
    """`adjacent_tree` of every prefix, which is Sklansky's scan: each block's sum joins the prefixes of the next."""
    totals = np.array(items, order="C")
    for level in range(max(len(items) - 1, 0).bit_length()):
        width = 1 << level
        pairs, rest = divmod(len(items), 2 * width)
        blocks = totals[: len(items) - rest].reshape(pairs, 2, width, *items.shape[1:])
        if pairs:
            blocks[:, 1] = adder.add(blocks[:, 0, -1:], blocks[:, 1])
        if (start := len(items) - rest + width) < len(items):
            totals[start:] = adder.add(totals[start - 1 : start], totals[start:])
    return totals


def halving_tree(adder: Adder, terms: Terms, until: int = 1) -> Array:
    """Add item i + stride to item i, for strides that halve from a power of two, until `until` rows remain."""
    level = adder.round_products(terms)
    while len(level) > until:
        stride = power_of_two_below(len(level) - 1)
        paired = len(level) - stride
        sums = adder.add(level[:paired], level[stride:])
        level = sums if paired == stride else np.concatenate([sums, level[paired:stride]])
    return level


def lane_sums(adder: Adder, terms: Terms, lanes: int, start: Array | None = None) -> Array:
    """Lane j adds items j, j + lanes and so on, onto `start` or from its first. A lane with neither is left out."""
    rows, extra = divmod(len(terms), lanes)
    if rows:
        start = adder.fold(in_rows(terms[: rows * lanes], rows, lanes), start)
    if start is None:
        return adder.round_products(terms)
    if not extra:
        return start
    return np.concatenate([adder.fold(in_rows(terms[rows * lanes :], 1, extra), start[:extra]), start[extra:]])


def power_of_two_below(limit: int) -> int:
    """The largest power of two that is at most `limit`."""
    return 1 << limit.bit_length() - 1
