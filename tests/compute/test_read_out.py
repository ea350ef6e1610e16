"""A simulated array's values leave it when the user asks for them, and not by way of NumPy's own copies."""

import math

import ml_dtypes
import numpy as np
import pytest

import fpsim
from fpsim import UnsupportedError

# Enough turns for the interpreter to specialise the calls, which moves them to other instructions.
TURNS = 70


def refusal(run, *inputs):
    """fpsim's error, which NumPy wraps if it comes from a single number."""
    with pytest.raises((UnsupportedError, ValueError)) as caught:
        run(*inputs)
    error = caught.value.__cause__ or caught.value
    assert isinstance(error, UnsupportedError) and "\n" not in str(error)
    return str(error)


def euler(state, join, number=float):
    for _ in range(20):
        x, y, z = state
        state = state + number(0.01) * join(number(10) * (y - x), x * (number(28) - z) - y, x * y - number(2.5) * z)
    return state


JOINS = {
    "list": lambda a, b, c: np.array([a, b, c]),
    "tuple": lambda a, b, c: np.asarray((a, b, c)),
    "with a dtype": lambda a, b, c: np.array([a, b, c], dtype=float),
    "unpacked": lambda a, b, c: np.array([*(a, b), c]),
    "variable": lambda *rates: np.array(rates),
    "comprehension": lambda *rates: np.array([rate * 1 for rate in rates]),
    "inside NumPy": lambda a, b, c: np.sum([a, b, c], axis=0),
}


@pytest.mark.parametrize("shape", [(3,), (3, 4)])
@pytest.mark.parametrize("name", JOINS)
def test_a_list_does_not_become_a_plain_array(name, shape):
    state = fpsim.asarray(np.ones(shape), arithmetic="bfloat16")
    for _ in range(TURNS):
        assert "numpy.stack" in refusal(JOINS[name], *state)


def test_a_list_of_numbers_from_anywhere():
    state = fpsim.asarray(np.ones(3), arithmetic="bfloat16")
    assert "numpy.stack" in refusal(lambda: np.array(list(state)))


def test_an_ode_solver_that_stacks_stays_in_bfloat16():
    def stack(*rates):
        return np.stack(rates)

    simulated = euler(fpsim.asarray(np.ones(3), arithmetic="bfloat16"), stack)
    assert simulated.tolist() == euler(np.ones(3, ml_dtypes.bfloat16), stack, ml_dtypes.bfloat16).tolist()


def by_elements(a, lower):
    for j in range(len(a)):
        for i in range(j, len(a)):
            rest = a[i, j]
            for k in range(j):
                rest = rest - lower[i, k] * lower[j, k]
            lower[i, j] = np.sqrt(rest) if i == j else rest / lower[j, j]
    return lower


def by_columns(a, lower):
    for j in range(len(a)):
        lower[j:, j] = a[j:, j] / np.sqrt(a[j, j])
        a = a - lower[:, j, None] * lower[:, j]
    return lower


@pytest.mark.parametrize("cholesky", [by_elements, by_columns])
def test_a_cholesky_factor_must_be_stored_in_a_simulated_array(cholesky):
    real = (np.eye(4) * 3 + 0.7).astype(ml_dtypes.bfloat16)
    a = fpsim.asarray(real, arithmetic="bfloat16")
    for _ in range(TURNS):
        assert "zeros_like" in refusal(cholesky, a, np.zeros((4, 4)))
    assert cholesky(a, np.zeros_like(a)).tolist() == cholesky(real, np.zeros_like(real)).tolist()


def test_asking_for_the_values_reads_them_out():
    x, plain = fpsim.asarray([1, 4], arithmetic="bfloat16"), np.zeros(2)
    rows, one = [x, x], x[0]
    for _ in range(TURNS):
        plain[:] = np.asarray(x)
        plain[0] += float(one) + np.asarray(one) + math.sqrt(x[1])
        assert plain.tolist() == [5, 4]
        read = [np.array(x), np.asarray(rows[0], dtype=float), np.asarray(np.stack([x, x]))[1], np.asarray([x][0])]
        read += [np.asarray(row) for row in rows]
        assert np.array_equal(read, [[1, 4]] * 6)
        assert np.array_equal([1, 4], np.asarray(x))
    np.testing.assert_array_equal(x, [1, 4])
    assert fpsim.reduce(rows).value == 10
