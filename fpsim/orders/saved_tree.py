"""The order behind `order=tree` or `order="file.json"`: it adds the terms as a saved or revealed `Tree` says."""

from __future__ import annotations

from dataclasses import dataclass
from functools import cached_property

from fpsim.array.adders.base import Adder, Terms
from fpsim.array.containers import Array
from fpsim.errors import InputError
from fpsim.orders.base import Context, Task, TreeOrder
from fpsim.trees.replay import Replay
from fpsim.trees.tree import Tree


@dataclass(frozen=True)
class SavedTree(TreeOrder):
    """A saved or revealed tree."""

    name, family = "tree", "tree"
    tree: Tree

    @property
    def spec(self) -> Tree:
        return self.tree

    def check(self, task: Task) -> None:
        if task.n != self.tree.n:
            raise InputError(f"the tree adds {self.tree.n:,} terms, and this sum has {task.n:,}")

    @cached_property
    def _replay(self) -> Replay:
        return Replay(self.tree)

    def add_up(self, terms: Terms, adder: Adder, context: Context, start: Array | None) -> Array:
        return self._replay.total(terms, adder)
