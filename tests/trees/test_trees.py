import copy
import dataclasses
import json
import math
import random
from pathlib import Path

import numpy as np
import pytest

import fpsim
from fpsim import Arithmetic, InputError, NoFixedOrderError, Tree, UnsupportedError
from fpsim.orders.base import TreeOrder
from fpsim.orders.registry import ORDERS
from tests.oracles import normal, same
from tests.orders.test_numpy_sum import ORDER as INSTALLED_NUMPY

TRACEABLE = [name for name, cls in ORDERS.items() if issubclass(cls, TreeOrder) and cls.family != "matmul"]
SHUFFLER = random.Random(0)
SAMPLES = Path(__file__).parent.parent / "samples"


@pytest.mark.slow
@pytest.mark.parametrize("order", [*TRACEABLE, "cupy:accelerator=none", "fabsum:block=7,outer=exact"])
@pytest.mark.parametrize("n", [0, 1, 2, 37, 9000])
def test_a_traced_tree_replays_to_the_same_bits(order, n, tmp_path):
    arithmetics = [Arithmetic(), Arithmetic(rounding="stochastic")]
    if not order.startswith(("cupy", "torch")):
        arithmetics += [Arithmetic("binary16"), Arithmetic("bfloat16", "down")]
    for arithmetic in arithmetics:
        options = {"arithmetic": arithmetic, "seed": 7}
        for x in (normal(n), normal(n) * np.float32(1e-38), np.full(n, -0.0, np.float32))[: 3 if n < 100 else 1]:
            fpsim.trace(x, order=order, **options).save(tmp_path / "tree.json")
            replayed = fpsim.reduce(x, order=str(tmp_path / "tree.json"), **options)
            assert replayed.bits == fpsim.reduce(x, order=order, **options).bits, arithmetic
            assert abs(replayed.error) <= min(replayed.bound, replayed.bounds.running.value)


@pytest.mark.parametrize("order", ["sequential", "simd", "pairwise", "numpy", "random", "exact", "fabsum:block=8"])
@pytest.mark.parametrize("fma", [True, False])
def test_a_traced_tree_serves_for_dot_products(order, fma):
    a, b = normal((20, 150)), normal((20, 150), 1)
    tree, fma = fpsim.trace(a[0], order=order), fma and order != "numpy"
    assert same(fpsim.dot(a, b, order=tree, fma=fma).value, fpsim.dot(a, b, order=order, fma=fma).value)


def test_leaves_are_logical_positions():
    x = np.asfortranarray(normal((30, 20)))
    assert fpsim.reduce(x, order=fpsim.trace(x, order="numpy")).value == x.sum()


def test_depth_text_and_graphviz():
    tree = fpsim.trace(np.ones(11), order="simd:lanes=2")
    assert tree.depth == fpsim.reduce(np.ones(11), order="simd:lanes=2").bounds.depth == 6
    assert str(tree).splitlines() == ["+", "|- x0 + x2 + ... + x8", "|- then (x1 + x3 + ... + x9)", "`- then x10"]
    assert tree.to_dot().count("->") == 20


def test_first_difference():
    pairwise, sequential = (fpsim.trace(np.ones(4), order=order) for order in ("pairwise", "sequential"))
    assert pairwise.first_difference(sequential) == "the first tree adds x2 + x3 where the other adds (x0, x1) + x2"
    assert pairwise == fpsim.trace(np.ones(4), order="pairwise") != sequential
    assert "binary64" in sequential.first_difference(fpsim.trace(np.ones(4, np.float32), order="fabsum:block=1"))


def one_element(a, b):
    left, right = np.ones((8, len(a)), a.dtype), np.ones((len(a), 8), a.dtype)
    left[3], right[:, 5] = a, b
    return (left @ right)[3, 5]


@pytest.mark.slow
@pytest.mark.parametrize("n", [64, 100, 1000])
@pytest.mark.parametrize("function", [np.sum, np.dot, one_element])
@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_revealed_numpy_trees_replay_fresh_inputs(function, n, dtype):
    tree = fpsim.reveal(function, n, format=dtype)
    a, b = normal((200, n), 1, dtype), normal((200, n), 2, dtype)
    if function is np.sum:
        assert tree == fpsim.trace(a[0], order=INSTALLED_NUMPY)
        assert same(fpsim.reduce(a, axis=1, order=tree).value, [np.sum(row) for row in a])
    else:
        assert same(fpsim.dot(a, b, order=tree).value, [function(*pair) for pair in zip(a, b, strict=True)])


@pytest.mark.slow
@pytest.mark.parametrize("order", ["sequential", "reverse", "pairwise", "simd", "fabsum:block=8", "warp", "exact"])
def test_reveal_recovers_a_known_tree(order):
    assert fpsim.reveal(lambda x: fpsim.reduce(x, order=order), 45) == fpsim.trace(np.ones(45, np.float32), order=order)


def test_reveal_finds_wide_accumulators_and_exact_sums():
    half = fpsim.reveal(np.sum, 100, format="binary16")
    assert {str(fmt) for fmt in half.wide.values()} == {"binary32"}
    assert len(fpsim.reveal(lambda x: np.cumsum(x, dtype=np.float64)[-1], 20).wide) == 19
    assert fpsim.reveal(math.fsum, 20, format="binary64").nodes == (tuple(range(20)),)
    assert fpsim.reveal(fpsim.dot, 9).fused == set(range(1, 9))


def test_a_random_pivot_keeps_the_calls_few():
    for add in (np.sum, lambda x: np.cumsum(x)[-1], lambda x: np.cumsum(x[::-1])[-1]):
        calls = []
        fpsim.reveal(lambda x, add=add, calls=calls: calls.append(1) or add(x), 1024)
        assert len(calls) < 9000


@pytest.mark.parametrize(
    "function",
    [
        lambda x: np.sum(x[SHUFFLER.sample(range(len(x)), len(x))]),
        lambda x: np.sum(np.sort(x)),
        lambda x: fpsim.reduce(x, order="kahan"),
    ],
)
def test_no_fixed_order_is_said_plainly(function):
    with pytest.raises(NoFixedOrderError, match="no fixed order"):
        fpsim.reveal(function, 50)


def test_the_version_1_sample_opens():
    tree = Tree.load(SAMPLES / "tree-v1.json")
    assert tree.to_dict() == json.loads((SAMPLES / "tree-v1.json").read_text())
    a, b = normal(4), normal(4, 1)
    chain = np.float32(float(a[0] * b[0]) + float(a[1]) * float(b[1]))
    assert fpsim.dot(a, b, order=tree).value == np.float32(float(chain) + float(a[2] * b[2]) + float(a[3] * b[3]))


@pytest.mark.parametrize(
    "change",
    [{"version": 2}, {"kind": "x"}, {"n": 10**12}, {"nodes": [[0, 0], [4, 2], [5, 3]]}, {"nodes": 3}, {"fused": [9]}],
)
def test_damaged_trees_are_refused(change, tmp_path):
    (tmp_path / "bad.json").write_text(json.dumps(json.loads((SAMPLES / "tree-v1.json").read_text()) | change))
    with pytest.raises(InputError, match=r"bad\.json"):
        Tree.load(tmp_path / "bad.json")


def test_refusals():
    with pytest.raises(InputError, match="not a sum"):
        fpsim.reveal(np.mean, 16)
    with pytest.raises(UnsupportedError, match="kahan"):
        fpsim.trace([1, 2], order="kahan")
    with pytest.raises(InputError, match="2 terms"):
        fpsim.reduce([1, 2, 3], order=fpsim.trace([1, 2]))


@pytest.mark.parametrize(
    "change",
    [
        {"nodes": ((0, 1),)},
        {"nodes": ()},
        {"nodes": ((0, 1), (3, 1))},
        {"nodes": ((0, 4), (1, 2, 3), (5,))},
        {"nodes": ((0, 3), (1, 2))},
        {"nodes": ((), (0, 1, 2, 3))},
        {"nodes": ((0, 1), (3, -1))},
        {"nodes": ((0, 1.5), (3, 2))},
        {"nodes": (0, 1, 2)},
        {"n": 4},
        {"n": -1},
        {"wide": {0: "binary64"}},
        {"wide": {3: "binary99"}},
        {"flushing": {9}},
        {"fused": {3}},
        {"op": "max"},
    ],
    ids=str,
)
def test_a_tree_is_checked_however_it_is_built(change):
    fields = {"n": 3, "nodes": ((0, 1), (3, 2))}
    with pytest.raises(fpsim.InputError):
        fpsim.Tree(**fields | change)
    with pytest.raises(fpsim.InputError):
        dataclasses.replace(fpsim.Tree(**fields), **change)


def test_a_checked_tree_cannot_change():
    nodes, wide = [[0, 1], list(np.array([3, 2]))], {3: "binary64"}
    tree = fpsim.Tree(3, nodes, wide)
    nodes.pop(), wide.clear()
    with pytest.raises(TypeError, match="cannot be changed"):
        tree.wide[0] = tree.wide[3]
    assert copy.deepcopy(tree) == tree
    assert (tree.to_dict()["wide"], fpsim.reduce([1.0, 2.0, 4.0], order=tree).value) == ([[3, "binary64"]], 7)
