"""Recover the tree of a black-box sum or dot product by probing it.

This is the method of FPRev (Xie et al.). Among ones, put a huge value at i and its negative at j. The ones that
join either before the two meet are absorbed, so the result counts the terms outside the smallest subtree that
holds both. Those sizes, measured from a random pivot, sort the other terms by where they join the pivot's path.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Generator
from dataclasses import replace
from typing import Any

import numpy as np

from fpsim import limits, rng
from fpsim.array.adders.base import Products
from fpsim.array.adders.calculator import Calculator
from fpsim.array.containers import Array, container, same_bits
from fpsim.array.intake.foreign_arrays import as_source
from fpsim.array.rounding.operations import operate
from fpsim.array.rounding.random_bits import uniform
from fpsim.errors import InputError, NoFixedOrderError, quoted, unknown, whole_number
from fpsim.ieee.arithmetic import Arithmetic
from fpsim.ieee.formats import BINARY16, BINARY32, BINARY64, Format, as_format
from fpsim.trees.replay import Replay
from fpsim.trees.tree import Tree

# How many random inputs a revealed tree must replay exactly.
TRIALS = 200
# How many of them are given twice, to catch a function whose order changes from run to run.
_REPEATS = 20


class _Probe:
    """Calls the function on inputs that are a background value with a few entries changed."""

    def __init__(self, function: Callable[..., Any], n: int, fmt: Format, op: str | None) -> None:
        self.function, self.n, self.format = function, n, fmt
        self.dtype = np.dtype(np.float16) if fmt == BINARY16 else container(fmt)
        self.name = str(getattr(function, "__name__", "the function"))
        self.op = op or "sum"
        if op is None:
            try:
                function(np.ones(n, self.dtype))
            except TypeError:
                self.op = "dot"

    def call(self, a: Array, b: Array) -> float:
        with np.errstate(all="ignore"):
            result = self.function(a, b) if self.op == "dot" else self.function(a)
        result = getattr(result, "value", result)
        if isinstance(result, float | np.floating):
            return float(result)
        values = as_source(result).values
        if values.size != 1:
            raise InputError(f"{self.name} must return one number, not an array of shape {values.shape}")
        return float(values.item())

    def __call__(self, background: float, changes: dict[int, float], factors: dict[int, float] | None = None) -> float:
        a, b = np.full(self.n, background, self.dtype), np.ones(self.n, self.dtype)
        for array, entries in ((a, changes), (b, factors or {})):
            for index, value in entries.items():
                array[index] = value
        return self.call(a, b)

    def no_order(self, evidence: str) -> NoFixedOrderError:
        return NoFixedOrderError(f"{self.name} has no fixed order of additions at n = {self.n}: {evidence}")


def _shape(probe: _Probe) -> list[tuple[int, ...]]:
    fmt, n = probe.format, probe.n
    huge = 2.0 ** min(fmt.max_exponent, 900)
    one = 1.0 if fmt.max_exponent > 100 else float(fmt.min_subnormal)
    nodes: list[tuple[int, ...]] = []
    key = rng.stream(0, rng.Purpose.SAMPLE)

    def add(children: list[int]) -> int:
        nodes.append(tuple(children))
        return n + len(nodes) - 1

    def build(terms: list[int], parent_size: int) -> Generator[Any, list[int], list[int]]:
        """The subtrees that `terms` form under a node of `parent_size` terms. It yields to recurse."""
        pivot = terms[rng.word(key, len(nodes) + len(terms)) % len(terms)]
        joins: dict[float, list[int]] = defaultdict(list)
        for term in terms:
            if term != pivot:
                joins[n - probe(one, {pivot: huge, term: -huge}) / one].append(term)
        if list(joins) == [2] and len(terms) > 2:
            return [add(terms)]  # Nothing was absorbed: these terms are added exactly.
        path, size = pivot, 1
        for joined in sorted(joins):
            size += len(joins[joined])
            if joined == parent_size and size < parent_size:
                return [path, *(yield joins[joined], parent_size)]
            if joined != size:
                raise probe.no_order("its answers fit no tree, so the order may depend on the values or the run")
            path = add([path, *(yield joins[joined], size)])
        return [path]

    stack, answer = [build(list(range(n)), n + 1)], None
    while stack:
        try:
            stack.append(build(*(next(stack[-1]) if answer is None else stack[-1].send(answer))))
            answer = None
        except StopIteration as finished:
            stack.pop()
            answer = finished.value
    return nodes


def _with_details(probe: _Probe, shape: list[tuple[int, ...]]) -> Tree:
    """Find which nodes keep extra bits and which products are fused, by cancelling all but those bits."""
    n, fmt = probe.n, probe.format
    lowest, rival, parent = list(range(n)), {}, {}
    for node, children in enumerate(shape, n):
        lowest.append(min(lowest[child] for child in children))
        for i, child in enumerate(children):
            rival[child], parent[child] = lowest[children[i - 1]], node
    wider = [wide for wide in (BINARY64, BINARY32) if wide.precision > fmt.precision + 2]
    wide: dict[int, Format] = {}
    unrounded = set()
    big = 2.0 ** min(fmt.max_exponent - 1, 20)
    for node, children in enumerate(shape[:-1], n):
        for candidate in wider:
            small = big * 2.0 ** -(max(fmt.precision, 24 if candidate == BINARY64 else 0) + 2)
            changes = {lowest[children[0]]: big, lowest[children[1]]: small, rival[node]: -big}
            if small >= fmt.min_subnormal and probe(0, changes) == small:
                wide[node] = wide[parent[node]] = candidate
                unrounded.add(node)
                break
    fused = set()
    near_one = 1 + 2.0 ** -(fmt.precision // 2 + 1)
    for leaf in range(n if probe.op == "dot" and n > 1 else 0):
        if probe(0, {leaf: near_one, rival[leaf]: 1 - 2 * near_one}, {leaf: near_one}) != 0:
            fused.add(leaf)
    for node, children in enumerate(shape, n):
        if wider and len(children) == 2 and fused.issuperset(children):
            wide.setdefault(node, wider[-1])
    nodes: list[tuple[int, ...]] = []
    ids, formats = list(range(n)), {}
    for node, children in enumerate(shape, n):
        nodes.append(tuple(ids[child] for child in sorted(children, key=lowest.__getitem__)))
        if node in wide:
            formats[n + len(nodes) - 1] = wide[node]
            if node not in unrounded and parent.get(node) in wide:
                nodes.append((n + len(nodes) - 1,))
        ids.append(n + len(nodes) - 1)
    from_zero = not np.signbit(probe(-0.0, {}))
    return Tree(n, tuple(nodes), formats, frozenset(), frozenset(fused), from_zero, probe.op, fmt, probe.name)


def _random_inputs(probe: _Probe, part: int) -> Array:
    """TRIALS rows of values with mixed signs and sizes, so that almost any change of order shows."""
    count = TRIALS * probe.n
    draws = uniform(rng.stream(0, rng.Purpose.SAMPLE, 1 + part), 2 * count)
    values = np.ldexp(2 * draws[:count] - 1, (draws[count:] * 5).astype(np.int32) - 3)
    return operate("convert", (values,), Arithmetic(probe.format)).reshape(TRIALS, probe.n)


def reveal(function: Callable[..., Any], n: int, *, format: Any = "binary32", op: str | None = None) -> Tree:
    """The tree that `function` adds `n` terms by, confirmed by replay on 200 random inputs.

    It is called with one NumPy array, or with two if it is a dot product: `op` is "sum" or "dot", and is found by
    trying if not given.

    Returns a Tree. Raises NoFixedOrderError if no single tree gives its results, and InputError if `n` is too large for
    `format`, which is that of the terms.
    """
    fmt = as_format(format)
    if not callable(function):
        raise InputError(f"reveal needs a function, not {quoted(function)}")
    if op not in (None, "sum", "dot"):
        raise unknown("op", op, ("sum", "dot"))
    # The probes count with ones, so the count must be exact in the format.
    probe = _Probe(function, whole_number(f"n in {fmt}", n, 1, min(limits.REVEAL_LEAVES, 2**fmt.precision)), fmt, op)
    if not abs((total := probe(1, {})) - n) <= n / 2:
        raise InputError(f"{probe.name} is not a sum or a dot product: {n} ones give {total:g}")
    a, b = _random_inputs(probe, 0), _random_inputs(probe, 1)

    def results(count: int) -> Array:
        return np.array([probe.call(a[i].astype(probe.dtype), b[i].astype(probe.dtype)) for i in range(count)])

    got = results(TRIALS)
    if not same_bits(results(_REPEATS), got[:_REPEATS]).all():
        raise probe.no_order("the same input gave different results")
    tree = _with_details(probe, _shape(probe))
    arithmetic = Arithmetic(fmt)
    terms = Products(a.T, b.T, fused=True) if probe.op == "dot" else a.T
    replayed = Replay(tree).evaluate(terms, Calculator(arithmetic))[-1]
    # A function may hand back its wide accumulator unrounded.
    matches = int(same_bits(*(operate("convert", (x,), arithmetic) for x in (replayed, got))).sum())
    if matches < TRIALS:
        raise probe.no_order(
            f"the tree that the probes suggest replays only {matches} of {TRIALS} random inputs, so it may sort, "
            "compensate, or round in a way that a tree cannot express"
        )
    return replace(tree, confirmed=matches)
