"""`Result.steps`: every addition of one sum, as it really ran.

The additions are those of the replay in attribution.py. Where the order ends in atomic additions, the tree's top is one
chain, and each link of it is a `Landing`: a warp, a block or a thread adds its own sum to the total.
"""

from __future__ import annotations

from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from fpsim import limits
from fpsim.array.containers import Array, read_only
from fpsim.array.rounding.error_free import two_sum
from fpsim.array.rounding.to_format import rounder_for
from fpsim.compute.atomics import Atomics, atomics_of
from fpsim.compute.attribution import Attribution, Nodes, attribution_of, replayed
from fpsim.compute.operations.array_sum import Sum
from fpsim.compute.operations.base import Operation
from fpsim.compute.rivals import rival_of
from fpsim.errors import UnsupportedError
from fpsim.gpu.machine.memory import Buffer
from fpsim.orders.base import Order, TreeOrder
from fpsim.printing import prints_as
from fpsim.strict_json import json_number, nested
from fpsim.trees.tree import Tree

# A longer sum takes seconds to trace, so it is traced only when its own steps are asked for.
QUICK_TERMS = 2**17


class Landing(NamedTuple):
    """One atomic addition: `before` + `added` gave `after`, which is off by `error`.

    `owner` is the number of the warp, block or thread. `node` is the top of its own tree, whose additions made
    `own_error`.
    """

    owner: int
    node: int
    before: float
    added: float
    after: float
    error: float
    own_error: float


def check_order(order: Order) -> None:
    """Refuse an order that has no steps to show."""
    if not isinstance(order, TreeOrder):
        raise UnsupportedError(f"order {order} is not a tree of additions, so it has no steps; try random or pairwise")


@prints_as("results.steps.steps_text")
@dataclass(frozen=True, eq=False)
class Steps:
    """The additions that gave `value` under `seed`.

    `values` has the terms, and then the result of each node of `tree`. `errors` has each node's own error.
    """

    _operation: Sum
    seed: int
    value: float

    @cached_property
    def _nodes(self) -> Nodes:
        return replayed(self._operation, self.seed)

    @property
    def tree(self) -> Tree:
        return self._nodes.tree

    @property
    def values(self) -> Array:
        return read_only(self._nodes.values)

    @property
    def errors(self) -> Array:
        return read_only(self._nodes.errors)

    def operands(self, node: int) -> tuple[float, float]:
        """The first operand of an addition, and the exact sum of its others as a float."""
        i = node - self.tree.n
        return float(self._nodes.left[i]), float(self._nodes.right[i])

    @cached_property
    def why(self) -> Attribution:
        """The result's error, split exactly into that of reading, of adding and of finishing."""
        return attribution_of(self._operation, self._nodes, self.value)

    @property
    def atomics(self) -> Atomics | None:
        return atomics_of(self._operation)

    def levels(self, top: int) -> list[list[int]]:
        """The additions under a node, by level: the first adds terms, and each later one takes a sum of the last."""
        n, children = self.tree.n, self.tree.nodes
        found = [top] if top >= n else []
        for node in found:
            found += [child for child in children[node - n] if child >= n]
        heights: dict[int, int] = {}
        levels: dict[int, list[int]] = {}
        for node in sorted(found):
            heights[node] = 1 + max(heights.get(child, 0) for child in children[node - n])
            levels.setdefault(heights[node], []).append(node)
        return list(levels.values())

    @cached_property
    def _first_terms(self) -> Array:
        """For each term and node, one term under it."""
        below = np.concatenate([np.arange(self.tree.n), self._nodes.first])
        while below.max(initial=0) >= max(self.tree.n, 1):
            below = below[below]
        return np.asarray(below)

    def _chain(self, count: int) -> tuple[list[int], list[int]]:
        """For each of `count` atomics in turn, the node that holds the total after it, and the node that it adds."""
        n, children = self.tree.n, self.tree.nodes
        totals, parts = [self.tree.root], []
        for _ in range(count - 1):
            earlier, part = children[totals[-1] - n]
            totals.append(earlier)
            parts.append(part)
        # The first adds to zero. That is a node only where it may flush, and then the node has one child.
        first = totals[-1]
        parts.append(children[first - n][0] if first >= n and len(children[first - n]) == 1 else first)
        return totals[::-1], parts[::-1]

    @cached_property
    def landings(self) -> list[Landing]:
        """The atomic additions in the order that they land, or none for an order without any."""
        if (atomics := self.atomics) is None:
            return []
        n, working = self.tree.n, self._operation.working
        totals, parts = self._chain(atomics.count)
        added, after = self.values[parts], self.values[totals]
        atomic = Buffer("out", np.zeros(1), working.format).atomic_arithmetic(working)
        after[:1] = rounder_for(atomic).flush(after[:1])
        before = np.concatenate([[0.0], after[:-1]])
        owners = atomics.owner_of(self._first_terms)
        own = np.concatenate([np.zeros(n), self.errors])
        own[[total for total, part in zip(totals, parts, strict=True) if total != part]] = 0
        with np.errstate(all="ignore"):
            high, low = two_sum(before, added)
            columns = (before, added, after, after - high - low, np.bincount(owners, own)[owners[parts]])
        return list(map(Landing, owners[parts].tolist(), parts, *(column.tolist() for column in columns)))

    @cached_property
    def errors_so_far(self) -> Array:
        """How far the total is off after each landing."""
        with np.errstate(all="ignore"):
            return read_only(np.cumsum([each.error + each.own_error for each in self.landings]))

    @cached_property
    def rival(self) -> Steps | None:
        """The steps of the first nearby seed that gives another result, if one does."""
        other = rival_of(self._operation, self.seed, self.value)
        return None if other is None else other.steps

    def to_dict(self) -> dict[str, Any]:
        """Every step as strict JSON. Addition i joins the ids in `operands[i]`, and its own id is n + i."""
        return {
            "terms": nested(self.values[: self.tree.n]),
            "operands": [list(children) for children in self.tree.nodes],
            "sums": nested(self.values[self.tree.n :]),
            "errors": nested(self.errors),
            "unit": self.atomics and self.atomics.unit,
            "landings": [
                {key: x if isinstance(x, int) else json_number(x) for key, x in each._asdict().items()}
                for each in self.landings
            ],
        }


def steps_of(operation: Operation, seed: int, result: Array) -> Steps:
    """The steps of a single sum or mean that gave `result` under `seed`."""
    if not isinstance(operation, Sum) or result.ndim:
        raise UnsupportedError("steps are shown for a single sum or mean, not for an array of them or a product")
    check_order(operation.settings.order)
    limits.check("terms for steps", operation.n, limits.TREE_LEAVES)
    return Steps(operation, seed, float(result))


def sum_of(steps: Steps) -> Sum:
    """The sum that was traced, for reports. It is no attribute, since its arrays can be written to."""
    return steps._operation
