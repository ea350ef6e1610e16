"""Ways of sharing a row among a block's threads, which several kernels use. Arrays are (terms, rows) throughout."""

from __future__ import annotations

from collections.abc import Callable

import numpy as np

from fpsim.array.adders.base import Adder
from fpsim.array.containers import Array
from fpsim.gpu.devices import WARP
from fpsim.orders.addition_patterns import halving_tree, lane_sums


def idle_threads(adder: Adder, threads: int, items: Array) -> Array:
    """The running sums of threads that have taken nothing yet."""
    return adder.zeros((threads, *items.shape[1:]))


def thread_sums(adder: Adder, items: Array, threads: int) -> Array:
    """Thread t starts from zero, and adds items t, t + threads and so on."""
    return lane_sums(adder, items, threads, idle_threads(adder, threads, items))


def take_items(adder: Adder, running: Array, items: Array, first_thread: int = 0) -> Array:
    """Threads from `first_thread` on take one item each, for as long as there are items."""
    taking = slice(first_thread, first_thread + len(items))
    taken = adder.fold(items[None], running[taking])
    return np.concatenate([running[: taking.start], taken, running[taking.stop :]])


def take_vectors(adder: Adder, running: Array, items: Array, vector: int) -> Array:
    """Thread t takes vectors t, t + threads and so on, and adds their items to its one running sum in turn."""
    threads = len(running)
    vectors = items.reshape(len(items) // vector, vector, *items.shape[1:])
    for first in range(0, len(vectors), threads):
        loaded = vectors[first : first + threads].swapaxes(0, 1)
        busy = loaded.shape[1]
        running = np.concatenate([adder.fold(loaded, running[:busy]), running[busy:]])
    return running


def block_total(adder: Adder, threads: Array) -> Array:
    """A halving tree in each warp, then one across the warps."""
    lanes = threads.reshape(len(threads) // WARP, WARP, *threads.shape[1:]).swapaxes(0, 1)
    warps = halving_tree(adder, lanes)[0]
    return np.asarray(halving_tree(adder, warps)[0])


def by_shift(adder: Adder, items: Array, shifts: Array, total: Callable[[Array, int], Array]) -> Array:
    """Each row's `total(items, shift)`, where its shift is how far past a vector's boundary it starts."""
    distinct = np.unique(shifts).tolist()
    if len(distinct) == 1:
        return total(items, distinct[0])
    totals = adder.zeros(shifts.shape)
    for shift in distinct:
        totals[shifts == shift] = total(items[:, shifts == shift], shift)
    return totals
