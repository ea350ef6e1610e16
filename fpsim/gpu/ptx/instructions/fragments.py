"""Fragments: how a warp holds a matrix in its registers.

Every layout of `mma`, `ldmatrix` and `wmma` is made of tiles with 8 rows. Each four lanes hold one row of a tile, and
each of them a *run* of neighbouring elements. A lane holds its run of the first tile, then of the one below, and so
down and across the matrix. With runs of 2, a 16 x 16 matrix is:

    lane 0 holds (0,0) (0,1)   (8,0) (8,1)   (0,8) (0,9)   (8,8) (8,9)
    lane 1 holds (0,2) (0,3)   (8,2) (8,3)   ...
    lane 4 holds (1,0) (1,1)   (9,0) (9,1)   ...
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np

from fpsim.array.containers import Array
from fpsim.gpu.devices import WARP

TILE_ROWS = 8
LANES_A_ROW = WARP // TILE_ROWS


@dataclass(frozen=True)
class Fragment:
    """A `rows` x `columns` matrix of `bits`-bit elements. A `transposed` one has the layout of its transpose."""

    rows: int
    columns: int
    bits: int
    run: int
    transposed: bool = False

    @property
    def register_type(self) -> np.dtype[Any]:
        return np.dtype(f"u{max(self.bits, 32) // 8}")

    @property
    def element_type(self) -> np.dtype[Any]:
        return np.dtype(f"u{self.bits // 8}")

    @property
    def packed(self) -> int:
        """Elements in a register, of which the first has the lowest bits."""
        return self.register_type.itemsize // self.element_type.itemsize

    @property
    def registers(self) -> int:
        """How many each lane needs."""
        return self.rows * self.columns // (WARP * self.packed)

    @cached_property
    def places(self) -> tuple[Array, Array]:
        """The row and the column of each element, both shaped (register, lane, place in the register)."""
        register, lane, place = np.indices((self.registers, WARP, self.packed))
        tile, in_run = np.divmod(register * self.packed + place, self.run)
        height = self.columns if self.transposed else self.rows
        across, down = np.divmod(tile, height // TILE_ROWS)
        row = down * TILE_ROWS + lane // LANES_A_ROW
        column = (across * LANES_A_ROW + lane % LANES_A_ROW) * self.run + in_run
        return (column, row) if self.transposed else (row, column)

    def matrices(self, registers: Sequence[Array]) -> Array:
        """From registers shaped (warps, lanes) to the elements' bits, shaped (rows, columns, warps)."""
        held = np.stack(registers).view(self.element_type).reshape(self.registers, -1, WARP, self.packed)
        matrices = np.empty((self.rows, self.columns, held.shape[1]), self.element_type)
        matrices[self.places] = held.transpose(0, 2, 3, 1)
        return matrices

    def in_registers(self, matrices: Array) -> Array:
        """The inverse of `matrices`, shaped (registers, warps, lanes)."""
        held = np.ascontiguousarray(matrices[self.places].transpose(0, 3, 1, 2))
        return held.view(self.register_type)[..., 0]


def left_factor(m: int, k: int, bits: int) -> Fragment:
    """A, whose runs fill a register."""
    return Fragment(m, k, bits, run=max(32 // bits, 1))


def right_factor(k: int, n: int, bits: int) -> Fragment:
    """B, whose runs go down its columns."""
    return Fragment(k, n, bits, run=max(32 // bits, 1), transposed=True)


def accumulator(m: int, n: int, bits: int) -> Fragment:
    """C or D, whose runs are pairs at any width."""
    return Fragment(m, n, bits, run=2)
