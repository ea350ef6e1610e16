"""Demmel and Nguyen's reproducible sum, on the simulated GPU.

The exponent range is cut into bins at fixed places. Every term is sliced along those cuts, and only the top
few bins, counted from the largest term, are kept. A term's slices depend on nothing but the term and that top
bin, and each bin adds exactly, so no order of atomics can change a bit. The bins here are 64-bit integers
where the paper uses pairs of floats, which lets the method work in every format.
"""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import numpy as np

from fpsim import rng
from fpsim.array.adders.base import Adder, Terms
from fpsim.array.adders.calculator import values_of, with_values
from fpsim.array.containers import Array, item_bytes
from fpsim.array.exact import Exact
from fpsim.array.rounding.random_bits import bits_at
from fpsim.gpu.devices import MAX_BLOCK, WARP
from fpsim.gpu.machine.memory import Buffer
from fpsim.gpu.python.warp import Warp
from fpsim.orders.accurate import Compensated, with_start
from fpsim.orders.base import Context, option
from fpsim.orders.gpu_kernels import halving_offsets, own_element, warp_total

# With bins this wide, 2**33 slices fit a 64-bit integer.
BIN_BITS = 30
# Added to every exponent, so that even the smallest binary64 number has a positive bin. A zero gets bin 0.
EXPONENT_OFFSET = 1200
SIGNIFICAND_BITS = 53


def top_bins(w: Warp, bins: Buffer, highest: Buffer) -> None:
    """The first launch: each warp stores the highest bin among its terms."""
    top = own_element(w, bins)
    for offset in halving_offsets(w):
        other = w.shfl_down(top, offset)
        top = w.where(other > top, other, top)
    w.store(highest, w.global_id // w.warp_size, top, mask=(w.lane == 0) & (w.global_id < len(bins)))


def add_slices(w: Warp, significands: Buffer, places: Buffer, totals: Buffer) -> None:
    """The second launch: a term is significand x 2**place, in units of the lowest bin kept."""
    signed, place = own_element(w, significands), own_element(w, places)
    for fold in range(len(totals)):
        shift: Any = place - fold * BIN_BITS
        left = np.minimum(np.maximum(shift, 0), BIN_BITS)
        right = np.minimum(np.maximum(-shift, 0), 63)
        piece = (abs(signed) >> right << left) & (2**BIN_BITS - 1)
        total = warp_total(w, w.where(signed < 0, -piece, piece))
        w.atomic_add(totals, fold, total, mask=(w.lane == 0) & (w.global_id < len(places)))


@dataclass(frozen=True)
class Binned(Compensated):
    """A reproducible GPU sum: the same bits under every schedule and permutation."""

    name, from_zero, on_gpu = "binned", True, True
    folds: int = option(3, range(2, 73))
    threads: int = option(256, range(WARP, MAX_BLOCK + 1, WARP))

    def factor(self, n: int, u: float) -> float:
        # Each term loses less than one unit of the lowest bin, and the largest term reaches the top bin.
        return u + n * 2.0 ** (-BIN_BITS * (self.folds - 1)) * (1 + u)

    def add_up(self, terms: Terms, adder: Adder, context: Context, start: Array | None) -> Array:
        items = with_start(adder, terms, start)
        batch = items.shape[1:]
        values = np.moveaxis(values_of(items), 0, -1)
        finite = np.isfinite(values)
        # A GPU reads these two fields straight from a float's bits, so together they are one float of traffic.
        mantissa, exponent = np.frexp(np.where(finite, values, 0))
        significands = (mantissa.astype(np.float64) * 2.0**SIGNIFICAND_BITS).astype(np.int64)
        bins = np.where(significands == 0, 0, (exponent + EXPONENT_OFFSET - 1) // BIN_BITS).astype(np.int16)
        half_float = item_bytes(adder.arithmetic.format) / 2

        def launch(kernel: Any, *arrays: Array, read: float) -> Array:
            buffers = [Buffer(f"buffer {i}", array, None) for i, array in enumerate(arrays)]
            for buffer in buffers[:-1]:
                buffer.itemsize = read
            grid = -(-len(items) // self.threads)
            return context.launch(kernel, *buffers, adder=adder, grid=grid, block=self.threads, batch=batch)[-1]

        warps = -(-len(items) // context.task.device.warp_size)
        highest = launch(top_bins, bins, np.zeros((*batch, warps), np.int16), read=2 * half_float)
        lowest = (highest.max(axis=-1).astype(np.int64) - self.folds + 1) * BIN_BITS - EXPONENT_OFFSET
        places = (exponent - SIGNIFICAND_BITS - lowest[..., None]).astype(np.int16)
        totals = launch(add_slices, significands, places, np.zeros((*batch, self.folds), np.int64), read=half_float)

        floor = int(lowest.min())
        numerators = sum(totals[..., fold].astype(object) * 2 ** (fold * BIN_BITS) for fold in range(self.folds))
        numerators = np.asarray(numerators * 2 ** np.asarray(lowest - floor).astype(object), dtype=object)
        with np.errstate(invalid="ignore"):
            special = np.asarray(np.where(finite, 0, values).sum(axis=-1), dtype=np.float64)
        random_bits = None
        if adder.arithmetic.stochastic:
            # Drawn from the total rather than from the terms' positions, so that a permutation changes nothing.
            random_bits = bits_at(rng.stream(context.seed, rng.Purpose.ROUNDING), totals.sum(axis=-1))
        return with_values(items[0, ...], Exact(numerators, floor, special).rounded(adder.arithmetic, random_bits))
