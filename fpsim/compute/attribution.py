"""`Result.why`: trace a sum's error to the single additions that made it.

The order is recorded as a tree and replayed, which gives every node's value. A node's error is its value minus the
exact sum of its children's. These telescope, so they add up to the error of the whole tree exactly.
"""

from __future__ import annotations

import math
from dataclasses import asdict, dataclass, field
from fractions import Fraction
from typing import Any

import numpy as np

from fpsim import limits
from fpsim.array.adders.calculator import Calculator, values_of
from fpsim.array.containers import Array, freeze_arrays
from fpsim.array.exact import exact_sums
from fpsim.array.rounding.error_free import two_sum
from fpsim.compute.operations.array_sum import Sum
from fpsim.compute.operations.base import Operation
from fpsim.compute.operations.summation import Summation
from fpsim.errors import UnsupportedError
from fpsim.ieee.arithmetic import Arithmetic
from fpsim.ieee.decimals import exact_text
from fpsim.orders.base import Context, TreeOrder
from fpsim.printing import prints_as
from fpsim.strict_json import json_fields, json_number
from fpsim.trees.replay import Replay
from fpsim.trees.tracing import Recorder
from fpsim.trees.tree import Tree

SHOWN = 5
CANCELLATIONS_SHOWN = 3
# Losing fewer leading bits than this is ordinary, and not worth listing.
NOTABLE_CANCELLATION = 8


@dataclass(frozen=True)
class Addition:
    """One node of the tree: `left` + `right` gave `result`. `terms` names what each side had summed."""

    node: int
    terms: str
    left: float
    right: float
    result: float
    error: float
    cancelled_bits: int


@prints_as("results.reports.attribution_text")
@dataclass(frozen=True)
class Attribution:
    """Where a sum's error came from. `reading` + `adding` + `finishing` is exactly value - exact.

    `reading` is from converting stored inputs to the arithmetic, `adding` from the tree's nodes, and
    `finishing` from a mean's division and the last rounding. `errors` has each node's own error, and
    `absorbed` the inputs that left a running sum unchanged. `overflow` is the first addition to give an
    infinity; the three parts are then None.
    """

    reading: Fraction | None
    adding: Fraction | None
    finishing: Fraction | None
    worst: tuple[Addition, ...]
    cancellations: tuple[Addition, ...]
    overflow: Addition | None
    absorbed_sum: float
    absorbed: Array = field(repr=False)
    errors: Array = field(repr=False)

    def __post_init__(self) -> None:
        freeze_arrays(self)

    @property
    def total(self) -> Fraction | None:
        """The three parts together."""
        if self.reading is None or self.adding is None or self.finishing is None:
            return None
        return self.reading + self.adding + self.finishing

    @property
    def rounded_up(self) -> int:
        return int(np.count_nonzero(self.errors > 0))

    @property
    def rounded_down(self) -> int:
        return int(np.count_nonzero(self.errors < 0))

    @property
    def _scaled_errors(self) -> Array:
        """The finite, nonzero errors over the largest of them, so that their squares cannot overflow."""
        errors = self.errors[np.isfinite(self.errors) & (self.errors != 0)]
        return np.asarray(errors / np.abs(errors).max(initial=0))

    @property
    def mostly_cancel(self) -> bool:
        """Whether the errors add up to less than half the sum of their sizes."""
        errors = self._scaled_errors
        return bool(abs(errors.sum()) < np.abs(errors).sum() / 2)

    @property
    def one_sided(self) -> bool:
        """Whether the errors lean one way: they all share a sign, or far more of them do than chance would give."""
        errors = self._scaled_errors
        total = errors.sum()
        # A slight bias shows only in many errors. With random signs their total is about their root sum of squares.
        if abs(total) > 4 * math.sqrt(np.square(errors).sum()):
            return True
        # Few errors, or ones of very different sizes, cannot pass that test, so their signs are counted.
        majority = np.where(np.signbit(errors) == np.signbit(total), 1, -1).sum()
        return bool(majority == len(errors) > 1 or majority > 3 * math.sqrt(len(errors))) and not self.mostly_cancel

    def to_dict(self) -> dict[str, Any]:
        """The attribution as strict JSON. The parts are decimal text with every digit."""
        parts = {name: getattr(self, name) for name in ("reading", "adding", "finishing", "total")}
        return {
            **{name: None if part is None else exact_text(part) for name, part in parts.items()},
            "worst": [json_fields(asdict(item)) for item in self.worst],
            "cancellations": [json_fields(asdict(item)) for item in self.cancellations],
            "overflow": None if self.overflow is None else json_fields(asdict(self.overflow)),
            "absorbed": len(self.absorbed),
            "first_absorbed": self.absorbed[:SHOWN].tolist(),
            "absorbed_sum": json_number(self.absorbed_sum),
            "rounded_up": self.rounded_up,
            "rounded_down": self.rounded_down,
            "one_sided": self.one_sided,
        }


def tree_of(operation: Summation, seed: int, leaves: Array | None = None) -> Tree:
    """The tree that a single sum follows under `seed`. `leaves` numbers its terms, in order by default."""
    order, n = operation.settings.order, operation.n
    if not isinstance(order, TreeOrder):
        raise UnsupportedError(f"order {order.name} is not a tree of additions, so it cannot be traced")
    limits.check("terms for a tree", n, limits.TREE_LEAVES)
    recorder = Recorder(operation.working, n)
    ids = np.arange(n, dtype=np.int32) if leaves is None else leaves
    root, _ = operation.add_up(recorder, lambda values, which: ids, seed)
    # Only when every term is -0 does it show whether a +0 took part.
    plain = Calculator(Arithmetic(operation.working.format))
    zero = order.run(np.full(n, -0.0, dtype=plain.dtype), plain, Context(operation.task, seed))
    source = f"{order} on {operation.settings.device}, seed {seed}" if order.seeded else str(order)
    return recorder.tree(int(root), from_zero=not np.signbit(zero), source=source)


def _total(values: Array) -> Any:
    return exact_sums(values.ravel()).fractions().item()


class Nodes:
    """Every addition of a tree, as arrays. A node with one child, or many, is its first child plus the rest.

    `values` holds the leaves' values and then the nodes'.
    """

    def __init__(self, tree: Tree, values: Array, precision: int) -> None:
        self.tree = tree
        self.values = values
        self.first = np.array([children[0] for children in tree.nodes], dtype=np.int64)
        self.second = np.array([children[1] if len(children) == 2 else -1 for children in tree.nodes], dtype=np.int64)
        self.left = values[self.first]
        self.right = np.where(self.second < 0, 0.0, values[self.second])
        self.results = values[tree.n :]
        self._measure_errors(values)
        self.larger = np.maximum(np.abs(self.left), np.abs(self.right))
        bits_lost = np.frexp(self.larger)[1] - np.frexp(self.results)[1]
        bits_lost = np.where(self.results == 0, precision, bits_lost)
        self.cancelled = np.where((self.larger > 0) & np.isfinite(self.larger), np.maximum(bits_lost, 0), 0)

    def _measure_errors(self, values: Array) -> None:
        # left + right is exactly high + low, so a node's error is exactly the sum of three floats.
        high, low = two_sum(self.left, self.right)
        self.error_parts = np.stack([*two_sum(self.results, -high), -low])
        many = {i: values[list(children)] for i, children in enumerate(self.tree.nodes) if len(children) > 2}
        self.error_parts[:, list(many)] = 0
        self.errors = self.error_parts.sum(axis=0)
        self.fused_errors = []
        for i, children in many.items():
            error = _total(np.append(-children, self.results[i]))
            self.fused_errors.append(error)
            self.errors[i] = float(error)
            self.right[i] = exact_sums(children[1:]).floats()

    def total_error(self) -> Any:
        return _total(self.error_parts) + sum(self.fused_errors)

    def absorbed(self) -> Array:
        """The leaves that were not zero, yet left the other operand unchanged."""
        found = []
        for child, own, other in ((self.first, self.left, self.right), (self.second, self.right, self.left)):
            is_leaf = (self.second >= 0) & (child < self.tree.n)
            unchanged = (self.results == other) & np.isfinite(other)
            found.append(child[is_leaf & (own != 0) & unchanged])
        return np.concatenate(found)

    def highest(self, rank: Array, count: int) -> tuple[Addition, ...]:
        """The additions of highest `rank`, where that is positive."""
        best = np.argsort(-rank, kind="stable")[:count].tolist()
        return tuple(self._addition(i) for i in best if rank[i] > 0)

    def _addition(self, i: int) -> Addition:
        node = self.tree.n + i
        left, right, result, error = (float(x[i]) for x in (self.left, self.right, self.results, self.errors))
        return Addition(node, self.tree.describe(node), left, right, result, error, int(self.cancelled[i]))


def replayed(operation: Sum, seed: int) -> Nodes:
    """The additions of a single sum under `seed`, each with its value and its error."""
    tree = tree_of(operation, seed)
    calculator = Calculator(operation.working, seed)
    leaves = calculator.leaves(np.asarray(operation.operands(seed)[0]))
    values = values_of(Replay(tree).evaluate(leaves, calculator, every_node=True))
    with np.errstate(all="ignore"):
        return Nodes(tree, values, operation.working.format.precision)


def attribute(operation: Operation, seed: int, result: Array) -> Attribution:
    """The attribution for a single sum or mean that gave `result` under `seed`."""
    if not isinstance(operation, Sum) or result.ndim:
        raise UnsupportedError("why explains a single sum or mean, not an array of them or a product")
    return attribution_of(operation, replayed(operation, seed), float(result))


def attribution_of(operation: Sum, nodes: Nodes, value: float) -> Attribution:
    """The attribution for the additions that gave `value`."""
    tree, values, precision = nodes.tree, nodes.values, operation.working.format.precision
    exact = operation.exact.fractions().item()
    finite = math.isfinite(value) and np.isfinite(values).all() and np.isfinite(nodes.error_parts).all()
    reading = adding = finishing = None
    if isinstance(exact, Fraction) and finite:
        count = operation.task.divisor
        root = Fraction(float(values[-1])) if tree.n else Fraction(0)
        reading = _total(values[: tree.n]) / count - exact
        adding = nodes.total_error() / count
        finishing = Fraction(value) - root / count

    sizes = np.where(np.isfinite(nodes.errors), np.abs(nodes.errors), 0)
    notable = np.where(nodes.cancelled >= min(NOTABLE_CANCELLATION, precision), nodes.cancelled, 0)
    overflowed = np.isinf(nodes.results) & np.isfinite(nodes.larger)
    overflows = nodes.highest(overflowed.astype(int), 1)
    absorbed = nodes.absorbed()
    return Attribution(
        reading,
        adding,
        finishing,
        worst=nodes.highest(sizes, SHOWN),
        cancellations=nodes.highest(notable, CANCELLATIONS_SHOWN),
        overflow=overflows[0] if overflows else None,
        absorbed_sum=float(exact_sums(values[absorbed]).floats()),
        absorbed=np.sort(absorbed),
        errors=nodes.errors,
    )
