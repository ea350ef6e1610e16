"""Grids and blocks of up to three dimensions. The machine numbers blocks and threads as CUDA does, x fastest."""

from __future__ import annotations

from typing import Any, NamedTuple

from fpsim import limits
from fpsim.errors import InputError, quoted, whole_number
from fpsim.gpu.devices import MAX_BLOCK


class Dim3(NamedTuple):
    """The extents of a grid or a block, or the coordinates of a block or a thread."""

    x: Any
    y: Any = 1
    z: Any = 1

    @property
    def size(self) -> int:
        return int(self.x * self.y * self.z)

    def coordinates(self, number: Any) -> Dim3:
        """The coordinates of the block or thread with this number, which may be an array."""
        return Dim3(number % self.x, number // self.x % self.y, number // (self.x * self.y))


def _extents(name: str, given: Any, most: int) -> Dim3:
    if not isinstance(given, tuple | list):
        return Dim3(whole_number(name, given, 1, most))
    if not 1 <= len(given) <= len(Dim3._fields):
        raise InputError(f"{name} is a whole number or a tuple of up to three, not {quoted(given)}")
    extents = Dim3(*(whole_number(f"each extent of {name}", extent, 1, most) for extent in given))
    whole_number(f"the size of {name} {tuple(given)}", extents.size, 1, most)
    return extents


def launch_extents(grid: Any, block: Any) -> tuple[Dim3, Dim3]:
    """A launch's `grid` and `block` arguments, checked."""
    grid_dim = _extents("grid", grid, limits.KERNEL_THREADS)
    block_dim = _extents("block", block, MAX_BLOCK)
    limits.check("threads", grid_dim.size * block_dim.size, limits.KERNEL_THREADS)
    return grid_dim, block_dim
