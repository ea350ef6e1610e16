"""Find data races in a stepped run.

Two accesses to a cell race when they come from different warps, at least one writes, they are not both
atomic, and nothing orders them. A barrier orders the warps of a block. An atomic publishes what its warp has
done and seen, and an atomic whose result is read takes in what was published at that address, as though
each had the fences that CUDA code puts around it.
"""

from __future__ import annotations

from bisect import bisect_left
from dataclasses import dataclass, field
from typing import NamedTuple

from fpsim.gpu.memory import Buffer

READ, WRITE, ATOMIC = "read", "write", "atomic"
Address = tuple[Buffer, int]


@dataclass(frozen=True)
class Race:
    """Two unordered accesses to one cell. Each pair lists the earlier first; warps count within a block."""

    buffer: str
    index: int
    blocks: tuple[int, int]
    warps: tuple[int, int]
    accesses: tuple[str, str]
    lines: tuple[str, str]

    def __str__(self) -> str:
        sides = zip(self.accesses, self.blocks, self.warps, self.lines, strict=True)
        first, second = (f"the {kind} by block {b}, warp {w} at {line}" for kind, b, w, line in sides)
        return f"data race on {self.buffer}[{self.index}]: nothing orders {first} and {second}"


@dataclass
class Knowledge:
    """What a warp is ordered after: its block's last barrier, and each address as of some moment."""

    barrier: int = -1
    addresses: dict[Address, int] = field(default_factory=dict)


class Touch(NamedTuple):
    """One instruction's access. `moment` counts the run's memory operations."""

    kind: str
    block: int
    warp: int
    moment: int
    line: str


@dataclass
class _Published:
    """The atomics at one address: when each warp made one, and what each block's had behind a barrier."""

    by_warp: dict[tuple[int, int], list[int]] = field(default_factory=dict)
    by_block: dict[int, list[tuple[int, int]]] = field(default_factory=dict)
    addresses: dict[Address, int] = field(default_factory=dict)

    def covers(self, touch: Touch, until: int) -> bool:
        own = self.by_warp.get((touch.block, touch.warp), [])
        position = bisect_left(own, touch.moment)
        if position < len(own) and own[position] <= until:
            return True
        block = self.by_block.get(touch.block, [])
        position = bisect_left(block, (touch.moment,))
        return position < len(block) and block[position][1] <= until


def merge(into: dict[Address, int], other: dict[Address, int]) -> None:
    """Keep the later moment for each address."""
    for address, moment in other.items():
        if into.get(address, -1) < moment:
            into[address] = moment


class Tracker:
    """The accesses to each cell since it was last written. One race is kept for each pair of lines."""

    def __init__(self) -> None:
        self.moment = 0
        self.races: dict[tuple[str, frozenset[tuple[str, str]]], Race] = {}
        self.cells: dict[Buffer, dict[str, dict[int, dict[tuple[int, int], Touch]]]] = {}
        self.published: dict[Address, _Published] = {}

    def _ordered(self, earlier: Touch, now: Touch, knows: Knowledge) -> bool:
        if earlier.block == now.block and (earlier.warp == now.warp or earlier.moment <= knows.barrier):
            return True
        return any(self.published[address].covers(earlier, until) for address, until in knows.addresses.items())

    def touch(self, buffer: Buffer, cells: list[int], now: Touch, knows: Knowledge) -> list[int]:
        """Note an access, and return the cells in which it races."""
        history = self.cells.setdefault(buffer, {READ: {}, WRITE: {}, ATOMIC: {}})
        rivals = [table for kind, table in history.items() if table and (kind == WRITE or kind != now.kind)]
        verdicts: dict[int, bool] = {}
        raced = []
        for cell in cells:
            for table in rivals:
                for earlier in table[cell].values() if cell in table else ():
                    if earlier.moment not in verdicts:
                        verdicts[earlier.moment] = self._ordered(earlier, now, knows)
                        if not verdicts[earlier.moment]:
                            self._report(buffer, cell, earlier, now)
                    if not verdicts[earlier.moment]:
                        raced.append(cell)
                if now.kind == WRITE:
                    table.pop(cell, None)
            history[now.kind].setdefault(cell, {})[now.block, now.warp] = now
        return raced

    def _report(self, buffer: Buffer, cell: int, a: Touch, b: Touch) -> None:
        race = Race(buffer.name, cell, (a.block, b.block), (a.warp, b.warp), (a.kind, b.kind), (a.line, b.line))
        self.races.setdefault((buffer.name, frozenset([(a.kind, a.line), (b.kind, b.line)])), race)

    def written(self, buffer: Buffer, cell: int) -> bool:
        return cell in self.cells[buffer][WRITE]

    def synchronise(self, buffer: Buffer, cells: list[int], now: Touch, knows: Knowledge, reads: bool) -> None:
        """An atomic publishes at its addresses, and takes in what is there if its result is read."""
        for cell in cells:
            published = self.published.setdefault((buffer, cell), _Published())
            published.by_warp.setdefault((now.block, now.warp), []).append(now.moment)
            block = published.by_block.setdefault(now.block, [])
            if not block or block[-1][0] < knows.barrier:
                block.append((knows.barrier, now.moment))
            merge(published.addresses, knows.addresses)
            if reads:
                merge(knows.addresses, published.addresses)
                knows.addresses[buffer, cell] = now.moment

    def forget(self, buffer: Buffer) -> None:
        """Drop a finished block's shared buffer."""
        self.cells.pop(buffer, None)
