"""The order in which a function's basic blocks run.

Threads that have gone different ways meet again if the earliest block that holds any of them always runs next. For
that, each block must come after all that lead to it, and a loop's blocks must be together. Every jump back to the
start of a loop goes through a *latch* at its end, where threads wait for the rest to finish the same trip.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from fpsim import limits

Graph = Mapping[int, Sequence[int]]


@dataclass(frozen=True)
class Latch:
    """The end of the loop that starts at block `header` and has the blocks `body`."""

    header: int
    body: frozenset[int]


def running_order(successors: Graph) -> list[int | Latch]:
    """The blocks that block 0 leads to, with a latch after each loop."""
    return _ordered(successors, [0], frozenset(successors), 0)


def _ordered(successors: Graph, starts: Sequence[int], inside: frozenset[int], depth: int) -> list[int | Latch]:
    limits.check("loops inside one another", depth, limits.PTX_NESTING)
    order: list[int | Latch] = []
    for header, *rest in _components(successors, starts, inside):
        order.append(header)
        if rest or header in successors[header]:
            order += _ordered(successors, successors[header], frozenset(rest), depth + 1)
            order.append(Latch(header, frozenset([header, *rest])))
    return order


def _components(successors: Graph, starts: Sequence[int], inside: frozenset[int]) -> list[list[int]]:
    """The sets of blocks that all lead to one another, in topological order, each with its first block in front.

    This is Kosaraju's method: a search forward, then searches backward from the blocks that it finished last.
    """
    finished = _postorder(successors, starts, inside)
    predecessors: dict[int, list[int]] = {block: [] for block in finished}
    for block in finished:
        for successor in successors[block]:
            if successor in predecessors:
                predecessors[successor].append(block)
    components = []
    unplaced = set(finished)
    for first in reversed(finished):
        if first not in unplaced:
            continue
        unplaced.remove(first)
        component = [first]
        for block in component:
            found = unplaced.intersection(predecessors[block])
            unplaced -= found
            component += found
        components.append(component)
    return components


def _postorder(successors: Graph, starts: Sequence[int], inside: frozenset[int]) -> list[int]:
    """Later blocks are searched first, so that the reverse keeps the order of the text where it can."""
    finished = []
    seen = set()
    stack = [(block, False) for block in sorted(starts)]
    while stack:
        block, searched = stack.pop()
        if searched:
            finished.append(block)
        elif block in inside and block not in seen:
            seen.add(block)
            stack.append((block, True))
            stack += [(successor, False) for successor in sorted(successors[block])]
    return finished
