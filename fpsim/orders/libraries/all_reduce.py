"""All-reduce: each rank, or process, holds a buffer, and all end with the buffers' elementwise sum.

The ranks lie along axis 0, and the other axes are one buffer in C order. Every addition rounds to the buffer's dtype.
In a *ring* the buffer is cut into chunks. Each chunk travels once round the ring, gathering every rank's values, and
ends at its *owner*. So the order of an element's additions depends on where in the buffer it lies.
"""

from __future__ import annotations

import math
from abc import abstractmethod
from dataclasses import dataclass

import numpy as np

from fpsim import limits
from fpsim.array.adders.base import Adder, Terms
from fpsim.array.containers import Array
from fpsim.errors import InputError, no_model, quoted
from fpsim.gpu.devices import require_cuda
from fpsim.ieee.arithmetic import Arithmetic
from fpsim.orders.addition_patterns import power_of_two_below
from fpsim.orders.base import Context, Task, option
from fpsim.orders.libraries.aten.context import check_dtypes
from fpsim.orders.libraries.base import LibraryOrder

GLOO_SEGMENT_BYTES = 2**20
# NCCL's Simple protocol sends half of its 4 MiB buffer at a time, and aligns every chunk.
NCCL_CHUNK_BYTES = 2**21
NCCL_ALIGNMENT = 16
# Channels are dealt cells whose size varies by release and protocol. Each size divides this one.
NCCL_CELL_BYTES = 2**14
# A tree is walked a rank at a time.
MOST_TREE_RANKS = 2**16


def _elements(task: Task) -> int:
    """The length of one rank's buffer."""
    assert task.layout is not None
    return math.prod(task.layout.shape[1:])


def _item_bytes(task: Task) -> int:
    return task.arithmetic.format.width // 8


def ring_sums(adder: Adder, items: Array, owners: Array, ring: Array) -> Array:
    """Each column is added from the rank after its owner, round to its owner. `owners` are places in `ring`."""
    sums = adder.zeros(items.shape[1:])
    for owner in np.flatnonzero(np.bincount(owners)).tolist():
        chunk = np.flatnonzero(owners == owner)
        sums[chunk] = adder.fold(items[np.ix_(np.roll(ring, -owner - 1), chunk)])
    return sums


def children(rank: int, ranks: int) -> list[int]:
    """In NCCL's binary tree, a rank's lowest set bit is its height. Odd ranks are leaves, and rank 0 is the root."""
    if rank == 0:
        return [power_of_two_below(ranks - 1)] if ranks > 1 else []
    reach = (rank & -rank) // 2
    if not reach:
        return []
    room = min(reach, ranks - 1 - rank)
    return [rank - reach, rank + power_of_two_below(room)] if room else [rank - reach]


def tree_sums(adder: Adder, items: Array, rank: int = 0) -> Array:
    """A rank takes its own values, then each child's sums."""
    total = items[rank]
    for child in children(rank, len(items)):
        total = adder.add(total, tree_sums(adder, items, child))
    return np.asarray(total)


@dataclass(frozen=True)
class AllReduce(LibraryOrder):
    divisible = False

    def check(self, task: Task) -> None:
        if task.layout is None:
            raise no_model(self.name, task.op, "it covers the sum of the ranks' buffers")
        if task.averages:
            raise no_model(self.name, task.op, "scale the buffers as your framework does, and take their sum")
        if task.axis != 0 and len(task.layout.shape) > 1:
            raise no_model(self.name, "this sum", "the ranks lie along axis 0, so sum along that axis alone")
        check_dtypes(self.name, task.arithmetic.format)

    def add_up(self, terms: Terms, adder: Adder, context: Context, start: Array | None) -> Array:
        if not _elements(context.task):
            return adder.zeros(terms.shape[1:])
        # All elements' sums are equally deep, so the first can stand for them when depth is measured.
        items = adder.round_products(terms).reshape(len(terms), -1)
        sums = self.reduced(adder, items, context.task, context.task.positions(items.shape[1]))
        return sums.reshape(terms.shape[1:])

    @abstractmethod
    def reduced(self, adder: Adder, items: Array, task: Task, positions: Array) -> Array:
        """The sums of `items`, which has a row for each rank and a column for each of these places in the buffer."""


@dataclass(frozen=True)
class Gloo(AllReduce):
    """Gloo's all-reduce, with ranks along axis 0: each chunk goes down a ring."""

    name = "gloo"

    def evidence(self, task: Task) -> str:
        return "hardware" if task.arithmetic == Arithmetic(task.arithmetic.format) else "model"

    def reduced(self, adder: Adder, items: Array, task: Task, positions: Array) -> Array:
        ranks, elements = len(items), _elements(task)
        needed = -(-elements * _item_bytes(task) // GLOO_SEGMENT_BYTES)
        segments_a_rank = max(2, -(-needed // ranks))
        chunk = -(-elements // (segments_a_rank * ranks)) * segments_a_rank
        # Rank j owns chunk j, and the ring runs from the last rank to the first.
        return ring_sums(adder, items, ranks - 1 - positions // chunk, np.arange(ranks)[::-1])


@dataclass(frozen=True)
class Nccl(AllReduce):
    """NCCL's all-reduce, with ranks along axis 0: a ring or a tree. From source only."""

    name, on_gpu = "nccl", True

    algorithm: str = option("ring", ("ring", "tree"))
    channels: int = option(1, range(1, 65))
    ring: str | None = option(None)
    chunk_bytes: int | None = option(None, range(NCCL_ALIGNMENT, 2**31, NCCL_ALIGNMENT))

    def __post_init__(self) -> None:
        if self.algorithm == "tree" and (self.ring is not None or self.chunk_bytes is not None):
            raise InputError("order nccl: ring and chunk_bytes are options of algorithm=ring")
        if self.ring is not None:
            listed = self.ring.split("-")
            if set(listed) != {str(rank) for rank in range(len(listed))}:
                raise InputError(f"order nccl: ring must list each rank once, as 0-2-1-3 does, not {quoted(self.ring)}")

    def check(self, task: Task) -> None:
        super().check(task)
        require_cuda(task.device, "order nccl")
        if self.ring is not None and (listed := len(self.ring.split("-"))) != task.n:
            raise InputError(f"order nccl: the ring lists {listed:,} ranks, but axis 0 has {task.n:,}")
        if self.algorithm == "tree":
            limits.check("ranks in a tree", task.n, MOST_TREE_RANKS)
            if self.channels > 2:
                raise no_model(self.name, "a tree on over 2 channels", "which tree each takes depends on the machines")
        size = _elements(task) * _item_bytes(task)
        if self.channels > 1 and size % (self.channels * NCCL_CELL_BYTES):
            reason = "only equal shares of whole 16 KiB cells are known to be the same in every protocol"
            raise no_model(self.name, f"{size:,} bytes on {self.channels} channels", reason)

    def evidence(self, task: Task) -> str:
        return "source" if task.arithmetic == Arithmetic(task.arithmetic.format) else "model"

    def owners(self, task: Task, positions: Array) -> Array:
        """The place in the ring at which each of these elements' sums ends.

        A channel's share goes in loops of one chunk a rank. The last loop has shorter chunks.
        """
        share = _elements(task) // self.channels
        chunk = (self.chunk_bytes or NCCL_CHUNK_BYTES) // _item_bytes(task)
        loop = task.n * chunk
        rest = share % loop
        aligned = NCCL_ALIGNMENT // _item_bytes(task)
        last_chunk = -(-rest // (task.n * aligned)) * aligned
        within = positions % share
        return np.asarray(within % loop // np.where(within < share - rest, chunk, last_chunk))

    def reduced(self, adder: Adder, items: Array, task: Task, positions: Array) -> Array:
        if self.algorithm == "tree":
            return self._by_trees(adder, items, positions >= _elements(task) // self.channels)
        ring = np.arange(len(items)) if self.ring is None else np.array(self.ring.split("-"), dtype=np.intp)
        # Places in the ring are counted from rank 0.
        return ring_sums(adder, items, self.owners(task, positions), np.roll(ring, -np.argmin(ring)))

    def _by_trees(self, adder: Adder, items: Array, second_channel: Array) -> Array:
        """The second channel's tree is the first's, shifted by a rank if their count is odd, and else mirrored."""
        relabelled = np.roll(items, -1, axis=0) if len(items) % 2 else items[::-1]
        return tree_sums(adder, np.where(second_channel, relabelled, items))
