"""`Recorder`, the adder behind `fpsim.trace`: run an order with it, and each addition becomes a node of a `Tree`."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np

from fpsim.array.adders.base import Adder, Terms
from fpsim.array.containers import Array
from fpsim.ieee.arithmetic import Arithmetic
from fpsim.ieee.formats import Format
from fpsim.trees.tree import Tree

_ZERO = -1


class _Batch(NamedTuple):
    """Nodes with consecutive ids and the same number of children: `children` is (children, nodes)."""

    first: int
    children: Array
    arithmetic: Arithmetic
    chained: bool


@dataclass
class _Log:
    next_id: int
    batches: list[_Batch] = field(default_factory=list)


class Recorder(Adder):
    """An item is the id of a leaf or a node. Adding a zero that stands for no term makes no node."""

    def __init__(self, arithmetic: Arithmetic, n: int) -> None:
        super().__init__(arithmetic)
        self.base = arithmetic
        self.n = n
        self.log = _Log(n)

    def zeros(self, shape: tuple[int, ...]) -> Array:
        return np.full(shape, _ZERO, dtype=np.int32)

    def _record(self, children: Array, chained: bool = False) -> Array:
        first = self.log.next_id
        count = children.shape[1]
        self.log.batches.append(_Batch(first, children, self.arithmetic, chained))
        self.log.next_id += count
        return np.arange(first, first + count, dtype=np.int32)

    def apply(self, name: str, *operands: Array) -> Array:
        return self._node(operands, chained=False)

    def join(self, total: Array, term: Terms) -> Array:
        return self._node((total, self.round_products(term)), chained=True)

    def _node(self, operands: tuple[Array, ...], chained: bool) -> Array:
        children = np.stack(np.broadcast_arrays(*operands))
        real = np.asarray(children.min(axis=0) > _ZERO)
        out = np.array(children.max(axis=0))
        out[real] = self._record(children[:, real], chained)
        return out

    def fold(self, rows: Terms, start: Array | None = None) -> Array:
        total, rest = self._begin(rows, start)
        if total.size > 1:
            for i in range(len(rest)):
                total = self.join(total, rest[i])
            return total
        chain = np.concatenate([total.ravel(), self.round_products(rest).ravel()])
        chain = chain[chain > _ZERO]
        if len(chain) == 1 and len(rest) and self.arithmetic.flush_subnormals != self.base.flush_subnormals:
            chain = self._record(chain[None])
        elif len(chain) > 1:
            before = np.concatenate([chain[:1], self.log.next_id + np.arange(len(chain) - 2)])
            chain = self._record(np.stack([before, chain[1:]]), chained=True)
        return np.full(total.shape, chain[-1] if len(chain) else _ZERO, dtype=np.int32)

    def fuse(self, rows: Terms) -> Array:
        items = self.round_products(rows)
        return self._record(items.reshape(len(items), -1), chained=True).reshape(items.shape[1:])

    def tree(self, root: int, **fields: Any) -> Tree:
        """The tree under `root`. A kernel also adds in lanes whose results go nowhere, and those are dropped."""
        live = np.zeros(self.log.next_id, dtype=bool)
        live[root : root + 1] = True
        for first, children, _, _ in reversed(self.log.batches):
            own = live[first : first + children.shape[1]]
            if own.size and children.max() >= first:
                own[:] = own[-1]
            live[children[:, own]] = True
        live[: self.n] = True
        ids = np.cumsum(live) - 1
        nodes: list[tuple[int, ...]] = []
        wide: dict[int, Format] = {}
        flushing: set[int] = set()
        fused: set[int] = set()
        for first, children, arithmetic, chained in self.log.batches:
            kept = ids[children[:, live[first : first + children.shape[1]]]]
            new = range(self.n + len(nodes), self.n + len(nodes) + kept.shape[1])
            nodes += zip(*kept.tolist(), strict=True)
            if arithmetic.format != self.base.format:
                wide.update(dict.fromkeys(new, arithmetic.format))
            if arithmetic.flush_subnormals != self.base.flush_subnormals:
                flushing.update(new)
            if chained:
                joined = kept if len(kept) != 2 else kept[1]
                fused.update(joined[joined < self.n].tolist())
        if nodes and len(nodes[-1]) == 1 and nodes[-1][0] in wide:
            nodes.pop()  # Replay rounds a wide root by itself.
            wide.pop(self.n + len(nodes), None)
            flushing.discard(self.n + len(nodes))
        return Tree(
            self.n, tuple(nodes), wide, frozenset(flushing), frozenset(fused), format=self.base.format, **fields
        )
