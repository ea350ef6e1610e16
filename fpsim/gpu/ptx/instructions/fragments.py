"""Fragments: how a warp holds a matrix in its registers.

Every layout of `mma`, `ldmatrix` and `wmma` is made of tiles with 8 rows. Each four lanes hold one row of a tile, and
each of them a *run* of neighbouring elements. The matrix is cut into *bands* of 8 or 16 rows. A lane holds its run of
a band's first tile, then of the one below, and so down and across the band. With runs of 2, a band of 16 x 16 is:

    lane 0 holds (0,0) (0,1)   (8,0) (8,1)   (0,8) (0,9)   (8,8) (8,9)
    lane 1 holds (0,2) (0,3)   (8,2) (8,3)   ...
    lane 4 holds (1,0) (1,1)   (9,0) (9,1)   ...
"""

from __future__ import annotations

from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np

from fpsim.array.containers import Array
from fpsim.gpu.ptx.parsing.syntax import WARP_SIZE

TILE_ROWS = 8
LANES_A_ROW = WARP_SIZE // TILE_ROWS


@dataclass(frozen=True)
class Fragment:
    """A `rows` x `columns` matrix of `bits`-bit elements. A `transposed` one has the layout of its transpose."""

    rows: int
    columns: int
    bits: int
    run: int
    band: int
    transposed: bool = False

    @cached_property
    def register_type(self) -> np.dtype[Any]:
        return np.dtype(f"u{max(self.bits, 32) // 8}")

    @cached_property
    def element_type(self) -> np.dtype[Any]:
        return np.dtype(f"u{self.bits // 8}")

    @cached_property
    def packed(self) -> int:
        """Elements in a register, of which the first has the lowest bits."""
        return self.register_type.itemsize // self.element_type.itemsize

    @cached_property
    def registers(self) -> int:
        """How many each lane needs."""
        return self.rows * self.columns // (WARP_SIZE * self.packed)

    @cached_property
    def places(self) -> tuple[Array, Array]:
        """The row and the column of each element, both shaped (register, lane, place in the register)."""
        register, lane, place = np.indices((self.registers, WARP_SIZE, self.packed))
        tile, in_run = np.divmod(register * self.packed + place, self.run)
        width = self.rows if self.transposed else self.columns
        tiles = self.registers * self.packed // self.run
        tiles_across = width // (LANES_A_ROW * self.run)
        tiles_down = min(self.band // TILE_ROWS, tiles // tiles_across)
        band, in_band = np.divmod(tile, tiles_across * tiles_down)
        across, down = np.divmod(in_band, tiles_down)
        row = band * self.band + down * TILE_ROWS + lane // LANES_A_ROW
        column = (across * LANES_A_ROW + lane % LANES_A_ROW) * self.run + in_run
        return (column, row) if self.transposed else (row, column)

    def matrices(self, registers: Array) -> Array:
        """From (registers, warps, lanes) to the elements' bits, shaped (rows, columns, warps)."""
        held = (
            np.ascontiguousarray(registers).view(self.element_type).reshape(self.registers, -1, WARP_SIZE, self.packed)
        )
        matrices = np.empty((self.rows, self.columns, held.shape[1]), self.element_type)
        matrices[self.places] = held.transpose(0, 2, 3, 1)
        return matrices

    def in_registers(self, matrices: Array) -> Array:
        """The inverse of `matrices`, shaped (registers, warps, lanes)."""
        held = np.ascontiguousarray(matrices[self.places].transpose(0, 3, 1, 2))
        return held.view(self.register_type)[..., 0]


def operands(m: int, n: int, k: int, factor_bits: int, accumulator_bits: int) -> tuple[Fragment, Fragment, Fragment]:
    """A, B, and C or D. A factor's runs fill a register, and an accumulator's are pairs at any width.

    A tensor core takes 16 rows of A and 8 columns of B at a time. A product of 8 rows and more columns than that is
    computed as its transpose, so the two change places.
    """
    run = max(32 // factor_bits, 1)
    swapped = m == TILE_ROWS < n
    a = Fragment(m, k, factor_bits, run, band=16)
    b = Fragment(k, n, factor_bits, run, band=16 if swapped else 8, transposed=True)
    c = Fragment(m, n, accumulator_bits, run=2, band=16, transposed=swapped)
    return a, b, c
