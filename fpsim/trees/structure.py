"""The fields of a `Tree`, and the checks that they make one. tree.py explains them, and adds the methods."""

from __future__ import annotations

from dataclasses import dataclass, field
from itertools import chain
from typing import Any, NoReturn

import numpy as np

from fpsim import limits
from fpsim.errors import InputError, whole_number
from fpsim.ieee.formats import BINARY32, Format, as_format


class _FixedFormats(dict[int, Format]):
    """A tree's wide nodes, which cannot change once the tree has been checked."""

    def _refuse(self, *args: Any, **options: Any) -> NoReturn:
        raise TypeError("a tree cannot be changed; make another with dataclasses.replace")

    __setitem__ = __delitem__ = __ior__ = clear = pop = popitem = setdefault = update = _refuse

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (dict(self),)


def _checked_nodes(n: int, given: Any) -> tuple[tuple[int, ...], ...]:
    """Nodes as tuples of ints, if they join n terms into one tree."""
    nodes = tuple(map(tuple, given))
    if set(map(type, chain.from_iterable(nodes))) - {int}:
        nodes = tuple(tuple(whole_number("a child", c, 0, n + len(nodes)) for c in children) for children in nodes)
    used = np.array(list(chain.from_iterable(nodes)))
    if not np.array_equal(np.sort(used), np.arange(n + len(nodes) - 1)):
        raise InputError("every term and every node but the last must be a child exactly once")
    counts = np.fromiter(map(len, nodes), dtype=np.int64)
    if not counts.all() or np.any(used >= np.repeat(np.arange(n, n + len(nodes)), counts)):
        raise InputError("a node must have children, and come after them")
    return nodes


def _checked_ids(what: str, given: Any, low: int, high: int) -> frozenset[int]:
    ids = frozenset(given)
    if set(map(type, ids)) == {int} and low <= min(ids) and max(ids) <= high:
        return ids
    return frozenset(whole_number(what, item, low, high) for item in ids)


@dataclass(frozen=True, eq=False)
class Structure:
    """All that chains.py and drawing.py read of a tree."""

    n: int
    nodes: tuple[tuple[int, ...], ...] = field(repr=False)
    wide: dict[int, Format] = field(default_factory=dict, repr=False)
    flushing: frozenset[int] = field(default=frozenset(), repr=False)
    fused: frozenset[int] = field(default=frozenset(), repr=False)
    from_zero: bool = False
    op: str = "sum"
    format: Format = BINARY32
    source: str = ""
    confirmed: int = 0

    def __post_init__(self) -> None:
        if self.op not in ("sum", "dot") or not isinstance(self.source, str):
            raise InputError("op must be sum or dot, and source must be text")
        n = whole_number("n", self.n, 0, limits.TREE_LEAVES)
        try:
            nodes = _checked_nodes(n, self.nodes)
            root = n + len(nodes) - 1
            wide = dict(self.wide).items()
            checked = {
                "n": n,
                "nodes": nodes,
                "wide": _FixedFormats({whole_number("a wide node", at, n, root): as_format(fmt) for at, fmt in wide}),
                "flushing": _checked_ids("a flushing node", self.flushing, n, root),
                "fused": _checked_ids("a fused leaf", self.fused, 0, n - 1),
                "from_zero": bool(self.from_zero),
                "format": as_format(self.format),
                "confirmed": whole_number("confirmed", self.confirmed, 0, limits.RUNS),
            }
        except InputError:
            raise
        except (TypeError, ValueError):
            raise InputError("a field of the tree has the wrong type") from None
        for name, value in checked.items():
            object.__setattr__(self, name, value)

    @property
    def root(self) -> int:
        return self.n + len(self.nodes) - 1
