"""Chains equal a loop over the scalar model, with and without Numba."""

import numpy as np
import pytest

import fpsim
from fpsim import Arithmetic, ieee
from fpsim.array.adders.calculator import Calculator, values_of
from fpsim.array.compiled.chains import WIDE_BATCH
from fpsim.array.containers import from_bits, to_bits
from fpsim.ieee.formats import as_format
from tests.array.test_elementwise import hard_patterns
from tests.oracles import MODES, normal, same


@pytest.mark.slow
@pytest.mark.parametrize("name", ["e2m1", "e4m3", "binary16", "bfloat16", "binary32", "binary64", "e9m40"])
def test_short_chains_of_hard_values_equal_the_scalar_model(name, loops):
    fmt = as_format(name)
    rows = np.array(hard_patterns(fmt, 5 * 40, 3), dtype=np.uint64).reshape(5, 40)
    for arithmetic in (Arithmetic(fmt, m, flush_subnormals=e, saturate=e) for m in MODES[:-1] for e in (False, True)):
        want = rows[0].tolist()
        for row in rows[1:].tolist():
            want = [ieee.add(a, b, arithmetic=arithmetic).bits for a, b in zip(want, row, strict=True)]
        assert to_bits(Calculator(arithmetic).fold(from_bits(rows, fmt)), fmt).tolist() == want, arithmetic


@pytest.mark.slow
@pytest.mark.parametrize("name", ["e5m2", "bfloat16", "binary32", "binary64"])
@pytest.mark.parametrize("mode", MODES)
def test_a_column_is_the_same_alone_as_in_a_wide_batch(name, mode, loops):
    calculator = Calculator(Arithmetic(name, mode), seed=4)
    scale = float(calculator.arithmetic.format.min_normal) ** 0.5
    values = fpsim.quantize(normal((60, WIDE_BATCH), dtype=np.float64) * scale, arithmetic=name)
    items = calculator.leaves(values)
    for terms in (items, fpsim.array.adders.base.Products(items, items[::-1], fused=True)):
        wide = values_of(calculator.fold(terms))
        assert same(values_of(calculator.fold(terms[:, :3])), wide[:3])


@pytest.mark.slow
@pytest.mark.parametrize("name", ["bfloat16", "binary32", "binary64"])
@pytest.mark.parametrize("mode", ["nearest-even", "down", "stochastic"])
def test_kahan_loop_equals_its_array_form(name, mode, loops):
    x = normal((200, 1)) * np.ones(WIDE_BATCH, np.float32)
    arithmetic = Arithmetic(name, mode)
    wide = fpsim.reduce(x, axis=0, order="kahan", arithmetic=arithmetic).value
    if mode == "stochastic":
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr("fpsim.array.compiled.chains.WIDE_BATCH", 10**6)
            assert same(fpsim.reduce(x, axis=0, order="kahan", arithmetic=arithmetic).value, wide)
    else:
        assert same(fpsim.reduce(x[:, 0], order="kahan", arithmetic=arithmetic).value, wide[0])
