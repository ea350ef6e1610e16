"""Find data races in a stepped run.

Two accesses to a cell race when they come from different warps, at least one writes, they are not both
atomic, and nothing orders them. Lanes of one warp race when one instruction stores different values to a cell.
"""

from __future__ import annotations

from dataclasses import dataclass

from fpsim.gpu.machine.memory import Buffer
from fpsim.gpu.machine.races.happens_before import AccessEvent, HappensBefore, History

READ, WRITE, ATOMIC = "read", "write", "atomic"
# The kind of an access and its source line.
Site = tuple[str, str]
# For each cell, the last access of each (block, warp).
Accesses = dict[int, dict[tuple[int, int], AccessEvent]]


@dataclass(frozen=True)
class Race:
    """Two unordered accesses to one cell. Each pair lists the earlier first; warps count within a block.

    In byte-addressed memory, `index` is a byte offset. `lanes` is given where the race is inside one instruction.
    """

    buffer: str
    index: int
    blocks: tuple[int, int]
    warps: tuple[int, int]
    accesses: tuple[str, str]
    lines: tuple[str, str]
    lanes: tuple[int, int] | None = None

    def __str__(self) -> str:
        cell = f"data race on {self.buffer}[{self.index}]"
        if self.lanes is not None:
            who = f"lanes {self.lanes[0]} and {self.lanes[1]} of block {self.blocks[0]}, warp {self.warps[0]}"
            return f"{cell}: {who} store different values at {self.lines[0]}; use a mask or an atomic"
        sides = zip(self.accesses, self.blocks, self.warps, self.lines, strict=True)
        first, second = (f"the {kind} by block {b}, warp {w} at {line}" for kind, b, w, line in sides)
        return f"{cell}: nothing orders {first} and {second}"


def _conflict(earlier: str, now: str) -> bool:
    return earlier == WRITE or earlier != now


class RaceDetector:
    """The accesses to each cell since it was last written. One race is kept for each pair of sites."""

    def __init__(self) -> None:
        self.moment = 0
        self.order = HappensBefore()
        self.races: dict[tuple[str, frozenset[Site]], Race] = {}
        self._accesses: dict[Buffer, dict[Site, Accesses]] = {}
        self._grains: dict[Buffer, int] = {}

    def covered(self, buffer: Buffer, starts: list[int], span: int) -> list[int]:
        """The cells to track for accesses of `span` cells at each of `starts`.

        One cell stands for as many as the buffer's narrowest access so far, which is its grain.
        """
        grain = self._grains.setdefault(buffer, span)
        if span > grain:
            return [cell for start in starts for cell in range(start, start + span, grain)]
        if span < grain:
            self._grains[buffer] = span
            for accesses in self._accesses[buffer].values():
                for start, by_warp in list(accesses.items()):
                    accesses.update({cell: dict(by_warp) for cell in range(start + span, start + grain, span)})
        return starts

    def access(
        self, buffer: Buffer, cells: list[int], now: AccessEvent, history: History, repeats: bool = False
    ) -> list[int]:
        """Note an access, and return the cells in which it races. A store that `repeats` agrees with its own line."""
        sites = self._accesses.setdefault(buffer, {})
        raced = []
        for (kind, line), accesses in sites.items():
            if not _conflict(kind, now.kind) or (repeats and (kind, line) == (WRITE, now.line)):
                continue
            for cell in cells:
                if any(self._races(buffer, cell, earlier, now, history) for earlier in accesses.get(cell, {}).values()):
                    raced.append(cell)
                if now.kind == WRITE:
                    accesses.pop(cell, None)
        own = sites.setdefault((now.kind, now.line), {})
        for cell in cells:
            own.setdefault(cell, {})[now.block, now.warp] = now
        return raced

    def _races(self, buffer: Buffer, cell: int, earlier: AccessEvent, now: AccessEvent, history: History) -> bool:
        if self.order.ordered_in_block(earlier, now, history):
            return False
        key = buffer.name, frozenset([(earlier.kind, earlier.line), (now.kind, now.line)])
        # A search that finds no order visits the whole graph, so none is made for sites already known to race.
        if key in self.races:
            return True
        if self.order.ordered_by_atomics(earlier, history):
            return False
        blocks, warps = (earlier.block, now.block), (earlier.warp, now.warp)
        self.races[key] = Race(buffer.name, cell, blocks, warps, (earlier.kind, now.kind), (earlier.line, now.line))
        return True

    def lanes_race(self, buffer: Buffer, cell: int, now: AccessEvent, lanes: tuple[int, int]) -> None:
        """Note that two lanes of one store put different values in a cell."""
        race = Race(buffer.name, cell, (now.block,) * 2, (now.warp,) * 2, (WRITE, WRITE), (now.line,) * 2, lanes)
        self.races.setdefault((buffer.name, frozenset([("lanes", now.line)])), race)

    def written(self, buffer: Buffer, cell: int) -> bool:
        return any(kind == WRITE and cell in accesses for (kind, _), accesses in self._accesses[buffer].items())

    def forget(self, buffer: Buffer) -> None:
        """Drop a finished block's shared buffer."""
        self._accesses.pop(buffer, None)
        self._grains.pop(buffer, None)
