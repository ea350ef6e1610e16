"""Trace a sum's error to the single additions that made it.

A node's error is its value minus the exact sum of its children's. These telescope, so they add up to the
error of the whole tree exactly.
"""

from __future__ import annotations

import math
from dataclasses import asdict, dataclass, field
from fractions import Fraction
from typing import Any

import numpy as np

from fpsim import limits
from fpsim.array.calculator import Calculator, values_of
from fpsim.array.containers import Array, freeze_arrays
from fpsim.array.exact import exact_sums
from fpsim.array.transforms import two_sum
from fpsim.compute.problem import Problem
from fpsim.errors import UnsupportedError
from fpsim.ieee.arithmetic import Arithmetic
from fpsim.ieee.decimals import exact_text
from fpsim.orders.base import Context
from fpsim.orders.replay import TreeOrder
from fpsim.strict_json import json_fields, json_number
from fpsim.trees.tracing import Recorder
from fpsim.trees.tree import Tree

SHOWN = 5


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
    def one_sided(self) -> bool:
        """Whether the errors add up to over four times what random signs would give."""
        errors = self.errors[np.isfinite(self.errors) & (self.errors != 0)]
        errors = errors / np.abs(errors).max(initial=1e-300)
        return bool(abs(errors.sum()) > 4 * math.sqrt(np.square(errors).sum()))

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


def tree_of(problem: Problem, seed: int, leaves: Array | None = None) -> Tree:
    """The tree that a single sum follows under `seed`. `leaves` numbers its terms, in order by default."""
    order, n = problem.settings.order, problem.task.n
    if not order.traceable:
        raise UnsupportedError(f"order {order.name} is not a tree of additions, so it cannot be traced")
    limits.check("terms for a tree", n, limits.TREE_LEAVES)
    recorder = Recorder(problem.working, n)
    ids = np.arange(n, dtype=np.int32) if leaves is None else leaves
    root = problem.add_up(recorder, lambda values, part: ids, seed)[0]
    # Only when every term is -0 does it show whether a +0 took part.
    plain = Calculator(Arithmetic(problem.working.format))
    zero = order.run(np.full(n, -0.0, dtype=plain.dtype), plain, Context(problem.task, seed))
    source = f"{order} on {problem.settings.device}, seed {seed}" if order.seeded else str(order)
    return recorder.tree(int(root), from_zero=not np.signbit(zero), source=source)


def _total(values: Array) -> Any:
    return exact_sums(values.ravel()).fractions().item()


def attribute(problem: Problem, seed: int, value: float | None) -> Attribution:
    """The attribution for a problem that gave `value` under `seed`."""
    if value is None or problem.task.op not in ("sum", "mean"):
        raise UnsupportedError("why explains a single sum or mean, not an array of them or a product")
    tree, calculator, n = tree_of(problem, seed), Calculator(problem.working, seed), problem.task.n
    read = np.asarray(problem.operands(seed)[0])
    values = values_of(TreeOrder(tree).evaluate(calculator.leaves(read), calculator, every_node=True))
    # A node with one child, or many, is treated as its first child plus the rest.
    first = np.array([children[0] for children in tree.nodes], dtype=np.int64)
    second = np.array([children[1] if len(children) == 2 else -1 for children in tree.nodes], dtype=np.int64)
    left, right, results = values[first], np.where(second < 0, 0.0, values[second]), values[n:]
    with np.errstate(all="ignore"):
        high, low = two_sum(left, right)
        parts = np.stack([*two_sum(results, -high), -low])
        many = {i: values[list(children)] for i, children in enumerate(tree.nodes) if len(children) > 2}
        fused = {i: _total(np.append(-children, results[i])) for i, children in many.items()}
        parts[:, list(many)] = 0
        errors = parts.sum(axis=0)
        for i, children in many.items():
            errors[i], right[i] = float(fused[i]), exact_sums(children[1:]).floats()
        larger = np.maximum(np.abs(left), np.abs(right))
        cancelled = np.where(results == 0, problem.working.format.precision, np.frexp(larger)[1] - np.frexp(results)[1])
        cancelled = np.where((larger > 0) & np.isfinite(larger), np.maximum(cancelled, 0), 0)

    def additions(rank: Array, count: int = SHOWN) -> tuple[Addition, ...]:
        chosen = [i for i in np.argsort(-rank, kind="stable")[:count].tolist() if rank[i] > 0]
        numbers = [
            (float(left[i]), float(right[i]), float(results[i]), float(errors[i]), int(cancelled[i])) for i in chosen
        ]
        return tuple(Addition(n + i, tree.describe(n + i), *row) for i, row in zip(chosen, numbers, strict=True))

    absorbed = np.concatenate(
        [
            leaf[(second >= 0) & (leaf < n) & (own != 0) & (results == other) & np.isfinite(other)]
            for leaf, own, other in ((first, left, right), (second, right, left))
        ]
    )
    exact, count = problem.exact.fractions().item(), problem.task.divisor
    shares: list[Any] = [None] * 3
    if isinstance(exact, Fraction) and math.isfinite(value) and np.isfinite(values).all() and np.isfinite(parts).all():
        root = Fraction(float(values[-1])) if n else Fraction(0)
        shares = [
            _total(values[:n]) / count - exact,
            (_total(parts) + sum(fused.values())) / count,
            Fraction(value) - root / count,
        ]
    overflows = additions((np.isinf(results) & np.isfinite(larger)).astype(int), 1)
    return Attribution(
        shares[0],
        shares[1],
        shares[2],
        worst=additions(np.where(np.isfinite(errors), np.abs(errors), 0)),
        cancellations=additions(np.where(cancelled >= min(8, problem.working.format.precision), cancelled, 0), 3),
        overflow=overflows[0] if overflows else None,
        absorbed_sum=float(exact_sums(values[absorbed]).floats()),
        absorbed=np.sort(absorbed),
        errors=errors,
    )
