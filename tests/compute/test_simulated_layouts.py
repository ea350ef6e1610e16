"""Simulated arrays lie in memory as NumPy's do, so the numpy order gives NumPy's bits."""

import copy

import numpy as np
import pytest

import fpsim
from tests.layouts import random_layout
from tests.oracles import normal, same

ORDER = f"numpy:version={'.'.join(np.__version__.split('.')[:2])}"


def total(x, axis=None):
    return x.sum(axis, order=ORDER) if isinstance(x, fpsim.SimulatedArray) else x.sum(axis)


def add_in_place(x):
    x = np.copy(x)
    x += 1
    return x


STEPS = {
    "transpose": lambda x: x.T,
    "swap": lambda x: np.swapaxes(x, 0, -1),
    "slice": lambda x: x[..., x.shape[-1] // 3 :],
    "step": lambda x: x[::-2],
    "pick": lambda x: x[..., np.arange(x.shape[-1])[::-1]],
    "broadcast": lambda x: np.broadcast_to(x[..., :1], x.shape),
    "reshape": lambda x: x.reshape(x.shape[0], -1),
    "scale": lambda x: x * 0.75,
    "negate": lambda x: -x,
    "mixed": lambda x: np.add(x, x.copy()),
    "outside": lambda x: x + np.ones(x.shape, np.asarray(x).dtype.type, order="F"),
    "row": lambda x: x - x[:1] * 0.5,
    "where": lambda x: np.where(x > 0, x, -x),
    "join": lambda x: np.concatenate([x, x[:1]]),
    "copy": lambda x: x.copy(),
    "copy module": copy.copy,
    "in place": add_in_place,
    "astype": lambda x: x.astype(np.float32),
    "zeros": lambda x: np.zeros_like(x) + x,
    "sum": lambda x: total(x, 0) if x.ndim > 1 else x,
    "max": lambda x: x.max(-1) if x.ndim > 1 else x,
    "cumsum": lambda x: x.cumsum(0),
}


@pytest.mark.slow
@pytest.mark.parametrize("name", STEPS)
def test_sums_after_any_steps(name):
    random = np.random.default_rng(5)
    for _ in range(40):
        real = random_layout(random, (np.float32, np.float64)[random.integers(2)], most=20_000)
        simulated, steps = fpsim.asarray(real, arithmetic=real.dtype.type), [random.choice(list(STEPS)), name]
        for step in steps:
            for axis in (None, int(random.integers(real.ndim))):
                assert same(np.asarray(total(simulated, axis)), total(real, axis)), (steps, step, real.strides, axis)
            real, simulated = STEPS[step](real), STEPS[step](simulated)
        assert same(np.asarray(total(simulated, -1)), total(real, -1)), (steps, real.strides)
        assert same(fpsim.reduce(simulated, order=ORDER).value, total(real)), (steps, real.strides)


@pytest.mark.parametrize("dtype", [np.float16, np.float32])
def test_a_transpose(dtype):
    x = normal((300, 200), dtype=dtype)
    array = fpsim.asarray(x, arithmetic=dtype).T
    assert same(np.asarray(array.sum(1, order=ORDER)), x.T.sum(1))
    assert same(np.asarray(array.mean(1, order=ORDER)), x.T.mean(1))
    assert same(np.asarray(np.ravel(array * 2, order="K")), np.ravel(x.T * 2, order="K"))


@pytest.mark.parametrize("name", ["step", "broadcast", "row", "outside", "sum", "max", "cumsum"])
def test_evaluate_follows_layouts_too(name):
    def program(x):
        return (x.sum(0) if name == "sum" else STEPS[name](x) if name != "outside" else x + ones).sum()

    x = np.asfortranarray(normal((30, 41, 25)))[:, 1:]
    ones = np.ones(x.shape, order="F", dtype=x.dtype)
    assert same(fpsim.evaluate(program, x, order=ORDER).value, program(x))


def test_a_variance_of_columns_that_lie_in_fortran_order():
    x = np.asfortranarray(normal((20, 300, 9)))
    for axis in range(3):
        assert same(fpsim.evaluate("var", x, axis=axis, order=ORDER).value, x.var(axis))


def test_other_orders_still_take_any_layout():
    x = normal((40, 50))
    array = fpsim.asarray(x, arithmetic="binary32")
    assert array.T.sum().bits == fpsim.reduce(x.T.copy()).bits
    assert array[:, 1:].sum(order="torch").bits == fpsim.reduce(x[:, 1:].copy(), order="torch").bits
