"""An operation gets one verdict, whether it is named or written out as a function."""

import ml_dtypes
import numpy as np
import pytest

import fpsim
from fpsim.diagnosis.diagnosing import judge
from fpsim.diagnosis.subjects.sums import SumSubject
from tests.oracles import normal

INDEX = np.arange(24) * 7 % 5


def softmax(x):
    powers = np.exp(x - x.max(-1, keepdims=True))
    return powers / powers.sum(-1, keepdims=True)


def log_softmax(x):
    shifted = x - x.max(-1, keepdims=True)
    return shifted - np.log(np.exp(shifted).sum(-1, keepdims=True))


def variance(x):
    return ((x - x.mean(-1, keepdims=True)) ** 2).sum(-1) / x.shape[-1]


def scatter(x):
    totals = np.zeros_like(x, shape=(5, x.shape[1]))
    np.add.at(totals, INDEX, x)
    return totals


# Each row: the name, its other arguments and options, the shapes of the inputs, and the function.
OPERATIONS = [
    ("sum", (), {}, [(600,)], lambda x: x.sum()),
    ("sum", (), {"axis": 0}, [(60, 20)], lambda x: np.sum(x.T, axis=1)),
    ("mean", (), {"axis": -1}, [(20, 60)], lambda x: x.mean(-1)),
    ("mean", (), {}, [(600,)], lambda x: x.sum() / len(x)),
    ("dot", (), {}, [(600,), (600,)], lambda a, b: a @ b),
    ("dot", (), {}, [(20, 60), (20, 60)], lambda a, b: (a * b).sum(-1)),
    ("matmul", (), {}, [(6, 60), (60, 5)], np.matmul),
    ("linear", (), {}, [(6, 60), (5, 60), (5,)], lambda x, weight, bias: x @ weight.T + bias),
    ("scatter_add", (INDEX,), {"size": 5}, [(24, 4)], scatter),
    ("norm", (), {"axis": -1}, [(20, 60)], lambda x: np.sqrt((x * x).sum(-1))),
    ("var", (), {"axis": -1}, [(20, 60)], variance),
    ("std", (), {"axis": -1}, [(20, 60)], lambda x: np.sqrt(variance(x))),
    ("cumsum", (), {}, [(200,)], lambda x: x.cumsum()),
    ("softmax", (), {}, [(4, 30)], softmax),
    ("log_softmax", (), {}, [(4, 30)], log_softmax),
    ("rms_norm", (), {}, [(4, 30), (30,)], lambda x, w: x / np.sqrt((x * x).mean(-1, keepdims=True) + 1e-5) * w),
    ("layer_norm", (), {}, [(4, 30)], lambda x: (x - x.mean(-1)[:, None]) / np.sqrt(variance(x)[:, None] + 1e-5)),
    ("attention", (), {}, [(6, 16)] * 3, lambda q, k, v: softmax(q @ k.T / 4) @ v),
]


def results(function, inputs, random):
    """Right, wrong and narrowed results, from NumPy."""
    dtype = inputs[0].dtype
    wide = [x.astype(np.float32) for x in inputs]
    right = np.asarray(function(*wide))
    one_wrong = right.copy()
    one_wrong.flat[random.integers(right.size)] += np.abs(right).max()
    narrowed = function(*(x.astype(ml_dtypes.bfloat16).astype(np.float32) for x in wide))
    every = (right, function(*inputs), narrowed, one_wrong, right * random.choice([0.5, 1.25]), 0 * right)
    return [np.asarray(each).astype(dtype) for each in every]


@pytest.mark.slow
@pytest.mark.parametrize("dtype", [np.float32, np.float16])
@pytest.mark.parametrize("number", range(len(OPERATIONS)), ids=[row[0] for row in OPERATIONS])
def test_named_and_written_out(number, dtype):
    name, more, options, shapes, function = OPERATIONS[number]
    random = np.random.default_rng([number, np.dtype(dtype).itemsize])
    inputs = [(random.standard_normal(shape) + random.choice([0, 1])).astype(dtype) for shape in shapes]
    got = results(function, inputs, random)
    named = [each.verdict for each in fpsim.diagnose(name, *inputs, *more, got=got, **options).findings]
    assert [each.verdict for each in fpsim.diagnose(function, *inputs, got=got).findings] == named
    assert named[0] == "rounding" and named[1] != "not-rounding" and "rounding" not in named[3:]


@pytest.mark.parametrize("op", ["sum", lambda x: x.sum(), lambda x: x.sum() * 1], ids=["named", "function", "program"])
def test_a_sum_that_stalls(op):
    (found,) = fpsim.diagnose(op, np.ones(4096, np.float16), got=2048).findings
    assert found.verdict == "rounding" and "sequential" in [match.order for match in found.matches]


@pytest.mark.parametrize(
    ("function", "is_one_sum"),
    [
        (lambda x: x[::2].T.sum(0, keepdims=True), True),
        (lambda x: np.maximum(x, 0).sum(), True),
        (lambda x: x.sum(0) / 3, False),
        (lambda x: x.sum(0)[::-1], False),
        (lambda x: np.maximum(x.sum(0), 0), False),
        (lambda x: (x * 0.1).sum(), False),
        (lambda x: x.sum(0)[:, None] + x.T, False),
        (lambda x: (x * x).T.sum(0), False),
    ],
)
def test_only_one_sum_is_judged_as_one(function, is_one_sum):
    x = normal((8, 8))
    subject, judgement = judge(function, x, got=function(x))
    assert (isinstance(subject, SumSubject), judgement.verdict) == (is_one_sum, "rounding")


def test_a_function_may_write_to_its_input():
    def function(x):
        total = x.sum(0)
        x[0] = 0
        return total

    x = normal((8, 8))
    assert fpsim.diagnose(function, x, got=x.sum(0)).verdict == "rounding"
