"""Cut a tree into chains: runs such as ((a + b) + c) + d, in which each addition takes the one before.

Replay adds a chain in one call, and a drawing shows it on one line.
"""

from __future__ import annotations

from dataclasses import dataclass

from fpsim.ieee.formats import Format
from fpsim.trees.structure import Structure


@dataclass
class Chain:
    """`nodes[i]` adds `operands[i + 1]` to what came before, starting from `operands[0]`.

    If not `binary`, it is instead one node that adds all the operands at once.
    """

    operands: list[int]
    nodes: list[int]
    format: Format | None
    flushing: bool
    fused: bool
    binary: bool


def chains_of(tree: Structure, fusing: bool) -> dict[int, Chain]:
    """The chains by their last node, each after those that it uses. `fusing` honours the fused leaves."""
    chains: dict[int, Chain] = {}
    fused = tree.fused if fusing else frozenset()
    for node, children in enumerate(tree.nodes, tree.n):
        fmt = tree.wide.get(node)
        flushing = node in tree.flushing
        if len(children) != 2:
            chains[node] = Chain(list(children), [node], fmt, flushing, fused.issuperset(children), False)
            continue
        first, second = children
        # A chain runs through the first child, so put a fused product, or a leaf beside a node, second.
        if (first in fused and second not in fused) or (first < tree.n <= second):
            first, second = second, first
        chain = chains.get(first)
        style = (fmt, flushing, second in fused, True)
        if chain is not None and (chain.format, chain.flushing, chain.fused, chain.binary) == style:
            del chains[first]
            chain.operands.append(second)
            chain.nodes.append(node)
        else:
            chain = Chain([first, second], [node], *style)
        chains[node] = chain
    return chains
