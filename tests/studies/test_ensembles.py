from concurrent.futures import ThreadPoolExecutor
from unittest import mock

import numpy as np
import pytest

import fpsim
from fpsim import Arithmetic, InputError
from fpsim.gpu.machine.engines import selection
from tests.gpu import kernels
from tests.oracles import normal, same

X = normal(3000)


@pytest.mark.parametrize(
    ("function", "args", "options"),
    [
        (fpsim.reduce, (X,), {"order": "random"}),
        (fpsim.reduce, (X,), {"order": "shuffle", "op": "mean"}),
        (fpsim.reduce, (X,), {"order": "two-pass"}),
        (fpsim.reduce, (X,), {"order": "block", "arithmetic": Arithmetic("bf16", "stochastic")}),
        (fpsim.reduce, (X.reshape(-1, 3),), {"order": "atomic", "axis": 0}),
        (fpsim.dot, (X, X[::-1]), {"order": "random"}),
        (fpsim.matmul, (X[:600].reshape(6, -1), X[:500].reshape(100, -1)), {"order": "split-k"}),
        (fpsim.scatter_add, (X, np.arange(3000) % 3), {"order": "atomic", "size": 3}),
    ],
)
def test_member_k_is_seed_k(function, args, options):
    alone = [function(*args, seed=seed, **options).value for seed in range(6)]
    assert same(fpsim.ensemble(function, *args, seeds=6, **options).values, alone)
    with ThreadPoolExecutor(2) as executor:
        assert same(fpsim.ensemble(function, *args, seeds=range(6), executor=executor, **options).values, alone)


@pytest.mark.parametrize("kernel", [kernels.grid_stride, kernels.histogram, kernels.counting_loop])
def test_launches(kernel):
    args, shape = (kernel, X, np.zeros(4, np.float32)), {"grid": 12, "block": 128}
    runs = fpsim.ensemble(fpsim.launch, *args, seeds=[5, 9, 2, 7], **shape)
    for seed, outputs in zip(runs.seeds, runs.values, strict=True):
        assert same(outputs[1], fpsim.launch(*args, seed=seed, **shape).outputs[1])
    assert (runs.distinct > 1) == (runs.spread > 0)


def test_the_kernel_runs_once():
    with mock.patch.object(selection, "run_in_lockstep", wraps=selection.run_in_lockstep) as passes:
        runs = fpsim.ensemble(fpsim.launch, kernels.grid_stride, X, [0.0], grid=20, block=64, seeds=30)
    assert passes.call_count == 1 and runs.first.engine == "lockstep" and runs.distinct > 1


def test_any_function_and_the_summary():
    runs = fpsim.ensemble(lambda scale, seed: float(scale * (seed % 3)), 2, seeds=7)
    assert (runs.distinct, runs.spread, runs.lowest_seed, runs.highest_seed) == (3, 4, 0, 2)
    assert runs.groups == [[0, 3, 6], [1, 4], [2, 5]]
    for seeds in (0, [], [-1], 10**7, "many"):
        with pytest.raises(InputError):
            fpsim.ensemble(fpsim.reduce, X, seeds=seeds)


def test_the_spread_is_each_elements_highest_less_its_lowest():
    def member(seed):
        return normal(5, seed), np.int8([-100 * (seed % 2), 100 * (seed % 2)]), normal(3, seed % 3) * 1000

    runs = fpsim.ensemble(member, seeds=9)
    gaps = [np.ptp(np.float64(arrays), axis=0).max() for arrays in zip(*map(member, range(9)), strict=True)]
    assert (runs.distinct, runs.spread, runs.lowest_seed) == (9, max(gaps), None)
    assert "100 in values[k][1]" in str(runs)


@pytest.mark.parametrize("member", [lambda seed: "ab"[seed % 2], lambda seed: np.ones(1 + 2 * (seed % 2))])
def test_members_that_cannot_be_subtracted_are_still_counted(member):
    runs = fpsim.ensemble(member, seeds=4)
    assert runs.groups == [[0, 2], [1, 3]] and np.isnan(runs.spread) and "not arrays of one shape" in str(runs)
