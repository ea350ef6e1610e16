"""Matrix products as a GPU kernel computes them: tiles in shared memory, with or without splitting K."""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import Any

import numpy as np

from fpsim.array.adders import Adder, Products, Terms
from fpsim.array.containers import Array, pieces
from fpsim.errors import UnsupportedError
from fpsim.gpu.machine.memory import Buffer
from fpsim.gpu.python.warp import Warp
from fpsim.orders.base import Context, Order, Task, option
from fpsim.orders.kernels import own_element


def tile_product(w: Warp, a: Buffer, b: Buffer, out: Buffer, tile: int, splits: int, fused: bool, mode: str) -> None:
    """One thread an output. A block owns a tile of the result and one of `splits` slices of K.

    `mode` says what becomes of a thread's sum: it "continues" from the output and replaces it, is added
    to it by an "atomic", or goes to that slice's plane of a "workspace".
    """
    (rows, depth), columns = a.shape, b.shape[1]
    across, tiles, span = -(-columns // tile), w.grid // splits, -(-depth // splits)
    y, x, part = w.thread_id // tile, w.thread_id % tile, w.block_id // tiles
    row, column = w.block_id % tiles // across * tile + y, w.block_id % across * tile + x
    inside = (row < rows) & (column < columns)
    end = np.minimum((part + 1) * span, depth)
    a_tile, b_tile = w.shared("a", tile * tile), w.shared("b", tile * tile)
    total: Any = w.load(out, row * columns + column, mask=inside & (mode == "continues"))
    for offset in range(0, span, tile):
        k = part * span + offset
        w.store(a_tile, w.thread_id, w.load(a, row * depth + k + x, mask=(row < rows) & (k + x < end)))
        w.store(b_tile, w.thread_id, w.load(b, (k + y) * columns + column, mask=(column < columns) & (k + y < end)))
        w.barrier()
        for i in range(min(tile, span - offset)):
            left, right = w.load(a_tile, y * tile + i), w.load(b_tile, i * tile + x)
            total = w.fma(left, right, total) if fused else total + left * right
        w.barrier()
    if mode == "atomic":
        w.atomic_add(out, row * columns + column, total, mask=inside)
    else:
        w.store(out, (part * rows + row) * columns + column, total, mask=inside)


def add_planes(w: Warp, workspace: Buffer, out: Buffer) -> None:
    """Deterministic split-K's second launch: each output takes its partial sums in order."""
    total, inside = own_element(w, out), w.global_id < len(out)
    for first in range(0, len(workspace), len(out)):
        total = total + w.load(workspace, w.global_id + first, mask=inside)
    w.store(out, w.global_id, total, mask=inside)


@dataclass(frozen=True)
class ProductOrder(Order):
    family, from_zero, chained, on_gpu = "matmul", True, True, True

    def check(self, task: Task) -> None:
        if task.op not in ("dot", "matmul"):
            raise UnsupportedError(f"order {self.name} is for dot and matmul, not for {task.op}")


@dataclass(frozen=True)
class Tiled(ProductOrder):
    """A shared-memory kernel: one thread an output, adding along K."""

    name, divisible = "tiled", False
    tile: int = option(16, range(1, 33))

    def depth(self, n: int) -> int | None:
        return n

    def multiply(self, a: Buffer, b: Buffer, out: Buffer, fused: bool, adder: Adder, context: Context) -> Array:
        return self._launch(a, b, out, 1, fused, "continues", adder, context)

    def _launch(
        self, a: Buffer, b: Buffer, out: Buffer, splits: int, fused: bool, mode: str, adder: Adder, context: Context
    ) -> Array:
        grid = -(-a.shape[0] // self.tile) * -(-b.shape[1] // self.tile) * splits
        shape = {"grid": grid, "block": self.tile**2, "batch": out.data.shape[:-1], "progress": context.progress}
        return context.launch(tile_product, a, b, out, self.tile, splits, fused, mode, adder=adder, **shape)[-1]

    def add_up(self, terms: Terms, adder: Adder, context: Context, start: Array | None) -> Array:
        assert isinstance(terms, Products)
        depth, shape, fmt = len(terms), terms.shape[1:], adder.arithmetic.format
        batch, (rows, columns) = (shape[:-2], shape[-2:]) if context.task.op == "matmul" else (shape, (1, 1))
        a, b = (np.moveaxis(x, 0, -1) for x in (terms.a, terms.b))
        if context.task.op == "matmul":
            a, b = a[..., 0, :], b[..., 0, :, :].swapaxes(-1, -2)
        a, b = (np.broadcast_to(x, batch + x.shape[len(batch) :]).reshape(math.prod(batch), -1) for x in (a, b))
        out = adder.zeros(shape)
        if start is not None:
            out[...] = start
        out = out.reshape(len(a), -1)
        for piece in pieces(len(a), 256):
            matrices = Buffer("a", a[piece], fmt, (rows, depth)), Buffer("b", b[piece], fmt, (depth, columns))
            out[piece] = self.multiply(*matrices, Buffer("out", out[piece].copy(), fmt), terms.fused, adder, context)
        return out.reshape(shape)


@dataclass(frozen=True)
class SplitK(Tiled):
    """K is cut into slices, whose sums meet by atomics, or in order if deterministic."""

    name, flushes = "split-k", True
    splits: int = option(4, range(1, 4097))
    deterministic: bool = option(False)

    @property
    def seeded(self) -> bool:
        return not self.deterministic

    def depth(self, n: int) -> int | None:
        return -(-n // self.splits) + self.splits

    def multiply(self, a: Buffer, b: Buffer, out: Buffer, fused: bool, adder: Adder, context: Context) -> Array:
        if not self.deterministic:
            return self._launch(a, b, out, self.splits, fused, "atomic", adder, context)
        batch = out.data.shape[:-1]
        empty = Buffer("workspace", adder.zeros((*batch, self.splits * out.size)), out.format)
        planes = Buffer(
            "workspace", self._launch(a, b, empty, self.splits, fused, "workspace", adder, context), out.format
        )
        return context.launch(add_planes, planes, out, adder=adder, grid=-(-out.size // 256), block=256, batch=batch)[
            -1
        ]
