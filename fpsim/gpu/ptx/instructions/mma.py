"""Instructions that a whole warp runs on matrices: `mma`, and `ldmatrix`, `stmatrix` and `movmatrix`, which feed it."""

from __future__ import annotations

import math
import re
from collections.abc import Sequence
from functools import reduce
from typing import NamedTuple

import numpy as np

from fpsim.array.containers import Array
from fpsim.gpu.machine.undefined import ADDRESS, filled, worst
from fpsim.gpu.ptx.instructions import fragments
from fpsim.gpu.ptx.instructions.base import Decoder, Joinable, MarksReader, Reader, Step, Writer, decodes
from fpsim.gpu.ptx.instructions.fragments import LANES_A_ROW, TILE_ROWS, Fragment
from fpsim.gpu.ptx.instructions.mark_rules import or_zeros
from fpsim.gpu.ptx.instructions.memory import take_state_space
from fpsim.gpu.ptx.instructions.mma_arithmetic import BITS, Product
from fpsim.gpu.ptx.parsing.syntax import WARP_SIZE
from fpsim.gpu.ptx.running.active_threads import Active
from fpsim.gpu.ptx.running.threads import Threads

Shape = tuple[int, int, int]

# The shapes of `mma` for each type of factor. binary16's m8n8k4 is left out: it is four products by eight lanes each.
_SHAPES = {
    **dict.fromkeys(("f16", "bf16"), ("m16n8k8", "m16n8k16")),
    **dict.fromkeys(("e4m3", "e5m2"), ("m16n8k32",)),
    **dict.fromkeys(("s8", "u8"), ("m8n8k16", "m16n8k16", "m16n8k32")),
    "tf32": ("m16n8k4", "m16n8k8"),
    "f64": ("m8n8k4", "m16n8k4", "m16n8k8", "m16n8k16"),
}
_WORD = np.dtype("u4")


class _Operands(NamedTuple):
    """The registers of a product's A, B and C, and those of its D."""

    reads: list[list[Reader]]
    writes: list[Writer]


def take_shape(op: Decoder, choices: Sequence[str]) -> Shape:
    """m, n and k, from a modifier such as `.m16n8k16`."""
    m, n, k = map(int, re.findall(r"\d+", op.require(*choices)))
    return m, n, k


def take_convergence(op: Decoder) -> None:
    """`.sync.aligned`: the lanes of a warp must all be at the instruction."""
    op.require("sync")
    op.flag("aligned")


def whole_warps(threads: Threads) -> Array | None:
    """The (blocks or 1, warps) mask of the active warps, or None for all. A warp that is partly active is a fault."""
    lanes = threads.active.lanes
    if lanes.mask is not None and lanes.count != lanes.warps * WARP_SIZE:
        assert lanes.active is not None
        missing = threads.from_warps(lanes.active[..., None]) & ~lanes.mask
        row, column = threads.group.first_thread(missing)
        what = f"a matrix instruction needs its whole warp, and lane {column % WARP_SIZE} is not at it"
        raise threads.group.fault(what, row, column)
    return lanes.active


def register_kind(fragment: Fragment) -> str:
    return f"b{8 * fragment.register_type.itemsize}"


@decodes("mma")
def multiply_accumulate(op: Decoder) -> Step:
    take_convergence(op)
    d, a, b, c = (op.type(*BITS) for _ in range(4))
    if a not in _SHAPES or c != d:
        raise op.refuse("fpsim has no model of a product of these types")
    shape = take_shape(op, _SHAPES[a])
    if (op.take("row", "col"), op.take("row", "col")) != ("row", "col"):
        raise op.refuse("it needs .row.col")
    return product_step(op, Product(a, b, c, op.flag("satfinite")), shape)


def product_step(op: Decoder, product: Product, shape: Shape, factor_registers: int | None = None) -> Step:
    """`d, a, b, c`. Given more `factor_registers` than a factor needs, the rest are copies, and are not read."""
    device = op.scope.device
    if not product.modelled:
        raise op.refuse("fpsim has no model of a product of these types")
    if not product.runs_on(device):
        raise op.refuse(f"{device} has no tensor core for .{product.a}")
    op.expect(4)
    a, b, c = fragments.operands(*shape, BITS[product.a], BITS[product.accumulator])
    writes = op.writers(0, register_kind(c), c.registers)
    reads: list[list[Reader]] = []
    marks_reads: list[list[MarksReader]] = []
    for position, fragment, listed in ((1, a, factor_registers), (2, b, factor_registers), (3, c, None)):
        reads.append(op.readers(position, register_kind(fragment), listed or fragment.registers)[: fragment.registers])
        marks_reads.append(op.marks_readers(position, register_kind(fragment))[: fragment.registers])
    m, n, k = shape
    flops = 0 if product.accumulator == "s32" else 2 * m * n * k // WARP_SIZE

    def run(
        threads: Threads, instructions: Sequence[_Operands], marks: Sequence[Array | None] = (None,) * c.registers
    ) -> None:
        """Several instructions are as one with so many times the warps."""
        blocks, width = threads.group.shape
        grid = len(instructions), blocks, width // WARP_SIZE
        active = whole_warps(threads)
        chosen = slice(None) if active is None else np.flatnonzero(np.broadcast_to(active, grid))
        matrices = []
        for which, fragment in enumerate((a, b, c)):
            by_register = [each.reads[which][i] for i in range(fragment.registers) for each in instructions]
            held = _by_warp(threads, by_register).reshape(fragment.registers, -1, WARP_SIZE)
            matrices.append(fragment.matrices(held[:, chosen]))
        result = c.in_registers(product.compute(device, *matrices))
        if active is not None:
            result, computed = np.zeros((c.registers, math.prod(grid), WARP_SIZE), c.register_type), result
            result[:, chosen] = computed
        by_instruction = result.reshape(c.registers, -1, blocks, width).swapaxes(0, 1)
        for each, registers in zip(instructions, by_instruction, strict=True):
            for write, register, mark in zip(each.writes, registers, marks, strict=True):
                write(threads, register, mark)
        if flops:
            for _ in instructions:
                threads.count(flops)

    own = _Operands(reads, writes)
    op.joinable = Joinable(run, own)
    op.moves_marks(lambda: lambda threads: run(threads, [own], _product_marks(threads, (a, b, c), marks_reads)))
    return lambda threads: run(threads, [own])


def _product_marks(threads: Threads, shapes: Sequence[Fragment], reads: Sequence[Sequence[MarksReader]]) -> list[Array]:
    """An element of D is undefined if its row of A, its column of B or its element of C has anything that is."""
    a, b, c = (
        worst(fragment.matrices(_marks_by_warp(threads, each, fragment.register_type.itemsize)))
        for fragment, each in zip(shapes, reads, strict=True)
    )
    marks = reduce(np.maximum, (a.max(axis=1, keepdims=True), b.max(axis=0, keepdims=True), c))
    result = shapes[-1]
    return list(result.in_registers(filled(marks, result.element_type.itemsize)).reshape(-1, *threads.group.shape))


def _marks_by_warp(threads: Threads, reads: Sequence[MarksReader], size: int) -> Array:
    return _stacked(threads, [or_zeros(read(threads), size) for read in reads], 0).reshape(len(reads), -1, WARP_SIZE)


def _by_warp(threads: Threads, reads: Sequence[Reader]) -> Array:
    """Operands, shaped (operands, all the group's warps, lanes)."""
    return _stacked(threads, [read(threads) for read in reads], 0).reshape(len(reads), -1, WARP_SIZE)


def _stacked(threads: Threads, registers: Sequence[Array], axis: int) -> Array:
    """Registers at the group's whole size, along a new axis, which is 0 or -1."""
    shape, count = threads.group.shape, len(registers)
    stacked = np.empty((*shape, count) if axis else (count, *shape), registers[0].dtype)
    for i, register in enumerate(registers):
        stacked[(..., i) if axis else i] = register
    return stacked


# The other three move tiles of 8 x 8 values of 16 bits. In memory each row of a tile has an address of its own, which
# lanes 0 to 7 give for the first tile, lanes 8 to 15 for the second, and so on. A register holds one tile in row-major
# order, two values a lane.


def _take_tiles(op: Decoder) -> bool:
    """The modifiers that the three share. Returns whether tiles are transposed on the way."""
    take_convergence(op)
    op.expect(2)
    op.require("m8n8")
    op.type("b16")
    return op.flag("trans")


def _transposed(words: Array) -> Array:
    """Transpose each tile. The last axis holds whole tiles, as words."""
    values = np.ascontiguousarray(words).view(np.uint16).reshape(-1, TILE_ROWS, TILE_ROWS)
    return np.ascontiguousarray(values.swapaxes(1, 2)).view(_WORD).reshape(words.shape)


def _addressing(threads: Threads, tiles: int, marks: Array | None) -> Active:
    """The active lanes that give a row's address. The others' addresses may be anything."""
    whole_warps(threads)
    if marks is not None:
        threads.use(marks * (threads.lane_id < tiles * TILE_ROWS), ADDRESS)
    if tiles * TILE_ROWS == WARP_SIZE:
        return threads.active
    return threads.active.where(threads.lane_id < tiles * TILE_ROWS)


@decodes("ldmatrix")
def load_tiles(op: Decoder) -> Step:
    transpose = _take_tiles(op)
    tiles = int(op.require("x1", "x2", "x4")[1])
    space = take_state_space(op)
    writes = op.writers(0, "b32", tiles)
    address, address_marks = op.address(1), op.address_marks(1)
    op.moves_marks()
    op.uses_addresses = False

    def in_registers(threads: Threads, rows: Sequence[Array]) -> list[Array]:
        blocks, width = threads.group.shape
        words = _stacked(threads, rows, -1).reshape(blocks, width // WARP_SIZE, -1, WARP_SIZE)[:, :, :tiles]
        if transpose:
            words = _transposed(words)
        return [words[:, :, tile].reshape(blocks, width) for tile in range(tiles)]

    def step(threads: Threads) -> None:
        active = _addressing(threads, tiles, address_marks(threads))
        rows, marks = threads.memory.load_marked(space, active, address(threads), _WORD, LANES_A_ROW)
        held = None if marks is None else in_registers(threads, marks)
        for tile, register in enumerate(in_registers(threads, rows)):
            writes[tile](threads, register, None if held is None else held[tile])

    return step


@decodes("stmatrix")
def store_tiles(op: Decoder) -> Step:
    transpose = _take_tiles(op)
    tiles = int(op.require("x1", "x2", "x4")[1])
    space = take_state_space(op)
    address, address_marks = op.address(0), op.address_marks(0)
    reads, marks_reads = op.readers(1, "b32", tiles), op.marks_readers(1, "b32")
    op.moves_marks(lambda: lambda threads: step(threads, in_rows(threads, _marks_by_warp(threads, marks_reads, 4))))
    op.uses_addresses = False

    def in_rows(threads: Threads, registers: Array) -> list[Array]:
        held = registers.swapaxes(0, 1)
        words = np.zeros((len(held), WARP_SIZE // TILE_ROWS, WARP_SIZE), _WORD)
        words[:, :tiles] = _transposed(held) if transpose else held
        return list(np.moveaxis(words.reshape(*threads.group.shape, LANES_A_ROW), -1, 0))

    def step(threads: Threads, marks: list[Array] | None = None) -> None:
        active = _addressing(threads, tiles, address_marks(threads))
        threads.memory.store(space, active, address(threads), in_rows(threads, _by_warp(threads, reads)), marks)

    return step


@decodes("movmatrix")
def transpose_tile(op: Decoder) -> Step:
    if not _take_tiles(op):
        raise op.refuse("it needs .trans")
    write = op.writer(0, "b32")
    read, read_marks = op.reader(1, "b32"), op.marks_reader(1, "b32")
    op.moves_marks()

    def transposed(threads: Threads, words: Array) -> Array:
        return threads.from_warps(_transposed(threads.by_warp(words)))

    def step(threads: Threads) -> None:
        whole_warps(threads)
        marks = read_marks(threads)
        write(threads, transposed(threads, read(threads)), None if marks is None else transposed(threads, marks))

    return step
