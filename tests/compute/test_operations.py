"""The operation interface: a new operation needs only its own class and a line in the registry."""

import json
import math
import re
from dataclasses import dataclass
from fractions import Fraction
from functools import cached_property, partial
from pathlib import Path

import mpmath
import numpy as np
import pytest

import fpsim
from fpsim.array.exact import Exact
from fpsim.array.intake.foreign_arrays import as_source
from fpsim.compute.confirmation import confirm_sample
from fpsim.compute.operations.base import Operation
from fpsim.compute.operations.registry import OPERATIONS, prepare
from fpsim.compute.result import solve
from fpsim.compute.settings import resolve
from fpsim.orders.base import TreeOrder, ValueOrder
from fpsim.orders.registry import ORDERS
from fpsim.report.results.reports import report_text
from fpsim.report.results.result_sets import ResultSet

REFERENCE_BITS = 200


@dataclass(eq=False)
class Root(Operation):
    """Square roots: no sum, an irrational answer, and no bound."""

    name = "root"
    values: np.ndarray

    @classmethod
    def prepare(cls, values, **options):
        source = as_source(values).snapshot()
        settings = resolve([source], **options)
        stored = settings.store(source)
        return cls(settings, stored.shape, {}, partial(np.zeros, stored.shape), stored)

    def solve(self, seed, progress=None, cache=None):
        return np.asarray(np.sqrt(self.values)), []

    @cached_property
    def exact(self):
        roots = [math.isqrt(int(Fraction(x) * 4**REFERENCE_BITS)) for x in self.values.ravel().tolist()]
        return Exact(np.array(roots, dtype=object).reshape(self.shape), -REFERENCE_BITS, np.zeros(self.shape))

    def confirm(self):
        def recompute(at):
            with mpmath.workprec(2 * REFERENCE_BITS):
                scaled = mpmath.sqrt(float(self.values[at])) * 2**REFERENCE_BITS
                return Fraction(int(scaled), 2**REFERENCE_BITS)

        return confirm_sample(self.exact, 1, recompute)


@pytest.fixture
def root(monkeypatch):
    monkeypatch.setitem(OPERATIONS, Root.name, Root)
    return lambda values, seed=0: solve(prepare("root", np.float32(values)), seed)


@pytest.mark.parametrize("values", [2.0, [2.0, 3.0, 5.0]])
def test_an_operation_that_is_no_sum_gets_a_result_and_a_report(root, values):
    result = root(values)
    assert np.allclose(result.error, np.float64(result.value) - np.sqrt(values), rtol=1e-6, atol=0)
    assert np.all(np.abs(result.ulps) <= 0.5)
    assert result.confirmation.agrees
    assert np.all(np.isinf(result.bound))
    document = json.loads(json.dumps(result.to_dict(), allow_nan=False))
    assert (document["settings"]["op"], document["n"], document["depth"]) == ("root", None, None)
    with pytest.raises(fpsim.UnsupportedError, match="single sum"):
        _ = result.why
    text = report_text(ResultSet("x", [result]))
    assert text.startswith("root of x")
    assert "bounds the errors only of sums and products" in text
    assert text.count("sum") == 1


def test_an_operation_that_is_no_sum_makes_an_ensemble(root):
    runs = fpsim.ensemble(root, [2.0, 3.0], seeds=3)
    assert runs.distinct == 1
    assert np.array_equal(runs.ulps, [runs.first.ulps] * 3)


def test_an_unknown_operation_is_named():
    with pytest.raises(fpsim.InputError, match="median"):
        prepare("median", [1.0])


def test_no_code_tests_the_name_of_an_operation():
    names = "|".join(OPERATIONS)
    # A tree's `op` is a field of its file format, which says whether its leaves are products.
    pattern = re.compile(rf'(task\.op|(?<![\w.])op|\["op"\]) (==|!=|in|not in) \(?"({names})"')
    # A backend picks a real library's function by that library's name for it.
    sources = [path for path in Path(fpsim.__file__).parent.rglob("*.py") if "verify" not in path.parts[-3:]]
    assert [path.name for path in sources if pattern.search(path.read_text(encoding="utf-8"))] == []


@pytest.mark.parametrize("name", ORDERS)
def test_an_order_is_of_exactly_one_kind(name):
    assert issubclass(ORDERS[name], TreeOrder) != issubclass(ORDERS[name], ValueOrder)
