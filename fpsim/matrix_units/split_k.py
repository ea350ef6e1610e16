"""A product whose K axis is cut up: each piece is a chain of tensor-core blocks from zero, and the pieces are merged.

With K = 200, slices of 128 and a tile depth of 32, on a core with blocks of 16:

    slice 0   [0, 128)     eight blocks of 16
    slice 1   [128, 200)   its *residue* of 72 mod 32 = 8 products comes first, as a short block; then four of 16

`Split` says where the cuts are, `slice_totals` runs the chains, and `merged` joins the slices.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from fpsim.array.containers import Array
from fpsim.array.rounding.operations import operate
from fpsim.ieee.arithmetic import Arithmetic
from fpsim.ieee.formats import BINARY32, Format
from fpsim.matrix_units.tensor_core import TensorCore

MERGES = ("wide", "partials", "running")
_WIDE = Arithmetic(BINARY32)


class Chain(NamedTuple):
    """The products from `start` up to `stop`. Blocks begin anew after the first `residue` of them."""

    start: int
    stop: int
    residue: int


@dataclass(frozen=True)
class Split:
    """`depth` products, in slices of `slice_length`, each in chains of `chain_length`. The last of each may be short.

    With a `tile_depth`, each chain first takes the products that do not fill a tile.
    """

    depth: int
    slice_length: int
    chain_length: int
    tile_depth: int = 0

    def slices(self) -> list[list[Chain]]:
        """Each slice's chains."""
        return [self._chains(*each) for each in _spans(0, self.depth, self.slice_length)]

    def _chains(self, first: int, last: int) -> list[Chain]:
        spans = _spans(first, last, self.chain_length)
        return [Chain(start, stop, (stop - start) % (self.tile_depth or 1)) for start, stop in spans]


def _spans(first: int, last: int, length: int) -> list[tuple[int, int]]:
    return [(start, min(start + length, last)) for start in range(first, last, length)]


def _chain_totals(core: TensorCore, a: Array, b: Array, chains: Sequence[Chain]) -> Array:
    """The chains' sums, along a new first axis. They run side by side, and each drops out when it ends."""
    start, stop, residue = np.array(chains).T
    gap = -residue % core.k  # The zeros that fill the residue's last block.
    ends = -(-(stop - start + gap) // core.k) * core.k
    zero = len(a)
    a, b = (np.concatenate([x, np.zeros_like(x[:1])]) for x in (a, b))
    totals = np.zeros((len(chains), *np.broadcast_shapes(a.shape, b.shape)[1:]))
    done = 0
    for end in np.unique(ends):
        active = ends >= end
        step = np.arange(done, end)[:, None]
        index = start[active] + step - np.where(step < residue[active], 0, gap[active])
        in_gap = (step >= residue[active]) & (step < (residue + gap)[active])
        index[in_gap | (index >= stop[active])] = zero
        totals[active] = core.chain(a[index], b[index], totals[active], BINARY32)
        done = end
    return totals


def slice_totals(core: TensorCore, a: Array, b: Array, splits: Sequence[Split]) -> Array:
    """Each slice's sum of a * b, whose first axis is K, for several splits at once: (slices, splits, ...).

    A slice adds its chains in binary32. A split with fewer slices than another ends in -0, which changes no sum.
    """
    numbers: dict[Chain, int] = {}
    numbered = [
        [[numbers.setdefault(chain, len(numbers)) for chain in chains] for chains in split.slices()] for split in splits
    ]
    totals = _chain_totals(core, a, b, list(numbers))
    totals = np.concatenate([totals, np.full_like(totals[:1], -0.0)])

    most_chains = max(len(slices[0]) for slices in numbered)
    table = np.full((most_chains, max(map(len, numbered)), len(splits)), len(numbers))
    for i, slices in enumerate(numbered):
        for j, chains in enumerate(slices):
            table[: len(chains), j, i] = chains
    total: Array = totals[table[0]]
    for row in table[1:]:
        total = operate("add", (total, totals[row]), _WIDE)
    return total


def merged(partials: Array, merge: str, output: Format, c: Array | None = None) -> Array:
    """The partial sums along the first axis, and c, added from left to right in binary32.

    "partials" first rounds each into `output`. "running" rounds the total into it after each addition, and so starts
    with c, as a kernel does that keeps the total in its result. The others add c last.
    """

    def written(values: Array) -> Array:
        return values if output.holds(BINARY32) else operate("convert", (values,), Arithmetic(output))

    terms = list(written(partials) if merge == "partials" else partials)
    if c is not None and merge == "running":
        terms[0] = operate("add", (terms[0], c), _WIDE)
    elif c is not None:
        terms.append(c)
    total = np.asarray(-0.0)
    for term in terms:
        total = operate("add", (total, term), _WIDE)
        if merge == "running":
            total = written(total)
    return total
