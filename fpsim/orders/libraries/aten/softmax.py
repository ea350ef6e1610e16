"""softmax and log_softmax (SoftMax.cu, PersistentSoftmax.cuh). Five kernels differ only in how a row is summed."""

from __future__ import annotations

import math
from functools import partial

import numpy as np

from fpsim.array.adders.base import Adder
from fpsim.array.adders.calculator import values_of
from fpsim.array.containers import Array
from fpsim.gpu.devices import WARP
from fpsim.ieee.formats import BFLOAT16, BINARY16
from fpsim.orders.addition_patterns import halving_tree, lane_sums, power_of_two_below
from fpsim.orders.libraries.aten.context import HALVES, KernelContext, widened
from fpsim.orders.libraries.aten.threads import (
    block_total,
    by_shift,
    idle_threads,
    take_items,
    take_vectors,
    thread_sums,
)

BLOCK = 1024
# The longest row that one warp keeps in its registers: in items, in bytes, and from binary16 into binary32.
WARP_ITEMS = 2048
WARP_BYTES = 8192
WIDENING_WARP_ITEMS = 1024
# The most items that each thread of a block keeps in its registers.
REGISTERS = 9
VECTOR_BYTES = 16
SHARED_BYTES = 48 * 1024
# Along another axis, threads share a sum only if it has at least this many terms, at most this far apart.
SPATIAL_SPLIT = 64


def _streamed_total(adder: Adder, vector: int, items: Array, shift: int) -> Array:
    """From global memory: a misaligned row's first block of items, whole rounds of vectors, then single items."""
    head = BLOCK - shift if shift else 0
    tail = len(items) - (len(items) - head) % (vector * BLOCK)
    threads = take_items(adder, idle_threads(adder, BLOCK, items), items[:head], first_thread=shift)
    threads = take_vectors(adder, threads, items[head:tail], vector)
    return block_total(adder, lane_sums(adder, items[tail:], BLOCK, threads))


def _last_axis_totals(launch: KernelContext, items: Array, offset: int) -> Array:
    adder, storage = launch.calculator, launch.call.storage
    n, rows = items.shape
    # Asked for a binary32 result, PyTorch reads binary16 as it is, but makes a binary32 copy of bfloat16.
    wide_result = launch.call.result_format not in HALVES and launch.call.arithmetic.format not in HALVES
    widening = wide_result and storage == BINARY16
    if wide_result and storage == BFLOAT16:
        storage, offset = widened(storage), 0
    size = storage.width // 8
    if n <= (WIDENING_WARP_ITEMS if widening else min(WARP_ITEMS, WARP_BYTES // size)):
        lanes = min(WARP, 1 << (n - 1).bit_length())
        return np.asarray(halving_tree(adder, thread_sums(adder, items, lanes))[0])
    if n <= REGISTERS * BLOCK and not widening:
        return block_total(adder, thread_sums(adder, items, BLOCK))
    vector = VECTOR_BYTES // size
    room = SHARED_BYTES - BLOCK // WARP * widened(storage).width // 8
    if n < room // size and n % vector == offset % vector == 0:
        return block_total(adder, take_vectors(adder, idle_threads(adder, BLOCK, items), items, vector))
    shifts = (offset + n * np.arange(rows)) % vector
    return by_shift(adder, items, shifts, partial(_streamed_total, adder, vector))


def _normalised(launch: KernelContext, x: Array, axis: int, logarithm: bool) -> Array:
    if not x.size:
        return launch.store(launch.load(x))
    tensor = np.atleast_1d(launch.load(x))
    inner = math.prod(tensor.shape[axis % tensor.ndim + 1 :])
    moved = np.moveaxis(tensor, axis, 0)
    items = moved.reshape(len(moved), -1)
    largest = np.take_along_axis(items, values_of(items).argmax(axis=0)[None], axis=0)
    shifted = launch.apply("sub", items, largest)
    powers = launch.apply("exp", shifted)
    if inner == 1:
        totals = _last_axis_totals(launch, powers, launch.offset_once_contiguous(x))
    else:
        lanes = power_of_two_below(min(len(items), BLOCK // inner)) if inner <= SPATIAL_SPLIT <= len(items) else 1
        totals = halving_tree(launch.calculator, thread_sums(launch.calculator, powers, lanes))[0]
    if logarithm:
        results = launch.apply("sub", shifted, launch.apply("log", totals))
    else:
        results = launch.apply("div", powers, totals)
    return launch.store(np.moveaxis(results.reshape(moved.shape), 0, axis).reshape(x.shape))


def softmax(launch: KernelContext, x: Array, axis: int = -1) -> Array:
    return _normalised(launch, x, axis, logarithm=False)


def log_softmax(launch: KernelContext, x: Array, axis: int = -1) -> Array:
    return _normalised(launch, x, axis, logarithm=True)
