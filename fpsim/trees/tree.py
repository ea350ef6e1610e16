"""A summation tree: which values meet in each addition. It can be drawn, saved, compared and replayed.

Its file is a JSON object with `"kind": "fpsim-tree"`, `"version": 1`, and the fields of `Tree` by name.
"""

from __future__ import annotations

import json
from dataclasses import dataclass, fields
from functools import cached_property
from typing import Any

from fpsim import files, limits, rng
from fpsim.errors import InputError
from fpsim.printing import prints_as
from fpsim.trees.drawing import graphviz, outline, term_list
from fpsim.trees.structure import Structure

KIND = "fpsim-tree"
VERSION = 1
TREE_FILE = files.json_kind(KIND)


@prints_as("trees.tree_text")
@dataclass(frozen=True, eq=False)
class Tree(Structure):
    """Leaves 0 to n - 1 are the terms. Node i has id n + i, lists its children, and the last is the root.

    A node adds its children exactly and rounds once, so one with a single child is a conversion. It rounds
    in the arithmetic's format unless `wide` gives it another, and flushes subnormals if it is in `flushing`.
    The product at a leaf in `fused` enters its node unrounded. `op` says whether a "sum" or a "dot" was
    examined, in `format`; `confirmed` is how many random inputs replayed exactly.
    Fields that do not make such a tree raise InputError.
    """

    @cached_property
    def depth(self) -> int:
        """The most additions that any term goes through."""
        depths = [0] * self.n
        for children in self.nodes:
            depths.append(max(depths[child] for child in children) + (len(children) > 1))
        return depths[-1] if depths else 0

    def leaves(self, node: int) -> list[int]:
        """The terms under a node, in increasing order."""
        found = []
        pending = [node]
        while pending:
            item = pending.pop()
            if item < self.n:
                found.append(item)
            else:
                pending.extend(self.nodes[item - self.n])
        return sorted(found)

    @cached_property
    def _sums(self) -> dict[int, tuple[int, int]]:
        """For each set of terms that is added up, by its hash: how many terms, and the node."""
        hashes = [rng.word(0, leaf) for leaf in range(self.n)]
        sizes = [1] * self.n
        sums = {}
        for children in self.nodes:
            hashes.append(sum(hashes[child] for child in children))
            sizes.append(sum(sizes[child] for child in children))
            if len(children) > 1:
                sums[hashes[-1]] = (sizes[-1], len(hashes) - 1)
        return sums

    def describe(self, node: int) -> str:
        """A node as the terms on each side of it."""
        parts = sorted(self.leaves(child) for child in self.nodes[node - self.n])
        shown = [term_list(part) if len(part) == 1 else f"({term_list(part)})" for part in parts[:4]]
        return " + ".join(shown) + (f" + {len(parts) - 4} more" if len(parts) > 4 else "")

    def _first_stray(self, terms: list[int]) -> int:
        """Going up from the first of `terms`, the first node that is not made of only some of them."""
        wanted = set(terms)
        path = terms[0]
        counts: list[tuple[int, int]] = [(leaf in wanted, 1) for leaf in range(self.n)]
        for node, children in enumerate(self.nodes, self.n):
            inside, size = (sum(counts[child][part] for child in children) for part in (0, 1))
            counts.append((inside, size))
            if path in children:
                path = node
                if inside < size or inside == len(terms):
                    break
        return path

    def first_difference(self, other: Tree) -> str | None:
        """The smallest addition in which two trees differ, in words, or None if they add alike.

        The order of a node's children, the sign of a zero and flushing take no part.
        """
        if self.n != other.n:
            return f"the first tree has {self.n} terms and the second has {other.n}"
        own = [(at, self, other, "first") for key, at in self._sums.items() if key not in other._sums]
        own += [(at, other, self, "second") for key, at in other._sums.items() if key not in self._sums]
        if own:
            (_, node), tree, rival, which = min(own, key=lambda entry: (entry[0][0], entry[3], entry[0][1]))
            addition = tree.describe(node)
            counterpart = rival.describe(rival._first_stray(tree.leaves(node)))
            return f"the {which} tree adds {addition} where the other adds {counterpart}"
        for key, (_, node) in sorted(self._sums.items(), key=lambda entry: entry[1]):
            formats = self.wide.get(node), other.wide.get(other._sums[key][1])
            if formats[0] != formats[1]:
                first, second = (str(fmt or "the working format") for fmt in formats)
                return f"{self.describe(node)} is rounded to {first} in the first tree and {second} in the second"
        if self.op == other.op == "dot" and self.fused != other.fused:
            leaf = min(self.fused ^ other.fused)
            return f"product {leaf} is fused only in the {'first' if leaf in self.fused else 'second'} tree"
        return None

    def __eq__(self, other: object) -> bool:
        if not isinstance(other, Tree) or self._sums.keys() != other._sums.keys():
            return False
        return self.first_difference(other) is None

    def __hash__(self) -> int:
        return hash(frozenset(self._sums))

    def __str__(self) -> str:
        return self.to_text()

    def to_text(self) -> str:
        """An outline of the tree."""
        return outline(self)

    def to_dot(self) -> str:
        """The tree in Graphviz's language."""
        return graphviz(self)

    def to_dict(self) -> dict[str, Any]:
        """The saved form."""
        return {
            "kind": KIND,
            "version": VERSION,
            "n": self.n,
            "op": self.op,
            "format": self.format.spelling,
            "source": self.source,
            "confirmed": self.confirmed,
            "from_zero": self.from_zero,
            "nodes": [list(children) for children in self.nodes],
            "wide": [[node, fmt.spelling] for node, fmt in sorted(self.wide.items())],
            "flushing": sorted(self.flushing),
            "fused": sorted(self.fused),
        }

    def save(self, path: files.StrPath) -> None:
        """Write the tree as versioned JSON."""
        files.write_text(path, json.dumps(self.to_dict(), separators=(",", ":")) + "\n", TREE_FILE)

    @classmethod
    def load(cls, path: files.StrPath) -> Tree:
        """Read a saved tree, after checking that it is one."""
        document: dict[str, Any] = files.read_versioned(path, KIND, VERSION, limits.TEXT_BYTES)
        try:
            return Tree(**{own.name: document[own.name] for own in fields(Tree)})
        except InputError as error:
            raise InputError(f"{path} is not a valid tree: {error}") from None
        except KeyError as error:
            raise InputError(f"{path} is not a valid tree: it has no {error}") from None
