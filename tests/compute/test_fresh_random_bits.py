"""A stochastic loop draws fresh bits at every turn, by whatever way its values come round."""

import copy

import numpy as np
import pytest

import fpsim
from fpsim import Arithmetic

STOCHASTIC, SINGLE = Arithmetic("bfloat16", "stochastic"), Arithmetic("binary32")
LANES, TURNS = 500, 100


def widened(s):
    return s.astype(SINGLE) + 0.1


def through_a_view(s):
    view = s[:]
    view[...] = widened(s).astype(STOCHASTIC)
    return s


def in_place(s):
    wide = fpsim.asarray(np.zeros(LANES), arithmetic=SINGLE)
    wide += widened(s)
    return wide.astype(STOCHASTIC)


def by_mean(s):
    wide = s.astype("binary32") + 0.1
    return np.stack([wide, wide]).mean(0).astype("bfloat16")


WIDE_STEPS = {
    "cast": lambda w: w,
    "indexing": lambda w: w[np.arange(LANES)][::-1][::-1],
    "reshape": lambda w: w.reshape(20, -1).T.T.ravel().copy(),
    "sum": lambda w: w[None].sum(0),
    "mean": lambda w: np.stack([w, w]).mean(0),
    "cumsum": lambda w: w[None].cumsum(0).max(0),
    "matmul": lambda w: w[:, None] @ np.ones(1),
    "where": lambda w: np.where(w < 0, 0.0, w),
    "join": lambda w: np.concatenate([w[:7], w[7:]]),
    "asarray": lambda w: fpsim.asarray(w, arithmetic="binary64"),
}
LOOPS = {name: lambda s, step=step: step(widened(s)).astype(STOCHASTIC) for name, step in WIDE_STEPS.items()}
LOOPS |= {
    "maximum": lambda s: np.maximum(s, s + 0.1),
    "max": lambda s: np.stack([s, s + 0.1]).max(0),
    "kept if larger": lambda s: np.where((larger := s + 0.1) > s, larger, s),
    "view": through_a_view,
    "in place": in_place,
    "stochastic throughout": lambda s: (s.astype("binary32") + 0.1).astype("bfloat16"),
    "stochastic mean": by_mean,
    "new array on the left": lambda s: fpsim.asarray(0.1, arithmetic=STOCHASTIC) + s,
    "new array with another seed": lambda s: fpsim.asarray(0.1, arithmetic=STOCHASTIC, seed=1) + s,
    "sum with a seed": lambda s: np.stack([s, np.full(LANES, 0.1)]).sum(0, order="random", seed=1),
    "deep copy": lambda s: copy.deepcopy(s) + 0.1,
    "round trip": lambda s: s.astype(SINGLE).astype(STOCHASTIC) + 0.1,
    "asarray again": lambda s: fpsim.asarray(s, arithmetic=STOCHASTIC) + 0.1,
}


def assert_binomial(values, start, step, chance, turns=TURNS):
    """Each value is `start` plus a `step` for each success in independent trials."""
    values, deviation = np.asarray(values), step * (turns * chance * (1 - chance)) ** 0.5
    assert abs(values.mean() - start - turns * chance * step) < 4 * deviation / values.size**0.5
    assert 0.85 < values.std() / deviation < 1.15


@pytest.mark.slow
@pytest.mark.parametrize("name", LOOPS)
def test_a_small_increment_accumulates(name):
    s = fpsim.asarray(np.full(LANES, 256.0), arithmetic=STOCHASTIC)
    for _ in range(TURNS):
        s = LOOPS[name](s)
    assert_binomial(s, start=256, step=2, chance=0.05)


REPEATS = {
    "add": lambda u: u + 2**-10,
    "sum": lambda u: np.stack([u, np.full(LANES, 2**-10)]).sum(0),
    "product": lambda u: np.stack([u, u], axis=1) @ np.array([1, 2**-10]),
    "cast": lambda u: (u.astype(SINGLE) + 2**-10).astype(STOCHASTIC),
    "copy": lambda u: copy.deepcopy(u) + 2**-10,
}


@pytest.mark.parametrize("name", REPEATS)
def test_an_operation_repeated_on_one_array(name):
    def run(seed):
        u = fpsim.asarray(np.ones(LANES), arithmetic=STOCHASTIC, seed=seed)
        return sum(np.asarray(REPEATS[name](u), dtype=float) for _ in range(TURNS))

    assert_binomial(run(1), start=TURNS, step=2**-7, chance=1 / 8)
    assert np.array_equal(run(1), run(1)) and not np.array_equal(run(1), run(2))


def test_the_seed_of_either_operand_counts():
    def total(left, right):
        a = fpsim.asarray(np.ones(LANES), arithmetic=STOCHASTIC, seed=left)
        return (a + fpsim.asarray(2**-8, arithmetic=STOCHASTIC, seed=right)).bits.tobytes()

    assert len({total(left, right) for left in range(3) for right in range(3)}) == 9


def test_the_division_of_a_mean():
    # The sum 3 is exact, and 3/5 lies 0.6 of the way from 153/256 to 154/256.
    terms = fpsim.asarray(np.repeat([[1.0], [1], [1], [0], [0]], LANES, axis=1), arithmetic=STOCHASTIC)
    total = np.zeros(LANES)
    for _ in range(TURNS):
        mean = terms.mean(0)
        total += np.asarray(mean)
        terms[3] = mean - mean
    assert_binomial(total * 256, start=153 * TURNS, step=1, chance=0.6)


@pytest.mark.parametrize("pick", [lambda x, k: x[k], lambda x, k: x[k : k + 1], lambda x, k: x[[k]] * 1])
def test_rows_cast_one_at_a_time(pick):
    rows = fpsim.asarray(np.full((TURNS, LANES), 256.5), arithmetic=SINGLE)
    total = sum(np.asarray(pick(rows, k).astype(STOCHASTIC), dtype=float) for k in range(TURNS))
    assert_binomial(total, start=256 * TURNS, step=2, chance=0.25)


def test_two_casts_in_a_row_are_unbiased():
    x = fpsim.asarray(np.full(20_000, 1.0625), arithmetic=SINGLE)
    twice = x.astype(Arithmetic("e4m3", "stochastic")).astype("e5m2")
    assert_binomial(twice, start=1, step=0.25, chance=0.25, turns=1)


def test_doubling_leaves_the_bits_fresh():
    s = fpsim.asarray(np.full(LANES, 2.0**-70), arithmetic=STOCHASTIC)
    for _ in range(70):
        s = s + s
    assert_binomial(s * 1.5 * 1.0078125 * 1.0078125 > 1.525, start=0, step=1, chance=0.25, turns=1)
