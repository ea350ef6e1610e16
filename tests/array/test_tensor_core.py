"""The tensor core on arrays equals its plain specification."""

import numpy as np
import pytest

import fpsim
from fpsim import TensorCore
from fpsim.array.containers import from_bits
from fpsim.gpu.devices import DEVICES, Device
from fpsim.ieee.formats import BINARY16, BINARY32
from fpsim.matrix_units.tensor_core import plain_chain
from tests.array.test_elementwise import hard_patterns
from tests.oracles import same

CORES = list(dict.fromkeys(core for name in DEVICES for core in Device(name).tensor_cores))
CORES = [core for core in CORES if isinstance(core, fpsim.TensorCore)]
CORES.append(TensorCore("binary32", k=3, fraction_bits=40, precision=11, floor=-120, half_floor=-10))


def hard_values(fmt, shape, seed):
    patterns = np.array(hard_patterns(fmt, np.prod(shape), seed), dtype=np.uint64)
    return from_bits(patterns, fmt).reshape(shape)


@pytest.mark.slow
@pytest.mark.parametrize("output", [BINARY16, BINARY32], ids=str)
@pytest.mark.parametrize("core", CORES, ids=lambda core: f"{core.storage}-k{core.k}")
def test_chain_equals_plain_chain(core, output):
    for depth in (1, 2, core.k + 2):
        a, b = (hard_values(core.storage, (depth, 60), seed) for seed in (1, 2))
        c = hard_values(output, (60,), 3)
        # Products that overflow would hide every other case in a long chain.
        for factor in (a, b):
            ordinary = factor[:, 20:]
            ordinary[~(np.abs(ordinary) < 32)] = 1.5
        dots = zip(a.T.tolist(), b.T.tolist(), c.tolist(), strict=True)
        assert same(core.chain(a, b, c, output), [plain_chain(core, *dot, output) for dot in dots])


def test_the_worked_example():
    (core,) = Device("v100").tensor_cores
    assert (core.k, core.fraction_bits) == (4, 23)
    assert plain_chain(core, [2.0**-12] * 4, [2.0**-12] * 4, 1.0, BINARY32) == 1.0
