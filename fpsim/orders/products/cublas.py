"""How cuBLAS cuts up K, and what that can cost.

cuBLAS picks the number of slices from the whole shape, by a heuristic that only it knows. So the count is an option
of the `tensor-core` order, and split_search.py finds it from a result.
"""

from __future__ import annotations

from dataclasses import dataclass, replace

import numpy as np

from fpsim.array.adders.base import Terms, rearranged
from fpsim.array.containers import Array
from fpsim.errors import UnsupportedError
from fpsim.gpu.devices import require_cuda
from fpsim.ieee.arithmetic import Arithmetic
from fpsim.ieee.formats import BINARY32, Format
from fpsim.matrix_units.split_k import Split, merged, slice_totals
from fpsim.matrix_units.tensor_core import TensorCore
from fpsim.orders.base import Task, ValueOrder
from fpsim.orders.bound_formulas import growth

# A slice's length is a multiple of a grain: one tile of 16-bit inputs, or of 8-bit ones. A CUTLASS kernel falls back
# on one aligned load when the tile does not divide K.
GRAIN = 64
BYTE_GRAIN = 128
CUTLASS_GRAIN = 8


def restarts_chains(core: TensorCore) -> bool:
    """Whether this is an 8-bit core like Hopper's, whose narrow accumulator is emptied into binary32 every tile."""
    return core.emulated_mma and core.precision < BINARY32.precision


def check_splits(task: Task, *, emulated: bool) -> None:
    """Refuse to split a product that cuBLAS's rules do not cover."""
    require_cuda(task.device, "tensor-core:splits")
    if emulated:
        raise UnsupportedError("tensor-core:splits has no model of an emulated mma.sync: leave out instruction=mma")
    if task.arithmetic.format != BINARY32:
        raise UnsupportedError(
            f"tensor-core:splits accumulates in binary32, not in {task.arithmetic.format}: "
            "name the inputs' format as the storage, and the output's as the result format"
        )


def split_of(core: TensorCore, depth: int, splits: int, tile_depth: int) -> Split:
    """The cuts in `depth` products, at least one. A `tile_depth` means a CUTLASS kernel."""
    grain = BYTE_GRAIN if core.storage.width <= 8 else GRAIN
    if tile_depth and depth % grain:
        grain = CUTLASS_GRAIN
    grains = -(-depth // grain)
    length = -(-grains // splits) * grain
    return Split(depth, length, BYTE_GRAIN if restarts_chains(core) else length, tile_depth)


@dataclass(frozen=True)
class SplitProduct:
    """A task under the options of `tensor-core:splits=S`."""

    task: Task
    core: TensorCore
    splits: int
    merge: str
    tile_depth: int

    @property
    def split(self) -> Split:
        return split_of(self.core, max(self.task.n, 1), self.splits, self.tile_depth)

    @property
    def output(self) -> Format:
        return self.task.result_format or BINARY32

    @property
    def evidence(self) -> str:
        """Real kernels are reported to follow these rules for 16-bit inputs, and for 8-bit ones from Hopper on."""
        core = self.core
        reported = core.storage.width == 16 or (core.emulated_mma and self.merge == "wide" and not self.tile_depth)
        return "source" if reported and core.evidence != "model" else "model"

    def total(self, a: Array, b: Array, c: Array | None) -> Array:
        """c plus the sums of a * b along the first axis."""
        return merged(slice_totals(self.core, a, b, [self.split])[:, 0], self.merge, self.output, c)

    def bound(self, one_chain: ValueOrder, terms: Terms, magnitude: Array) -> Array:
        """The worst-case error: that of the chains, each as `one_chain` bounds it, and that of joining them."""
        slices = self.split.slices()
        # A chain's bound is in proportion to its terms, so one call covers all. A residue may cost one more block.
        longest = replace(self.task, n=slices[0][0].stop + (self.core.k if self.tile_depth else 0))
        in_chains = one_chain.own_bound(longest, terms, None, magnitude)
        zeros = rearranged(terms, lambda x: np.zeros_like(x[:1]))
        in_chains = in_chains + sum(map(len, slices)) * one_chain.own_bound(longest, zeros, None, magnitude)

        roundoff = (len(slices[0]) + len(slices)) * Arithmetic(BINARY32).unit_roundoff
        underflow = 0.0
        if self.merge != "wide" and not self.output.holds(BINARY32):
            roundoff += (len(slices) if self.merge == "running" else 1) * Arithmetic(self.output).unit_roundoff
            underflow = len(slices) * float(self.output.min_subnormal)
        return np.asarray(in_chains + underflow + growth(roundoff) * (magnitude + in_chains + underflow))
