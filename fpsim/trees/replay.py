"""Add terms up as a `Tree` says, with any adder.

For speed, chains of one length that do not depend on each other are added side by side, as one batch.
"""

from __future__ import annotations

from collections import defaultdict
from typing import Any

import numpy as np

from fpsim.array.adders.base import Adder, Terms, is_fused
from fpsim.array.adders.calculator import Calculator
from fpsim.array.containers import Array
from fpsim.ieee.arithmetic import Arithmetic
from fpsim.ieee.formats import BINARY64, Format
from fpsim.trees.chains import Chain, chains_of
from fpsim.trees.tree import Tree

_Group = tuple[Chain, Array, Array]


def _groups(tree: Tree, fusing: bool) -> list[_Group]:
    """For each batch of like chains in turn: one of them, and the operands and nodes of all, by column."""
    stages: dict[int, int] = {}
    batches: dict[tuple[Any, ...], list[Chain]] = defaultdict(list)
    for last, chain in chains_of(tree, fusing).items():
        stage = stages[last] = 1 + max(stages.get(operand, 0) for operand in chain.operands)
        batches[stage, len(chain.operands), chain.format, chain.flushing, chain.fused, chain.binary].append(chain)
    return [
        (chains[0], np.array([c.operands for c in chains]).T, np.array([c.nodes for c in chains]).T)
        for _, chains in sorted(batches.items(), key=lambda batch: batch[0][0])
    ]


def _arithmetic(base: Arithmetic, fmt: Format | None, flushing: bool = False) -> Arithmetic:
    fmt = base.format if fmt is None or base.format.holds(fmt) else fmt
    return base.replace(format=fmt, flush_subnormals=base.flush_subnormals or flushing)


class Replay:
    """Runs one tree on any terms, over any adder. It plans the batches once for fused terms and once for others."""

    def __init__(self, tree: Tree) -> None:
        self.tree = tree
        self._plans: dict[bool, list[_Group]] = {}

    def evaluate(self, terms: Terms, adder: Adder, every_node: bool = False) -> Array:
        """An item for each leaf and node. Nodes inside a chain get theirs only with `every_node`."""
        tree = self.tree
        base = adder.arithmetic
        fusing = is_fused(terms)
        if fusing not in self._plans:
            self._plans[fusing] = _groups(tree, fusing)
        items = adder.within(base.replace(format=BINARY64)).zeros((tree.root + 1, *terms.shape[1:]))
        items[: tree.n] = adder.round_products(terms)
        if tree.from_zero and tree.n:
            items[0] = adder.add(adder.zeros(terms.shape[1:]), items[0, ...])
        wide = np.zeros(len(items), dtype=bool)
        wide[list(tree.wide)] = True
        fused = np.zeros(len(items), dtype=bool)
        fused[list(tree.fused)] = fusing
        widest = _arithmetic(base, max(tree.wide.values(), key=lambda fmt: fmt.precision, default=None))
        for chain, operands, nodes in self._plans[fusing]:
            local = adder.within(_arithmetic(base, chain.format, chain.flushing))
            rows = items[operands]
            if wide[operands].any():
                rows[wide[operands]] = local.convert(rows[wide[operands]], widest)
            if not chain.binary:
                plain = len(operands) == 1 and not chain.flushing
                items[nodes[0]] = rows[0] if plain else local.fuse(terms[operands] if chain.fused else rows)
                continue
            # A fused product that starts a chain has nothing to fuse with, so it is rounded.
            starts_fused = fused[operands[0]]
            if starts_fused.any():
                rows[0][starts_fused] = local.round_products(terms[operands[0][starts_fused]])
            addends = terms[operands[1:]] if chain.fused else rows[1:]
            if every_node and isinstance(local, Calculator):
                items[nodes] = local.scan(addends, rows[0])
            else:
                items[nodes[-1]] = local.fold(addends, rows[0])
        return items

    def total(self, terms: Terms, adder: Adder) -> Array:
        """The root's item, rounded into the adder's arithmetic."""
        root = self.evaluate(terms, adder)[-1, ...].copy()
        return adder.convert(root, _arithmetic(adder.arithmetic, self.tree.wide.get(self.tree.root)))
