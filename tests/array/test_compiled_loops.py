"""The scalar primitives equal the scalar model, and the compiled passes equal NumPy's."""

import math
from fractions import Fraction

import numpy as np
import pytest

import fpsim
from fpsim import Arithmetic
from fpsim.array.compiled.chains import fused_scans, run_chains
from fpsim.array.compiled.loader import forced
from fpsim.array.containers import CHUNK, from_bits
from fpsim.array.exact import exact_sums
from fpsim.array.rounding.operations import scalar
from fpsim.array.rounding.random_bits import consecutive_bits
from fpsim.array.rounding.to_format import rounder_for
from fpsim.ieee.formats import Format, as_format
from tests.array.test_elementwise import hard_patterns
from tests.oracles import MODES, normal, same

COUNT = 500


def arithmetics(fmt):
    return [Arithmetic(fmt, mode, flush_subnormals=edge, saturate=edge) for mode in MODES for edge in (False, True)]


def hard_values(fmt, seed, count=COUNT):
    return from_bits(np.array(hard_patterns(fmt, count, seed), dtype=np.uint64), fmt).astype(np.float64)


def by_scalar_model(name, operands, arithmetic, words):
    rows = zip(*(x.tolist() for x in operands), strict=True)
    drawn = [0] * len(operands[0]) if words is None else words.ravel().tolist()
    return np.array([scalar(name, row, rounder_for(arithmetic), word) for row, word in zip(rows, drawn, strict=True)])


@pytest.mark.slow
@pytest.mark.parametrize(
    "name",
    ["binary64", "e11m51", "e9m40", "e8m24", "e11m7", "e10m20", Format(11, 30, bias=1040), "e4m3fnuz", "binary32"],
)
def test_one_step_of_a_chain_equals_the_scalar_model(name, loops):
    fmt = as_format(name)
    a, b, c = (hard_values(fmt, seed) for seed in range(3))
    with np.errstate(all="ignore"):
        c[::4] = fpsim.quantize(-a * b, arithmetic=fmt)[::4]  # Nearly cancels the product.
    for arithmetic in arithmetics(fmt):
        rounder = rounder_for(arithmetic)
        x, y, z = map(rounder.flush, (a, b, c))
        words = consecutive_bits(1, COUNT)[:, None] if arithmetic.stochastic else None
        sums = x[:, None].copy()
        run_chains("scan", sums, words, z.copy(), arithmetic, 0)
        assert same(sums.ravel(), by_scalar_model("add", (x, z), arithmetic, words)), arithmetic
        if not rounder.narrow:
            sums = x[:, None].copy()
            fused_scans(sums, y[:, None], words, z.copy(), arithmetic, 0)
            assert same(sums.ravel(), by_scalar_model("fma", (x, y, z), arithmetic, words)), arithmetic


@pytest.mark.slow
@pytest.mark.parametrize("source", ["binary32", "binary64"])
def test_compiled_conversion_equals_numpys(source):
    pytest.importorskip("numba")
    with np.errstate(all="ignore"):
        values = np.concatenate([hard_values(as_format(source), 0), normal(CHUNK), [0.0, -0.0], normal(999) * 2.0**-15])
        values = values.astype(np.float32 if source == "binary32" else np.float64)
    for name in ("bfloat16", "binary16", "e4m3", "e5m2fnuz", "binary32"):
        for arithmetic in arithmetics(name):
            with forced(False):
                want = fpsim.quantize(values, arithmetic=arithmetic, seed=0)
            with forced(True):
                got = fpsim.quantize(values, arithmetic=arithmetic, seed=0)
            assert got.tobytes() == want.tobytes(), arithmetic


@pytest.mark.slow
def test_long_exact_sums_equal_fractions(loops):
    hard = hard_values(as_format("binary64"), 1, 3000)
    finite = hard[np.isfinite(hard)]
    cases = [
        finite,
        finite[np.abs(finite) < 2.0**1020],
        normal(2500),
        normal(2500, dtype=np.float64) * 2.0**-1024,
        normal(2500, dtype=np.float64) * 2.0**-1070,
        np.full(5000, np.nextafter(2.0, 0)),
        np.full(1500, -np.nextafter(2.0**1021, 0)),
        np.zeros(1500),
        # A block that the places of the one before it do not serve.
        *(np.append(normal(1024, dtype=np.float64), [1.0, 1.1 * 2.0**power, -1.0]) for power in (2, 3, 4, 60, -60)),
    ]
    for values in cases:
        terms = list(map(Fraction, values.tolist()))
        assert exact_sums(values).fractions() == sum(terms)
        assert exact_sums(values, absolute=True).fractions() == sum(map(abs, terms))
    assert exact_sums(np.append(normal(2000), -math.inf)).floats() == -math.inf
    assert math.isnan(exact_sums(np.append(normal(2000), math.nan)).floats())


@pytest.mark.parametrize("options", [{}, {"op": "mean"}, {"arithmetic": Arithmetic("binary64", "stochastic")}])
@pytest.mark.parametrize("last", [0.0, 1e-300, math.nan, None])
def test_an_exact_sum_made_while_copying_is_the_same_and_its_copy_private(options, last):
    x = normal(3000, dtype=np.float64)
    x = np.append(x, -x if last is None else last)
    with forced(False):
        want = fpsim.reduce(x, order="exact", **options).to_dict()
    with forced(True):
        result = fpsim.reduce(x, order="exact", **options)
        x[:] = 1
        assert result.to_dict() == want
