"""The reduction kernels behind the GPU orders, written against the interface that users get.

Their memory operations drive the clock, so they are frozen along with its constants.
"""

from __future__ import annotations

from typing import Any

from fpsim.gpu.machine.memory import Buffer
from fpsim.gpu.python.warp import Warp
from fpsim.orders.addition_patterns import power_of_two_below


def halving_offsets(w: Warp) -> list[int]:
    """16, 8, 4, 2, 1 for a warp of 32 threads."""
    return [w.warp_size >> step for step in range(1, w.warp_size.bit_length())]


def warp_total(w: Warp, value: Any) -> Any:
    """A halving tree of shuffles. Lane 0 ends with the warp's sum."""
    for offset in halving_offsets(w):
        value = value + w.shfl_down(value, offset)
    return value


def block_total(w: Warp, value: Any) -> Any:
    """A halving tree in shared memory. Thread 0 ends with the block's sum."""
    partial, thread = w.shared("partial", w.block), w.thread_id
    w.store(partial, thread, value)
    w.barrier()
    stride = power_of_two_below(w.block - 1)
    while stride:
        active = thread < min(stride, w.block - stride)
        pair = w.load(partial, thread, mask=active) + w.load(partial, thread + stride, mask=active)
        w.store(partial, thread, pair, mask=active)
        w.barrier()
        stride //= 2
    return w.load(partial, 0, mask=thread == 0)


def own_element(w: Warp, x: Buffer) -> Any:
    return w.load(x, w.global_id, mask=w.global_id < len(x))


def warp_sum(w: Warp, x: Buffer, out: Buffer) -> None:
    """One atomic for each warp that has any data."""
    total = warp_total(w, own_element(w, x))
    w.atomic_add(out, 0, total, mask=(w.lane == 0) & (w.global_id < len(x)))


def atomic_sum(w: Warp, x: Buffer, out: Buffer) -> None:
    """One atomic for each element."""
    w.atomic_add(out, 0, own_element(w, x), mask=w.global_id < len(x))


def block_sum(w: Warp, x: Buffer, out: Buffer) -> None:
    """One atomic for each block."""
    w.atomic_add(out, 0, block_total(w, own_element(w, x)), mask=w.thread_id == 0)


def block_partials(w: Warp, x: Buffer, partials: Buffer) -> None:
    """The first of two passes: each block stores its sum."""
    w.store(partials, w.block_id, block_total(w, own_element(w, x)), mask=w.thread_id == 0)


def final_sum(w: Warp, partials: Buffer, out: Buffer) -> None:
    """The second pass, in one block: thread t adds partials t, t + block and so on, then the tree."""
    total = own_element(w, partials)
    for first in range(w.block, len(partials), w.block):
        index = w.thread_id + first
        total = total + w.load(partials, index, mask=index < len(partials))
    w.store(out, 0, block_total(w, total), mask=w.thread_id == 0)


def shuffled_block_total(w: Warp, value: Any) -> Any:
    """Shuffles in each warp, and then in the first warp over the warps' sums. Thread 0 ends with the block's sum."""
    warps = -(-w.block // w.warp_size)
    partial = w.shared("partial", warps)
    w.store(partial, w.thread_id // w.warp_size, warp_total(w, value), mask=w.lane == 0)
    w.barrier()
    return warp_total(w, w.load(partial, w.thread_id, mask=w.thread_id < warps))


def strided_total(w: Warp, x: Buffer) -> Any:
    """Each thread starts from zero, and adds its own element and every one that is a whole grid further on."""
    total = w.load(x, 0, mask=False)
    for first in range(0, len(x), w.grid * w.block):
        index = w.global_id + first
        total = total + w.load(x, index, mask=index < len(x))
    return total


def grid_stride_sum(w: Warp, x: Buffer, out: Buffer) -> None:
    """One atomic for each block of a grid whose size does not depend on the data's."""
    w.atomic_add(out, 0, shuffled_block_total(w, strided_total(w, x)), mask=w.thread_id == 0)


def grid_stride_partials(w: Warp, x: Buffer, partials: Buffer) -> None:
    """Each block stores its sum. Launched again with one block, it adds those up."""
    w.store(partials, w.block_id, shuffled_block_total(w, strided_total(w, x)), mask=w.thread_id == 0)


def scatter(w: Warp, x: Buffer, target: Buffer, out: Buffer) -> None:
    """One atomic for each element, at the cell that `target` gives it."""
    w.atomic_add(out, own_element(w, target), own_element(w, x), mask=w.global_id < len(x))
