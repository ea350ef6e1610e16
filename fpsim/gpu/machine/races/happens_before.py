"""The happens-before relation: whether barriers and atomics order two accesses of a stepped run.

Accesses of one warp are ordered, and a barrier orders the warps of a block. An atomic *releases* at its
address what its warp has done and seen. An atomic whose result is read also *acquires* what was released
there. So each counts as having the fences that CUDA code puts around it.

Copying what every warp has seen to every address would take quadratic time. Instead, each atomic and barrier
adds a node to a graph, pointing at the nodes that it comes after. The graph is searched only when two accesses
conflict, which in most kernels is never.
"""

from __future__ import annotations

from bisect import bisect_left
from collections import deque
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import chain
from typing import NamedTuple

from fpsim.gpu.machine.memory import Buffer

Address = tuple[Buffer, int]
# The node that everything comes after.
_START = 0


class AccessEvent(NamedTuple):
    """One instruction's access. `moment` counts the run's memory operations, and `warp` counts within a block."""

    kind: str
    block: int
    warp: int
    moment: int
    line: str


class _Release(NamedTuple):
    """An atomic at some moment. It covers its own warp's past, and its block's up to the last barrier."""

    moment: int
    warp: int
    barrier: int


class _Node(NamedTuple):
    """A point in a warp's history, or, with an address, in the history of the atomics there.

    `local` nodes come before it in the same warp or block, and `remote` ones through memory.
    """

    local: tuple[int, ...]
    remote: tuple[int, ...]
    address: Address | None = None
    moment: int = 0


class _Search:
    """A walk back from a node, which can be resumed. `reached` has the latest moment found of each address."""

    def __init__(self, nodes: list[_Node], start: int) -> None:
        self.nodes = nodes
        self.reached: dict[Address, int] = {}
        self._pending = deque([start])
        self._queued = {start}

    def further(self) -> Iterator[Address]:
        """Each address as it is reached: first those that the block itself acquired, then the nearest."""
        while self._pending:
            node = self.nodes[self._pending.popleft()]
            self._pending.extendleft(number for number in node.local if number not in self._queued)
            self._pending.extend(number for number in node.remote if number not in self._queued)
            self._queued.update(node.local, node.remote)
            if node.address is not None and self.reached.get(node.address, -1) < node.moment:
                self.reached[node.address] = node.moment
                yield node.address


@dataclass
class History:
    """What a warp comes after: its block's last barrier, and a node of the graph."""

    barrier: int = -1
    node: int = _START
    search: _Search | None = None


class HappensBefore:
    """The graph of a run's atomics and barriers."""

    def __init__(self) -> None:
        self._nodes = [_Node((), ())]
        self._latest: dict[Address, int] = {}
        self._releases: dict[int, dict[Address, list[_Release]]] = {}

    def _add(self, node: _Node) -> int:
        self._nodes.append(node)
        return len(self._nodes) - 1

    def atomic(self, addresses: list[Address], now: AccessEvent, history: History, acquires: bool) -> None:
        """Note an atomic instruction. It acquires if its result is read."""
        release = _Release(now.moment, now.warp, history.barrier)
        releases = self._releases.setdefault(now.block, {})
        for address in addresses:
            releases.setdefault(address, []).append(release)
            before = (self._latest.get(address, _START), history.node)
            self._latest[address] = self._add(_Node((), before, address, now.moment))
        if acquires:
            history.node = self._add(_Node((history.node,), tuple(self._latest[address] for address in addresses)))
            history.search = None

    def barrier(self, histories: list[History], moment: int) -> None:
        """Give every warp at a barrier the past of them all."""
        nodes = tuple({history.node for history in histories})
        joined = nodes[0] if len(nodes) == 1 else self._add(_Node(nodes, ()))
        for history in histories:
            history.barrier = moment
            if history.node != joined:
                history.node = joined
                history.search = None

    @staticmethod
    def ordered_in_block(earlier: AccessEvent, now: AccessEvent, history: History) -> bool:
        """Whether the two are of one warp, or of one block with a barrier between them."""
        return earlier.block == now.block and (earlier.warp == now.warp or earlier.moment <= history.barrier)

    def ordered_by_atomics(self, earlier: AccessEvent, history: History) -> bool:
        """Whether some release that covers the earlier access is in a warp's history."""
        releases = self._releases.get(earlier.block)
        if not releases:
            return False
        search = history.search = history.search or _Search(self._nodes, history.node)
        known = list(releases if len(releases) < len(search.reached) else search.reached)
        return any(
            _covers(releases.get(address, []), earlier, search.reached.get(address, -1))
            for address in chain(known, search.further())
        )


def _covers(releases: list[_Release], earlier: AccessEvent, until: int) -> bool:
    """Whether one of a block's releases at an address, up to the moment `until`, covers an access of that block."""
    for position in range(bisect_left(releases, (earlier.moment,)), len(releases)):
        release = releases[position]
        if release.moment > until:
            return False
        if release.warp == earlier.warp or release.barrier >= earlier.moment:
            return True
    return False
