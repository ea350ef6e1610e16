"""Each order against a plain statement of it on NumPy scalars, and the properties that all share."""

import functools
import operator

import numpy as np
import pytest

import fpsim
from fpsim import Arithmetic, InputError
from fpsim.orders.registry import ORDERS
from tests.oracles import MODES, exact_sum, mpfr, normal, same

SUM_ORDERS = [name for name, cls in ORDERS.items() if cls.family != "matmul"]
GENERAL = [name for name in SUM_ORDERS if name not in ("cupy", "torch", "torch-cpu", "gloo", "nccl")]
ZERO = np.float32(0)


def loop(items, add=operator.add):
    return functools.reduce(add, items)


def adjacent(items, add=operator.add):
    items = list(items)
    while len(items) > 1:
        items = [loop(items[i : i + 2], add) for i in range(0, len(items), 2)]
    return items[0]


def halving(items, width):
    items = [*items, *[ZERO] * (width - len(items))]
    while len(items) > 1:
        items = [a + b for a, b in zip(items[: len(items) // 2], items[len(items) // 2 :], strict=True)]
    return items[0]


def groups(x, size):
    return [x[i : i + size] for i in range(0, len(x), size)]


@pytest.mark.parametrize("n", [1, 2, 7, 33, 257, 5000])
def test_orders_equal_plain_loops(n):
    x = normal(n, seed=n)

    def run(order):
        return fpsim.reduce(x, order=order, seed=3)

    assert run("sequential").value == loop(x)
    assert run("reverse").value == loop(x[::-1])
    assert run("sorted").value == loop(sorted(x, key=abs))
    assert run("pairwise").value == adjacent(x)
    whole = n // 4 * 4
    lanes = [halving([loop(x[j:whole:4]) for j in range(4)], 4)] if whole else []
    assert run("simd:lanes=4").value == loop([*lanes, *x[whole:]])
    warps = [halving(part, 32) for part in groups(x, 32)]
    assert run("warp").value == loop(warps)
    finished = run("random").schedule.warp_order
    assert run("random").value == loop(warps[w] for w in finished if w < len(warps))
    assert run("atomic").value == loop(v for w in run("atomic").schedule.warp_order for v in x[32 * w : 32 * w + 32])
    blocks = [halving(part, 64) for part in groups(x, 64)]
    assert run("block:threads=64").value == loop(blocks[b] for b in run("block:threads=64").schedule.block_order)
    assert run("two-pass:threads=64").value == halving([loop(blocks[t::64]) for t in range(min(64, len(blocks)))], 64)
    assert run("fabsum:block=16").value == np.float32(loop(float(loop(part)) for part in groups(x, 16)))
    assert run("exact").value == np.float32(float(exact_sum(x)))
    total = excess = lost = plain = ZERO
    for term in x:
        after = total + (term - excess)
        total, excess = after, (after - total) - (term - excess)
        lost += (plain - (plain + term)) + term if abs(plain) >= abs(term) else (term - (plain + term)) + plain
        plain += term
    assert (run("kahan").value, run("neumaier").value) == (total, plain + lost)


@pytest.mark.parametrize("name", ["bfloat16", "binary16", "binary32", "binary64"])
@pytest.mark.parametrize("mode", ["toward-zero", "up", "down"])
def test_other_arithmetics_equal_mpfr(name, mode):
    arithmetic = Arithmetic(name, mode)
    x = fpsim.quantize(normal(300, dtype=np.float64), arithmetic=name)

    def add(a, b):
        return mpfr("add", [a, b], arithmetic.format, mode)

    assert fpsim.reduce(x, arithmetic=arithmetic).value == loop(x, add)
    assert fpsim.reduce(x, arithmetic=arithmetic, order="pairwise").value == adjacent(x, add)
    mean = mpfr("div", [loop(x, add), 300], arithmetic.format, mode)
    assert fpsim.reduce(x, op="mean", arithmetic=arithmetic).value == mean


@pytest.mark.parametrize("order", [name for name in GENERAL if name != "numpy"])
@pytest.mark.parametrize("arithmetic", ["binary32", Arithmetic("bfloat16", "up")], ids=str)
def test_an_axis_sum_is_each_line_alone(order, arithmetic):
    x = normal((2, 300, 3))
    got = fpsim.reduce(x, axis=-2, order=order, arithmetic=arithmetic, seed=5).value
    alone = [[fpsim.reduce(line, order=order, arithmetic=arithmetic, seed=5).value for line in p.T] for p in x]
    assert same(got, alone)


@pytest.mark.parametrize("order", SUM_ORDERS)
def test_empty_nan_infinity_overflow_and_signed_zero(order):
    def bits(*values):
        return fpsim.reduce(np.array(values, dtype=np.float32), order=order).bits

    assert bits() == 0
    assert bits(1, np.nan, 2) == bits(np.inf, 1, -np.inf) == 0x7FC00000
    assert bits(1, -np.inf) == 0xFF800000
    assert bits(3e38, 3e38) == 0x7F800000
    assert bits(-0.0, -0.0) == (0 if ORDERS[order].from_zero else 0x80000000)


@pytest.mark.slow
@pytest.mark.parametrize("order", GENERAL)
def test_exactly_representable_sums_are_exact_in_every_mode(order):
    x = np.arange(-20, 31) % 7 - 3
    for mode in MODES:
        for name in ("binary16", "binary64"):
            assert fpsim.reduce(x, order=order, arithmetic=Arithmetic(name, mode)).value == x.sum()


@pytest.mark.slow
def test_only_seeded_orders_vary():
    x = normal(10_000)
    for order in SUM_ORDERS:
        distinct = len({fpsim.reduce(x, order=order, seed=seed).bits for seed in range(12)})
        seeded = order in ("shuffle", "random", "atomic", "block", "grid-stride")
        assert (distinct > 2) if seeded else distinct == 1, order


def test_global_atomics_flush_subnormals_in_binary32_only():
    tiny = np.full(64, 1e-42, dtype=np.float32)
    assert fpsim.reduce(tiny, order="atomic").value == fpsim.reduce(tiny, order="warp").value == 0
    assert fpsim.reduce(tiny, order="two-pass").value == 64 * tiny[0]
    assert fpsim.reduce(np.full(64, 6e-8, dtype=np.float16), order="atomic").bits == 64


@pytest.mark.slow
def test_binned_ignores_permutation_and_schedule():
    x = normal(2000) * np.exp2(np.arange(2000) % 200 - 100).astype(np.float32)
    random = np.random.RandomState(1)
    results = {fpsim.reduce(random.permutation(x), order="binned", seed=seed).bits for seed in range(1000)}
    assert results == {fpsim.reduce(x, order="exact").bits}
    wide = np.array([1e300, 1.0, -1e300, 1e-300])
    assert fpsim.reduce(wide, order="binned").value == 0
    assert fpsim.reduce(wide, order="binned:folds=72").value == 1


def test_an_order_round_trips_through_its_result():
    x = normal(500)
    result = fpsim.reduce(x, order=" Block: threads = 64 ", seed=2)
    assert result.order == result.settings["order"] == "block:threads=64"
    assert fpsim.reduce(x, order=result.order, seed=2).bits == result.bits


@pytest.mark.parametrize(
    ("order", "message"),
    [
        ("randm", "did you mean random"),
        ("random:lanes=2", "its options are threads"),
        ("random:threads=33", "multiple of 32"),
        ("simd:lanes", "whole number"),
        ("simd:lanes=2,lanes=4", "twice"),
        ("pairwise:", "takes none"),
        ("numpy:version=new", "look like 2.3"),
        ("tiled", "for dot and matmul"),
        ("fabsum:outer=bf16", "narrower"),
        (3, "an order is a name"),
    ],
)
def test_bad_orders_are_refused(order, message):
    with pytest.raises(InputError, match=message):
        fpsim.reduce([1.0], order=order)
