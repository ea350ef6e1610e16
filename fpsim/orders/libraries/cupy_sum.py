"""`cupy.sum`, for a whole contiguous float32 array. It is deterministic."""

from __future__ import annotations

from dataclasses import dataclass
from itertools import pairwise

import numpy as np

from fpsim.array.adders.base import Adder, Terms
from fpsim.array.containers import Array
from fpsim.errors import InputError, no_model
from fpsim.gpu.devices import WARP, CubTuning, Device, require_cuda
from fpsim.ieee.arithmetic import Arithmetic
from fpsim.ieee.formats import BINARY32
from fpsim.orders.addition_patterns import adjacent_tree, halving_tree, lane_sums, power_of_two_below
from fpsim.orders.base import Context, Task, option
from fpsim.orders.libraries.base import LibraryOrder, parse_version

ITEMS_PER_THREAD = 16


@dataclass(frozen=True)
class _CubPolicy:
    threads: int
    vector: int
    left_to_right: bool

    @property
    def tile(self) -> int:
        return ITEMS_PER_THREAD * self.threads


def _thread_values(adder: Adder, tiles: Array, running: Array | None, policy: _CubPolicy) -> Array:
    """Each thread's value after one more full tile for each of several blocks: (blocks, threads)."""
    loads = tiles.reshape(-1, ITEMS_PER_THREAD // policy.vector, policy.threads, policy.vector)
    items = loads.transpose(1, 3, 0, 2).reshape(ITEMS_PER_THREAD, -1, policy.threads)
    if policy.left_to_right:
        return adder.fold(items, running)
    return adjacent_tree(adder, items if running is None else np.concatenate([running[None], items]))


def _block_values(adder: Adder, threads: Array) -> Array:
    """From (blocks, valid threads) to one value a block: a tree in each warp, then the warps in turn."""
    whole = threads.shape[1] // WARP * WARP
    warps = [adjacent_tree(adder, threads[:, :whole].reshape(len(threads), -1, WARP).T)] if whole else []
    if whole < threads.shape[1]:
        warps.append(adjacent_tree(adder, threads[:, whole:].T)[None])
    return adder.fold(np.concatenate(warps))


def cub_blocks(adder: Adder, items: Array, blocks: int, policy: _CubPolicy) -> Array:
    """CUB's DeviceReduce: block b takes tiles b, b + blocks and so on. Returns each block's result."""
    tile = policy.tile
    full = len(items) // tile
    results = []
    # The block with the partial tile goes alone, and the rest go in groups that fit the cache.
    last = full % blocks
    edges = sorted({*range(0, blocks, 64), last, last + 1, blocks})
    for low, high in pairwise(edges):
        running = None
        for first in range(low, full, blocks):
            running = _thread_values(adder, items[first * tile : (first + high - low) * tile], running, policy)
        if low == last and full * tile < len(items):
            so_far = None if running is None else running[0]
            running = lane_sums(adder, items[full * tile :], policy.threads, so_far)[None]
        assert running is not None
        results.append(_block_values(adder, running))
    return np.concatenate(results)


@dataclass(frozen=True)
class CuPySum(LibraryOrder):
    """cupy.sum, which calls CUB: tiles of 16 items a thread, then a second pass."""

    name = "cupy"
    from_zero, follows_memory, on_gpu = True, True, True

    version: str = option("14")
    max_blocks: int = option(0, range(1, 2**31))
    aligned: bool = option(True)
    accelerator: str = option("cub", ("cub", "none"))

    def __post_init__(self) -> None:
        if not 11 <= parse_version(self.name, self.version)[0] <= 14:
            raise InputError(f"order cupy has no model for version {self.version}: it covers 11 to 14")

    def check(self, task: Task) -> None:
        require_cuda(task.device, f"order {self.name}")
        layout = task.layout
        problem = None
        if task.averages or layout is None:
            problem = task.op
        elif task.storage != BINARY32 or task.arithmetic.format != BINARY32:
            problem = str(task.arithmetic.format if task.storage == BINARY32 else task.storage)
        elif task.axis is not None and len(layout.shape) > 1:
            problem = f"a sum along axis {task.axis}"
        elif not layout.contiguous:
            problem = "a strided or reversed view (copy it first)"
        if problem:
            raise no_model(self.name, problem, "it covers the sum of a whole contiguous binary32 array")

    def _policy(self, device: Device, aligned: bool) -> _CubPolicy:
        version = parse_version(self.name, self.version)
        tuning = device.cub_tuning if version[0] >= 14 else CubTuning()
        return _CubPolicy(tuning.threads, tuning.vector if aligned else 1, left_to_right=version <= (13, 3))

    def _cap(self, device: Device) -> int:
        per_sm = device.resident_blocks(self._policy(device, aligned=True).threads) // device.sms
        return self.max_blocks or 5 * device.sms * (device.cub_tuning.blocks_per_sm or per_sm)

    def evidence(self, task: Task) -> str:
        policy = self._policy(task.device, aligned=True)
        evidence = "source" if task.arithmetic == Arithmetic(BINARY32) and task.device.preset else "model"
        # The size of the grid is known only from source, so it weakens the evidence wherever it matters.
        capped = not self.max_blocks and task.n > self._cap(task.device) * policy.tile
        interpreted = self.accelerator == "cub" and not policy.left_to_right and not capped
        return "compiled-code" if interpreted and evidence == "source" else evidence

    def add_up(self, terms: Terms, adder: Adder, context: Context, start: Array | None) -> Array:
        items = adder.round_products(terms)
        device = context.task.device
        if self.accelerator == "none":
            # CuPy's own kernel, which it compiles with -ftz=true.
            flushing = adder.within(adder.arithmetic.replace(flush_subnormals=True))
            lanes = 512 // power_of_two_below(max(1, 512 // len(items)))
            return halving_tree(flushing, lane_sums(flushing, items, lanes, adder.zeros((lanes,))))[0, ...]
        policy = self._policy(device, self.aligned)
        blocks = min(-(-len(items) // policy.tile), self._cap(device))
        partials = cub_blocks(adder, items, blocks, policy)
        second_pass = cub_blocks(adder, partials, 1, self._policy(device, aligned=True))
        return adder.add(adder.zeros(()), second_pass[0, ...])
